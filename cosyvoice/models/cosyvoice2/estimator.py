"""The flow's estimator: the velocity that carries noise towards mel at one solver step."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.layers import FrameConv, LayerNorm, Linear
from cosyvoice.models.cosyvoice2.config import EstimatorConfig, FlowConfig

TAIL_FRAMES = 2


class Past:
    """What came before the frames being computed. This one is blank; subclasses read and write saved state.

    One instance serves one forward pass, whose layers call it in their order.
    """

    # Attention remembers its normed input, not keys and values: a quarter of the memory, for more arithmetic.
    compact = False

    def __init__(self, mask: Tensor | None) -> None:
        self.mask = mask  # broadcasts to [batch, heads, new, past + new]

    def before_conv(self, x: Tensor) -> Tensor:
        """[batch, new, channels] to [batch, TAIL_FRAMES + new, channels]."""
        return F.pad(x, (0, 0, TAIL_FRAMES, 0))

    def before_attention(self, memory: Tensor) -> Tensor:
        """[batch, new, width] to [batch, past + new, width]."""
        return memory

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All are [batch, heads, frames, size]; key and value may have one head, shared by all."""
        key, value = (part.expand(-1, query.shape[1], -1, -1) for part in (key, value))
        return F.scaled_dot_product_attention(query, key, value, self.mask, scale=scale)


class Estimator(nn.Module):
    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        super().__init__()
        sizes, inputs = config.estimator, 4 * config.mel_bins
        width = sizes.width
        self.sizes = sizes
        self.down = _Stage(weights / "down_blocks.0", inputs, sizes)
        self.down_conv = FrameConv(weights / "down_blocks.0.2", width, width, 3)
        self.middle = nn.ModuleList(_Stage(weights / "mid_blocks" / i, width, sizes) for i in range(sizes.mid_stages))
        self.up = _Stage(weights / "up_blocks.0", 2 * width, sizes)
        self.up_conv = FrameConv(weights / "up_blocks.0.2", width, width, 3)
        self.last_unit = _Unit(weights / "final_block", width, width)
        self.output = FrameConv(weights / "final_proj", width, config.mel_bins, 1)
        stages = sizes.mid_stages + 2
        self.attention_layers = stages * sizes.blocks_per_stage
        self.tail_width = inputs + (2 * stages + 3) * width  # all causal convolutions' inputs, side by side

    def memory_width(self, compact: bool) -> int:
        """How many numbers an attention layer remembers of each frame."""
        return self.sizes.width if compact else 2 * self.sizes.heads * self.sizes.head_size

    def forward(self, features: Tensor, time_bias: Tensor, past: Past) -> Tensor:
        """`features` is [batch, new, (x, mu, speaker, prompt mel)]; `time_bias` is [batch or 1, stages, width]."""
        skip = self.down(features, time_bias[:, :1], past)
        h = self.down_conv(past.before_conv(skip))
        for index, stage in enumerate(self.middle, start=1):
            h = stage(h, time_bias[:, index : index + 1], past)
        h = self.up(torch.cat([h.float(), skip], dim=2), time_bias[:, -1:], past)
        h = self.up_conv(past.before_conv(h))
        return self.output(self.last_unit(h, past)).float()


def time_biases(weights: Weights, config: FlowConfig, times: Tensor) -> Tensor:
    """What each stage adds at each of `times`: [times, stages, width]. The solver asks once, at load."""
    half, width = 2 * config.mel_bins, config.estimator.width
    angles = 1000 * times[:, None] * torch.exp(torch.arange(half) * (-math.log(1e4) / (half - 1)))
    hidden = Linear.load(weights / "time_mlp.linear_1", 2 * half, 4 * width)(torch.cat([angles.sin(), angles.cos()], 1))
    embedding = F.mish(Linear.load(weights / "time_mlp.linear_2", 4 * width, 4 * width)(F.silu(hidden)))
    stages = ["down_blocks.0", *(f"mid_blocks.{i}" for i in range(config.estimator.mid_stages)), "up_blocks.0"]
    return torch.stack([Linear.load(weights / name / "0.mlp.1", 4 * width, width)(embedding) for name in stages], dim=1)


class _Unit(nn.Module):
    def __init__(self, weights: Weights, inputs: int, width: int) -> None:
        super().__init__()
        self.conv = FrameConv(weights / "block.0", inputs, width, 3)
        self.norm = LayerNorm(weights / "block.2", width)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return F.mish(self.norm(self.conv(past.before_conv(x.float()))))


class _Stage(nn.Module):
    def __init__(self, weights: Weights, inputs: int, sizes: EstimatorConfig) -> None:
        super().__init__()
        self.first = _Unit(weights / "0.block1", inputs, sizes.width)
        self.second = _Unit(weights / "0.block2", sizes.width, sizes.width)
        self.shortcut = FrameConv(weights / "0.res_conv", inputs, sizes.width, 1)
        self.blocks = nn.ModuleList(_Transformer(weights / 1 / i, sizes) for i in range(sizes.blocks_per_stage))

    def forward(self, x: Tensor, time_bias: Tensor, past: Past) -> Tensor:
        h = self.second(self.first(x, past) + time_bias, past) + self.shortcut(x)
        for block in self.blocks:
            h = block(h, past)
        return h


class _Transformer(nn.Module):
    def __init__(self, weights: Weights, sizes: EstimatorConfig) -> None:
        super().__init__()
        width, inner = sizes.width, sizes.heads * sizes.head_size
        self.heads, self.inner, self.scale = (sizes.heads, sizes.head_size), inner, sizes.head_size**-0.5
        self.attention_norm = LayerNorm(weights / "norm1", width)
        self.qkv = Linear.fuse(weights / "attn1", width, dict.fromkeys(["to_q", "to_k", "to_v"], inner), bias=False)
        self.attention_output = Linear.load(weights / "attn1.to_out.0", inner, width)
        self.mlp_norm = LayerNorm(weights / "norm3", width)
        self.expand = Linear.load(weights / "ff.net.0.proj", width, 4 * width)
        self.contract = Linear.load(weights / "ff.net.2", 4 * width, width)

    def forward(self, h: Tensor, past: Past) -> Tensor:
        attend = self._attend_to_inputs if past.compact else self._attend_to_keys
        h = h + self.attention_output(attend(self.attention_norm(h), past).transpose(1, 2).flatten(2))
        return h + self.contract(F.gelu(self.expand(self.mlp_norm(h))))

    def _attend_to_keys(self, x: Tensor, past: Past) -> Tensor:
        query, memory = self.qkv(x).split([self.inner, 2 * self.inner], dim=2)
        key, value = past.before_attention(memory).split(self.inner, dim=2)
        return past.attend(self._by_head(query), self._by_head(key), self._by_head(value), self.scale)

    def _attend_to_inputs(self, x: Tensor, past: Past) -> Tensor:
        # With no biases or positions, the key weights can move onto the query and the value weights past the sum.
        to_query, to_key, to_value = self.qkv.weight.split(self.inner)
        x = x.to(to_query.dtype)
        query = self._by_head(F.linear(x, to_query)) @ to_key.unflatten(0, self.heads)  # [batch, heads, new, width]
        inputs = past.before_attention(x)[:, None]
        return past.attend(query, inputs, inputs, self.scale) @ to_value.unflatten(0, self.heads).transpose(1, 2)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, self.heads).transpose(1, 2)
