"""Clients that each ask for one stream after another, and a record of what they heard and when."""

import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from cosyvoice._concurrency import start_thread
from cosyvoice.cli.bench.targets import OK, Failure, Target

_PAUSE_AFTER_FAILURE_SECONDS = 1.0  # the server's Retry-After
_MEMORY_EVERY_SECONDS = 1.0
# Past the first chunk: those go before all other work, so a run would measure little else.
_HANG_UP_AFTER_SECONDS = 1.0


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
    trials: list[Trial] = []
    numbers, lock, stopped = itertools.count(), threading.Lock(), threading.Event()
    memory, busy_before = [target.memory_bytes()], target.busy_seconds()
    started = time.perf_counter()

    def client(hangs_up: bool) -> float:
        while not stopped.is_set() and time.perf_counter() - started < plan.seconds:
            with lock:
                if (number := next(numbers)) >= plan.requests:
                    break
            trials.append(trial := _listen(target, plan.texts[number % len(plan.texts)], number, hangs_up))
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


def _listen(target: Target, text: str, seed: int, hangs_up: bool) -> Trial:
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
