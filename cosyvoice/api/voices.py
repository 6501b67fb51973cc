"""Voices by name: those in memory and the model's own, then the saved ones, then the bundled default."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from cosyvoice._assets import DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT
from cosyvoice.audio.decode import AudioSource
from cosyvoice.errors import InputError, ModelError
from cosyvoice.models.base import Family
from cosyvoice.models.registry import open_model
from cosyvoice.text.tokenizer import TextTokenizer
from cosyvoice.voices.prompt_encoder import PromptEncoder
from cosyvoice.voices.spk2info import SpeakerInfo, info_from_voice, read_spk2info, voice_from_info, write_spk2info
from cosyvoice.voices.store import Names, VoiceStore, read_voice, unknown_voice, write_voice
from cosyvoice.voices.voice import Voice

_DEFAULT_NAME = "default"
_SPK2INFO_SUFFIX = ".pt"


class Voices:
    """The voices that a model can speak in. A loaded model has one as `voices`; made alone, it loads no networks.

    Args:
        model_dir: A folder, a hub id, or "demo". By default the published model, fetched once.
        voices_dir: Where saved voices live. By default `$COSYVOICE_VOICES`, or else the user's data folder.

    Attributes:
        saved: The `VoiceStore` of that folder.

    Raises:
        ModelError: The model cannot be found, fetched or read.
    """

    def __init__(
        self, model_dir: str | os.PathLike[str] | None = None, voices_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._open(VoiceStore(voices_dir), open_model(model_dir), torch.device("cpu"))

    @classmethod
    def _of(cls, saved: VoiceStore, family: Family, device: torch.device) -> Self:
        voices = cls.__new__(cls)
        voices._open(saved, family, device)
        return voices

    def _open(self, saved: VoiceStore, family: Family, device: torch.device) -> None:
        self.saved, self._folder = saved, family.folder
        self._tokenizer, self._encoder = TextTokenizer(family.folder, family.tags), PromptEncoder(family, device)
        path = family.folder.speakers
        self._in_memory: dict[str, SpeakerInfo] = read_spk2info(path) if path.exists() else {}
        self._models_first = next(iter(self._in_memory), None)

    def clone(self, audio: AudioSource, transcript: str | None = None) -> Voice:
        """Make a voice from a recording, without saving it. See `CosyVoice2.clone`, which is the same call."""
        if not isinstance(transcript, str | None):
            raise InputError(f"The transcript must be a string, not {type(transcript).__name__}.")
        self._tokenizer.encode(transcript or "")  # refuses what is not text now, not at each later use
        return self._encoder.clone(audio, transcript)

    def list(self) -> Names:
        """Return the names that this model can speak in: its own, then the saved ones that fit it."""
        saved = []
        for name in self.saved.list():
            with suppress(InputError):
                saved += [name] if self._encoder.fits(self.saved.get(name)) else []
        bundled = [_DEFAULT_NAME] if self._models_first is None else []
        return [*dict.fromkeys([*self._in_memory, *saved, *bundled])]

    def get(self, name: str) -> Voice:
        """Return the `Voice` of that name. "default" always works: the model's first voice, or else a bundled one.

        Raises:
            InputError: There is no such voice, its file is damaged, or other prompt models made it.
        """
        if name in self._in_memory:
            return self._usable(voice_from_info(name, self._in_memory[name], self._tokenizer), name)
        if name in self.saved:
            return self._usable(self.saved.get(name), name)
        if name != _DEFAULT_NAME:
            raise unknown_voice(name, self.list())
        return self.get(self._models_first) if self._models_first in self._in_memory else self._bundled

    def add(self, name: str, voice: Voice, *, overwrite: bool = False) -> None:
        """Save a voice, for this and every later program.

        Args:
            name: Up to 200 bytes of text that is a plain file name on every system.
            voice: From `clone` or `get`.
            overwrite: Replace a saved voice of that name.

        Raises:
            InputError: The name is taken or not allowed, or the folder cannot be written.
        """
        if not isinstance(voice, Voice):
            raise InputError(f"A voice to save must come from clone(), not be a {type(voice).__name__}.")
        self._save({name: voice}, overwrite)

    def remove(self, name: str) -> None:
        """Delete a saved voice. Raises InputError if there is none of that name, or it is the model's own."""
        if name in self._in_memory and name not in self.saved:
            raise InputError(f"The voice {name!r} belongs to the loaded model, and is not a saved one.")
        self.saved.remove(name)

    def import_file(self, path: str | os.PathLike[str], name: str | None = None, *, overwrite: bool = False) -> Names:
        """Save the voices in a file, and return their names. Either all are saved, or none.

        Args:
            path: A `.voice` file, or a `spk2info.pt`.
            name: What to call a `.voice` file's voice, by default after the file; or the one to take from a `.pt`.
            overwrite: Replace saved voices of the same names.

        Raises:
            InputError: The file cannot be read, lacks `name`, or a name is taken or not allowed.
        """
        path = Path(path)
        if path.suffix != _SPK2INFO_SUFFIX:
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
            voices = {
                key: voice_from_info(key, info, self._tokenizer) for key, info in infos.items() if name in (None, key)
            }
        self._save(voices, overwrite)
        return [*voices]

    def export_file(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write the voice `name` to a `.voice` file, or to a `spk2info.pt` if `path` ends in `.pt`.

        Raises:
            InputError: There is no such voice, or the path cannot be written.
        """
        path, voice = Path(path), self.get(name)
        if path.suffix == _SPK2INFO_SUFFIX:
            write_spk2info(path, {name: info_from_voice(voice, self._tokenizer)})
        else:
            write_voice(path, voice)

    def _save(self, voices: dict[str, Voice], overwrite: bool) -> None:
        if hidden := [name for name in voices if name in self._in_memory]:
            raise InputError(
                f"The loaded model has a voice named {hidden[0]!r}, which would hide it. Use another name."
            )
        self.saved._save(voices, overwrite=overwrite)

    def _resolve(self, voice: Voice | str | None) -> Voice:
        if isinstance(voice, Voice):
            return self._usable(voice, "given")
        if voice is None or isinstance(voice, str | int):
            return self.get(_DEFAULT_NAME if voice is None else voice)
        raise InputError(f"A voice is a name or the result of clone(), not a {type(voice).__name__}.")

    def _usable(self, voice: Voice, name: str) -> Voice:
        if not self._encoder.fits(voice):
            raise InputError(
                f"The voice {name!r} was made with other prompt models than those in {self._folder.path}. "
                "Clone it again from its recording with this model."
            )
        return voice

    @cached_property
    def _bundled(self) -> Voice:
        return self.clone(DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT.read_text(encoding="utf-8").strip())
