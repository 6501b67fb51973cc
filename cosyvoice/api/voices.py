"""Voices by name: those in memory and the model's own, then the saved ones, then the bundled default."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cosyvoice._assets import DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT
from cosyvoice.errors import InputError, ModelError
from cosyvoice.voices.model_inputs import ModelInputs
from cosyvoice.voices.spk2info import SpeakerInfo, info_from_voice, read_spk2info, voice_from_info, write_spk2info
from cosyvoice.voices.store import VoiceStore, read_voice, unknown_voice, write_voice
from cosyvoice.voices.voice import Voice

DEFAULT_NAME = "default"
SPK2INFO_SUFFIX = ".pt"


class Voices:
    """`CosyVoice2.voices`. What is added here is saved in the user's data folder, for every later program."""

    def __init__(self, inputs: ModelInputs, store: VoiceStore) -> None:
        self._inputs, self._store = inputs, store
        path = inputs.folder.speakers
        self._in_memory: dict[str, SpeakerInfo] = read_spk2info(path) if path.exists() else {}
        self._models_first = next(iter(self._in_memory), None)

    def list(self) -> list[str]:
        """The names that this model can speak in."""
        saved = []
        for name in self._store.names():
            with suppress(InputError):
                saved += [name] if self._inputs.fits(self._store.load(name)) else []
        bundled = [DEFAULT_NAME] if self._models_first is None else []
        return [*dict.fromkeys([*self._in_memory, *saved, *bundled])]

    def get(self, name: str) -> Voice:
        """The name "default" always works: it is the model's first voice, or else a bundled one."""
        if name in self._in_memory:
            return self._usable(voice_from_info(name, self._in_memory[name], self._inputs.tokenizer), name)
        if name in self._store:
            return self._usable(self._store.load(name), name)
        if name != DEFAULT_NAME:
            raise unknown_voice(name, self.list())
        return self.get(self._models_first) if self._models_first in self._in_memory else self._bundled

    def add(self, name: str, voice: Voice, *, overwrite: bool = False) -> None:
        if not isinstance(voice, Voice):
            raise InputError(f"A voice to save must come from clone(), not be a {type(voice).__name__}.")
        self._save({name: voice}, overwrite)

    def remove(self, name: str) -> None:
        if name in self._in_memory and name not in self._store:
            raise InputError(f"The voice {name!r} belongs to the loaded model, and is not a saved one.")
        self._store.remove(name)

    def import_file(self, path: str | os.PathLike[str], name: str | None = None, *, overwrite: bool = False) -> "Names":
        """Save the voice in an exported file, or all in a spk2info.pt (only `name`, if given). Returns their names."""
        path = Path(path)
        if path.suffix != SPK2INFO_SUFFIX:
            voices = {name or path.stem: read_voice(path)}
        elif not path.is_file():
            raise InputError(f"There is no file at {path}.")
        else:
            try:
                infos = {str(key): info for key, info in read_spk2info(path).items()}
            except ModelError as error:
                raise InputError(f"{path} is not a spk2info.pt that holds only tensors and text.") from error
            if name is not None and name not in infos:
                raise unknown_voice(name, [*infos])
            tokenizer = self._inputs.tokenizer
            voices = {key: voice_from_info(key, info, tokenizer) for key, info in infos.items() if name in (None, key)}
        self._save(voices, overwrite)
        return [*voices]

    def export_file(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a voice file, or a spk2info.pt if the path ends in `.pt`."""
        path, voice = Path(path), self.get(name)
        if path.suffix == SPK2INFO_SUFFIX:
            write_spk2info(path, {name: info_from_voice(voice, self._inputs.tokenizer)})
        else:
            write_voice(path, voice)

    def _save(self, voices: dict[str, Voice], overwrite: bool) -> None:
        if hidden := [name for name in voices if name in self._in_memory]:
            raise InputError(
                f"The loaded model has a voice named {hidden[0]!r}, which would hide it. Use another name."
            )
        self._store.save(voices, overwrite=overwrite)

    def _resolve(self, voice: Voice | str | None) -> Voice:
        if isinstance(voice, Voice):
            return self._usable(voice, "given")
        if voice is None or isinstance(voice, str | int):
            return self.get(DEFAULT_NAME if voice is None else voice)
        raise InputError(f"A voice is a name or the result of clone(), not a {type(voice).__name__}.")

    def _usable(self, voice: Voice, name: str) -> Voice:
        if not self._inputs.fits(voice):
            raise InputError(
                f"The voice {name!r} was made with other prompt models than those in {self._inputs.folder.path}. "
                "Clone it again from its recording with this model."
            )
        return voice

    @cached_property
    def _bundled(self) -> Voice:
        return self._inputs.clone(DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT.read_text(encoding="utf-8").strip())


Names = list[str]  # inside the class, `list` is the method
