"""Voices by name: those in memory and the model's own, then the saved ones, then the bundled default."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from cosyvoice._assets import DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT, DEFAULT_WHISPER
from cosyvoice._concurrency import run_in_thread
from cosyvoice.audio.decode import MAX_PROMPT_SECONDS, AudioSource, read_beginning, read_prompt
from cosyvoice.checkpoint.derived import file_identity
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.listener.compare import differences
from cosyvoice.listener.listener import Listener, to_end
from cosyvoice.listener.whisper import Steps
from cosyvoice.llm.generation import text_limit
from cosyvoice.models.base import Family, LmPrompt
from cosyvoice.models.registry import MANIFESTS, open_model
from cosyvoice.text import MAX_TOKENS, TextFrontend
from cosyvoice.text.tokenizer import TextTokenizer
from cosyvoice.voices.prompt_encoder import PromptEncoder
from cosyvoice.voices.store import (
    SPK2INFO_SUFFIX,
    Names,
    SpeakerInfo,
    VoiceStore,
    info_digest,
    info_from_voice,
    read_given_spk2info,
    read_spk2info,
    read_voice,
    unknown_voice,
    update_spk2info,
    voice_from_info,
    write_voice,
)
from cosyvoice.voices.voice import Voice

_DEFAULT_NAME = "default"
_MOST_CHARACTERS_A_SECOND = 100  # of a transcript; fast speech has 25
# How a transcript starts in a spk2info.pt of a generation that has a preamble. Its closing tag alone would not tell,
# since the others' entries may hold an instruction that ends in the same.
_PREAMBLE = re.compile(r"You are a helpful assistant\.[^<]*<\|endofprompt\|>")


class _Known(NamedTuple):
    """An entry in memory, when a spk2info.pt was last read or written."""

    info: SpeakerInfo
    digests: set[bytes]  # of it then, and of its form in the file


class Voices:
    """The voices that a model can speak in. A loaded model has one as `voices`; made alone, it loads no networks.

    Args:
        model_dir: A folder, a hub id, or "demo". By default the published model, fetched once.
        voices_dir: Where saved voices live. By default `$COSYVOICE_VOICES`, or else the user's data folder.
        whisper: Whisper's hub id or folder, for `transcribe=True`.

    Attributes:
        saved: The `VoiceStore` of that folder, for this model's generation.

    Raises:
        ModelError: The model cannot be found, fetched or read.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        voices_dir: str | os.PathLike[str] | None = None,
        *,
        whisper: str | os.PathLike[str] = DEFAULT_WHISPER,
    ) -> None:
        self._open(VoiceStore(voices_dir), open_model(model_dir), torch.device("cpu"), whisper)

    @classmethod
    def _of(cls, saved: VoiceStore, family: Family, device: torch.device, whisper: str | os.PathLike[str]) -> Self:
        voices = cls.__new__(cls)
        voices._open(saved, family, device, whisper)
        return voices

    def _open(self, saved: VoiceStore, family: Family, device: torch.device, whisper: str | os.PathLike[str]) -> None:
        if not isinstance(whisper, str | os.PathLike):
            raise InputError(f"whisper must be a hub id or a folder, not {whisper!r}.")
        self._listener = Listener(os.path.expanduser(whisper), device)
        self._listen: Callable[[Callable[[], Steps[Any]]], Any] = _listen_alone  # an engine puts in its own
        self._pace: Callable[[Iterator[Any]], Iterator[Any]] = iter  # likewise
        self._family, self._folder, self._generation = family, family.folder, family.folder.manifest.name
        self.saved = VoiceStore(saved.folder, self._generation)
        self._fitting: dict[tuple[object, ...], bool] = {}  # by the identity of a saved file
        self._tokenizer, self._encoder = TextTokenizer(family.folder, family.tags), PromptEncoder(family, device)
        path = family.folder.speakers
        self._in_memory: dict[str, SpeakerInfo] = read_spk2info(path) if path.exists() else {}
        self._known = {
            path.resolve(): {name: _Known(info, {info_digest(info)}) for name, info in self._in_memory.items()}
        }
        self._saving = threading.Lock()
        self._first_own_name = next(iter(self._in_memory), None)

    def clone(self, audio: AudioSource, transcript: str | None = None, *, transcribe: bool = False) -> Voice:
        """Make a voice from a recording, without saving it. See `CosyVoice2.clone`, which is the same call."""
        if not isinstance(transcript, str | None):
            raise InputError(f"The transcript must be a string, not {type(transcript).__name__}.")
        self._tokenizer.encode(transcript or "")  # refuses what is not text now, not at each later use
        if not transcribe:
            return self._encoder.clone(audio, transcript)
        clip = read_beginning(audio, self._pace)
        is_long = clip.seconds > MAX_PROMPT_SECONDS
        clip = clip if is_long else read_prompt(clip)
        self._listener.load()
        clip, heard = self._listen(partial(self._listener.choose_prompt, clip))
        preamble, given = self._family.lm.split_preamble(transcript or "")
        if given.strip() and (found := differences(given, heard, in_part=is_long)):
            warnings.warn(
                f"The transcript does not match the {clip.seconds:.1f} s that were heard, in {len(found)} place(s). A "
                "wrong one makes words leak or go missing. Leave it out to get Whisper's.",
                CosyVoiceWarning,
                stacklevel=3,
            )
        return self._encoder.clone(clip, transcript if given.strip() and not is_long else preamble + heard)

    def list(self) -> Names:
        """Return the names that this model can speak in: its own, then the saved ones that fit it."""
        known, fitting, saved = self._fitting, {}, []
        for name in self.saved.list():
            with suppress(InputError, OSError):
                file = file_identity(self.saved.path(name))
                fitting[file] = known[file] if file in known else self._fits(self.saved.get(name))
                saved += [name] if fitting[file] else []
        self._fitting = fitting
        return self._with_own(saved)

    def get(self, name: str) -> Voice:
        """Return the `Voice` of that name. "default" always works: the model's first voice, or else a bundled one.

        Raises:
            InputError: There is no such voice, its file is damaged, or another generation or other prompt models
                made it.
        """
        if name in self._in_memory:
            return self._usable(self._from_info(name, self._in_memory[name]), name)
        if name in self.saved:
            return self._usable(self.saved.get(name), name)
        if name != _DEFAULT_NAME:
            if others := VoiceStore(self.saved.folder)._files(name):
                return self._usable(read_voice(others[0]), name)
            raise unknown_voice(name, self._with_own(self.saved.list()))
        return self.get(self._first_own_name) if self._first_own_name in self._in_memory else self._bundled

    def add(self, name: str, voice: Voice, *, overwrite: bool = False) -> None:
        """Save a voice, for this and every later program.

        Args:
            name: Up to 200 bytes of text that is a plain file name on every system.
            voice: From `clone` or `get`.
            overwrite: Replace a saved voice of that name.

        Raises:
            InputError: The name is taken or not allowed, the transcript is far too long, the voice is of
                another generation, or the folder cannot be written.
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
        """Save the voices in a file, and return their names. If any is refused, none is saved.

        Args:
            path: A `.voice` file, or a `spk2info.pt`.
            name: What to call a `.voice` file's voice, by default after the file; or the one to take from a `.pt`.
            overwrite: Replace saved voices of the same names.

        Raises:
            InputError: The file cannot be read, lacks `name`, or a name is taken or not allowed.
        """
        path = Path(path)
        if path.suffix != SPK2INFO_SUFFIX:
            voices = {name or path.stem: read_voice(path)}
        else:
            infos = {str(key): info for key, info in read_given_spk2info(path).items()}
            if name is not None and name not in infos:
                raise unknown_voice(name, [*infos])
            voices = {key: self._from_info(key, info) for key, info in infos.items() if name in (None, key)}
        self._save(voices, overwrite)
        return [*voices]

    def export_file(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write the voice `name` to a `.voice` file, or into a `spk2info.pt` if `path` ends in `.pt`.

        The other voices of an existing `spk2info.pt` stay.

        Raises:
            InputError: There is no such voice, the path cannot be written, or a `.pt` there holds something else.
        """
        path, voice = Path(path), self.get(name)
        if path.suffix != SPK2INFO_SUFFIX:
            return write_voice(path, voice)
        return update_spk2info(path, lambda stored: self._merged(stored or {}, {name: self._to_info(voice)}))

    def _save_in_memory(self, path: Path) -> None:
        """Write this instance's changes since it last read or wrote the file, and keep those of others."""

        def change(stored: dict[str, SpeakerInfo] | None) -> dict[str, SpeakerInfo]:
            known, stored = ({}, {}) if stored is None else (self._known.get(path.resolve(), {}), stored)
            untouched = {name for name in stored.keys() & known if info_digest(stored[name]) in known[name].digests}
            theirs, ours = {name: info for name, info in stored.items() if name not in untouched}, {}
            for name, info in dict(self._in_memory).items():
                is_readable = not isinstance(info.get("prompt_text"), str)  # by FunAudioLLM/CosyVoice
                written = info if is_readable else self._to_info(self._from_info(name, info))
                now[name] = _Known(info, {digest := info_digest(info), info_digest(written)})
                is_changed = name not in known or info is not known[name].info or digest not in known[name].digests
                if is_changed or name in untouched:
                    ours[name] = written
            merged = self._merged(theirs, ours)
            return {name: merged[name] for name in [*now, *stored] if name in merged}  # the first is the default

        now: dict[str, _Known] = {}
        with self._saving:
            update_spk2info(path, change)
            self._known[path.resolve()] = now

    def _merged(self, theirs: dict[str, SpeakerInfo], ours: dict[str, SpeakerInfo]) -> dict[str, SpeakerInfo]:
        """One spk2info.pt serves one generation."""
        for name in theirs.keys() - ours.keys():
            self._require_generation(self._from_info(name, theirs[name]), name)
        return theirs | ours

    def _with_own(self, saved: Names) -> Names:
        bundled = [_DEFAULT_NAME] if self._first_own_name is None else []
        return [*dict.fromkeys([*self._in_memory, *saved, *bundled])]

    def _from_info(self, name: str, info: SpeakerInfo) -> Voice:
        """An entry names no generation, but its transcript may show that it is not this one."""
        voice, lm = voice_from_info(name, info, self._tokenizer), self._family.lm
        if not voice.transcript:
            return voice
        if not lm.split_preamble(voice.transcript)[0] if lm.default_preamble else _PREAMBLE.match(voice.transcript):
            others = " or ".join(one.name for one in MANIFESTS if one.name != self._generation)
            return replace(voice, _prompt=replace(voice._prompt, generation=others))
        return replace(voice, transcript=voice.transcript.removeprefix(lm.default_preamble) or None)

    def _to_info(self, voice: Voice) -> SpeakerInfo:
        """FunAudioLLM/CosyVoice adds no preamble of its own to an entry."""
        transcript, lm = voice.transcript or "", self._family.lm
        preamble = "" if lm.split_preamble(transcript)[0] else lm.default_preamble
        return info_from_voice(replace(voice, transcript=preamble + transcript), self._tokenizer)

    def _save(self, voices: dict[str, Voice], overwrite: bool) -> None:
        if hidden := [name for name in voices if name in self._in_memory]:
            raise InputError(
                f"The loaded model has a voice named {hidden[0]!r}, which would hide it. Use another name.",
                code="voice_exists",
            )
        stamped = {}
        for name, voice in voices.items():
            self._require_generation(voice, name)
            self._require_usable_transcript(voice, name)
            stamped[name] = replace(voice, _prompt=replace(voice._prompt, generation=self._generation))
        self.saved._save(stamped, overwrite=overwrite)

    def _require_usable_transcript(self, voice: Voice, name: str) -> None:
        """Otherwise the fault would surface in others' requests, and in all of them if the voice is the default."""
        encode, lm, geometry = self._tokenizer.encode, self._family.lm, self._family.geometry
        (preamble, transcript), speech = lm.split_preamble(voice.transcript or ""), voice._prompt.tokens
        if not (transcript and speech):
            return
        seconds = len(speech) * geometry.token_samples / geometry.sample_rate
        if len(transcript) <= _MOST_CHARACTERS_A_SECOND * (seconds + 1):
            spoken = TextFrontend(lambda text: len(encode(text))).normalize(transcript)
            longer = max(encode(transcript), encode(spoken), key=len)
            prompt = LmPrompt(encode(preamble or lm.default_preamble), longer, speech)
            with suppress(InputError):
                if text_limit(prompt, geometry.longest - len(speech)) >= MAX_TOKENS:
                    return
        raise InputError(
            f"The transcript of {name!r} is too long: {len(transcript)} characters for {seconds:.1f} s of audio. "
            "Give the recording's exact words, or none."
        )

    def _resolve(self, voice: Voice | str | None) -> Voice:
        if isinstance(voice, Voice):
            return self._usable(voice, "given")
        if voice is None or isinstance(voice, str | int):
            return self.get(_DEFAULT_NAME if voice is None else voice)
        raise InputError(f"A voice is a name or the result of clone(), not a {type(voice).__name__}.")

    def _fits(self, voice: Voice) -> bool:
        return voice._prompt.generation in (None, self._generation) and self._encoder.fits(voice)

    def _require_generation(self, voice: Voice, name: str) -> None:
        if (made_for := voice._prompt.generation) not in (None, self._generation):
            raise InputError(
                f"The voice {name!r} was made for {made_for}, and this model is {self._generation}. "
                f"Clone it again from its recording with this model, or use it with a {made_for} model."
            )

    def _usable(self, voice: Voice, name: str) -> Voice:
        self._require_generation(voice, name)
        if not self._encoder.fits(voice):
            raise InputError(
                f"The voice {name!r} was made with other prompt models than those in {self._folder.path}. "
                "Clone it again from its recording with this model."
            )
        return voice

    @cached_property
    def _bundled(self) -> Voice:
        return self.clone(DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT.read_text(encoding="utf-8").strip())


def _listen_alone(steps: Callable[[], Steps[Any]]) -> Any:
    return run_in_thread(lambda: to_end(steps()))
