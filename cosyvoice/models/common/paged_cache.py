"""What the flow remembers of finished chunks, in pages of one chunk each, and how a batch reads and extends it."""

import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from cosyvoice.models.common.attention import LayerCache, batch_mask, chunk_ends, chunk_mask

NULL_PAGE = 0  # all zeros, and never written: it pads block tables, and is what comes before a first chunk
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

    def batch(self, spans: Sequence[PageSpan], *, chunked: bool) -> dict[str, "CacheBatch"]:
        """Each stack's view of these requests."""
        self._fault_in(page for span in spans for page in span.block_table[span.cached :])
        return {
            name: CacheBatch(self._kv[name], self._conv[name], spans, spec.positions // self._chunk_tokens, chunked)
            for name, spec in self._specs.items()
        }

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


class CacheBatch:
    """One stack's pages as a batch sees them. A row is its past, then its new positions, each padded on the right.

    Whatever the number of requests and pages, reading is one operation and writing another. Both go by slot: the
    number of a position's vector among all of them, in the first layer of the first step.
    """

    def __init__(self, kv: Tensor, conv: Tensor, spans: Sequence[PageSpan], per_token: int, chunked: bool) -> None:
        self._kv, self._vectors, self._conv = kv, kv.flatten(0, -2), conv
        _, _, self.layers, self._branches, self._page, _ = kv.shape
        self._old_pages = [span.block_table[: span.cached] for span in spans]
        self._new_pages = [span.block_table[span.cached :] for span in spans]
        lengths, pasts = [span.tokens * per_token for span in spans], [span.cached * self._page for span in spans]
        kept = [len(pages) * self._page for pages in self._new_pages]
        self.rows, self.past, self.new = self._branches * len(spans), max(pasts), max(lengths)
        self.is_ragged = min(pasts) != self.past or min(lengths) != self.new
        self.chunk = self._page if chunked else None
        self._keeps_any, self._keeps_all = max(kept) > 0, min(kept) == self.new
        by_row = torch.tensor([pasts, lengths, kept]).repeat_interleave(self._branches, dim=1)
        self.past_lengths, self.lengths, self.kept_lengths = by_row.to(kv.device)
        self.chunk_ends = chunk_ends(self.new, self.chunk, kv.device)
        self._graph_slots: dict[tuple[int, int], Tensor] = {}

        self._new_slots = self._slots(self._new_pages, self.new)  # [rows, new]
        kept_rows, kept_positions = (torch.arange(self.new) < by_row[2, :, None]).nonzero(as_tuple=True)
        self._kept = kept_rows.to(kv.device), kept_positions.to(kv.device)
        self._kept_slots = self._new_slots[self._kept]
        last_pages = [pages[-1] if pages else NULL_PAGE for pages in self._old_pages]
        # [steps, rows, positions, width]. Each step reads its own, then replaces it.
        self.conv_state = conv[last_pages].transpose(0, 1).flatten(1, 2)

    def _slots(self, tables: Sequence[Sequence[int]], positions: int) -> Tensor:
        """[rows, positions]"""
        width = -(-positions // self._page)
        table = torch.tensor([[*pages, *[NULL_PAGE] * (width - len(pages))] for pages in tables], dtype=torch.long)
        within = torch.arange(self._branches * self._page).view(self._branches, 1, self._page)
        slots = table[:, None, :, None] * math.prod(self._kv.shape[1:-1]) + within
        return slots.flatten(2)[..., :positions].flatten(0, 1).to(self._kv.device)

    def _from(self, step: int, layer: int) -> Tensor:
        return self._vectors[(step * self.layers + layer) * self._branches * self._page :]

    @cached_property
    def mask(self) -> Tensor | None:
        if not self.is_ragged:
            return chunk_mask(self.past, self.new, self.chunk, self._kv.device)
        return batch_mask(self.past, self.past_lengths, self.lengths, self.chunk_ends)

    def commit(self) -> None:
        """Save the convolutions' state with the last page that each request has filled."""
        if keepers := [index for index, pages in enumerate(self._new_pages) if pages]:
            by_request = self.conv_state.unflatten(1, (-1, self._branches)).transpose(0, 1)
            self._conv[[self._new_pages[index][-1] for index in keepers]] = by_request[keepers]

    # A layer at a time, for eager PyTorch

    def layer_cache(self, step: int) -> LayerCache:
        return _PagedLayerCache(self, step)

    @cached_property
    def _scratch(self) -> tuple[Tensor, Tensor]:
        """Room for one layer's rows, small enough to stay in the CPU's cache, and the slots that fill it."""
        slots = torch.cat([self._slots(self._old_pages, self.past), self._new_slots], dim=1).flatten()
        return self._kv.new_empty(len(slots), self._kv.shape[-1] + _CACHE_SKEW)[:, :-_CACHE_SKEW], slots

    def extend(self, step: int, layer: int, new: Tensor) -> Tensor:
        """Save [rows, new, width], and return it behind the past. That is valid until the next call."""
        vectors = self._from(step, layer)
        if self._keeps_any:
            vectors.index_copy_(0, self._kept_slots, new.flatten(0, 1) if self._keeps_all else new[self._kept])
        if not self.past:
            return new
        scratch, slots = self._scratch
        whole = torch.index_select(vectors, 0, slots, out=scratch).unflatten(0, (self.rows, -1))
        if not self._keeps_all:
            whole[:, self.past :] = new
        return whole

    # All layers at once, for graphs, whose tensors may be larger than the batch

    @cached_property
    def _layer_offsets(self) -> Tensor:
        return torch.arange(self.layers, device=self._kv.device)[:, None] * (self._branches * self._page)

    def gather(self, step: int, out: Tensor) -> None:
        """Fill all of `out`, which is [layers, rows, past, width]."""
        _, rows, past, _ = out.shape
        if (rows, past) not in self._graph_slots:
            tables = [*self._old_pages, *[()] * ((rows - self.rows) // self._branches)]
            self._graph_slots[rows, past] = (self._layer_offsets + self._slots(tables, past).flatten()).flatten()
        torch.index_select(self._from(step, 0), 0, self._graph_slots[rows, past], out=out.flatten(0, 2))

    def scatter(self, step: int, new: Tensor) -> None:
        """Save from `new`, which is [layers, rows, new, width]."""
        if self._keeps_any:
            is_exact = self._keeps_all and new.shape[1:3] == (self.rows, self.new)
            kept = new if is_exact else new[:, self._kept[0], self._kept[1]]
            slots = (self._layer_offsets + self._kept_slots).flatten()
            self._from(step, 0).index_copy_(0, slots, kept.flatten(0, -2))


class _PagedLayerCache(LayerCache):
    def __init__(self, batch: CacheBatch, step: int) -> None:
        super().__init__(batch.mask, batch.past, batch.past_lengths, batch.conv_state[step], batch.kept_lengths)
        self._batch, self._step, self._layer = batch, step, -1

    def with_past(self, kv: Tensor) -> Tensor:
        self._layer += 1
        return self._batch.extend(self._step, self._layer, kv)
