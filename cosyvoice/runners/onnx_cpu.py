"""The runner for a CPU: a solver step and a pass of the LM are each one call of onnxruntime, in float32 or int8.

NumPy does the copying around those calls, since PyTorch's threads would go on spinning against onnxruntime's. The
encoder and the vocoder stay on PyTorch, whose convolutions already run at the processor's rate.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cosyvoice._concurrency import alongside
from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.models.base import Family, Qwen2Config, Token2Wav
from cosyvoice.models.cache import NULL_PAGE, TABLE_HEAD, BatchPlace, CacheSpec, History, LmBlocks
from cosyvoice.models.flow import BRANCHES, ESTIMATOR, Estimator, Flow
from cosyvoice.models.layers import Linear
from cosyvoice.models.qwen2 import Decoder
from cosyvoice.runners.onnx_session import KeptProgram, open_program
from cosyvoice.runners.onnx_writer import (
    OnnxOps,
    Program,
    Value,
    Writer,
    cat,
    int8_by_groups,
    int8_by_tensor,
    largest_int8,
)
from cosyvoice.runners.torch_lm import LmRunner
from cosyvoice.runners.torch_runner import Runner

_SCALE_BYTES = 4
_HEADS_FIRST = [0, 2, 1, 3]  # and back again


def _matmuls(networks: Iterable[nn.Module]) -> list[Linear]:
    return [layer for network in networks for layer in network.modules() if isinstance(layer, Linear)]


# The estimator


def quantize_cache(estimator: Estimator) -> None:
    """Keys and values take a byte each and a scale for each head, or 16 bits where attention is too sharp for that."""
    if estimator.large_scores or estimator.head_size % _SCALE_BYTES:
        estimator.kv_dtype = torch.float16
    else:
        heads, size = estimator.kv_width // estimator.head_size, estimator.head_size
        estimator.kv_dtype, estimator.kv_width = torch.int8, (heads + math.ceil(heads * _SCALE_BYTES / size)) * size


def write_estimator(flow: Flow, int8: bool) -> Program:
    """For any sizes."""
    writer, estimator = Writer(), flow.estimator
    ops = OnnxOps(_matmuls(estimator.int8_parts() if int8 else []), int8_by_tensor)
    cache = _Pages(writer, flow.cache_specs()[ESTIMATOR])
    features = writer.input("features", np.float32, 3, 4 * flow.config.mel_bins)
    velocity = estimator(features, writer.input("time", np.float32, 3), ops, cache)
    history: Any = cache.history.next_state()
    return writer.finish([velocity, history, *cache.kept, *cache.kept_scales])


class OnnxRunner(Runner):
    def __init__(self, model: Token2Wav, program: Program) -> None:
        """`program` is `write_estimator`'s."""
        super().__init__(model)
        self._lanes = min(torch.get_num_threads(), BRANCHES)
        self._session = open_program(program, self._lanes)

    def velocity(self, place: BatchPlace, features: Tensor) -> Tensor:
        """A call for each request, so none is padded or affects another's rounding.

        Its two branches go side by side where there are cores for it: they never wait for each other, as threads that
        share an operation do.
        """
        kv, histories, table, per_token, shape = place
        _, steps, layers, branches, page, _ = kv.shape
        blocks, states = kv.flatten(4).numpy(), histories.numpy()
        views = {"runs": blocks.reshape(-1, page * self.flow.estimator.head_size)}
        if kv.dtype == torch.int8:
            views["scales"] = blocks.view(np.float32).reshape(-1, page)
        inputs = features.unflatten(0, (-1, branches)).numpy()
        velocities = np.zeros((*inputs.shape[:3], inputs.shape[3] // 4), np.float32)

        def run(own: slice) -> None:
            for request, row in enumerate(table.numpy()):
                (cached, tokens, filled, step, *_), pages = np.split(row, [TABLE_HEAD])
                call(request, step, own, tokens * per_token, pages[:cached], pages[shape.past_pages :][:filled])

        def call(request: int, step: int, own: slice, new: int, old_pages: np.ndarray, new_pages: np.ndarray) -> None:
            # In int8, scores are kept until their softmax, so even a whole segment takes its queries a chunk at a time.
            past, chunk = len(old_pages) * page, page if shape.chunked or "scales" in views else new
            first_blocks = (old_pages * steps + step) * layers * branches + np.arange(branches)[own, None, None]
            velocities[request, own, :new], state, *new_kv = self._session(
                {
                    "features": inputs[request, own, :new],
                    "time": self.flow.time_table.numpy()[step, None],
                    "history": states[old_pages[-1] if past else NULL_PAGE, step, own],
                    "kept": np.array([len(new_pages) * page]),
                    "positions": np.arange(past, past + new, dtype=np.float32)[None],
                    **views,
                    "past_blocks": first_blocks,
                    "reach": np.array([past if shape.chunked else past + new]),
                    "chunk": np.array([chunk]),
                    "earlier_chunks": np.array((new - 1) // chunk),
                }
            )
            states[new_pages[-1:], step, own] = state
            for index, number in enumerate(new_pages):
                _fill(blocks[number, step, :, own], [part[:, :, index * page :][:, :, :page] for part in new_kv])

        if self._lanes == branches:
            with alongside(partial(run, slice(1, 2))):
                run(slice(1))
        else:
            run(slice(None))
        return torch.from_numpy(velocities).flatten(0, 1)


def _fill(blocks: np.ndarray, parts: Sequence[np.ndarray]) -> None:
    """[layers, branches, block] from each layer's [branches, heads, positions, size], and then its scales, if any."""
    layers, start = len(blocks), 0
    for by_layer in (parts[first : first + layers] for first in range(0, len(parts), layers)):
        like, stop = by_layer[0], start + by_layer[0][0].nbytes // blocks.itemsize
        np.stack(by_layer, out=blocks[:, :, start:stop].view(like.dtype).reshape(layers, *like.shape))
        start = stop


class _History(History):
    def __init__(self, writer: Writer) -> None:
        saved: Any = writer.input("history", np.float32, 2)
        super().__init__(saved)
        self._count, self._indexes = writer.input("kept", np.int64, 1), dict[int, Value]()

    def extend(self, x: Any, count: int, rate: int = 1) -> Any:
        earlier: Any = self.take(count * x.width)
        joined = earlier.shaped(0, count, x.width).op("Concat", x, axis=1)
        if count not in self._indexes:
            self._indexes[count] = self._count + np.arange(count)
        self.kept.append(joined.pick(self._indexes[count], axis=1).flatten(1))
        return joined


class _Pages:
    """A `LayerCache` for `Value`s.

    A block is one layer's share of a page, for one step and branch. It holds a run of keys for each head, then as many
    runs of values, and in int8 then their scales. So the past is read in long runs.
    """

    def __init__(self, writer: Writer, spec: CacheSpec) -> None:
        self._writer, self._spec, self.history = writer, spec, _History(writer)
        self._dtype = torch.empty(0, dtype=spec.kv_dtype).numpy().dtype
        self._positions, self._runs = writer.input("positions", np.float32, 2), writer.input("runs", self._dtype, 2)
        self._scales = writer.input("scales", np.float32, 2) if self._dtype == np.int8 else None  # the same memory
        self._past_blocks = writer.input("past_blocks", np.int64, 3)  # [rows, 1, pages], of the first layer
        self._chunk = writer.input("chunk", np.int64, 1)
        self._reach = writer.input("reach", np.int64, 1)  # the keys that a chunk sees, besides the new up to its end
        self._earlier_chunks = writer.input("earlier_chunks", np.int64, 0)
        self.kept, self.kept_scales = list[Value](), list[Value]()

    def positions(self, x: Value) -> Value:
        return self._positions

    def attention(self, query: Value, kv: Value) -> Value:
        """A chunk of queries at a time, each with just the keys that it sees, so no mask is needed."""
        size, heads, layer = query.width, kv.width // (2 * query.width), len(self.kept)
        new, runs = kv.shaped(0, 0, -1, size).op("Transpose", perm=_HEADS_FIRST), self._spec.kv_width // size

        def with_past(source: Value, own: Value, rows_in_block: int, rows: np.ndarray) -> Value:
            """Those `rows` of each of this layer's blocks in `source`, and then `own`: [rows, heads, all, width]."""
            index = self._past_blocks * rows_in_block + (layer * self._spec.branches * rows_in_block + rows[:, None])
            return cat([source.pick(index).shaped(0, 0, -1, own.width), own], 2)

        seen, attend = list[Value](), partial(_float_attention, heads, self._dtype)
        if self._scales is not None:
            self.kept_scales.append(scales := new.op("Abs").op("ReduceMax", [3], width=1) * (1 / largest_int8()))
            new, attend = new.op("Div", scales).op("QuantizeLinear", 1.0, np.int8(0)), partial(_int8_attention)
            per_run = size // _SCALE_BYTES
            all_scales = with_past(self._scales, scales, runs * per_run, 2 * heads * per_run + np.arange(2 * heads))
            seen = all_scales.split([heads] * 2, 1)
        self.kept.append(new := new.cast(np.float16) if self._dtype == np.float16 else new)
        for own, rows in zip(new.split([heads] * 2, 1), np.arange(2 * heads).reshape(2, -1), strict=True):
            seen.append(with_past(self._runs, own, runs, rows))

        def attend_chunk(index: Value, *seen: Value) -> Value:
            return attend(query.op("Slice", start := index * self._chunk, start + self._chunk, [1]), *seen)

        def attend_earlier(index: Value) -> Value:
            end = (index + 1) * self._chunk + self._reach
            return attend_chunk(index, *(part.op("Slice", [0], end, [2]) for part in seen))

        last = attend_chunk(self._earlier_chunks, *seen)
        return replace(self._writer.joined_loop(self._earlier_chunks, attend_earlier, last, 1), width=kv.width // 2)


def _float_attention(heads: int, dtype: np.dtype, query: Value, *seen: Value) -> Value:
    """The query is [rows, new, heads, size], and the keys and values [rows, heads, all, size]."""
    key, value = (part if dtype == np.float32 else part.cast(np.float32) for part in seen)
    return query.flatten(2).op("MultiHeadAttention", key, value, num_heads=heads)


def _int8_attention(query: Value, key_scales: Value, value_scales: Value, key: Value, value: Value) -> Value:
    """Only the scores are multiplied in int8, which would round away the many small weights of the values."""
    key, key_scales = key.op("Transpose", perm=[0, 1, 3, 2]), key_scales.shaped(0, 0, 1, -1) * query.width**-0.5
    scores = query.op("Transpose", perm=_HEADS_FIRST).op("DynamicQuantizeMatMul", key, key_scales)
    weights = scores.op("Softmax") * value_scales.shaped(0, 0, 1, -1)
    return weights.op("MatMul", value.cast(np.float32)).op("Transpose", perm=_HEADS_FIRST).flatten(2)


# The LM


class OnnxLm(LmRunner):
    def __init__(self, family: Family, int8: bool, slots: int, kept: KeptProgram = lambda _, write: write()) -> None:
        self._int8, self._kept = int8, kept
        super().__init__(family, torch.device("cpu"), torch.float32, slots)
        self.name = f"onnxruntime, {'int8' if int8 else torch.float32}"

    def _load(self, weights: WeightFile) -> None:
        network = weights.build(partial(Decoder, spec=self.spec), borrowed=True)
        self._session = open_program(self._kept(network, partial(self._write, network)))

    def _write(self, network: Decoder) -> Program:
        config, writer = self.spec.backbone, Writer()
        h, blocks = writer.input("h", np.float32, 3, config.width), _Blocks(writer, config)
        ops = OnnxOps(_matmuls([network] if self._int8 else []), int8_by_groups)
        return writer.finish([network(h, ops, blocks, writer.input("last", np.int64, 1)), cat(blocks.kept, 0)])

    def _logits(self, h: Tensor, blocks: LmBlocks, last: Tensor | None) -> Tensor:
        config, kv, positions = blocks.config, blocks.kv.flatten(2).numpy(), blocks.positions.numpy()
        start, (rows, tokens) = positions[:, :1], positions.shape
        past, new = np.arange(max(start.max(), 1)), np.arange(tokens)
        is_seen = np.empty((rows, tokens, len(past) + tokens), bool)
        is_seen[:, :, : len(past)], is_seen[:, :, len(past) :] = (past < start)[:, None], new <= new[:, None]
        bias = np.where(is_seen, np.float32(0), np.float32(-np.inf)).repeat(config.heads // config.kv_heads, axis=1)
        kv[:, 0] = 0  # the slot that is read for padding, which no mask would rid of a NaN
        slots = blocks.slots(torch.from_numpy(past).expand(rows, -1)).numpy()
        cos, sin = blocks.rotations.numpy()[:, positions, None]
        logits, new_kv = self._session(
            {
                "h": h.numpy(),
                "cos": cos,
                "sin": sin,
                "halves": kv.reshape(-1, kv.shape[2] // 2),
                "keys": 2 * np.where(past < start, slots, 0),
                "layer_step": np.array(2 * kv.shape[1]),
                "bias": bias[:, None],
                "last": np.arange(rows) if last is None else last.numpy(),
            }
        )
        kv[:, blocks.slots(blocks.positions).flatten().numpy()] = new_kv.reshape(len(kv), rows * tokens, -1)
        return torch.from_numpy(logits)


class _Blocks:
    """An `LmCache` for `Value`s."""

    def __init__(self, writer: Writer, config: Qwen2Config) -> None:
        self.config, self.kept = config, list[Value]()
        self.rotation = writer.input("cos", np.float32, 4), writer.input("sin", np.float32, 4)
        self._halves = writer.input("halves", np.float32, 2)  # of the cache: keys, values, keys…
        self._keys, self._layer_step = writer.input("keys", np.int64, 2), writer.input("layer_step", np.int64, 0)
        self._bias = writer.input("bias", np.float32, 4)

    def attend(self, layer: int, query: Value, *new: Value) -> Value:
        kv_heads, size, keys = self.config.kv_heads, self.config.head_size, self._keys + self._layer_step * layer
        seen = [self._halves.pick(keys + half).op("Concat", part.flatten(2), axis=1) for half, part in enumerate(new)]
        self.kept.append(cat(new, 2))
        # The heads that share their keys are further rows of queries.
        group, swap = self.config.heads // kv_heads, [0, 1, 3, 2, 4]
        folded = query.shaped(0, 0, kv_heads, group, size).op("Transpose", perm=swap).shaped(0, -1, kv_heads * size)
        attended = folded.op("MultiHeadAttention", *seen, None, None, self._bias, num_heads=kv_heads)
        return attended.shaped(0, -1, group, kv_heads, size).op("Transpose", perm=swap).shaped(0, 0, -1, size)
