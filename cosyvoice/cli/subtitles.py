"""Reading and writing SRT and WebVTT subtitles."""

import html
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cosyvoice._files import atomic_path, check_destination, is_stream
from cosyvoice.errors import InputError

if TYPE_CHECKING:
    from cosyvoice import TimedSegment, TimedWord

SUFFIXES = (".srt", ".vtt")
_LONGEST_SECONDS, _MOST_COLUMNS = 7, 84  # of a cue: two lines of the usual width
_TIME = r"(?:(\d{1,2}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,3}))?"
_TIMES = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(?:\s|$)")
_STYLES = re.compile(
    r"<rt>.*?</rt>|<(?!/?(?:break|strong|laughter)\b)[/\w][^<>]*>|\{\\[^}]*\}|^\s*[-–] ?(?!\d)", re.MULTILINE
)


@dataclass(frozen=True)
class Cue:
    """Text to show from `start` to `end`, in seconds."""

    start: float
    end: float
    text: str


def read_cues(text: str, path: str) -> list[Cue]:
    """Those that have text, less its styles."""
    cues, lines = [], text.split("\n")
    marks = [number for number, line in enumerate(lines) if re.match(r"[\s\d:.,]*\d[\s\d:.,]*-->", line)]
    for number, following in zip(marks, [*marks[1:], len(lines)], strict=False):
        if not (times := _TIMES.match(lines[number])):
            raise InputError(f"{path}, line {number + 1}: Write a cue's times like 00:00:01,500 --> 00:00:04,000.")
        start, end = _seconds(*times.groups("0")[:4]), _seconds(*times.groups("0")[4:])
        if end < start:
            raise InputError(f"{path}, line {number + 1}: The cue ends before it starts.")
        own = lines[number + 1 : following]
        if following < len(lines) and own and own[-1].strip().isdecimal():  # the next one's number
            own.pop()
        body = "\n".join(line.strip() for line in own)
        body = body.partition("\n\n")[0] if text.startswith("WEBVTT") else body  # then come notes and names
        if words := " ".join(_STYLES.sub("", body.replace("\\N", "\n")).split()):
            cues.append(Cue(start, end, words))
    return cues


def _seconds(hours: str, minutes: str, seconds: str, fraction: str) -> float:
    return 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}")


def cues_of(segment: "TimedSegment") -> Iterator[Cue]:
    """One, unless it is long and its words are timed."""
    parts = list(_split(segment.words or ()))
    if len(parts) == 1:
        yield Cue(segment.start, segment.end, segment.source_text)
        return
    starts = [segment.start, *(words[0].start for words in parts[1:])]
    for words, start, end in zip(parts, starts, [*starts[1:], segment.end], strict=True):
        yield Cue(start, end, _joined(words))


def _joined(words: Sequence["TimedWord"]) -> str:
    return "".join(" " * word.spaced + word.text for word in words).strip()


def _split(words: Sequence["TimedWord"]) -> Iterator[Sequence["TimedWord"]]:
    """Near the middle, and rather at punctuation or a pause."""
    columns = sum(1 + (character >= "\u2e80") for character in _joined(words))
    if len(words) < 2 or (columns <= _MOST_COLUMNS and words[-1].end - words[0].start <= _LONGEST_SECONDS):
        yield words
        return

    def merit(cut: int) -> float:
        gap, is_marked = words[cut].start - words[cut - 1].end, not words[cut - 1].text[-1:].isalnum()
        return min(gap, 0.3) + 0.3 * is_marked - abs(cut / len(words) - 0.5)

    cut = max(range(1, len(words)), key=merit)
    yield from _split(words[:cut])
    yield from _split(words[cut:])


def check_subtitle_path(path: str | os.PathLike[str]) -> None:
    """Refuse a path that `write_subtitles` would refuse, before the speech is made."""
    path = Path(os.path.expanduser(path))
    if path.suffix.lower() not in (*SUFFIXES, ".json"):
        raise InputError(f"Cannot tell a subtitle format from {path}. End it in .srt or .vtt, or else .json.")
    check_destination(path)


def write_segments(path: Path, segments: Sequence["TimedSegment"]) -> None:
    """As subtitles, or in full as JSON."""
    if path.suffix.lower() in SUFFIXES:
        write_subtitles(path, (cue for segment in segments for cue in cues_of(segment)))
    else:
        _write(path, json.dumps({"segments": [*map(asdict, segments)]}, ensure_ascii=False, indent=1) + "\n")


def write_subtitles(path: str | os.PathLike[str], cues: Iterable[Cue]) -> None:
    """Write the cues that have text, as UTF-8, in the format of the path's suffix."""
    check_subtitle_path(path)
    path = Path(path)
    shown = [cue for cue in cues if _lines(cue.text)]
    if path.suffix.lower() == ".vtt":
        content = "WEBVTT\n\n" + "".join(map(_vtt_block, shown))
    else:
        content = "".join(_srt_block(number, cue) for number, cue in enumerate(shown, 1))
    _write(path, content)


def _write(path: Path, content: str) -> None:
    path, data = path.expanduser(), content.encode(errors="replace")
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
    start = max(round(cue.start, 3), 0)
    end = max(cue.end, start + 0.001)  # WebVTT requires a cue to end after it starts
    return f"{clock(start, separator)} --> {clock(end, separator)}"


def clock(seconds: float, separator: str) -> str:
    ms = round(seconds * 1000)
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{separator}{ms % 1000:03}"
