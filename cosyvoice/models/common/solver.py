"""The flow: speech tokens to mel for a batch of requests, each continuing from its own pages."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.checkpoint.yaml_data import Section
from cosyvoice.models.base import FRAMES_PER_TOKEN, ChunkTask
from cosyvoice.models.common.attention import LayerCache
from cosyvoice.models.common.layers import Linear
from cosyvoice.models.common.paged_cache import CacheBatch, CacheSpec, PagedCache, PageSpan

MAX_FRAMES = 15000  # the length of the fixed noise
BRANCHES = 2  # of classifier-free guidance; a request's rows in a batch are 2i, guided, and 2i + 1
ESTIMATOR = "estimator"  # its name as a graph, and as a stack in the cache

# (features [rows, new, 4 * mel bins], solver step, the estimator's cache) to velocity [rows, new, mel bins]
Velocity = Callable[[Tensor, int, CacheBatch], Tensor]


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

    `forward(tokens, count, caches)` takes [batch, count + up to `lookahead`], with -1 past an utterance's end, and a
    `LayerCache` for each of `cache_specs`. It returns [batch, 2 * count, mel bins].
    """

    cache_specs: Mapping[str, CacheSpec]


class Estimator(nn.Module):
    """The velocity that carries noise towards mel.

    `forward(features, time, cache)` takes [rows, new, (x, mu, speaker, prompt mel)], one row of the time table or one
    for each row, and a `LayerCache`.
    """

    layers: int
    kv_width: int
    conv_positions: int
    conv_width: int
    kv_dtype = torch.float32

    def int8_parts(self) -> list[nn.Module]:
        raise NotImplementedError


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
        self.step_sizes: list[float] = times.diff().tolist()
        self.time_table: Tensor
        self.noise: Tensor
        self.register_buffer("time_table", time_table(times[:-1]))
        noise = torch.randn(config.mel_bins, MAX_FRAMES, generator=torch.Generator().manual_seed(0))
        self.register_buffer("noise", noise.T.contiguous())  # [frames, mel bins]

    def cache_specs(self) -> dict[str, CacheSpec]:
        estimator = self.estimator
        spec = CacheSpec(
            steps=len(self.step_sizes),
            branches=BRANCHES,
            layers=estimator.layers,
            positions=self.config.chunk_frames,
            kv_width=estimator.kv_width,
            conv_positions=estimator.conv_positions,
            conv_width=estimator.conv_width,
            kv_dtype=estimator.kv_dtype,
        )
        return {**self.encoder.cache_specs, ESTIMATOR: spec}

    def velocity(self, features: Tensor, step: int, batch: CacheBatch) -> Tensor:
        """A `Velocity` on eager PyTorch."""
        cache = batch.layer_cache(step)
        velocity = self.estimator(features, self.time_table[step : step + 1], cache)
        batch.conv_state[step] = cache.next_conv_state()
        return velocity

    def solve(
        self, velocity: Velocity, tasks: Sequence[ChunkTask], cache: PagedCache, *, chunked: bool
    ) -> Generator[None, None, list[Tensor]]:
        """Return each task's mel [frames, mel bins] from its `start` on. Pauses after each Euler step."""
        bins, cfg_rate = self.config.mel_bins, self.config.cfg_rate
        ranges = [range(task.cached * self.config.chunk_tokens, task.stop) for task in tasks]
        spans = [PageSpan(task.block_table, task.cached, len(own)) for task, own in zip(tasks, ranges, strict=True)]
        batches = cache.batch(spans, chunked=chunked)
        features = self._features(tasks, ranges, batches)[:, None].repeat(1, BRANCHES, 1, 1)
        features[:, 1, :, bins:] = 0  # the unguided branch sees x alone
        x = features[..., :bins]  # [tasks, branches, new, mel bins], advanced in place
        for step, size in enumerate(self.step_sizes):
            both = velocity(features.flatten(0, 1), step, batches[ESTIMATOR]).unflatten(0, (-1, BRANCHES))
            x += size * ((1 + cfg_rate) * both[:, :1] - cfg_rate * both[:, 1:])
            yield
        for batch in batches.values():
            batch.commit()
        return [
            mel[(task.start - own.start) * FRAMES_PER_TOKEN : len(own) * FRAMES_PER_TOKEN].clone()
            for task, own, mel in zip(tasks, ranges, x[:, 0], strict=True)
        ]

    def _features(self, tasks: Sequence[ChunkTask], ranges: list[range], batches: dict[str, CacheBatch]) -> Tensor:
        """The estimator's input at the first step: [tasks, new, (noise, mu, speaker, prompt mel)]."""
        device, count = self.noise.device, max(map(len, ranges))
        tokens, prompt = [], torch.zeros(len(tasks), count * FRAMES_PER_TOKEN, self.config.mel_bins)
        for task, own, row in zip(tasks, ranges, prompt, strict=True):
            tokens.append(torch.tensor(task.tokens[own.start : own.stop + self.config.lookahead]))
            if len(known := task.prompt_mel[own.start * FRAMES_PER_TOKEN : own.stop * FRAMES_PER_TOKEN]):
                row[: len(known)] = known

        caches: dict[str, LayerCache] = {name: batches[name].layer_cache(0) for name in self.encoder.cache_specs}
        mu = self.encoder(pad_sequence(tokens, batch_first=True, padding_value=-1).to(device), count, caches)
        for name, cache in caches.items():
            batches[name].conv_state[0] = cache.next_conv_state()
        frames = batches[ESTIMATOR].past_lengths[::BRANCHES, None] + torch.arange(mu.shape[1], device=device)
        noise = self.noise[frames.clamp(max=MAX_FRAMES - 1)]
        speaker = self.speaker(torch.stack([task.speaker for task in tasks]).to(device))[:, None].expand_as(mu)
        return torch.cat([noise, mu, speaker, prompt.to(device)], dim=2)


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
