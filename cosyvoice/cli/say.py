"""`cosyvoice say`."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from cosyvoice.cli.model_options import add_model_options, add_speech_options, chosen_voice, load_model, speech_keywords
from cosyvoice.cli.text_input import add_encoding_flag, read_document, read_text
from cosyvoice.errors import CosyVoiceError, CosyVoiceWarning, InputError

STANDARD_STREAM = "-"
_WORD_LIST = "words.txt"
_PROGRESS_AFTER_SECONDS = 2


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("say", help="turn text into speech")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("text", nargs="?", help="what to say (default, or -: standard input, as it arrives)")
    source.add_argument("-f", "--file", help="a text, Markdown, HTML or subtitle file to read")
    add_encoding_flag(parser)
    parser.add_argument("-o", "--output", default="speech.wav", help="a file, or - for a pipe (default: %(default)s)")
    parser.add_argument("--subtitles", type=Path, metavar="FILE", help="also write .srt or .vtt, a cue a sentence")
    parser.add_argument("--stream", action="store_true", help="write audio as it is made, not a segment at a time")
    add_speech_options(parser)
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from cosyvoice.audio.encode import audio_file
    from cosyvoice.cli.subtitles import Cue, write_subtitles

    with ExitStack() as held:
        output, format = _destination(args, held)
        text = _text(args)
        total = len(text) if isinstance(text, str) else None
        if args.subtitles and isinstance(text, str):
            text = [text]  # streamed text goes by sentence, which is the size of a cue
        tts = held.enter_context(load_model(args))
        speak = tts.stream if args.stream else tts.speak_segments
        chunks = speak(text, chosen_voice(tts, args), **speech_keywords(args))
        check_words = word_checker(Path(tts.model_dir))
        file = held.enter_context(audio_file(output, tts.sample_rate, format=format, sample_rate=args.sample_rate))
        progress = held.enter_context(tqdm(total=total, unit=" characters", delay=_PROGRESS_AFTER_SECONDS))
        cues: list[Cue] = []
        for chunk in held.enter_context(closing(chunks)):
            file.write(chunk.samples)
            if chunk.finish_reason:
                check_words(chunk.text)
                cues.append(Cue(cues[-1].end if cues else 0, chunk.start + chunk.duration, chunk.source_text))
                progress.update(len(chunk.source_text))
        progress.update(total - progress.n if total else 0)
        if not cues:
            warnings.warn("The text holds nothing to say.", CosyVoiceWarning, stacklevel=1)
    if args.subtitles:  # only now, when a failure can no longer cost the audio
        try:
            write_subtitles(args.subtitles, cues)
        except (OSError, InputError) as error:
            raise CosyVoiceError(f"The audio was written, but {args.subtitles} was not: {error}") from error


def word_checker(model: Path) -> Callable[[str], None]:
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
    from cosyvoice.audio.destination import check_destination, is_stream
    from cosyvoice.audio.encode import format_for, media_type
    from cosyvoice.cli.subtitles import check_subtitle_path

    if args.subtitles:
        check_subtitle_path(args.subtitles)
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
