"""Whether a card can take one more stream without a gap in those that it has. Used on the engine's loop only."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import numpy as np

from cosyvoice.errors import BusyError

WAIT_SECONDS = 1.0
_REVIEW_SECONDS = 0.05  # for which claims are taken to hold
_FIRST_GUESS_PAGES, _WEIGHT_OF_LATEST = 10.0, 0.05
_SHARE_OF_PAGES = 0.9  # lengths are guessed, and streams do not all keep the same pace
_SHARE_OF_RATE = 0.75  # so a chunk is made in three quarters of the time that it plays
_MOST_STARTING = 24  # on a busy card; their second chunks are all due at once


class Claim(NamedTuple):
    share: float  # of the card, in streams at speed 1
    is_working: bool  # it is not waiting for its reader
    pages: int  # of its own, which it holds now
    final_pages: int  # by the end of its segment
    voice: bytes
    voice_pages: int
    is_starting: bool = False  # its first chunk is still to be made


Stream = Callable[[], Claim | None]  # None while it waits for text, or for a reader who has stopped


class Limits(NamedTuple):
    streams: float = math.inf  # by the card's speed at load
    pages: float = math.inf
    batch: float = math.inf  # streams; more must be borne out by the chunks that are really made, on this host


class Admission:
    def __init__(self, limits: Limits, chunk_seconds: float) -> None:
        self.limits, self._chunk_seconds = limits, chunk_seconds
        self.usual_pages = _FIRST_GUESS_PAGES  # of a segment, for those whose length is not known yet
        self.first_step_seconds = 0.0  # of a segment's first chunk in the flow and the vocoder, of late
        self._admitted: dict[Stream, Claim | None] = {}
        self._waiting: dict[Stream, asyncio.Event] = {}
        self._made: deque[float] = deque()  # when, for the chunks of the last `chunk_seconds`
        self._claimed_at = -math.inf

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def note_segment(self, pages: int) -> None:
        self.usual_pages += _WEIGHT_OF_LATEST * (pages - self.usual_pages)

    def note_chunk(self, seconds: float, *, is_first: bool) -> None:
        if is_first:
            self.first_step_seconds += _WEIGHT_OF_LATEST * (seconds - self.first_step_seconds)
        self._made.append(now := time.monotonic())
        while self._made[0] < now - self._chunk_seconds:
            self._made.popleft()
        if now > self._claimed_at + _REVIEW_SECONDS:
            self._review()

    @asynccontextmanager
    async def admitted(self, stream: Stream, *, is_patient: bool = False) -> AsyncIterator[None]:
        """Streams wait in the order of their arrival."""
        self._waiting[stream] = granted = asyncio.Event()
        try:
            self._review()
            while not granted.is_set():
                before = len(self._admitted)
                with suppress(TimeoutError):
                    await asyncio.wait_for(granted.wait(), WAIT_SECONDS)
                self._review()  # a claim also lapses unannounced
                is_filling = len(self._admitted) > before + _MOST_STARTING  # as after a burst, so its turn may yet come
                if not (granted.is_set() or is_patient or is_filling):
                    raise BusyError(f"The GPU is full with {len(self._admitted)} streams. Try again shortly.")
            yield
        finally:
            self._waiting.pop(stream, None)
            self._admitted.pop(stream, None)
            self._review()

    def _review(self) -> None:
        if self._waiting and (now := time.monotonic()) > self._claimed_at + _REVIEW_SECONDS:
            self._admitted, self._claimed_at = {stream: stream() for stream in self._admitted}, now
        for stream in list(self._waiting):
            if not self._fit([*filter(None, self._admitted.values()), *filter(None, [claim := stream()])]):
                return
            self._admitted[stream] = claim
            self._waiting.pop(stream).set()

    def _fit(self, claims: list[Claim]) -> bool:
        """A stream that is alone always does."""
        if len(claims) <= 1:
            return True
        shares, working, pages, final_pages, voices, voice_pages, starting = zip(*claims, strict=True)
        room = _SHARE_OF_PAGES * self.limits.pages - sum(dict(zip(voices, voice_pages, strict=True)).values())
        keeps_up = sum(working) <= _SHARE_OF_RATE * len(self._made) and sum(starting) <= _MOST_STARTING
        return (
            sum(shares) <= self.limits.streams
            and (sum(working) <= self.limits.batch or keeps_up)
            and (sum(final_pages) <= room or _peak(pages, final_pages) <= room)
        )


def _peak(pages: Sequence[int], final_pages: Sequence[int]) -> int:
    """The most that streams will hold together, if each gains a page a step and begins anew when its segment ends."""
    steps = np.arange(max(final_pages) + 1)[:, None]
    return int(((np.array(pages) + steps) % (np.array(final_pages) + 1)).sum(axis=1).max())
