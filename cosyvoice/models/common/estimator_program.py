"""One solver step as a single call of onnxruntime on a CPU, which gathers each layer's past from the paged cache."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cosyvoice._concurrency import alongside
from cosyvoice.models.common.layers import Linear
from cosyvoice.models.common.onnx_writer import Program, Session, Value, Writer, cat, int8_by_tensor, mish
from cosyvoice.models.common.paged_cache import CacheBatch

if TYPE_CHECKING:
    from cosyvoice.models.common.solver import Estimator


def write_step(estimator: "Estimator", mel_bins: int, int8: bool) -> Program:
    parts = estimator.int8_parts() if int8 else []
    weights = [layer.weight for part in parts for layer in part.modules() if isinstance(layer, Linear)]
    writer = Writer(dict.fromkeys(map(id, weights), int8_by_tensor))
    cache = _Cache(writer, estimator)
    velocity = estimator(
        writer.input("features", np.float32, 3, 4 * mel_bins), writer.input("time", np.float32, 3), cache
    )
    return writer.finish([velocity, cat(cache.next_conv_state, 2), *cache.kept], callers=_lanes())


def _lanes() -> int:
    return 2 if torch.get_num_threads() > 1 else 1


def run_step(session: Session, features: Tensor, time: Tensor, batch: CacheBatch) -> Tensor:
    """A call for each request, so none is padded or affects another's rounding.

    Its two branches go side by side where there are cores for it: they never wait for each other, as threads that share
    an operation do. NumPy does the copying, since PyTorch's threads would go on spinning against onnxruntime's.
    """
    vectors, states, all_slots = batch.vectors.numpy(), batch.conv_state.numpy(), batch.slots.numpy()
    velocities = np.zeros((*features.shape[:2], features.shape[2] // 4), np.float32)
    next_states, chunk = np.empty_like(states), int(batch.chunk_ends[0])

    def run(first: int, count: int) -> None:
        for row in range(first, batch.rows, batch.branches):
            call(slice(row, row + count))

    def call(rows: slice) -> None:
        past, new, kept = (
            int(counts[rows.start]) for counts in (batch.past_lengths, batch.lengths, batch.kept_lengths)
        )
        slots = all_slots[rows]
        velocities[rows, :new], next_states[rows], *layers = session(
            {
                "features": features.numpy()[rows, :new],
                "time": time.numpy(),
                "conv_state": states[rows],
                "last_inputs": kept + np.arange(states.shape[1]),
                "positions": np.arange(past, past + new, dtype=np.float32)[None],
                "cache": vectors,
                "past_slots": slots[:, None, :past],
                "layer_slots": np.array(batch.layer_slots),
                "chunk": np.array([chunk]),
                "chunks": np.array(math.ceil(new / chunk)),
                "kept": np.array([kept]),
            }
        )
        for layer, kv in enumerate(layers):
            vectors[slots[:, batch.past : batch.past + kept] + layer * batch.layer_slots] = kv

    if _lanes() == batch.branches:
        with alongside(partial(run, 1, 1)):
            run(0, 1)
    else:
        run(0, batch.branches)
    batch.save_conv_state(torch.from_numpy(next_states))
    return torch.from_numpy(velocities)


class _Cache:
    """A `LayerCache`, and its `Ops`, for `Value`s."""

    dtype = torch.float32

    def __init__(self, writer: Writer, estimator: "Estimator") -> None:
        self.ops, self._writer, self._is_half = self, writer, estimator.kv_dtype == torch.float16
        self._conv_state, self._channel = writer.input("conv_state", np.float32, 3, estimator.conv_width), 0
        self._last_inputs, self._kept = writer.input("last_inputs", np.int64, 1), writer.input("kept", np.int64, 1)
        self._positions = writer.input("positions", np.float32, 2)
        self._cache = writer.input("cache", np.float16 if self._is_half else np.float32, 2)
        self._past_slots, self._layer_slots = (
            writer.input("past_slots", np.int64, 3),
            writer.input("layer_slots", np.int64, 0),
        )
        self._chunk, self._chunks = writer.input("chunk", np.int64, 1), writer.input("chunks", np.int64, 0)
        self.next_conv_state: list[Value] = []
        self.kept: list[Value] = []

    def positions(self, x: Value) -> Value:
        return self._positions

    def with_last_inputs(self, x: Value, count: int) -> Value:
        start, self._channel = self._channel, self._channel + x.width
        padded = self._conv_state[:, :, start : self._channel].op("Concat", x, axis=1)
        self.next_conv_state.append(padded.pick(self._last_inputs, axis=1))
        return padded

    def taps(self, x: Value, kernel: int) -> Value:
        padded = self.with_last_inputs(x, kernel - 1)
        return cat([padded[:, tap : (tap + 1 - kernel) or None] for tap in range(kernel)], 2)

    def norm(
        self,
        h: Value,
        weight: Any,
        bias: Any,
        eps: float,
        dtype: torch.dtype,
        *,
        delta: Value | None = None,
        gate: Value | None = None,
        mish_plus: Value | None = None,
    ) -> tuple[Value, Value]:
        h = h.settled() if delta is None else h + (delta if gate is None else delta * gate)
        normed = h.op("LayerNormalization", weight, bias, epsilon=eps)  # quicker than the operator that adds too
        return h, normed if mish_plus is None else mish(normed) + mish_plus

    def rotate(self, x: Value, cos: Value, sin: Value) -> Value:
        size = 2 * cos.width
        head, rest = x.split([size, x.width - size], dim=2)
        even, odd = head.unflatten(2, (-1, 2)).split([1, 1], dim=3)
        cos, sin = cos[:, :, :, None], sin[:, :, :, None]
        turned = (even * cos).op("Sub", odd * sin).op("Concat", odd * cos + even * sin, axis=3)
        return turned.flatten(2).op("Concat", rest, axis=2, width=x.width)

    def self_attention(self, query: Value, kv: Value, scale: float, large_scores: bool = False) -> Value:
        """Chunk by chunk, each with just the keys that it sees, so no mask is needed and no scores are kept."""
        inner, size, query = kv.width // 2, query.width, query.flatten(2)
        heads, kv = inner // size, kv.cast(np.float16) if self._is_half else kv.settled()
        # One gather puts each head's vectors side by side, as the kernel takes them: [rows, heads, past, size].
        vectors, first = (
            self._cache.shaped(-1, size),
            (self._past_slots + self._layer_slots * len(self.kept)) * (2 * heads),
        )
        pasts = [vectors.pick(first + numbers[:, None]) for numbers in np.arange(2 * heads).reshape(2, -1)]
        news = kv.shaped(0, 0, 2 * heads, size).op("Transpose", perm=[0, 2, 1, 3])
        self.kept.append(kv.op("Slice", [0], self._kept, [1]))

        def attend(index: Value) -> Value:
            end = (start := index * self._chunk) + self._chunk
            seen = [
                cat(parts, 2)
                for parts in zip(pasts, news.op("Slice", [0], end, [2]).split([heads] * 2, 1), strict=True)
            ]
            seen = [part.cast(np.float32) for part in seen] if self._is_half else seen
            return query.op("Slice", start, end, [1]).op(
                "MultiHeadAttention", *seen, num_heads=heads, scale=scale, width=inner
            )

        return self._writer.joined_loop(self._chunks, attend, axis=1)
