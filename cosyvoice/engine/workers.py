"""Worker threads that run the scheduler's batches a step at a time."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from cosyvoice.backends.device import finish_work, own_stream
from cosyvoice.engine.scheduler import Batch, Job, Scheduler
from cosyvoice.engine.stages import StageClock
from cosyvoice.errors import EngineError, _as_engine_error


@dataclass(eq=False)
class _Worker:
    started: list[Batch] = field(default_factory=list)
    step: tuple[Batch, float] | None = None  # the batch being advanced, and since when
    opened: Future[None] = field(default_factory=Future)
    retired: bool = False


class Pool:
    def __init__(
        self,
        open_kernels: Callable[[], Any],
        device: torch.device,
        workers: int,
        max_batch_frames: int,
        stall_seconds: float,
        clock: StageClock,
    ) -> None:
        """`open_kernels` runs once on each worker's thread and stream; procedures receive its result."""
        self._open_kernels, self._device, self._stall_seconds = open_kernels, device, stall_seconds
        self._clock = clock
        self._scheduler = Scheduler(max_batch_frames)
        self._workers: dict[_Worker, threading.Thread] = {}
        self.on_batch: Callable[[int], None] = lambda size: None
        try:
            for _ in range(workers):
                self._add_worker().result()
        except BaseException:
            self.close()
            raise

    @property
    def waiting_jobs(self) -> int:
        return len(self._scheduler)

    def _add_worker(self) -> Future[None]:
        worker = _Worker()
        self._workers[worker] = threading.Thread(target=self._work, args=[worker], name="cosyvoice-worker", daemon=True)
        self._workers[worker].start()
        return worker.opened

    async def run(self, job: Job) -> Any:
        """Cancelling this withdraws the job; a worker that has begun it stops at the next step."""
        result = asyncio.wrap_future(job.future)
        self._scheduler.submit(job)
        try:
            while not result.done():
                await asyncio.wait([result], timeout=self._stall_seconds / 4)
                self._replace_stalled_workers(job)
            return result.result()
        finally:
            job.future.cancel()
            result.cancel()

    def close(self) -> None:
        self._scheduler.close()
        for thread in self._workers.values():
            thread.join(self._stall_seconds)

    def _replace_stalled_workers(self, waiting: Job) -> None:
        """A thread cannot be killed, so one that is stuck is left behind, and its other work starts again."""
        for worker in list(self._workers):
            if worker.opened.done() and worker.opened.exception():
                del self._workers[worker]
            elif (step := worker.step) and time.monotonic() - step[1] > self._stall_seconds:
                worker.retired = True
                del self._workers[worker]
                for job in step[0].jobs:
                    _settle(job, EngineError(f"A step made no progress for {self._stall_seconds:g} s."))
                self._scheduler.submit(*(job for batch in worker.started for job in batch.jobs))
                self._add_worker()
        if not self._workers:
            _settle(waiting, EngineError("No worker is left, and none could be started. Load the model again."))

    def _work(self, worker: _Worker) -> None:
        with torch.inference_mode(), own_stream(self._device):
            try:
                kernels = self._open_kernels()
            except Exception as error:
                worker.opened.set_exception(error)
                return
            worker.opened.set_result(None)
            while not worker.retired and self._advance_next(worker, kernels):
                pass

    def _advance_next(self, worker: _Worker, kernels: Any) -> bool:
        batch = self._scheduler.next(worker.started)
        if batch is None:
            worker.started.clear()
            return False
        worker.step = batch, time.monotonic()
        try:
            results = self._advance(batch, kernels)
        except Exception as error:
            results = [error] if len(batch.jobs) == 1 else []
            if not results:  # state is never changed in place, so each can start again alone, and only one fail
                worker.started += [Batch([job]) for job in batch.jobs]
        worker.step = None
        if results is not None:
            worker.started.remove(batch)
            for job, result in zip(batch.jobs, results, strict=False):
                _settle(job, result)
        return True

    def _advance(self, batch: Batch, kernels: Any) -> list[Any] | None:
        """The results once the batch has ended, or None while steps remain."""
        results: list[Any] = []
        if batch.wanted:
            if batch.steps is None:
                batch.steps = batch.jobs[0].procedure(kernels, [job.task for job in batch.jobs])
                if batch.jobs[0].task is not None:
                    self.on_batch(len(batch.jobs))
            try:
                with self._clock.busy(batch.stage or batch.jobs[0].first_stage):
                    batch.stage = next(batch.steps) or batch.stage
                return None
            except StopIteration as end:
                results = end.value
        finish_work(self._device)  # its tensors may next be used, or freed, on another stream
        return results


def _settle(job: Job, result: Any) -> None:
    with suppress(InvalidStateError):  # withdrawn meanwhile
        if isinstance(result, Exception):
            job.future.set_exception(_as_engine_error("Synthesis", result))
        else:
            job.future.set_result(result)
