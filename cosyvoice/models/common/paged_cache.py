"""What the flow remembers of finished chunks, in pages of one chunk each, and how a batch reads and extends it."""

import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cosyvoice.models.common.attention import LayerCache, batch_mask, chunk_ends, chunk_mask
from cosyvoice.models.common.ops import TABLE_HEAD, Ops, PagedLayer

NULL_PAGE = 0  # always zeros: it pads block tables, and is what comes before a first chunk
_TOUCH_EVERY_BYTES = 1024  # under a page of memory, so that PyTorch finds enough elements to share out
_CACHE_SKEW = 16  # numbers; frames exactly 4 KiB apart would compete for the same few lines of the CPU's cache


@dataclass(frozen=True)
class CacheSpec:
    """One stack of layers' share of a page."""

    steps: int  # passes that are each remembered
    branches: int  # rows that a request takes in a batch
    layers: int  # of attention
    positions: int  # in a chunk
    kv_width: int
    conv_positions: int  # of the causal convolutions' last inputs, which lie side by side
    conv_width: int
    kv_dtype: torch.dtype = torch.float32

    @property
    def kv_shape(self) -> tuple[int, ...]:
        return self.steps, self.layers, self.branches, self.positions, self.kv_width

    @property
    def conv_shape(self) -> tuple[int, ...]:
        return self.steps, self.branches, self.conv_positions, self.conv_width

    @property
    def page_bytes(self) -> int:
        return math.prod(self.kv_shape) * self.kv_dtype.itemsize + math.prod(self.conv_shape) * 4


class PageSpan(NamedTuple):
    """Where a request stands in the cache, and what a step adds."""

    block_table: tuple[int, ...]  # the pages that are filled, then those to fill, which may be too few for `tokens`
    cached: int
    tokens: int


@dataclass(frozen=True)
class BatchShape:
    """All of a batch that decides which operations run. The defaults suit any requests that fit."""

    requests: int
    past_pages: int
    tokens: int
    chunked: bool
    is_padded: bool = True
    is_ragged: bool = True
    keeps_any: bool = True
    keeps_all: bool = False

    @classmethod
    def exact(cls, spans: Sequence[PageSpan], chunk_tokens: int, chunked: bool) -> "BatchShape":
        past_pages, tokens = max(span.cached for span in spans), max(span.tokens for span in spans)
        is_ragged = any((span.cached, span.tokens) != (past_pages, tokens) for span in spans)
        kept = [(len(span.block_table) - span.cached) * chunk_tokens for span in spans]
        return cls(len(spans), past_pages, tokens, chunked, False, is_ragged, max(kept) > 0, min(kept) == tokens)


class BatchPlace(NamedTuple):
    """Where one pass of a stack over a batch reads and writes."""

    first_layer: PagedLayer
    conv: Tensor  # [pages, steps, branches, positions, width]
    shape: BatchShape


class PagedCache:
    """The pages, numbered from 1. Who owns which is the engine's business."""

    def __init__(self, specs: Mapping[str, CacheSpec], chunk_tokens: int, pages: int, device: torch.device) -> None:
        self.pages, self._specs, self._chunk_tokens = pages, specs, chunk_tokens
        self.page_bytes = sum(spec.page_bytes for spec in specs.values())
        self.resident: set[int] = set()  # on a CPU, the pages that take memory
        self._mappings: list[tuple[mmap.mmap, Tensor]] = []
        self._kv = {name: self._allocate(spec.kv_shape, spec.kv_dtype, device) for name, spec in specs.items()}
        self._conv = {name: self._allocate(spec.conv_shape, torch.float32, device) for name, spec in specs.items()}

    def _allocate(self, page_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        shape = (1 + self.pages, *page_shape)
        if device.type != "cpu" or not math.prod(shape):
            tensor = torch.empty(shape, dtype=dtype, device=device)
            tensor[NULL_PAGE] = 0
            return tensor
        # The system backs a private mapping as it is first written, and can take any part of it back.
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # which makes the first write several times as fast
        self._mappings.append((memory, torch.frombuffer(memory, dtype=dtype).view(shape)))
        return self._mappings[-1][1]

    def table(self, spans: Sequence[PageSpan], shape: BatchShape) -> Tensor:
        """All that a step needs to know of these requests, on the host: see `PagedLayer.table`."""
        self._fault_in(page for span in spans for page in span.block_table[span.cached :])
        table = np.full(
            (shape.requests, TABLE_HEAD + shape.past_pages + -(-shape.tokens // self._chunk_tokens)),
            NULL_PAGE,
            np.int64,
        )
        table[:, 1] = 1  # a row of padding attends to itself
        for row, (pages, cached, tokens) in zip(table, spans, strict=False):
            row[: TABLE_HEAD + cached] = cached, tokens, len(pages) - cached, *pages[:cached]
            row[TABLE_HEAD + shape.past_pages :][: len(pages) - cached] = pages[cached:]
        return torch.from_numpy(table)

    def place(self, stack: str, table: Tensor, shape: BatchShape, step: Tensor) -> BatchPlace:
        kv, per_token = self._kv[stack], self._specs[stack].positions // self._chunk_tokens
        layer = PagedLayer(kv, step, 0, table, shape.past_pages, per_token, shape.chunked)
        return BatchPlace(layer, self._conv[stack], shape)

    def _fault_in(self, pages: Iterable[int]) -> None:
        """On all cores at once. Left to the solver, one core would do it while the others wait."""
        for page in set(pages) - self.resident:
            self.resident.add(page)
            for _, tensor in self._mappings:
                tensor[page].view(-1)[:: _TOUCH_EVERY_BYTES // tensor.itemsize].zero_()

    def give_back(self, page: int) -> None:
        """Return a free page's memory to the system, where that can be done."""
        self.resident.discard(page)
        for memory, tensor in self._mappings:
            size = tensor[page].nbytes
            start = -(-page * size // mmap.PAGESIZE) * mmap.PAGESIZE
            length = ((page + 1) * size - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if length > 0:
                with suppress(AttributeError, OSError):
                    memory.madvise(mmap.MADV_DONTNEED, start, length)


class CacheBatch(LayerCache):
    """One stack's pages in one pass over a batch. A row is its past, then its new positions, each padded on the right.

    Whatever the number of requests and pages, reading a layer is one operation and writing it another. All is worked
    out on the device from the table, so that the pass can be captured. Both go by slot: the number of a position's
    vector among all in the cache, for this step's first layer.
    """

    def __init__(self, where: BatchPlace, ops: Ops) -> None:
        place, conv, shape = where
        self._place, self._conv, self._shape, self._layer = place, conv, shape, -1
        self._vectors, self.ops, self.dtype = place.kv.flatten(0, -2), ops, place.kv.dtype
        _, _, self._layers, self._branches, self._page, _ = place.kv.shape
        self.rows, self.new = self._branches * shape.requests, shape.tokens * place.per_token
        self.past, self._layer_slots = shape.past_pages * self._page, self._branches * self._page
        self._counts, pages = place.table[:, :TABLE_HEAD], place.table[:, TABLE_HEAD:]
        self._old_pages, self._new_pages = pages[:, : shape.past_pages], pages[:, shape.past_pages :]
        by_row = self._counts[:, None].expand(-1, self._branches, -1).flatten(0, 1)
        self.past_lengths, self.kept_lengths = by_row[:, 0] * self._page, by_row[:, 2] * self._page
        self.lengths = by_row[:, 1] * place.per_token
        # With no past, this reads the table's first column, which is then zero too.
        last_pages = place.table.gather(1, (self._counts[:, :1] > 0) * (self._counts[:, :1] + TABLE_HEAD - 1))[:, 0]
        self.conv_state = conv[last_pages, place.step].flatten(0, 1)
        super().__init__(None, self.conv_state, self.kept_lengths)

    def save_conv_state(self, state: Tensor) -> None:
        """With the last page that each request fills. Those that fill none write zeros over the null page's."""
        if self._shape.keeps_any:
            kept = self._counts[:, 2:]
            pages = self._new_pages.gather(1, (kept - 1).clamp(min=0))[:, 0]
            by_request = state.unflatten(0, (-1, self._branches))
            self._conv[pages, self._place.step] = torch.where(kept[:, :, None, None] > 0, by_request, 0)

    @cached_property
    def chunk_ends(self) -> Tensor:
        return chunk_ends(self.new, self._page if self._shape.chunked else None, self._conv.device)

    @cached_property
    def mask(self) -> Tensor | None:
        if self._shape.is_ragged:
            return batch_mask(self.past, self.past_lengths, self.lengths, self.chunk_ends)
        return chunk_mask(self.past, self.new, self._page if self._shape.chunked else None, self._conv.device)

    def positions(self, x: Tensor) -> Tensor:
        return self.past_lengths[:, None] + super().positions(x)

    @cached_property
    def _slots(self) -> Tensor:
        """[rows, past + new]"""
        kv, step, _, table, *_ = self._place
        within = torch.arange(self._layer_slots, device=kv.device).view(self._branches, 1, self._page)
        first = (table[:, TABLE_HEAD:] * kv.shape[1] + step) * (self._layers * self._layer_slots)
        return (first[:, None, :, None] + within).flatten(2)[..., : self.past + self.new].flatten(0, 1)

    @cached_property
    def _is_kept(self) -> Tensor:
        return (torch.arange(self.new, device=self._conv.device) < self.kept_lengths[:, None]).flatten()

    @cached_property
    def _new_slots(self) -> Tensor:
        return self._slots[:, self.past :].flatten()

    def _write(self, layer_offsets: Tensor | int, new: Tensor) -> None:
        """`new` is [(layers,) rows * new, width]."""
        slots = self._new_slots
        if self._shape.is_padded:  # as many writes each time: what is not kept goes to the null page, as zeros
            new = torch.where(self._is_kept[:, None], new, 0)
        elif not self._shape.keeps_all:  # on a CPU, that would give the null page memory
            slots, new = slots[self._is_kept], new[..., self._is_kept, :]
        if isinstance(layer_offsets, int):
            self._vectors[layer_offsets:].index_copy_(0, slots, new)
        else:
            self._vectors.index_copy_(0, (layer_offsets + slots).flatten(), new.flatten(0, 1))

    # A layer at a time

    @cached_property
    def _scratch(self) -> tuple[Tensor, Tensor]:
        """Room for one layer's rows, small enough to stay in a CPU's cache, and the slots that fill it."""
        slots, width = self._slots.flatten(), self._vectors.shape[1]
        return self._vectors.new_empty(len(slots), width + _CACHE_SKEW * slots.is_cpu)[:, :width], slots

    def with_past(self, kv: Tensor) -> Tensor:
        """The result is valid until the next call."""
        self._layer += 1
        offset = self._layer * self._layer_slots
        if self._shape.keeps_any:
            self._write(offset, kv.flatten(0, 1))
        if not self.past:
            return kv
        scratch, slots = self._scratch
        whole = torch.index_select(self._vectors[offset:], 0, slots, out=scratch).unflatten(0, (self.rows, -1))
        if not self._shape.keeps_all:
            whole[:, self.past :] = kv
        return whole

    def self_attention(self, query: Tensor, kv: Tensor, scale: float, large_scores: bool = False) -> Tensor:
        if not self.ops.reads_pages:
            return super().self_attention(query, kv, scale, large_scores)
        self._layer += 1
        return self.ops.paged_attention(query, kv, self._place._replace(layer=self._layer), scale)

    # All layers at once, for executors

    @cached_property
    def _layer_offsets(self) -> Tensor:
        return torch.arange(self._layers, device=self._conv.device)[:, None] * self._layer_slots

    def gather(self, out: Tensor) -> None:
        """Fill `out`, which is [layers, rows, past, width]. With no past, it is all padding."""
        if self.past:
            slots = self._layer_offsets + self._slots[:, : self.past].flatten()
            torch.index_select(self._vectors, 0, slots.flatten(), out=out.flatten(0, 2))
        else:
            out.zero_()

    def scatter(self, new: Tensor) -> None:
        """Save from `new`, which is [layers, rows, new, width]."""
        if self._shape.keeps_any:
            self._write(self._layer_offsets, new.flatten(1, 2))
