"""CosyVoice2's encoder: attention over tokens, then over frames."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import FRAMES_PER_TOKEN
from cosyvoice.models.common.attention import LayerCache
from cosyvoice.models.common.paged_cache import CacheSpec
from cosyvoice.models.common.solver import Encoder, FlowConfig
from cosyvoice.models.layers import CausalConv, FrameConv, LayerNorm, Linear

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
        self.table: Tensor
        self.register_buffer("table", weights.take("input_embedding.weight", config.speech_vocab, sizes.input_width))
        self.token_input = _Input(inner / "embed", sizes.input_width, width)
        self.ahead = FrameConv(inner / "pre_lookahead_layer.conv1", width, width, config.lookahead + 1)
        self.behind = CausalConv(inner / "pre_lookahead_layer.conv2", width, width, 3)
        self.token_blocks = _Blocks(inner / "encoders", sizes, sizes.blocks)
        self.upsample = CausalConv(inner / "up_layer.conv", width, width, 5)
        self.frame_input = _Input(inner / "up_embed", width, width)
        self.frame_blocks = _Blocks(inner / "up_encoders", sizes, _FRAME_BLOCKS)
        self.norm = LayerNorm(inner / "after_norm", width)
        self.output = Linear.load(weights / "encoder_proj", width, config.mel_bins)
        # Position r holds key r, value r, and distance r as the block projects it.
        self.cache_specs = {
            "tokens": CacheSpec(1, 1, sizes.blocks, config.chunk_tokens, 3 * width, self.behind.kernel - 1, width),
            "frames": CacheSpec(1, 1, _FRAME_BLOCKS, config.chunk_frames, 3 * width, self.upsample.kernel - 1, width),
        }

    def forward(self, tokens: Tensor, count: int, caches: Mapping[str, LayerCache]) -> Tensor:
        x = self.token_input(F.embedding(tokens.clamp(min=0), self.table)) * (tokens >= 0)[:, :, None]
        ahead = F.leaky_relu(self.ahead(x), 0.01)
        x = self.token_blocks(x[:, :count] + self.behind(ahead, caches["tokens"]), caches["tokens"])
        x = self.upsample(x.repeat_interleave(FRAMES_PER_TOKEN, dim=1), caches["frames"])
        return self.output(self.norm(self.frame_blocks(self.frame_input(x), caches["frames"])))


class _Input(nn.Module):
    def __init__(self, weights: Weights, inputs: int, width: int) -> None:
        super().__init__()
        self.linear = Linear.load(weights / "out.0", inputs, width)
        self.norm = LayerNorm(weights / "out.1", width)
        self.scale = math.sqrt(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x)) * self.scale


class _Blocks(nn.Module):
    def __init__(self, weights: Weights, sizes: EncoderConfig, count: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(weights / index, sizes) for index in range(count))

    def forward(self, x: Tensor, cache: LayerCache) -> Tensor:
        (batch, new, width), device = x.shape, x.device
        positions = cache.positions(x).expand(batch, -1)
        # Shorter distances were projected with earlier chunks; these are the negative ones and the new.
        distances = torch.cat([torch.arange(1 - new, 0, device=device).expand(batch, -1), positions], dim=1)
        angles = distances[:, :, None] * torch.exp(torch.arange(0, width, 2, device=device) * (-math.log(1e4) / width))
        encodings = torch.stack([angles.sin(), angles.cos()], dim=3).flatten(2)

        # [batch, new, past + new]: where each pair's distance lies among the negative, the cached and the new ones.
        keys = torch.cat([torch.arange(cache.past, device=device).expand(batch, -1), positions], dim=1)
        apart, cached = positions[:, :, None] - keys[:, None], positions[:, :1, None]
        columns = (new - 1 + apart + (apart >= cached) * (cache.past - cached)).clamp(min=0)
        for block in self.blocks:
            x = block(x, encodings, columns[:, None], cache)
        return x


class _Block(nn.Module):
    """Self-attention with Transformer-XL relative positions, then a feed-forward layer."""

    def __init__(self, weights: Weights, sizes: EncoderConfig) -> None:
        super().__init__()
        width, attention = sizes.width, weights / "self_attn"
        self.heads = (sizes.heads, width // sizes.heads)
        self.attention_norm = LayerNorm(weights / "norm_mha", width, eps=1e-12)
        self.qkv = Linear.fuse(attention, width, dict.fromkeys(["linear_q", "linear_k", "linear_v"], width))
        self.distance = Linear.load(attention / "linear_pos", width, width, bias=False)
        self.content_bias: Tensor
        self.distance_bias: Tensor
        self.register_buffer("content_bias", attention.take("pos_bias_u", *self.heads)[:, None])
        self.register_buffer("distance_bias", attention.take("pos_bias_v", *self.heads)[:, None])
        self.attention_output = Linear.load(attention / "linear_out", width, width)
        self.mlp_norm = LayerNorm(weights / "norm_ff", width, eps=1e-12)
        self.expand = Linear.load(weights / "feed_forward.w_1", width, sizes.mlp_width)
        self.contract = Linear.load(weights / "feed_forward.w_2", sizes.mlp_width, width)

    def forward(self, x: Tensor, encodings: Tensor, columns: Tensor, cache: LayerCache) -> Tensor:
        _, new, width = x.shape
        query, key_value = self.qkv(self.attention_norm(x)).split([width, 2 * width], dim=2)
        negative, positive = self.distance(encodings).split([new - 1, new], dim=1)
        key, value, distances = cache.with_past(torch.cat([key_value, positive], dim=2)).chunk(3, dim=2)
        query, key, value, distances = (
            part.unflatten(2, self.heads).transpose(1, 2)
            for part in (query, key, value, torch.cat([negative, distances], dim=1))
        )
        by_distance = (query + self.distance_bias) @ distances.transpose(2, 3)  # [batch, heads, new, distances]
        bias = by_distance.gather(3, columns.expand(-1, self.heads[0], -1, -1)) / math.sqrt(self.heads[1])
        if cache.mask is not None:
            bias = bias.masked_fill(~cache.mask, -math.inf)
        attended = F.scaled_dot_product_attention(query + self.content_bias, key, value, bias)
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.contract(F.silu(self.expand(self.mlp_norm(x))))
