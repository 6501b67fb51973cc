"""Which step a worker runs next. The most urgent job names the operation, and others that wait for it ride along."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from cosyvoice.llm.base import ONE_SHOT_SLACK_SECONDS, Urgency
from cosyvoice.models.base import Stage
from cosyvoice.runners.cuda_graphs import ROWS, rounded_up
from cosyvoice.runners.steps import Step, Steps

_STREAM_SECONDS_PER_ONE_SHOT = 3  # so one-shot work gets a quarter of the time when streams would take it all
# The rest is for a card. `python -m tools.simulate --without` shows what each is worth.
_URGENT_SECONDS = 0.4  # a listener who would run dry within this goes before first chunks; both are urgent
_SOON_SECONDS = 0.6  # other work gives way to first chunks, unless its listener would run dry within this
_LONGEST_START_SECONDS = 2.0  # after which a first chunk gives way to nothing
_BACKLOG = 64  # jobs that may give way at once
# (rows, solver steps in a turn). Rows then join and leave in groups, which share the encoder and the vocoder.
_TURNS = [(33, 5), (13, 2)]
_GIVING_WAY_SECONDS = 0.05  # after which a worker looks again, since slack runs out unannounced


@dataclass(eq=False)
class Job:
    begin: Callable[[], Steps[Any]]
    urgency: Callable[[], Urgency]
    result: asyncio.Future[Any]
    release: Callable[[], None] = lambda: None  # called on the result's loop, once no worker will touch the job again
    lane: "Lane | None" = None  # where its first step ran, and so its others must: its tensors are on that stream
    is_withdrawn: bool = False
    runs_alone: bool = False  # its last batch failed, so its next step shows whether the fault was its own
    steps: Steps[Any] = field(init=False)
    step: Step = field(init=False)


@dataclass(eq=False)
class Lane:
    """What the scheduler knows of a worker."""

    stages: Collection[Stage]
    has_one_shots: bool = False
    one_shots_due: float = field(default_factory=lambda: time.monotonic() + ONE_SHOT_SLACK_SECONDS)


class Batch(NamedTuple):
    jobs: list[Job]  # the most urgent first
    turn: int = 1  # the most steps that it takes, if its operation is the solver


# Seconds of slack; among equals the older, and audio before further tokens. A plain tuple, which is quick to make.
_Rank = tuple[float, float, bool, int, Job, Urgency]


class Scheduler:
    """Streams go by when their listeners would run dry. One-shot work, as a whole, is due after a slack."""

    def __init__(self, on_card: bool) -> None:
        """A card runs a batch nearly as fast as one row, and the LM beside the flow. A CPU does neither."""
        self._on_card = on_card
        self._jobs: dict[Job, None] = {}
        self._changed = threading.Condition()
        self._closed = self._is_any_held = False

    @property
    def waiting(self) -> int:
        """The LM counts its own."""
        return sum(job.lane is None and job.step.operation.stage != "lm" for job in tuple(self._jobs))

    @property
    def is_empty(self) -> bool:
        return not self._jobs

    def submit(self, job: Job) -> None:
        job.steps = job.begin()
        job.step, job.lane = next(job.steps), None
        with self._changed:
            self._jobs[job] = None
            self._changed.notify_all()

    def withdraw(self, job: Job) -> None:
        """If a worker has begun it, that one lets go of it before its next step."""
        with self._changed:
            job.is_withdrawn = True
            if job in self._jobs:
                if job.lane is None:
                    del self._jobs[job]
                    job.release()
                self._changed.notify_all()

    def remove(self, jobs: Collection[Job]) -> None:
        with self._changed:
            for job in jobs:
                self._jobs.pop(job, None)

    def jobs(self) -> list[Job]:
        with self._changed:
            return list(self._jobs)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._jobs.clear()
            self._changed.notify_all()

    def next(self, lane: Lane) -> Batch | None:
        """Wait for a batch, or for jobs of this lane that were withdrawn."""
        with self._changed:
            if self._is_any_held:  # the step that has just ended may have been what it gave way to
                self._is_any_held = False
                self._changed.notify_all()
            while not self._closed:
                stages = lane.stages
                jobs = [job for job in self._jobs if job.lane in (None, lane) and job.step.operation.stage in stages]
                withdrawn = [job for job in jobs if job.is_withdrawn]
                if batch := Batch(withdrawn) if withdrawn else self._batch(self._ranked(jobs, lane)):
                    for job in batch.jobs:
                        job.lane = lane
                    return batch
                self._is_any_held |= bool(jobs)
                self._changed.wait(_GIVING_WAY_SECONDS if jobs else None)
                if not jobs:
                    lane.one_shots_due = time.monotonic() + ONE_SHOT_SLACK_SECONDS
        return None

    def charge(self, lane: Lane, lead: Job, seconds: float) -> None:
        """Account for a step."""
        if not lead.urgency().is_stream:
            lane.one_shots_due += (1 + _STREAM_SECONDS_PER_ONE_SHOT) * seconds
        elif not lane.has_one_shots:
            lane.one_shots_due += 2 * seconds
        lane.one_shots_due = min(lane.one_shots_due, time.monotonic() + ONE_SHOT_SLACK_SECONDS)

    def _ranked(self, jobs: list[Job], lane: Lane) -> list[_Rank]:
        now, ranked, lane.has_one_shots = time.monotonic(), [], False
        for index, job in enumerate(jobs):
            due, is_stream, is_starting = urgency = job.urgency()
            if not is_stream:
                slack, lane.has_one_shots = lane.one_shots_due - now, True
            elif is_starting and self._on_card:
                slack = min(_URGENT_SECONDS, due + _LONGEST_START_SECONDS - now)
            else:
                slack = (urgency.priority if is_starting else due) - now
            ranked.append((slack, due, job.step.operation.stage == "lm", index, job, urgency))
        ranked.sort()
        return ranked

    def _batch(self, ranked: list[_Rank]) -> Batch | None:
        if not ranked or self._gives_way(ranked):
            return None
        slack, _, _, _, lead, urgency = self._cutting_in(ranked) or ranked[0]
        operation = lead.step.operation
        if lead.runs_alone or (urgency.is_starting and not self._on_card and operation.stage != "lm"):
            return Batch([lead])
        # One-shot work never slows a stream's step.
        slacks = {
            job: own_slack
            for own_slack, _, _, _, job, own in ranked
            if job.step.operation is operation and own.is_stream >= urgency.is_stream and not job.runs_alone
        }
        waiting, turns = [lead, *(job for job in slacks if job is not lead)], list[tuple[int, int]]()
        if self._on_card and urgency.is_stream and slack <= _URGENT_SECONDS and operation.stage != "lm":
            # Each further row slows it, but for those that take the place of padding.
            needed = max(sum(one <= _SOON_SECONDS for one in slacks.values()), len(ranked) - _BACKLOG)
            waiting, turns = waiting[: rounded_up(needed, ROWS)], _TURNS
        jobs = [waiting[index] for index in operation.batch([job.step for job in waiting])]
        return Batch(jobs, next((steps for rows, steps in turns if len(jobs) >= rows), 1))

    def _gives_way(self, ranked: list[_Rank]) -> bool:
        """To a first chunk on another worker, since stages that overlap on a card slow each other."""
        can_wait = self._on_card and ranked[0][0] > _SOON_SECONDS and len(ranked) <= _BACKLOG
        return can_wait and any(job.urgency().is_starting for job in self._jobs)

    def _cutting_in(self, ranked: list[_Rank]) -> _Rank | None:
        """An urgent step of the encoder or the vocoder, which the solver would keep waiting for many of its own."""
        if self._on_card and ranked[0][4].step.operation.is_solver:
            for rank in takewhile(lambda rank: rank[0] <= _URGENT_SECONDS, ranked):
                if rank[5].is_stream and rank[4].step.size and not rank[4].step.operation.is_solver:
                    return rank
        return None
