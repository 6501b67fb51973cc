"""What an LM engine offers, and how urgent its requests are."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from cosyvoice.models.base import LmSpec
from cosyvoice.models.sampling import SamplingParams
from cosyvoice.runners.steps import Steps

ONE_SHOT_SLACK_SECONDS = 2.0  # how long work that nobody is listening to gives way before it gets a turn
_HEAD_START_SECONDS = 2.0


class Urgency(NamedTuple):
    due: float  # when a listener would run dry, on the monotonic clock
    is_stream: bool = True  # otherwise nobody is listening, and `due` only orders such requests among themselves
    is_starting: bool = False  # a stream that awaits its first audio

    @property
    def priority(self) -> float:
        """Lower goes first. New streams have a head start, but a finite one, so arrivals cannot starve the others."""
        return self.due - _HEAD_START_SECONDS * self.is_starting


@dataclass(frozen=True)
class LmRequest:
    prompt: list[int]
    sampling: SamplingParams
    urgency: Callable[[], Urgency]
    continued: bool = False  # a later request will start with this one's prompt and output


# Runs the steps as the scheduler orders them. All of the LM's run on one thread.
RunSteps = Callable[[Callable[[], Steps[None]], Callable[[], Urgency]], Awaitable[None]]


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
