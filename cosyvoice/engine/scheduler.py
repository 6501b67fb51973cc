"""Which work a worker does next."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cosyvoice.llm.base import ONE_SHOT_SLACK_SECONDS, Urgency
from cosyvoice.models.base import Stage
from cosyvoice.runners.torch_runner import Runner

Rank = tuple[float, ...]  # lower goes first
# Pauses between steps, naming the stage where a new one begins, and returns a result for each task.
Steps = Generator[Stage | None, None, list[Any]]
Procedure = Callable[[Runner, list[Any]], Steps]

_STREAM_SECONDS_PER_ONE_SHOT = 3  # so one-shot work gets a quarter of the time when streams would take it all


@dataclass(eq=False)
class Job:
    procedure: Procedure
    task: Any
    urgency: Callable[[], Urgency]
    tokens: int = 0  # jobs with the same procedure and a like size share a batch; 0 runs alone
    first_stage: Stage = "flow"
    release: Callable[[], None] = lambda: None  # called once no worker will touch the task again
    future: Future[Any] = field(default_factory=Future)


@dataclass(eq=False)
class Batch:
    jobs: list[Job]
    steps: Steps | None = None
    stage: Stage | None = None  # once it has left its first

    @property
    def wanted(self) -> list[Job]:
        return [job for job in self.jobs if not job.future.done()]


class Scheduler:
    """Streams go by when they are due. One-shot work, as a whole, is due after a slack, and ages when passed over."""

    def __init__(self, max_batch_tokens: int) -> None:
        self._max_batch_tokens = max_batch_tokens
        self._waiting: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._one_shot_age = 0.0

    @property
    def waiting(self) -> int:
        """The LM counts its own."""
        return sum(job.first_stage != "lm" for job in tuple(self._waiting))

    def submit(self, *jobs: Job) -> None:
        with self._changed:
            self._waiting += jobs
            self._changed.notify_all()

    def withdraw(self, job: Job) -> None:
        """If a worker has begun it, that one lets go of it at the next step."""
        with self._changed:
            job.future.cancel()
            if job in self._waiting:
                self._waiting.remove(job)
                job.release()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify_all()

    def next(self, started: list[Batch], *, runs_lm: bool = True) -> Batch | None:
        """Wait for the most urgent work: one of a worker's `started` batches, or a new one, added to them."""
        with self._changed:
            while not self._closed:
                rank = self._ranking()
                waiting = sorted((job for job in self._waiting if runs_lm or job.first_stage != "lm"), key=rank)
                # A batch that nobody waits for comes first, to be dropped at once.
                ranks = {batch: min(map(rank, batch.wanted), default=()) for batch in started}
                resumed = min(started, key=ranks.__getitem__, default=None)
                if waiting and (resumed is None or rank(waiting[0]) < ranks[resumed]):
                    started.append(self._take_batch(waiting))
                    return started[-1]
                if resumed is not None:
                    return resumed
                self._one_shot_age = 0
                self._changed.wait()
        return None

    def charge(self, batch: Batch, started: list[Batch], seconds: float) -> None:
        """Account for a step of `batch`."""
        with self._changed:
            others = [*self._waiting, *(job for other in started for job in other.wanted)]
            if not batch.jobs[0].urgency().is_stream:
                seconds *= -_STREAM_SECONDS_PER_ONE_SHOT
            elif all(job.urgency().is_stream for job in others):
                seconds *= -1
            self._one_shot_age = max(self._one_shot_age + seconds, 0)

    def _ranking(self) -> Callable[[Job], Rank]:
        one_shots_due = time.monotonic() + ONE_SHOT_SLACK_SECONDS - self._one_shot_age

        def rank(job: Job) -> Rank:
            due, is_stream, _ = job.urgency()
            return due if is_stream else one_shots_due, due, job.first_stage == "lm"  # audio before further tokens

        return rank

    def _take_batch(self, waiting: list[Job]) -> Batch:
        lead, *others = waiting
        jobs = [lead]
        if lead.urgency().is_starting:  # a full batch would take several times as long
            others = [job for job in others if job.urgency().is_starting]
        for job in others:
            # Rows are padded to the longest, and the most urgent job must not wait for a far longer one.
            alike = job.procedure == lead.procedure and 0 < job.tokens <= 2 * lead.tokens <= 8 * job.tokens
            if alike and (len(jobs) + 1) * max(one.tokens for one in [*jobs, job]) <= self._max_batch_tokens:
                jobs.append(job)
        self._waiting = [job for job in self._waiting if job not in jobs]
        return Batch(jobs)
