"""`Ops` as Triton kernels: one for each run of small operations, and attention that reads the pages where they lie."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cosyvoice.models.common.ops import TABLE_HEAD, Ops, PagedLayer

TILE = 1024  # numbers for each program of the elementwise kernels


class TritonOps(Ops):
    reads_pages = True

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        kernel[grid](*arguments, **constants)

    def norm(
        self,
        h: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        dtype: torch.dtype,
        *,
        delta: Tensor | None = None,
        gate: Tensor | None = None,
        mish_plus: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        h, width = h.contiguous(), h.shape[-1]
        total, normed = h if delta is None else torch.empty_like(h), torch.empty_like(h, dtype=dtype)
        rows, (tile_rows, block) = h.numel() // width, _tile(width)
        optional = [h if part is None else part.contiguous() for part in (delta, gate, mish_plus)]
        self.launch(
            _norm,
            (triton.cdiv(rows, tile_rows),),
            *(h, weight, bias, *optional, total, normed, rows, eps),
            HAS_DELTA=delta is not None,
            HAS_GATE=gate is not None,
            HAS_MISH=mish_plus is not None,
            PLUS_STRIDE=0 if mish_plus is None or mish_plus.numel() == width else width,
            WIDTH=width,
            ROWS=tile_rows,
            BLOCK=block,
        )
        return total, normed

    def taps(self, x: Tensor, state: Tensor, last_inputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        (rows, new, channels), before = x.shape, state.shape[1]
        taps, next_state = x.new_empty(rows, new, (before + 1) * channels, dtype=dtype), state.new_empty(state.shape)
        positions, block = _tile(channels)
        self.launch(
            _taps,
            (triton.cdiv(before + new, positions), rows),
            *(x.contiguous(), state, last_inputs.contiguous(), taps, next_state, new, *state.stride()[:2]),
            BEFORE=before,
            CHANNELS=channels,
            POSITIONS=positions,
            BLOCK=block,
        )
        return taps, next_state

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, rows, (tile_rows, block) = x.contiguous(), x.shape[0] * x.shape[1], _tile(cos.shape[2])
        cos, sin = (part.expand(len(x), -1, -1).contiguous() for part in (cos, sin))
        sizes = {"WIDTH": x.shape[2], "PAIRS": cos.shape[2], "ROWS": tile_rows, "BLOCK": block}
        self.launch(_rotate, (triton.cdiv(rows, tile_rows),), x, cos, sin, rows, **sizes)
        return x

    def snake(self, x: Tensor, alpha: Tensor, reciprocal: Tensor, valid: Tensor | None, dtype: torch.dtype) -> Tensor:
        x, (_, channels, length) = x.contiguous(), x.shape
        out, mask = torch.empty_like(x, dtype=dtype), x if valid is None else valid.contiguous().view(torch.uint8)
        grid, arguments = (triton.cdiv(channels * length, TILE), len(x)), (x, alpha, reciprocal, mask, out, length)
        self.launch(_snake, grid, *arguments, IS_MASKED=valid is not None, CHANNELS=channels, BLOCK=TILE)
        return out

    def paged_attention(self, query: Tensor, kv: Tensor, place: PagedLayer, scale: float) -> Tensor:
        rows, new, heads, size = query.shape
        group = heads if kv.shape[2] == size else 1  # heads that share their keys are further rows of queries
        out, pages = query.new_empty(rows, new, heads * size), place.kv
        queries, keys, warps = _attention_tile(size, query.dtype)
        self.launch(
            _paged_attention,
            (triton.cdiv(new * group, queries), heads // group, rows),
            *(query, kv, out, pages, place.table, place.step, place.layer, place.past_pages, place.table.stride(0)),
            *(new, scale, *query.stride()[:2], *kv.stride()[:2], *pages.stride()[:2]),
            HEAD=TABLE_HEAD,
            PER_TOKEN=place.per_token,
            IS_CHUNKED=place.chunked,
            BRANCHES=pages.shape[3],
            PAGE=pages.shape[4],
            WIDTH=pages.shape[5],
            HEADS=heads,
            GROUP=group,
            SIZE=size,
            BLOCK=max(triton.next_power_of_2(size), 16),
            QUERIES=queries,
            KEYS=keys,
            num_warps=warps,
            num_stages=2,
            maxnreg=255,  # or the assembler spills a few to fit more programs
        )
        return out


def _tile(width: int) -> tuple[int, int]:
    block = triton.next_power_of_2(width)
    return max(TILE // block, 1), block


def _attention_tile(size: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """Queries, keys and warps: as large as fit the registers of every architecture since Ampere."""
    if dtype == torch.float32:
        return (16, 16, 8) if size > 64 else (16, 16, 4)
    return (64, 32, 8) if size > 64 else (64, 64, 4)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    h, weight, bias, delta, gate, plus, total, normed, rows, eps,
    HAS_DELTA: tl.constexpr, HAS_GATE: tl.constexpr, HAS_MISH: tl.constexpr, PLUS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    at, in_row = row * WIDTH + column, column < WIDTH
    inside = (row < rows) & in_row
    x = tl.load(h + at, inside, 0).to(tl.float32)
    if HAS_DELTA:
        change = tl.load(delta + at, inside, 0).to(tl.float32)
        if HAS_GATE:
            change *= tl.load(gate + column, in_row, 0)
        x += change
        tl.store(total + at, x, inside)
    x = tl.where(in_row, x - tl.sum(x, 1)[:, None] / WIDTH, 0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    x = x * tl.load(weight + column, in_row, 0) + tl.load(bias + column, in_row, 0)
    if HAS_MISH:  # tanh(softplus(x)) is n / (n + 2), with n = e^x (e^x + 2)
        growth = tl.exp(tl.minimum(x, 20.0))
        growth *= growth + 2
        x = x * growth / (growth + 2) + tl.load(plus + row * PLUS_STRIDE + column, inside, 0).to(tl.float32)
    tl.store(normed + at, x, inside)


@triton.jit(do_not_specialize=["new"])
def _taps(
    x, state, last_inputs, taps, next_state, new, state_row_stride, state_stride,
    BEFORE: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program reads some positions of the state and `x` together, and writes each wherever it is a tap."""
    row, channel = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    position, in_row = (tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS))[:, None], channel < CHANNELS
    is_new = (position >= BEFORE) & (position < BEFORE + new)
    value = tl.load(x + (row * new + position - BEFORE) * CHANNELS + channel, is_new & in_row, 0).to(tl.float32)
    value += tl.load(
        state + row * state_row_stride + position * state_stride + channel, (position < BEFORE) & in_row, 0
    )
    for tap in tl.static_range(BEFORE + 1):
        at = ((row * new + position - tap) * (BEFORE + 1) + tap) * CHANNELS + channel
        tl.store(taps + at, value, (position >= tap) & (position < new + tap) & in_row)
    kept = position - tl.load(last_inputs + row * BEFORE)
    tl.store(next_state + (row * BEFORE + kept) * CHANNELS + channel, value, (kept >= 0) & (kept < BEFORE) & in_row)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    x, cos, sin, rows, WIDTH: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    row, pair = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = x + row * WIDTH + 2 * pair, (row < rows) & (pair < PAIRS)
    even, odd = tl.load(at, inside, 0).to(tl.float32), tl.load(at + 1, inside, 0).to(tl.float32)
    c, s = tl.load(cos + row * PAIRS + pair, inside, 0), tl.load(sin + row * PAIRS + pair, inside, 0)
    tl.debug_barrier()  # in place, and threads may hold each other's numbers
    tl.store(at, even * c - odd * s, inside)
    tl.store(at + 1, odd * c + even * s, inside)


@triton.jit(do_not_specialize=["length"])
def _snake(
    x, alpha, reciprocal, valid, out, length, IS_MASKED: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    row, index = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, inside, channel = row * CHANNELS * length + index, index < CHANNELS * length, index // length
    value = tl.load(x + at, inside, 0).to(tl.float32)
    # The square has the period pi, within which Taylor's series is exact to float32; the library's sine needs a stack.
    angle = value * tl.load(alpha + channel, inside, 0)
    angle -= 3.141592653589793 * tl.floor(angle * 0.3183098861837907 + 0.5)
    square, sine = angle * angle, tl.full([BLOCK], 1, tl.float32)
    for term in tl.static_range(6, 0, -1):
        sine = 1 - sine * square * (1.0 / (2 * term * (2 * term + 1)))
    value += sine * sine * square * tl.load(reciprocal + channel, inside, 0)
    if IS_MASKED:
        value = tl.where(tl.load(valid + row * length + index % length, inside, 0) != 0, value, 0)
    tl.store(out + at, value, inside)


@triton.jit
def _attend_to_tile(query, key, value, visible, scale, top, total, attended):
    """One step of the online softmax."""
    # Of float32 alone. Three TF32 products are the faster, but for a wide head they need too many registers.
    precision: tl.constexpr = "ieee" if query.shape[1] > 64 else "tf32x3"
    scores = tl.where(visible, tl.dot(query, tl.trans(key), input_precision=precision) * scale, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    attended = tl.dot(weights.to(value.dtype), value, attended * shrink[:, None], input_precision=precision)
    return new_top, total * shrink + tl.sum(weights, 1), attended


@triton.jit(do_not_specialize=["layer", "past_pages", "table_stride", "new"])
def _paged_attention(
    query, kv, out, pages, table, step, layer, past_pages, table_stride, new, scale,
    query_row_stride, query_stride, kv_row_stride, kv_stride, page_stride, step_stride,
    HEAD: tl.constexpr, PER_TOKEN: tl.constexpr, IS_CHUNKED: tl.constexpr,
    BRANCHES: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes some queries of one row and one head of keys through the row's pages, then its new positions."""
    row, kv_head, column = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    in_head, to_value = column < SIZE, WIDTH // 2
    table += row // BRANCHES * table_stride
    past, length = (tl.load(table) * PAGE).to(tl.int32), (tl.load(table + 1) * PER_TOKEN).to(tl.int32)
    pages += tl.load(step) * step_stride + (layer * BRANCHES + row % BRANCHES) * (PAGE * WIDTH) + kv_head * SIZE
    kv += row * kv_row_stride + kv_head * SIZE

    folded = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None]
    position, within = folded // GROUP, (kv_head * GROUP + folded % GROUP) * SIZE + column
    own = tl.load(query + row * query_row_stride + position * query_stride + within, (position < new) & in_head, 0)
    top, total = tl.full([QUERIES], float("-inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    attended = tl.zeros([QUERIES, BLOCK], tl.float32)

    for start in range(0, past, KEYS):
        at = start + tl.arange(0, KEYS)
        page = tl.load(table + HEAD + at // PAGE, at < past, 0)
        vectors, inside = (
            pages + (page * page_stride + at % PAGE * WIDTH)[:, None] + column,
            (at < past)[:, None] & in_head,
        )
        key = tl.load(vectors, inside, 0)
        value = key if WIDTH == SIZE else tl.load(vectors + to_value, inside, 0)
        top, total, attended = _attend_to_tile(own, key, value, (at < past)[None, :], scale, top, total, attended)

    ends = tl.full([QUERIES, 1], 0, tl.int32) + length
    if IS_CHUNKED:
        ends = tl.minimum(ends, (position // PAGE + 1) * PAGE)
    for start in range(0, tl.max(ends), KEYS):
        at = start + tl.arange(0, KEYS)
        vectors, inside = kv + at[:, None] * kv_stride + column, (at < length)[:, None] & in_head
        key = tl.load(vectors, inside, 0)
        value = key if WIDTH == SIZE else tl.load(vectors + to_value, inside, 0)
        top, total, attended = _attend_to_tile(own, key, value, at[None, :] < ends, scale, top, total, attended)
    result = attended / total[:, None]
    tl.store(out + (row * new + position) * (HEADS * SIZE) + within, result, (position < new) & in_head)

    # The programs of a row and head share out the saving. No program reads the pages that it goes to.
    kept = (tl.load(table + 2) * PAGE).to(tl.int32)
    for start in range(tl.program_id(0) * 8, kept, tl.num_programs(0) * 8):
        saved = start + tl.arange(0, 8)
        target = (
            tl.load(table + HEAD + past_pages + saved // PAGE, saved < kept, 0) * page_stride + saved % PAGE * WIDTH
        )
        source, is_kept = kv + saved[:, None] * kv_stride + column, (saved < kept)[:, None] & in_head
        tl.store(pages + target[:, None] + column, tl.load(source, is_kept), is_kept)
        if WIDTH != SIZE:
            tl.store(pages + target[:, None] + column + to_value, tl.load(source + to_value, is_kept), is_kept)
