"""The bounded queue from a request on the engine's loop to its reader, who may be on any thread or loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cosyvoice.audio.decode import Clip
from cosyvoice.audio.loudness import with_volume
from cosyvoice.audio.silence import Gaps
from cosyvoice.engine.request import Request, Speech, TimedSegment
from cosyvoice.listener.listener import TimedWord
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
        self._ended = self._is_held = False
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

    def hold(self, seconds: float) -> None:
        """The reader gets nothing for so long, unless the request ends."""

        def let_go() -> None:
            with self._lock:
                self._is_held = False
            self._wake()

        self._is_held = True
        self._loop.call_later(seconds, let_go)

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
            if self._chunks and (self._ended or not self._is_held):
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


Piece = tuple[Speech | None, Samples]  # a pause has no speech
TimeWords = Callable[[Clip, Speech, float], Awaitable[list[TimedWord]]]

_WAITING_SECONDS = 0.02  # of a stream's segment wait for its words; the rest can be played meanwhile


def pieces(gaps: Gaps, speech: Speech, samples: Samples, last: bool) -> list[Piece]:
    pause = speech.segment.pause if last else None
    found: list[Piece] = [(speech, gaps.speech(samples, pause))] if speech.segment.ids else []
    if pause is not None and len(silence := gaps.pause(pause)):
        found.append((None, silence))
    return found


class Delivery:
    def __init__(self, channel: Channel, request: Request, rate: int, time_words: TimeWords | None) -> None:
        self._channel, self._playhead, self._rate, self._time_words = channel, request.playhead, rate, time_words
        self._streaming, self._volume = request.streaming, request.volume
        self._start = 0  # of the segment under way
        self._sent: list[Samples] = []  # of it, if its words are wanted

    def hold(self, seconds: float) -> None:
        self._channel.hold(seconds)
        self._playhead.start_in(seconds)

    async def send(self, speech: Speech | None, samples: Samples, last: bool) -> None:
        if speech is None:
            await self._put(samples, Segment("", ""), "stop")
            return
        if self._time_words:
            self._sent.append(samples.copy())  # the reader may write to its own
        if last:
            await self._finish(speech, samples)
        elif len(samples):
            await self._put(samples, speech.segment)

    async def _finish(self, speech: Speech, samples: Samples) -> None:
        segment, reason, words = speech.segment, speech.tokens.finish_reason, None
        assert reason is not None
        start, end = self._start / self._rate, (self._playhead.samples + len(samples)) / self._rate
        if self._time_words:
            if self._streaming and (early := len(samples) - round(_WAITING_SECONDS * self._rate)) > 0:
                await self._put(samples[:early], segment)
                samples = samples[early:]
            clip, self._sent = Clip(np.concatenate(self._sent), self._rate), []
            words = tuple(await self._time_words(clip, speech, start))
        differences = tuple(speech.verdict.differences) if speech.verdict else None
        timed = TimedSegment(segment.text, segment.source, start, end, reason, words, differences, speech.tries)
        await self._put(samples, segment, reason, timed)

    async def _put(
        self, samples: Samples, segment: Segment, reason: FinishReason | None = None, timed: TimedSegment | None = None
    ) -> None:
        output = Output(with_volume(samples, self._volume), self._playhead.samples, segment, reason, timed)
        self._playhead.advance(len(samples), self._rate)
        if reason:
            self._start = self._playhead.samples
        await self._channel.put(output)
