"""From a request's samples to its reader's chunks, with pauses between segments and times for them and their words."""

from collections.abc import Awaitable, Callable

import numpy as np

from cosyvoice.audio.decode import Clip
from cosyvoice.audio.silence import Gaps
from cosyvoice.engine.channel import Channel, Output
from cosyvoice.engine.request import Playhead
from cosyvoice.engine.speech import Speech, TimedSegment
from cosyvoice.listener.listener import TimedWord
from cosyvoice.llm.generation import FinishReason
from cosyvoice.models.base import Samples
from cosyvoice.text import Segment

Piece = tuple[Speech | None, Samples]  # a pause has no speech
TimeWords = Callable[[Clip, Segment, float], Awaitable[list[TimedWord]]]

_WAITING_SECONDS = 0.02  # of a stream's segment wait for its words; the rest can be played meanwhile


def pieces(gaps: Gaps, speech: Speech, samples: Samples, last: bool) -> list[Piece]:
    pause = speech.segment.pause if last else None
    found: list[Piece] = [(speech, gaps.speech(samples, pause))] if speech.segment.ids else []
    if pause is not None and len(silence := gaps.pause(pause)):
        found.append((None, silence))
    return found


class Delivery:
    def __init__(
        self, channel: Channel, playhead: Playhead, rate: int, streaming: bool, time_words: TimeWords | None
    ) -> None:
        self._channel, self._playhead, self._rate, self._time_words = channel, playhead, rate, time_words
        self._streaming = streaming
        self._start = 0  # of the segment under way
        self._sent: list[Samples] = []  # of it, if its words are wanted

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
            words = tuple(await self._time_words(clip, segment, start))
        timed = TimedSegment(segment.text, segment.source, start, end, reason, words, speech.differences, speech.tries)
        await self._put(samples, segment, reason, timed)

    async def _put(
        self, samples: Samples, segment: Segment, reason: FinishReason | None = None, timed: TimedSegment | None = None
    ) -> None:
        output = Output(samples, self._playhead.samples, segment, reason, timed)
        self._playhead.advance(len(samples), self._rate)
        if reason:
            self._start = self._playhead.samples
        await self._channel.put(output)
