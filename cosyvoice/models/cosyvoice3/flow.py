"""CosyVoice3's flow: almost no encoder, and a diffusion transformer (DiT) as the estimator."""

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
from cosyvoice.models.common.solver import Encoder, Estimator, FlowConfig, time_code
from cosyvoice.models.layers import CausalConv, Conv, FrameConv, Linear

_POSITION_KERNEL, _POSITION_GROUPS = 31, 16
_TIME_CODE = 256
_EPS = 1e-6
_MODULATIONS = 6  # for each block: shift, 1 + scale and gate of its attention, then of its MLP

Rotation = tuple[Tensor, Tensor]  # cosines and sines, [rows, frames, head size / 2]


class LookaheadEncoder(Encoder):
    def __init__(self, weights: Weights, config: FlowConfig, channels: int) -> None:
        super().__init__()
        bins = config.mel_bins
        self.table: Tensor
        self.register_buffer("table", weights.take("input_embedding.weight", config.speech_vocab, bins))
        self.ahead = FrameConv(weights / "pre_lookahead_layer.conv1", bins, channels, config.lookahead + 1)
        self.behind = CausalConv(weights / "pre_lookahead_layer.conv2", channels, bins, 3)
        self.cache_specs = {"tokens": CacheSpec(1, 1, 0, config.chunk_tokens, 1, self.behind.kernel - 1, channels)}

    def forward(self, tokens: Tensor, count: int, caches: Mapping[str, LayerCache]) -> Tensor:
        x = F.embedding(tokens.clamp(min=0), self.table) * (tokens >= 0)[:, :, None]
        ahead = F.leaky_relu(self.ahead(x), 0.01)
        return (x[:, :count] + self.behind(ahead, caches["tokens"])).repeat_interleave(FRAMES_PER_TOKEN, dim=1)


@dataclass(frozen=True)
class DitConfig:
    mel_bins: int
    width: int
    blocks: int
    heads: int
    head_size: int
    mlp_width: int

    @classmethod
    def read(cls, estimator: Section, mel_bins: int) -> "DitConfig":
        width = estimator.integer("dim")
        return cls(
            mel_bins=mel_bins,
            width=width,
            blocks=estimator.integer("depth"),
            heads=estimator.integer("heads"),
            head_size=estimator.integer("dim_head"),
            mlp_width=int(width * estimator.number("ff_mult")),
        )


class Dit(Estimator):
    """With trained weights, squares of the residual stream overflow float16. So only matmuls take 16 bits."""

    def __init__(self, weights: Weights, sizes: DitConfig, compact: bool = False) -> None:
        """If `compact`, attention caches its input and projects it each time: half the memory, more arithmetic."""
        super().__init__()
        width, bins, inputs = sizes.width, sizes.mel_bins, weights / "input_embed"
        x, prompt, mu, speaker = inputs.take("proj.weight", width, 4 * bins).split(bins, dim=1)
        self.input = Linear(torch.cat([x, mu, speaker, prompt], dim=1), inputs.take("proj.bias", width))
        self.position_convs = nn.ModuleList(
            Conv(
                inputs / "conv_pos_embed" / name, width, width, _POSITION_KERNEL, groups=_POSITION_GROUPS, padded=False
            )
            for name in ("conv1.0", "conv2.0")
        )
        self.frequencies: Tensor
        self.register_buffer("frequencies", 10000.0 ** -(torch.arange(0, sizes.head_size, 2) / sizes.head_size))
        self.blocks = nn.ModuleList(
            _Block(weights / "transformer_blocks" / index, sizes, compact) for index in range(sizes.blocks)
        )
        self.output = Linear.load(weights / "proj_out", width, bins)
        self.compact, self.reads_pages, self.layers = compact, not compact, sizes.blocks
        self.kv_width = width if compact else 2 * sizes.heads * sizes.head_size
        self.conv_positions, self.conv_width = _POSITION_KERNEL - 1, 2 * width

    def int8_parts(self) -> list[nn.Module]:
        return list(self.blocks)[1:-1]  # the first and last set the precision of mel

    def embed(self, features: Tensor, cache: LayerCache) -> Tensor:
        h = mixed = self.input(features).float()
        for conv in self.position_convs:
            mixed = F.mish(conv(cache.with_last_inputs(mixed, self.conv_positions).mT).mT.float())
        return h + mixed

    def forward(self, features: Tensor, time: Tensor, cache: LayerCache) -> Tensor:
        """`time` is [1, modulations, width]."""
        h, positions = self.embed(features, cache), cache.positions(features)
        for_queries = for_keys = self._rotation(positions)
        if self.compact:
            past = torch.arange(cache.past, device=h.device).expand(positions.shape[0], -1)
            for_keys = self._rotation(torch.cat([past, positions], dim=1))
        modulations, delta, gate = time[0], None, None
        for index, block in enumerate(self.blocks):
            assert isinstance(block, _Block)
            shift, scale, attention_gate, mlp_shift, mlp_scale, mlp_gate = (
                modulations[_MODULATIONS * index + part] for part in range(_MODULATIONS)
            )
            h, x = cache.ops.norm(h, scale, shift, _EPS, cache.dtype, delta=delta, gate=gate)
            delta = block.attention(x, for_queries, for_keys, cache)
            h, x = cache.ops.norm(h, mlp_scale, mlp_shift, _EPS, cache.dtype, delta=delta, gate=attention_gate)
            delta, gate = block.mlp(x), mlp_gate
        _, x = cache.ops.norm(h, modulations[-2], modulations[-1], _EPS, cache.dtype, delta=delta, gate=gate)
        return self.output(x).float()

    def _rotation(self, positions: Tensor) -> Rotation:
        angles = positions[:, :, None].float() * self.frequencies
        return angles.cos(), angles.sin()


def time_modulations(weights: Weights, sizes: DitConfig, times: Tensor) -> Tensor:
    """[times, each block's modulations and then the output's 1 + scale and shift, width].

    The solver has few times, so this table stands in for four tenths of the estimator's weights.
    """
    width, mlp = sizes.width, weights / "time_embed.time_mlp"
    hidden = Linear.load(mlp / 0, _TIME_CODE, width)(time_code(times, _TIME_CODE // 2))
    embedding = F.silu(Linear.load(mlp / 2, width, width)(F.silu(hidden)))
    layers = {f"transformer_blocks.{index}.attn_norm.linear": (0, 1, 0, 0, 1, 0) for index in range(sizes.blocks)}
    return torch.cat(
        [
            Linear.load(weights / name, width, len(ones) * width)(embedding).unflatten(1, (-1, width))
            + torch.tensor(ones)[:, None]
            for name, ones in (layers | {"norm_out.linear": (1, 0)}).items()
        ],
        dim=1,
    )


class _Block(nn.Module):
    def __init__(self, weights: Weights, sizes: DitConfig, compact: bool) -> None:
        super().__init__()
        width, inner, attention = sizes.width, sizes.heads * sizes.head_size, weights / "attn"
        self.heads, self.compact = (sizes.heads, sizes.head_size), compact
        self.query = Linear.load(attention / "to_q", width, inner)
        self.key_value = Linear.fuse(attention, width, dict.fromkeys(["to_k", "to_v"], inner))
        self.attention_output = Linear.load(attention / "to_out.0", inner, width)
        self.expand = Linear.load(weights / "ff.ff.0.0", width, sizes.mlp_width)
        self.contract = Linear.load(weights / "ff.ff.2", sizes.mlp_width, width)

    def attention(self, x: Tensor, for_queries: Rotation, for_keys: Rotation, cache: LayerCache) -> Tensor:
        query, scale = cache.ops.rotate(self.query(x), *for_queries).unflatten(2, self.heads), self.heads[1] ** -0.5
        kv = cache.ops.rotate(self.key_value(cache.with_past(x) if self.compact else x), *for_keys)
        attend = cache.attend if self.compact else cache.self_attention
        return self.attention_output(attend(query, kv, scale, large_scores=True))

    def mlp(self, x: Tensor) -> Tensor:
        return self.contract(F.gelu(self.expand(x), approximate="tanh"))
