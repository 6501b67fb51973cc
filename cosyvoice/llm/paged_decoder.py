"""The decoder over one preallocated cache of blocks. A pass draws its tokens too, so a GPU replays it all as one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.llm.base import CONTEXT_LENGTH, PREFILL_TOKENS, TOKENS_PER_PLACE
from cosyvoice.models.base import Family, Runtime
from cosyvoice.models.common.buckets import REQUESTS, rounded_up
from cosyvoice.models.layers import cast_matmuls
from cosyvoice.models.qwen2 import Decoder, Embedding
from cosyvoice.models.sampling import PLAN_COLUMNS, SamplingParams, sample
from cosyvoice.runners.cuda_graphs import CudaGraphs
from cosyvoice.runners.device import finish_work
from cosyvoice.runners.precision import pack_matmuls

BLOCK_TOKENS = 128
# Block 0 is nobody's. Its first slot is always zeros, and is read for padding; padding is written to its second.
_NULL_SLOT, _WASTE_SLOT = 0, 1
PIECE_BUCKETS = (1, 8, 32, 64, 128, PREFILL_TOKENS)
LENGTH_BUCKETS = (256, 512, 1024, 2048, 4096, CONTEXT_LENGTH)


class Row(NamedTuple):
    """What one pass does for one request."""

    ids: Sequence[int]  # to read now
    start: int  # the position of the first
    block_table: Sequence[int]
    sampling: SamplingParams
    drawn: Sequence[int]


class Batch(NamedTuple):
    """The rows of a pass, on the device."""

    x: Tensor  # [rows, piece, width]
    positions: Tensor  # [rows, piece]
    slots: Tensor  # [rows, positions seen]: where each lies in the cache
    new_slots: Tensor  # [rows * piece]
    last: Tensor  # [rows]: which of all the new positions give the logits


class PagedDecoder(ABC):
    kind: str  # what runs it, in words for people

    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype, places: int) -> None:
        self.spec, self.device, self.dtype = family.lm, device, dtype
        weights, config = WeightFile(family.folder.lm), family.lm.backbone
        self._adopt(partial(weights.build, partial(Decoder, spec=self.spec)))
        self._embedding = Embedding(weights.build(self.spec.embedding_tables))
        self.blocks = max(places * TOKENS_PER_PLACE, CONTEXT_LENGTH) // BLOCK_TOKENS  # numbered from 1
        # [layers, slots, (keys, values) by kv head, head size]. A CPU takes the memory as it is first written.
        shape = config.layers, (1 + self.blocks) * BLOCK_TOKENS, 2 * config.kv_heads, config.head_size
        self._cache = torch.empty(shape, dtype=dtype, device=device)
        self._cache[:, _NULL_SLOT] = 0
        finish_work(device)
        self.is_padded = False
        self.graphs: CudaGraphs | None = None

    @abstractmethod
    def _adopt(self, read: Callable[..., Decoder]) -> None:
        """Make ready to run what `read` gives, in float32 on the CPU. Its keywords are `WeightFile.build`'s."""

    @abstractmethod
    def _logits(self, batch: Batch) -> Tensor:
        """It also writes the new keys and values to the cache."""

    def run(self, rows: Sequence[Row], shape: tuple[int, int, int] | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's next token and its logits, on the device. `shape` is (rows, ids, positions seen)."""
        count, piece, length = shape or self._shape(rows)
        window, blocks = self.spec.sampling.window, math.ceil(length / BLOCK_TOKENS)
        ids, facts = np.zeros((count, piece), np.int64), np.zeros((count, 2 + window + blocks), np.int64)
        plans = np.zeros((count, PLAN_COLUMNS), np.float32)
        for index, (own, start, block_table, sampling, drawn) in enumerate(rows):
            known = [start, len(own), *sampling.window(drawn, window), *block_table[:blocks]]
            ids[index, : len(own)], facts[index, : len(known)] = own, known
            plans[index] = sampling.plan.numpy()[len(drawn)]
        inputs = self._embedding(torch.from_numpy(ids)), torch.from_numpy(facts), torch.from_numpy(plans)
        tokens, logits = Runtime(self.device, replay=self.graphs).run(length, partial(self._pass, length), *inputs)
        return tokens[: len(rows)], logits[: len(rows)]

    def _shape(self, rows: Sequence[Row]) -> tuple[int, int, int]:
        sizes = len(rows), max(len(row.ids) for row in rows), max(row.start + len(row.ids) for row in rows)
        if not self.is_padded:
            return sizes
        return rounded_up(sizes[0], REQUESTS), rounded_up(sizes[1], PIECE_BUCKETS), rounded_up(sizes[2], LENGTH_BUCKETS)

    def _pass(self, length: int, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        (x, facts, plans), window = inputs, self.spec.sampling.window
        count, piece, _ = x.shape
        start, read, windows, block_table = facts.tensor_split([1, 2, 2 + window], dim=1)
        seen, positions = torch.arange(length, device=x.device), start + torch.arange(piece, device=x.device)
        slots = block_table[:, seen // BLOCK_TOKENS] * BLOCK_TOKENS + seen % BLOCK_TOKENS
        new_slots = torch.where(positions < start + read, slots.gather(1, positions.clamp(max=length - 1)), _WASTE_SLOT)
        slots = torch.where(seen < start + read, slots, _NULL_SLOT)
        last = torch.arange(count, device=x.device) * piece + (read[:, 0] - 1).clamp(min=0)
        logits = self._logits(Batch(x, positions, slots, new_slots.flatten(), last))
        return sample(logits, windows, plans, self.spec.sampling, self.spec.speech_vocab), logits


class TorchDecoder(PagedDecoder):
    def _adopt(self, read: Callable[..., Decoder]) -> None:
        cast_matmuls(network := read(), self.dtype)
        if self.device.type == "cpu":
            pack_matmuls(network)
        self.kind, self._network = f"PyTorch, {self.dtype}", network.to(self.device)

    def _logits(self, batch: Batch) -> Tensor:
        (x, positions, slots, new_slots, last), config = batch, self.spec.backbone
        (count, piece, _), length, group = x.shape, slots.shape[1], config.heads // config.kv_heads
        # [rows, 1, piece * group, length]: the heads that share their keys are further rows of queries.
        bias = torch.where(torch.arange(length, device=x.device) <= positions[:, :, None], 0.0, -math.inf).to(
            self.dtype
        )
        bias = bias[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)[:, None].contiguous()

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cache = self._cache[layer].index_copy_(0, new_slots, torch.cat([key, value], dim=1))
            key, value = (
                cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2).chunk(2, dim=1)
            )
            query = query.reshape(count, piece, config.kv_heads, group, -1).transpose(1, 2).flatten(2, 3)
            attended = F.scaled_dot_product_attention(query, key, value, bias).unflatten(2, (piece, group))
            return attended.transpose(1, 2).reshape(count * piece, config.heads, -1)

        return self._network.head(self._network(x.flatten(0, 1), positions.flatten(), attend)[last])
