"""One call's worth of work, and how urgent it is."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cosyvoice.engine.scheduler import Rank
from cosyvoice.llm.generation import Prompt
from cosyvoice.voices.voice import VoicePrint

_FIRST_CHUNK_LEAD_SECONDS = 2.0
_ONE_SHOT_SLACK_SECONDS = 2.0


@dataclass(frozen=True)
class Line:
    """A segment's text ids or, in the interleaved layout, some of them; for voice conversion, speech tokens."""

    ids: list[int]
    text: str = ""
    source: str = ""
    ends_segment: bool = True


@dataclass(frozen=True)
class Script:
    prompt: Prompt | None  # None for voice conversion, which has no LM
    lines: Iterator[Line]  # may block, so it is read off the loop
    interleaved: bool = False


@dataclass(frozen=True)
class Request:
    script: Script
    voice: VoicePrint
    seed: int
    speed: float
    streaming: bool  # chunked attention and early audio; otherwise a chunk is a whole segment
    retry_runaways: bool = False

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
        self._streaming = streaming
        self._dry_at = time.monotonic()

    @property
    def awaits_first_audio(self) -> bool:
        return self._streaming and not self.samples

    def rank(self) -> Rank:
        """Whoever runs dry first. First chunks have a lead, but a finite one, so arrivals cannot starve streams."""
        if self._streaming:
            return self._dry_at - _FIRST_CHUNK_LEAD_SECONDS * self.awaits_first_audio, 0
        # Nobody is listening to a one-shot job, so it never falls due. Whole seconds keep such jobs in their order.
        return max(self._dry_at, math.ceil(time.monotonic()) + _ONE_SHOT_SLACK_SECONDS), self._dry_at

    def seconds_ahead(self) -> float:
        return max(self._dry_at - time.monotonic(), 0)

    def advance(self, samples: int, rate: int) -> None:
        self._dry_at = max(self._dry_at, time.monotonic()) + samples / rate
        self.samples += samples
