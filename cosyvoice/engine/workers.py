"""Worker threads that run the scheduler's batches a step at a time."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from cosyvoice.engine.scheduler import Batch, Job, Scheduler, Steps
from cosyvoice.engine.status import Meters
from cosyvoice.errors import EngineError, _as_engine_error
from cosyvoice.llm.base import Urgency
from cosyvoice.models.base import Stage
from cosyvoice.runners import OpenRunner
from cosyvoice.runners.device import Throttle, finish_work, own_stream
from cosyvoice.runners.torch_runner import Runner

_CLOSE_SECONDS = 5  # for steps in progress; a worker that takes longer is left to end by itself


@dataclass(eq=False)
class _Worker:
    throttle: Throttle
    runs_lm: bool  # one does, so that the LM's steps never overlap
    started: list[Batch] = field(default_factory=list)
    step: tuple[Batch, float] | None = None  # the batch being advanced, and since when
    opened: Future[None] = field(default_factory=Future)
    retired: bool = False


class Workers:
    def __init__(
        self,
        open_runner: OpenRunner,
        device: torch.device,
        count: int,
        max_batch_tokens: int,
        stall_seconds: float,
        meters: Meters,
    ) -> None:
        self._open_runner, self._device, self._stall_seconds = open_runner, device, stall_seconds
        self._meters = meters
        self.on_turn: Callable[[bool], None] = lambda is_lm: None  # before each step of the worker that runs the LM
        self.scheduler = Scheduler(max_batch_tokens)
        self._workers: dict[_Worker, threading.Thread] = {}
        self._retiring = threading.Lock()
        try:
            for index in range(count):
                self._add_worker(runs_lm=index == 0).result()
        except BaseException:
            self.close()
            raise

    @property
    def is_busy(self) -> bool:
        return any(worker.started for worker in self._workers)

    def _add_worker(self, runs_lm: bool) -> Future[None]:
        worker = _Worker(Throttle(self._device), runs_lm)
        self._workers[worker] = threading.Thread(target=self._work, args=[worker], name="cosyvoice-worker", daemon=True)
        self._workers[worker].start()
        return worker.opened

    async def run(self, job: Job) -> Any:
        """Cancelling this withdraws the job."""
        result = asyncio.wrap_future(job.future)
        self.scheduler.submit(job)
        try:
            while not result.done():
                await asyncio.wait([result], timeout=self._stall_seconds / 4)
                self._replace_stalled_workers(job)
            return result.result()
        finally:
            self.scheduler.withdraw(job)
            result.cancel()

    async def run_alone(self, stage: Stage, steps: Callable[[], Any], urgency: Callable[[], Urgency]) -> Any:
        """Work that shares no batch. Gives what its generator returns."""

        def procedure(_runner: Runner, _tasks: list[None]) -> Steps:
            return [(yield from steps())]

        return await self.run(Job(procedure, None, urgency, first_stage=stage))

    async def run_lm(self, steps: Callable[[], Iterator[None]], urgency: Callable[[], Urgency]) -> None:
        await self.run_alone("lm", steps, urgency)

    def close(self) -> None:
        self.scheduler.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._workers.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _replace_stalled_workers(self, waiting: Job) -> None:
        """A thread cannot be killed, so one that is stuck is left behind, and its other work starts again."""
        for worker in list(self._workers):
            with self._retiring:
                if worker.opened.done() and worker.opened.exception():
                    del self._workers[worker]
                elif (step := worker.step) and time.monotonic() - step[1] > self._stall_seconds:
                    worker.retired = True
                    del self._workers[worker]
                    for job in step[0].jobs:  # not released: the step may yet write to their pages
                        _settle(job, EngineError(f"A step made no progress for {self._stall_seconds:g} s."))
                    self.scheduler.submit(
                        *(job for batch in worker.started if batch is not step[0] for job in batch.jobs)
                    )
                    self._add_worker(worker.runs_lm)
        if not any(worker.runs_lm or waiting.first_stage != "lm" for worker in self._workers):
            _settle(waiting, EngineError("No worker is left, and none could be started. Load the model again."))

    def _work(self, worker: _Worker) -> None:
        with torch.inference_mode(), own_stream(self._device):
            try:
                runner = self._open_runner()
            except Exception as error:
                worker.opened.set_exception(error)
                return
            worker.opened.set_result(None)
            while self._advance_next(worker, runner):
                pass
            worker.started.clear()

    def _advance_next(self, worker: _Worker, runner: Runner) -> bool:
        batch = self.scheduler.next(worker.started, runs_lm=worker.runs_lm)
        if batch is None:
            return False
        if worker.runs_lm and batch.wanted:
            self.on_turn(batch.jobs[0].first_stage == "lm")
        worker.step = batch, (began := time.monotonic())
        results: list[Any] | None
        try:
            results = self._advance(batch, runner)
            with self._meters.busy(batch.stage or batch.jobs[0].first_stage):
                worker.throttle.step()
        except Exception as error:
            results = [error] * len(batch.jobs)
            is_shared_failure = len(batch.jobs) > 1
        else:
            is_shared_failure = False
        with self._retiring:
            worker.step = None
        self.scheduler.charge(batch, worker.started, time.monotonic() - began)
        if results is not None or worker.retired:
            worker.started.remove(batch)
            if is_shared_failure and not worker.retired:  # each starts again alone, so that only one fails
                worker.started += [Batch([job]) for job in batch.jobs]
                return True
            for job in batch.jobs:
                job.release()
            for job, result in zip(batch.jobs, results or (), strict=False):
                _settle(job, result)
        return not worker.retired

    def _advance(self, batch: Batch, runner: Runner) -> list[Any] | None:
        """The results once the batch has ended, or None while steps remain."""
        lead, results = batch.jobs[0], []
        try:
            if batch.wanted:
                if batch.steps is None:
                    batch.steps = lead.procedure(runner, [job.task for job in batch.jobs])
                    if lead.first_stage == "flow":
                        self._meters.count_batch(len(batch.jobs))
                with self._meters.busy(batch.stage or lead.first_stage):
                    batch.stage = next(batch.steps) or batch.stage
                return None
        except StopIteration as end:
            results = end.value
        finish_work(self._device)  # its tensors and pages may next be used, or freed, on another stream
        return results


def _settle(job: Job, result: Any) -> None:
    with suppress(InvalidStateError):  # withdrawn meanwhile
        if isinstance(result, Exception):
            job.future.set_exception(_as_engine_error("Synthesis", result))
        else:
            job.future.set_result(result)
