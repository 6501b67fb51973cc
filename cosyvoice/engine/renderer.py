"""Turning one segment's speech tokens into audio as they come: what to ask of the pool, and when."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from cosyvoice.backends.kernels import Networks
from cosyvoice.engine.block_manager import Holding, StateStore
from cosyvoice.engine.request import Request
from cosyvoice.engine.scheduler import Job
from cosyvoice.engine.workers import Pool
from cosyvoice.llm.generation import SpeechTokens
from cosyvoice.models.common.paged_cache import FlowState
from cosyvoice.models.common.solver import FlowTask, shareable_tokens
from cosyvoice.models.common.speed import Stretch
from cosyvoice.models.common.token2wav import Rendered, RenderTask, render_chunked, render_whole
from cosyvoice.models.cosyvoice2.config import FRAMES_PER_TOKEN
from cosyvoice.models.cosyvoice2.vocoder import FIRST_HOLD_BACK, HOLD_BACK, VocoderState

MAX_CHUNKS_PER_CALL = 4
_SECONDS_AHEAD_PER_CHUNK = 2.0

# (samples, whether they end the segment); returns when the reader has room
Emit = Callable[[np.ndarray, bool], Awaitable[None]]


@dataclass(frozen=True)
class Renderer:
    networks: Networks
    pool: Pool
    store: StateStore
    first_chunk_ms: float
    contended: Callable[[], bool]  # whether other requests are open

    async def render(self, request: Request, speech: SpeechTokens, seed: int, emit: Emit) -> None:
        segment = _Segment(self, request, speech, seed)
        if request.streaming:
            await segment.stream(emit)
        else:
            await emit(await segment.whole(), True)


class _Segment:
    """Positions count tokens from the start of the voice's prompt."""

    def __init__(self, renderer: Renderer, request: Request, speech: SpeechTokens, seed: int) -> None:
        self._renderer, self._request, self._speech = renderer, request, speech
        self._config = renderer.networks.flow.config
        self._prompt = self._done = len(request.voice.tokens)
        self._stretch = Stretch(request.speed)
        self._vocoder = VocoderState.blank(renderer.networks.vocoder, seed)

    @property
    def known(self) -> int:
        return self._prompt + len(self._speech.tokens)

    async def stream(self, emit: Emit) -> None:
        store = self._renderer.store
        with store.voice(self._request.voice.key) as voice:
            async with voice.preparing:
                shared = shareable_tokens(self._config, self._prompt)
                if voice.state.tokens < shared and (voice.size or self._reserve(voice, shared)):
                    await self._extend(voice, shared, keep=True, hold_back=HOLD_BACK)
            with store.stream(voice.state) as holding:
                await self._stream_from(holding, emit)

    async def _stream_from(self, holding: Holding, emit: Emit) -> None:
        chunk, lookahead = self._config.chunk_tokens, self._config.encoder.lookahead
        stop, hold_back = self._first_boundary(), FIRST_HOLD_BACK
        while True:
            await self._speech.wait_for(stop + lookahead - self._prompt)
            finished = self._speech.finish_reason is not None
            if hold_back == HOLD_BACK:
                stop += chunk * self._extra_chunks(self.known - stop if finished else self.known - lookahead - stop)
            if last := finished and self.known <= stop:
                stop, hold_back = self.known, 0
            samples = await self._extend(holding, stop, not last and self._reserve(holding, stop), hold_back)
            if last or len(samples):
                with self._renderer.store.idle(holding):
                    await emit(samples, last)
            if last:
                return
            stop, hold_back = stop + chunk, HOLD_BACK

    def _first_boundary(self) -> int:
        chunk, vocoder = self._config.chunk_tokens, self._renderer.networks.vocoder.config
        frames = max(math.ceil(self._renderer.first_chunk_ms * vocoder.sample_rate / vocoder.frame_samples / 1000), 1)
        speed = self._request.speed
        source_frames = (frames + FIRST_HOLD_BACK) * speed + (speed < 1)  # interpolating needs the next frame
        return math.ceil((self._prompt + source_frames / FRAMES_PER_TOKEN) / chunk) * chunk

    def _extra_chunks(self, spare_tokens: int) -> int:
        """Larger calls are cheaper per frame, but depend on timing; a stream that runs alone stays bit-repeatable."""
        if not self._renderer.contended():
            return 0
        affordable = int(self._request.playhead.seconds_ahead() / _SECONDS_AHEAD_PER_CHUNK)
        return max(min(spare_tokens // self._config.chunk_tokens, affordable, MAX_CHUNKS_PER_CALL - 1), 0)

    def _reserve(self, holding: Holding, stop: int) -> bool:
        frames = stop * FRAMES_PER_TOKEN - holding.state.frames
        return self._renderer.store.reserve(holding, self._renderer.networks.layout.block_bytes(frames))

    async def _extend(self, holding: Holding, stop: int, keep: bool, hold_back: int) -> np.ndarray:
        samples, holding.state = await self._run(holding.state, stop, keep, hold_back)
        return samples

    async def whole(self) -> np.ndarray:
        await self._speech.wait_for(math.inf)
        samples, _ = await self._run(FlowState(), self.known, keep=False, hold_back=0)
        return samples

    async def _run(self, state: FlowState, stop: int, keep: bool, hold_back: int) -> tuple[np.ndarray, FlowState]:
        """Compute from where `state` ends, which is before `_done` if the budget had no room for some of it."""
        if not hold_back and not self._speech.tokens:
            return np.zeros(0, np.float32), state
        request, voice = self._request, self._request.voice
        tokens = [*voice.tokens, *self._speech.tokens]
        flow = FlowTask(tokens, stop, voice.flow_mel(self._config.mel_bins), voice.speaker, state, keep)
        task = RenderTask(flow, (self._done - state.tokens) * FRAMES_PER_TOKEN, self._stretch, self._vocoder, hold_back)
        # A GPU runs a batch as fast as one chunk; on a CPU, company would only delay a first chunk.
        alone = request.playhead.awaits_first_audio and self._renderer.networks.layout.device.type == "cpu"
        frames = 0 if alone else (stop - state.tokens) * FRAMES_PER_TOKEN
        job = Job(render_chunked if request.streaming else render_whole, task, request.playhead.rank, frames)
        result: Rendered = await self._renderer.pool.run(job)
        self._done, self._stretch, self._vocoder = max(stop, self._done), result.stretch, result.vocoder
        return result.samples, result.flow
