"""`cosyvoice say` and `batch`: their flags, as a script, a narrator and a writer."""

import argparse
import codecs
import os
import re
import stat
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice.cli.options import add_encoding_flag, add_model_options, chosen_voice, input_files, load_model
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.longform import Item, Narrator, Script, TakeCache, read_script, write_file, write_folder
from cosyvoice.longform.cache import DEFAULT_GB
from cosyvoice.longform.narrator import find_voice, voice_file
from cosyvoice.longform.script import MAX_BYTES, decode
from cosyvoice.longform.subtitles import check_subtitle_path
from cosyvoice.longform.writers import checked_format, named_files, with_room

if TYPE_CHECKING:
    from cosyvoice import TimedSegment

_OPTIONS = "instruction speed seed language text_frontend paragraph_pause verify timestamps".split()  # noqa: SIM905


def add_parsers(commands: Any) -> None:
    say = commands.add_parser("say", help="turn text, a book or subtitles into one audio file")
    source, add = say.add_mutually_exclusive_group(), say.add_argument
    source.add_argument("text", nargs="?", help="what to say (default, or -: standard input, as it arrives)")
    source.add_argument(
        "-f", "--file", action="append", help="a document, a table, or subtitles to dub; may be repeated"
    )
    add("-o", "--output", default="speech.wav", help="a file, or - for a pipe (default: %(default)s)")
    add("--subtitles", type=Path, metavar="FILE", help="also write .srt, .vtt or .json")
    add("--stream", action="store_true", help="write audio as it is made, not a sentence at a time")
    add("--duration", type=float, metavar="S", help="fit the speech to this time")
    add("--max-speed", type=float, default=1.5, help="of a dubbed cue (default: %(default)s)")
    add("--no-dub", dest="dub", action="store_false", help="read subtitles through, without their times")
    batch = commands.add_parser("batch", help="speak each row or chapter of a file into an audio file of its own")
    add = batch.add_argument
    add("file", help="one text a line; a table or JSON, with a text, name, voice and so on for each; or a document")
    add("-o", "--output", type=Path, required=True, help="a folder, for the files and their manifest")
    add("--chapters", action="store_true", help="write a file for each chapter")
    add("--subtitles", choices=["srt", "vtt", "json"], help="also write these beside each file")
    add("--join", type=Path, metavar="FILE", help="also write all rows as one file")
    add("--gap", type=float, default=0.5, metavar="S", help="between joined rows (default: %(default)s)")
    for parser, run in (say, _say), (batch, _batch):
        add = parser.add_argument
        add("--voice", help="a voice's name, or a recording to clone")
        add("--transcript", help="what that recording says")
        add("--transcribe", action="store_true", help="have Whisper write or check that")
        add("--speaker", action="append", default=[], metavar="NAME=VOICE", help="a part's voice; may be repeated")
        add("--instruction", help='how to speak, such as "Cheerfully"')
        add("--speed", type=float, default=1.0, help="0.25 to 4")
        add("--seed", type=int)
        add("--language", help="how to read numbers: zh, en or ja (default: told from each sentence)")
        add("--no-text-frontend", dest="text_frontend", action="store_false", help="take the text as it is")
        add("--paragraph-pause", type=float, metavar="S", help="between paragraphs (default: 0.8 at speed 1)")
        add("--verify", action="store_true", help="listen to each sentence, and retry one that is wrong")
        add("--timestamps", action="store_true", help="time each word, for the subtitles or the manifest")
        add("--resume", action="store_true", help="make only the sentences that are new or changed")
        add("--retake", action="append", default=[], metavar="WORDS", help="resume, but redo sentences with these")
        add("--cache-gb", type=float, default=DEFAULT_GB, help="for --resume; 0 keeps nothing (default: %(default)g)")
        add("--loudness", type=float, metavar="LUFS", help="of each sentence, such as -18")
        add("--title", help="for the tags (default: the document's)")
        add("--author", help="likewise")
        add("--format", help="wav, flac, mp3, opus, aac, m4b, m4a, pcm, mulaw or alaw (default: by the suffix)")
        add("--sample-rate", type=int, metavar="HZ")
        add_encoding_flag(parser)
        add_model_options(parser)
        parser.set_defaults(run=run)


def _say(args: argparse.Namespace) -> None:
    if args.subtitles:
        check_subtitle_path(args.subtitles.expanduser())
    elif args.timestamps:
        raise InputError("--timestamps needs --subtitles: a .json file for each word's times, or .srt or .vtt.")
    stdin = sys.stdin.fileno() if {args.text, *(args.file or ())} <= {None, "-"} else None
    with _own_stdout() if args.output == "-" else nullcontext(Path(args.output).expanduser()) as path:
        format, script = checked_format(path, args.format, args.sample_rate), _script(args, stdin)
        is_timed = any(item.start is not None for item in script.items)
        options = {"max_speed": args.max_speed, "stream": args.stream and not is_timed, "duration": args.duration}
        is_kept = args.resume or args.retake or any(item.file for item in script.items)
        with _narrator(args, script, is_kept, **options) as (narrator, keep):
            formats = {"format": format, "sample_rate": args.sample_rate, "subtitles": args.subtitles}
            checker = _word_checker(Path(narrator.tts.model_dir, "words.txt"))
            write_file(narrator, script, path, keep=[*keep, stdin], on_segment=checker, **formats)


def _batch(args: argparse.Namespace) -> None:
    script = read_script(args.file, args.encoding, by_line=not args.chapters, speakers=_speakers(args))
    script = Script(script.items, args.title or script.title, args.author or script.author)
    named_files(script.items, format := args.format or "wav", args.chapters)  # a bad name need not wait for the model
    flags = {name: getattr(args, name) for name in ("chapters", "sample_rate", "subtitles", "join", "gap")}
    with _narrator(args, script, True) as (narrator, keep):
        write_folder(narrator, script, args.output, format=format, keep=keep, **flags)


@contextmanager
def _narrator(
    args: argparse.Namespace, script: Script, is_kept: bool, **options: Any
) -> Iterator[tuple[Narrator, list[Any]]]:
    """With the files that it reads."""
    if not args.cache_gb and (args.resume or args.retake):
        raise InputError("--resume and --retake need the cache. Leave out --cache-gb 0.")
    names, cache = _speakers(args), TakeCache(max_gb=args.cache_gb) if is_kept and args.cache_gb else None
    options |= {name: getattr(args, name) for name in (*_OPTIONS, "resume", "retake", "loudness", "transcribe")}
    if absent := set(map(str.casefold, names)) - {(item.speaker or "").casefold() for item in script.items}:
        warnings.warn(f"No part is named {', '.join(sorted(absent))}.", CosyVoiceWarning, stacklevel=1)
    warnings.filterwarnings("ignore", "Speech for the segment")  # the writer tells it again, by its place in the file
    with load_model(args) as tts:
        speakers = {name: find_voice(tts, voice, None, Path(), args.transcribe) for name, voice in names.items()}
        narrator = Narrator(tts, chosen_voice(tts, args), speakers=speakers, cache=cache, **options)
        narrator.names |= {"": args.voice} | {name.casefold(): voice for name, voice in names.items()}
        yield narrator, [*input_files(tts, args), *(voice_file(tts, voice, Path()) for voice in names.values())]


def _speakers(args: argparse.Namespace) -> dict[str, str]:
    speakers = {name.strip(): voice for name, _, voice in (one.partition("=") for one in args.speaker)}
    if not all([*speakers, *speakers.values()]):
        raise InputError("Write --speaker as NAME=VOICE, such as Anna=anna.wav.")
    return speakers


def _script(args: argparse.Namespace, stdin: int | None) -> Script:
    """A plain file is read whole, so that a fault in it is found before any speech is made."""
    if stdin is not None and stat.S_ISREG(os.fstat(stdin).st_mode):
        scripts = [Script([Item(decode(sys.stdin.buffer.read(MAX_BYTES + 1), Path("The input"), args.encoding))])]
    elif stdin is not None or (args.file and not args.file[1:] and Path(args.file[0]).is_fifo()):
        if stdin is not None and sys.stdin.isatty():
            print("Reading text from the terminal; Ctrl-D ends it.", file=sys.stderr)
        scripts = [Script([Item(_arriving(args.file[0] if stdin is None else os.dup(stdin), args.encoding))])]
    else:
        scripts = [read_script(file, args.encoding, speakers=_speakers(args)) for file in args.file or ()]
    items = [] if scripts else [Item(args.text)]
    for script in scripts:
        if scripts[1:] and script.items and not (first := script.items[0]).chapter:
            script.items[0] = replace(first, chapter=script.title or Path(first.file or "").stem)
        items += script.items if args.dub else [replace(item, start=None, end=None) for item in script.items]
    with_room(items)  # refuses bad times now
    if args.duration is not None and len(items) + any(item.start is not None for item in items) > 1:
        if args.speaker or any(item.start is not None or item.voice or item.options for item in items):
            raise InputError("--duration takes one voice, and no cues with times of their own. Try --no-dub.")
        items = [replace(items[0], text="\n\n".join(str(item.text) for item in items))]
    book = scripts[0] if len(scripts) == 1 else Script([])
    return Script(items, args.title or book.title, args.author or book.author)


def _arriving(source: int | str, encoding: str | None) -> Iterator[str]:
    # Not sys.stdin itself: a thread that is blocked in it would abort the interpreter's exit.
    with open(source, "rb", buffering=0) as file:
        try:
            yield from codecs.iterdecode(iter(partial(file.read, 1 << 16), b""), encoding or "utf-8-sig")
        except UnicodeError:
            raise InputError(f"The text is not in {encoding or 'UTF-8'}. Name its encoding with --encoding.") from None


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


def _word_checker(listed: Path) -> Callable[["TimedSegment"], None] | None:
    """For a model that lists its vocabulary, a function that warns of a segment's words outside it."""
    known = set(listed.read_text(encoding="utf-8").split()) if listed.is_file() else set()

    def check(segment: "TimedSegment") -> None:
        if unknown := set(re.findall(r"\w+(?:'\w+)*", segment.text.lower())) - known:
            known.update(unknown)  # each counts once
            message = (
                f"This model was not trained to say {len(unknown)} word(s) of the segment at {segment.start:.1f} s."
            )
            warnings.warn(f"{message} Its words are in {listed}.", CosyVoiceWarning, stacklevel=1)

    return check if known else None
