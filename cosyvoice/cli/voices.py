"""`cosyvoice voices`. None of these loads the LM, the flow or the vocoder."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice.cli.model_options import add_model_flag

if TYPE_CHECKING:
    from cosyvoice.api.voices import Voices
    from cosyvoice.voices.store import VoiceStore


def add_parser(commands: Any) -> None:
    actions = commands.add_parser("voices", help="manage saved voices").add_subparsers(required=True, metavar="ACTION")

    def action(name: str, summary: str, run: Any) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=summary, description=summary)
        add_model_flag(parser)
        parser.set_defaults(run=run)
        return parser

    add = action("add", "clone a recording and save it", _add)
    add.add_argument("name")
    add.add_argument("audio", help="0.3 to 30 s of speech")
    add.add_argument("--transcript", help="what the recording says")
    action("list", "list the saved voices or, with --model, all that it can use", _list)
    action("remove", "delete a saved voice", _remove).add_argument("name")
    bring = action("import", "save the voices in a .voice file or a spk2info.pt", _import)
    bring.add_argument("file", type=Path)
    bring.add_argument("--name", help="the name for a .voice file, or the one voice to take from a spk2info.pt")
    for parser in (add, bring):
        parser.add_argument("--overwrite", action="store_true", help="replace a voice of the same name")
    export = action("export", "write a voice to a .voice file, or to a .pt file as spk2info", _export)
    export.add_argument("name")
    export.add_argument("file", type=Path)


def _store() -> "VoiceStore":
    from cosyvoice.voices.store import VoiceStore

    return VoiceStore()


def _voices(args: argparse.Namespace) -> "Voices":
    import torch

    from cosyvoice._assets import open_model
    from cosyvoice.api.voices import Voices
    from cosyvoice.voices.model_inputs import ModelInputs

    return Voices(ModelInputs(open_model(args.model), torch.device("cpu")), _store())


def _add(args: argparse.Namespace) -> None:
    _store().path(args.name)  # a bad name is refused before any download
    voices = _voices(args)
    voices.add(args.name, voices._inputs.clone(args.audio, args.transcript), overwrite=args.overwrite)


def _list(args: argparse.Namespace) -> None:
    for name in _voices(args).list() if args.model else _store().names():
        print(name)


def _remove(args: argparse.Namespace) -> None:
    _store().remove(args.name)


def _needs_model(args: argparse.Namespace) -> bool:
    """A spk2info.pt holds transcripts as ids, which take the model's tokenizer."""
    from cosyvoice.api.voices import SPK2INFO_SUFFIX

    return bool(args.model) or args.file.suffix == SPK2INFO_SUFFIX


def _import(args: argparse.Namespace) -> None:
    from cosyvoice.voices.store import read_voice

    if _needs_model(args):
        names = _voices(args).import_file(args.file, args.name, overwrite=args.overwrite)
    else:
        names = [args.name or args.file.stem]
        _store().save({names[0]: read_voice(args.file)}, overwrite=args.overwrite)
    print(*names, sep="\n")


def _export(args: argparse.Namespace) -> None:
    from cosyvoice.voices.store import write_voice

    if _needs_model(args):
        _voices(args).export_file(args.name, args.file)
    else:
        write_voice(args.file, _store().load(args.name))
