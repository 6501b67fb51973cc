"""The flags that commands share, and what they stand for: a model, a voice, and how to speak."""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice._assets import DEFAULT_WHISPER
from cosyvoice.errors import InputError
from cosyvoice.longform.narrator import find_voice, voice_file
from cosyvoice.longform.script import read_text

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2, Voice


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help='a folder, a hub id, "demo", "cosyvoice3" or "cosyvoice2" (the default)')


def add_whisper_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--whisper", default=DEFAULT_WHISPER, help="Whisper's hub id or folder (default: %(default)s)")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_model_flag(parser)
    add_whisper_flag(parser)
    parser.add_argument("--vllm", action="store_true", help="run the LM on vLLM")
    parser.add_argument("--lexicon", metavar="FILE", help="pronunciations: lines of WRITTEN = SPOKEN, or a JSON object")
    parser.add_argument("--options", type=_json_object, default={}, metavar="JSON", help="other CosyVoice2 keywords")


def model_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `AutoModel`."""
    keywords = {"model_dir": args.model, "use_vllm": args.vllm, "whisper": args.whisper, **args.options}
    if args.lexicon and isinstance(own := keywords.get("pronunciations") or {}, dict):
        keywords["pronunciations"] = _read_lexicon(Path(args.lexicon).expanduser()) | own
    return keywords


def _read_lexicon(path: Path) -> dict[str, str]:
    if (text := read_text(path)).lstrip().startswith("{") or path.suffix.lower() == ".json":
        try:
            return _json_object(text)
        except argparse.ArgumentTypeError:
            raise InputError(f'{path} is not a JSON object, such as {{"SQL": "sequel"}}.') from None
    entries = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and line.split()[0] != "#":
            written, sign, spoken = line.rpartition("=" if "=" in line else "\t")
            if not (sign and written.strip()):
                raise InputError(f"{path}, line {number}: Write an entry like SQL = sequel.")
            entries[written.strip()] = spoken.strip()
    return entries


def add_encoding_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", type=_known_encoding, help="of the text, such as cp1252 (default: told from it)")


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)  # unlike a look-up, this refuses codecs that are not for text
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not known; give one such as cp1252, shift_jis or big5") from None
    return name


def load_model(args: argparse.Namespace) -> "CosyVoice2":
    import inspect

    from cosyvoice import AutoModel, CosyVoice2

    keywords = model_keywords(args)
    if unknown := keywords.keys() - inspect.signature(CosyVoice2).parameters.keys():
        raise InputError(f"--options has keywords that CosyVoice2 does not take: {', '.join(sorted(unknown))}.")
    return AutoModel(**keywords)


def chosen_voice(tts: "CosyVoice2", args: argparse.Namespace) -> "Voice":
    return find_voice(tts, args.voice, args.transcript, Path(), getattr(args, "transcribe", False))


def model_files(folder: str | Path) -> list[Path]:
    return _matching(folder, "*.pt", "*.onnx", "*.yaml", "CosyVoice-BlankEN/*", "words.txt")


def input_files(tts: "CosyVoice2", args: argparse.Namespace) -> list[str | Path | None]:
    """What a command that speaks reads: its text, voice, lexicon, model and listener."""
    whisper = _matching(args.options.get("whisper", args.whisper), "*.json", "*.txt", "*.safetensors", "*.bin")
    texts = args.file if isinstance(args.file, list) else [args.file]
    return [*texts, args.lexicon, voice_file(tts, args.voice, Path()), *model_files(tts.model_dir), *whisper]


def _matching(folder: str | Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in Path(os.path.expanduser(folder)).glob(pattern)]


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"fp16": true}'""")
