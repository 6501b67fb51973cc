"""What the engine tells of itself."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import get_args

from cosyvoice.models.base import Stage

STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True, kw_only=True)
class Status:
    """A moment of the engine, from `CosyVoice2.status()`. Totals count from the load.

    Attributes:
        alive: False once it is closed, or vLLM has been given up on.
        ready: False too while vLLM restarts.
        open_requests: Calls in progress, of the `max_requests` allowed. A stream that only waits for text is not one.
        max_requests: That limit, as it was given or as it came from the device.
        queued_jobs: Pieces of their work that wait for room on the GPU, for the LM or for a worker.
        state_bytes: The flow's cache that voices and streams hold.
        state_budget_bytes: The most that they may hold.
        recomputed_seconds: Audio whose flow was computed again, because the cache had no room for it.
        busy_seconds: How long each stage has been at work: "lm", "flow", "vocoder" and "listener".
        batch_sizes: How many of the solver's steps held each number of requests.
        lm, backend: What runs the LM, and the flow and vocoder, in words for people.
    """

    alive: bool = False
    ready: bool = False
    open_requests: int = 0
    max_requests: int = 0
    queued_jobs: int = 0
    state_bytes: int = 0
    state_budget_bytes: int = 0
    recomputed_seconds: float
    busy_seconds: Mapping[str, float]
    batch_sizes: Mapping[int, int]
    lm: str = "closed"
    backend: str = "closed"


class Meters:
    """The totals of `Status`. Time that overlaps within a stage counts once, so none outruns the wall clock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = dict.fromkeys(STAGES, 0)
        self._seconds: dict[str, float] = dict.fromkeys(STAGES, 0.0)
        self._counted_until = time.perf_counter()
        self.batch_sizes: dict[int, int] = {}
        self.recomputed_seconds = 0.0

    def count_batch(self, size: int) -> None:
        with self._lock:
            self.batch_sizes = self.batch_sizes | {size: self.batch_sizes.get(size, 0) + 1}  # readers keep the old one

    @contextmanager
    def busy(self, stage: Stage) -> Iterator[None]:
        self._change(stage, 1)
        try:
            yield
        finally:
            self._change(stage, -1)

    def busy_seconds(self) -> dict[str, float]:
        with self._lock:
            self._catch_up()
            return dict(self._seconds)

    def _change(self, stage: Stage, users: int) -> None:
        with self._lock:
            self._catch_up()
            self._users[stage] += users

    def _catch_up(self) -> None:
        now = time.perf_counter()
        for stage in STAGES:
            if self._users[stage]:
                self._seconds[stage] += now - self._counted_until
        self._counted_until = now
