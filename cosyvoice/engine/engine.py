"""The running model: its loop, LM and workers, the requests on them, and their end."""

import atexit
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

from cosyvoice._threads import aside, in_thread
from cosyvoice.backends.choice import Backend, start_backend
from cosyvoice.backends.device import release_memory, trim_heap
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.checkpoint.folder import ModelFolder
from cosyvoice.engine.block_manager import StateStore
from cosyvoice.engine.channel import Channel
from cosyvoice.engine.feeder import Feeder, TextFailure
from cosyvoice.engine.loading import load_decoder, state_budget
from cosyvoice.engine.loop import LoopThread
from cosyvoice.engine.options import Options
from cosyvoice.engine.pipeline import Pipeline
from cosyvoice.engine.renderer import Renderer
from cosyvoice.engine.request import Request
from cosyvoice.engine.stages import StageClock
from cosyvoice.engine.workers import Pool
from cosyvoice.errors import BusyError, EngineError, _as_engine_error
from cosyvoice.llm.base import LanguageModel
from cosyvoice.llm.llm_torch import TorchQwen2LM
from cosyvoice.llm.llm_vllm import VllmQwen2LM
from cosyvoice.llm.vllm.settings import VllmSettings

T = TypeVar("T")
_TRIM_SECONDS = 5.0
_TEXT_THREAD_SECONDS = 1.0  # one that is blocked inside the caller's iterator cannot be ended


@dataclass(frozen=True)
class Status:
    alive: bool
    ready: bool  # false too while vLLM restarts
    open_requests: int
    waiting_jobs: int
    state_bytes: int
    state_budget: int


class Engine:
    lm: LanguageModel
    backend: Backend
    renderer: Renderer

    def __init__(self, folder: ModelFolder, options: Options) -> None:
        self.options = options
        self.on_batch: Callable[[int], None] = lambda size: None  # called on a worker's thread
        self.clock = StageClock()
        self._admission = threading.Lock()
        self._closing = threading.Lock()
        self._closed = False
        self._owner = os.getpid()
        self._next_trim = 0.0
        self._running: set[Channel] = set()
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._text_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._parts = ExitStack()
        self._loop = LoopThread()
        try:
            self._load(folder)
        except BaseException:
            self.close()
            raise
        # Registered last so that it runs first: multiprocessing's own handler waits for vLLM's processes for ever.
        atexit.register(self.close)

    def _load(self, folder: ModelFolder) -> None:
        options, cache = self.options, DerivedFiles()
        if options.use_vllm:  # first, while the GPU is still empty
            settings = VllmSettings(
                folder,
                options.device,
                options.lm_dtype,
                options.max_lm_batch,
                options.gpu_memory_utilization,
                options.vllm_options,
            )
            self._start(VllmQwen2LM(settings, cache, options.stall_timeout_s, self.clock))
        self.backend = start_backend(folder, options, cache, self.clock)
        networks, pool = self.backend.networks, self.backend.pool
        self._parts.callback(pool.close)
        pool.on_batch = lambda size: self.on_batch(size)
        if not options.use_vllm:
            embedding, decoder = aside(lambda: load_decoder(folder, options))
            lm_pool = pool  # on a CPU each step uses every core, so two at once would only fight
            if options.on_gpu:
                lm_pool = Pool(lambda: None, options.device, 1, 0, options.stall_timeout_s, self.clock)
                self._parts.callback(lm_pool.close)
            self._start(TorchQwen2LM(embedding, decoder, options.lm_dtype, lm_pool, options.max_lm_batch))
        store = StateStore(state_budget(options))
        self.renderer = Renderer(networks, pool, store, options.first_chunk_ms, lambda: len(self._running) > 1)

    def _start(self, lm: LanguageModel) -> None:
        self.lm = lm
        self._parts.callback(lm.close)
        self._loop.submit(lm.start()).result()

    def status(self) -> Status:
        with self._admission:
            if self._closed:
                return Status(False, False, 0, 0, 0, 0)
            store = self.renderer.store
            return Status(
                self.lm.alive,
                self.lm.ready,
                len(self._running),
                self.renderer.pool.waiting_jobs,
                store.used,
                store.budget,
            )

    def making_way(self, items: Iterator[T]) -> Iterator[T]:
        """For long Python work on a caller's thread: while requests are open, rest for as long as each item took.

        A worker needs the GIL between any two tensor operations, so a thread that never rests all but stops it.
        """
        for item in items:
            began = time.thread_time()
            yield item
            if self._running:
                time.sleep(time.thread_time() - began)

    def require_open(self) -> None:
        if self._closed:
            raise EngineError("This CosyVoice2 has been closed.")
        if os.getpid() != self._owner:
            raise EngineError("This CosyVoice2 was loaded before a fork, which threads do not survive. Load it after.")

    def open(self, request: Request) -> Channel:
        """Start a request. Its reader must `abort` the channel on leaving."""
        with self._admission:
            self.require_open()
            if len(self._running) >= self.options.max_requests:
                raise BusyError(f"{len(self._running)} requests are open, which is max_requests. Try again shortly.")
            channel = Channel(self._loop.loop)
            self._channels.add(channel)
            self._running.add(channel)
            channel.task = self._loop.submit(self._serve(request, channel))
            channel.task.add_done_callback(lambda _: self._running.discard(channel))
        return channel

    async def _serve(self, request: Request, channel: Channel) -> None:
        outcome: BaseException | None = EngineError("The request was cancelled.")
        try:
            with Feeder(request.script.lines) as feeder:
                self._text_threads.add(feeder.thread)
                await Pipeline(request, feeder, self.lm, self.renderer, channel).run()
            outcome = None
        except TextFailure as failure:
            outcome = failure.error
        except Exception as error:
            outcome = _as_engine_error("The request", error)
        finally:
            self._running.discard(channel)  # before the reader can start another
            channel.end(outcome)
            if time.monotonic() > self._next_trim:
                self._next_trim = time.monotonic() + _TRIM_SECONDS
                trim_heap()

    def close_when_collected(self) -> None:
        """The collector may run on any thread at any point, even one that `close` would wait for."""
        if not self._closed:
            in_thread(self.close, "cosyvoice-close")

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._closing:
            with self._admission:
                if self._closed:
                    return
                self._closed = True
            for channel in list(self._channels):
                channel.abort(EngineError("This CosyVoice2 was closed while the stream was open."))
            try:
                self._loop.cancel_tasks()
                self._parts.close()
            finally:
                self._loop.close()
                atexit.unregister(self.close)
            deadline = time.monotonic() + _TEXT_THREAD_SECONDS
            for thread in set(self._text_threads) - {threading.current_thread()}:
                thread.join(max(deadline - time.monotonic(), 0))
            for part in ("lm", "backend", "renderer"):
                vars(self).pop(part, None)
            gc.collect()
            release_memory(self.options.device)
