"""One request on the engine's loop: the LM writes each segment's tokens while the one before is turned into audio."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from cosyvoice._concurrency import together
from cosyvoice.audio.decode import Clip
from cosyvoice.audio.silence import Gaps
from cosyvoice.engine.admission import Admission, Claim
from cosyvoice.engine.block_manager import BlockManager, BlockTable
from cosyvoice.engine.delivery import Channel, Delivery, pieces
from cosyvoice.engine.options import Options
from cosyvoice.engine.request import Request, Speech
from cosyvoice.engine.retry import Retries, require_time_for
from cosyvoice.engine.status import Meters
from cosyvoice.engine.text_feed import Feeder
from cosyvoice.engine.workers import Workers
from cosyvoice.errors import EngineError
from cosyvoice.listener.listener import Listener, TimedWord, Verdict
from cosyvoice.llm.base import LanguageModel
from cosyvoice.llm.generation import MIN_SPEECH_PER_TEXT, Generation, SpeechTokens
from cosyvoice.models.base import (
    FRAMES_PER_TOKEN,
    ChunkGeometry,
    ChunkTask,
    LmPrompt,
    Samples,
    Token2Wav,
)
from cosyvoice.runners.steps import Token2WavSteps
from cosyvoice.text import Segment

MAX_CHUNKS_PER_STEP = 4
_SECONDS_AHEAD_PER_CHUNK = 2.0
_NEXT_STEP_PER_FIRST, _LONGEST_HOLD_SECONDS = 1.8, 0.5
_FIRST_TRY, _SECOND_TRY, _SOURCE_NOISE = range(3)  # each has a seed of its own, as have the tries after them

logger = logging.getLogger(__name__)


@dataclass
class Parts:
    """What all requests share."""

    options: Options
    geometry: ChunkGeometry
    lm: LanguageModel
    listener: Listener
    token2wav: Token2Wav
    workers: Workers
    blocks: BlockManager
    admission: Admission
    meters: Meters
    contended: Callable[[], bool]  # whether several requests are open

    def __post_init__(self) -> None:
        self.steps = Token2WavSteps(self.token2wav, self.blocks.cache, self.options.max_chunks)


class RequestTask:
    def __init__(self, parts: Parts, request: Request, feeder: Feeder, channel: Channel) -> None:
        self._parts, self._request, self._feeder = parts, request, feeder
        self._first_tokens = parts.token2wav.vocoder.first_chunk_tokens(
            parts.options.first_chunk_ms / 1000, request.speed
        )
        self._voice = voice = request.voice
        # Chunks count from the start of the flow's prompt, so its length decides how soon the first can end.
        spare = (len(voice.tokens) + self._first_tokens) % parts.geometry.chunk
        if parts.options.trim_prompt and request.streaming and 0 < spare < len(voice.tokens):
            self._voice = replace(voice, tokens=voice.tokens[spare:], mel=voice.mel[spare * FRAMES_PER_TOKEN :])
        self._prompt_tokens, self._playhead = len(self._voice.tokens), request.playhead
        self._speeches: asyncio.Queue[Speech | None] = asyncio.Queue(maxsize=1)
        # Whole chunks whose look-ahead is in the prompt too are the same in every request.
        self._shareable = max(self._prompt_tokens - parts.geometry.lookahead, 0) // parts.geometry.chunk
        self._wants_text = self._waits_for_reader = False
        self._unspoken: deque[Speech] = deque()
        self._table = BlockTable()  # of the segment that is being streamed
        self._read_ahead: deque[Segment] = deque()
        rate, time_words = (
            parts.geometry.sample_rate,
            partial(_time_words, parts, request) if request.timestamps else None,
        )
        self._gaps, self._delivery = Gaps(rate), Delivery(channel, request, rate, time_words)

    @property
    def is_resting(self) -> bool:
        """Whether all is spoken but what waits for more of the caller's text."""
        return self._request.text_arrives and self._wants_text and not self._unspoken

    def _claim(self) -> Claim | None:
        if self.is_resting or (self._waits_for_reader and not self._playhead.seconds_ahead()):
            return None
        usual, held = math.ceil(self._parts.admission.usual_pages), max(len(self._table.pages) - self._table.shared, 0)
        lengths = [max(self._own_pages(one), 0 if one.tokens.finish_reason else usual) for one in self._unspoken]
        pages, voice = (held, max(lengths, default=usual)), (self._voice.key, self._shareable)
        return Claim(self._request.speed, not self._waits_for_reader, *pages, *voice, not self._playhead.samples)

    def _own_pages(self, speech: Speech) -> int:
        return self._known(speech) // self._parts.geometry.chunk - self._shareable

    async def run(self) -> None:
        request, seconds = self._request, self._request.duration
        if seconds is None:
            # Before any text is taken, so that a caller who is refused has lost none.
            admitted = self._parts.admission.admitted(self._claim, is_patient=request.is_patient)
            async with admitted if request.streaming else nullcontext():
                await together(self._write(), self._speak())
            return
        while (segment := await self._feeder.next()) is not None:
            self._require_time(seconds, [])  # so that far too long a text is not even read to its end
            self._read_ahead.append(segment)
        self._require_time(seconds, [])
        await together(self._write(), self._speak_in(seconds))

    def _require_time(self, seconds: float, done: Sequence[Speech]) -> None:
        """Of the segments that are still to come, only the least length is known."""
        geometry, coming = self._parts.geometry, list(self._read_ahead)
        tokens = [len(one.tokens.tokens) for one in done] + [MIN_SPEECH_PER_TEXT * len(one.ids) for one in coming]
        segments = [*(one.segment for one in done), *coming]
        require_time_for(segments, tokens, geometry.token_samples / geometry.sample_rate, seconds)

    # Text to speech tokens

    async def _write(self) -> None:
        request, index = self._request, 0
        speech: Speech | None = None
        while (segment := await self._next_segment()) is not None:
            if not segment.ids and speech and speech.segment.pause is None and not speech.has_ended:
                # In streamed text a pause comes after its sentence, but may still be in time to shorten its silence.
                speech.segment = replace(speech.segment, pause=segment.pause)
                continue
            self._unspoken.append(speech := self._blank(segment, index, request.speed))
            await self._speeches.put(speech)
            if request.prompt is None or not segment.ids:
                speech.tokens.extend(segment.ids)
                speech.tokens.finish("stop")
            elif request.interleaved:
                await self._generation(request.prompt, index, _FIRST_TRY, speech.tokens).from_pieces(self._rest(speech))
            elif request.retry_runaways:
                await self._generate_with_retry(speech)
            else:
                await self._generation(request.prompt, index, _FIRST_TRY, speech.tokens).from_text(segment.ids)
            index += bool(segment.ids)
        await self._speeches.put(None)

    async def _next_segment(self) -> Segment | None:
        """One with words or a pause."""
        self._wants_text = True
        while (segment := await self._read()) is not None and not segment.ids and segment.pause is None:
            pass
        self._wants_text = False
        return segment

    async def _read(self) -> Segment | None:
        return self._read_ahead.popleft() if self._read_ahead else await self._feeder.next()

    def _blank(self, segment: Segment, index: int, speed: float) -> Speech:
        state = self._parts.token2wav.vocoder.blank_state(self._request.seed_for(index, _SOURCE_NOISE), speed)
        return Speech(segment, index, state, self._prompt_tokens)

    def _generation(self, prompt: LmPrompt, index: int, attempt: int, output: SpeechTokens) -> Generation:
        return Generation(
            self._parts.lm, prompt, self._request.seed_for(index, attempt), self._playhead.urgency, output
        )

    async def _draw(self, speech: Speech, attempt: int) -> SpeechTokens:
        prompt = self._request.prompt
        assert prompt is not None
        await self._generation(prompt, speech.index, attempt, trial := SpeechTokens()).from_text(speech.segment.ids)
        return trial

    async def _generate_with_retry(self, speech: Speech) -> None:
        for attempt in (_FIRST_TRY, _SECOND_TRY):
            if (trial := await self._draw(speech, attempt)).finish_reason == "stop":
                break
        speech.tokens.extend(trial.tokens)
        speech.tokens.finish(trial.finish_reason or "length")

    async def _rest(self, speech: Speech) -> AsyncIterator[Sequence[int]]:
        """The ids of an interleaved segment, part by part."""
        yield speech.segment.ids
        while not (so_far := speech.segment).is_complete and (part := await self._read()) is not None:
            speech.segment = so_far.then(part)
            yield part.ids

    # Speech tokens to audio

    async def _speak(self) -> None:
        blocks, geometry = self._parts.blocks, self._parts.geometry
        while (speech := await self._speeches.get()) is not None:
            if not (self._request.streaming and speech.segment.ids):
                await speech.tokens.wait_for(math.inf)
                if self._request.verify and speech.segment.ids:
                    samples = await self._retries().verify(speech, self._request.speed)
                else:
                    samples = await self._render(speech, self._request.speed)
                await self._emit(speech, samples, last=True)
                continue
            speech.tokens.wanted = self._first_tokens + geometry.lookahead  # at least, while the voice is prepared
            with blocks.voice(self._voice.key) as voice:
                async with voice.filling:
                    cached = len(voice.pages)
                    blocks.grow(voice, self._shareable)
                    if len(voice.pages) > cached:
                        await self._step(speech, voice, cached, len(voice.pages) * geometry.chunk)
                with blocks.stream(voice) as self._table:
                    await self._stream(speech, self._table)
            self._parts.admission.note_segment(self._own_pages(speech))

    async def _speak_in(self, seconds: float) -> None:
        speeches, retries = [], self._retries()
        while (speech := await self._speeches.get()) is not None:
            await speech.tokens.wait_for(math.inf)
            if self._request.verify and speech.segment.ids:
                await retries.verify(speech, 1.0)
            speeches.append(speech)
            if self._read_ahead:  # otherwise the exact range is about to be known
                self._require_time(seconds, speeches)
        for whole, samples in await retries.fitted(speeches, seconds):
            await self._delivery.send(whole, samples, last=True)

    def _retries(self) -> Retries:
        def redraw(speech: Speech, attempt: int) -> Awaitable[SpeechTokens]:
            return self._draw(speech, _SOURCE_NOISE + attempt)

        return Retries(self._parts.geometry, self._render, redraw, partial(_check, self._parts, self._request))

    async def _render(self, speech: Speech, speed: float) -> Samples:
        """All of its tokens in one step."""
        fresh = replace(self._blank(speech.segment, speech.index, speed), tokens=speech.tokens)
        return await self._step(fresh, BlockTable(), 0, self._known(fresh), last=True)

    async def _stream(self, speech: Speech, table: BlockTable) -> None:
        parts, chunk = self._parts, self._parts.geometry.chunk
        stop = reach = math.ceil((self._prompt_tokens + self._first_tokens) / chunk) * chunk
        for index in count():
            await speech.tokens.wait_for(reach + parts.geometry.lookahead - self._prompt_tokens)
            if index and reach == stop:
                stop = reach = stop + chunk * self._extra_chunks(speech, stop)
            last, cached = speech.tokens.finish_reason is not None and self._known(speech) <= reach, len(table.pages)
            if last:
                stop = self._known(speech)
            else:
                parts.blocks.grow(table, stop // chunk)
            began, is_starting = time.monotonic(), index == 0 and not self._playhead.seconds_ahead()
            samples = await self._step(speech, table, cached, stop, first=index == 0, last=last)
            parts.admission.note_chunk(took := time.monotonic() - began, is_first=is_starting)
            if is_starting and not last:
                self._outlast_next_step(len(samples) / parts.geometry.sample_rate, took)
            if last or len(samples):
                with parts.blocks.idle(table):
                    await self._emit(speech, samples, last)
            if last:
                return
            # What has no pages must be computed again, so the hop is at least as long, and an end within a further hop
            # is taken along. Each such step is then twice the one before, and all cost under 7/3 of computing it once.
            uncached = stop - len(table.pages) * chunk
            further = chunk * (index > 0 and self._is_overloaded())
            stop += max(uncached, chunk + further)
            reach = stop + max(uncached, further)

    def _outlast_next_step(self, first_seconds: float, step_seconds: float) -> None:
        """On a busy card a short first chunk would end before the next is made. A later start is better than a gap."""
        parts = self._parts
        wait = _NEXT_STEP_PER_FIRST * max(step_seconds, parts.admission.first_step_seconds) - first_seconds
        if wait > 0 and parts.options.max_chunks and parts.contended():
            self._delivery.hold(min(wait, _LONGEST_HOLD_SECONDS))

    def _is_overloaded(self) -> bool:
        """A stream that stalls for longer than it plays gains more by cheaper steps than by early ones."""
        parts = self._parts
        is_stalling = self._playhead.stalled_seconds > parts.geometry.chunk_seconds and not self._request.interleaved
        return is_stalling and parts.contended() and parts.options.is_plain_cpu

    def _known(self, speech: Speech) -> int:
        return self._prompt_tokens + len(speech.tokens.tokens)

    def _extra_chunks(self, speech: Speech, stop: int) -> int:
        """Larger steps are cheaper on a CPU, but depend on timing; a stream that runs alone stays bit-repeatable."""
        if self._parts.options.max_chunks or not self._parts.contended():
            return 0
        geometry = self._parts.geometry
        spare = self._known(speech) - stop - (0 if speech.tokens.finish_reason else geometry.lookahead)
        affordable = int(self._playhead.seconds_ahead() / _SECONDS_AHEAD_PER_CHUNK)
        return max(min(spare // geometry.chunk, affordable, MAX_CHUNKS_PER_STEP - 1), 0)

    async def _step(
        self, speech: Speech, table: BlockTable, cached: int, stop: int, *, first: bool = False, last: bool = False
    ) -> Samples:
        """Compute from the end of the table's first `cached` pages up to `stop`, and fill its other pages."""
        if last and not speech.tokens.tokens:
            return np.zeros(0, np.float32)
        parts, voice, pages = self._parts, self._voice, tuple(table.pages)
        tokens, begin = [*voice.tokens, *speech.tokens.tokens], cached * parts.geometry.chunk
        task = ChunkTask(
            tokens, voice.mel, voice.speaker, speech.spoken, stop, pages, cached, speech.state, first, last
        )
        self._count_recomputed(speech.computed - begin)
        # If this request is cancelled, its step goes on for the others, and goes on writing to these pages.
        parts.blocks.retain(pages)
        steps, release = partial(parts.steps.audio, task, self._request.streaming), partial(parts.blocks.release, pages)
        try:
            result = await parts.workers.run(steps, self._playhead.urgency, release)
        except BaseException:
            parts.blocks.shrink(table, cached)
            raise
        speech.state, speech.spoken, speech.computed = result.state, max(stop, speech.spoken), stop
        if not np.isfinite(samples := np.concatenate([np.zeros(0, np.float32), *result.pieces])).all():
            raise EngineError("The audio is not finite. Check the voice and the weights, or pass fp16=False.")
        return samples

    def _count_recomputed(self, tokens: int) -> None:
        meters, geometry = self._parts.meters, self._parts.geometry
        if tokens > 0:
            if not meters.recomputed_seconds:
                logger.warning(
                    "The flow's cache is full, so some frames are computed again and chunks grow longer. "
                    "Raise state_memory_mb, or serve fewer streams at once."
                )
            meters.recomputed_seconds += tokens * geometry.token_samples / geometry.sample_rate

    async def _emit(self, speech: Speech, samples: Samples, last: bool) -> None:
        speech.has_ended, self._waits_for_reader = last, True
        for whose, piece in pieces(self._gaps, speech, samples, last):
            await self._delivery.send(whose, piece, last)
        self._waits_for_reader = False
        if last:
            self._unspoken.popleft()


async def _check(parts: Parts, request: Request, clip: Clip, segment: Segment) -> Verdict:
    steps = partial(parts.listener.check, clip, segment, request.language)
    verdict = await parts.workers.run_alone("listener", lambda _: steps(), request.playhead.urgency)
    # A duration keeps every segment until the end, and then makes other audio of it.
    return verdict if request.timestamps and request.duration is None else verdict._replace(encoded=None)


async def _time_words(parts: Parts, request: Request, clip: Clip, speech: Speech, offset: float) -> list[TimedWord]:
    steps = partial(parts.listener.time_words, clip, speech.segment, request.language, offset, speech.verdict)
    return await parts.workers.run_alone("listener", lambda _: steps(), request.playhead.urgency)
