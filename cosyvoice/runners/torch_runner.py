"""The flow and vocoder on PyTorch, with whichever `Ops` and CUDA graphs it is given. The other runners extend it."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.models.base import FRAMES_PER_TOKEN, ChunkTask, Mel, Samples, Token2Wav
from cosyvoice.models.cache import STEP, BatchPlace, BatchShape, CacheBatch, PagedCache, PageSpan
from cosyvoice.models.flow import ESTIMATOR, MAX_FRAMES
from cosyvoice.models.hift import Piece, VocoderState
from cosyvoice.models.ops import Ops
from cosyvoice.runners import cuda_graphs
from cosyvoice.runners.cuda_graphs import (
    CAPTURED_CHUNKS,
    ROWS,
    CudaGraphs,
    flow_batches,
    most_rows,
    rounded_up,
    usual_shapes,
)
from cosyvoice.runners.device import new_cache, to_host

VOCODER_FRAMES = (50, 75, 100, 125, 200, 300, 425)  # the last is a piece of the most frames that ends its utterance
FULL_BATCH_FRAMES = 125  # longer pieces go in smaller batches
_TIMED_PAST_PAGES = 7


class FlowRow(NamedTuple):
    """A request between two steps of the solver."""

    span: PageSpan
    features: Tensor  # [frames or more, (x, mu, speaker, prompt mel)]
    mel: Mel | None = None  # x, after the last step


def vocoder_rows(max_chunks: int, frames: int) -> float:
    return max_chunks * min(FULL_BATCH_FRAMES / frames, 1)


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

    def warm_up(self, cache: PagedCache) -> None:
        """Run the usual shapes once, so that no stream waits for their kernels or their capture."""
        chunk, vocoder = self.flow.config.chunk_tokens, self.vocoder
        for shape in [*usual_shapes(chunk, self.max_chunks), BatchShape(1, 0, 4 * chunk, False, keeps_any=False)]:
            self._euler(cache, self._encoded(cache, [], [], shape), [], shape, 1)
        for rows in reversed([rows for rows in ROWS if rows <= self.max_chunks]):
            for frames in reversed(VOCODER_FRAMES[:4]):
                self.vocode([Piece(vocoder.blank_state(0), frames, 0, 0)] * rows)

    def chunks_per_second(self, cache: PagedCache) -> float:
        """Of streams, in full batches. It writes to no page."""
        config, past, times = self.flow.config, _TIMED_PAST_PAGES, []
        stop, speaker = (past + 1) * config.chunk_tokens, torch.ones(config.speaker_size)
        pages = (torch.arange(1, 1 + self.max_chunks * past) % (1 + cache.pages)).view(-1, past).tolist()
        tasks = [ChunkTask([0] * stop, torch.zeros(0, 0), speaker, 0, stop, tuple(own), past) for own in pages]
        for _ in range(3):
            began, rows = time.perf_counter(), self.encode(tasks, cache=cache, chunked=True)
            self.solve(rows, self.flow.steps, cache=cache, chunked=True)
            self.vocode([Piece(self.vocoder.blank_state(0), config.chunk_frames, 0, 0)] * len(rows))
            times.append(time.perf_counter() - began)
        return len(tasks) / min(times)

    # The flow. Only the pages to be filled are written, so a call that failed can be made again.

    def encode(self, tasks: Sequence[ChunkTask], *, cache: PagedCache, chunked: bool) -> list[FlowRow]:
        chunk, rows = self.flow.config.chunk_tokens, dict[int, FlowRow]()
        spans = [PageSpan(task.block_table, task.cached, task.stop - task.cached * chunk) for task in tasks]
        for own, shape in flow_batches(spans, chunk, chunked, self.max_chunks):
            encoded = self._encoded(cache, [tasks[i] for i in own], [spans[i] for i in own], shape)
            rows |= {i: FlowRow(spans[i], features) for i, features in zip(own, encoded.unbind(), strict=False)}
        return [rows[index] for index in range(len(tasks))]

    def solve(self, rows: Sequence[FlowRow], steps: int = 1, *, cache: PagedCache, chunked: bool) -> list[FlowRow]:
        """Each row takes its own next `steps`, so a batch may have other rows each time."""
        config, spans, moved = self.flow.config, [row.span for row in rows], dict[int, FlowRow]()
        for own, shape in flow_batches(spans, config.chunk_tokens, chunked, self.max_chunks):
            frames, parts = shape.tokens * FRAMES_PER_TOKEN, [rows[index].features for index in own]
            parts = [one if one.shape[0] == frames else F.pad(one, (0, 0, 0, frames - len(one))) for one in parts]
            features = torch.stack(parts + parts[:1] * (shape.requests - len(own)))
            features = self._euler(cache, features, [spans[index] for index in own], shape, steps)
            for index, one in zip(own, features.unbind(), strict=False):
                pages, cached, tokens, step = spans[index]
                moved[index] = FlowRow(PageSpan(pages, cached, tokens, step + steps), one)
            if ended := [index for index in own if moved[index].span.step == self.flow.steps]:
                mels = to_host(torch.stack([moved[index].features for index in ended])[:, :, : config.mel_bins])
                moved |= {index: moved[index]._replace(mel=mel) for index, mel in zip(ended, mels.numpy(), strict=True)}
        return [moved[index] for index in range(len(rows))]

    def _encoded(
        self, cache: PagedCache, tasks: Sequence[ChunkTask], spans: Sequence[PageSpan], shape: BatchShape
    ) -> Tensor:
        def encode(inputs: Sequence[Tensor]) -> tuple[Tensor]:
            return (self.flow.encode(self.ops, cache, shape, inputs),)

        inputs = cache.table(spans, shape), *self.flow.encoder_inputs(tasks, shape)
        return cuda_graphs.run(self.graphs, self._key("encoder", cache, shape), encode, inputs, self.device)[0]

    def _euler(
        self, cache: PagedCache, features: Tensor, spans: Sequence[PageSpan], shape: BatchShape, steps: int
    ) -> Tensor:
        def euler(inputs: Sequence[Tensor]) -> tuple[Tensor]:
            features, table = inputs
            return (self.flow.euler(features, table, partial(self.velocity, cache.place(ESTIMATOR, table, shape))),)

        if shape.chunked and self._reads_pages:  # so one graph serves any past
            shape = replace(shape, past_pages=MAX_FRAMES // self.flow.config.chunk_frames)
        key, table = self._key(ESTIMATOR, cache, shape), cache.table(spans, shape)
        for _ in range(steps):
            [features] = cuda_graphs.run(self.graphs, key, euler, (features, table), self.device)
            table.numpy()[:, STEP] += 1
        return features

    def velocity(self, place: BatchPlace, features: Tensor) -> Tensor:
        """The estimator: [rows, new, 4 * mel bins] to [rows, new, mel bins]."""
        velocity = self.flow.estimator(features, self.flow.times(place.table), self.ops, batch := CacheBatch(place))
        batch.save_history(batch.history.next_state())
        return velocity

    @property
    def _reads_pages(self) -> bool:
        return self.ops.reads_pages and not self.flow.estimator.gathers_past

    def _key(self, name: str, cache: PagedCache, shape: BatchShape) -> Hashable | None:
        is_captured = shape.is_padded and shape.tokens <= CAPTURED_CHUNKS * self.flow.config.chunk_tokens
        return (name, cache, shape) if is_captured else None

    # The vocoder

    def vocode(self, pieces: Sequence[Piece]) -> list[tuple[Samples, VocoderState]]:
        """Each piece's samples, on the host, and its next state."""
        results = [(np.zeros(0, np.float32), piece.state) for piece in pieces]
        due = sorted((index for index, piece in enumerate(pieces) if piece.frames), key=lambda i: -pieces[i].frames)
        while due:
            frames, rows = pieces[due[0]].frames, len(due)
            if self.max_chunks:
                frames = rounded_up(frames, VOCODER_FRAMES)
                rows = min(rounded_up(rows, ROWS), most_rows(vocoder_rows(self.max_chunks, frames)))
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
