"""One solver step as a single call of onnxruntime on a CPU, which gathers each layer's past from the paged cache.

It keeps a layer's share of a page head by head, as the attention kernel takes it, so that it is read in long runs.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cosyvoice._concurrency import alongside
from cosyvoice.models.common.onnx_writer import Program, Session, Value, Writer, cat, int8_by_tensor, mish
from cosyvoice.models.common.ops import TABLE_HEAD
from cosyvoice.models.common.paged_cache import NULL_PAGE, BatchPlace
from cosyvoice.models.layers import Linear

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


def run_step(session: Session, features: Tensor, time: Tensor, place: BatchPlace) -> Tensor:
    """A call for each request, so none is padded or affects another's rounding.

    Its two branches go side by side where there are cores for it: they never wait for each other, as threads that share
    an operation do. NumPy does the copying, since PyTorch's threads would go on spinning against onnxruntime's.
    """
    kv, step, _, table, past_pages, per_token, chunked = place.first_layer
    _, steps, layers, branches, page, _ = kv.shape
    blocks, states = kv.flatten(0, 3).numpy(), place.conv.numpy()[:, int(step)]
    inputs = features.unflatten(0, (-1, branches)).numpy()
    velocities = np.zeros((*inputs.shape[:3], inputs.shape[3] // 4), np.float32)

    def run(own: slice) -> None:
        for request, row in enumerate(table.numpy()):
            (cached, tokens, filled), pages = np.split(row, [TABLE_HEAD])
            call(request, own, tokens * per_token, pages[:cached], pages[past_pages:][:filled])

    def first_blocks(pages: np.ndarray, own: slice) -> np.ndarray:
        """[branches, pages], of the first layer."""
        return (pages * steps + int(step)) * layers * branches + np.arange(branches)[own, None]

    def call(request: int, own: slice, new: int, old_pages: np.ndarray, new_pages: np.ndarray) -> None:
        past, chunk = len(old_pages) * page, page if chunked else new
        velocities[request, own, :new], state, *new_kv = session(
            {
                "features": inputs[request, own, :new],
                "time": time.numpy(),
                "conv_state": states[old_pages[-1] if past else NULL_PAGE, own],
                "last_inputs": len(new_pages) * page + np.arange(states.shape[2]),
                "positions": np.arange(past, past + new, dtype=np.float32)[None],
                "cache": blocks,
                "past_blocks": first_blocks(old_pages, own)[:, None],
                "branches": np.array(branches),
                "past": np.array([past]),
                "chunk": np.array([chunk]),
                "earlier_chunks": np.array((new - 1) // chunk),
            }
        )
        states[new_pages[-1:], own] = state
        for (branch, index), block in np.ndenumerate(first_blocks(new_pages, own)):
            for layer, heads in enumerate(new_kv):  # [branches, heads of keys and then of values, new, size]
                part = heads[branch, :, index * page : (index + 1) * page]
                blocks[block + layer * branches].reshape(part.shape)[:] = part

    if _lanes() == branches:
        with alongside(partial(run, slice(1, 2))):
            run(slice(1))
    else:
        run(slice(None))
    return torch.from_numpy(velocities).flatten(0, 1)


class _Cache:
    """A `LayerCache`, and its `Ops`, for `Value`s."""

    dtype = torch.float32

    def __init__(self, writer: Writer, estimator: "Estimator") -> None:
        self.ops, self._writer, self._is_half = self, writer, estimator.kv_dtype == torch.float16
        self._conv_state, self._channel = writer.input("conv_state", np.float32, 3, estimator.conv_width), 0
        self._last_inputs = writer.input("last_inputs", np.int64, 1)
        self._positions = writer.input("positions", np.float32, 2)
        self._cache = writer.input("cache", np.float16 if self._is_half else np.float32, 3)
        self._past_blocks, self._branches = (
            writer.input("past_blocks", np.int64, 3),
            writer.input("branches", np.int64, 0),
        )
        self._past, self._chunk = writer.input("past", np.int64, 1), writer.input("chunk", np.int64, 1)
        self._earlier_chunks = writer.input("earlier_chunks", np.int64, 0)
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
        blocks = self._past_blocks + self._branches * len(self.kept)
        self.kept.append(new := kv.shaped(0, 0, 2 * heads, size).op("Transpose", perm=[0, 2, 1, 3]))
        runs, seen = self._cache.shaped(0, 2 * heads, -1).op("Flatten", axis=2), []
        for numbers, own in zip(np.arange(2 * heads).reshape(2, -1, 1), new.split([heads] * 2, 1), strict=True):
            past = runs.pick(blocks * (2 * heads) + numbers).shaped(0, 0, -1, size)  # [rows, heads, past, size]
            seen.append(cat([past, own], 2).cast(np.float32) if self._is_half else cat([past, own], 2))

        def attend(index: Value, *seen: Value) -> Value:
            own = query.op("Slice", start := index * self._chunk, start + self._chunk, [1])
            return own.op("MultiHeadAttention", *seen, num_heads=heads, scale=scale, width=inner)

        def attend_earlier(index: Value) -> Value:
            end = (index + 1) * self._chunk + self._past
            return attend(index, *(part.op("Slice", [0], end, [2]) for part in seen))

        return self._writer.joined_loop(self._earlier_chunks, attend_earlier, attend(self._earlier_chunks, *seen), 1)
