"""Speaking a whole segment more than once: until it says its text, or until all of them fill a given time."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from cosyvoice.audio.decode import Clip
from cosyvoice.audio.silence import Gaps
from cosyvoice.engine.delivery import Piece, pieces
from cosyvoice.engine.request import SPEEDS, Speech
from cosyvoice.errors import InputError
from cosyvoice.listener.compare import size
from cosyvoice.listener.listener import Verdict
from cosyvoice.llm.generation import SpeechTokens
from cosyvoice.models.base import FRAMES_PER_TOKEN, ChunkGeometry, Samples
from cosyvoice.text import Segment

MOST_TRIES = 3
_AUDIBLE_SPEEDS = (0.7, 1.5)  # outside these Whisper mishears sound speech, so it is given the same at speed 1
_MOST_FITS = 3


@dataclass(frozen=True)
class _Try:
    tokens: SpeechTokens
    verdict: Verdict

    @property
    def faults(self) -> tuple[bool, int]:
        return self.tokens.finish_reason == "length", size(self.verdict.differences)


@dataclass(frozen=True)
class Retries:
    geometry: ChunkGeometry
    render: Callable[[Speech, float], Awaitable[Samples]]  # its tokens, at a speed
    redraw: Callable[[Speech, int], Awaitable[SpeechTokens]]  # for a further try, numbered from 1
    check: Callable[[Clip, Segment], Awaitable[Verdict]]

    async def verify(self, speech: Speech, speed: float) -> Samples:
        """Leave `speech` with the tokens of the best try, or the first of equals, and give their audio."""
        heard_speed = speed if _AUDIBLE_SPEEDS[0] <= speed <= _AUDIBLE_SPEEDS[1] else 1.0
        tries: list[_Try] = []
        while len(tries) < MOST_TRIES and (not tries or any(tries[-1].faults)):
            if tries:
                speech.tokens = await self.redraw(speech, len(tries))
            samples = await self.render(speech, heard_speed)
            verdict = await self.check(Clip(samples, self.geometry.sample_rate), speech.segment)
            tries.append(_Try(speech.tokens, verdict))
        best = min(tries, key=lambda one: one.faults)
        speech.tokens, speech.verdict, speech.tries = best.tokens, best.verdict, len(tries)
        return best.verdict.clip.samples if heard_speed == speed else await self.render(speech, speed)

    async def fitted(self, speeches: Sequence[Speech], seconds: float) -> list[Piece]:
        """Exactly that long. Pauses keep their lengths, and take in silence that is known only once it is made."""
        rate, frame = self.geometry.sample_rate, self.geometry.token_samples // FRAMES_PER_TOKEN
        natural = [len(speech.tokens.tokens) * FRAMES_PER_TOKEN for speech in speeches]
        wanted = round(seconds * rate)
        room = (wanted - sum(speech.segment.pause or 0 for speech in speeches) * rate) / frame
        share = 1.0  # of the frames, that no pause takes in
        for attempt in range(_MOST_FITS):
            if attempt or not (sum(natural) and 0 < room < wanted / frame):  # with pauses, it must be measured first
                _require_possible(sum(natural) * share, room, frame / rate, seconds)
            frames = min(max(room / share, sum(natural) / SPEEDS[1]), sum(natural) / SPEEDS[0])
            ends = [round(frames * end / sum(natural)) for end in accumulate(natural, initial=0)]
            gaps, made = Gaps(rate), list[Piece]()
            for speech, own, (start, end) in zip(speeches, natural, pairwise(ends), strict=True):
                # A length is rounded down, so the half makes it come out as this many.
                samples = await self.render(speech, own / (end - start + 0.5) or 1.0)
                made += pieces(gaps, speech, samples, last=True)
            if abs(excess := sum(len(samples) for _, samples in made) - wanted) <= 2 * frame:
                break
            share = max(room + excess / frame, 1) / frames
        # What is left over comes off, or goes onto, the silence at the end.
        last = max((index for index, (_, samples) in enumerate(made) if len(samples) > excess), default=0)
        whose, samples = made[last]
        made[last] = whose, np.pad(samples[: len(samples) - excess], (0, max(-excess, 0)))
        return made


def require_time_for(segments: Sequence[Segment], tokens: Sequence[int], token_seconds: float, seconds: float) -> None:
    """Refuse a duration as soon as it is sure to be too short. `tokens` gives the fewest that each segment can have."""
    pauses = [segment.pause for segment in segments]
    # A pause takes in the silence on both sides of it, so how much of those segments remains is not known yet. The last
    # may yet be followed by one.
    around = zip(tokens, [None, *pauses], pauses, segments[1:], strict=False)
    whole = (count for count, before, after, following in around if before is after is None and following.ids)
    least = sum(filter(None, pauses)) + sum(whole) * token_seconds / SPEEDS[1]
    if seconds < least:
        raise InputError(
            f"This speech cannot be fitted to {seconds:g} s. Even at speed {SPEEDS[1]}, it lasts more than "
            f"{math.floor(100 * least) / 100:.2f} s. Change the text or the duration."
        )


def _require_possible(natural: float, frames: float, frame_seconds: float, seconds: float) -> None:
    if not natural:
        raise InputError("The text has nothing to say, so it cannot be fitted to a duration.")
    if not SPEEDS[0] * frames <= natural <= SPEEDS[1] * frames:
        longest, shortest = (seconds + (natural / speed - frames) * frame_seconds for speed in SPEEDS)
        raise InputError(
            f"This speech cannot be fitted to {seconds:g} s. With speed from {SPEEDS[0]} to {SPEEDS[1]}, "
            f"it lasts from {shortest:.2f} to {longest:.2f} s. Change the text or the duration."
        )
