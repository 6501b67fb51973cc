"""The running model: its loop, LM and workers, the requests on them, and their end."""

import asyncio
import atexit
import gc
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from cosyvoice._concurrency import LoopThread, run_in_thread, start_thread
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.engine.admission import Admission, Limits
from cosyvoice.engine.block_manager import BlockManager
from cosyvoice.engine.delivery import Channel
from cosyvoice.engine.options import Options
from cosyvoice.engine.request import Request
from cosyvoice.engine.status import STAGES, Meters, Status
from cosyvoice.engine.task import Parts, RequestTask
from cosyvoice.engine.text_feed import Feeder
from cosyvoice.engine.workers import Workers
from cosyvoice.errors import BusyError, EngineError, _as_engine_error
from cosyvoice.listener.listener import Listener
from cosyvoice.listener.whisper import Steps
from cosyvoice.llm.base import LanguageModel, Urgency
from cosyvoice.llm.in_process import InProcessLM
from cosyvoice.llm.llm_vllm import VllmQwen2LM
from cosyvoice.llm.vllm.settings import VllmSettings
from cosyvoice.models.base import Family
from cosyvoice.runners import FlowLoader, OpenRunner, announced, load_lm
from cosyvoice.runners.device import finish_work, free_bytes, release_memory, trim_heap

T = TypeVar("T")
IDLE_SECONDS = 5.0  # after which free memory goes back to the system
_TEXT_THREAD_SECONDS = 1.0  # one that is blocked inside the caller's iterator cannot be ended
# (share of the free memory, cap in bytes) for the flow's cache
_CPU_CACHE_LIMITS = (0.5, 8.0 * 2**30)
_GPU_CACHE_LIMITS = (0.7, math.inf)
_MOST_OF_FREE_MEMORY = 0.9  # whatever is asked for, a step needs some too
_SHARE_FOR_STREAMS = 0.6  # of what the flow and vocoder could do alone; the rest is for the LM and for smaller batches
_LEAST_MAX_REQUESTS, _REQUESTS_PER_STREAM = 128, 2
_FREE_SECONDS, _FREE_SHARE = 0.002, 0.01  # of Python work that needs no rest: a sentence now, and more as it is spoken
_REST_PER_SECOND_OF_WORK = 3
# At Python's 700, a full card brings on a full collection every few seconds, which stops every stream for 0.2 s.
_OBJECTS_PER_COLLECTION = 20_000


class Engine:
    parts: Parts
    flow: FlowLoader
    fp16: bool
    max_requests: int

    def __init__(self, family: Family, options: Options, listener: Listener) -> None:
        self.options, self.listener = options, listener
        self.meters = Meters()
        self._admission = threading.Lock()
        self._closing, self._resting = threading.Lock(), threading.Lock()
        self._closed = False
        self._owner = os.getpid()
        self._trim_is_due = False
        self._admitted: set[object] = set()  # what counts against max_requests: a channel, or a call with several
        self._running: set[Channel] = set()
        self._tasks: dict[object, RequestTask] = {}
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._text_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._held = ExitStack()
        self._loop = LoopThread()
        try:
            self._load(family)
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)

    def _load(self, family: Family) -> None:
        options, derived = self.options, DerivedFiles()
        lm: LanguageModel | None = None
        device = options.device
        if options.use_vllm:  # first, while the GPU is still empty
            settings = VllmSettings(
                family, device, options.lm_dtype, options.lm_slots, options.gpu_memory_utilization, options.vllm_options
            )
            lm = VllmQwen2LM(settings, derived, options.stall_timeout_s, partial(self.meters.busy, "lm"))
            with announced("Starting vLLM, which compiles the LM the first time"):
                self._start(lm)
        geometry, self.flow = family.geometry, FlowLoader(family, options, derived)
        workers = self.flow.start(self._start_workers)
        self.fp16 = self.flow.dtype == torch.float16
        if lm is None:
            if options.on_gpu:
                workers.start(lambda: self.flow.runners[0], ["lm"])
            self._start(lm := InProcessLM(run_in_thread(partial(load_lm, family, options, derived)), workers.run))
        elif isinstance(lm, VllmQwen2LM) and not options.on_gpu:
            lm.take_turns(workers.run)
            workers.on_turn = lm.set_turn
        model, requests = self.flow.model, options.max_requests or _LEAST_MAX_REQUESTS
        pages = min(self._cache_budget() // model.page_bytes, requests * geometry.longest // geometry.chunk)
        blocks = BlockManager(run_in_thread(partial(self.flow.runners[0].new_cache, pages)))
        finish_work(device)
        streams = _SHARE_FOR_STREAMS * self.flow.warm_up(blocks.cache) * geometry.chunk_seconds
        release_memory(device)
        if options.max_requests is None and streams < math.inf:
            requests = max(requests, _REQUESTS_PER_STREAM * int(streams))
        self.max_requests, running = requests, self._running
        # On a CPU, streams are seldom live even alone, so they share what there is.
        limits = Limits(streams, pages, options.max_chunks) if options.max_chunks else Limits()
        if options.max_chunks and 0 < (threshold := gc.get_threshold()[0]) < _OBJECTS_PER_COLLECTION:
            self._held.callback(gc.set_threshold, threshold)
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
        admission = Admission(limits, geometry.chunk_seconds)
        self.parts = Parts(
            options,
            geometry,
            lm,
            self.listener,
            model,
            workers,
            blocks,
            admission,
            self.meters,
            lambda: len(running) > 1,
        )

    def _start(self, lm: LanguageModel) -> None:
        self._held.callback(lm.close)
        self._loop.submit(lm.start()).result()

    def _start_workers(self, open_runner: OpenRunner) -> Workers:
        options = self.options
        workers = Workers(options.device, bool(options.max_chunks), options.stall_timeout_s, self.meters)
        try:
            for index in range(options.workers):
                # On a CPU each step uses every core, so the LM takes turns with the rest.
                runs_lm = index == 0 and not options.on_gpu
                workers.start(open_runner, [stage for stage in STAGES if runs_lm or stage != "lm"])
        except BaseException:
            workers.close()
            raise
        self._held.callback(workers.close)
        return workers

    def _cache_budget(self) -> int:
        options = self.options
        release_memory(options.device)
        free, (share, cap) = free_bytes(options.device), _GPU_CACHE_LIMITS if options.on_gpu else _CPU_CACHE_LIMITS
        if options.state_memory_mb is None:
            return int(min(share * free, cap))
        return int(min(options.state_memory_mb * 1e6, _MOST_OF_FREE_MEMORY * free))

    def status(self) -> Status:
        meters = self.meters
        totals = Status(
            recomputed_seconds=meters.recomputed_seconds,
            busy_seconds=meters.busy_seconds(),
            batch_sizes=dict(meters.batch_sizes),
        )
        with self._admission:
            if self._closed:
                return totals
            lm, blocks = self.parts.lm, self.parts.blocks
            return replace(
                totals,
                alive=lm.alive,
                ready=lm.ready,
                open_requests=self._places_taken(),
                queued_jobs=self.parts.workers.scheduler.waiting + lm.waiting + self.parts.admission.waiting,
                max_requests=self.max_requests,
                state_bytes=blocks.used_bytes,
                state_budget_bytes=blocks.cache.pages * blocks.cache.page_bytes,
                lm=lm.describe(),
                backend=self.flow.describe(),
            )

    def yield_gil(self, items: Iterable[T], own_requests: int = 0) -> Iterator[T]:
        """For long Python work off the loop: while others' requests are open, rest between its items.

        A worker needs the GIL between any two tensor operations, so a thread that never rests all but stops it.
        """
        opened, spent, began = time.monotonic(), 0.0, time.thread_time()
        for item in items:
            yield item
            spent += (took := time.thread_time() - began)
            if len(self._running) > own_requests and spent > _FREE_SECONDS + _FREE_SHARE * (time.monotonic() - opened):
                with self._resting:  # in turn, so that many such threads take no more than one does
                    time.sleep(_REST_PER_SECOND_OF_WORK * took)
            began = time.thread_time()

    def require_open(self) -> None:
        if self._closed:
            raise EngineError("This model has been closed.")
        if os.getpid() != self._owner:
            raise EngineError("This model was loaded before a fork, which threads do not survive. Load it after.")

    def _places_taken(self) -> int:
        """A stream that waits for text takes none. When the text comes it goes on, even past the limit."""
        tasks = [self._tasks.get(holder) for holder in tuple(self._admitted)]
        return sum(not (task and task.is_resting) for task in tasks)

    def _admit(self, holder: object) -> None:
        if (taken := self._places_taken()) >= self.max_requests:
            raise BusyError(f"{taken} requests are open, which is max_requests. Try again shortly.")
        self._admitted.add(holder)

    @contextmanager
    def admitted_call(self) -> Iterator[None]:
        """Count as one request meanwhile, for a call that opens several with `is_admitted`."""
        with self._admission:
            self.require_open()
            self._admit(call := object())
        try:
            yield
        finally:
            self._admitted.discard(call)

    def open(self, request: Request, *, is_admitted: bool = False) -> Channel:
        """Start a request. Its reader must `abort` the channel on leaving."""
        channel = Channel(self._loop.loop)
        with self._admission:
            self.require_open()
            if not is_admitted:
                self._admit(channel)
            self._channels.add(channel)
            self._running.add(channel)
            channel.task = self._loop.submit(self._serve(request, channel))
            channel.task.add_done_callback(lambda _: self._forget(channel))
        return channel

    def listen(self, steps: Callable[[], Steps[T]]) -> T:
        """Run the listener for a caller with no request, giving way to streams."""
        urgency = partial(Urgency, time.monotonic(), is_stream=False)
        with self._admission:
            self.require_open()
            result = self._loop.submit(self.parts.workers.run_alone("listener", lambda _: steps(), urgency))
        try:
            return result.result()
        except CancelledError:
            raise EngineError("This model was closed while it was listening.") from None
        finally:
            result.cancel()

    def _forget(self, channel: Channel) -> None:
        self._running.discard(channel)
        self._admitted.discard(channel)

    async def _serve(self, request: Request, channel: Channel) -> None:
        outcome: BaseException | None = EngineError("The request was cancelled.")
        try:
            with Feeder(request.segments, partial(self.yield_gil, own_requests=1), channel.has_ended) as feeder:
                self._text_threads.add(feeder.thread)
                self._tasks[channel] = RequestTask(self.parts, request, feeder, channel)
                await self._tasks[channel].run()
            outcome = feeder.failure
        except Exception as error:
            outcome = _as_engine_error("The request", error)
        finally:
            self._forget(channel)  # before the reader can start another
            self._tasks.pop(channel, None)
            channel.end(outcome)
            self._trim_soon()

    def _trim_soon(self) -> None:
        if not self._trim_is_due:
            self._trim_is_due = True
            asyncio.get_running_loop().call_later(IDLE_SECONDS, self._trim)

    def _trim(self) -> None:
        self._trim_is_due = False
        start_thread(trim_heap, "cosyvoice-task")  # it can take longer than a chunk
        # A step of a request that has ended may still hold pages.
        if not self._closed and (
            self.parts.blocks.give_back(IDLE_SECONDS) or not self.parts.workers.scheduler.is_empty
        ):
            self._trim_soon()

    def close_when_collected(self) -> None:
        """The collector may run on any thread at any point, even one that `close` would wait for."""
        if not self._closed:
            start_thread(self.close, "cosyvoice-close")

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._closing:
            with self._admission:
                if self._closed:
                    return
                self._closed = True
            try:
                self._stop_and_free()
            finally:  # only now: a thread that is still freeing tensors when the interpreter ends aborts the process
                atexit.unregister(self.close)

    def _stop_and_free(self) -> None:
        for channel in list(self._channels):
            channel.abort(EngineError("This model was closed while the stream was open."))
        try:
            self._loop.cancel_tasks()
            self._held.close()
        finally:
            self._loop.close()
        deadline = time.monotonic() + _TEXT_THREAD_SECONDS
        for thread in set(self._text_threads) - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))
        for part in ("parts", "flow"):
            vars(self).pop(part, None)
        self.listener.unload()
        gc.collect()
        release_memory(self.options.device)
