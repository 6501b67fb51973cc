"""Voices on disk: the saved ones, a `.voice` file each, and `spk2info.pt`. docs/voices.md gives the formats."""

import hashlib
import io
import json
import os
import re
import reprlib
import time
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import platformdirs
import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cosyvoice._files import atomic_path, is_plain_name, locked
from cosyvoice.checkpoint.weights import load_tensors
from cosyvoice.errors import InputError, ModelError
from cosyvoice.text.tokenizer import TextTokenizer
from cosyvoice.voices.voice import Voice, VoicePrompt

SUFFIX = ".voice"
SPK2INFO_SUFFIX = ".pt"
FORMAT = "cosyvoice-engine voice"
VERSION = 2
_FORMAT_1_GENERATION = "CosyVoice2"  # the only one there was; its voices lie in the folder itself
_TENSORS = {"speaker": (torch.float32, 1), "tokens": (torch.int32, 1), "mel": (torch.float32, 2)}  # type, dimensions
_GENERATION = re.compile(r"CosyVoice[0-9][A-Za-z0-9]{0,20}")  # it names a folder
_MAX_NAME_BYTES = 200
_MAX_STEM_BYTES = 255 - len(SUFFIX)
_NAMES_IN_AN_ERROR = 20

_VOICES_KEPT = 64
_SETTLED_SECONDS = 2  # a file system's clock may be so coarse that a younger file could change unnoticed

Names = list[str]  # inside a class that has a method `list`
SpeakerInfo = dict[str, Any]


def write_voice(path: Path, voice: Voice) -> None:
    source = voice._prompt
    tensors = {"speaker": source.speaker, "tokens": torch.tensor(source.tokens, dtype=torch.int32), "mel": source.mel}
    fields = {"transcript": voice.transcript, "prompt_models": source.prompt_models, "generation": source.generation}
    metadata = {"format": FORMAT, "version": str(VERSION)} | {key: text for key, text in fields.items() if text}
    content = safetensors.torch.save(tensors, metadata | {"checksum": _checksum(tensors, metadata)})
    try:
        with atomic_path(path) as scratch:
            scratch.write_bytes(content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error


def read_voice(path: Path) -> Voice:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("it holds something else")
            if (version := int(metadata["version"])) <= VERSION:
                return _checked_voice({name: file.get_tensor(name) for name in _TENSORS}, metadata)
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{path} cannot be read as a voice file ({error}). Make it again from its recording."
        ) from error
    raise InputError(
        f"{path} has voice format {version}, newer than this release's {VERSION}. Upgrade cosyvoice-engine."
    )


@lru_cache(_VOICES_KEPT)
def _unchanged_voice(path: Path, identity: object) -> Voice:
    """A server reads a voice for every request."""
    return read_voice(path)


def _checked_voice(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> Voice:
    if {name: (tensor.dtype, tensor.ndim) for name, tensor in tensors.items()} != _TENSORS:
        raise ValueError("its tensors have the wrong types or shapes")
    speaker, tokens, mel = (tensors[name] for name in _TENSORS)
    generation = metadata.get("generation")
    if metadata["version"] == "1" and "checksum" not in metadata:
        generation = _FORMAT_1_GENERATION
        # Zeros are what a crash or a failing disk leaves, and what no recording gives for a whole frame.
        if not speaker.numpy().any() or not mel.numpy().any(axis=1).all():
            raise ValueError("part of it is zeroed")
    elif metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise ValueError("its checksum is wrong")
    if generation is not None and not _GENERATION.fullmatch(generation):
        raise ValueError("it names no generation of the model")
    source = VoicePrompt.aligned(speaker, tokens.tolist(), mel, metadata.get("prompt_models"), generation)
    return Voice(source, metadata.get("transcript"))


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    shapes = [list(tensors[name].shape) for name in _TENSORS]
    digest = hashlib.sha256(json.dumps([metadata, shapes], sort_keys=True).encode())
    for name in _TENSORS:
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def read_spk2info(path: Path) -> dict[str, SpeakerInfo]:
    # Not mapped: `save_spkinfo` may replace the file while these tensors are alive.
    speakers = load_tensors(path, mapped=False)
    if not isinstance(speakers, dict) or not all(isinstance(info, dict) for info in speakers.values()):
        raise ModelError(f"{path} does not map names to voices. Remove it, or replace it with a spk2info.pt.")
    return speakers


def read_given_spk2info(path: Path) -> dict[str, SpeakerInfo]:
    """One that a caller named, which is no part of a model."""
    if not os.path.isfile(path):
        raise InputError(f"There is no file at {path}.")
    try:
        return read_spk2info(path)
    except ModelError as error:
        raise InputError(f"{path} is damaged, or is not a spk2info.pt that holds only tensors and text.") from error


def update_spk2info(path: Path, change: Callable[[dict[str, SpeakerInfo] | None], dict[str, SpeakerInfo]]) -> None:
    """Write what `change` makes of the file's entries, or of None if there is no file yet. Other writers wait."""
    content = io.BytesIO()  # torch's own writing hides the cause of a failure
    try:
        with locked(path), atomic_path(path) as scratch:
            torch.save(change(read_given_spk2info(path) if path.exists() and path.stat().st_size else None), content)
            scratch.write_bytes(content.getbuffer())
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Give a writable folder with room.") from error


def info_digest(info: SpeakerInfo) -> bytes:
    """Differs whenever the entry does."""
    digest = hashlib.sha256()
    for key, value in info.items():
        is_tensor = isinstance(value, Tensor)
        digest.update(ascii((key, value.shape if is_tensor else value)).encode())
        digest.update(value.detach().cpu().float().numpy().tobytes() if is_tensor else b"")
    return digest.digest()


def voice_from_info(name: str, info: SpeakerInfo, tokenizer: TextTokenizer) -> Voice:
    try:
        if "flow_prompt_speech_token" in info:
            speaker, tokens, mel = info["flow_embedding"], info["flow_prompt_speech_token"], info["prompt_speech_feat"]
            text = info.get("prompt_text")
        elif "prompt_text" in info or "prompt_text_token" in info:
            speaker, tokens, mel = info["embedding"], info["speech_token"], info["speech_feat"]
            text = info.get("prompt_text", info.get("prompt_text_token"))
        else:  # any tokens and mel beside a bare embedding are CosyVoice 1's, and mean nothing here
            speaker = info["flow_embedding" if "flow_embedding" in info else "embedding"]
            tokens, mel, text = [], torch.zeros(1, 0, 0), None
        if text is not None and not isinstance(text, str):
            text = tokenizer.decode(_ids(text))
        tokenizer.encode(text or "")  # refuses what is not text
        frames = torch.as_tensor(mel).flatten(0, -2)
        return Voice(VoicePrompt.aligned(torch.as_tensor(speaker).flatten(), _ids(tokens), frames, None), text or None)
    except (LookupError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"The voice {name!r} cannot be used: {problem}") from error


def info_from_voice(voice: Voice, tokenizer: TextTokenizer) -> SpeakerInfo:
    """The form that FunAudioLLM/CosyVoice itself saves."""
    source = voice._prompt
    speaker = source.speaker[None].clone()
    if not source.tokens:
        return {"embedding": speaker}
    tokens = torch.tensor([source.tokens], dtype=torch.int32)
    sequences = {
        "prompt_text": torch.tensor([tokenizer.encode(voice.transcript or "")], dtype=torch.int32),
        "llm_prompt_speech_token": tokens,
        "flow_prompt_speech_token": tokens,
        "prompt_speech_feat": torch.from_numpy(source.mel.numpy()[None].copy()),
    }
    lengths = {f"{key}_len": torch.tensor([value.shape[1]], dtype=torch.int32) for key, value in sequences.items()}
    return sequences | lengths | {"llm_embedding": speaker, "flow_embedding": speaker}


def _ids(values: Any) -> list[int]:
    return torch.as_tensor(values).long().flatten().tolist()


def _stem(name: object, max_bytes: int) -> str | None:
    """A name as its file has it, unless that is not one plain file name on every system."""
    if not isinstance(name, str) or len(name) > _MAX_STEM_BYTES or not name.isprintable():
        return None
    stem = unicodedata.normalize("NFC", name)  # which can make it longer
    return stem if is_plain_name(stem) and len(stem.encode()) <= max_bytes else None


class VoiceStore:
    """The saved voices, without any model. `Voices` has the same calls, and adds what needs one.

    Args:
        voices_dir: Their folder. By default `$COSYVOICE_VOICES`, or else `voices/` in the user's data folder.
        generation: Such as "CosyVoice2", to see only its voices. Each generation has names of its own.

    Attributes:
        folder: That folder. `name in store` says whether it holds a voice.
    """

    def __init__(self, voices_dir: str | os.PathLike[str] | None = None, generation: str | None = None) -> None:
        if not isinstance(voices_dir, str | os.PathLike | None):
            raise InputError(f"voices_dir must be a folder or None, not {type(voices_dir).__name__}.")
        if generation is not None and not _GENERATION.fullmatch(str(generation)):
            raise InputError(f"generation must be a name such as {_FORMAT_1_GENERATION!r}, not {generation!r}.")
        chosen = voices_dir or os.environ.get("COSYVOICE_VOICES") or platformdirs.user_data_path("cosyvoice") / "voices"
        self.folder, self._generation = Path(chosen).expanduser().absolute(), generation

    def __contains__(self, name: str) -> bool:
        return bool(self._files(name))

    def list(self) -> Names:
        """Return every saved name, in order, whichever model it belongs to. No voice is read."""
        stems = {path.stem for folder in self._folders() for path in folder.glob(f"*{SUFFIX}") if path.is_file()}
        return sorted(stem for stem in stems if stem == _stem(stem, _MAX_STEM_BYTES))

    def path(self, name: str) -> Path:
        """Return the file that such a voice has, or would have. Raises InputError for a name that is not allowed."""
        return self._file(name) if name in self else self._place(name, None)

    def get(self, name: str) -> Voice:
        """Return the saved `Voice`. Raises InputError unless there is just one of that name, and its file is whole."""
        path = self._file(name)
        with suppress(OSError):
            if time.time() - (status := path.stat()).st_ctime > _SETTLED_SECONDS:
                return _unchanged_voice(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return read_voice(path)

    def remove(self, name: str) -> None:
        """Delete a saved voice. Raises InputError unless there is just one of that name."""
        try:
            self._file(name).unlink()
            _unchanged_voice.cache_clear()  # a deleted voice should not linger
        except FileNotFoundError:  # to another caller, just now
            raise unknown_voice(name, self.list()) from None

    def import_file(self, path: str | os.PathLike[str], name: str | None = None, *, overwrite: bool = False) -> Names:
        """Save the voice in a `.voice` file under `name`, or else the file's own, and return a list of that name.

        Raises InputError if the file is no voice, or the name is taken and `overwrite` is false.
        """
        name = name or Path(path).stem
        self._save({name: read_voice(Path(path))}, overwrite=overwrite)
        return [name]

    def export_file(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a saved voice to a `.voice` file. Raises InputError for an unknown name or an unwritable path."""
        if Path(path).suffix == SPK2INFO_SUFFIX:
            raise InputError(f"Writing {path} as a spk2info.pt takes a model: use `Voices`, or end it in {SUFFIX}.")
        write_voice(Path(path), self.get(name))

    def _folder_of(self, generation: str | None) -> Path:
        return self.folder if generation is None or generation == _FORMAT_1_GENERATION else self.folder / generation

    def _folders(self) -> Iterator[Path]:
        yield self._folder_of(self._generation)
        if self._generation is None:
            yield from sorted(path for path in self.folder.glob("*/") if _GENERATION.fullmatch(path.name))

    def _files(self, name: str) -> tuple[Path, ...]:
        stem = _stem(name, _MAX_STEM_BYTES)
        return tuple(filter(os.path.isfile, (folder / f"{stem}{SUFFIX}" for folder in self._folders()))) if stem else ()

    def _file(self, name: str) -> Path:
        if not (files := self._files(name)):
            raise unknown_voice(name, self.list())
        if len(files) > 1:
            raise InputError(
                f"Several generations have a voice named {name!r}: {' and '.join(map(str, files))}. "
                "Say which with --model, or `generation=`."
            )
        return files[0]

    def _place(self, name: str, generation: str | None) -> Path:
        if (stem := _stem(name, _MAX_NAME_BYTES)) is None:
            raise InputError(
                f"{_quoted(name)} cannot name a voice. Use up to {_MAX_NAME_BYTES} bytes of printable text, "
                'with none of / \\ : * ? " < > | and no dot or space at either end.',
                code="voice_name_invalid",
            )
        return self._folder_of(generation or self._generation) / (stem + SUFFIX)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                yield
        except OSError as error:
            raise InputError(f"{self.folder} cannot be written: {error.strerror}. Set COSYVOICE_VOICES.") from error

    def _save(self, voices: dict[str, Voice], *, overwrite: bool) -> None:
        """Nothing is written unless every name is valid and free."""
        paths = {name: self._place(name, voice._prompt.generation) for name, voice in voices.items()}
        if len(set(paths.values())) < len(paths):
            raise InputError("Two of these names are one name in two spellings of Unicode. Take one voice at a time.")
        with self._locked():
            if not overwrite and (taken := [name for name, path in paths.items() if path.exists()]):
                raise InputError(
                    f"A voice named {taken[0]!r} exists. Choose another name, or ask to overwrite it.",
                    code="voice_exists",
                )
            for name, voice in voices.items():
                paths[name].parent.mkdir(exist_ok=True)
                write_voice(paths[name], voice)


def unknown_voice(name: object, known: Names) -> InputError:
    shown = ", ".join(map(_quoted, known[:_NAMES_IN_AN_ERROR])) or "none"
    more = f" and {len(known) - _NAMES_IN_AN_ERROR} more" if len(known) > _NAMES_IN_AN_ERROR else ""
    return InputError(f"There is no voice named {_quoted(name)}. Known voices: {shown}{more}.", code="voice_not_found")


def _quoted(name: object) -> str:
    return repr(name[:_MAX_STEM_BYTES]) if isinstance(name, str) else reprlib.repr(name)
