"""`cosyvoice bench`: concurrent clients against the library or a server. docs/scaling.md defines its figures."""

import argparse
import asyncio
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from cosyvoice.cli.load import BUSY, OK, Failure, Library, Plan, Remote, Run, Target, gaps, run_load
from cosyvoice.cli.options import add_model_options, load_model
from cosyvoice.errors import CosyVoiceError, InputError
from cosyvoice.server.settings import API_KEY_VARIABLE

# All within the demo model's vocabulary.
_TEXTS = (
    "Your order is ready, and the total is forty two dollars.",
    "Please hold the line.",
    "The next bus leaves from gate seven at half past nine, and arrives in about twenty minutes.",
    "Thank you for your call. You have a new message from room three.",
)
_REQUESTS_PER_STREAM, _FEWEST_REQUESTS = 4, 12
_LISTENING_SECONDS = 20
_MOST_STREAMS = 4096
_SEARCH_PRECISION = 0.05
_MEMORY_PERIODS = 10
_STAGES = ("lm", "flow", "vocoder")
_COLUMNS = (
    *("streams", "requests", "first ms", "p50", "p95", "RTF", "underruns", "audio s/s", "peak MiB", "hung up"),
    *_STAGES,
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure latency and throughput under concurrent streams")
    add_model_options(parser)
    add, whole = parser.add_argument, _number(int, 1, 1_000_000)
    add("--url", help="measure this server, not the library")
    add("--api-key", metavar="KEY", help=f"the server's key (default: ${API_KEY_VARIABLE})")
    streams = _number(int, 1, _MOST_STREAMS)
    add("--streams", type=streams, nargs="+", default=[1], metavar="N", help="a run for each (default: 1)")
    add("--listen", action="store_true", help="each client plays its audio in real time before it asks again")
    add("--search", action="store_true", help="find the most such listeners that are served with no gap or refusal")
    add("--first-audio-ms", type=whole, default=500, metavar="MS", help="the p95 that --search accepts (default: 500)")
    add("--requests", type=whole, metavar="N", help="in each run (default: 4 a stream, 12 or more)")
    add("--seconds", type=_number(float, 0.1, 1e6), metavar="S", help="start requests for this long in each run")
    add("--disconnect", type=_number(float, 0, 1), default=0, metavar="SHARE", help="of clients that hang up early")
    add("--beside", type=whole, metavar="N", help="keep speak_many of N long texts going meanwhile")
    add("--text", action="append", help="what to say; may be repeated (default: four short English texts)")
    add("--voice", action="append", help="a voice's name; may be repeated")
    add("--json", action="store_true", help="print JSON, not a table")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    texts, voices, runs = args.text or _TEXTS, args.voice or ["default"], list[dict[str, Any]]()
    listen, report = args.listen or args.search, dict[str, Any](runs=runs)
    seconds = args.seconds or (_LISTENING_SECONDS if listen else math.inf)

    def measure(streams: int) -> dict[str, Any]:
        usual = max(_REQUESTS_PER_STREAM * streams, _FEWEST_REQUESTS) if seconds == math.inf else math.inf
        plan = Plan(streams, texts, args.requests or usual, seconds, voices, args.disconnect, listen)
        runs.append(summarise(run_load(target, plan)))
        if not args.json:
            print(table_row(runs[-1]), flush=True)
        return runs[-1]

    with ExitStack() as held:
        target = _target(args, voices[0], held)
        warm_up(target, texts[0], voices)
        if not args.json:
            print(table_header())
        if args.search:
            report["listeners"] = most_that(lambda count: is_held(measure(count), args.first_audio_ms), args.streams[0])
        else:
            for streams in args.streams:
                measure(streams)
    if args.json:
        print(json.dumps(report, indent=2))
    elif args.search:
        print(f"The most listeners served: {report['listeners']}")
    return int(any(map(has_failures, runs)))


def is_held(summary: dict[str, Any], first_audio_ms: float) -> bool:
    is_whole = summary["statuses"].keys() == {OK} and not summary["underruns"]["count"]
    return is_whole and summary["first_audio_ms"]["p95"] <= first_audio_ms


def most_that(holds: Callable[[int], bool], start: int) -> int:
    """Double until it fails, and then halve the interval."""
    held, failed, count = 0, _MOST_STREAMS + 1, start
    while failed - held > max(_SEARCH_PRECISION * held, 1):
        held, failed = (count, failed) if holds(count) else (held, count)
        count = min(2 * count, _MOST_STREAMS) if failed > _MOST_STREAMS else (held + failed) // 2
    return held


def _target(args: argparse.Namespace, voice: str, held: ExitStack) -> Target:
    if args.url is not None:
        if args.model or args.vllm or args.options:
            raise InputError("With --url, the server has the model: leave out --model, --vllm and --options.")
        if args.beside:
            raise InputError("--beside measures the library: leave out --url.")
        return Remote(args.url, args.api_key or os.environ.get(API_KEY_VARIABLE))
    library = Library(held.enter_context(load_model(args)))
    if args.beside:
        library.keep_busy([" ".join(_TEXTS * 3)] * args.beside, voice)
    return library


def warm_up(target: Target, text: str, voices: Sequence[str]) -> None:
    """A request in each voice that is not counted. It also finds a wrong URL, key or voice before the load starts."""

    async def heard(voice: str) -> float:
        return sum([seconds async for seconds in target.stream(text, voice, 0)])

    try:
        is_heard = all(asyncio.run(heard(voice)) for voice in voices)
    except Failure as failure:
        raise CosyVoiceError(f"The first request failed. {failure}") from failure
    if not is_heard:
        raise InputError(f"{text!r} gives no audio to measure.")


def _number(kind: Callable[[str], float], lowest: float, highest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= (value := kind(text)) <= highest:
            raise argparse.ArgumentTypeError(f"expected a number from {lowest:.10g} to {highest:.10g}")
        return value

    return number


def summarise(run: Run) -> dict[str, Any]:
    heard = [trial for trial in run.trials if trial.arrivals]
    whole = [trial.arrivals for trial in heard if trial.status == OK and not trial.hung_up]
    silences = [gaps(arrivals) for arrivals in whole]
    audio = sum(seconds for trial in heard for _, seconds in trial.arrivals)
    return {
        "streams": run.streams,
        "seconds": run.seconds,
        "requests": len(run.trials),
        "completed": len(whole),
        "disconnected": sum(trial.hung_up for trial in run.trials),
        "statuses": dict(sorted(Counter(trial.status for trial in run.trials).items())),
        "first_audio_ms": _spread([1000 * trial.arrivals[0][0] for trial in heard]),
        "real_time_factor": _spread([pieces[-1][0] / sum(seconds for _, seconds in pieces) for pieces in whole]),
        "underruns": {
            "count": sum(map(len, silences)),
            "streams": sum(map(bool, silences)),
            "seconds": sum(map(sum, silences)),
        },
        "audio_seconds": audio,
        "audio_seconds_per_second": audio / run.seconds,
        "stage_real_time_factor": {stage: busy / audio for stage, busy in run.busy_seconds.items() if stage in _STAGES}
        if audio
        else {},
        "memory_mib": _memory([size / (1 << 20) for size in run.memory_bytes]),
    }


def has_failures(summary: dict[str, Any]) -> bool:
    """A refusal under load is the server working as it should."""
    return not summary["statuses"].keys() <= {OK, BUSY}


def table_header() -> str:
    return _row(_COLUMNS, "statuses")


def table_row(summary: dict[str, Any]) -> str:
    def figure(group: str, name: str, digits: int = 0) -> str:
        return f"{summary[group][name]:.{digits}f}" if summary[group] else "-"

    cells = (
        summary["streams"],
        summary["requests"],
        *(figure("first_audio_ms", name) for name in ("mean", "p50", "p95")),
        figure("real_time_factor", "mean", 2),
        figure("underruns", "count"),
        f"{summary['audio_seconds_per_second']:.2f}",
        figure("memory_mib", "peak"),
        summary["disconnected"],
        *(figure("stage_real_time_factor", stage, 3) for stage in _STAGES),
    )
    return _row(cells, ", ".join(f"{status}: {count}" for status, count in summary["statuses"].items()))


def _row(cells: Sequence[object], last: str) -> str:
    padded = (f"{cell:>{max(len(name), 6)}}" for cell, name in zip(cells, _COLUMNS, strict=True))
    return "  ".join([*padded, last])


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    p50, p95 = np.percentile(values, [50, 95]).tolist()
    return {"mean": float(np.mean(values)), "p50": p50, "p95": p95}


def _memory(sizes: list[float]) -> dict[str, Any] | None:
    if not sizes:
        return None
    periods = np.array_split(sizes, min(_MEMORY_PERIODS, len(sizes)))
    trend = [round(float(np.median(period)), 1) for period in periods]
    return {"start": sizes[0], "peak": max(sizes), "end": sizes[-1], "trend": trend}
