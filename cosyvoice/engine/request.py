"""One call's worth of work, and how urgent it is."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np

from cosyvoice.listener.compare import Difference
from cosyvoice.listener.listener import TimedWord, Verdict
from cosyvoice.llm.base import Urgency
from cosyvoice.llm.generation import FinishReason, SpeechTokens
from cosyvoice.models.base import LmPrompt
from cosyvoice.models.hift import VocoderState
from cosyvoice.text import Segment
from cosyvoice.voices.voice import VoicePrompt

T = TypeVar("T")
SPEEDS = (0.25, 4)


class Pace(Protocol):
    """Passes on each item that takes work to get. Between two it may rest, or raise because the request has ended."""

    def __call__(self, items: Iterable[T], /) -> Iterator[T]: ...


@dataclass(frozen=True)
class Request:
    segments: Callable[[Pace], Iterator[Segment]]  # may block, so it is read off the loop
    prompt: LmPrompt | None  # None for voice conversion, which has no LM
    voice: VoicePrompt
    seed: int
    speed: float
    streaming: bool  # chunked attention and early audio; otherwise a chunk is a whole segment
    interleaved: bool = False
    retry_runaways: bool = False
    text_arrives: bool = False  # from an iterator, which may keep it waiting
    is_patient: bool = False  # on a full card it waits for as long as it takes, and is not refused
    duration: float | None = None
    verify: bool = False
    timestamps: bool = False
    language: str | None = None  # for the listener
    volume: float = 1.0

    @cached_property
    def playhead(self) -> "Playhead":
        """Made at first use, so that its clock starts with the work."""
        return Playhead(self.streaming)

    def seed_for(self, *purpose: int) -> int:
        return int(np.random.SeedSequence([self.seed, len(purpose), *purpose]).generate_state(1)[0])


class Playhead:
    """Follows a listener who plays each chunk as soon as it can be played."""

    def __init__(self, streaming: bool) -> None:
        self.samples = 0
        self.stalled_seconds = 0.0  # how long it had nothing to play before the last chunk
        self._streaming = streaming
        self._dry_at = time.monotonic()
        self._urgency = Urgency(self._dry_at, streaming, is_starting=streaming)

    def urgency(self) -> Urgency:
        return self._urgency

    def seconds_ahead(self) -> float:
        return max(self._dry_at - time.monotonic(), 0)

    def start_in(self, seconds: float) -> None:
        self._dry_at = time.monotonic() + seconds

    def advance(self, samples: int, rate: int) -> None:
        self.stalled_seconds = max(time.monotonic() - self._dry_at, 0)
        self._dry_at += self.stalled_seconds + samples / rate
        self.samples += samples
        self._urgency = Urgency(self._dry_at, self._streaming, self._streaming and not self.samples)


@dataclass
class Speech:
    """Positions count tokens from the start of the voice's prompt."""

    segment: Segment
    index: int  # among those of its request, which its seeds depend on
    state: VocoderState
    spoken: int  # how far it has gone to the vocoder
    computed: int = 0  # how far the flow has been for it
    tokens: SpeechTokens = field(default_factory=SpeechTokens)
    verdict: Verdict | None = None  # on the best try
    tries: int = 1
    has_ended: bool = False  # its last samples have been cut to size


@dataclass(frozen=True)
class TimedSegment:
    """A sentence or a few that were spoken as one utterance.

    Attributes:
        text: As the model was given it.
        source_text: As the caller wrote it, less its markup.
        start, end: In seconds, from the start of the audio or the stream. A pause lies between two segments.
        finish_reason: "stop", or "length" if the model ran to its limit.
        words: Its `TimedWord`s with `timestamps=True`, and otherwise None.
        differences: With `verify=True`, each `Difference` that the best try still has, and otherwise None.
        tries: How many versions of it `verify` listened to.
    """

    text: str
    source_text: str
    start: float
    end: float
    finish_reason: FinishReason
    words: tuple[TimedWord, ...] | None = None
    differences: tuple[Difference, ...] | None = None
    tries: int = 1
