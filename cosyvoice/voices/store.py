"""Saved voices: one safetensors file each, in the user's data folder. docs/voices.md gives the format."""

import os
import re
import unicodedata
from pathlib import Path

import platformdirs
import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from cosyvoice._files import atomic_path
from cosyvoice.errors import InputError
from cosyvoice.voices.voice import Voice, VoicePrompt

SUFFIX = ".voice"
FORMAT = "cosyvoice-engine voice"
VERSION = 1
_MAX_NAME_BYTES = 200
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


Names = list[str]  # inside a class that has a method `list`


def write_voice(path: Path, voice: Voice) -> None:
    source = voice._prompt
    tensors = {"speaker": source.speaker, "tokens": torch.tensor(source.tokens, dtype=torch.int32), "mel": source.mel}
    fields = {"transcript": voice.transcript, "prompt_models": source.prompt_models}
    metadata = {"format": FORMAT, "version": str(VERSION)} | {key: text for key, text in fields.items() if text}
    try:
        with atomic_path(path) as scratch:
            scratch.write_bytes(safetensors.torch.save(tensors, metadata))
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error


def read_voice(path: Path) -> Voice:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("it holds something else")
            if (version := int(metadata["version"])) <= VERSION:
                speaker, tokens, mel = (file.get_tensor(name) for name in ("speaker", "tokens", "mel"))
                if (speaker.ndim, tokens.ndim, mel.ndim) != (1, 1, 2):
                    raise ValueError("its tensors have the wrong shapes")
                source = VoicePrompt.aligned(speaker, tokens.long().tolist(), mel, metadata.get("prompt_models"))
                return Voice(source, metadata.get("transcript"))
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{path} cannot be read as a voice file ({error}). Make it again from its recording."
        ) from error
    raise InputError(
        f"{path} has voice format {version}, newer than this release's {VERSION}. Upgrade cosyvoice-engine."
    )


def is_valid_name(name: object) -> bool:
    """Whether a name is one plain file name on every system."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and 0 < len(name.encode()) <= _MAX_NAME_BYTES
        and name == name.strip(". ")
        and not set(name) & set('/\\:*?"<>|')
        and not _RESERVED_ON_WINDOWS.fullmatch(name)
    )


class VoiceStore:
    """The saved voices, without any model. `Voices` has the same calls, and adds what needs one.

    Args:
        voices_dir: Their folder. By default `$COSYVOICE_VOICES`, or else `voices/` in the user's data folder.

    Attributes:
        folder: That folder. `name in store` says whether it holds a voice.
    """

    def __init__(self, voices_dir: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(voices_dir, str | os.PathLike | None):
            raise InputError(f"voices_dir must be a folder or None, not {type(voices_dir).__name__}.")
        chosen = voices_dir or os.environ.get("COSYVOICE_VOICES") or platformdirs.user_data_path("cosyvoice") / "voices"
        self.folder = Path(chosen).expanduser().absolute()

    def __contains__(self, name: str) -> bool:
        return is_valid_name(name) and self.path(name).is_file()

    def list(self) -> Names:
        """Return every saved name, in order, whichever model it belongs to."""
        return sorted(path.stem for path in self.folder.glob(f"*{SUFFIX}") if path.stem in self)

    def path(self, name: str) -> Path:
        """Return the file that such a voice has, or would have. Raises InputError for a name that is not allowed."""
        if not is_valid_name(name):
            raise InputError(
                f"{name!r} cannot name a voice. Use up to {_MAX_NAME_BYTES} bytes of printable text, "
                'with none of / \\ : * ? " < > | and no dot or space at either end.'
            )
        return self.folder / (unicodedata.normalize("NFC", name) + SUFFIX)

    def get(self, name: str) -> Voice:
        """Return the saved `Voice`. Raises InputError if there is none of that name, or its file is damaged."""
        if name not in self:
            raise unknown_voice(name, self.list())
        return read_voice(self.path(name))

    def remove(self, name: str) -> None:
        """Delete a saved voice. Raises InputError if there is none of that name."""
        if name not in self:
            raise unknown_voice(name, self.list())
        self.path(name).unlink(missing_ok=True)

    def import_file(self, path: str | os.PathLike[str], name: str | None = None, *, overwrite: bool = False) -> Names:
        """Save the voice in a `.voice` file under `name`, or else the file's own, and return a list of that name.

        Raises InputError if the file is no voice, or the name is taken and `overwrite` is false.
        """
        name = name or Path(path).stem
        self._save({name: read_voice(Path(path))}, overwrite=overwrite)
        return [name]

    def export_file(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a saved voice to a `.voice` file. Raises InputError for an unknown name or an unwritable path."""
        write_voice(Path(path), self.get(name))

    def _save(self, voices: dict[str, Voice], *, overwrite: bool) -> None:
        """Nothing is written unless every name is valid and free."""
        paths = {name: self.path(name) for name in voices}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                if not overwrite and (taken := [name for name, path in paths.items() if path.exists()]):
                    raise InputError(f"A voice named {taken[0]!r} exists. Choose another name, or ask to overwrite it.")
                for name, voice in voices.items():
                    write_voice(paths[name], voice)
        except OSError as error:
            raise InputError(f"{self.folder} cannot be written: {error.strerror}. Set COSYVOICE_VOICES.") from error


def unknown_voice(name: object, known: list[str]) -> InputError:
    return InputError(f"There is no voice named {name!r}. Known voices: {', '.join(map(repr, known)) or 'none'}.")
