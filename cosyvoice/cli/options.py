"""The flags that commands share, and what they stand for: a model, a voice, and how to speak."""

import argparse
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from cosyvoice._assets import DEFAULT_WHISPER
from cosyvoice._concurrency import start_thread
from cosyvoice.errors import InputError

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2, Voice

T = TypeVar("T")
R = TypeVar("R")
_CALLS_AT_ONCE = 16


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help='a folder, a hub id, "demo", "cosyvoice3" or "cosyvoice2" (the default)')


def add_whisper_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--whisper", default=DEFAULT_WHISPER, help="the listener's hub id or folder (default: %(default)s)"
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_model_flag(parser)
    add_whisper_flag(parser)
    parser.add_argument("--vllm", action="store_true", help="run the LM on vLLM")
    parser.add_argument("--options", type=_json_object, default={}, metavar="JSON", help="other CosyVoice2 keywords")


def model_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `AutoModel`."""
    return {"model_dir": args.model, "use_vllm": args.vllm, "whisper": args.whisper, **args.options}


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
    parser.add_argument("--transcribe", action="store_true", help="have the listener write or check that")
    parser.add_argument("--instruction", help='how to speak, such as "Cheerfully"')
    parser.add_argument("--speed", type=float, default=1.0, help="0.25 to 4")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--language", help="how to read numbers: zh, en or ja (default: told from each sentence)")
    parser.add_argument("--no-text-frontend", dest="text_frontend", action="store_false", help="take the text as it is")
    parser.add_argument("--paragraph-pause", type=float, metavar="S", help="between paragraphs (default in say: 0.8)")
    parser.add_argument("--verify", action="store_true", help="listen to each segment, and retry one that is wrong")
    parser.add_argument("--timestamps", action="store_true", help="time each word, for the subtitles or the manifest")
    parser.add_argument("--format", help="wav, flac, mp3, opus, aac, pcm, mulaw or alaw (default: by the suffix)")
    parser.add_argument("--sample-rate", type=int, metavar="HZ")


def speech_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `speak`."""
    names = "instruction", "speed", "seed", "language", "text_frontend", "paragraph_pause", "verify", "timestamps"
    return {name: getattr(args, name) for name in names}


def chosen_voice(tts: "CosyVoice2", args: argparse.Namespace) -> "Voice":
    return find_voice(tts, args.voice, args.transcript, getattr(args, "transcribe", False), Path())


def find_voice(tts: "CosyVoice2", name: str | None, transcript: str | None, transcribe: bool, folder: Path) -> "Voice":
    """`name` may be a recording's path, from `folder`."""
    if (
        name
        and name not in tts.voices.list()
        and ((path := folder / os.path.expanduser(name)).suffix or os.path.isfile(path))
    ):
        return tts.clone(path, transcript, transcribe=transcribe)
    if transcript:
        raise InputError("A transcript describes a recording: give that file as --voice, or as the row's voice.")
    return tts.voices.get(name or "default")


def parallel_map(speak: Callable[[T], R], items: Iterable[T], args: argparse.Namespace) -> Iterator[R]:
    """The results in order, from calls that overlap and so share batches. Closing the model ends any that are left."""
    started: deque[Future[R]] = deque()
    for item in items:
        if len(started) == min(_CALLS_AT_ONCE, args.options.get("max_requests", _CALLS_AT_ONCE)):
            yield started.popleft().result()
        started.append(start_thread(partial(speak, item), "cosyvoice-call"))
    while started:
        yield started.popleft().result()


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"fp16": true}'""")
