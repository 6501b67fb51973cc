"""Reading a caller's text without ever blocking the engine's loop."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import TypeVar

from cosyvoice.engine.request import Pace
from cosyvoice.text import Segment

T = TypeVar("T")


class Feeder:
    """Pulls segments on demand, all on one thread and in the caller's context, as a generator may expect."""

    def __init__(
        self, segments: Callable[[Pace], Iterator[Segment]], making_way: Pace, stopped: Callable[[], bool]
    ) -> None:
        """Once `stopped`, nothing more is taken from the caller, but for an item that is being waited for."""
        self.failure: BaseException | None = None  # what the text raised, which ends it as any end does
        self._making_way, self._stopped = making_way, stopped
        self._wanted: queue.SimpleQueue[Future[Segment | None] | None] = queue.SimpleQueue()
        run = contextvars.copy_context().run
        self.thread = threading.Thread(target=run, args=[self._serve, segments(self._paced)], name="cosyvoice-text")
        self.thread.daemon = True
        self.thread.start()

    async def next(self) -> Segment | None:
        segment: Future[Segment | None] = Future()
        self._wanted.put(segment)
        return await asyncio.wrap_future(segment)

    def __enter__(self) -> "Feeder":
        return self

    def __exit__(self, *_: object) -> None:
        self._wanted.put(None)

    def _paced(self, items: Iterable[T]) -> Iterator[T]:
        return self._making_way(self._while_open(iter(items)))

    def _while_open(self, items: Iterator[T]) -> Iterator[T]:
        while not self._stopped():
            try:
                yield next(items)
            except StopIteration:
                return
        raise CancelledError

    def _serve(self, segments: Iterator[Segment]) -> None:
        while (wanted := self._wanted.get()) is not None:
            if wanted.set_running_or_notify_cancel():
                try:
                    wanted.set_result(next(segments, None))
                except BaseException as error:
                    self.failure = error
                    wanted.set_result(None)


class AsyncText:
    """An async iterable as a blocking one. Each piece is awaited on the caller's loop, where the iterable belongs."""

    def __init__(self, pieces: AsyncIterable[str]) -> None:
        self._wanted: asyncio.Queue[Future[list[str]]] = asyncio.Queue()
        self._closed: Future[list[str]] = Future()
        # One task reads all pieces, since timeouts and task groups inside a generator are bound to their task.
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.create_task(self._serve(pieces))

    def close(self) -> None:
        self._closed.set_exception(CancelledError())
        if not self._loop.is_closed():
            self._task.cancel()

    def __iter__(self) -> Iterator[str]:
        while True:
            piece: Future[list[str]] = Future()
            self._loop.call_soon_threadsafe(self._wanted.put_nowait, piece)
            done, _ = wait([piece, self._closed], return_when=FIRST_COMPLETED)
            if not (found := done.pop().result()):
                return
            yield from found

    async def _serve(self, pieces: AsyncIterable[str]) -> None:
        wanted = await self._wanted.get()
        try:
            async for piece in pieces:
                wanted.set_result([piece])
                wanted = await self._wanted.get()
            wanted.set_result([])
        except BaseException as error:  # the reader raises it, whatever it is
            if not self._closed.done() and not wanted.done():
                wanted.set_exception(error)
