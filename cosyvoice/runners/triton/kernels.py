"""The Triton kernels. All compute in float32 between their matmuls, and take any width unless they say otherwise.

With `PDL` (programmatic dependent launch, from compute 9.0 on), a kernel starts while the one before still runs.
`ON_CARD` is false under Triton's interpreter, which has no assembly.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Ptr  # a pointer to a tensor's first number
from triton.language import tensor as Val  # a number, or a tile of them
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from cosyvoice.models import cache

CACHED_PAGES, NEW_TOKENS = constexpr(cache.CACHED_PAGES), constexpr(cache.NEW_TOKENS)
NEW_PAGES, STEP, TABLE_HEAD = constexpr(cache.NEW_PAGES), constexpr(cache.STEP), constexpr(cache.TABLE_HEAD)
LOG2_E, PI = constexpr(1.4426950408889634), constexpr(3.141592653589793)

# fmt: off


@triton.jit
def _wait_for_inputs(PDL: constexpr) -> None:
    """No activation may be read or written before this."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _prefetch(start: Ptr, COUNT: constexpr, LINES: constexpr) -> None:
    """Ask for `COUNT` 16-bit weights in L2, while the kernel before is still running."""
    lines = start + tl.minimum(tl.arange(0, LINES) * 64, COUNT - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _below(index: Val, COUNT: constexpr) -> Val:
    """A mask for an `arange`, which compiles to nothing where the count fills the tile."""
    if index.numel == COUNT:
        return tl.full(index.shape, 1, tl.int1)
    else:  # noqa: RET505 (Triton would compile both returns)
        return index < COUNT


@triton.jit
def _mish(x: Val) -> Val:
    """tanh(softplus(x)) is n / (n + 2), with n = e^x (e^x + 2)."""
    growth = tl.exp(tl.minimum(x, 20.0))
    growth *= growth + 2
    return x * growth / (growth + 2)


@triton.jit
def _snake(x: Val, alpha: Val, reciprocal: Val, ON_CARD: constexpr) -> Val:
    angle = x * alpha
    angle -= PI * tl.floor(angle * (1 / PI) + 0.5)  # the square's period, within which the fast sine is accurate
    if ON_CARD:
        sine = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    else:
        sine = tl.sin(angle)
    return x + sine * sine * reciprocal


@triton.jit
def _layer_norm(x: Val, weight: Ptr, bias: Ptr, eps: Val, WIDTH: constexpr) -> Val:
    """`weight` and `bias` are each one pointer, or a column of one for each row."""
    column = tl.arange(0, x.shape[1])  # loads at a row of columns, [1, width], would make `linear` spill
    x -= tl.sum(x, 1)[:, None] / WIDTH
    if x.shape[1] > WIDTH:
        x = tl.where(column[None, :] < WIDTH, x, 0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    in_row = _below(column, WIDTH)
    return x * tl.load(weight + column, in_row, 0) + tl.load(bias + column, in_row, 0)


# Matmuls and norms


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: Ptr, w: Ptr, second_w: Ptr, bias: Ptr, residual: Ptr, norm_weight: Ptr, norm_bias: Ptr, normed: Ptr, out: Ptr,
    rows: Val, eps: Val,
    K: constexpr, N: constexpr, NORMS: constexpr, KEEPS_NORMED: constexpr, HAS_BIAS: constexpr, ACT: constexpr,
    TIMES: constexpr, ADDS: constexpr, BM: constexpr, BN: constexpr, BK: constexpr, SPAN: constexpr, LINES: constexpr,
    PDL: constexpr,
) -> None:
    """residual + act(layer_norm(x) @ w.T + bias) * (x @ second_w.T). `BK` divides `K`; a program sums `SPAN` of it."""
    row = (tl.program_id(1) * BM + tl.arange(0, BM))[:, None]
    column = (tl.program_id(0) * BN + tl.arange(0, BN))[None, :]
    if PDL and tl.program_id(1) + tl.program_id(2) == 0 and (tl.program_id(0) + 1) * BN <= N:
        _prefetch(w + tl.program_id(0) * BN * K, BN * K, LINES)
        if TIMES:
            _prefetch(second_w + tl.program_id(0) * BN * K, BN * K, LINES)
    _wait_for_inputs(PDL)
    read_row, read_column = tl.minimum(row, rows - 1), tl.minimum(column, N - 1)
    total, second = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32)
    if NORMS:  # the whole row at once
        k = tl.arange(0, K)
        a = tl.load(x + read_row * K + k[None, :]).to(tl.float32)
        a = _layer_norm(a, norm_weight, norm_bias, eps, K).to(w.dtype.element_ty)
        if KEEPS_NORMED and tl.program_id(0) == 0:
            tl.store(normed + row * K + k[None, :], a, row < rows)
        total = tl.dot(a, tl.load(w + read_column * K + k[:, None]))
    else:  # any work on `a` inside this loop would stop the loads being pipelined, and double its time
        for start in range(tl.program_id(2) * SPAN, tl.minimum((tl.program_id(2) + 1) * SPAN, K), BK):
            k = tl.multiple_of(start, BK) + tl.arange(0, BK)
            a = tl.load(x + row * K + k[None, :], row < rows, 0)
            total = tl.dot(a, tl.load(w + read_column * K + k[:, None]), total)
            if TIMES:
                second = tl.dot(a, tl.load(second_w + read_column * K + k[:, None]), second)
    if HAS_BIAS:
        total += tl.load(bias + read_column).to(tl.float32)
    if ACT == "silu":
        total = total * tl.sigmoid(total)
    if ACT == "gelu":
        total = 0.5 * total * (1 + tl.erf(total * 0.7071067811865476))
    if ACT == "gelu_tanh":
        total = total * tl.sigmoid(1.5957691216057308 * (total + 0.044715 * total * total * total))
    if TIMES:
        total *= second
    inside = (row < rows) & (column < N)
    if ADDS:
        total += tl.load(residual + row * N + column, inside, 0)
    tl.store(out + (tl.program_id(2) * rows + row) * N + column, total, inside)


@triton.jit(do_not_specialize=["rows", "positions"])
def add_norm(
    h: Ptr, parts: Ptr, gate: Ptr, weight: Ptr, bias: Ptr, plus: Ptr, total: Ptr, normed: Ptr, rows: Val,
    positions: Val, eps: Val,
    PARTS: constexpr, HAS_GATE: constexpr, IS_RMS: constexpr, HAS_MISH: constexpr, GATE_STRIDE: constexpr,
    NORM_STRIDE: constexpr, PLUS_STRIDE: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:
    """total = h + gate * the sum of `parts`, and its norm; then mish, plus `plus`. Atomics would not be repeatable.

    The gate, the norm's weight and bias, and `plus` each move on by their stride after every `positions` rows.
    """
    row, column = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    at, in_row = row * WIDTH + column, _below(column, WIDTH)
    inside = (row < rows) & in_row
    group = tl.minimum(row, rows - 1) // positions
    if GATE_STRIDE > 0:
        gate += group * GATE_STRIDE
    if NORM_STRIDE > 0:
        weight, bias = weight + group * NORM_STRIDE, bias + group * NORM_STRIDE
    if IS_RMS:  # only this weight is sure not to come from the kernel before
        scale = tl.load(weight + column, in_row, 0)
    _wait_for_inputs(PDL)
    x = tl.load(h + at, inside, 0).to(tl.float32)
    for part in tl.static_range(PARTS):
        change = tl.load(parts + part * rows * WIDTH + at, inside, 0).to(tl.float32)
        if HAS_GATE:
            change *= tl.load(gate + column, in_row, 0)
        x += change
    if PARTS:
        tl.store(total + at, x, inside)
    if IS_RMS:
        x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * scale
    else:
        x = _layer_norm(x, weight, bias, eps, WIDTH)
    if HAS_MISH:
        x = _mish(x) + tl.load(plus + group * PLUS_STRIDE + column, inside, 0).to(tl.float32)
    tl.store(normed + at, x, inside)


# Attention


@triton.jit
def _dot(a: Val, b: Val, total: Val) -> Val:
    """For float32, three TF32 products are the faster, but on a deep or wide tile they need too many registers."""
    precision: constexpr = "ieee" if a.shape[1] > 64 or b.shape[1] > 64 else "tf32x3"
    return tl.dot(a, b, total, input_precision=precision if a.dtype == tl.float32 else None)


@triton.jit
def _softmax_step(
    query: Val, key: Val, value: Val, visible: Val, scale: Val, top: Val, total: Val, attended: Val
) -> tuple[Val, Val, Val]:
    """One tile of the online softmax. After `scale`, scores are in base 2."""
    scores = tl.where(visible, _dot(query, tl.trans(key), None) * scale, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    attended = _dot(weights.to(value.dtype), value, attended * shrink[:, None])
    return new_top, total * shrink + tl.sum(weights, 1), attended


@triton.jit(do_not_specialize=["tokens", "table_stride"])
def lm_attention(
    qkv: Ptr, cos: Ptr, sin: Ptr, kv: Ptr, table: Ptr, positions: Ptr, out: Ptr, tokens: Val, table_stride: Val,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, BLOCK: constexpr, KEYS: constexpr, SAVES: constexpr,
    ATTENDS: constexpr, PDL: constexpr,
) -> None:
    """One token and one head of keys: rotate, save, and attend to the blocks where they lie.

    `SIZE` is a power of two from 16 on, and up to 16 heads share their keys.
    """
    _wait_for_inputs(PDL)
    GROUP: constexpr = HEADS // KV_HEADS
    row, kv_head = tl.program_id(0), tl.program_id(1)
    column, member = tl.arange(0, SIZE)[None, :], tl.arange(0, 16)[:, None]
    qkv += row * (HEADS + 2 * KV_HEADS) * SIZE
    table += row // tokens * table_stride
    kv += kv_head * SIZE
    past, partner = tl.load(positions + row).to(tl.int32), (column + SIZE // 2) % SIZE
    c, s = tl.load(cos + past * SIZE + column), tl.load(sin + past * SIZE + column)
    own, new = qkv + (kv_head * GROUP + tl.minimum(member, GROUP - 1)) * SIZE, qkv + (HEADS + kv_head) * SIZE
    key = (tl.load(new + column) * c + tl.load(new + partner) * s).to(kv.dtype.element_ty)
    value = tl.load(new + KV_HEADS * SIZE + column)
    if SAVES:
        target = kv + (tl.load(table + past // BLOCK) * BLOCK + past % BLOCK) * (2 * KV_HEADS * SIZE) + column
        tl.store(target, key)
        tl.store(target + KV_HEADS * SIZE, value)
    if ATTENDS:
        query = (tl.load(own + column) * c + tl.load(own + partner) * s) * (LOG2_E / SIZE**0.5)
        query = query.to(kv.dtype.element_ty)
        top, total = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), tl.full([16], 1, tl.float32)
        attended = tl.zeros([16, SIZE], tl.float32) + value.to(tl.float32)
        for start in range(0, past, KEYS):
            at = start + tl.arange(0, KEYS)
            slot = tl.load(table + at // BLOCK, at < past, 0) * BLOCK + at % BLOCK
            vectors, seen = kv + slot[:, None] * (2 * KV_HEADS * SIZE) + column, (at < past)[:, None]
            keys, values = tl.load(vectors, seen, 0), tl.load(vectors + KV_HEADS * SIZE, seen, 0)
            top, total, attended = _softmax_step(query, keys, values, (at < past)[None, :], 1.0, top, total, attended)
        out += (row * HEADS + kv_head * GROUP) * SIZE
        tl.store(out + member * SIZE + column, attended / total[:, None], member < GROUP)


@triton.jit
def _attend_to_pages(
    query: Val, position: Val, new_kv: Ptr, kv_stride: Val, pages: Ptr, page_stride: Val, table: Ptr, scale: Val,
    PER_TOKEN: constexpr, IS_CHUNKED: constexpr, PAGE: constexpr, WIDTH: constexpr, SIZE: constexpr, KEYS: constexpr,
) -> Val:
    """A tile of queries through a row's pages, then its new positions. If `SIZE` is `WIDTH`, keys are values too."""
    past = (tl.load(table + CACHED_PAGES) * PAGE).to(tl.int32)
    length = (tl.load(table + NEW_TOKENS) * PER_TOKEN).to(tl.int32)
    column = tl.arange(0, query.shape[1])[None, :]
    in_head = _below(column, SIZE)
    top, total = tl.full([query.shape[0]], float("-inf"), tl.float32), tl.zeros([query.shape[0]], tl.float32)
    attended = tl.zeros(query.shape, tl.float32)
    for start in range(0, past, KEYS):
        at = start + tl.arange(0, KEYS)
        page = tl.load(table + TABLE_HEAD + at // PAGE, at < past, 0)  # page 0 holds zeros
        vectors = pages + (page * page_stride + at % PAGE * WIDTH)[:, None] + column
        key = tl.load(vectors, in_head, 0)
        value = key if WIDTH == SIZE else tl.load(vectors + WIDTH // 2, in_head, 0)
        top, total, attended = _softmax_step(query, key, value, (at < past)[None, :], scale, top, total, attended)
    ends = tl.zeros([query.shape[0], 1], tl.int32) + length
    if IS_CHUNKED:
        ends = tl.minimum(ends, (position // PAGE + 1) * PAGE)
    for start in range(0, tl.max(ends), KEYS):
        at = start + tl.arange(0, KEYS)
        vectors, inside = new_kv + at[:, None] * kv_stride + column, (at < length)[:, None] & in_head
        key = tl.load(vectors, inside, 0)
        value = key if WIDTH == SIZE else tl.load(vectors + WIDTH // 2, inside, 0)
        top, total, attended = _softmax_step(query, key, value, at[None, :] < ends, scale, top, total, attended)
    return attended / total[:, None]


@triton.jit
def _save_to_pages(
    new_kv: Ptr, kv_stride: Val, pages: Ptr, page_stride: Val, table: Ptr, past_pages: Val, program: Val, programs: Val,
    PAGE: constexpr, WIDTH: constexpr, SIZE: constexpr, BLOCK: constexpr,
) -> None:
    """The programs of a row share out the saving. None of them reads the pages that it goes to."""
    kept, column = (tl.load(table + NEW_PAGES) * PAGE).to(tl.int32), tl.arange(0, BLOCK)[None, :]
    for start in range(program * 8, kept, programs * 8):
        saved = start + tl.arange(0, 8)
        page = tl.load(table + TABLE_HEAD + past_pages + saved // PAGE, saved < kept, 0)
        target = pages + (page * page_stride + saved % PAGE * WIDTH)[:, None] + column
        source, is_kept = new_kv + saved[:, None] * kv_stride + column, (saved < kept)[:, None] & _below(column, SIZE)
        tl.store(target, tl.load(source, is_kept), is_kept)
        if WIDTH != SIZE:
            tl.store(target + WIDTH // 2, tl.load(source + WIDTH // 2, is_kept), is_kept)


@triton.jit(do_not_specialize=["layer", "past_pages", "table_stride", "new"])
def paged_attention(
    query: Ptr, kv: Ptr, out: Ptr, pages: Ptr, table: Ptr, layer: Val, past_pages: Val, table_stride: Val,
    new: Val, page_stride: Val, step_stride: Val, query_stride: Val, kv_stride: Val,
    PER_TOKEN: constexpr, IS_CHUNKED: constexpr, BRANCHES: constexpr, PAGE: constexpr, HEADS: constexpr,
    SIZE: constexpr, BLOCK: constexpr, QUERIES: constexpr, KEYS: constexpr, PDL: constexpr,
) -> None:
    """Attention over cached keys and values. A program takes `QUERIES` positions of one row and head."""
    _wait_for_inputs(PDL)
    WIDTH: constexpr = 2 * HEADS * SIZE
    row, head, column = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    table += row // BRANCHES * table_stride
    pages += tl.load(table + STEP) * step_stride + (layer * BRANCHES + row % BRANCHES) * (PAGE * WIDTH) + head * SIZE
    kv += row * new * kv_stride + head * SIZE
    position = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None]
    is_own = (position < new) & _below(column, SIZE)
    own = tl.load(query + (row * new + position) * query_stride + head * SIZE + column, is_own, 0)
    attended = _attend_to_pages(
        own, position, kv, kv_stride, pages, page_stride, table, LOG2_E / SIZE**0.5,
        PER_TOKEN, IS_CHUNKED, PAGE, WIDTH, SIZE, KEYS,
    )
    tl.store(out + ((row * new + position) * HEADS + head) * SIZE + column, attended, is_own)
    _save_to_pages(
        kv, kv_stride, pages, page_stride, table, past_pages, tl.program_id(0), tl.num_programs(0),
        PAGE, WIDTH, SIZE, BLOCK,
    )


@triton.jit(do_not_specialize=["layer", "past_pages", "table_stride", "new"])
def factored_attention(
    query: Ptr, x: Ptr, out: Ptr, pages: Ptr, table: Ptr, layer: Val, past_pages: Val, table_stride: Val,
    new: Val, page_stride: Val, step_stride: Val, to_key: Ptr, to_value: Ptr,
    PER_TOKEN: constexpr, IS_CHUNKED: constexpr, BRANCHES: constexpr, PAGE: constexpr, HEADS: constexpr,
    SIZE: constexpr, BLOCK: constexpr, QUERIES: constexpr, KEYS: constexpr, WIDTH: constexpr, WIDTH_BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    """Attention over cached layer inputs.

    The key and value weights are applied here, so what enters and leaves is as narrow as in plain attention. Folding
    them into the matmuls around it would make those four times as wide, which is slower at every size.
    """
    _wait_for_inputs(PDL)
    row, head, column = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH_BLOCK)[None, :]
    table += row // BRANCHES * table_stride
    pages += tl.load(table + STEP) * step_stride + (layer * BRANCHES + row % BRANCHES) * (PAGE * WIDTH)
    x += row * new * WIDTH
    position = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None]
    at_own, in_row = ((row * new + position) * HEADS + head) * SIZE, _below(column, WIDTH)
    own = tl.zeros([QUERIES, WIDTH_BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):  # once, but for float32, whose weights would not fit the registers
        inner = start + tl.arange(0, BLOCK)
        in_head = inner < SIZE
        part = tl.load(query + at_own + inner[None, :], (position < new) & in_head[None, :], 0)
        weights = tl.load(to_key + (head * SIZE + inner[:, None]) * WIDTH + column, in_head[:, None] & in_row, 0)
        own = _dot(part, weights, own)
    own = (own * (LOG2_E / SIZE**0.5)).to(x.dtype.element_ty)
    mixed = _attend_to_pages(
        own, position, x, WIDTH, pages, page_stride, table, 1.0, PER_TOKEN, IS_CHUNKED, PAGE, WIDTH, WIDTH, KEYS
    ).to(x.dtype.element_ty)
    for start in range(0, SIZE, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        in_head = inner < SIZE
        weights = tl.load(to_value + (head * SIZE + inner[:, None]) * WIDTH + column, in_head[:, None] & in_row, 0)
        part = _dot(mixed, tl.trans(weights), None)
        tl.store(out + at_own + inner[None, :], part, (position < new) & in_head[None, :])
    _save_to_pages(
        x, WIDTH, pages, page_stride, table, past_pages, tl.program_id(0) * HEADS + head, tl.num_programs(0) * HEADS,
        PAGE, WIDTH, WIDTH, WIDTH_BLOCK,
    )


@triton.jit(do_not_specialize=["rows"])
def rotate(
    first: Ptr, second: Ptr, cos: Ptr, sin: Ptr, rows: Val,
    STRIDE: constexpr, PAIRS: constexpr, ROWS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:
    """In place. The grid's second axis chooses the tensor."""
    _wait_for_inputs(PDL)
    row, pair = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    x = first
    if tl.program_id(1) == 1:
        x = second
    at, inside = x + row * STRIDE + 2 * pair, (row < rows) & _below(pair, PAIRS)
    even, odd = tl.load(at, inside, 0).to(tl.float32), tl.load(at + 1, inside, 0).to(tl.float32)
    c, s = tl.load(cos + row * PAIRS + pair, inside, 0), tl.load(sin + row * PAIRS + pair, inside, 0)
    tl.debug_barrier()  # threads may hold each other's numbers
    tl.store(at, even * c - odd * s, inside)
    tl.store(at + 1, odd * c + even * s, inside)


# Sampling


@triton.jit
def _pick(weights: Val, uniform: Val, ids: Val, BLOCK: constexpr) -> Val:
    cumulative = tl.cumsum(weights, 0)
    found = tl.min(tl.where((cumulative > uniform * tl.max(cumulative, 0)) & (weights > 0), ids, BLOCK), 0)
    return tl.where(found < BLOCK, found, tl.argmax(weights, 0))


@triton.jit(do_not_specialize=["window_stride"], do_not_specialize_on_alignment=["windows", "plans"])
def sample(
    logits: Ptr, windows: Ptr, plans: Ptr, out: Ptr, window_stride: Val, top_p: Val, repeats: Val,
    N: constexpr, END: constexpr, TOP_K: constexpr, WINDOW: constexpr, BLOCK: constexpr,
) -> None:
    """`models.sampling.sample` for one row, with a `top_k` and a window of up to 32."""
    row, ids, ranks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 32)
    x = tl.load(logits + row * N + ids, ids < N, 0)
    is_finite = tl.min((tl.abs(x) < float("inf")).to(tl.int32), 0) > 0
    x = tl.where(ids < tl.where(tl.load(plans + row * 3 + 2) > 0, END, N), x, float("-inf"))
    rest = tl.exp(x - tl.max(x, 0))
    rest /= tl.sum(rest, 0)
    nucleus, candidates, mass, rank = tl.zeros([32], tl.float32), tl.zeros([32], tl.int32), 0.0, 0
    while (rank < TOP_K) & (mass < top_p):
        best, at = tl.max(rest, 0, return_indices=True)
        nucleus, candidates = tl.where(ranks == rank, best, nucleus), tl.where(ranks == rank, at, candidates)
        rest, mass, rank = tl.where(ids == at, -1.0, rest), mass + best, rank + 1
    token = tl.sum(tl.where(ranks == _pick(nucleus, tl.load(plans + row * 3), ranks, 32), candidates, 0), 0)
    if tl.sum((tl.load(windows + row * window_stride + ranks, ranks < WINDOW, -1) == token).to(tl.int32), 0) >= repeats:
        others = tl.where(ids == token, float("-inf"), x)
        token = _pick(tl.exp(others - tl.max(others, 0)), tl.load(plans + row * 3 + 1), ids, BLOCK)
    tl.store(out + row, tl.where(is_finite, tl.minimum(token, END), END + 1))


# Convolutions, over [rows, time, channels]


@triton.jit
def _silenced(x: Val, time: Val, counts: Ptr, rate: Val, delay: Val, extra: Val) -> Val:
    """As `History.silenced`; `counts` is this row's."""
    place = time + tl.load(counts + 1).to(tl.int32) * rate - delay
    return tl.where((place >= 0) & (place < tl.load(counts + 2).to(tl.int32) * rate + extra), x, 0)


@triton.jit(do_not_specialize=["size", "counts_stride", "rate", "delay", "extra"])
def snake(
    x: Ptr, alpha: Ptr, reciprocal: Ptr, counts: Ptr, out: Ptr, size: Val, counts_stride: Val, rate: Val, delay: Val,
    extra: Val, MASKS: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr, ON_CARD: constexpr,
) -> None:
    row, column = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    time, in_row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], _below(column, WIDTH)
    at, inside = (row * size + time) * WIDTH + column, (time < size) & in_row
    value = tl.load(x + at, inside, 0)
    value = _snake(value, tl.load(alpha + column, in_row, 0), tl.load(reciprocal + column, in_row, 0), ON_CARD)
    if MASKS:
        value = _silenced(value, time, counts + row * counts_stride, rate, delay, extra)
    tl.store(out + at, value, inside)


@triton.jit
def _delayed(
    x: Ptr, saved: Ptr, kept: Ptr, shift: Val, row: Val, size: Val, length: Val, time: Val, column: Val,
    SAVED_STRIDE: constexpr, WIDTH: constexpr,
) -> Val:
    """A tile of `x`, `shift` positions late. What then lies past `length` is kept for the next call."""
    in_row, at = column < WIDTH, time * WIDTH + column
    value = tl.load(x + (row * size - shift) * WIDTH + at, (time >= shift) & (time < length + shift) & in_row, 0)
    if SAVED_STRIDE > 0:
        value += tl.load(saved + row * SAVED_STRIDE + at, (time < shift) & in_row, 0).to(tl.float32)
        tl.store(kept + (row * shift - length) * WIDTH + at, value, (time >= length) & (time < length + shift) & in_row)
    return value


# All that differs between layers of one width is an argument, so that they share a compiled kernel.
@triton.jit(do_not_specialize=[
    "size", "x_size", "taps", "dilation", "left", "counts_stride", "rate", "delay", "extra", "shift", "other_shift",
])
def conv(
    x: Ptr, w: Ptr, bias: Ptr, counts: Ptr, saved: Ptr, kept: Ptr,
    residual: Ptr, residual_saved: Ptr, residual_kept: Ptr, other: Ptr, other_saved: Ptr, other_kept: Ptr,
    alpha: Ptr, reciprocal: Ptr, summed: Ptr, activated: Ptr,
    size: Val, x_size: Val, taps: Val, dilation: Val, left: Val, counts_stride: Val, rate: Val, delay: Val, extra: Val,
    shift: Val, other_shift: Val, scale: Val, slope: Val,
    INPUTS: constexpr, OUTPUTS: constexpr, GROUPS: constexpr, SAVED_STRIDE: constexpr, ALIGNMENT: constexpr,
    SKIPS: constexpr, MASKS: constexpr, ADDS: constexpr, KEEPS_SUM: constexpr, ACT: constexpr,
    BM: constexpr, BN: constexpr, BK: constexpr, ON_CARD: constexpr,
) -> None:
    """A convolution, up to two residual sums and the next activation. `w` is [outputs, taps, inputs of a group].

    With a `SAVED_STRIDE`, the `left` inputs before `x` come from `saved`, which lies a multiple of `ALIGNMENT` numbers
    from it, and the row's last ones go to `kept`. With `SKIPS`, outputs past the row's count are not written.
    `MASKS` is `History.masks`; the residuals may then be late by their shifts.
    """
    DEPTH: constexpr = INPUTS // GROUPS
    STEPS: constexpr = (DEPTH + BK - 1) // BK
    row, first = tl.program_id(2), tl.program_id(1) * BM
    time, column = (first + tl.arange(0, BM))[:, None], (tl.program_id(0) * BN + tl.arange(0, BN))[None, :]
    length, group = size, tl.program_id(0) * BN // (OUTPUTS // GROUPS)
    x += row * x_size * INPUTS
    counts += row * counts_stride
    if SAVED_STRIDE > 0:
        count = tl.load(counts).to(tl.int32) * rate
        saved += row * SAVED_STRIDE + left * INPUTS
        if SKIPS:
            length = count
        if tl.program_id(0) == 0:  # the programs of a row share out the saving
            for index in range(tl.program_id(1), left, tl.num_programs(1)):
                for start in tl.static_range(0, INPUTS, 256):
                    channel, last = start + tl.arange(0, 256), count - left + index
                    value = tl.load(x + last * INPUTS + channel, (channel < INPUTS) & (last >= 0), 0)
                    value += tl.load(saved + last * INPUTS + channel, (channel < INPUTS) & (last < 0), 0)
                    tl.store(kept + (row * left + index) * INPUTS + channel, value, channel < INPUTS)
    if first < length + tl.maximum(shift, other_shift):
        total = tl.zeros([BM, BN], tl.float32)
        for step in range(taps * STEPS):
            tap, k = step // STEPS, step % STEPS * BK + tl.arange(0, BK)
            read = time + tap * dilation - left
            if SAVED_STRIDE > 0:  # as an offset from `x`, so that it stays one load
                UNIT: constexpr = ALIGNMENT * x.dtype.element_ty.primitive_bitwidth // 8
                behind = (saved.to(tl.int64) - x.to(tl.int64)) // UNIT * ALIGNMENT
                offset, is_read = read * INPUTS + tl.where(read < 0, behind, 0), read < length
            else:
                offset, is_read = read * INPUTS, read < x_size
            a = tl.load(x + offset + group * DEPTH + k[None, :], is_read & (k < DEPTH)[None, :], 0)
            b = tl.load(w + (column * taps + tap) * DEPTH + k[:, None], (column < OUTPUTS) & (k < DEPTH)[:, None], 0)
            total = tl.dot(a, b, total)
        at, in_row = (row * size + time) * OUTPUTS + column, column < OUTPUTS
        total += tl.load(bias + column, in_row, 0).to(tl.float32)
        LATE: constexpr = SAVED_STRIDE * MASKS
        if ADDS > 0:
            total += _delayed(
                residual, residual_saved, residual_kept, shift, row, size, length, time, column, LATE, OUTPUTS
            )
        if ADDS > 1:
            total += _delayed(
                other, other_saved, other_kept, other_shift, row, size, length, time, column, LATE, OUTPUTS
            )
        total *= scale
        if KEEPS_SUM:
            tl.store(summed + at, total, (time < length) & in_row)
        if ACT == "snake":
            total = _snake(total, tl.load(alpha + column, in_row, 0), tl.load(reciprocal + column, in_row, 0), ON_CARD)
        if ACT == "leaky":
            total = tl.where(total > 0, total, total * slope)
        if ACT == "mish":
            total = _mish(total)
        if ACT != "":
            if MASKS:
                total = _silenced(total, time, counts, rate, delay, extra)
            tl.store(activated + at, total, (time < length) & in_row)
