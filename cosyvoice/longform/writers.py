"""Takes into one file, a timed track or a folder of files."""

import hashlib
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from fractions import Fraction
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from cosyvoice._files import (
    atomic_path,
    check_destination,
    check_distinct,
    is_plain_name,
    is_stream,
    locked,
    naming,
    scratch_path,
)
from cosyvoice.audio.decode import read_audio
from cosyvoice.audio.encode import StreamEncoder, audio_file, format_for
from cosyvoice.audio.resample import resample
from cosyvoice.audio.silence import speech_bounds
from cosyvoice.errors import CosyVoiceError, CosyVoiceWarning, InputError
from cosyvoice.longform.narrator import FRAME_SECONDS, Narrator, Take, segment_from, voice_file
from cosyvoice.longform.script import PLAIN, Item, Script
from cosyvoice.longform.subtitles import check_subtitle_path, write_subtitles

if TYPE_CHECKING:
    from cosyvoice import TimedSegment

MANIFEST_NAME = "batch-manifest.jsonl"
_TAGGED = {"m4b": "ipod", "m4a": "ipod", "mp3": "mp3"}  # and their muxers; that of Ogg puts chapters up to 1 s late
_AAC_DELAY = 1024  # samples that the encoder puts in front
_MOST_MP3_CHAPTERS = 255  # ID3 counts them in a byte
_LONGEST_CUE, _LONGEST_GAP = 600, 7200  # seconds; more is a slip in the hours
_BREATH_SECONDS = 0.1  # before the next cue, into which one does not run on
_PROGRESS_AFTER_SECONDS = 2
StrPath = str | os.PathLike[str]


def write_file(
    narrator: Narrator,
    script: Script,
    path: StrPath,
    *,
    format: str | None = None,
    sample_rate: int | None = None,
    subtitles: StrPath | None = None,
    keep: Iterable[Path | str | int | None] = (),
    on_segment: Callable[["TimedSegment"], None] | None = None,
) -> None:
    """Write a script as one file, with its chapters and tags. Items with times make a timed track.

    Args:
        path, format, sample_rate: As for `Audio.save`, with m4b and m4a too.
        subtitles: An .srt, .vtt or .json file.
        keep: Files that no output may replace, besides those that the script names.
        on_segment: Called with each `TimedSegment`, as it is written.
    """
    path, subtitles = Path(path).expanduser(), Path(subtitles).expanduser() if subtitles else None
    format, segments, count = checked_format(path, format, sample_rate), [], 0
    items = with_room(narrator.with_preamble(script.items))
    if subtitles:
        check_subtitle_path(subtitles)
    check_distinct([path, subtitles], [*keep, *_inputs(narrator, script)])
    with (
        _track(path, format, narrator.tts.sample_rate, sample_rate, script) as track,
        closing(_with_progress(narrator.takes(items), items)) as takes,
    ):
        for count, segment in enumerate(track.add(takes, narrator.options["paragraph_pause"]), 1):  # noqa: B007
            segments += [segment] if subtitles else []
            if on_segment:
                on_segment(segment)
        track.flush(round(max((item.end or 0 for item in script.items), default=0) * track.rate))
    if not count:
        _warn("The text holds nothing to say.")
    try:
        if subtitles:  # only now, when a failure can no longer cost the audio
            write_subtitles(subtitles, segments)
    except OSError as error:
        raise CosyVoiceError(f"The audio was written, but {subtitles} was not: {error}") from error


def write_folder(
    narrator: Narrator,
    script: Script,
    folder: StrPath,
    *,
    chapters: bool = False,
    format: str = "wav",
    sample_rate: int | None = None,
    subtitles: str | None = None,
    join: StrPath | None = None,
    gap: float = 0.5,
    keep: Iterable[Path | str | int | None] = (),
) -> None:
    """Write a file for each item, and a manifest. If some cannot be spoken, `InputError` comes after the rest are made.

    Args:
        chapters: Write a file for each chapter instead.
        format, sample_rate, keep: As for `write_file`.
        subtitles: "srt", "vtt" or "json", for such a file beside each.
        join, gap: Also write all as this one file, so many seconds apart.
    """
    folder, join = Path(folder).expanduser(), Path(join).expanduser() if join else None
    items = narrator.with_preamble(script.items) if chapters else script.items
    files, rate = named_files(items, format, chapters), narrator.tts.sample_rate
    folder.mkdir(parents=True, exist_ok=True)
    checked_format(manifest := folder / MANIFEST_NAME, format, sample_rate)
    if join and (chapters or format in ("pcm", "mulaw", "alaw") or not 0 <= gap <= 10):
        raise InputError("--join takes rows in a format with a header, such as wav, and a --gap from 0 to 10 seconds.")
    joined_format = checked_format(join, None, sample_rate) if join else ""
    outputs = [*map(folder.joinpath, files), *filter(None, [join])]
    beside = {path: path.with_suffix(f".{subtitles}") for path in outputs if subtitles}
    check_subtitle_path(manifest.with_suffix(f".{subtitles or 'srt'}"))
    check_distinct([*outputs, *beside.values(), manifest], [*keep, *_inputs(narrator, script)])
    earlier, requests, entries = dict(_read_manifest(manifest)), dict[str, str](), dict[str, Any]()

    def unfinished() -> Iterator[Item]:
        for file, items in files.items():
            setup = [narrator.loudness, format, sample_rate, script.title, script.author, chapters and items[0].chapter]
            keys, retaken = zip(*map(narrator.identity, items), strict=True)
            speech = [narrator.options["paragraph_pause"] * (len(items) > 1), keys]
            request = requests[file] = hashlib.sha256(json.dumps([setup, speech]).encode()).hexdigest()
            if narrator.resume and not any(retaken) and (entry := earlier.get((file, request, _digest(folder / file)))):
                entries[file] = {key: entry[key] for key in entry if key != "start"} | {"line": items[0].line}
            else:
                yield from items

    with closing(_with_progress(narrator.takes(unfinished()), [*chain(*files.values())])) as takes:
        for file, own in groupby(takes, key=lambda take: str(take[0].name)):
            first = files[file][0]
            tags = Script([], first.chapter if chapters else None, script.author)
            entry = entries[file] = {"line": first.line, "file": None, "text": tags.title if chapters else first.text}
            is_row = first.options is not None or not first.file or first.file.suffix.lower() in PLAIN
            try:
                with atomic_path(folder / file) as scratch:
                    with _track(scratch, format, rate, sample_rate, tags, script.title) as track:
                        segments = [*map(asdict, track.add(own, narrator.options["paragraph_pause"]))]
                    if not (track.position or is_row):
                        raise _NothingToSay
                    is_cut = any(one["finish_reason"] == "length" for one in segments)
                    entry |= {"file": file, "voice": narrator.voice_name(first), "seconds": track.position / rate}
                    entry |= {"finish_reason": "length" if is_cut else "stop", "segments": segments}
                    entry |= {"request": requests[file], "sha256": _digest(scratch)}
                    # Before its file appears, so that none lacks one; and on a new line, after one that a kill cut.
                    with locked(manifest), naming(manifest), manifest.open("ab+") as journal:
                        is_open = journal.tell() and journal.seek(-1, 2) >= 0 and journal.read(1) != b"\n"
                        journal.write(b"\n" * bool(is_open) + _line(entry))
            except _NothingToSay:
                pass
            except InputError as error:
                entry["error"] = str(error)
                _warn(str(error))
    ordered = [entries[file] for file in files]
    _rewrite_manifest(manifest, ordered)
    made = [(entry, items[0]) for entry, items in zip(ordered, files.values(), strict=True) if entry["file"]]
    for entry, _ in made if subtitles else ():
        write_subtitles(beside[folder / entry["file"]], [*map(segment_from, entry["segments"])])
    if refused := [str(entry["line"]) for entry in ordered if "error" in entry]:
        remedy = f" {join} was not written: mend them, and add --resume." if join else ""
        raise InputError(f"Of {len(files)} lines, these were not spoken: {', '.join(refused)}.{remedy}")
    if join:
        with _track(join, joined_format, sample_rate or rate, sample_rate, script) as track:
            for entry, item in made:
                if entry["seconds"]:
                    entry["start"] = track.append(folder / entry["file"], gap, item.chapter)
        _rewrite_manifest(manifest, ordered)
        if subtitles:
            placed = ((segment_from(one), entry["start"]) for entry, _ in made for one in entry["segments"])
            write_subtitles(beside[join], [_moved(one, start, start, math.inf) for one, start in placed])


class _NothingToSay(Exception):
    """Markup or a sound caption alone gives no file."""


def checked_format(path: Path, format: str | None, sample_rate: int | None) -> str:
    """The format of a file. What cannot be written is refused now, before any speech is made."""
    check_destination(path)
    suffix = path.suffix.lower()[1:]
    format = format or (suffix if suffix in _TAGGED else "wav" if is_stream(path) and not suffix else format_for(path))
    if _TAGGED.get(format) == "ipod" and is_stream(path):
        raise InputError(f"{format} cannot be written to a pipe. Give a file, or take aac.")
    StreamEncoder("aac" if _TAGGED.get(format) == "ipod" else format, 24_000, sample_rate).finish()
    return format


def with_room(items: list[Item]) -> list[Item]:
    """Timed items in order, each of which ends where the silence after it does."""
    if not any(item.start is not None for item in items):
        return items
    if untimed := [item for item in items if item.start is None]:
        raise InputError(f"{untimed[0].place} has no time, though other items have. Add --no-dub.")
    cues: list[Any] = sorted(items, key=lambda item: item.start or 0)
    for before, cue in zip([0, *(one.start for one in cues)], cues, strict=False):
        if (cue.end or 0) - cue.start > _LONGEST_CUE or cue.start - before > _LONGEST_GAP:
            raise InputError(f"{cue.place}: The cue lasts over 10 minutes, or comes 2 hours late. Check its times.")
    spoken = [cue for cue in cues if cue.text]
    limits = [*(cue.start - _BREATH_SECONDS for cue in spoken[1:]), math.inf]
    return [replace(cue, end=max(cue.end or 0, limit)) for cue, limit in zip(spoken, limits, strict=False)]


def named_files(items: list[Item], format: str, chapters: bool) -> dict[str, list[Item]]:
    """The items of each file, with its name and without times."""
    from pathvalidate import sanitize_filename

    files: dict[str, list[Item]] = {}
    owners: dict[str, Item] = {}
    for number, item in enumerate(items, 1):
        item = item if item.line else replace(item, line=number)
        if not chapters:
            file = (f"{item.line:05}" if item.name is None else item.name.removesuffix(f".{format}")) + f".{format}"
        elif item.chapter or not files:
            title = sanitize_filename(item.chapter or "", max_len=120).encode(sys.getfilesystemencoding(), "ignore")
            file = f"{len(files) + 1:03} {os.fsdecode(title)}".strip(". ") + f".{format}"
        owner = owners.setdefault(file.casefold(), item)
        if owner is not item and not chapters and (owner.name or item.name):
            raise InputError(f"{item.place}: The name {file!r} is that of line {owner.line} too.")
        if owner is item and not is_plain_name(file):
            remedy = "" if file.isascii() else " In an ASCII locale, set PYTHONUTF8=1."
            raise InputError(f"{item.place}: {file!a} is not a plain file name here.{remedy}")
        files.setdefault(file, []).append(replace(item, name=file, start=None, end=None))
    return files


def _inputs(narrator: Narrator, script: Script) -> list[Path | None]:
    named = {(item.file, item.voice) for item in script.items}
    voices = [voice_file(narrator.tts, voice, file.parent if file else Path()) for file, voice in named if voice]
    return [*voices, *(file for file, _ in named)]


def _with_progress(takes: Generator[Take, None, None], items: list[Item]) -> Generator[Take, None, None]:
    """On a terminal: the chapter, and the time left by the characters that remain."""
    starts = [0, *accumulate(len(item.text) if isinstance(item.text, str) else 0 for item in items)]
    places, shown = zip(items, starts, strict=False), "{desc}{percentage:3.0f}% |{bar}| {elapsed}, {remaining} left"
    total, last = starts[-1], None
    bar = tqdm(total=total, bar_format=shown, smoothing=0.02, delay=_PROGRESS_AFTER_SECONDS, disable=not total or None)
    with bar, closing(takes):
        for item, result in takes:
            if item is not last:
                if title := (last := item).chapter:
                    bar.set_description(title[:40], refresh=False)
                bar.update(max(next(start for one, start in places if one is item) - bar.n, 0))
            yield item, result
            with suppress(InputError):
                bar.update(sum(len(one.source_text) for one in getattr(result(), "segments", ())))
        bar.update(total - bar.n)


class _Track:
    """Places takes in time. They are mixed where they overlap, so a pause runs from word to word and no cue is late."""

    def __init__(self, write: Callable[[np.ndarray], None], rate: int) -> None:
        self._write, self.rate, self.position = write, rate, 0
        self._ahead = np.zeros(0, np.float32)
        self.chapters: list[tuple[int, str]] = []

    def add(self, takes: Iterable[Take], paragraph_pause: float) -> Iterator["TimedSegment"]:
        rate, pause, least, last, chapter = self.rate, 0.0, 0.0, None, None
        for item, take in takes:
            if item is not last:
                chapter, last = item.chapter or chapter, item
                least = paragraph_pause * (2 if chapter else 1) * bool(self.position)
            try:
                audio = take()
            except InputError as error:
                raise InputError(f"{item.place}: {error}", code=error.code) if item.file else error from None
            if isinstance(audio, float):
                pause += audio
                continue
            is_chunk = hasattr(audio, "start")  # of a stream, which goes out as it is
            first, end = (0, len(audio.samples)) if is_chunk else speech_bounds(audio.samples, rate)
            if item.start is not None:
                begin = round(item.start * rate)
            elif gap := max(pause, least):
                begin = self.position + round(max(gap - 2 * FRAME_SECONDS, 0) * rate)  # the bounds leave some silence
            else:
                begin = self.position + len(self._ahead) + first
            if chapter:
                self.chapters.append((max(begin - rate // 4, self.position), chapter))
            self._mix(audio.samples, begin - first)
            self.flush(begin if item.start is not None else begin - first + end)
            pause, least, chapter = 0.0, 0.0, None
            bounds = (0, math.inf) if is_chunk else (begin / rate, (begin - first + end) / rate)
            if item.end is not None and (excess := bounds[1] - item.end) > FRAME_SECONDS:
                _warn(f"{item.place}: The cue at {_clock(bounds[0])} overruns by {excess:.2f} s.")
            for one in audio.segments:
                yield (one := _moved(one, (begin - first) / rate - getattr(audio, "start", 0), *bounds))
                if one.finish_reason == "length" or one.differences:
                    cause = "differs from its text" if one.differences else "was cut at the length limit"
                    place, remedy = (f"{item.place}: ", "--retake") if item.file else ("", "another seed")
                    _warn(f"{place}The speech may be wrong at {_clock(one.start)}: it {cause}. Try {remedy}.")
        self.flush(self.position + max(len(self._ahead), round(pause * rate)))

    def append(self, file: Path, gap: float, chapter: str | None) -> float:
        """Add an audio file after a gap, and return when it starts."""
        clip, start = read_audio(file), self.position + round(gap * self.rate) * bool(self.position)
        self.chapters += [(start, chapter)] if chapter else []
        self._mix(np.asarray(resample(clip.samples, clip.rate, self.rate)), start)
        self.flush(self.position + len(self._ahead))
        return start / self.rate

    def flush(self, until: int) -> None:
        while (count := min(until - self.position, 10 * self.rate)) > 0:
            self._write(np.pad(self._ahead[:count], (0, max(count - len(self._ahead), 0))))
            self.position, self._ahead = self.position + count, self._ahead[count:]

    def _mix(self, samples: np.ndarray, at: int) -> None:
        self.flush(at)
        samples = samples[self.position - at :]
        self._ahead = np.pad(self._ahead, (0, max(len(samples) - len(self._ahead), 0)))
        self._ahead[: len(samples)] += samples


@contextmanager
def _track(
    path: Path, format: str, rate: int, sample_rate: int | None, script: Script, album: str | None = None
) -> Iterator[_Track]:
    """A header holds the chapters' times, so tagged audio is encoded first, and then copied into its container."""
    given = {"title": script.title, "album": album or script.title, "artist": script.author}
    is_mp4, tags = _TAGGED.get(format) == "ipod", {name: value for name, value in given.items() if value}
    has_tags = tags or any(item.chapter for item in script.items)
    if not (is_mp4 or (format in _TAGGED and has_tags)) or is_stream(path):
        with naming(path), audio_file(path, rate, format=format, sample_rate=sample_rate) as file:
            yield _Track(file.write, rate)
        return
    import av

    with atomic_path(path) as tagged, scratch_path(tagged) as plain:
        with audio_file(plain, rate, format="aac" if is_mp4 else format, sample_rate=sample_rate) as file:
            yield (track := _Track(file.write, rate))
        # In the muxer's own ticks, a chapter of over 76 s overflows, and drops out of the QuickTime chapter track.
        options = {"movie_timescale": "1000"} if is_mp4 else {}
        with av.open(str(plain)) as source, av.open(str(tagged), "w", _TAGGED[format], options=options) as copy:
            stream = copy.add_stream_from_template(old := source.streams.audio[0])
            copy.metadata.update(tags)
            # Players take the first chapter to start at zero.
            has_opening = not track.chapters or track.chapters[0][0] > rate // 2
            marks = [(0, script.title or "Opening")] * has_opening + track.chapters
            if not is_mp4 and len(marks) > _MOST_MP3_CHAPTERS:
                _warn(f"An MP3 lists at most {_MOST_MP3_CHAPTERS} chapters, so players may miss some. Take m4b.")
            times = [0, *(start * 1000 // rate for start, _ in marks[1:]), track.position * 1000 // rate]
            chapters: list[Any] = [
                {"id": index, "start": start, "end": end, "time_base": Fraction(1, 1000), "metadata": {"title": title}}
                for index, ((start, end), (_, title)) in enumerate(zip(pairwise(times), marks, strict=True))
            ]
            copy.set_chapters(chapters if track.chapters else [])
            delay = round(Fraction(_AAC_DELAY * is_mp4, old.codec_context.sample_rate) / (old.time_base or 1))
            for packet in source.demux(old):
                if packet.pts is not None and packet.size:
                    packet.pts = packet.dts = packet.pts - delay
                    packet.stream = stream
                    copy.mux(packet)


def _moved(part: Any, shift: float, earliest: float, latest: float) -> Any:
    start, end = (min(max(time + shift, earliest), latest) for time in (part.start, part.end))
    words = getattr(part, "words", None)
    inner = {"words": tuple(_moved(one, shift, earliest, latest) for one in words)} if words else {}
    return replace(part, start=start, end=end, **inner)


def _read_manifest(path: Path) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError, LookupError, TypeError):  # cut short by a kill, or of a row with no file
            entry = json.loads(line)
            yield tuple(str(entry[key]) for key in ("file", "request", "sha256")), entry


def _rewrite_manifest(path: Path, entries: list[dict[str, Any]]) -> None:
    """This run's entries, and then those of the folder's other files, which another run made."""
    ours = {entry["file"] for entry in entries}
    with locked(path), atomic_path(path) as scratch:
        found = _read_manifest(path)
        others = [entry for (file, *_), entry in found if file not in ours and os.path.isfile(path.parent / file)]
        scratch.write_bytes(b"".join(map(_line, [*entries, *others])))


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _digest(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _clock(seconds: float) -> str:
    return f"{seconds // 3600:02.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60:06.3f}".replace(".", ",")


def _warn(message: str) -> None:
    """Warnings end up in logs, so they give places and times, and never the words."""
    warnings.warn_explicit(message, CosyVoiceWarning, filename="cosyvoice", lineno=0)
