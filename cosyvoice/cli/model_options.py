"""The flags of every command that loads a model or speaks."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice.errors import InputError

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2, Voice


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help='a folder, a hub id, "demo", "cosyvoice3" or "cosyvoice2" (the default)')


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_model_flag(parser)
    parser.add_argument("--vllm", action="store_true", help="run the LM on vLLM")
    parser.add_argument("--options", type=_json_object, default={}, metavar="JSON", help="other CosyVoice2 keywords")


def model_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `AutoModel`."""
    return {"model_dir": args.model, "use_vllm": args.vllm, "fp16": "auto", **args.options}


def load_model(args: argparse.Namespace) -> "CosyVoice2":
    import inspect

    from cosyvoice import AutoModel, CosyVoice2

    keywords = model_keywords(args)
    if unknown := keywords.keys() - inspect.signature(CosyVoice2).parameters.keys():
        raise InputError(f"--options has keywords that CosyVoice2 does not take: {', '.join(sorted(unknown))}.")
    return AutoModel(**keywords)


def add_speech_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--voice", help="a voice's name, or a recording to clone")
    parser.add_argument("--transcript", help="what that recording says")
    parser.add_argument("--instruction", help='how to speak, such as "Cheerfully"')
    parser.add_argument("--speed", type=float, default=1.0, help="0.25 to 4")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--language", help="how to read numbers: zh, en or ja (default: told from each sentence)")
    parser.add_argument("--no-text-frontend", dest="text_frontend", action="store_false", help="take the text as it is")
    parser.add_argument("--format", help="wav, flac, mp3, opus, aac, pcm, mulaw or alaw (default: by the suffix)")
    parser.add_argument("--sample-rate", type=int, metavar="HZ")


def speech_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `speak`."""
    return {name: getattr(args, name) for name in ("instruction", "speed", "seed", "language", "text_frontend")}


def chosen_voice(tts: "CosyVoice2", args: argparse.Namespace) -> "Voice":
    if args.voice and args.voice not in tts.voices.list() and (Path(args.voice).is_file() or Path(args.voice).suffix):
        return tts.clone(args.voice, args.transcript)
    if args.transcript:
        raise InputError("--transcript describes a recording: give that file as --voice.")
    return tts.voices.get(args.voice or "default")


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"fp16": true}'""")
