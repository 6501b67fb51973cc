"""`cosyvoice batch`."""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

from cosyvoice.cli.model_options import add_model_options, add_speech_options, chosen_voice, load_model, speech_keywords
from cosyvoice.cli.say import read_text_file


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("batch", help="speak each line of a file into an audio file of its own")
    parser.add_argument("file", help="one text a line")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder; files are named by line number")
    add_speech_options(parser)
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from cosyvoice.audio.encode import media_type

    lines = {number: line for number, line in enumerate(read_text_file(args.file).splitlines(), 1) if line.strip()}
    format = args.format or "wav"
    media_type(format)  # refuses an unknown one
    args.output.mkdir(parents=True, exist_ok=True)
    with load_model(args) as tts:
        spoken = tts.speak_each(lines.values(), chosen_voice(tts, args), **speech_keywords(args))
        with closing(spoken):
            for number, audio in zip(tqdm(lines, unit=" lines"), spoken, strict=True):
                audio.save(args.output / f"{number:05}.{format}", sample_rate=args.sample_rate)
