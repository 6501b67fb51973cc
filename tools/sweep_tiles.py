"""Time each Triton kernel's tiles on this card, and print the fastest as a new `TILES` for runners/triton/tiles.py.

    python -m tools.sweep_tiles [--kernel "lm matmul" conv]

Each size in the table is timed in a CUDA graph, over more weights than L2 holds. A tile counts only if it agrees with
the PyTorch op. Most of the time goes to compiling: about ten minutes in all. Progress goes to standard error.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import Qwen2Config
from cosyvoice.models.cache import (
    BLOCK_TOKENS,
    BatchShape,
    CacheBatch,
    CacheSpec,
    History,
    LmBlocks,
    PagedCache,
    PageSpan,
    Timing,
)
from cosyvoice.models.layers import Conv, Linear, Norm, RawLinear, Snake
from cosyvoice.models.ops import Ops, Signal
from cosyvoice.models.qwen2 import rotation_table
from cosyvoice.runners.check import agreement_db
from cosyvoice.runners.triton import Card, TritonOps, tiles
from cosyvoice.runners.triton.tiles import TILES, Tile

Call = Callable[[Ops], list[Tensor]]  # gives its result, and whatever state it wrote
_COPIES, _LEAST_DB = 24, 35


class Maker(NamedTuple):
    """Random inputs and layers."""

    device: torch.device
    dtype: torch.dtype

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(*shape, device=self.device)

    def halves(self, *shape: int) -> Tensor:
        return self.floats(*shape).to(self.dtype)

    def near_one(self) -> Weights:
        return Weights(lambda name, shape: self.floats(*shape) / 10 + (name != "bias"))

    def linear(self, inputs: int, outputs: int, bias: bool = True) -> RawLinear:
        return RawLinear(self.halves(outputs, inputs) / math.sqrt(inputs), self.halves(outputs) if bias else None)

    def conv(self, inputs: int, outputs: int, taps: int, padding: str, groups: int = 1, dilation: int = 1) -> Conv:
        weight = self.halves(outputs, taps, inputs // groups) / math.sqrt(taps * inputs / groups)
        return Conv(weight, self.halves(outputs), padding, groups=groups, dilation=dilation)


def _lm_matmul(make: Maker, inputs: int, outputs: int, rows: int) -> Call:
    """As the LM uses that shape: after its norm, or before the next."""
    h, norm = make.floats(rows, 1, min(inputs, outputs)), Norm(make.near_one(), min(inputs, outputs), bias=False)
    layer, x = make.linear(inputs, outputs, bias=inputs < outputs < 2 * inputs), make.halves(rows, 1, inputs)
    if outputs <= inputs:
        return lambda ops: [ops.norm(ops.linear(x, layer, residual=h, deferred=True), norm, make.dtype)]
    gated = {"act": nn.SiLU(), "times": make.linear(inputs, outputs, bias=False)} if layer.bias is None else {}
    return lambda ops: [ops.linear(h, layer, norm=norm, **gated)]


def _matmul(make: Maker, inputs: int, outputs: int, rows: int) -> Call:
    """As the U-Net uses that shape."""
    layer: Linear = make.linear(inputs, outputs)
    if outputs < inputs:
        x, h = make.halves(2, rows // 2, inputs), make.floats(2, rows // 2, outputs)
        return lambda ops: [ops.linear(x, layer, residual=h)]
    h, norm = make.floats(2, rows // 2, inputs), Norm(make.near_one(), inputs)
    if outputs < 4 * inputs:
        return lambda ops: [*ops.norm_and_linear(h, norm, layer)]
    return lambda ops: [ops.linear(h, layer, norm=norm, act=nn.GELU())]


def _lm_attention(make: Maker, size: int, rows: int, tokens: int = 1, heads: int = 14, past: int = 300) -> Call:
    config, blocks = Qwen2Config(heads * size, 1, heads, 2, 0, 1e6, 0, 0), math.ceil((past + tokens) / BLOCK_TOKENS)
    kv, qkv = make.halves(1, rows * blocks * BLOCK_TOKENS, 4, size), make.halves(rows, tokens, (heads + 4) * size)
    table = torch.randperm(rows * blocks, device=make.device).view(rows, blocks)
    positions = (past - torch.arange(rows)[:, None] * 7 % past + torch.arange(tokens)).to(make.device)
    cache = LmBlocks(config, rotation_table(config, past + tokens).to(make.device), positions, kv, table, past + tokens)
    return lambda ops: [ops.lm_attention(qkv, 0, cache), kv]


def _flow_attention(make: Maker, heads: int, size: int, width: int, positions: int, chunks: int = 1) -> Call:
    """Over cached inputs of that `width`, or if it is 0 over keys and values. The last is short, and a step ahead."""
    streams, kv_width = max(positions // (100 * chunks), 1), width or 2 * heads * size
    past, spec = 3 if streams == 1 else 7, CacheSpec(min(streams, 2), 2, 1, 50, kv_width, 0, make.dtype, make.dtype)
    cache = PagedCache({"own": spec}, 25, streams * (past + chunks), make.floats(0))
    pages = torch.arange(1, 1 + cache.pages).view(streams, -1).tolist()
    spans = [PageSpan(tuple(own), past, 25 * chunks) for own in pages]
    if streams > 1:
        spans[-1] = PageSpan(tuple(pages[-1][:2]), 2, 25 * chunks - 9, step=1)
    shape = BatchShape(streams, past, 25 * chunks, True)
    place = cache.place("own", cache.table(spans, shape).to(make.device), shape)
    place.kv[1:] = make.halves(*place.kv[1:].shape)
    query, x = make.halves(2 * streams, 50 * chunks, heads, size), make.halves(2 * streams, 50 * chunks, kv_width)
    key_value, batch = make.linear(kv_width, 2 * heads * size, bias=False), CacheBatch(place)
    batch.next_layer = lambda: 0
    if width:
        return lambda ops: [ops.factored_attention(query, x, key_value, batch), place.kv]
    return lambda ops: [ops.attention(query, x, batch), place.kv]


def _conv(make: Maker, width: int, positions: int) -> Call:
    """The second of a centred residual pair, with its late sum and the next snake, at an utterance's start."""
    rows = 16 if positions % 16 == 0 and positions // 16 >= 704 else 1
    size, layer, snake = positions // rows, make.conv(width, width, 7, "centred"), Snake(make.near_one(), width)
    x, h, saved = make.halves(rows, size, width), make.floats(rows, size, width), make.halves(rows, (6 + 12) * width)
    counts = torch.tensor([[size, 0, size - 20]] * rows, device=make.device)

    def call(ops: Ops) -> list[Tensor]:
        history, late = History(saved, counts, masks=True), [Signal(h, Timing())]
        both = ops.conv(x, layer, history, timing=Timing(delay=12), residuals=late, act=snake, keeps_sum=True)
        return [*both, *history.kept]

    return call


def _grouped_conv(make: Maker, width: int, positions: int) -> Call:
    layer, rows = make.conv(width, width, 31, "causal", groups=16), positions // 50
    x, saved, counts = make.halves(rows, 50, width), make.halves(rows, 30 * width), make.floats(rows, 1).long() * 0 + 50

    def call(ops: Ops) -> list[Tensor]:
        return [ops.conv(x, layer, history := History(saved, counts), act=nn.Mish()).out, *history.kept]

    return call


CASES: dict[str, Callable[..., Call]] = {
    "lm matmul": _lm_matmul,
    "lm attention": _lm_attention,
    "matmul": _matmul,
    "factored attention": lambda make, width, *sizes: _flow_attention(make, 8, 64, width, *sizes),
    "paged attention": lambda make, size, *sizes: _flow_attention(make, 16, size, 0, *sizes),
    "conv": _conv,
    "grouped conv": _grouped_conv,
}


def agreement(build: Callable[[], Call], fused: Ops) -> float:
    """With the plain op, in dB. Each gets a call of its own from the same seed, since calls write to their caches."""
    results = []
    for ops in (fused, Ops()):
        torch.manual_seed(0)
        results.append([part.float().flatten()[None].cpu() for part in build()(ops)])
    return min(map(agreement_db, *results))


def candidates(kernel: str, sizes: tuple[int, ...]) -> Iterator[Tile]:
    is_small = sizes[-1] < 1000
    if kernel == "lm matmul":
        stages, splits = (4, 7) if sizes[-1] <= 16 else (3, 5), (4, 8) if sizes[0] > 2 * sizes[1] else (1,)
        choices = [[(sizes[-1],), (16, 32, 64), (128,), (4,), stages, splits]]
    elif kernel == "matmul":
        choices = (
            [[(16, 64), (16, 32, 64), (128,), (4,), (4,)]] if is_small else [[(64,), (32, 64, 128), (64,), (4,), (4,)]]
        )
        choices.append([(16,), (32, 64), sizes[:1], (4,), (1,)] if is_small else [(128,), (64, 128), (64,), (8,), (3,)])
    elif kernel == "lm attention":
        choices = [[(16,), (1,), (128, 256), (4, 8), (1, 3)]]
    elif kernel.endswith("attention"):
        choices = [[(16, 32, 64), (1,), (32, 64, 128), (4,), (2, 3)]]
    else:
        choices = [[(64,), (32, 64, 128), (64,), (4,), (4,)], [(128,), (64, 128), (64,), (4, 8), (3,)]]
    return (Tile(*fields) for choice in choices for fields in itertools.product(*choice))


def microseconds(calls: list[Call], ops: Ops) -> float:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls * 2:
            call(ops)
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / (2 * len(calls)))
    return sorted(times)[3]


def sweep(
    kernel: str, sizes: tuple[int, ...], make: Maker, time: Callable[[list[Call], Ops], float], copies: int
) -> Tile:
    ops, times = TritonOps(Card.of(make.device), for_lm=kernel.startswith("lm")), {}
    calls = [CASES[kernel](make, *sizes) for _ in range(copies)]
    for tile in dict.fromkeys([TILES[kernel][sizes], *candidates(kernel, sizes)]):
        with mock.patch.object(tiles, "nearest", lambda *_, tile=tile: tile):
            try:
                if (decibels := agreement(lambda: CASES[kernel](make, *sizes), ops)) >= _LEAST_DB:
                    times[tile] = time(calls, ops)
                outcome = f"{times[tile]:.2f} µs" if tile in times else f"wrong: {decibels:.0f} dB"
            except Exception as error:  # most often, too large for the card
                outcome = f"failed: {str(error)[-200:]}"
        print(kernel, sizes, tuple(tile), outcome, file=sys.stderr, flush=True)
    return min(times, key=times.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernel", nargs="+", choices=TILES, default=[*TILES])
    for kernel in parser.parse_args().kernel:
        make = Maker(torch.device("cuda", 0), torch.bfloat16 if kernel.startswith("lm") else torch.float16)
        print(f'    "{kernel}": {{')
        for sizes in TILES[kernel]:
            with torch.inference_mode():
                # A large call's own inputs already outgrow L2.
                tile = sweep(kernel, sizes, make, microseconds, _COPIES if sizes[-1] < 1000 else 4)
            print(f"        {sizes}: Tile{tuple(tile)},", flush=True)
        print("    },")


if __name__ == "__main__":
    main()
