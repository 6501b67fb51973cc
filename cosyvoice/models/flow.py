"""What the families' flows share: speech tokens to mel, by an encoder and then Euler steps of an estimator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import FRAMES_PER_TOKEN, ChunkTask
from cosyvoice.models.cache import CACHED_PAGES, STEP, BatchShape, CacheBatch, CacheSpec, LayerCache, PagedCache
from cosyvoice.models.layers import Conv, Linear
from cosyvoice.models.ops import Ops

MAX_FRAMES = 15000  # the length of the fixed noise
BRANCHES = 2  # of classifier-free guidance; a request's rows in a batch are 2i, guided, and 2i + 1
ESTIMATOR = "estimator"  # its name as a stack in the cache


@dataclass(frozen=True)
class FlowConfig:
    speech_vocab: int
    speaker_size: int
    mel_bins: int
    chunk_tokens: int
    lookahead: int
    cfg_rate: float

    @classmethod
    def read(cls, flow: Section, chunk_tokens: int) -> "FlowConfig":
        return cls(
            speech_vocab=flow.integer("vocab_size"),
            speaker_size=flow.integer("spk_embed_dim"),
            mel_bins=flow.integer("output_size"),
            chunk_tokens=chunk_tokens,
            lookahead=flow.integer("pre_lookahead_len", 3),
            cfg_rate=flow.section("decoder").section("cfm_params").section("content").number("inference_cfg_rate"),
        )

    @property
    def chunk_frames(self) -> int:
        return self.chunk_tokens * FRAMES_PER_TOKEN


class Encoder(nn.Module):
    """Speech tokens to `mu`, the mel-shaped guide of the solver.

    `forward(tokens, ops, caches)` takes [rows, count + lookahead], with -1 past an utterance's end, and a `LayerCache`
    for each of `cache_specs`. It returns [rows, 2 * count, mel bins].
    """

    def cache_specs(self) -> dict[str, CacheSpec]:
        raise NotImplementedError


class Lookahead(nn.Module):
    """The layer of both encoders that mixes each token with the next few."""

    def __init__(self, weights: Weights, width: int, channels: int, lookahead: int) -> None:
        super().__init__()
        self.ahead = Conv.load(weights / "conv1", width, channels, lookahead + 1, "none", im2col=True)
        self.behind = Conv.load(weights / "conv2", channels, width, 3, "causal", im2col=True)
        self.act = nn.LeakyReLU(0.01)

    def forward(self, x: Tensor, tokens: Tensor, ops: Ops, cache: LayerCache) -> Tensor:
        x = x * (tokens >= 0)[:, :, None]
        ahead = ops.conv(x, self.ahead, cache.history, act=self.act).out
        return x[:, : ahead.shape[1]] + ops.conv(ahead, self.behind, cache.history).out


class Estimator(nn.Module):
    """The velocity that carries noise towards mel.

    `forward(features, time, ops, cache)` takes [rows, new, (x, mu, speaker, prompt mel)], one row of the time table or
    one for each row, and a `LayerCache`.
    """

    layers: int
    kv_width: int
    head_size: int
    output: Linear
    large_scores = False  # whether trained weights give attention scores in the thousands
    gathers_past = False  # whether it asks its cache for the past itself, and not through an attention of `Ops`
    kv_dtype: torch.dtype | None = None  # if not that of its matmuls

    def int8_parts(self) -> list[nn.Module]:
        raise NotImplementedError


def history_size(network: nn.Module) -> int:
    return sum(layer.carried * layer.inputs for layer in network.modules() if isinstance(layer, Conv))


class Flow(nn.Module):
    def __init__(
        self,
        weights: Weights,
        config: FlowConfig,
        encoder: Encoder,
        estimator: Estimator,
        time_table: Callable[[Tensor], Tensor],
        steps: int,
    ) -> None:
        """`time_table` gives all that the estimator needs to know of each time. It is asked once, here."""
        super().__init__()
        self.config, self.encoder, self.estimator = config, encoder, estimator
        self.speaker = SpeakerProjection(weights, config)
        # Rounded in this order, as in the model's own code: the time code multiplies a last digit by a thousand.
        times = 1 - torch.cos(torch.arange(steps + 1) / steps * (math.pi / 2))
        self.steps = steps
        self.step_sizes: Tensor
        self.seen_by_branch: Tensor
        self.time_table: Tensor
        self.noise: Tensor
        self.register_buffer("step_sizes", times.diff())
        is_x = torch.arange(4 * config.mel_bins) < config.mel_bins  # all that the unguided branch sees
        self.register_buffer("seen_by_branch", torch.stack([torch.ones_like(is_x), is_x]).float()[:, None])
        self.register_buffer("time_table", time_table(times[:-1]))
        noise = torch.randn(config.mel_bins, MAX_FRAMES, generator=torch.Generator().manual_seed(0))
        self.register_buffer("noise", noise.T.contiguous())  # [frames, mel bins]

    def cache_specs(self) -> dict[str, CacheSpec]:
        estimator, dtype = self.estimator, self.estimator.output.dtype
        spec = CacheSpec(
            steps=self.steps,
            branches=BRANCHES,
            layers=estimator.layers,
            positions=self.config.chunk_frames,
            kv_width=estimator.kv_width,
            history_size=history_size(estimator),
            kv_dtype=estimator.kv_dtype or dtype,
            history_dtype=dtype,
        )
        return {**self.encoder.cache_specs(), ESTIMATOR: spec}

    def encoder_inputs(self, tasks: Sequence[ChunkTask], shape: BatchShape) -> list[Tensor]:
        """The tokens, prompts' mel and speakers, padded to `shape`."""
        config = self.config
        tokens = np.full((shape.requests, shape.tokens + config.lookahead), -1, np.int64)
        prompts = np.zeros((shape.requests, shape.tokens * FRAMES_PER_TOKEN, config.mel_bins), np.float32)
        speakers = np.zeros((shape.requests, config.speaker_size), np.float32)
        for row, task in enumerate(tasks):
            first = task.cached * config.chunk_tokens
            known = task.tokens[first : task.stop + config.lookahead]
            tokens[row, : len(known)], speakers[row] = known, task.speaker.numpy()
            if len(mel := task.prompt_mel.numpy()[first * FRAMES_PER_TOKEN : task.stop * FRAMES_PER_TOKEN]):
                prompts[row, : len(mel)] = mel
        return [*map(torch.from_numpy, (tokens, prompts, speakers))]

    def encode(self, ops: Ops, cache: PagedCache, shape: BatchShape, inputs: Sequence[Tensor]) -> Tensor:
        """From the cache's table and the `encoder_inputs`: [requests, new, (noise, mu, speaker, prompt mel)]."""
        table, tokens, prompts, speakers = inputs
        stacks = self.encoder.cache_specs()
        caches = {name: CacheBatch(cache.place(name, table, shape)) for name in stacks}
        mu = self.encoder(tokens, ops, caches)
        for batch in caches.values():
            batch.save_history(batch.history.next_state())
        frames = table[:, CACHED_PAGES, None] * self.config.chunk_frames + torch.arange(mu.shape[1], device=mu.device)
        noise = self.noise[frames.clamp(max=MAX_FRAMES - 1)]
        return torch.cat([noise, mu, self.speaker(speakers)[:, None].expand_as(mu), prompts], dim=2)

    def times(self, table: Tensor) -> Tensor:
        """The time table's row for each branch of each request, at its own step."""
        return self.time_table[table[:, STEP, None].expand(-1, BRANCHES)].flatten(0, 1)

    def euler(self, features: Tensor, table: Tensor, velocity: Callable[[Tensor], Tensor]) -> Tensor:
        """Move each request's x on by its own step. `velocity` runs the estimator on both branches."""
        steps, bins = table[:, STEP], self.config.mel_bins
        both = velocity((features[:, None] * self.seen_by_branch).flatten(0, 1))
        guided, unguided = both.unflatten(0, (-1, BRANCHES)).unbind(1)
        change = unguided.lerp(guided, 1 + self.config.cfg_rate)
        x = torch.addcmul(features[:, :, :bins], self.step_sizes[steps][:, None, None], change)
        return torch.cat([x, features[:, :, bins:]], dim=2)


class SpeakerProjection(nn.Module):
    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        super().__init__()
        self.linear = Linear.load(weights / "spk_embed_affine_layer", config.speaker_size, config.mel_bins)

    def forward(self, speaker: Tensor) -> Tensor:
        return self.linear(F.normalize(speaker, dim=-1))


def time_code(times: Tensor, half: int) -> Tensor:
    """[times, 2 * half]: sines, then cosines."""
    angles = 1000 * times[:, None] * torch.exp(torch.arange(half) * (-math.log(1e4) / (half - 1)))
    return torch.cat([angles.sin(), angles.cos()], dim=1)
