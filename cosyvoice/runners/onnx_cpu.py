"""The runner for a CPU: a solver step and a pass of the LM are each one call of onnxruntime, in float32 or int8.

NumPy does the copying around those calls, since PyTorch's threads would go on spinning against onnxruntime's. The
encoder and the vocoder stay on PyTorch, whose convolutions already run at the processor's rate.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cosyvoice._concurrency import alongside
from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.models.base import Family, Qwen2Config, Token2Wav
from cosyvoice.models.cache import NULL_PAGE, TABLE_HEAD, BatchPlace, History, LmBlocks
from cosyvoice.models.flow import Flow
from cosyvoice.models.layers import Linear
from cosyvoice.models.qwen2 import Decoder
from cosyvoice.runners.onnx_session import open_program
from cosyvoice.runners.onnx_writer import OnnxOps, Program, Session, Value, Writer, cat, int8_by_groups, int8_by_tensor
from cosyvoice.runners.torch_lm import LmRunner
from cosyvoice.runners.torch_runner import Runner


def _matmuls(networks: Iterable[nn.Module]) -> list[Linear]:
    return [layer for network in networks for layer in network.modules() if isinstance(layer, Linear)]


# The estimator


def write_estimator(flow: Flow, int8: bool) -> Program:
    """For any sizes. With `int8`, the flow caches keys and values in 16 bits from now on."""
    writer, estimator = Writer(), flow.estimator
    estimator.kv_dtype = torch.float16 if int8 else None
    ops, cache = OnnxOps(_matmuls(estimator.int8_parts() if int8 else []), int8_by_tensor), _Pages(writer, int8)
    features = writer.input("features", np.float32, 3, 4 * flow.config.mel_bins)
    velocity = estimator(features, writer.input("time", np.float32, 3), ops, cache)
    history: Any = cache.history.next_state()
    return writer.finish([velocity, history, *cache.kept], callers=_lanes())


def _lanes() -> int:
    return 2 if torch.get_num_threads() > 1 else 1


class OnnxRunner(Runner):
    def __init__(self, model: Token2Wav, session: Session) -> None:
        """`session` runs `write_estimator`'s program."""
        super().__init__(model)
        self._session = session

    def velocity(self, place: BatchPlace, features: Tensor, time: Tensor) -> Tensor:
        """A call for each request, so none is padded or affects another's rounding.

        Its two branches go side by side where there are cores for it: they never wait for each other, as threads that
        share an operation do.
        """
        kv, histories, table, per_token, shape = place
        _, steps, layers, branches, page, _ = kv.shape
        blocks, states = kv.flatten(0, 3).numpy(), histories.numpy()
        inputs = features.unflatten(0, (-1, branches)).numpy()
        velocities = np.zeros((*inputs.shape[:3], inputs.shape[3] // 4), np.float32)

        def run(own: slice) -> None:
            for request, row in enumerate(table.numpy()):
                (cached, tokens, filled, step, *_), pages = np.split(row, [TABLE_HEAD])
                call(request, step, own, tokens * per_token, pages[:cached], pages[shape.past_pages :][:filled])

        def first_blocks(pages: np.ndarray, step: int, own: slice) -> np.ndarray:
            """[branches, pages], of the first layer."""
            return (pages * steps + step) * layers * branches + np.arange(branches)[own, None]

        def call(request: int, step: int, own: slice, new: int, old_pages: np.ndarray, new_pages: np.ndarray) -> None:
            past, chunk = len(old_pages) * page, page if shape.chunked else new
            velocities[request, own, :new], state, *new_kv = self._session(
                {
                    "features": inputs[request, own, :new],
                    "time": time.numpy()[request * branches, None],
                    "history": states[old_pages[-1] if past else NULL_PAGE, step, own],
                    "kept": np.array([len(new_pages) * page]),
                    "positions": np.arange(past, past + new, dtype=np.float32)[None],
                    "cache": blocks,
                    "past_blocks": first_blocks(old_pages, step, own)[:, None],
                    "branches": np.array(branches),
                    "past": np.array([past]),
                    "chunk": np.array([chunk]),
                    "earlier_chunks": np.array((new - 1) // chunk),
                }
            )
            states[new_pages[-1:], step, own] = state
            for (branch, index), block in np.ndenumerate(first_blocks(new_pages, step, own)):
                for layer, heads in enumerate(new_kv):  # [branches, heads of keys and then of values, new, size]
                    part = heads[branch, :, index * page : (index + 1) * page]
                    blocks[block + layer * branches].reshape(part.shape)[:] = part

        if _lanes() == branches:
            with alongside(partial(run, slice(1, 2))):
                run(slice(1))
        else:
            run(slice(None))
        return torch.from_numpy(velocities).flatten(0, 1)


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
    """A `LayerCache` for `Value`s. It keeps a layer's share of a page head by head, so that it is read in long runs."""

    def __init__(self, writer: Writer, is_half: bool) -> None:
        self._writer, self._is_half, self.history = writer, is_half, _History(writer)
        self._positions = writer.input("positions", np.float32, 2)
        self._cache = writer.input("cache", np.float16 if is_half else np.float32, 3)
        self._past_blocks = writer.input("past_blocks", np.int64, 3)
        self._branches = writer.input("branches", np.int64, 0)
        self._past, self._chunk = writer.input("past", np.int64, 1), writer.input("chunk", np.int64, 1)
        self._earlier_chunks = writer.input("earlier_chunks", np.int64, 0)
        self.kept: list[Value] = []

    def positions(self, x: Value) -> Value:
        return self._positions

    def attention(self, query: Value, kv: Value) -> Value:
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
            return own.op("MultiHeadAttention", *seen, num_heads=heads, scale=size**-0.5, width=inner)

        def attend_earlier(index: Value) -> Value:
            end = (index + 1) * self._chunk + self._past
            return attend(index, *(part.op("Slice", [0], end, [2]) for part in seen))

        return self._writer.joined_loop(self._earlier_chunks, attend_earlier, attend(self._earlier_chunks, *seen), 1)


# The LM


class OnnxLm(LmRunner):
    def __init__(self, family: Family, int8: bool, slots: int) -> None:
        self._int8 = int8
        super().__init__(family, torch.device("cpu"), torch.float32, slots)
        self.name = f"onnxruntime, {'int8' if int8 else torch.float32}"

    def _load(self, weights: WeightFile) -> None:
        network, config, writer = (
            weights.build(partial(Decoder, spec=self.spec), borrowed=True),
            self.spec.backbone,
            Writer(),
        )
        h, blocks = writer.input("h", np.float32, 3, config.width), _Blocks(writer, config)
        ops = OnnxOps(_matmuls([network] if self._int8 else []), int8_by_groups)
        logits = network(h, ops, blocks, writer.input("last", np.int64, 1))
        self._session = open_program(writer.finish([logits, cat(blocks.kept, 0)]))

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
