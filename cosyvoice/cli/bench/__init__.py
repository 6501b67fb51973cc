"""`cosyvoice bench`: concurrent listeners against the library or a server. It needs no extra."""

import argparse
import json
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from cosyvoice.cli.model_options import add_model_options, load_model
from cosyvoice.errors import CosyVoiceError, InputError
from cosyvoice.server.settings import API_KEY_VARIABLE

if TYPE_CHECKING:
    from cosyvoice.cli.bench.targets import Target

# All within the demo model's vocabulary.
_TEXTS = (
    "Your order is ready, and the total is forty two dollars.",
    "Please hold the line.",
    "The next bus leaves from gate seven at half past nine, and arrives in about twenty minutes.",
    "Thank you for your call. You have a new message from room three.",
)
_REQUESTS_PER_STREAM, _FEWEST_REQUESTS = 4, 12


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure latency and throughput under concurrent streams")
    add_model_options(parser)
    add, whole = parser.add_argument, _number(int, 1, 1_000_000)
    add("--url", help="measure this server, not the library")
    add("--api-key", metavar="KEY", help=f"the server's key (default: ${API_KEY_VARIABLE})")
    add(
        "--streams", type=_number(int, 1, 4096), nargs="+", default=[1], metavar="N", help="a run for each (default: 1)"
    )
    add("--requests", type=whole, metavar="N", help="in each run (default: 4 a stream, 12 or more)")
    add("--seconds", type=_number(float, 0.1, 1e6), metavar="S", help="start requests for this long in each run")
    add("--disconnect", type=_number(float, 0, 1), default=0, metavar="SHARE", help="of clients that hang up early")
    add("--beside", type=whole, metavar="N", help="keep speak_many of N long texts going meanwhile")
    add("--text", action="append", help="what to say; may be repeated (default: four short English texts)")
    add("--voice", default="default", help="a voice's name")
    add("--json", action="store_true", help="print JSON, not a table")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from cosyvoice.cli.bench.load import Plan, run_load
    from cosyvoice.cli.bench.report import has_failures, summarise, table_header, table_row

    texts, runs = args.text or _TEXTS, []
    with ExitStack() as held:
        target = _target(args, held)
        _warm_up(target, texts[0])
        if not args.json:
            print(table_header())
        for streams in args.streams:
            usual = math.inf if args.seconds else max(_REQUESTS_PER_STREAM * streams, _FEWEST_REQUESTS)
            plan = Plan(streams, texts, args.requests or usual, args.seconds or math.inf, args.disconnect)
            runs.append(summarise(run_load(target, plan)))
            if not args.json:
                print(table_row(runs[-1]), flush=True)
    if args.json:
        print(json.dumps({"runs": runs}, indent=2))
    return int(any(map(has_failures, runs)))


def _target(args: argparse.Namespace, held: ExitStack) -> "Target":
    from cosyvoice.cli.bench.targets import Library, Remote

    if args.url is not None:
        if args.model or args.vllm or args.options:
            raise InputError("With --url, the server has the model: leave out --model, --vllm and --options.")
        if args.beside:
            raise InputError("--beside measures the library: leave out --url.")
        return Remote(args.url, args.voice, args.api_key or os.environ.get(API_KEY_VARIABLE))
    library = Library(held.enter_context(load_model(args)), args.voice)
    if args.beside:
        library.keep_busy([" ".join(_TEXTS * 3)] * args.beside)
    return library


def _warm_up(target: "Target", text: str) -> None:
    """One request that is not counted. It also finds a wrong URL, key or voice before the load starts."""
    from cosyvoice.cli.bench.targets import Failure

    try:
        seconds = sum(target.stream(text, 0))
    except Failure as failure:
        raise CosyVoiceError(f"The first request failed. {failure}") from failure
    if not seconds:
        raise InputError(f"{text!r} gives no audio to measure.")


def _number(kind: Callable[[str], float], lowest: float, highest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= (value := kind(text)) <= highest:
            raise argparse.ArgumentTypeError(f"expected a number from {lowest:.10g} to {highest:.10g}")
        return value

    return number
