"""The LM in PyTorch: a Qwen2 decoder between the merged embedding table and the speech head."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import LmSpec, Qwen2Config
from cosyvoice.models.common.layers import Linear

BACKBONE = "llm.model.model"

# (layer, query, key, value) to the attended values; each is [..., tokens, heads, head size]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Embedding:
    """The tables stay where they were loaded: few rows of the text table are ever read."""

    tables: list[Tensor]

    def __call__(self, ids: Tensor) -> Tensor:
        rows = torch.zeros(*ids.shape, self.tables[0].shape[1])
        first = 0
        for table in self.tables:
            inside = (ids >= first) & (ids < first + len(table))
            rows[inside] = F.embedding(ids[inside] - first, table).float()
            first += len(table)
        return rows


class Decoder(nn.Module):
    def __init__(self, weights: Weights, spec: LmSpec) -> None:
        super().__init__()
        self.config = config = spec.backbone
        self.layers = nn.ModuleList(Layer(weights, config, index) for index in range(config.layers))
        self.head = Head(weights, spec)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """`x` is [..., tokens, width] and `positions` is [tokens]. `head` turns rows of the result into logits."""
        rotation = rotation_at(self.config, positions)
        for layer in self.layers:
            x = layer(x, rotation, attend)
        return x


def rotation_at(config: Qwen2Config, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines of the rotary embedding, each [tokens, 1, head size]."""
    exponents = torch.arange(0, config.head_size, 2, device=positions.device) / config.head_size
    angles = positions[:, None, None] * (1 / config.rope_theta**exponents)
    return angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=2)


def attend_causally(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """An `Attend` with no cache, for whole sequences [batch, tokens, heads, head size]."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, weights: Weights, config: Qwen2Config, index: int) -> None:
        super().__init__()
        weights = weights / BACKBONE / "layers" / index
        width, kv_width, mlp_width = config.width, config.kv_heads * config.head_size, config.mlp_width
        self.config, self.index = config, index
        self.attention_norm = _RmsNorm(weights / "input_layernorm", config)
        self.qkv = Linear.fuse(weights / "self_attn", width, {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width})
        self.attention_output = Linear.load(weights / "self_attn.o_proj", width, width, bias=False)
        self.mlp_norm = _RmsNorm(weights / "post_attention_layernorm", config)
        self.gate = Linear.load(weights / "mlp.gate_proj", width, mlp_width, bias=False)
        self.expand = Linear.load(weights / "mlp.up_proj", width, mlp_width, bias=False)
        self.contract = Linear.load(weights / "mlp.down_proj", mlp_width, width, bias=False)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        config, (cos, sin) = self.config, rotation
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, config.head_size))
        turning, value = heads.split([config.heads + config.kv_heads, config.kv_heads], dim=-2)
        turned = (turning * cos + turning.roll(config.head_size // 2, dims=-1) * sin).to(value.dtype)
        query, key = turned.split([config.heads, config.kv_heads], dim=-2)
        x = x + self.attention_output(attend(self.index, query, key, value).flatten(-2))
        h = self.mlp_norm(x)
        return x + self.contract(F.silu(self.gate(h)) * self.expand(h))


class Head(nn.Module):
    def __init__(self, weights: Weights, spec: LmSpec) -> None:
        super().__init__()
        self.norm = _RmsNorm(weights / BACKBONE / "norm", spec.backbone)
        self.output = Linear(*spec.head(weights))

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.norm(x)).float()


class _RmsNorm(nn.Module):
    def __init__(self, weights: Weights, config: Qwen2Config) -> None:
        super().__init__()
        self.weight: Tensor
        self.register_buffer("weight", weights.take("weight", config.width))
        self.eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
