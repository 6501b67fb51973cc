"""CosyVoice2's estimator: a U-Net of causal convolutions and attention, whose frame rate never changes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.attention import LayerCache
from cosyvoice.models.common.solver import Estimator, time_code
from cosyvoice.models.layers import CausalConv, FrameConv, LayerNorm, Linear

_KERNEL = 3


@dataclass(frozen=True)
class UNetConfig:
    mel_bins: int
    width: int
    heads: int
    head_size: int
    blocks_per_stage: int
    mid_stages: int

    @classmethod
    def read(cls, estimator: Section, mel_bins: int) -> "UNetConfig":
        return cls(
            mel_bins=mel_bins,
            width=estimator.sizes("channels")[0],
            heads=estimator.integer("num_heads"),
            head_size=estimator.integer("attention_head_dim"),
            blocks_per_stage=estimator.integer("n_blocks"),
            mid_stages=estimator.integer("num_mid_blocks"),
        )


class UNet(Estimator):
    def __init__(self, weights: Weights, sizes: UNetConfig, compact: bool = False) -> None:
        """If `compact`, attention caches its input, not keys and values: a quarter of the memory, more arithmetic."""
        super().__init__()
        inputs, width, stages = 4 * sizes.mel_bins, sizes.width, sizes.mid_stages + 2
        self.down = _Stage(weights / "down_blocks.0", inputs, sizes, compact)
        self.down_conv = CausalConv(weights / "down_blocks.0.2", width, width, _KERNEL)
        self.middle = nn.ModuleList(
            _Stage(weights / "mid_blocks" / index, width, sizes, compact) for index in range(sizes.mid_stages)
        )
        self.up = _Stage(weights / "up_blocks.0", 2 * width, sizes, compact)
        self.up_conv = CausalConv(weights / "up_blocks.0.2", width, width, _KERNEL)
        self.last_unit = _Unit(weights / "final_block", width, width)
        self.output = FrameConv(weights / "final_proj", width, sizes.mel_bins, 1)
        self.compact, self.layers = compact, stages * sizes.blocks_per_stage
        self.kv_width = width if compact else 2 * sizes.heads * sizes.head_size
        self.conv_positions, self.conv_width = _KERNEL - 1, inputs + (2 * stages + 3) * width

    def int8_parts(self) -> list[nn.Module]:
        return [self.middle]  # the first and last stages set the precision of mel

    def forward(self, features: Tensor, time: Tensor, cache: LayerCache) -> Tensor:
        """`time` is [rows or 1, stages, width]."""
        skip = self.down(features, time[:, :1], cache)
        h = self.down_conv(skip, cache)
        for index, stage in enumerate(self.middle, start=1):
            h = stage(h, time[:, index : index + 1], cache)
        h = self.up(torch.cat([h, skip], dim=2), time[:, -1:], cache)
        return self.output(self.last_unit(self.up_conv(h, cache), cache, torch.zeros_like(time[:, :1]))).float()


def time_biases(weights: Weights, sizes: UNetConfig, times: Tensor) -> Tensor:
    """What each stage adds at each of `times`: [times, stages, width]."""
    code, width = time_code(times, 2 * sizes.mel_bins), sizes.width
    hidden = Linear.load(weights / "time_mlp.linear_1", code.shape[1], 4 * width)(code)
    embedding = F.mish(Linear.load(weights / "time_mlp.linear_2", 4 * width, 4 * width)(F.silu(hidden)))
    stages = ["down_blocks.0", *(f"mid_blocks.{i}" for i in range(sizes.mid_stages)), "up_blocks.0"]
    return torch.stack([Linear.load(weights / name / "0.mlp.1", 4 * width, width)(embedding) for name in stages], dim=1)


class _Unit(nn.Module):
    def __init__(self, weights: Weights, inputs: int, width: int) -> None:
        super().__init__()
        self.conv = CausalConv(weights / "block.0", inputs, width, _KERNEL)
        self.norm = LayerNorm(weights / "block.2", width)

    def forward(self, x: Tensor, cache: LayerCache, added: Tensor) -> Tensor:
        norm = self.norm
        return cache.ops.norm(self.conv(x, cache), norm.weight, norm.bias, norm.eps, torch.float32, mish_plus=added)[1]


class _Stage(nn.Module):
    def __init__(self, weights: Weights, inputs: int, sizes: UNetConfig, compact: bool) -> None:
        super().__init__()
        self.first = _Unit(weights / "0.block1", inputs, sizes.width)
        self.second = _Unit(weights / "0.block2", sizes.width, sizes.width)
        self.shortcut = FrameConv(weights / "0.res_conv", inputs, sizes.width, 1)
        self.blocks = nn.ModuleList(
            _Transformer(weights / 1 / i, sizes, compact) for i in range(sizes.blocks_per_stage)
        )

    def forward(self, x: Tensor, time_bias: Tensor, cache: LayerCache) -> Tensor:
        h, delta = self.second(self.first(x, cache, time_bias), cache, self.shortcut(x)), None
        for block in self.blocks:
            h, delta = block(h, delta, cache)
        return h if delta is None else h + delta


class _Transformer(nn.Module):
    def __init__(self, weights: Weights, sizes: UNetConfig, compact: bool) -> None:
        super().__init__()
        width, inner, attention = sizes.width, sizes.heads * sizes.head_size, weights / "attn1"
        self.heads, self.inner, self.scale, self.compact = sizes.heads, inner, sizes.head_size**-0.5, compact
        self.attention_norm = LayerNorm(weights / "norm1", width)
        self.attention_input = Linear.fuse(attention, width, dict.fromkeys(["to_q", "to_k", "to_v"], inner), bias=False)
        self.attention_output = Linear.load(attention / "to_out.0", inner, width)
        if compact:  # with no biases or positions, the key weights can join the query's, and the values' the output's
            query, key, value = self.attention_input.weight.view(3, sizes.heads, sizes.head_size, width)
            output = self.attention_output.weight.view(width, sizes.heads, sizes.head_size)
            self.attention_input = Linear((key.mT @ query).flatten(0, 1), None)
            self.attention_output.weight = torch.einsum("ohd,hdw->ohw", output, value).flatten(1).contiguous()
        self.mlp_norm = LayerNorm(weights / "norm3", width)
        self.expand = Linear.load(weights / "ff.net.0.proj", width, 4 * width)
        self.contract = Linear.load(weights / "ff.net.2", 4 * width, width)

    def forward(self, h: Tensor, delta: Tensor | None, cache: LayerCache) -> tuple[Tensor, Tensor]:
        """The true stream is `h + delta`: each sum is left to the norm that follows it."""
        first, second = self.attention_norm, self.mlp_norm
        h, x = cache.ops.norm(h, first.weight, first.bias, first.eps, cache.dtype, delta=delta)
        projected = self.attention_input(x)
        query, kv = (projected, x) if self.compact else projected.split([self.inner, 2 * self.inner], dim=2)
        attended = self.attention_output(cache.self_attention(query.unflatten(2, (self.heads, -1)), kv, self.scale))
        h, x = cache.ops.norm(h, second.weight, second.bias, second.eps, cache.dtype, delta=attended)
        return h, self.contract(F.gelu(self.expand(x)))
