"""The bounded queue from a request on the engine's loop to its reader, who may be on any thread or loop."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from cosyvoice.engine.speech import TimedSegment
from cosyvoice.llm.generation import FinishReason
from cosyvoice.models.base import Samples
from cosyvoice.text import Segment

CAPACITY = 4


class Output(NamedTuple):
    """A chunk of a segment's audio."""

    samples: Samples
    offset: int  # in samples, from the start of the request
    segment: Segment  # if it is interleaved, so far
    finish_reason: FinishReason | None  # on its last chunk
    timed: TimedSegment | None  # likewise, unless it is a pause


class Channel:
    """A reader never depends on the loop being alive, so no failure there can leave it waiting."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.task: Future[None] = Future()
        self._loop = loop
        self._room = asyncio.Semaphore(CAPACITY)
        self._lock = threading.RLock()  # the garbage collector may close a stream on a thread that holds it
        self._chunks: deque[Output] = deque()
        self._ended = False
        self._error: BaseException | None = None
        self._waiter: Future[None] | None = None

    def has_ended(self) -> bool:
        return self._ended

    async def put(self, chunk: Output) -> None:
        await self._room.acquire()
        with self._lock:
            if not self._ended:
                self._chunks.append(chunk)
        self._wake()

    def end(self, error: BaseException | None) -> None:
        """The reader gets the chunks made so far, then this. Only the first end counts."""
        with self._lock:
            if not self._ended:
                self._ended, self._error = True, error
        self._wake()

    def abort(self, error: BaseException | None = None) -> None:
        """Stop the work and drop what is unread."""
        with self._lock:
            self._chunks.clear()
            self._ended, self._error = True, error
        self._wake()
        self.task.cancel()

    def get(self) -> Output | None:
        while isinstance(found := self._poll(), Future):
            found.result()
        return found

    async def aget(self) -> Output | None:
        while isinstance(found := self._poll(), Future):
            await asyncio.wrap_future(found)
        return found

    def _poll(self) -> Output | Future[None] | None:
        with self._lock:
            if self._chunks:
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._room.release)
                return self._chunks.popleft()
            if self._error is not None:
                raise self._error
            self._waiter = None if self._ended else Future()
            return self._waiter

    def _wake(self) -> None:
        if (waiter := self._waiter) is not None:
            with suppress(InvalidStateError):
                waiter.set_result(None)
