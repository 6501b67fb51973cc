"""One solver step as a `Graph`: the past comes in as a tensor, and only the new frames' share of it goes out."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from cosyvoice.models.base import MIN_SIZE, ChunkTask, Port, Probe, Profile, Runtime, Sizes, StreamState
from cosyvoice.models.common.attention import LayerCache, batch_mask
from cosyvoice.models.common.buckets import CAPTURED_CHUNKS, flow_batches
from cosyvoice.models.common.estimator_program import write_step
from cosyvoice.models.common.onnx_writer import Program
from cosyvoice.models.common.paged_cache import PagedCache, PageSpan
from cosyvoice.models.common.solver import BRANCHES, ESTIMATOR, Estimator, Flow, SolverState
from cosyvoice.models.layers import cast_matmuls

_PROFILE_PAGES, _PROFILE_CHUNKS, _WHOLE_CHUNKS = 24, 16, 40
_MOST_PAST_NUMBERS = 1 << 30  # in the one tensor that holds a batch's past


class EstimatorGraph:
    """Its sizes are (rows, new frames, past frames)."""

    name = ESTIMATOR
    outputs: tuple[str, ...] = ("velocity", "next_conv_state", "new_kv")
    smallest: Sizes = (BRANCHES, MIN_SIZE, MIN_SIZE)
    is_worth_compiling = True

    def __init__(self, flow: Flow, key: tuple[object, ...]) -> None:
        self._flow, self.key = flow, key
        self.network: nn.Module = flow.estimator

    @property
    def profile_chunks(self) -> int:
        estimator, chunks = self._flow.estimator, _PROFILE_CHUNKS
        numbers = BRANCHES * estimator.layers * _PROFILE_PAGES * self._flow.config.chunk_frames * estimator.kv_width
        while chunks > CAPTURED_CHUNKS and chunks * numbers > _MOST_PAST_NUMBERS:
            chunks //= 2
        return chunks

    def profiles(self) -> list[Profile]:
        """One chunk each of many streams; several each of fewer; and a whole segment, or a voice's prompt."""
        chunk, rows = self._flow.config.chunk_frames, BRANCHES * self.profile_chunks
        past = _PROFILE_PAGES * chunk
        return [
            Profile((rows // 2, chunk, past // 3), (rows, chunk, past)),
            Profile((BRANCHES, 2 * chunk, past // 3), (rows // 2, CAPTURED_CHUNKS * chunk, past)),
            Profile((BRANCHES, 12 * chunk, MIN_SIZE), (BRANCHES, _WHOLE_CHUNKS * chunk, past // 3)),
        ]

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        (rows, new, past), bins, estimator = sizes, self._flow.config.mel_bins, self._flow.estimator
        conv_state, by_row = Port((rows, estimator.conv_positions, estimator.conv_width)), Port((rows,), torch.int64)
        return {
            "features": Port((rows, new, 4 * bins)),
            "time": Port((1, *self._flow.time_table.shape[1:])),
            "conv_state": conv_state,
            "past_kv": Port((estimator.layers, rows, past, estimator.kv_width), estimator.kv_dtype),
            "past_lengths": by_row,
            "lengths": by_row,
            "kept_lengths": by_row,
            "chunk_ends": Port((new,), torch.int64),
            "velocity": Port((rows, new, bins)),
            "next_conv_state": conv_state,
            "new_kv": Port((estimator.layers, rows, new, estimator.kv_width), estimator.kv_dtype),
        }

    def function(self, *, portable: bool) -> nn.Module:
        return _Step(self._flow.estimator, _PortableLayerCache if portable else _TensorLayerCache)

    def cast(self, dtype: torch.dtype) -> None:
        cast_matmuls(self._flow.estimator, dtype)
        self._flow.estimator.kv_dtype = dtype

    def int8_parts(self) -> list[nn.Module]:
        return self._flow.estimator.int8_parts()

    def bfloat16_parts(self) -> list[nn.Module]:
        return []

    def program(self, int8: bool) -> Program | None:
        estimator = self._flow.estimator
        if estimator.compact:
            return None
        estimator.kv_dtype = torch.float16 if int8 else torch.float32
        return write_step(estimator, self._flow.config.mel_bins, int8)

    def probe(self, runtime: Runtime) -> Probe:
        flow, generator = self._flow, torch.Generator().manual_seed(0)
        config, step, chunk = flow.config, min(1, len(flow.steps) - 1), flow.config.chunk_tokens
        specs = flow.cache_specs()
        cache = PagedCache(specs | {ESTIMATOR: replace(specs[ESTIMATOR], steps=step + 1)}, chunk, 2, runtime.device)
        tokens = torch.randint(config.speech_vocab, (4 * chunk,), generator=generator).tolist()
        speaker = torch.randn(config.speaker_size, generator=generator)
        # Each chunk differs from the next in level, so that it matters which of them a frame sees.
        levels = torch.tensor([-9.0, 1, -4, -4]).repeat_interleave(config.chunk_frames)[:, None]
        mel = levels + torch.randn(len(levels), config.mel_bins, generator=generator)

        def begin(spans: list[PageSpan], chunked: bool = True) -> SolverState:
            [(_, shape)] = flow_batches(spans, chunk, chunked, runtime.max_chunks)
            stops = (span.cached * chunk + span.tokens for span in spans)
            tasks = [
                ChunkTask(tokens, mel, speaker, StreamState(), 0, stop, cached=span.cached)
                for span, stop in zip(spans, stops, strict=True)
            ]
            return flow.begin(runtime, cache, tasks, spans, shape)

        def moved(state: SolverState, frames: int = config.chunk_frames) -> Tensor:
            return (flow.advance(runtime, cache, state, step).x - state.x)[:, :frames].cpu()

        # Both modes get the same conditions, since the encoder's would differ between them.
        two_chunks = begin([PageSpan((1, 2), 0, 2 * chunk)])
        whole = moved(begin([PageSpan((), 0, 2 * chunk)], chunked=False)._replace(conditions=two_chunks.conditions))
        chunked = moved(two_chunks)

        # Attention takes pages in any order, and the convolutions go on from the last. So each can change alone.
        copies = max(runtime.max_chunks - 1, 1)
        cases = [((1, 2), 8), ((1, 2), 3), ((2, 2), 3), ((2, 1), 3)]
        batches = [begin([*[PageSpan(pages, 2, 8)] * copies, PageSpan((), 0, count)]) for pages, count in cases]
        x, conditions = batches[0].x, batches[0].conditions
        unpadded, usual, other_past, other_state = (
            moved(batch._replace(x=x, conditions=conditions), 16) for batch in batches
        )
        short_row = slice(copies, copies + 1), slice(6)
        results = {
            "encoder": conditions[:copies, :16].cpu(),
            "flow": chunked,
            "flow from its cache": usual[:copies],
            "flow of a short row": usual[short_row],
        }
        effects = {
            "chunk mask": chunked - whole,
            "cache": (usual - other_past)[:copies],
            "convolutions' state": (usual - other_state)[:copies, :4],
            "padding": (usual - unpadded)[short_row],
        }
        return Probe(results, effects)


class _TensorLayerCache(LayerCache):
    def __init__(self, mask: Tensor, past_kv: Tensor, past_lengths: Tensor, conv_state: Tensor, kept: Tensor) -> None:
        super().__init__(mask, conv_state, kept)
        self._past_kv, self._past_lengths, self.past, self.dtype = (
            past_kv,
            past_lengths,
            past_kv.shape[2],
            past_kv.dtype,
        )
        self.new_kv: list[Tensor] = []

    def positions(self, x: Tensor) -> Tensor:
        return self._past_lengths[:, None] + super().positions(x)

    def with_past(self, kv: Tensor) -> Tensor:
        self.new_kv.append(kv)
        return torch.cat([self._past_kv[len(self.new_kv) - 1], kv], dim=1)


class _PortableLayerCache(_TensorLayerCache):
    """Attention in the form that TensorRT fuses and float16 survives: the query scaled first, and a finite mask."""

    def _softmax_sum(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, large_scores: bool
    ) -> Tensor:
        assert mask is not None
        if large_scores:
            query, key = query.float(), key.float()
        scores = torch.where(mask, (query * scale) @ key.transpose(2, 3), -1e9 if large_scores else -1e4)
        return scores.softmax(dim=3).to(value.dtype) @ value


class _Step(nn.Module):
    def __init__(self, estimator: Estimator, cache_type: type[_TensorLayerCache]) -> None:
        super().__init__()
        self.estimator, self._cache_type = estimator, cache_type

    def forward(
        self,
        features: Tensor,
        time: Tensor,
        conv_state: Tensor,
        past_kv: Tensor,
        past_lengths: Tensor,
        lengths: Tensor,
        kept_lengths: Tensor,
        chunk_ends: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mask = batch_mask(past_kv.shape[2], past_lengths, lengths, chunk_ends)
        cache = self._cache_type(mask, past_kv, past_lengths, conv_state, kept_lengths)
        velocity = self.estimator(features, time, cache)
        return velocity, cache.next_conv_state(), torch.stack(cache.new_kv)
