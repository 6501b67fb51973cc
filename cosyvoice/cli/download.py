"""`cosyvoice download`."""

import argparse
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("download", help="fetch a model's files, resuming if interrupted")
    parser.add_argument("model", nargs="?", help="a hub id (default: the published CosyVoice2)")
    parser.add_argument("-o", "--output", type=Path, help="the folder (default: pretrained_models/ and its name)")
    parser.add_argument("--hub", choices=["huggingface", "modelscope"])
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cosyvoice import download

    print(download(args.model, args.output, args.hub))
