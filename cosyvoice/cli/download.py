"""`cosyvoice download`."""

import argparse
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("download", help="fetch a model's files, resuming if interrupted")
    parser.add_argument("model", nargs="?", help="a hub id, cosyvoice2 (the default) or cosyvoice3")
    parser.add_argument("-o", "--output", type=Path, help="the folder (default: one under pretrained_models/)")
    parser.add_argument("--hub", choices=["huggingface", "modelscope"])
    parser.add_argument("--lm-file", metavar="NAME", help="the LM's weights in place of llm.pt, such as llm.rl.pt")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cosyvoice import download

    print(download(args.model, args.output, args.hub, lm_file=args.lm_file))
