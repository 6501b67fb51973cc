"""How a thing is timed, and the form of a result."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

_ENOUGH_SECONDS, _MOST_RUNS = 0.5, 15


@dataclass(frozen=True)
class Run:
    """All in seconds, but for `tries`."""

    seconds: float = 0
    audio: float = 0  # that it made, which shows whether two runs did the same work
    first: float = 0  # until the first audio
    busy: float = 0  # the engine's stages, added up
    first_busy: float = 0
    tries: float = 1  # of `verify`, for each second of the audio


class Gap(NamedTuple):
    """A time, beside its floor or a peer's."""

    seconds: float
    floor: float
    beside: str
    detail: str = ""
    audio: float = 0
    floor_audio: float = 0


class NotOfferedError(Exception):
    """The tree under test lacks the feature."""


def once(work: Callable[[], object]) -> Run:
    """`work` may return a `Run`, with what else it found."""
    began = time.perf_counter()
    result = work()
    return replace(result if isinstance(result, Run) else Run(), seconds=time.perf_counter() - began)


def median(work: Callable[[], object], least: int = 1) -> Run:
    """The middle one of three runs or more, unless a single run takes long enough to be trusted."""
    runs = [once(work) for _ in range(least)]
    if runs[0].seconds < _ENOUGH_SECONDS:
        while len(runs) % 2 == 0 or (len(runs) < _MOST_RUNS and sum(run.seconds for run in runs) < _ENOUGH_SECONDS):
            runs.append(once(work))
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def python(*arguments: object) -> None:
    """Run a new interpreter to its end."""
    done = subprocess.run([sys.executable, *map(str, arguments)], stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{done.args} ended with status {done.returncode}:\n{done.stderr.decode()}")
