"""CosyVoice2's flow: an encoder with attention over tokens and then frames, and a U-Net as the estimator."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import FRAMES_PER_TOKEN
from cosyvoice.models.cache import CacheSpec, LayerCache
from cosyvoice.models.flow import Encoder, Estimator, FlowConfig, Lookahead, history_size, time_code
from cosyvoice.models.layers import Conv, Linear, Norm, RawLinear
from cosyvoice.models.ops import Ops

_FRAME_BLOCKS = 4


@dataclass(frozen=True)
class EncoderConfig:
    input_width: int
    width: int
    heads: int
    mlp_width: int
    blocks: int

    @classmethod
    def read(cls, flow: Section) -> "EncoderConfig":
        encoder = flow.section("encoder")
        return cls(
            input_width=flow.integer("input_size"),
            width=encoder.integer("output_size"),
            heads=encoder.integer("attention_heads"),
            mlp_width=encoder.integer("linear_units"),
            blocks=encoder.integer("num_blocks"),
        )


class ConformerEncoder(Encoder):
    def __init__(self, weights: Weights, config: FlowConfig, sizes: EncoderConfig) -> None:
        super().__init__()
        inner, width = weights / "encoder", sizes.width
        self._config, self._sizes = config, sizes
        self.table: Tensor
        self.register_buffer("table", weights.take("input_embedding.weight", config.speech_vocab, sizes.input_width))
        self.token_input = _Input(inner / "embed", sizes.input_width, width)
        self.lookahead = Lookahead(inner / "pre_lookahead_layer", width, width, config.lookahead)
        self.token_blocks = _Blocks(inner / "encoders", sizes, sizes.blocks)
        self.upsample = Conv.load(inner / "up_layer.conv", width, width, 5, "causal", im2col=True)
        self.frame_input = _Input(inner / "up_embed", width, width)
        self.frame_blocks = _Blocks(inner / "up_encoders", sizes, _FRAME_BLOCKS)
        self.norm = Norm(inner / "after_norm", width)
        self.output = Linear.load(weights / "encoder_proj", width, config.mel_bins)

    def cache_specs(self) -> dict[str, CacheSpec]:
        """Position r holds key r, value r, and distance r as the block projects it."""
        config, width, dtypes = self._config, 3 * self._sizes.width, [self.output.dtype] * 2
        return {
            "tokens": CacheSpec(
                1, 1, self._sizes.blocks, config.chunk_tokens, width, history_size(self.lookahead), *dtypes
            ),
            "frames": CacheSpec(1, 1, _FRAME_BLOCKS, config.chunk_frames, width, history_size(self.upsample), *dtypes),
        }

    def forward(self, tokens: Tensor, ops: Ops, caches: Mapping[str, LayerCache]) -> Tensor:
        x, dtype = self.token_input(F.embedding(tokens.clamp(min=0), self.table), ops), self.output.dtype
        x = self.token_blocks(self.lookahead(x, tokens, ops, caches["tokens"]), dtype, ops, caches["tokens"])
        x = ops.conv(x.repeat_interleave(FRAMES_PER_TOKEN, dim=1), self.upsample, caches["frames"].history).out
        x = self.frame_blocks(self.frame_input(x, ops), dtype, ops, caches["frames"])
        return ops.linear(x, self.output, norm=self.norm, dtype=torch.float32)


class _Input(nn.Module):
    def __init__(self, weights: Weights, inputs: int, width: int) -> None:
        super().__init__()
        self.linear = Linear.load(weights / "out.0", inputs, width)
        self.norm = Norm(weights / "out.1", width)
        self.scale = math.sqrt(width)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.norm(ops.linear(x, self.linear), self.norm, torch.float32) * self.scale


class _Blocks(nn.Module):
    def __init__(self, weights: Weights, sizes: EncoderConfig, count: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(weights / index, sizes) for index in range(count))
        self._heads = sizes.heads
        self.frequencies: Tensor
        self.register_buffer("frequencies", torch.exp(torch.arange(0, sizes.width, 2) * (-math.log(1e4) / sizes.width)))

    def forward(self, x: Tensor, dtype: torch.dtype, ops: Ops, cache: LayerCache) -> Tensor:
        """`dtype` is the matmuls'."""
        rows, new, _ = x.shape
        positions = cache.positions(x).expand(rows, -1)
        # Shorter distances were projected with earlier chunks; these are the negative ones and the new.
        distances = torch.cat([torch.arange(1 - new, 0, device=x.device).expand(rows, -1), positions], dim=1)
        angles = distances[:, :, None] * self.frequencies
        encodings = torch.stack([angles.sin(), angles.cos()], dim=3).flatten(2).to(dtype)

        # [rows, new, past + new]: where each pair's distance lies among the negative, the cached and the new ones.
        keys = torch.cat([torch.arange(cache.past, device=x.device).expand(rows, -1), positions], dim=1)
        apart, cached = positions[:, :, None] - keys[:, None], positions[:, :1, None]
        columns = (new - 1 + apart + (apart >= cached) * (cache.past - cached)).clamp(min=0)
        columns = columns[:, None].expand(-1, self._heads, -1, -1)
        hidden = x.new_zeros((), dtype=dtype) if cache.mask is None else torch.where(cache.mask, 0, -math.inf).to(dtype)
        for block in self.blocks:
            x = block(x, encodings, columns, hidden, ops, cache)
        return x


class _Block(nn.Module):
    """Self-attention with Transformer-XL relative positions, then a feed-forward layer."""

    def __init__(self, weights: Weights, sizes: EncoderConfig) -> None:
        super().__init__()
        width, attention = sizes.width, weights / "self_attn"
        self.heads, self.act = (sizes.heads, width // sizes.heads), nn.SiLU()
        self.attention_norm = Norm(weights / "norm_mha", width, eps=1e-12)
        qkv = Linear.fuse(attention, width, dict.fromkeys(["linear_q", "linear_k", "linear_v"], width))
        content, distance = (attention.take(name, *self.heads) for name in ("pos_bias_u", "pos_bias_v"))
        assert qkv.bias is not None
        self.qkv = Linear(qkv.weight, qkv.bias + F.pad(content.flatten(), (0, 2 * width)))  # the queries for content
        self.to_distance: Tensor
        self.register_buffer("to_distance", (distance - content)[:, None])
        self.distance = Linear.load(attention / "linear_pos", width, width, bias=False)
        self.attention_output = Linear.load(attention / "linear_out", width, width)
        self.mlp_norm = Norm(weights / "norm_ff", width, eps=1e-12)
        self.expand = Linear.load(weights / "feed_forward.w_1", width, sizes.mlp_width)
        self.contract = Linear.load(weights / "feed_forward.w_2", sizes.mlp_width, width)

    def forward(
        self, x: Tensor, encodings: Tensor, columns: Tensor, hidden: Tensor, ops: Ops, cache: LayerCache
    ) -> Tensor:
        """`hidden` is the mask, as a bias."""
        (_, new, width), scale = x.shape, self.heads[1] ** -0.5
        query, key_value = ops.linear(x, self.qkv, norm=self.attention_norm).split([width, 2 * width], dim=2)
        negative, positive = ops.linear(encodings, self.distance).split([new - 1, new], dim=1)
        key, value, distances = cache.with_past(torch.cat([key_value, positive], dim=2)).chunk(3, dim=2)
        query, key, value, distances = (
            part.unflatten(2, self.heads).transpose(1, 2)
            for part in (query, key, value, torch.cat([negative, distances], dim=1))
        )
        by_distance = (query + self.to_distance).to(query.dtype) @ distances.mT  # [rows, heads, new, distances]
        bias = torch.add(hidden, by_distance.gather(3, columns), alpha=scale)
        attended = ops.softmax_sum(query, key, value, bias, scale, False).transpose(1, 2).flatten(2)
        x = ops.linear(attended, self.attention_output, residual=x)
        return ops.linear(ops.linear(x, self.expand, norm=self.mlp_norm, act=self.act), self.contract, residual=x)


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
    """Causal convolutions and attention, at a frame rate that never changes."""

    def __init__(self, weights: Weights, sizes: UNetConfig, compact: bool = False) -> None:
        """If `compact`, attention caches its input, not keys and values: a quarter of the memory, more arithmetic."""
        super().__init__()
        inputs, width = 4 * sizes.mel_bins, sizes.width
        self.down = _Stage(weights / "down_blocks.0", inputs, sizes, compact)
        self.down_conv = _causal(weights / "down_blocks.0.2", width, width)
        self.middle = nn.ModuleList(
            _Stage(weights / "mid_blocks" / index, width, sizes, compact) for index in range(sizes.mid_stages)
        )
        self.up = _Stage(weights / "up_blocks.0", 2 * width, sizes, compact)
        self.up_conv = _causal(weights / "up_blocks.0.2", width, width)
        self.last_unit = _Unit(weights / "final_block", width, width)
        self.output = _pointwise(weights / "final_proj", width, sizes.mel_bins)
        self.layers, self.head_size = (sizes.mid_stages + 2) * sizes.blocks_per_stage, sizes.head_size
        self.kv_width = width if compact else 2 * sizes.heads * sizes.head_size

    def int8_parts(self) -> list[nn.Module]:
        """Not the ends, which set the precision of mel, nor the shortcuts, through which the whole signal passes."""
        blocks = [module for module in self.modules() if isinstance(module, _Transformer)]
        return [*blocks[1:-1], *(module for module in self.middle.modules() if isinstance(module, _Unit))]

    def forward(self, features: Tensor, time: Tensor, ops: Ops, cache: LayerCache) -> Tensor:
        """`time` is [rows or 1, stages, width]."""
        dtype = self.output.dtype
        skip = self.down(features, time[:, :1], ops, cache)
        h = ops.conv(skip, self.down_conv, cache.history).out
        for index, stage in enumerate(self.middle, start=1):
            h = stage(h, time[:, index : index + 1], ops, cache)
        h = self.up(torch.cat([h.to(dtype), skip], dim=2), time[:, -1:], ops, cache)
        h = self.last_unit(
            ops.conv(h, self.up_conv, cache.history).out, torch.zeros_like(time[:, :1]), dtype, ops, cache
        )
        return ops.linear(h, self.output, dtype=torch.float32)


def time_biases(weights: Weights, sizes: UNetConfig, times: Tensor) -> Tensor:
    """What each stage adds at each of `times`: [times, stages, width]."""
    code, width = time_code(times, 2 * sizes.mel_bins), sizes.width
    hidden = Linear.load(weights / "time_mlp.linear_1", code.shape[1], 4 * width)(code)
    embedding = F.mish(Linear.load(weights / "time_mlp.linear_2", 4 * width, 4 * width)(F.silu(hidden)))
    stages = ["down_blocks.0", *(f"mid_blocks.{i}" for i in range(sizes.mid_stages)), "up_blocks.0"]
    return torch.stack([Linear.load(weights / name / "0.mlp.1", 4 * width, width)(embedding) for name in stages], dim=1)


def _causal(weights: Weights, inputs: int, outputs: int) -> Conv:
    return Conv.load(weights, inputs, outputs, 3, "causal", im2col=True)


def _pointwise(weights: Weights, inputs: int, outputs: int) -> Linear:
    return Linear(weights.take("weight", outputs, inputs, 1)[:, :, 0], weights.take("bias", outputs))


class _Unit(nn.Module):
    def __init__(self, weights: Weights, inputs: int, width: int) -> None:
        super().__init__()
        self.conv = _causal(weights / "block.0", inputs, width)
        self.norm = Norm(weights / "block.2", width)

    def forward(self, x: Tensor, added: Tensor, dtype: torch.dtype, ops: Ops, cache: LayerCache) -> Tensor:
        return ops.norm(ops.conv(x, self.conv, cache.history).out, self.norm, dtype, mish_plus=added)


class _Stage(nn.Module):
    def __init__(self, weights: Weights, inputs: int, sizes: UNetConfig, compact: bool) -> None:
        super().__init__()
        self.first = _Unit(weights / "0.block1", inputs, sizes.width)
        self.second = _Unit(weights / "0.block2", sizes.width, sizes.width)
        self.shortcut = _pointwise(weights / "0.res_conv", inputs, sizes.width)
        self.blocks = nn.ModuleList(
            _Transformer(weights / 1 / i, sizes, compact) for i in range(sizes.blocks_per_stage)
        )

    def forward(self, x: Tensor, time_bias: Tensor, ops: Ops, cache: LayerCache) -> Tensor:
        """Only matmuls read its result, so that is in their type."""
        x = x.to(dtype := self.shortcut.dtype)
        h = self.first(x, time_bias, dtype, ops, cache)
        h = self.second(h, ops.linear(x, self.shortcut), torch.float32, ops, cache)
        for block in self.blocks:
            h = block(h, dtype if block is self.blocks[-1] else torch.float32, ops, cache)
        return h


class _Transformer(nn.Module):
    def __init__(self, weights: Weights, sizes: UNetConfig, compact: bool) -> None:
        super().__init__()
        width, inner, attention = sizes.width, sizes.heads * sizes.head_size, weights / "attn1"
        self.heads, self.inner, self.act = (sizes.heads, sizes.head_size), inner, nn.GELU()
        self.attention_norm = Norm(weights / "norm1", width)
        names = ["to_q"] if compact else ["to_q", "to_k", "to_v"]
        self.attention_input = Linear.fuse(attention, width, dict.fromkeys(names, inner), bias=False)
        # With no biases or positions, these weights can be applied after the cache as well as before it.
        self.key_value = (
            RawLinear.fuse(attention, width, {"to_k": inner, "to_v": inner}, bias=False) if compact else None
        )
        self.attention_output = Linear.load(attention / "to_out.0", inner, width)
        self.mlp_norm = Norm(weights / "norm3", width)
        self.expand = Linear.load(weights / "ff.net.0.proj", width, 4 * width)
        self.contract = Linear.load(weights / "ff.net.2", 4 * width, width)

    def forward(self, h: Tensor, dtype: torch.dtype, ops: Ops, cache: LayerCache) -> Tensor:
        h = ops.linear(self._attention(h, ops, cache), self.attention_output, residual=h)
        x = ops.linear(h, self.expand, norm=self.mlp_norm, act=self.act)
        return ops.linear(x, self.contract, residual=h, dtype=dtype)

    def _attention(self, h: Tensor, ops: Ops, cache: LayerCache) -> Tensor:
        if self.key_value is None:
            qkv = ops.linear(h, self.attention_input, norm=self.attention_norm)
            query, kv = qkv.split([self.inner, 2 * self.inner], dim=2)
            return ops.attention(query.unflatten(2, self.heads), kv, cache)
        x, query = ops.norm_and_linear(h, self.attention_norm, self.attention_input)
        if cache.keeps_nothing:  # then plain attention does a quarter of the arithmetic
            return ops.attention(query.unflatten(2, self.heads), ops.linear(x, self.key_value), cache)
        return ops.factored_attention(query.unflatten(2, self.heads), x, self.key_value, cache)
