"""Worker threads. Each runs one loop: schedule a batch, run its step, and deliver the results."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from cosyvoice.engine.scheduler import Batch, Job, Lane, Scheduler
from cosyvoice.engine.status import Meters
from cosyvoice.errors import EngineError, _as_engine_error
from cosyvoice.llm.base import Urgency
from cosyvoice.models.base import Stage
from cosyvoice.runners import OpenRunner
from cosyvoice.runners.device import Throttle, finish_work, own_stream
from cosyvoice.runners.steps import Steps, unbatched
from cosyvoice.runners.torch_runner import Runner

T = TypeVar("T")
Outcomes = dict[Job, Any]  # of jobs that have ended: each one's result or error
_CLOSE_SECONDS = 5  # for steps in progress; a worker that takes longer is left to end by itself


@dataclass(eq=False)
class _Worker:
    lane: Lane
    open_runner: OpenRunner
    step: tuple[list[Job], float] | None = None  # the batch that is running, and since when
    opened: Future[None] = field(default_factory=Future)
    retired: bool = False


class Workers:
    def __init__(self, device: torch.device, on_card: bool, stall_seconds: float, meters: Meters) -> None:
        self._device, self._stall_seconds, self._meters = device, stall_seconds, meters
        self.on_turn: Callable[[bool], None] = lambda is_lm: None  # before each step of the worker that runs the LM
        self.scheduler = Scheduler(on_card)
        self._workers: dict[_Worker, threading.Thread] = {}
        self._retiring = threading.Lock()
        self._watch: asyncio.TimerHandle | None = None

    def start(self, open_runner: OpenRunner, stages: Collection[Stage]) -> None:
        """Add a worker. Only one may run the LM, whose steps must not overlap."""
        self._add_worker(open_runner, stages).result()

    def _add_worker(self, open_runner: OpenRunner, stages: Collection[Stage]) -> Future[None]:
        worker = _Worker(Lane(stages), open_runner)
        self._workers[worker] = threading.Thread(target=self._work, args=[worker], name="cosyvoice-worker", daemon=True)
        self._workers[worker].start()
        return worker.opened

    async def run(
        self, begin: Callable[[], Steps[T]], urgency: Callable[[], Urgency], release: Callable[[], None] = lambda: None
    ) -> T:
        """Cancelling this withdraws the job."""
        loop = asyncio.get_running_loop()
        self.scheduler.submit(job := Job(begin, urgency, loop.create_future(), release))
        self._watch = self._watch or loop.call_later(self._stall_seconds / 4, self._replace_stalled_workers)
        try:
            return await job.result
        finally:
            self.scheduler.withdraw(job)

    async def run_alone(
        self, stage: Stage, work: Callable[[Runner], Generator[Any, None, T]], urgency: Callable[[], Urgency]
    ) -> T:
        return await self.run(partial(unbatched, stage, work), urgency)

    def close(self) -> None:
        self.scheduler.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._workers.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _replace_stalled_workers(self) -> None:
        """A thread cannot be killed, so one that is stuck is left behind, and its other work starts again."""
        for worker in list(self._workers):
            with self._retiring:
                if worker.opened.done() and worker.opened.exception():
                    del self._workers[worker]
                elif (step := worker.step) and time.monotonic() - step[1] > self._stall_seconds:
                    worker.retired = True
                    del self._workers[worker]
                    # Not released: the step may yet write to their pages.
                    self._fail(step[0], f"A step made no progress for {self._stall_seconds:g} s.")
                    for job in self.scheduler.jobs():
                        if job.lane is worker.lane:
                            self.scheduler.submit(job)
                    self._add_worker(worker.open_runner, worker.lane.stages)
        served = {stage for worker in self._workers for stage in worker.lane.stages}
        stranded = [job for job in self.scheduler.jobs() if job.step.operation.stage not in served]
        self._fail(stranded, "No worker is left, and none could be started. Load the model again.")
        self._watch = None
        if not self.scheduler.is_empty:
            self._watch = asyncio.get_running_loop().call_later(self._stall_seconds / 4, self._replace_stalled_workers)

    def _fail(self, jobs: Sequence[Job], reason: str) -> None:
        self.scheduler.remove(jobs)
        for job in jobs:
            _settle(job, EngineError(reason))

    def _work(self, worker: _Worker) -> None:
        with torch.inference_mode(), own_stream(self._device):
            try:
                runner, throttle = worker.open_runner(), Throttle(self._device)
            except Exception as error:
                worker.opened.set_exception(error)
                return
            worker.opened.set_result(None)
            while not worker.retired and (batch := self.scheduler.next(worker.lane)):
                worker.step = batch.jobs, (began := time.monotonic())
                outcomes = self._run(batch, worker, runner, throttle)
                with self._retiring:
                    worker.step = None
                self.scheduler.charge(worker.lane, batch.jobs[0], time.monotonic() - began)
                self._deliver(dict.fromkeys(batch.jobs) if worker.retired else outcomes)
                del batch, outcomes  # or an idle worker would keep their tensors

    def _run(self, batch: Batch, worker: _Worker, runner: Runner, throttle: Throttle) -> Outcomes:
        outcomes: Outcomes = dict.fromkeys(job for job in batch.jobs if job.is_withdrawn)
        jobs, operation = [job for job in batch.jobs if job not in outcomes], batch.jobs[0].step.operation
        try:
            if jobs:
                if "lm" in worker.lane.stages:
                    self.on_turn(operation.stage == "lm")
                if operation.is_solver:
                    self._meters.count_batch(len(jobs))
                with self._meters.busy(operation.stage):
                    results = operation.run(runner, [row for job in jobs for row in job.step.rows], batch.turn)
                    throttle.step()
                    end = 0
                    for job in jobs:
                        start, end = end, end + len(job.step.rows)
                        _advance(job, results[start:end], outcomes)
            if outcomes:  # their tensors and pages may next be used, or freed, on another stream
                finish_work(self._device)
        except Exception as error:
            for job in jobs:
                job.runs_alone = True
            outcomes |= dict.fromkeys(outcomes if len(jobs) > 1 else jobs, error)
        return outcomes

    def _deliver(self, outcomes: Outcomes) -> None:
        """All in one visit to the loop."""

        def settle_all() -> None:
            for job, outcome in outcomes.items():
                job.release()
                _settle(job, outcome)

        if outcomes:
            self.scheduler.remove(outcomes)
            with suppress(RuntimeError):  # the engine has closed
                next(iter(outcomes)).result.get_loop().call_soon_threadsafe(settle_all)


def _advance(job: Job, results: Sequence[Any], outcomes: Outcomes) -> None:
    try:
        job.step, job.runs_alone = job.steps.send(results), False
    except StopIteration as end:
        outcomes[job] = end.value
    except Exception as error:
        outcomes[job] = error


def _settle(job: Job, outcome: Any) -> None:
    if job.result.done():
        return
    if isinstance(outcome, Exception):
        job.result.set_exception(
            _as_engine_error("The LM" if job.step.operation.stage == "lm" else "Synthesis", outcome)
        )
    else:
        job.result.set_result(outcome)
