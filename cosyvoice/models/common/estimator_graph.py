"""One solver step as a `Graph`: the past comes in as a tensor, and only the new frames' share of it goes out."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from cosyvoice.models.base import MIN_SIZE, Executor, Port, Sizes
from cosyvoice.models.common.attention import LayerCache, batch_mask
from cosyvoice.models.common.layers import cast_matmuls
from cosyvoice.models.common.paged_cache import CacheBatch, PagedCache, PageSpan
from cosyvoice.models.common.solver import BRANCHES, ESTIMATOR, Estimator, Flow

_ROW_BUCKETS = (2, 4, 8, 16, 32)
_CHUNK_BUCKETS = (1, 2, 4)
_PAST_BUCKETS = (256, 512, 1024, 2048)
_MAX_CHUNK_ROWS = 32  # larger calls keep the GPU busy without a graph
_MAX_PAST_BYTES = 512 << 20


class EstimatorGraph:
    """Its sizes are (rows, new frames, past frames)."""

    name = ESTIMATOR
    outputs: tuple[str, ...] = ("velocity", "next_conv_state", "new_kv")
    smallest: Sizes = (BRANCHES, MIN_SIZE, MIN_SIZE)

    def __init__(self, flow: Flow, key: tuple[object, ...]) -> None:
        self._flow, self.key = flow, key
        self.network: nn.Module = flow.estimator
        chunk = flow.config.chunk_frames
        self.typical: Sizes = (BRANCHES, chunk, 300)
        self.largest: tuple[Sizes, ...] = ((32, 4 * chunk, 2000), (2, 2000, 750))  # many chunks; one whole segment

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

    def buckets(self) -> list[Sizes]:
        buckets: list[Sizes] = []
        for rows, chunks, past in itertools.product(_ROW_BUCKETS, _CHUNK_BUCKETS, _PAST_BUCKETS):
            sizes = rows, chunks * self._flow.config.chunk_frames, past
            shape, dtype = self.ports(sizes)["past_kv"]
            if rows * chunks <= _MAX_CHUNK_ROWS and math.prod(shape) * dtype.itemsize <= _MAX_PAST_BYTES:
                buckets.append(sizes)
        return buckets

    def function(self, *, portable: bool) -> nn.Module:
        return _Step(self._flow.estimator, _PortableLayerCache if portable else _TensorLayerCache)

    def cast(self, dtype: torch.dtype) -> None:
        cast_matmuls(self._flow.estimator, dtype)
        self._flow.estimator.kv_dtype = dtype

    def int8_parts(self) -> list[nn.Module]:
        return self._flow.estimator.int8_parts()

    def velocity(self, executor: Executor | None, features: Tensor, step: int, batch: CacheBatch) -> Tensor:
        """Given an executor, a `Velocity`."""
        rows, new = batch.rows, batch.new
        call = executor.bind((rows, new, max(batch.past, MIN_SIZE))) if executor else None
        if call is None:
            return self._flow.velocity(features, step, batch)
        tensors = call.tensors
        if call.sizes[:2] != (rows, new):
            # Padding is masked, but a NaN that an earlier call left there would pass through the mask.
            for name in ("features", "conv_state", "past_lengths", "kept_lengths"):
                tensors[name].zero_()
            tensors["lengths"].fill_(1)
            tensors["chunk_ends"].fill_(1)
        tensors["features"][:rows, :new] = features
        tensors["time"][0] = self._flow.time_table[step]
        tensors["conv_state"][:rows] = batch.conv_state[step]
        tensors["past_lengths"][:rows] = batch.past_lengths
        tensors["lengths"][:rows] = batch.lengths
        tensors["kept_lengths"][:rows] = batch.kept_lengths
        tensors["chunk_ends"][:new] = batch.chunk_ends
        batch.gather(step, tensors["past_kv"])
        call.run()
        batch.scatter(step, tensors["new_kv"])
        batch.conv_state[step] = tensors["next_conv_state"][:rows]
        return tensors["velocity"][:rows, :new]

    def probe(self, executor: Executor | None) -> dict[str, Tensor]:
        """One solver step of two chunks, then of a batch with unequal pasts and lengths."""
        config, device = self._flow.config, self._flow.noise.device
        spec, generator = replace(self._flow.cache_specs()[ESTIMATOR], steps=1), torch.Generator().manual_seed(0)
        cache = PagedCache({ESTIMATOR: spec}, config.chunk_tokens, 1, device)

        def step(*spans: PageSpan) -> Tensor:
            batch = cache.batch(spans, chunked=True)[ESTIMATOR]
            features = torch.randn(batch.rows, batch.new, 4 * config.mel_bins, generator=generator).to(device)
            velocity = self.velocity(executor, features, 0, batch)
            batch.commit()
            return velocity[torch.arange(batch.new, device=device) < batch.lengths[:, None]].cpu()

        return {
            "flow": step(PageSpan((1,), 0, config.chunk_tokens + 2)),
            "flow from its cache": step(PageSpan((1,), 1, 4), PageSpan((), 0, 6)),
        }


class _TensorLayerCache(LayerCache):
    def __init__(self, mask: Tensor, past_kv: Tensor, past_lengths: Tensor, conv_state: Tensor, kept: Tensor) -> None:
        super().__init__(mask, past_kv.shape[2], past_lengths, conv_state, kept)
        self._past_kv = past_kv
        self.new_kv: list[Tensor] = []

    def with_past(self, kv: Tensor) -> Tensor:
        self.new_kv.append(kv)
        return torch.cat([self._past_kv[len(self.new_kv) - 1], kv], dim=1)


class _PortableLayerCache(_TensorLayerCache):
    """Attention in the form that TensorRT fuses and float16 survives: the query scaled first, and a finite mask."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, large_scores: bool = False) -> Tensor:
        assert self.mask is not None
        if large_scores:
            query, key = query.float(), key.float()
        scores = torch.where(self.mask, (query * scale) @ key.transpose(2, 3), -1e9 if large_scores else -1e4)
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
