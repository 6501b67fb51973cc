"""Subtitles as a timed script, and the subtitles of what was spoken."""

import html
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice._files import atomic_path, check_destination, is_stream, naming
from cosyvoice.errors import InputError
from cosyvoice.longform.script import SENTENCE_END, Item

if TYPE_CHECKING:
    from cosyvoice import TimedSegment, TimedWord

_LONGEST_SECONDS, _MOST_COLUMNS = 7, 84  # of a cue that is written: two lines of the usual width
_SENTENCE_GAP, _SENTENCE_SECONDS = 1.0, 15  # the most between the cues of one sentence, and for all of them
_TIME = r"(?:(\d{1,2}):)?([0-5]?\d):([0-5]?\d)(?:[.,:](\d{1,3}))?"
_TIMES = re.compile(rf"{_TIME}\s*(?:[-–—]+ ?>|→)\s*{_TIME}(?:\s+[\w-]+:\S+)*")
_LIKE_TIMES = re.compile(
    r"^\W*\d[\d:：.,]*\s*-->|^[\W\d]*\d[:：]\d\S*\s*(?:[-–—]+ ?>|→)|(?:\d:\d+:\d+[.,]\d.*){2}|^[\d:.,\s-]{20,}$"
)
_UNSEEN = re.compile(r"\ufeff\d*\s*$|[\ufeff\u200b\u200e\u200f\u202a-\u202e]|<\d[\d:.]+>")
_STYLES = re.compile(r"<rt>.*?</rt>|<(?!/?(?:break|strong|laughter)\b)/?[^\W\d][^<>]*>")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s+([^<>]+)>")
_TURN = re.compile(r"\s*(?:[-–—](?![-\d])|>>+)\s*")
_LABEL = re.compile(r"[\[(]([^\])]+)[\])]:?|([^\W\d][\w.'’# -]{0,30}?) ?(?:\([^()]*\) ?)?[:：](?![\d/])")
# Short brackets in a row are CosyVoice3's pinyin, and a remark within a line is speech.
_SOUNDS = re.compile(
    r"\[[^\]]{7,}\](?:\[[^\]]*\])*:?|(?<!\])\[[^\]]*\](?!\[):?|【[^】]*】"
    r"|[♪♫]$|[♪♫][^♪♫]*(?:(?<!\n)[♪♫])?|^\W*?"
    r"(?:\([^().!?]*\):?|（[^（）。！？]*）：?|\*[^*]+\*$)|\([^a-z()]*[A-Z]{2}[^a-z()]*\)"
    r"|(?<=[.!?]) \([^().!?]*\)$",
    re.MULTILINE,
)


def read_cues(text: str, path: Path, speakers: Collection[str]) -> list[Item]:
    """An item for each speaker's turn in a cue, or sentence across cues. A cue with nothing to say has no text."""
    events = _substation(text, path) if path.suffix.lower() in (".ass", ".ssa") else _subrip(text, path)
    items: list[Item] = []
    shown, shown_until, shown_by, labelled = list[str](), 0, "", None
    for line, event in sorted(events, key=lambda found: found[1].start):
        if event.end < event.start:
            raise InputError(f"{path}, line {line}: The cue ends before it starts.")
        lines = [one for one in _VOICE.sub("\n\0\\1\0", event.plaintext).split("\n") if _STYLES.sub("", one).strip()]
        lines = [" ".join(_STYLES.sub("", one).split()) for one in lines]
        # Rolling captions, and the layers of a sign, repeat what is still on the screen. A short cry is said twice.
        is_cry = len(lines) == len(shown) == 1 and len(lines[0]) < 20 and event.duration > 100
        is_rolling = event.name == shown_by and event.start < shown_until + 20 * (not is_cry)
        old = max(
            (size for size in range(1, len(lines) + 1) if is_rolling and lines[:size] == shown[-size:]), default=0
        )
        shown, shown_until, shown_by = lines, event.end, event.name
        if old and old == len(lines):
            items[-1] = replace(items[-1], end=max(items[-1].end or 0, event.end / 1000))
            continue
        turns, labelled = _turns(lines[old:], event.name.strip() or None, labelled, speakers)
        ends = [0, *accumulate(len(words) + 1 for _, words in turns)]
        times = pairwise((event.start + event.duration * end / ends[-1]) / 1000 for end in ends)
        for (speaker, words), (start, end) in zip(turns, times, strict=True):
            items.append(Item(words, line, path, speaker, start=start, end=end))
    return _whole_sentences(items)


def _subrip(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """pysubs2 takes whatever it does not know for a cue's text, so it is given the cues alone, with plain times."""
    from pysubs2 import SSAFile

    lines = [_UNSEEN.sub("", line) for line in text.split("\n")]
    kept, numbers, within = list[str](), list[int](), ""
    for number, (line, following) in enumerate(pairwise([*lines, ""]), 1):
        if times := _TIMES.fullmatch(unicodedata.normalize("NFKC", line).strip()):
            kept.append("\n0\n{}:{}:{},{} --> {}:{}:{},{}".format(*times.groups("0")))
            numbers.append(number)
            within = "cue"
        elif not line.strip():
            within = within if line and numbers[-1:] == [number - 1] else ""
        elif not within and re.match(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)", line):
            within = "note"
        elif _LIKE_TIMES.search(line) and (within != "note" or "-->" in line):
            raise InputError(f"{path}, line {number}: Write a cue's times like 00:00:01,500 --> 00:00:04,000.")
        elif (not within and _LIKE_TIMES.search(following)) or (
            line.strip().isdecimal() and (_LIKE_TIMES.search(following) or not (within or following.strip()))
        ):
            pass  # the next cue's name or number
        elif within == "cue" or (not within and numbers and path.suffix.lower() == ".srt" and not line.isdecimal()):
            kept.append(line)
            within = "cue"
        elif within != "note":
            raise InputError(f"{path}, line {number} belongs to no cue. Put a line of times before it.")
    return zip(numbers, SSAFile.from_string("\n".join([*kept, "", "0"]), "srt", keep_html_tags=True), strict=True)


def _substation(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    from pysubs2 import SSAFile

    if not re.search(r"(?im)^\s*(?:\[Events\]|Dialogue:)", text):
        raise InputError(f"{path} is not in the ASS format: it has no [Events].")
    for number, line in enumerate(text.split("\n"), 1):
        if line.lstrip().lower().startswith("dialogue"):
            try:
                (event,) = SSAFile.from_string(line, "ssa" if "Marked=" in line[:20] else "ass")
                if line.count(",") < 9 or event.start < 0:
                    raise ValueError
            except ValueError:
                raise InputError(f"{path}, line {number} lacks a field of a dialogue, or has a bad time.") from None
            if event.is_text and event.effect != "fx":  # the syllables that a karaoke template draws
                yield number, event


def _turns(
    lines: list[str], actor: str | None, labelled: str | None, speakers: Collection[str]
) -> tuple[list[tuple[str | None, str]], str | None]:
    """Who says what in a cue, and whose label holds after it. A label is in capitals, or names one of `speakers`."""
    turns: list[tuple[str | None, str]] = []
    for line in lines:
        if line.startswith("\0"):
            _, actor, line = line.split("\0", 2)
        if dash := _TURN.match(line := line.replace("&gt;", ">").strip()):
            line, labelled = line[dash.end() :], None
        if label := _LABEL.match(line):
            is_known = (name := label[1] or label[2]).casefold() in speakers
            if is_known or (label[2] and name.isupper() and len(re.findall(r"[^\W\d]\S*", name)) <= 2):
                line, labelled = line[label.end() :].strip(), name
        speaker, before = actor or labelled, ""
        if turns and turns[-1][0] == speaker:
            before = turns.pop()[1] + ("\0" if dash else "\n")  # a song without its closing note ends at a dash
        turns.append((speaker, before + line))
    turns = [(speaker, " ".join(_SOUNDS.sub(" ", one) for one in words.split("\0"))) for speaker, words in turns]
    spoken = [(speaker, " ".join(words.split())) for speaker, words in turns if re.search(r"\w", words)]
    return spoken or [(None, "")], labelled


def _whole_sentences(cues: list[Item]) -> list[Item]:
    """Where subtitles have no full stops, as Chinese ones seldom do, only a small letter shows that one goes on."""
    has_stops = sum(bool(SENTENCE_END.search(str(cue.text))) for cue in cues) > sum(bool(one.text) for one in cues) / 4
    items: list[Item] = []
    for cue in cues:
        last: Any = items[-1] if items else None
        if last and last.text and cue.text and last.speaker == cue.speaker:
            head, tail = re.sub(r"(?:\.\.\.|…)$", "", last.text), re.sub(r"^(?:\.\.\.|…)", "", str(cue.text)).strip()
            goes_on = (tail[:1].islower() or (has_stops and head == last.text)) and not SENTENCE_END.search(head)
            if goes_on and -0.1 <= cue.start - last.end <= _SENTENCE_GAP and cue.end - last.start <= _SENTENCE_SECONDS:
                cue = replace(items.pop(), text=f"{head.rstrip()} {tail}", end=cue.end)
        items.append(cue)
    return items


def check_subtitle_path(path: Path) -> None:
    if path.suffix.lower() not in (".srt", ".vtt", ".json"):
        raise InputError(f"Cannot tell a subtitle format from {path}. End it in .srt or .vtt, or else .json.")
    check_destination(path)


def write_subtitles(path: Path, segments: Sequence["TimedSegment"]) -> None:
    """As UTF-8, in the format of the path's suffix. JSON has the segments in full."""
    from pysubs2 import SSAEvent, SSAFile

    if (format := path.suffix.lower()[1:]) == "json":
        content = json.dumps({"segments": [*map(asdict, segments)]}, ensure_ascii=False, indent=1) + "\n"
    else:
        cues = SSAFile()
        for start, end, text in (cue for segment in segments for cue in _cues_of(segment)):
            text = " ".join(re.sub(r"</?(?:strong|laughter)>|<\|\w+\|>", "", text).split())
            # SRT has no escapes, and readers take a line with the long arrow for the start of a cue.
            text = html.escape(text, quote=False) if format == "vtt" else re.sub("-{2,}>", "->", text)
            # A word joiner, which is not seen, spoils whatever a player would take for a tag, a style or an escape.
            if text := re.sub(r"<(?=[^<>]*>)|\{(?=\\|\w:)|\\(?=[Nnhp])", "\\g<0>\u2060", text):
                cues.append(SSAEvent(first := round(start * 1000), max(round(end * 1000), first + 1), text))
        content = cues.to_string(format, keep_ssa_tags=True)
    with naming(path), nullcontext(path) if is_stream(path) else atomic_path(path) as file:
        file.write_bytes(content.encode(errors="replace"))


def _cues_of(segment: "TimedSegment") -> list[tuple[float, float, str]]:
    """One, unless it is long and its words are timed."""
    parts = list(_split(segment.words or ()))
    starts = [segment.start, *(words[0].start for words in parts[1:]), segment.end]
    return list(zip(starts, starts[1:], map(_joined, parts) if parts[1:] else [segment.source_text], strict=False))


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
