"""Each kernel against its PyTorch op."""

import pytest
import torch
from torch import nn

from cosyvoice.models.base import SamplingConfig
from cosyvoice.models.cache import History, Timing
from cosyvoice.models.layers import Modulation, Norm, Snake
from cosyvoice.models.ops import Ops, Signal
from cosyvoice.models.sampling import failure_id
from cosyvoice.runners.triton import Card, TritonOps
from cosyvoice.runners.triton.tiles import TILES
from tests.kernels.conftest import DEVICE, IS_INTERPRETED
from tools import sweep_tiles
from tools.sweep_tiles import CASES, Maker

pytestmark = pytest.mark.compilers
make = Maker(DEVICE, torch.float16)


class Fused(TritonOps):
    def __init__(self, card=None, for_lm=False):
        super().__init__(card or Card.of(DEVICE), for_lm=for_lm)
        self.launched = []

    def launch(self, kernel, *arguments, **constants):
        self.launched.append(kernel.__name__)
        super().launch(kernel, *arguments, **constants)


def check(build, launches, ops=None):
    ops = ops or Fused()
    assert sweep_tiles.agreement(build, ops) > 55
    assert ops.launched == launches.split()


LAUNCHES = {
    ("lm matmul", 896, 1152): "add_norm linear",
    ("lm matmul", 896, 896): "linear add_norm",
    ("lm matmul", 896, 4864): "add_norm linear",
    ("lm matmul", 4864, 896): "linear add_norm",
    ("lm attention", 64): "lm_attention",
    ("matmul", 256, 512): "linear",
    ("matmul", 512, 256): "linear",
    ("matmul", 256, 1024): "add_norm linear",
    ("matmul", 1024, 256): "linear",
    ("factored attention", 256): "factored_attention",
    ("paged attention", 64): "paged_attention",
    ("conv", 256): "conv",
    ("conv", 128): "conv",
    ("conv", 64): "conv",
    ("grouped conv", 1024): "conv",
}


def test_every_layer_in_the_table_is_tested():
    assert {(kernel, *sizes[:-1]) for kernel in TILES for sizes in TILES[kernel]} == set(LAUNCHES)


@pytest.mark.parametrize(("layer", "launches"), LAUNCHES.items(), ids=str)
def test_at_the_published_widths_with_the_measured_tiles(layer, launches):
    kernel, *sizes = layer
    smallest = min(swept[-1] for swept in TILES[kernel] if [*swept[:-1]] == sizes)
    call = min(smallest, 200) if IS_INTERPRETED else smallest
    check(lambda: CASES[kernel](make, *sizes, call), launches, Fused(for_lm=kernel.startswith("lm")))


@pytest.mark.parametrize(
    ("kernel", "sizes", "launches"),
    [
        ("lm matmul", (48, 200, 3), "add_norm linear"),
        ("lm matmul", (72, 40, 3), "add_norm"),
        ("matmul", (48, 192, 70), "add_norm linear"),
        ("matmul", (40, 80, 70), "add_norm"),
        ("lm attention", (32, 1, 20, 4, 120), "lm_attention lm_attention"),
        ("lm attention", (32, 2, 5, 2, 1), "lm_attention lm_attention"),
        ("lm attention", (24, 2), ""),
        ("factored attention", (48, 400, 2), "factored_attention"),
        ("paged attention", (8, 400, 2), "paged_attention"),
        ("conv", (4, 90), "conv"),
        ("conv", (35, 90), "conv"),
        ("grouped conv", (64, 100), ""),
    ],
    ids=str,
)
def test_other_widths_are_fused_or_go_to_pytorch(kernel, sizes, launches, large_tiles):
    check(lambda: CASES[kernel](make, *sizes), launches, Fused(for_lm=kernel.startswith("lm")))


def test_a_card_with_little_shared_memory_takes_smaller_tiles():
    check(
        lambda: CASES["lm matmul"](make, 256, 96, 16),
        "linear add_norm",
        Fused(Card.of(DEVICE)._replace(shared_bytes=4096)),
    )


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("width", [1024, 48])
def test_a_block_of_the_dit(width, times, large_tiles):
    def build():
        h, x = make.floats(2, 9, width), make.halves(2, 9, width)
        scale, shift, gate = make.floats(times, 3, width).split(1, dim=1)
        first, second = make.linear(width, width), make.linear(width, 2 * width)

        def call(ops):
            total = ops.linear(x, first, residual=h, gate=gate, deferred=True)
            y = ops.linear(total, second, norm=Modulation(scale, shift, 1e-6), act=nn.GELU(approximate="tanh"))
            return [y, ops.linear(x, first, residual=total)]

        return call

    check(build, "add_norm" if width == 1024 else "linear add_norm linear linear")


@pytest.mark.parametrize("added", [(1, 1, 256), (2, 1, 256), (2, 9, 256)])
def test_a_norm_with_mish(added):
    def build():
        h, norm, plus = make.floats(2, 9, 256) * 9, Norm(make.near_one(), 256), make.floats(*added)
        return lambda ops: [ops.norm(h, norm, torch.float16, mish_plus=plus)]

    check(build, "add_norm")


def test_rotating_queries_and_keys_where_they_lie():
    def build():
        qkv, angles = make.halves(2, 9, 3072), make.floats(2, 9, 32)
        return lambda ops: ops.rotate(qkv.split([1024, 2048], dim=2), (angles.cos(), angles.sin()))

    check(build, "rotate")


@pytest.mark.parametrize("width", [64, 6])
def test_rows_of_a_vocoder_that_begin_go_on_end_and_pad(width, large_tiles):
    """The third is shorter than what the layers carry, so part of its old state must move up."""
    counts = torch.tensor([[10, 0, 99], [10, 7, 99], [1, 30, 28], [0, 0, 0]], device=DEVICE)

    def build():
        layer, snake = make.conv(width, width, 11, "centred", dilation=3), Snake(make.near_one(), width)
        h, other = (Signal(make.floats(4, 80, width) * 4, Timing(8, delay, 1)) for delay in (3, 16))
        saved = make.halves(4, (30 + 15 + 2) * width)

        def call(ops):
            history = History(saved, counts, masks=True)
            x = ops.activate(h, snake, history, torch.float16)
            options = {"timing": Timing(8, 18, 1), "residuals": [h, other], "scale": 1 / 3, "act": nn.LeakyReLU(0.1)}
            out = ops.conv(x, layer, history, **options).out
            return [
                x,
                torch.cat([row[: 8 * count] for row, count in zip(out, counts[:, 0], strict=True)]),
                *history.kept,
            ]

        return call

    check(build, "snake conv")


def test_a_convolution_that_looks_ahead(large_tiles):
    def build():
        x, layer = make.floats(2, 28, 80), make.conv(80, 1024, 4, "none")
        return lambda ops: [ops.conv(x, layer, History(), act=nn.LeakyReLU(0.01)).out]

    check(build, "conv")


@pytest.mark.parametrize(("top_k", "launches"), [(25, ["sample"]), (1, ["sample"]), (50, [])])
def test_the_sampler(top_k, launches):
    torch.manual_seed(0)
    logits, plans = make.floats(24, 6564) * 4, torch.rand(24, 3, device=DEVICE)
    plans[::2, 2], logits[:4, 6563], logits[5, 9], logits[6, 9] = 0, 30, torch.nan, torch.inf
    windows = torch.where(torch.arange(24, device=DEVICE)[:, None] % 3 == 0, logits.topk(10).indices, -1)
    arguments, ops = (logits, windows, plans, SamplingConfig(0.8, top_k, 10, 0.1), 6561), Fused()
    tokens = ops.sample(*arguments).tolist()
    assert (tokens, ops.launched) == (Ops().sample(*arguments).tolist(), launches)
    assert (tokens[2], tokens[5], tokens[6]) == (6561, *[failure_id(6561)] * 2) and tokens[1] < 6561


def test_the_sweep_takes_the_fastest_tile_that_is_right(monkeypatch):
    monkeypatch.setitem(TILES["conv"], (16, 40), slow := TILES["conv"][64, 10560])
    fast, broken = slow._replace(rows=32), slow._replace(rows=24)
    monkeypatch.setattr(sweep_tiles, "candidates", lambda *_: [broken, fast])
    assert sweep_tiles.sweep("conv", (16, 40), make, lambda *_: sweep_tiles.tiles.nearest().rows, 1) == fast
