"""What the networks remember between calls: the convolutions' last inputs, the flow's pages and the LM's blocks.

Each object here but `PagedCache` serves one forward pass, whose layers call it in their order.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.models.base import Qwen2Config

# Convolutions


class Timing(NamedTuple):
    """Where a signal's positions lie in its utterance."""

    rate: int = 1  # positions for each unit of a `History`'s counts
    delay: int = 0  # positions by which it is late
    extra: int = 0  # positions by which it outlasts the utterance

    def later(self, positions: int) -> "Timing":
        return self._replace(delay=self.delay + positions)


class History:
    """The last inputs of all convolutions, end to end in one vector for each row. Without `saved`, they are zeros."""

    def __init__(self, saved: Tensor | None = None, counts: Tensor | None = None, *, masks: bool = False) -> None:
        """`counts` is [rows, 1]: the next state is taken after so many new positions.

        With two more columns, the utterance's positions before this pass and in all, nothing past the first count is
        wanted. `masks` then silences what lies outside the utterance, which centred convolutions would see.
        """
        self.saved, self.counts, self.masks = saved, counts, masks
        self.kept: list[Tensor] = []  # of the next state, [rows, size] each
        self._used = 0
        self._last_inputs: dict[tuple[int, int], Tensor] = {}
        self._places: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self, size: int) -> Tensor:
        """The next layer's share of `saved`. The caller adds the same share of the next state to `kept`."""
        assert self.saved is not None
        self._used += size
        return self.saved.narrow(1, self._used - size, size)

    def extend(self, x: Tensor, count: int, rate: int = 1) -> Tensor:
        """[rows, new, channels] behind the `count` positions before it."""
        if not count:
            return x
        if self.saved is None or self.counts is None:
            joined = F.pad(x, (0, 0, count, 0))
            self.kept.append(joined[:, -count:].flatten(1))
            return joined
        earlier = self.take(count * x.shape[2]).unflatten(1, (count, -1))
        joined = torch.cat([earlier.to(x.dtype), x], dim=1)
        if (count, rate) not in self._last_inputs:
            self._last_inputs[count, rate] = (self.counts[:, :1] * rate + torch.arange(count, device=x.device))[
                ..., None
            ]
        self.kept.append(
            joined.gather(1, self._last_inputs[count, rate].expand_as(earlier)).flatten(1).to(earlier.dtype)
        )
        return joined

    def delay(self, x: Tensor, count: int, rate: int) -> Tensor:
        return self.extend(x, count, rate).narrow(1, 0, x.shape[1]) if count else x

    def places(self, x: Tensor, rate: int) -> tuple[Tensor, Tensor]:
        """[rows, new, 1]: how far each position of a signal with no delay is past its utterance's start and end."""
        assert self.counts is not None
        if rate not in self._places:
            _, before, length = (self.counts * rate)[:, :, None, None].unbind(1)
            places = before + torch.arange(x.shape[1], device=x.device)[:, None]
            self._places[rate] = places, places - length
        return self._places[rate]

    def silenced(self, x: Tensor, timing: Timing) -> Tensor:
        if not self.masks:
            return x
        past_start, past_end = self.places(x, timing.rate)
        return x * ((past_start >= timing.delay) & (past_end < timing.delay + timing.extra))  # quicker than `where`

    def next_state(self) -> Tensor:
        return torch.cat(self.kept, dim=1)


# The flow's attention. The past always ends on a chunk boundary, so new frames see all of it.


def chunk_mask(past: int, new: int, chunk: int | None, like: Tensor) -> Tensor | None:
    """[new, past + new], true where visible; None when all is. `chunk` is None in whole mode."""
    if chunk is None or new <= chunk:
        return None
    index = torch.arange(new, device=like.device) // chunk
    return F.pad(index[None, :] <= index[:, None], (past, 0), value=True)


def batch_mask(past: int, past_lengths: Tensor, lengths: Tensor, ends: Tensor) -> Tensor:
    """[rows, 1, new, past + new] for rows whose saved and new frames are each padded on the right.

    `ends` gives, for each new frame, the first new frame that it cannot see.
    """
    new = ends.shape[0]
    sees_old = torch.arange(past, device=ends.device) < past_lengths[:, None, None].expand(-1, new, -1)
    sees_new = torch.arange(new, device=ends.device) < torch.minimum(ends, lengths[:, None])[:, :, None]
    return torch.cat([sees_old, sees_new], dim=2)[:, None]


class LayerCache:
    """What a stack of the flow's layers sees of earlier positions. This class has no past; subclasses do."""

    past = 0
    keeps_nothing = True  # it neither has a past nor saves one

    def __init__(self, mask: Tensor | None = None, history: History | None = None) -> None:
        self._mask, self.history = mask, history or History()
        self._mask_by_head: Tensor | None = None

    @property
    def mask(self) -> Tensor | None:
        """Broadcasts to [rows, heads, new, past + new]."""
        return self._mask

    def mask_by_head(self, heads: int) -> Tensor | None:
        """Broadcasts to [rows, 1, heads * new, past + new]."""
        if self._mask_by_head is None and self.mask is not None:
            self._mask_by_head = torch.cat([self.mask] * heads, dim=-2)
        return self._mask_by_head

    def positions(self, x: Tensor) -> Tensor:
        """[rows or 1, new]: where each position of `x` lies, counted from the start of the prompt."""
        return torch.arange(x.shape[1], device=x.device)[None]

    def with_past(self, kv: Tensor) -> Tensor:
        """Save the next layer's [rows, new, width], and return [rows, past + new, width]."""
        return kv


NULL_PAGE = 0  # always zeros: it pads block tables, and is what comes before a first chunk
# A batch's table has these columns, then `past_pages` page numbers, then those of the pages to fill.
CACHED_PAGES, NEW_TOKENS, NEW_PAGES, STEP, LAST_CACHED_PAGE, LAST_NEW_PAGE, TABLE_HEAD = range(7)
_SKEW = 16  # numbers; frames exactly 4 KiB apart would compete for the same few lines of a processor's cache


@dataclass(frozen=True)
class CacheSpec:
    """One stack of layers' share of a page."""

    steps: int  # passes that are each remembered
    branches: int  # rows that a request takes in a batch
    layers: int  # of attention
    positions: int  # in a chunk
    kv_width: int
    history_size: int
    kv_dtype: torch.dtype
    history_dtype: torch.dtype

    @property
    def kv_shape(self) -> tuple[int, ...]:
        return self.steps, self.layers, self.branches, self.positions, self.kv_width

    @property
    def history_shape(self) -> tuple[int, ...]:
        return self.steps, self.branches, self.history_size

    @property
    def page_bytes(self) -> int:
        kv_bytes = math.prod(self.kv_shape) * self.kv_dtype.itemsize
        return kv_bytes + math.prod(self.history_shape) * self.history_dtype.itemsize


class PageSpan(NamedTuple):
    """Where a request stands in the cache, and what a step adds."""

    block_table: tuple[int, ...]  # the pages that are filled, then those to fill, which may be too few for `tokens`
    cached: int
    tokens: int
    step: int = 0  # of the solver; each request of a batch is at its own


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

    kv: Tensor  # [pages, steps, layers, branches, positions, width]
    histories: Tensor  # [pages, steps, branches, size]
    table: Tensor  # [requests, columns]
    per_token: int  # positions
    shape: BatchShape


class PagedCache:
    """What the flow remembers of finished chunks, a page for each. They count from 1; the engine hands them out."""

    def __init__(self, specs: Mapping[str, CacheSpec], chunk_tokens: int, pages: int, like: Tensor) -> None:
        self.pages, self._specs, self._chunk_tokens = pages, specs, chunk_tokens
        self.page_bytes = sum(spec.page_bytes for spec in specs.values())
        self.resident: set[int] = set()  # the pages whose memory could be given back
        self._kv = {name: self._allocate(spec.kv_shape, spec.kv_dtype, like) for name, spec in specs.items()}
        self._histories = {
            name: self._allocate(spec.history_shape, spec.history_dtype, like) for name, spec in specs.items()
        }

    def _allocate(self, page_shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
        tensor = like.new_empty((1 + self.pages, *page_shape), dtype=dtype)
        tensor[NULL_PAGE] = 0
        return tensor

    def give_back(self, page: int) -> None:
        """Return a free page's memory to the system, where that can be done."""
        self.resident.discard(page)

    def table(self, spans: Sequence[PageSpan], shape: BatchShape) -> Tensor:
        """All that a step needs to know of these requests."""
        columns = TABLE_HEAD + shape.past_pages + math.ceil(shape.tokens / self._chunk_tokens)
        table = np.full((shape.requests, columns), NULL_PAGE, np.int64)
        table[:, NEW_TOKENS] = 1  # a row of padding attends to itself
        for row, (pages, cached, tokens, step) in zip(table, spans, strict=False):
            old, new = pages[:cached], pages[cached:]
            last_pages = (NULL_PAGE, *old)[-1], (NULL_PAGE, *new)[-1]
            row[: TABLE_HEAD + cached] = cached, tokens, len(new), step, *last_pages, *old
            row[TABLE_HEAD + shape.past_pages :][: len(new)] = new
        return torch.from_numpy(table)

    def place(self, stack: str, table: Tensor, shape: BatchShape) -> BatchPlace:
        per_token = self._specs[stack].positions // self._chunk_tokens
        return BatchPlace(self._kv[stack], self._histories[stack], table, per_token, shape)


class CacheBatch(LayerCache):
    """One stack's pages in one pass over a batch. A row is its past, then its new positions, each padded on the right.

    Whatever the number of requests and pages, reading a layer is one operation and writing it another. All is worked
    out from the table with tensor operations, so that the pass can be captured. Both go by slot: the number of a
    position's vector among all in the cache, for the first layer of its row's step.
    """

    def __init__(self, place: BatchPlace) -> None:
        self.place, self._shape, self._layer = place, place.shape, -1
        self._vectors, shape = place.kv.flatten(0, -2), place.shape
        _, _, self._layers, self._branches, self._page, _ = place.kv.shape
        self.rows, self.new = self._branches * shape.requests, shape.tokens * place.per_token
        self.past, self._layer_slots = shape.past_pages * self._page, self._branches * self._page
        self.keeps_nothing = not (self.past or shape.keeps_any)
        self.kept_lengths = self._by_row(NEW_PAGES, self._page)
        self.saved = place.histories[place.table[:, LAST_CACHED_PAGE], place.table[:, STEP]].flatten(0, 1)
        super().__init__(None, History(self.saved, self.kept_lengths[:, None]))

    def _by_row(self, column: int, factor: int) -> Tensor:
        return (self.place.table[:, column, None].expand(-1, self._branches) * factor).flatten()

    @cached_property
    def past_lengths(self) -> Tensor:
        return self._by_row(CACHED_PAGES, self._page)

    @cached_property
    def lengths(self) -> Tensor:
        return self._by_row(NEW_TOKENS, self.place.per_token)

    def save_history(self, state: Tensor) -> None:
        """With the last page that each request fills. Those that fill none write zeros over the null page's."""
        if self._shape.keeps_any:
            _, histories, table, *_ = self.place
            pages, by_request = table[:, LAST_NEW_PAGE], state.unflatten(0, (-1, self._branches))
            histories[pages, table[:, STEP]] = torch.where(pages[:, None, None] > 0, by_request, 0)

    def next_layer(self) -> int:
        self._layer += 1
        return self._layer

    @cached_property
    def chunk_ends(self) -> Tensor:
        size = self._page if self._shape.chunked else self.new
        return (torch.arange(self.new, device=self.saved.device) // size + 1) * size

    @cached_property
    def mask(self) -> Tensor | None:
        if self._shape.is_ragged:
            return batch_mask(self.past, self.past_lengths, self.lengths, self.chunk_ends)
        return chunk_mask(self.past, self.new, self._page if self._shape.chunked else None, self.saved)

    def positions(self, x: Tensor) -> Tensor:
        return self.past_lengths[:, None] + super().positions(x)

    @cached_property
    def _slots(self) -> Tensor:
        """[rows, past + new]"""
        kv, _, table, *_ = self.place
        within = torch.arange(self._layer_slots, device=kv.device).view(self._branches, 1, self._page)
        first = (table[:, TABLE_HEAD:] * kv.shape[1] + table[:, STEP, None]) * (self._layers * self._layer_slots)
        return (first[:, None, :, None] + within).flatten(2)[..., : self.past + self.new].flatten(0, 1)

    @cached_property
    def _is_kept(self) -> Tensor:
        return (torch.arange(self.new, device=self.saved.device) < self.kept_lengths[:, None]).flatten()

    @cached_property
    def _new_slots(self) -> Tensor:
        return self._slots[:, self.past :].flatten()

    def _write(self, layer_offsets: Tensor | int, new: Tensor) -> None:
        """`new` is [(layers,) rows * new, width]."""
        slots = self._new_slots
        if self._shape.is_padded:  # as many writes each time: what is not kept goes to the null page, as zeros
            new = torch.where(self._is_kept[:, None], new, 0)
        elif not self._shape.keeps_all:  # so that the null page takes no memory
            slots, new = slots[self._is_kept], new[..., self._is_kept, :]
        if isinstance(layer_offsets, int):
            self._vectors[layer_offsets:].index_copy_(0, slots, new)
        else:
            self._vectors.index_copy_(0, (layer_offsets + slots).flatten(), new.flatten(0, 1))

    # A layer at a time

    @cached_property
    def _scratch(self) -> tuple[Tensor, Tensor]:
        """Room for one layer's rows, and the slots that fill it."""
        slots, width = self._slots.flatten(), self._vectors.shape[1]
        return self._vectors.new_empty(len(slots), width + _SKEW * (not self._shape.is_padded))[:, :width], slots

    def with_past(self, kv: Tensor) -> Tensor:
        """The result is valid until the next call."""
        offset = self.next_layer() * self._layer_slots
        if self._shape.keeps_any:
            self._write(offset, kv.flatten(0, 1))
        if not self.past:
            return kv
        scratch, slots = self._scratch
        whole = torch.index_select(self._vectors[offset:], 0, slots, out=scratch).unflatten(0, (self.rows, -1))
        if not self._shape.keeps_all:
            whole[:, self.past :] = kv
        return whole

    # All layers at once

    @cached_property
    def _layer_offsets(self) -> Tensor:
        return torch.arange(self._layers, device=self.saved.device)[:, None] * self._layer_slots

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


# The LM's attention

BLOCK_TOKENS = 128  # block 0 is nobody's: it pads block tables, and takes what padding writes


class LmCache:
    """This class has no past: each row is a whole sequence."""

    def __init__(self, config: Qwen2Config, rotations: Tensor, positions: Tensor) -> None:
        """`rotations` is a `rotation_table`, and `positions` is [rows or 1, tokens]."""
        self.config, self.rotations, self.positions = config, rotations, positions

    @cached_property
    def rotation(self) -> Sequence[Tensor]:
        """Cosines and signed sines, each [rows, tokens, 1, head size]."""
        return self.rotations[:, self.positions, None].unbind()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [rows, tokens, heads, head size]."""
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)


class LmBlocks(LmCache):
    def __init__(
        self, config: Qwen2Config, rotations: Tensor, positions: Tensor, kv: Tensor, table: Tensor, length: int
    ) -> None:
        """`kv` is [layers, slots, keys then values by head, head size]. No position reaches `length`."""
        super().__init__(config, rotations, positions)
        self.kv, self.table, self._length = kv, table, length

    def slots(self, positions: Tensor) -> Tensor:
        return self.table.gather(1, positions // BLOCK_TOKENS) * BLOCK_TOKENS + positions % BLOCK_TOKENS

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor, Tensor]:
        """The slots to write, those to read, and the mask as a bias."""
        seen, group = torch.arange(self._length, device=self.kv.device), self.config.heads // self.config.kv_heads
        # A slot that is not written yet may hold a NaN, which no mask removes. So the first is read in its place.
        read = self.slots(torch.where(seen <= self.positions[:, -1:], seen, 0))
        bias = torch.where(seen <= self.positions[:, :, None], 0.0, -math.inf).to(self.kv.dtype)
        return self.slots(self.positions).flatten(), read, bias.repeat_interleave(group, dim=1)[:, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (rows, tokens, _, size), (written, read, bias) = query.shape, self._layout
        kv = self.kv[layer].index_copy_(0, written, torch.cat([key, value], dim=2).flatten(0, 1))
        key, value = kv.index_select(0, read.flatten()).unflatten(0, read.shape).transpose(1, 2).chunk(2, dim=1)
        # The heads that share their keys are further rows of queries.
        folded = query.reshape(rows, tokens, self.config.kv_heads, -1, size).transpose(1, 2).flatten(2, 3)
        attended = F.scaled_dot_product_attention(folded, key, value, bias)
        return attended.unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2, 3)
