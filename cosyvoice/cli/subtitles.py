"""Writing SRT and WebVTT subtitles."""

import html
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cosyvoice._files import atomic_path
from cosyvoice.audio.destination import check_destination, is_stream
from cosyvoice.errors import InputError


@dataclass(frozen=True)
class Cue:
    """Text to show from `start` to `end`, in seconds."""

    start: float
    end: float
    text: str


def check_subtitle_path(path: str | os.PathLike[str]) -> None:
    """Refuse a path that `write_subtitles` would refuse, before the speech is made."""
    path = Path(os.path.expanduser(path))
    if path.suffix.lower() not in (".srt", ".vtt"):
        raise InputError(f"Cannot tell a subtitle format from {path}. End it in .srt or .vtt.")
    check_destination(path)


def write_subtitles(path: str | os.PathLike[str], cues: Iterable[Cue]) -> None:
    """Write the cues that have text, as UTF-8, in the format of the path's suffix."""
    check_subtitle_path(path)
    path = Path(os.path.expanduser(path))
    shown = [cue for cue in cues if _lines(cue.text)]
    if path.suffix.lower() == ".vtt":
        content = "WEBVTT\n\n" + "".join(map(_vtt_block, shown))
    else:
        content = "".join(_srt_block(number, cue) for number, cue in enumerate(shown, 1))
    data = content.encode(errors="replace")
    if is_stream(path):
        path.write_bytes(data)
        return
    with atomic_path(path) as scratch:
        scratch.write_bytes(data)


def _vtt_block(cue: Cue) -> str:
    return f"{_span(cue, '.')}\n{_inert(html.escape(_lines(cue.text), quote=False))}\n\n"


def _srt_block(number: int, cue: Cue) -> str:
    # SRT has no escapes, and readers take a line with the long arrow for the start of a cue.
    return f"{number}\n{_span(cue, ',')}\n{_inert(re.sub('-{2,}>', '->', _lines(cue.text)))}\n\n"


def _inert(text: str) -> str:
    """Put a word joiner, which is not seen, into whatever a player would take for a tag, a style or an escape."""
    return re.sub(r"<(?=[^<>]*>)|\{(?=\\|\w:)|\\(?=[Nnh])", "\\g<0>\u2060", text)


def _lines(text: str) -> str:
    """The text without the model's markers, or blank lines, which would end the cue."""
    text = re.sub(r"</?(?:strong|laughter)>|<\|\w+\|>", "", text)
    return "\n".join(line.strip() for line in text.splitlines() if line.strip())


def _span(cue: Cue, separator: str) -> str:
    start = max(round(cue.start * 1000), 0)
    end = max(round(cue.end * 1000), start + 1)  # WebVTT requires a cue to end after it starts
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{separator}{ms % 1000:03}"
        for ms in (start, end)
    )
