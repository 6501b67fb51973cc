"""How long each stage of synthesis has been at work."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Stage = Literal["lm", "flow", "vocoder"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class StageClock:
    """Time that overlaps within a stage counts once, so a stage's seconds never outrun the wall clock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = dict.fromkeys(STAGES, 0)
        self._seconds: dict[str, float] = dict.fromkeys(STAGES, 0.0)
        self._counted_until = time.perf_counter()

    @contextmanager
    def busy(self, stage: Stage) -> Iterator[None]:
        self._change(stage, 1)
        try:
            yield
        finally:
            self._change(stage, -1)

    def seconds(self) -> dict[str, float]:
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
