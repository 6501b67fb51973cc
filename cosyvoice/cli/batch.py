"""`cosyvoice batch`."""

import argparse
import sys
from collections import deque
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice.cli.model_options import add_model_options, add_speech_options, chosen_voice, load_model, speech_keywords
from cosyvoice.cli.text_input import MARKED_UP, add_encoding_flag, read_lines
from cosyvoice.errors import InputError

if TYPE_CHECKING:
    from cosyvoice import Audio, CosyVoice2


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("batch", help="speak each line of a file into an audio file of its own")
    parser.add_argument("file", help="one text a line")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder; files are named by line number")
    add_encoding_flag(parser)
    add_speech_options(parser)
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from cosyvoice.audio.encode import media_type

    lines = read_lines(args.file, args.encoding)
    format = args.format or "wav"
    media_type(format)  # refuses an unknown one
    is_marked_up = Path(args.file).suffix.lower() in MARKED_UP
    folder = args.output.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    refused = []
    with load_model(args) as tts, closing(_speak_lines(tts, lines, args)) as results:
        for number, result in tqdm(results, total=len(lines), unit=" lines"):
            if isinstance(result, InputError):
                tqdm.write(f"error: {args.file}, line {number}: {result}", file=sys.stderr)
                refused.append(str(number))
            elif result.duration or not is_marked_up:
                result.save(folder / f"{number:05}.{format}", sample_rate=args.sample_rate)
    if refused:
        raise InputError(f"Of {len(lines)} lines, these were not spoken: {', '.join(refused)}.")


def _speak_lines(
    tts: "CosyVoice2", lines: dict[int, str], args: argparse.Namespace
) -> Generator[tuple[int, "Audio | InputError"], None, None]:
    """Each line's audio or refusal. A refusal ends its batch, so the lines after it start another."""
    voice, keywords = chosen_voice(tts, args), speech_keywords(args)
    tts.speak("", voice, **keywords)  # a bad option is no line's fault
    waiting = deque(lines)
    while waiting:
        try:
            with closing(tts.speak_each([lines[number] for number in waiting], voice, **keywords)) as spoken:
                for audio in spoken:
                    yield waiting.popleft(), audio
        except InputError as error:
            yield waiting.popleft(), error
