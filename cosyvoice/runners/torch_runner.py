"""The flow and vocoder on PyTorch, with whichever `Ops` and CUDA graphs it is given. The other runners extend it."""

import math
from collections.abc import Generator, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cosyvoice.errors import EngineError
from cosyvoice.models.base import FRAMES_PER_TOKEN, ChunkResult, ChunkTask, Stage, Token2Wav
from cosyvoice.models.cache import BatchPlace, BatchShape, CacheBatch, PagedCache, PageSpan
from cosyvoice.models.flow import ESTIMATOR, MAX_FRAMES
from cosyvoice.models.hift import Piece, VocoderState
from cosyvoice.models.ops import Ops
from cosyvoice.runners import cuda_graphs
from cosyvoice.runners.cuda_graphs import CAPTURED_CHUNKS, ROWS, CudaGraphs, flow_batches, rounded_up, usual_shapes
from cosyvoice.runners.device import new_cache, to_host

_PIECE_FRAMES = 400  # the most new frames in one call of the vocoder, which bounds memory and lets urgent work in
VOCODER_FRAMES = (50, 75, 100, 125, 200, 300, 425)  # the last is a piece of the most frames that ends its utterance
FULL_BATCH_FRAMES = 125  # longer pieces go in smaller batches


class SolverState(NamedTuple):
    x: Tensor  # [requests, new, mel bins]
    conditions: Tensor  # [requests, new, (mu, speaker, prompt mel)]
    table: Tensor
    shape: BatchShape


class Runner:
    """One worker's way of running a `Token2Wav`. It owns padding and capture."""

    def __init__(
        self, model: Token2Wav, ops: Ops | None = None, max_chunks: int = 0, graphs: CudaGraphs | None = None
    ) -> None:
        """Unless `max_chunks` is 0, batches are padded to a few shapes, of up to so many chunks in all."""
        self.flow, self.vocoder, self.device = model.flow, model.vocoder, model.flow.noise.device
        self.ops, self.max_chunks, self.graphs = ops or Ops(), max_chunks, graphs

    def new_cache(self, pages: int) -> PagedCache:
        return new_cache(self.flow.cache_specs(), self.flow.config.chunk_tokens, pages, self.device)

    def step(
        self, tasks: Sequence[ChunkTask], *, cache: PagedCache, chunked: bool
    ) -> Generator[Stage | None, None, list[ChunkResult | EngineError]]:
        """Tokens to audio for a batch. It pauses so that others can cut in, naming the stage where a new one begins.

        Only the pages to be filled are written, so a step that failed can be run again.
        """
        mels = yield from self.solve(tasks, cache, chunked=chunked)
        states, waiting, audio = list[VocoderState](), list[list[Tensor]](), [list[Tensor]() for _ in tasks]
        for task, mel in zip(tasks, mels, strict=True):
            assert task.state is not None
            stretched, stretch = task.state.stretch.advance(mel, last=task.last)
            states.append(replace(task.state, stretch=stretch))
            waiting.append([*stretched.split(_PIECE_FRAMES)])
        while due := [index for index, own in enumerate(waiting) if own]:
            yield "vocoder"
            pieces = []
            for index in due:
                mel, task, is_final = waiting[index].pop(0), tasks[index], not waiting[index]
                pieces.append(
                    self.vocoder.plan(states[index], mel, first=task.first and is_final, last=task.last and is_final)
                )
            for index, (samples, states[index]) in zip(due, self.vocode(pieces), strict=True):
                audio[index].append(samples)
        return list(map(_result, audio, states))

    def warm_up(self, cache: PagedCache) -> None:
        """Run the usual shapes once, so that no stream waits for their kernels or their capture."""
        chunk, vocoder = self.flow.config.chunk_tokens, self.vocoder
        for shape in [*usual_shapes(chunk, self.max_chunks), BatchShape(1, 0, 4 * chunk, False, keeps_any=False)]:
            self.solver_step(cache, self.encode(cache, [], [], shape), 0)
        for rows in reversed([rows for rows in ROWS if rows <= self.max_chunks]):
            for frames in reversed(VOCODER_FRAMES[: 3 if rows > 1 else 4]):
                self.vocode([Piece(vocoder.blank_state(0), frames, 0, 0)] * rows)

    # The flow

    def solve(
        self, tasks: Sequence[ChunkTask], cache: PagedCache, *, chunked: bool
    ) -> Generator[None, None, list[Tensor]]:
        """Return each task's mel [frames, mel bins] from its `start` on, on the host. Pauses after each solver step."""
        chunk = self.flow.config.chunk_tokens
        spans = [PageSpan(task.block_table, task.cached, task.stop - task.cached * chunk) for task in tasks]
        groups = list(flow_batches(spans, chunk, chunked, self.max_chunks))
        states = [self.encode(cache, [tasks[i] for i in own], [spans[i] for i in own], shape) for own, shape in groups]
        for step in range(len(self.flow.steps)):
            states = [self.solver_step(cache, state, step) for state in states]
            yield
        mels = {}
        for (own, _), state in zip(groups, states, strict=True):
            for index, mel in zip(own, to_host(state.x), strict=False):
                skipped = tasks[index].start - tasks[index].cached * chunk
                mels[index] = mel[skipped * FRAMES_PER_TOKEN : spans[index].tokens * FRAMES_PER_TOKEN]
        return [mels[index] for index in range(len(tasks))]

    def encode(
        self, cache: PagedCache, tasks: Sequence[ChunkTask], spans: Sequence[PageSpan], shape: BatchShape
    ) -> SolverState:
        inputs = cache.table(spans, shape), *self.flow.encoder_inputs(tasks, shape)
        function = partial(self.flow.encode, self.ops, cache, shape)
        x, conditions = cuda_graphs.run(self.graphs, self._key("encoder", cache, shape), function, inputs, self.device)
        if shape.chunked and self._reads_pages:  # so one graph serves any past
            shape = replace(shape, past_pages=MAX_FRAMES // self.flow.config.chunk_frames)
        return SolverState(x, conditions, cache.table(spans, shape).to(self.device, non_blocking=True), shape)

    def solver_step(self, cache: PagedCache, state: SolverState, step: int) -> SolverState:
        def euler(inputs: Sequence[Tensor]) -> tuple[Tensor]:
            x, conditions, table, step = inputs
            place = cache.place(ESTIMATOR, table, state.shape, step)
            return (self.flow.euler(x, conditions, step, partial(self.velocity, place)),)

        key, inputs = self._key(ESTIMATOR, cache, state.shape), (*state[:3], self.flow.steps[step : step + 1])
        return state._replace(x=cuda_graphs.run(self.graphs, key, euler, inputs, self.device)[0])

    def velocity(self, place: BatchPlace, features: Tensor, time: Tensor) -> Tensor:
        """The estimator: [rows, new, 4 * mel bins] to [rows, new, mel bins]."""
        velocity = self.flow.estimator(features, time, self.ops, batch := CacheBatch(place))
        batch.save_history(batch.history.next_state())
        return velocity

    @property
    def _reads_pages(self) -> bool:
        return self.ops.reads_pages and not self.flow.estimator.gathers_past

    def _key(self, name: str, cache: PagedCache, shape: BatchShape) -> Hashable | None:
        is_captured = shape.is_padded and shape.tokens <= CAPTURED_CHUNKS * self.flow.config.chunk_tokens
        return (name, cache, shape) if is_captured else None

    # The vocoder

    def vocode(self, pieces: Sequence[Piece]) -> list[tuple[Tensor, VocoderState]]:
        """Each piece's samples, on the host, and its next state."""
        results = [(torch.zeros(0), piece.state) for piece in pieces]
        due = sorted((index for index, piece in enumerate(pieces) if piece.frames), key=lambda i: -pieces[i].frames)
        while due:
            frames, rows = pieces[due[0]].frames, len(due)
            if self.max_chunks:
                frames = rounded_up(frames, VOCODER_FRAMES)
                most = math.floor(self.max_chunks * min(FULL_BATCH_FRAMES / frames, 1))
                rows = min(rounded_up(rows, ROWS), max((size for size in ROWS if size <= most), default=1))
            elif self.device.type == "cpu":  # it gains nothing from a batch, and oneDNN keeps kernels for each size
                rows = 1
            own, due = due[:rows], due[rows:]
            batch = [pieces[index] for index in own]
            key = ("vocoder",) if self.max_chunks and frames <= VOCODER_FRAMES[-1] else None
            function, inputs = (
                partial(self.vocoder, ops=self.ops, body=self.body),
                self.vocoder.inputs(batch, rows, frames),
            )
            made, carried = cuda_graphs.run(self.graphs, key, function, inputs, self.device)
            for index, result in zip(own, self.vocoder.results(batch, to_host(made[: len(own)]), carried), strict=True):
                results[index] = result
        return results

    def body(self, mel: Tensor, spectrum: Tensor, state: Tensor, counts: Tensor) -> Sequence[Tensor]:
        return self.vocoder.body(mel, spectrum, state, counts, self.ops)


def _result(pieces: list[Tensor], state: VocoderState) -> ChunkResult | EngineError:
    samples = np.concatenate([piece.numpy() for piece in pieces])
    if not np.isfinite(samples).all():
        return EngineError("The audio is not finite. Check the voice and the weights, or pass fp16=False.")
    return ChunkResult(samples, state)
