"""A `Token2Wav` of any family's flow and vocoder: tokens to mel to samples."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cosyvoice.errors import EngineError
from cosyvoice.models.base import (
    FRAMES_PER_TOKEN,
    ChunkGeometry,
    ChunkResult,
    ChunkTask,
    Graph,
    Runtime,
    Stage,
    StreamState,
)
from cosyvoice.models.common.buckets import REQUESTS, usual_shapes
from cosyvoice.models.common.estimator_graph import EstimatorGraph
from cosyvoice.models.common.hift import Hift, VocoderConfig, VocoderState, VocoderTask
from cosyvoice.models.common.paged_cache import PagedCache
from cosyvoice.models.common.solver import MAX_FRAMES, Flow, FlowConfig
from cosyvoice.models.common.speed import Stretch

_WINDOW_FRAMES = 400  # the most new frames in one call of the vocoder


def chunk_geometry(flow: FlowConfig, vocoder: VocoderConfig) -> ChunkGeometry:
    return ChunkGeometry(
        chunk=flow.chunk_tokens,
        lookahead=flow.lookahead,
        longest=MAX_FRAMES // FRAMES_PER_TOKEN,
        sample_rate=vocoder.sample_rate,
        token_samples=vocoder.frame_samples * FRAMES_PER_TOKEN,
    )


@dataclass(frozen=True)
class _State(StreamState):
    stretch: Stretch
    vocoder: VocoderState


class FlowAndVocoder:
    def __init__(self, flow: Flow, estimator_graph: EstimatorGraph, vocoder: Hift, vocoder_graph: Graph) -> None:
        self.flow, self.vocoder = flow, vocoder
        self.network: nn.Module = nn.ModuleList([flow, vocoder])
        self.graphs: Sequence[Graph] = (estimator_graph, vocoder_graph)

    @property
    def page_bytes(self) -> int:
        return sum(spec.page_bytes for spec in self.flow.cache_specs().values())

    def new_cache(self, pages: int) -> PagedCache:
        return PagedCache(self.flow.cache_specs(), self.flow.config.chunk_tokens, pages, self.flow.noise.device)

    def blank_state(self, seed: int, speed: float) -> StreamState:
        return _State(Stretch(speed), self.vocoder.blank_state(seed))

    def first_chunk_tokens(self, seconds: float, speed: float) -> int:
        config = self.vocoder.config
        frames = max(math.ceil(round(seconds * config.sample_rate) / config.frame_samples), 1)
        source_frames = (frames + self.vocoder.first_hold_back) * speed + (speed < 1)  # interpolating needs the next
        return math.ceil(source_frames / FRAMES_PER_TOKEN)

    def warm_up(self, runtime: Runtime, cache: PagedCache) -> None:
        config, vocoder, most = self.flow.config, self.vocoder, runtime.max_chunks or 1
        for shape in usual_shapes(config.chunk_tokens, most):
            self.flow.advance(runtime, cache, self.flow.begin(runtime, cache, [], [], shape), 0)
        for frames in range(3 * vocoder.frame_step, 0, -vocoder.frame_step):
            task = VocoderTask(torch.zeros(frames - 1, config.mel_bins), vocoder.blank_state(0), last=True)
            for rows in reversed([rows for rows in REQUESTS if rows <= most]):
                vocoder.vocode(runtime, [task] * rows)

    def step(
        self, runtime: Runtime, tasks: Sequence[ChunkTask], *, cache: PagedCache, chunked: bool
    ) -> Generator[Stage | None, None, list[ChunkResult | EngineError]]:
        mels = yield from self.flow.solve(runtime, tasks, cache, chunked=chunked)
        windows, stretches, states = [], [], []
        for task, mel in zip(tasks, mels, strict=True):
            assert isinstance(task.state, _State)
            stretched, stretch = task.state.stretch.advance(mel, last=task.last)
            windows.append(stretched.split(_WINDOW_FRAMES))  # which bounds memory, and lets urgent work in between
            stretches.append(stretch)
            states.append(task.state.vocoder)

        pieces: list[list[Tensor]] = [[] for _ in tasks]
        for turn in range(max(map(len, windows))):
            yield "vocoder"
            due = {
                i: VocoderTask(own[turn], states[i], task.first and is_final, task.last and is_final)
                for i, (task, own) in enumerate(zip(tasks, windows, strict=True))
                if turn < len(own)
                for is_final in [turn == len(own) - 1]
            }
            for i, (audio, state) in zip(due, self.vocoder.vocode(runtime, [*due.values()]), strict=True):
                pieces[i].append(audio)
                states[i] = state
        return list(map(_result, pieces, stretches, states))


def _result(pieces: list[Tensor], stretch: Stretch, vocoder: VocoderState) -> ChunkResult | EngineError:
    samples = torch.cat(pieces).numpy()
    if not np.isfinite(samples).all():
        return EngineError("The audio is not finite. Check the voice and the weights, or turn fp16 off.")
    return ChunkResult(samples, _State(stretch, vocoder))
