"""The LM on PyTorch, over one preallocated cache of blocks. A pass draws its tokens too, so a GPU replays it as one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.models.base import CONTEXT_LENGTH, Family
from cosyvoice.models.cache import BLOCK_TOKENS, LmBlocks
from cosyvoice.models.layers import cast_matmuls
from cosyvoice.models.ops import Ops
from cosyvoice.models.qwen2 import Decoder, Embedding, rotation_table
from cosyvoice.models.sampling import PLAN_COLUMNS, SamplingParams
from cosyvoice.runners import cuda_graphs
from cosyvoice.runners.cuda_graphs import ROWS, CudaGraphs, rounded_up
from cosyvoice.runners.device import finish_work
from cosyvoice.runners.precision import pack_matmuls

TOKENS_PER_SLOT = 2048  # of cache: a 30 s prompt, its transcript and 40 s of speech; longer ones borrow from shorter
PREFILL_TOKENS = 256  # the most of a prompt that one step reads
_TOKENS_PER_REPLAY = 4  # a visit to the host costs about as much as a token
_PROMPT_TOKENS = (16, 64, 128, 192, PREFILL_TOKENS)
_FUSED_ROWS = (1, 16, 64)  # the kernels' tiles have 16 rows or more, and 32 rows took longer than 64
_POSITIONS = CONTEXT_LENGTH + PREFILL_TOKENS  # padding may run past the context's end
_LENGTHS = (256, 512, 1024, 2048, 4096, _POSITIONS)


class Row(NamedTuple):
    """What one pass does for one request."""

    ids: Sequence[int]  # to read now
    start: int  # the position of the first
    block_table: Sequence[int]  # tokens that are drawn past its end mean nothing
    sampling: SamplingParams
    drawn: Sequence[int]


class _Shape(NamedTuple):
    rows: int
    tokens: int  # that each row reads
    length: int  # that no position reaches
    steps: int


class LmRunner:
    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype, slots: int) -> None:
        self.spec, self.device, self.dtype, self.slots = family.lm, device, dtype, slots
        self.name, config, weights = f"PyTorch, {dtype}", family.lm.backbone, WeightFile(family.folder.lm)
        self._load(weights)
        self._embedding = Embedding(weights.build(self.spec.embedding_tables))
        self._table: Tensor | None = None  # the same on the device, for passes that read their own tokens back
        self._rotations = rotation_table(config, _POSITIONS).to(device)
        self.blocks = max(slots * TOKENS_PER_SLOT, CONTEXT_LENGTH) // BLOCK_TOKENS  # numbered from 1
        shape = config.layers, (1 + self.blocks) * BLOCK_TOKENS, 2 * config.kv_heads, config.head_size
        self._kv = torch.empty(shape, dtype=dtype, device=device)  # a CPU takes the memory as it is first written
        self.use(Ops(), None)

    def _load(self, weights: WeightFile) -> None:
        cast_matmuls(network := weights.build(partial(Decoder, spec=self.spec)), self.dtype)
        self._network = network.to(self.device)

    def pack(self) -> None:
        """For plain `Ops` on a CPU."""
        pack_matmuls(self._network)

    def use(self, ops: Ops, graphs: CudaGraphs | None) -> None:
        """With `graphs`, passes are padded to a few shapes, and each draws several tokens."""
        self.ops, self.graphs, self.steps = ops, graphs, _TOKENS_PER_REPLAY if graphs else 1
        if graphs and self._table is None:
            self._table = torch.cat([table.to(self.device, self.dtype) for table in self._embedding.tables])
        finish_work(self.device)  # its worker reads all this on another stream

    def copy_block(self, source: int, target: int) -> None:
        blocks = self._kv.unflatten(1, (-1, BLOCK_TOKENS))
        blocks[:, target] = blocks[:, source]

    def warm_up(self) -> None:
        """Capture the usual shapes, the largest first."""
        sampling, seen = SamplingParams(0, 1, 1), set[_Shape]()
        for start in [length - PREFILL_TOKENS for length in _LENGTHS if length <= TOKENS_PER_SLOT // 2][::-1]:
            prompts = [[Row([0] * tokens, start, (), sampling, ())] for tokens in _PROMPT_TOKENS]
            decoding = [[Row([0], start, (), sampling, ())] * rows for rows in ROWS if rows <= self.slots]
            for rows in [*prompts[::-1], *decoding[::-1]]:
                if (shape := self._shape(rows)) not in seen:
                    seen.add(shape)
                    self.step(rows)

    def step(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """Return the tokens drawn, [rows, steps], and their logits, [rows, steps, outputs], on the device.

        If any row reads more than one id, there is one step.
        """
        shape, window = self._shape(rows), self.spec.sampling.window
        blocks = math.ceil(shape.length / BLOCK_TOKENS)
        facts = np.zeros((shape.rows, shape.tokens + 2 + window + blocks), np.int64)
        plans = np.zeros((shape.steps, shape.rows, PLAN_COLUMNS), np.float32)
        for index, (ids, start, block_table, sampling, drawn) in enumerate(rows):
            known = [start, len(ids) - 1, *sampling.window(drawn, window), *block_table[:blocks]]
            facts[index, : len(ids)], facts[index, shape.tokens :][: len(known)] = ids, known
            plan = sampling.plan[len(drawn) : len(drawn) + shape.steps]
            plans[: len(plan), index] = plan
        inputs = [torch.from_numpy(facts), torch.from_numpy(plans)]
        if not self.graphs:
            inputs.append(self._embedding(inputs[0][:, : shape.tokens]))
        tokens, logits = cuda_graphs.run(self.graphs, shape, partial(self._passes, shape), inputs, self.device)
        return tokens[: len(rows)], logits[: len(rows)]

    def _shape(self, rows: Sequence[Row]) -> _Shape:
        tokens, start = max(len(row.ids) for row in rows), max(row.start for row in rows)
        if not self.graphs:
            return _Shape(len(rows), tokens, start + tokens, 1)
        tokens, steps = (1, self.steps) if tokens == 1 else (rounded_up(tokens, _PROMPT_TOKENS), 1)
        if self.ops.reads_blocks(self.spec.backbone):
            return _Shape(min(rounded_up(len(rows), _FUSED_ROWS), self.slots), tokens, _POSITIONS, steps)
        return _Shape(rounded_up(len(rows), ROWS), tokens, rounded_up(start + tokens + steps - 1, _LENGTHS), steps)

    def _passes(self, shape: _Shape, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        (facts, plans, *embedded), spec = inputs, self.spec
        ids, start, last, recent, table = facts.tensor_split(
            [*np.cumsum([shape.tokens, 1, 1, spec.sampling.window]).tolist()], dim=1
        )
        positions = start + torch.arange(shape.tokens, device=self.device)
        rows_last = None
        if shape.tokens > 1:
            rows_last = last[:, 0] + torch.arange(0, shape.rows * shape.tokens, shape.tokens, device=self.device)
        drawn, logits = [], []
        for step in range(shape.steps):
            if step:
                recent, positions = torch.cat([recent[:, 1:], ids], dim=1), positions + 1
            h = embedded[0] if embedded or self._table is None else self._table[ids]
            blocks = LmBlocks(spec.backbone, self._rotations, positions, self._kv, table, shape.length)
            logits.append(self._logits(h, blocks, rows_last))
            ids = self.ops.sample(logits[-1], recent, plans[step], spec.sampling, spec.speech_vocab)[:, None]
            drawn.append(ids)
        return torch.cat(drawn, dim=1), torch.stack(logits, dim=1)

    def _logits(self, h: Tensor, blocks: LmBlocks, last: Tensor | None) -> Tensor:
        """As `Decoder`, which also writes the new keys and values to the blocks."""
        return self._network(h, self.ops, blocks, last)
