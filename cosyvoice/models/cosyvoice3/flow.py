"""CosyVoice3's flow: almost no encoder, and a diffusion transformer (DiT) as the estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import FRAMES_PER_TOKEN
from cosyvoice.models.cache import CacheSpec, LayerCache
from cosyvoice.models.flow import Encoder, Estimator, FlowConfig, Lookahead, history_size, time_code
from cosyvoice.models.layers import Conv, Linear, Modulation
from cosyvoice.models.ops import Ops, Residual, Rotation

_POSITION_KERNEL, _POSITION_GROUPS = 31, 16
_TIME_CODE = 256
_EPS = 1e-6
_MODULATIONS = 6  # for each block: shift, 1 + scale and gate of its attention, then of its MLP


class LookaheadEncoder(Encoder):
    def __init__(self, weights: Weights, config: FlowConfig, channels: int) -> None:
        super().__init__()
        self.table: Tensor
        self.register_buffer("table", weights.take("input_embedding.weight", config.speech_vocab, config.mel_bins))
        self.lookahead = Lookahead(weights / "pre_lookahead_layer", config.mel_bins, channels, config.lookahead)
        self._chunk_tokens = config.chunk_tokens

    def cache_specs(self) -> dict[str, CacheSpec]:
        dtype = self.lookahead.behind.matmul.dtype
        return {"tokens": CacheSpec(1, 1, 0, self._chunk_tokens, 1, history_size(self), dtype, dtype)}

    def forward(self, tokens: Tensor, ops: Ops, caches: Mapping[str, LayerCache]) -> Tensor:
        x = self.lookahead(F.embedding(tokens.clamp(min=0), self.table), tokens, ops, caches["tokens"])
        return x.repeat_interleave(FRAMES_PER_TOKEN, dim=1)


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

    large_scores = True

    def __init__(self, weights: Weights, sizes: DitConfig, compact: bool = False) -> None:
        """If `compact`, attention caches its input and projects it each time: half the memory, more arithmetic."""
        super().__init__()
        width, bins, inputs = sizes.width, sizes.mel_bins, weights / "input_embed"
        x, prompt, mu, speaker = inputs.take("proj.weight", width, 4 * bins).split(bins, dim=1)
        self.input = Linear(torch.cat([x, mu, speaker, prompt], dim=1), inputs.take("proj.bias", width))
        self.position_convs = nn.ModuleList(
            Conv.load(
                inputs / "conv_pos_embed" / name, width, width, _POSITION_KERNEL, "causal", groups=_POSITION_GROUPS
            )
            for name in ("conv1.0", "conv2.0")
        )
        self.frequencies: Tensor
        self.register_buffer("frequencies", 10000.0 ** -(torch.arange(0, sizes.head_size, 2) / sizes.head_size))
        self.blocks = nn.ModuleList(
            _Block(weights / "transformer_blocks" / index, sizes, compact) for index in range(sizes.blocks)
        )
        self.output = Linear.load(weights / "proj_out", width, bins)
        self.gathers_past, self.layers, self.act = compact, sizes.blocks, nn.Mish()
        self.head_size = sizes.head_size
        self.kv_width = width if compact else 2 * sizes.heads * sizes.head_size

    def int8_parts(self) -> list[nn.Module]:
        return list(self.blocks)[1:-1]  # the first and last set the precision of mel

    def embed(self, features: Tensor, ops: Ops, cache: LayerCache) -> Tensor:
        h = mixed = ops.linear(features, self.input, dtype=torch.float32)
        for conv in self.position_convs:
            assert isinstance(conv, Conv)
            mixed = ops.conv(mixed, conv, cache.history, act=self.act).out
        return h + mixed

    def forward(self, features: Tensor, time: Tensor, ops: Ops, cache: LayerCache) -> Tensor:
        """`time` is [rows or 1, modulations, width]."""
        h, positions = self.embed(features, ops, cache), cache.positions(features)
        *modulations, scale, shift = time.split([1] * (_MODULATIONS * self.layers + 2), 1)
        rotation = with_past = self._rotation(positions)
        if self.gathers_past:
            past = torch.arange(cache.past, device=h.device).expand(positions.shape[0], -1)
            with_past = self._rotation(torch.cat([past, positions], dim=1))
        for index, block in enumerate(self.blocks):
            own = modulations[_MODULATIONS * index :][:_MODULATIONS]
            h = block(h, own, rotation, with_past, ops, cache)
        return ops.linear(h, self.output, norm=Modulation(scale, shift, _EPS), dtype=torch.float32)

    def _rotation(self, positions: Tensor) -> Rotation:
        """Each [rows, frames, head size / 2]."""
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
        self.heads, self.inner, self.act = (sizes.heads, sizes.head_size), inner, nn.GELU(approximate="tanh")
        names = ["to_q"] if compact else ["to_q", "to_k", "to_v"]
        self.attention_input = Linear.fuse(attention, width, dict.fromkeys(names, inner))
        self.key_value = Linear.fuse(attention, width, {"to_k": inner, "to_v": inner}) if compact else None
        self.attention_output = Linear.load(attention / "to_out.0", inner, width)
        self.expand = Linear.load(weights / "ff.ff.0.0", width, sizes.mlp_width)
        self.contract = Linear.load(weights / "ff.ff.2", sizes.mlp_width, width)

    def forward(
        self, h: Residual, own: Sequence[Tensor], rotation: Rotation, with_past: Rotation, ops: Ops, cache: LayerCache
    ) -> Residual:
        """`own` is its modulations. `with_past` has the rotation of the cached positions too."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = own
        x = ops.norm(h, Modulation(scale, shift, _EPS), self.attention_input.dtype)
        projected = ops.linear(x, self.attention_input)
        if self.key_value is None:
            query, kv = ops.rotate(projected.split([self.inner, 2 * self.inner], dim=2), rotation)
            attended = ops.attention(query.unflatten(2, self.heads), kv, cache, large_scores=True)
        else:
            [query] = ops.rotate([projected], rotation)
            [kv] = ops.rotate([ops.linear(cache.with_past(x), self.key_value)], with_past)
            attended = ops.attend(query.unflatten(2, self.heads), kv, cache.mask, large_scores=True)
        h = ops.linear(attended, self.attention_output, residual=h, gate=gate, deferred=True)
        x = ops.linear(h, self.expand, norm=Modulation(mlp_scale, mlp_shift, _EPS), act=self.act)
        return ops.linear(x, self.contract, residual=h, gate=mlp_gate, deferred=True)
