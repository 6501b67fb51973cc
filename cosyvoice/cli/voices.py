"""`cosyvoice voices`. None of these loads the LM, the flow or the vocoder."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice.cli.model_options import add_model_flag, add_whisper_flag

if TYPE_CHECKING:
    from cosyvoice import Voices, VoiceStore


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
    add.add_argument("--transcribe", action="store_true", help="have the listener write or check that; any length")
    add_whisper_flag(add)
    action("list", "list the saved voices or, with --model, all that it can use", _list)
    action("remove", "delete a saved voice", _remove).add_argument("name")
    bring = action("import", "save the voices in a .voice file or a spk2info.pt", _import)
    bring.add_argument("file", type=Path)
    bring.add_argument("--name", help="the name for a .voice file, or the one voice to take from a spk2info.pt")
    for parser in (add, bring):
        parser.add_argument("--overwrite", action="store_true", help="replace a voice of the same name")
    export = action("export", "write a voice to a .voice file, or add it to a spk2info.pt", _export)
    export.add_argument("name")
    export.add_argument("file", type=Path)


def _voices(args: argparse.Namespace, needs_model: bool = False) -> "Voices | VoiceStore":
    from cosyvoice import Voices, VoiceStore

    return Voices(args.model) if args.model or needs_model else VoiceStore()


def _add(args: argparse.Namespace) -> None:
    from cosyvoice import Voices, VoiceStore

    if args.name not in (saved := VoiceStore()):
        saved.path(args.name)  # a bad name is refused before any download
    voices = Voices(args.model, whisper=args.whisper)
    voice = voices.clone(args.audio, args.transcript, transcribe=args.transcribe)
    voices.add(args.name, voice, overwrite=args.overwrite)
    if args.transcribe:
        print(voice.transcript)


def _list(args: argparse.Namespace) -> None:
    for name in _voices(args).list():
        print(name)


def _remove(args: argparse.Namespace) -> None:
    _voices(args).remove(args.name)


def _import(args: argparse.Namespace) -> None:
    print(*_voices(args, _is_spk2info(args.file)).import_file(args.file, args.name, overwrite=args.overwrite), sep="\n")


def _export(args: argparse.Namespace) -> None:
    _voices(args, _is_spk2info(args.file)).export_file(args.name, args.file)


def _is_spk2info(file: Path) -> bool:
    """That holds transcripts as ids, which take the model's tokenizer."""
    return file.suffix == ".pt"
