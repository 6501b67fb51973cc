"""Which work a worker does next."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cosyvoice.engine.stages import Stage

Rank = tuple[float, ...]  # lower goes first
Urgency = Callable[[], Rank]
# Pauses between steps, naming the stage where a new one begins, and returns a result per task.
Steps = Generator[Stage | None, None, list[Any]]
Procedure = Callable[[Any, list[Any]], Steps]  # of the worker's kernels and the tasks


@dataclass(eq=False)
class Job:
    procedure: Procedure
    task: Any
    urgency: Urgency
    frames: int = 0  # jobs with the same procedure and a like size share a batch; 0 runs alone
    first_stage: Stage = "flow"
    future: Future[Any] = field(default_factory=Future)


@dataclass(eq=False)
class Batch:
    jobs: list[Job]
    steps: Steps | None = None
    stage: Stage | None = None  # once it has left its first

    @property
    def wanted(self) -> bool:
        return not all(job.future.done() for job in self.jobs)

    def rank(self) -> Rank:
        """A batch that nobody waits for comes first, to be dropped at once."""
        return min((job.urgency() for job in self.jobs if not job.future.done()), default=())


class Scheduler:
    def __init__(self, max_batch_frames: int) -> None:
        self._max_batch_frames = max_batch_frames
        self._waiting: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, *jobs: Job) -> None:
        with self._changed:
            self._waiting += jobs
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify_all()

    def next(self, started: list[Batch]) -> Batch | None:
        """Wait for the most urgent work: one of a worker's `started` batches, or a new one, added to them."""
        with self._changed:
            while not self._closed:
                self._waiting = [job for job in self._waiting if not job.future.done()]
                self._waiting.sort(key=lambda job: job.urgency())
                resumed = min(started, key=Batch.rank, default=None)
                if self._waiting and (resumed is None or self._waiting[0].urgency() < resumed.rank()):
                    started.append(self._take_batch())
                    return started[-1]
                if resumed is not None:
                    return resumed
                self._changed.wait()
        return None

    def _take_batch(self) -> Batch:
        lead, *others = self._waiting
        jobs, self._waiting = [lead], []
        for job in others:
            # Rows are padded to the longest, and the most urgent job must not wait for a far longer one.
            alike = job.procedure == lead.procedure and 0 < job.frames <= 2 * lead.frames <= 8 * job.frames
            padded = (len(jobs) + 1) * max(one.frames for one in [*jobs, job])
            (jobs if alike and padded <= self._max_batch_frames else self._waiting).append(job)
        return Batch(jobs)
