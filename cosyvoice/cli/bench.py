"""`cosyvoice bench`: concurrent clients against the library or a server. docs/scaling.md defines its figures."""

import argparse
import http.client
import itertools
import json
import math
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

import numpy as np
import psutil

from cosyvoice._concurrency import start_thread
from cosyvoice.cli.options import add_model_options, load_model
from cosyvoice.errors import BusyError, CosyVoiceError, EngineError, InputError
from cosyvoice.server.settings import API_KEY_VARIABLE

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2, Voice

# All within the demo model's vocabulary.
_TEXTS = (
    "Your order is ready, and the total is forty two dollars.",
    "Please hold the line.",
    "The next bus leaves from gate seven at half past nine, and arrives in about twenty minutes.",
    "Thank you for your call. You have a new message from room three.",
)
_REQUESTS_PER_STREAM, _FEWEST_REQUESTS = 4, 12
OK, BUSY, UNREACHABLE, BROKEN = "200", "429", "unreachable", "broken"
_PCM_BYTES_PER_SECOND = 24_000 * 2
_SILENCE_SECONDS = 300  # after which a server is given up on
_METRICS_SECONDS = 10
_RESIDENT_MEMORY = re.compile(r"^process_resident_memory_bytes (\S+)$", re.MULTILINE)
_BUSY_SECONDS = re.compile(r'^cosyvoice_busy_seconds_total\{stage="(\w+)"\} (\S+)$', re.MULTILINE)
_PAUSE_AFTER_FAILURE_SECONDS = 1.0  # the server's Retry-After
_MEMORY_EVERY_SECONDS = 1.0
# Past the first chunk: those go before all other work, so a run would measure little else.
_HANG_UP_AFTER_SECONDS = 1.0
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


class Failure(Exception):
    """`status` is an HTTP status, UNREACHABLE if none came, or BROKEN if the audio was cut off."""

    def __init__(self, status: str, reason: object) -> None:
        super().__init__(f"{status}: {reason}")
        self.status = status


class Target(Protocol):
    """What is measured. It gives a stream as the durations of its pieces."""

    def stream(self, text: str, seed: int) -> Generator[float, None, None]:
        """Closing the generator hangs up."""

    def memory_bytes(self) -> float | None: ...

    def busy_seconds(self) -> Mapping[str, float]:
        """By stage, since the model was loaded."""


class Library:
    """Errors count under the status that a server would have given."""

    def __init__(self, tts: "CosyVoice2", voice: "Voice | str") -> None:
        self._tts, self._voice = tts, voice

    def keep_busy(self, texts: Sequence[str]) -> None:
        """Have these spoken again and again, until the model is closed."""

        def speak() -> None:
            while True:
                self._tts.speak_many(texts, self._voice)

        work = start_thread(speak, "cosyvoice-bench")
        while not self._tts.status().open_requests:
            if wait([work], 0.01).done:
                work.result()

    def stream(self, text: str, seed: int) -> Generator[float, None, None]:
        try:
            with closing(self._tts.stream(text, self._voice, seed=seed)) as chunks:
                yield from (chunk.duration for chunk in chunks if chunk.duration)
        except BusyError as error:
            raise Failure(BUSY, error) from error
        except InputError as error:
            raise Failure("400", error) from error
        except EngineError as error:
            raise Failure("500", error) from error

    def memory_bytes(self) -> float | None:
        return psutil.Process().memory_info().rss

    def busy_seconds(self) -> Mapping[str, float]:
        return self._tts.status().busy_seconds


class Remote:
    """Asks for pcm, on a new connection each time."""

    def __init__(self, url: str, voice: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise InputError(f"{url!r} is not a URL: {error}.") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise InputError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
        self._connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._port = self._port or self._connection.default_port
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._voice = voice
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def stream(self, text: str, seed: int) -> Generator[float, None, None]:
        fields = {"model": "tts-1", "input": text, "voice": self._voice, "seed": seed, "response_format": "pcm"}
        headers, failure = {"Content-Type": "application/json", **self._headers}, UNREACHABLE
        try:
            with closing(self._connection(self._host, self._port, timeout=_SILENCE_SECONDS)) as connection:
                connection.request("POST", f"{self._root}/v1/audio/speech", json.dumps(fields).encode(), headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise Failure(str(response.status), _message(response))
                    failure = BROKEN
                    while audio := response.read1(1 << 20):
                        yield len(audio) / _PCM_BYTES_PER_SECOND
        except (OSError, http.client.HTTPException) as error:
            raise Failure(failure, error) from error

    def memory_bytes(self) -> float | None:
        found = _RESIDENT_MEMORY.search(self._metrics())
        return float(found[1]) if found else None

    def busy_seconds(self) -> Mapping[str, float]:
        return {stage: float(seconds) for stage, seconds in _BUSY_SECONDS.findall(self._metrics())}

    def _metrics(self) -> str:
        connection = self._connection(self._host, self._port, timeout=_METRICS_SECONDS)
        with suppress(OSError, http.client.HTTPException, ValueError), closing(connection):
            connection.request("GET", f"{self._root}/metrics", headers=self._headers)
            return connection.getresponse().read().decode()
        return ""


def _message(response: http.client.HTTPResponse) -> str:
    try:
        return json.loads(response.read(1 << 16))["error"]["message"]
    except (ValueError, KeyError, TypeError):
        return response.reason


@dataclass(frozen=True)
class Plan:
    """No request starts past either bound; those in progress finish."""

    streams: int
    texts: Sequence[str]
    requests: float
    seconds: float
    disconnect: float = 0  # the share of clients that hang up in mid-stream


@dataclass
class Trial:
    """One request. Each arrival is (seconds since the request, seconds of audio)."""

    arrivals: list[tuple[float, float]] = field(default_factory=list)
    status: str = OK
    hung_up: bool = False


@dataclass(frozen=True)
class Run:
    streams: int
    seconds: float
    trials: list[Trial]
    memory_bytes: list[float]
    busy_seconds: dict[str, float]  # by stage


def run_load(target: Target, plan: Plan) -> Run:
    """Each client asks for one stream after another."""
    trials: list[Trial] = []
    numbers, lock, stopped = itertools.count(), threading.Lock(), threading.Event()
    memory, busy_before = [target.memory_bytes()], target.busy_seconds()
    started = time.perf_counter()

    def client(hangs_up: bool) -> float:
        while not stopped.is_set() and time.perf_counter() - started < plan.seconds:
            with lock:
                if (number := next(numbers)) >= plan.requests:
                    break
            trials.append(trial := _trial(target, plan.texts[number % len(plan.texts)], number, hangs_up))
            if trial.status != OK:
                stopped.wait(_PAUSE_AFTER_FAILURE_SECONDS)
        return time.perf_counter()

    leaving = int(plan.disconnect * plan.streams + 0.5)
    clients = [start_thread(partial(client, index < leaving), "cosyvoice-bench") for index in range(plan.streams)]
    try:
        while True:
            done, running = wait(clients, _MEMORY_EVERY_SECONDS, FIRST_EXCEPTION)
            ends = [finished.result() for finished in done]
            memory.append(target.memory_bytes())
            if not running:
                break
    finally:
        stopped.set()
    busy = {stage: total - busy_before[stage] for stage, total in target.busy_seconds().items() if stage in busy_before}
    return Run(plan.streams, max(ends) - started, trials, [size for size in memory if size is not None], busy)


def _trial(target: Target, text: str, seed: int, hangs_up: bool) -> Trial:
    trial, started = Trial(), time.perf_counter()
    try:
        with closing(target.stream(text, seed)) as pieces:
            for seconds in pieces:
                trial.arrivals.append((time.perf_counter() - started, seconds))
                if hangs_up and sum(length for _, length in trial.arrivals) >= _HANG_UP_AFTER_SECONDS:
                    trial.hung_up = True
                    break
    except Failure as failure:
        trial.status = failure.status
    return trial


def gaps(arrivals: Sequence[tuple[float, float]]) -> list[float]:
    """The silences that a client hears who starts at the first audio, and resumes as soon as more comes."""
    found, dry_at = [], arrivals[0][0] if arrivals else 0.0
    for at, seconds in arrivals:
        if at > dry_at:
            found.append(at - dry_at)
        dry_at = max(dry_at, at) + seconds
    return found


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
