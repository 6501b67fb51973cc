"""The flow's encoder: speech tokens to `mu`, the mel-shaped guide of the solver."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.layers import FrameConv, LayerNorm, Linear
from cosyvoice.models.common.masks import chunk_mask
from cosyvoice.models.cosyvoice2.config import FRAMES_PER_TOKEN, EncoderConfig, FlowConfig

FRAME_BLOCKS = 4


@dataclass(frozen=True)
class EncoderState:
    """Per stage: the causal convolution's last inputs, then each block's keys, values and projected distances."""

    token_stage: tuple[Tensor, ...] = ()
    frame_stage: tuple[Tensor, ...] = ()


class Encoder(nn.Module):
    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        super().__init__()
        sizes, inner = config.encoder, weights / "encoder"
        width = sizes.width
        self.lookahead, self.chunk_tokens = sizes.lookahead, config.chunk_tokens
        self.table: Tensor
        self.register_buffer("table", weights.take("input_embedding.weight", config.speech_vocab, sizes.input_width))
        self.token_input = _Input(inner / "embed", sizes.input_width, width)
        self.ahead = FrameConv(inner / "pre_lookahead_layer.conv1", width, width, sizes.lookahead + 1)
        self.behind = FrameConv(inner / "pre_lookahead_layer.conv2", width, width, 3)
        self.token_blocks = _Blocks(inner / "encoders", sizes, sizes.blocks)
        self.upsample = FrameConv(inner / "up_layer.conv", width, width, 5)
        self.frame_input = _Input(inner / "up_embed", width, width)
        self.frame_blocks = _Blocks(inner / "up_encoders", sizes, FRAME_BLOCKS)
        self.norm = LayerNorm(inner / "after_norm", width)
        self.output = Linear.load(weights / "encoder_proj", width, config.mel_bins)

    def forward(self, tokens: Tensor, count: int, state: EncoderState, *, chunked: bool) -> tuple[Tensor, EncoderState]:
        """`tokens` is [batch, count + up to 3 of look-ahead]; mu is [batch, 2 * count, mel bins]."""
        chunk = self.chunk_tokens if chunked else None
        x = self.token_input(F.embedding(tokens, self.table))
        ahead = F.leaky_relu(self.ahead(F.pad(x, (0, 0, 0, count + self.lookahead - x.shape[1]))), 0.01)
        saved = iter(state.token_stage)
        mixed, token_tail = _causal(self.behind, ahead, next(saved, None))
        x, token_memory = self.token_blocks(x[:, :count] + mixed, saved, chunk)

        saved = iter(state.frame_stage)
        x, frame_tail = _causal(self.upsample, x.repeat_interleave(FRAMES_PER_TOKEN, dim=1), next(saved, None))
        x, frame_memory = self.frame_blocks(self.frame_input(x), saved, chunk and chunk * FRAMES_PER_TOKEN)
        return self.output(self.norm(x)), EncoderState((token_tail, *token_memory), (frame_tail, *frame_memory))


def _causal(conv: FrameConv, x: Tensor, tail: Tensor | None) -> tuple[Tensor, Tensor]:
    padded = F.pad(x, (0, 0, conv.kernel - 1, 0)) if tail is None else torch.cat([tail, x], dim=1)
    return conv(padded), padded[:, 1 - conv.kernel :].clone()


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

    def forward(self, x: Tensor, saved: Iterator[Tensor], chunk: int | None) -> tuple[Tensor, list[Tensor]]:
        pasts = list(saved)
        new, width = x.shape[1:]
        past = pasts[0].shape[1] if pasts else 0
        # Distances below `past` were projected by earlier calls; these are the negative and the new ones.
        distances = torch.cat([torch.arange(1 - new, 0), torch.arange(past, past + new)]).to(x.device)
        angles = distances[:, None] * torch.exp(torch.arange(0, width, 2, device=x.device) * (-math.log(1e4) / width))
        encodings = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        mask = chunk_mask(past, new, chunk, x.device)
        memories = []
        for index, block in enumerate(self.blocks):
            x, memory = block(x, encodings, pasts[index] if pasts else None, mask)
            memories.append(memory)
        return x, memories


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

    def forward(self, x: Tensor, encodings: Tensor, past: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        batch, new, width = x.shape
        query, key_value = self.qkv(self.attention_norm(x)).split([width, 2 * width], dim=2)
        negative, positive = self.distance(encodings).expand(batch, -1, -1).split([new - 1, new], dim=1)
        memory = torch.cat([key_value, positive], dim=2)  # row r: key r, value r, distance r
        if past is not None:
            memory = torch.cat([past, memory], dim=1)
        key, value, distances = memory.chunk(3, dim=2)
        query, key, value, distances = (
            part.unflatten(2, self.heads).transpose(1, 2)
            for part in (query, key, value, torch.cat([negative, distances], dim=1))
        )
        total = key.shape[2]
        by_distance = (query + self.distance_bias) @ distances.transpose(2, 3)  # [batch, heads, new, new - 1 + total]
        column = torch.arange(new, device=x.device)[:, None] + (total - 1 - torch.arange(total, device=x.device))
        bias = by_distance.gather(3, column.expand(batch, self.heads[0], -1, -1)) / math.sqrt(self.heads[1])
        if mask is not None:
            bias = bias.masked_fill(~mask, -math.inf)
        attended = F.scaled_dot_product_attention(query + self.content_bias, key, value, bias)
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.contract(F.silu(self.expand(self.mlp_norm(x)))), memory
