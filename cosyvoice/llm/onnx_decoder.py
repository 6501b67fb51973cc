"""The decoder on a CPU: a whole pass is one call of onnxruntime, in float32 or int8."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosyvoice.checkpoint.derived import DerivedFiles, file_identity
from cosyvoice.errors import EngineError
from cosyvoice.llm.paged_decoder import Batch, PagedDecoder, Row, TorchDecoder
from cosyvoice.models.base import Family
from cosyvoice.models.common.onnx_writer import Program, Value, Writer, cat, int8_by_groups
from cosyvoice.models.layers import Linear
from cosyvoice.models.qwen2 import Decoder, rotation_at
from cosyvoice.models.sampling import SamplingParams
from cosyvoice.runners.device import trim_heap
from cosyvoice.runners.onnx_session import open_program
from cosyvoice.runners.parity import agreement_db

_CPU = torch.device("cpu")
_LEAST_DB = {False: 60, True: 15}  # of the logits against PyTorch's, by whether they are from int8


class OnnxDecoder(PagedDecoder):
    def __init__(self, family: Family, int8: bool, places: int, derived: DerivedFiles) -> None:
        """Raises EngineError unless onnxruntime agrees with PyTorch, whose answer is kept from the first load."""

        def write_expected(path: Path) -> None:
            torch.save(_probe(TorchDecoder(family, _CPU, torch.float32, 1)), path)
            trim_heap()

        key = [file_identity(family.folder.lm), family.lm]
        expected = torch.load(derived.get("lm-probe", key, write_expected), weights_only=True)
        self.kind, self._int8 = f"onnxruntime, {'int8' if int8 else torch.float32}", int8
        super().__init__(family, _CPU, torch.float32, places)
        with _blaming_onnxruntime():
            score = agreement_db(_probe(self), expected)
        # Weights that give no finite result are reported by each request.
        if expected.isfinite().all() and not score >= _LEAST_DB[int8]:
            raise EngineError(f"The LM on onnxruntime agrees with PyTorch to only {score:.1f} dB.")

    def _adopt(self, read: Callable[..., Decoder]) -> None:
        network = read(borrowed=True)
        with _blaming_onnxruntime():
            self._session = open_program(_write(network, self._int8))

    def _logits(self, batch: Batch) -> Tensor:
        # NumPy does the copying, since PyTorch's threads would go on spinning against onnxruntime's.
        cache, (cos, sin) = self._cache.flatten(2).numpy(), rotation_at(self.spec.backbone, batch.positions.flatten())
        start, (count, piece) = batch.positions[:, :1].numpy(), batch.positions.shape
        past, new = np.arange(max(start.max(), 1)), np.arange(piece)
        is_seen = np.empty((count, piece, len(past) + piece), bool)
        is_seen[:, :, : len(past)], is_seen[:, :, len(past) :] = (past < start)[:, None], new <= new[:, None]
        group = self.spec.backbone.heads // self.spec.backbone.kv_heads
        logits, new_kv = self._session(
            {
                "x": batch.x.numpy(),
                "cos": cos.unflatten(0, (count, piece)).numpy(),
                "sin": sin.unflatten(0, (count, piece)).numpy(),
                "halves": cache.reshape(-1, cache.shape[2] // 2),
                "keys": 2 * np.where(past < start, batch.slots.numpy()[:, : len(past)], 0),
                "layer_step": np.array(2 * cache.shape[1]),
                "bias": np.where(is_seen, np.float32(0), np.float32(-np.inf)).repeat(group, axis=1)[:, None],
                "last": batch.last.numpy(),
            }
        )
        cache[:, batch.new_slots.numpy()] = new_kv.reshape(len(cache), count * piece, -1)
        return torch.from_numpy(logits)


@contextmanager
def _blaming_onnxruntime() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EngineError(f"onnxruntime cannot run the LM: {str(error).rstrip('.')}.") from error


def _probe(decoder: PagedDecoder) -> Tensor:
    """Two rows that go on from the cache, one of them with padding."""
    ids, sampling = [271 * index % decoder.spec.speech_vocab for index in range(8)], SamplingParams(0, 1, 1)
    decoder.run([Row(ids[:4], 0, [1], sampling, ()), Row(ids[4:6], 0, [2], sampling, ())])
    return decoder.run([Row(ids[6:7], 4, [1], sampling, ()), Row(ids[7:], 2, [2], sampling, ())])[1][None]


def _write(network: Decoder, int8: bool) -> Program:
    config, weights = network.config, [part.weight for part in network.modules() if isinstance(part, Linear)]
    writer = Writer(dict.fromkeys(map(id, weights if int8 else []), int8_by_groups))
    x: Any = writer.input("x", np.float32, 3, config.width)
    rotation = writer.input("cos", np.float32, 4), writer.input("sin", np.float32, 4)
    halves = writer.input("halves", np.float32, 2)  # of the cache: keys, values, keys…
    keys, layer_step = writer.input("keys", np.int64, 2), writer.input("layer_step", np.int64, 0)
    bias, last = writer.input("bias", np.float32, 4), writer.input("last", np.int64, 1)
    kv_heads, group, size, new_kv = config.kv_heads, config.heads // config.kv_heads, config.head_size, list[Value]()

    def attend(layer: int, query: Value, *new: Value) -> Value:
        seen, own_keys = [], keys + layer_step * layer
        for half, part in enumerate(part.flatten(2) for part in new):
            seen.append(halves.pick(own_keys + half).op("Concat", part, axis=1))
        new_kv.append(cat(new, 2))
        # The heads that share their keys are further rows of queries.
        folded = (
            query.shaped(0, 0, kv_heads, group, size)
            .op("Transpose", perm=[0, 1, 3, 2, 4])
            .shaped(0, -1, kv_heads * size)
        )
        attended = folded.op("MultiHeadAttention", *seen, None, None, bias, num_heads=kv_heads)
        return (
            attended.shaped(0, -1, group, kv_heads, size).op("Transpose", perm=[0, 1, 3, 2, 4]).shaped(0, 0, -1, size)
        )

    for layer in network.layers:
        x = layer(x, rotation, attend)
    logits = network.head(x.shaped(-1, config.width).pick(last))
    return writer.finish([logits, cat(new_kv, 0)])
