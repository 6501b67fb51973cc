"""`cosyvoice say`: a text, or subtitles at their times, to one track."""

import argparse
import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from cosyvoice._files import check_destination, is_stream
from cosyvoice.audio.encode import audio_file, format_for, media_type
from cosyvoice.audio.silence import speech_bounds
from cosyvoice.cli.options import (
    add_model_options,
    add_speech_options,
    chosen_voice,
    load_model,
    parallel_map,
    speech_keywords,
)
from cosyvoice.cli.subtitles import SUFFIXES, Cue, check_subtitle_path, clock, read_cues, write_segments
from cosyvoice.cli.text_input import add_encoding_flag, read_document, read_text
from cosyvoice.errors import CosyVoiceError, CosyVoiceWarning, InputError

if TYPE_CHECKING:
    from cosyvoice import Audio, CosyVoice2, TimedSegment, Voice

STANDARD_STREAM = "-"
_PARAGRAPH_SECONDS = 0.8  # at speed 1
_WORD_LIST = "words.txt"
_PROGRESS_AFTER_SECONDS = 2
_FRAME_SECONDS = 0.02
_MOST_FITS = 3  # a break does not shrink with the speech, so one may not do


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("say", help="turn text into speech")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("text", nargs="?", help="what to say (default, or -: standard input, as it arrives)")
    source.add_argument("-f", "--file", help="a text, Markdown or HTML file to read, or .srt or .vtt to dub")
    add_encoding_flag(parser)
    parser.add_argument("-o", "--output", default="speech.wav", help="a file, or - for a pipe (default: %(default)s)")
    parser.add_argument("--subtitles", type=Path, metavar="FILE", help="also write .srt, .vtt or .json")
    parser.add_argument("--stream", action="store_true", help="write audio as it is made, not a segment at a time")
    parser.add_argument("--duration", type=float, metavar="S", help="fit the speech to this time")
    parser.add_argument("--max-speed", type=float, default=1.5, help="of a dubbed cue (default: %(default)s)")
    parser.add_argument(
        "--no-dub", dest="dub", action="store_false", help="read subtitles through, without their times"
    )
    add_speech_options(parser)
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    with ExitStack() as held:
        output, format = _destination(args, held)
        text = _text(args)
        cues = _cues(args, text)
        total = sum(len(cue.text) for cue in cues) or (len(text) if isinstance(text, str) else None)
        tts = held.enter_context(load_model(args))
        pieces = _speak(tts, text, cues, args)
        check_words = _word_checker(Path(tts.model_dir))
        file = held.enter_context(audio_file(output, tts.sample_rate, format=format, sample_rate=args.sample_rate))
        progress = held.enter_context(tqdm(total=total, unit=" characters", delay=_PROGRESS_AFTER_SECONDS))
        segments: list[TimedSegment] = []
        for piece in held.enter_context(closing(pieces)):
            file.write(piece.samples)
            for segment in piece.segments:
                check_words(segment.text)
                segments.append(segment)
                progress.update(len(segment.source_text))
        progress.update(total - progress.n if total else 0)
        if not segments:
            warnings.warn("The text holds nothing to say.", CosyVoiceWarning, stacklevel=1)
    if args.subtitles:  # only now, when a failure can no longer cost the audio
        try:
            write_segments(args.subtitles, segments)
        except (OSError, InputError) as error:
            raise CosyVoiceError(f"The audio was written, but {args.subtitles} was not: {error}") from error


def _cues(args: argparse.Namespace, text: str | Iterable[str]) -> list[Cue]:
    """Those to be dubbed."""
    if not (args.dub and args.file and Path(args.file).suffix.lower() in SUFFIXES):
        return []
    if args.duration is not None:
        raise InputError("The cues have their own times. Leave out --duration, or add --no-dub.")
    if not (cues := read_cues("".join(text), args.file)):
        warnings.warn(
            f"{args.file} has no cue with times and text, so it is not dubbed.", CosyVoiceWarning, stacklevel=1
        )
    return cues


def _speak(
    tts: "CosyVoice2", text: str | Iterable[str], cues: list[Cue], args: argparse.Namespace
) -> Generator["Audio", None, None]:
    voice, keywords = chosen_voice(tts, args), speech_keywords(args)
    if cues:
        return _dub(tts, voice, cues, keywords, args)
    if args.subtitles and isinstance(text, str):
        text = [text]  # streamed text goes by sentence, which is the size of a cue
    if args.paragraph_pause is None:
        keywords["paragraph_pause"] = _PARAGRAPH_SECONDS / max(args.speed, 0.25)
    return (tts.stream if args.stream else tts.speak_segments)(text, voice, duration=args.duration, **keywords)


def _word_checker(model: Path) -> Callable[[str], None]:
    """For a model that lists its vocabulary, a function that names the words of a text outside it."""
    if not (model / _WORD_LIST).is_file():
        return lambda text: None
    known = set((model / _WORD_LIST).read_text(encoding="utf-8").split())

    def check(text: str) -> None:
        if unknown := [word for word in dict.fromkeys(re.findall(r"\w+(?:'\w+)*", text.lower())) if word not in known]:
            known.update(unknown)  # each is named once
            message = f"This model was not trained to say: {', '.join(unknown)}. Its words are in {model / _WORD_LIST}."
            warnings.warn(message, CosyVoiceWarning, stacklevel=1)

    return check


def _text(args: argparse.Namespace) -> str | Iterable[str]:
    """A plain file is read whole, so that a fault in it is found before any speech is made."""
    if args.text not in (None, STANDARD_STREAM):
        return args.text
    if args.file in (None, STANDARD_STREAM):
        if sys.stdin.isatty():
            print("Reading text from the terminal; Ctrl-D ends it.", file=sys.stderr)
        return _arriving(os.dup(sys.stdin.fileno()), args.encoding)
    read = _arriving if Path(args.file).is_fifo() else read_document
    return read(args.file, args.encoding)


def _arriving(source: int | str, encoding: str | None) -> Iterator[str]:
    # Not sys.stdin itself: a thread that is blocked in it would abort the interpreter's exit.
    with open(source, "rb") as file:
        yield from read_text(file, encoding)


def _destination(args: argparse.Namespace, held: ExitStack) -> tuple[Path, str]:
    """Refuse what cannot be written now, before the model is loaded."""

    if args.subtitles:
        check_subtitle_path(args.subtitles)
    elif args.timestamps:
        raise InputError("--timestamps needs --subtitles: a .json file for each word's times, or .srt or .vtt.")
    output = held.enter_context(_own_stdout()) if args.output == STANDARD_STREAM else Path(args.output).expanduser()
    check_destination(output)
    piped = args.output == STANDARD_STREAM or (is_stream(output) and not output.suffix)
    format = args.format or ("wav" if piped else format_for(output))
    media_type(format)
    return output, format


@contextmanager
def _own_stdout() -> Iterator[Path]:
    """Keep the pipe for audio alone: whatever a library or child process prints goes to stderr meanwhile."""
    if sys.stdout.isatty():
        raise InputError("Audio is not written to a terminal. Pipe it to a player, or give -o a file.")
    pipe = os.dup(1)
    os.dup2(2, 1)
    try:
        yield Path(f"/dev/fd/{pipe}")
    finally:
        sys.stdout.flush()
        os.dup2(pipe, 1)
        os.close(pipe)


def _dub(
    tts: "CosyVoice2", voice: "Voice", cues: list[Cue], keywords: dict[str, Any], args: argparse.Namespace
) -> Generator["Audio", None, None]:
    """The track in pieces. Cues that overlap are mixed, so that none is late."""
    from cosyvoice import Audio

    rate, position, ahead = tts.sample_rate, 0, np.zeros(0, np.float32)
    if not 0.25 <= args.max_speed <= 4:
        raise InputError(f"--max-speed must be from 0.25 to 4, not {args.max_speed:g}.")

    def up_to(seconds: float) -> Generator[Audio, None, None]:
        nonlocal position, ahead
        while (count := min(round(seconds * rate) - position, 10 * rate)) > 0:
            yield Audio(_padded(ahead[:count], count), rate)
            position, ahead = position + count, ahead[count:]

    cues = sorted(cues, key=lambda cue: cue.start)
    for cue, audio in zip(
        cues, parallel_map(partial(_fit, tts, voice, keywords, args.max_speed), cues, args), strict=True
    ):
        yield from up_to(cue.start)
        size = max(len(ahead), len(audio.samples))
        ahead = _padded(ahead, size) + _padded(audio.samples, size)
        yield replace(audio, samples=ahead[:0])
        if (excess := cue.start + audio.duration - cue.end) > _FRAME_SECONDS:
            message = f"The cue at {clock(cue.start, ',')} overruns by {excess:.2f} s: {cue.text}"
            warnings.warn(message, CosyVoiceWarning, stacklevel=1)
    yield from up_to(max((position + len(ahead)) / rate, *(cue.end for cue in cues)))


def _padded(samples: np.ndarray, size: int) -> np.ndarray:
    return np.pad(samples, (0, size - len(samples)))


def _fit(tts: "CosyVoice2", voice: "Voice", keywords: dict[str, Any], max_speed: float, cue: Cue) -> "Audio":
    """Without its silent ends, and with times in the track. One seed gives each speed the same speech."""
    keywords, room = dict(keywords), cue.end - cue.start
    if keywords["seed"] is None:
        keywords["seed"] = random.getrandbits(62)
    for _ in range(_MOST_FITS):
        audio = tts.speak(cue.text, voice, **keywords)
        start, end = speech_bounds(audio.samples, rate := audio.sample_rate)
        if (seconds := (end - start) / rate) <= room or keywords["speed"] >= max_speed:
            break
        keywords["speed"] = min(keywords["speed"] * seconds / max(room - _FRAME_SECONDS, _FRAME_SECONDS), max_speed)

    def moved(part: Any) -> Any:
        begins, ends = (cue.start + min(max(time - start / rate, 0), seconds) for time in (part.start, part.end))
        inner = {"words": tuple(map(moved, part.words))} if getattr(part, "words", None) else {}
        return replace(part, start=begins, end=ends, **inner)

    return replace(audio, samples=audio.samples[start:end], segments=tuple(map(moved, audio.segments)))
