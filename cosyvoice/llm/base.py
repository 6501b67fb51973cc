"""What an LM engine offers, and the slots that its requests wait for."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cosyvoice.models.base import LmSpec
from cosyvoice.models.sampling import SamplingParams

ONE_SHOT_SLACK_SECONDS = 2.0  # how long work that nobody is listening to gives way before it gets a turn


class Urgency(NamedTuple):
    due: float  # when a listener would run dry, on the monotonic clock
    is_stream: bool = True  # otherwise nobody is listening, and `due` only orders such requests among themselves
    is_starting: bool = False  # a stream that awaits its first audio


@dataclass(frozen=True)
class LmRequest:
    prompt: list[int]
    sampling: SamplingParams
    urgency: Callable[[], Urgency]
    continued: bool = False  # a later request will start with this one's prompt and output


# Runs an iterator to its end, an item whenever it is the most urgent work. All of them run on one thread.
RunSteps = Callable[[Callable[[], Iterator[None]], Callable[[], Urgency]], Awaitable[None]]


class LanguageModel(Protocol):
    """`start` and `generate` are used on the engine's loop."""

    spec: LmSpec

    @property
    def ready(self) -> bool:
        """Whether a request would start without waiting for the engine itself."""

    @property
    def alive(self) -> bool:
        """Whether it is ready, or will be again."""

    @property
    def waiting(self) -> int:
        """Requests that it has not begun."""

    def describe(self) -> str: ...

    async def start(self) -> None: ...

    def generate(self, request: LmRequest) -> AsyncGenerator[list[int], None]:
        """Yield tokens as they come, up to `sampling.count` or through the first id that is not speech.

        Closing the generator aborts the request.
        """

    def close(self) -> None: ...


@dataclass(eq=False)
class _Claim:
    urgency: Callable[[], Urgency]
    since: float = field(default_factory=time.monotonic)
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Slots:
    """The requests that an LM engine runs at once. Streams go first, by when they are due, and keep a quarter."""

    def __init__(self, count: int) -> None:
        self._count, self._for_one_shots = count, max(count - max(count // 4, 1), 1)
        self._holders: list[_Claim] = []
        self._waiting: list[_Claim] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def take(self, urgency: Callable[[], Urgency]) -> AsyncIterator[None]:
        claim = _Claim(urgency)
        self._waiting.append(claim)
        try:
            self.review()
            await claim.granted.wait()
            yield
        finally:
            (self._holders if claim.granted.is_set() else self._waiting).remove(claim)
            self.review()

    def review(self) -> None:
        """Fill the free slots. Urgency changes unannounced, so engines call this with each token too."""
        while self._waiting and len(self._holders) < self._count and (claim := self._next()):
            self._waiting.remove(claim)
            self._holders.append(claim)
            claim.granted.set()

    def _next(self) -> _Claim | None:
        holders = [claim.urgency() for claim in self._holders]
        waiting = sorted(self._waiting, key=lambda claim: claim.urgency().due)
        stream = next((claim for claim in waiting if claim.urgency().is_stream), None)
        one_shot = next((claim for claim in waiting if not claim.urgency().is_stream), None)
        one_shots = sum(not holder.is_stream for holder in holders)
        if one_shot and not one_shots and time.monotonic() - one_shot.since > ONE_SHOT_SLACK_SECONDS:
            return one_shot
        # Reading its prompt would hold up a first chunk.
        if stream or one_shots >= self._for_one_shots or any(holder.is_starting for holder in holders):
            return stream
        return one_shot
