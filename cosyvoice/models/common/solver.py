"""The flow: speech tokens to mel for a batch of requests, each continuing from its own pages."""

import math
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import FRAMES_PER_TOKEN, MIN_SIZE, ChunkTask, Runtime
from cosyvoice.models.common.buckets import CAPTURED_CHUNKS, flow_batches
from cosyvoice.models.common.estimator_program import run_step
from cosyvoice.models.common.ops import Ops
from cosyvoice.models.common.paged_cache import BatchPlace, BatchShape, CacheBatch, CacheSpec, PagedCache, PageSpan
from cosyvoice.models.layers import Linear

MAX_FRAMES = 15000  # the length of the fixed noise
BRANCHES = 2  # of classifier-free guidance; a request's rows in a batch are 2i, guided, and 2i + 1
ESTIMATOR = "estimator"  # its name as a graph, and as a stack in the cache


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

    `forward(tokens, count, caches)` takes [batch, count + lookahead], with -1 past an utterance's end, and a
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
    compact: bool  # attention caches its input, not keys and values
    kv_dtype = torch.float32
    reads_pages = True  # through `self_attention` alone, if a kernel can

    def int8_parts(self) -> list[nn.Module]:
        raise NotImplementedError


class SolverState(NamedTuple):
    x: Tensor  # [requests, new, mel bins]
    conditions: Tensor  # [requests, new, (mu, speaker, prompt mel)]
    table: Tensor
    shape: BatchShape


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
        self.steps: Tensor
        self.step_sizes: Tensor
        self.seen_by_branch: Tensor
        self.time_table: Tensor
        self.noise: Tensor
        self.register_buffer("steps", torch.arange(steps))
        self.register_buffer("step_sizes", times.diff())
        is_x = torch.arange(4 * config.mel_bins) < config.mel_bins  # all that the unguided branch sees
        self.register_buffer("seen_by_branch", torch.stack([torch.ones_like(is_x), is_x]).float()[:, None])
        self.register_buffer("time_table", time_table(times[:-1]))
        noise = torch.randn(config.mel_bins, MAX_FRAMES, generator=torch.Generator().manual_seed(0))
        self.register_buffer("noise", noise.T.contiguous())  # [frames, mel bins]

    def cache_specs(self) -> dict[str, CacheSpec]:
        estimator = self.estimator
        spec = CacheSpec(
            steps=len(self.steps),
            branches=BRANCHES,
            layers=estimator.layers,
            positions=self.config.chunk_frames,
            kv_width=estimator.kv_width,
            conv_positions=estimator.conv_positions,
            conv_width=estimator.conv_width,
            kv_dtype=estimator.kv_dtype,
        )
        return {**self.encoder.cache_specs, ESTIMATOR: spec}

    def solve(
        self, runtime: Runtime, tasks: Sequence[ChunkTask], cache: PagedCache, *, chunked: bool
    ) -> Generator[None, None, list[Tensor]]:
        """Return each task's mel [frames, mel bins] from its `start` on, on the host. Pauses after each Euler step."""
        chunk = self.config.chunk_tokens
        spans = [PageSpan(task.block_table, task.cached, task.stop - task.cached * chunk) for task in tasks]
        groups = list(flow_batches(spans, chunk, chunked, runtime.max_chunks))
        states = [
            self.begin(runtime, cache, [tasks[i] for i in own], [spans[i] for i in own], shape) for own, shape in groups
        ]
        for step in range(len(self.steps)):
            states = [self.advance(runtime, cache, state, step) for state in states]
            yield
        mels = torch.cat([state.x.flatten(0, 1) for state in states]).cpu()
        results, row = {}, 0
        for own, shape in groups:
            batch = mels[row : (row := row + shape.requests * shape.tokens * FRAMES_PER_TOKEN)].unflatten(
                0, (shape.requests, -1)
            )
            for index, mel in zip(own, batch, strict=False):
                skipped = tasks[index].start - tasks[index].cached * chunk
                results[index] = mel[skipped * FRAMES_PER_TOKEN : spans[index].tokens * FRAMES_PER_TOKEN]
        return [results[index] for index in range(len(tasks))]

    def begin(
        self,
        runtime: Runtime,
        cache: PagedCache,
        tasks: Sequence[ChunkTask],
        spans: Sequence[PageSpan],
        shape: BatchShape,
    ) -> SolverState:
        """Run the encoder."""
        config = self.config
        tokens = np.full((shape.requests, shape.tokens + config.lookahead), -1, np.int64)
        prompts = np.zeros((shape.requests, shape.tokens * FRAMES_PER_TOKEN, config.mel_bins), np.float32)
        speakers = np.zeros((shape.requests, config.speaker_size), np.float32)
        for row, task in enumerate(tasks):
            first = task.cached * config.chunk_tokens
            known = task.tokens[first : task.stop + config.lookahead]
            tokens[row, : len(known)], speakers[row] = known, task.speaker.numpy()
            if len(mel := task.prompt_mel[first * FRAMES_PER_TOKEN : task.stop * FRAMES_PER_TOKEN]):
                prompts[row, : len(mel)] = mel.numpy()
        inputs = cache.table(spans, shape), *map(torch.from_numpy, (tokens, prompts, speakers))
        x, conditions = runtime.run(self._key("encoder", cache, shape), partial(self._encode, cache, shape), *inputs)
        if (
            runtime.ops.reads_pages
            and self.estimator.reads_pages
            and ESTIMATOR not in runtime.executors
            and shape.chunked
        ):
            shape = replace(shape, past_pages=MAX_FRAMES // config.chunk_frames)  # so one graph serves any past
        return SolverState(x, conditions, cache.table(spans, shape).to(x.device, non_blocking=True), shape)

    def advance(self, runtime: Runtime, cache: PagedCache, state: SolverState, step: int) -> SolverState:
        """Take one Euler step."""
        function, inputs = partial(self._euler, runtime, cache, state.shape), (*state[:3], self.steps[step : step + 1])
        return state._replace(x=runtime.run(self._key(ESTIMATOR, cache, state.shape), function, *inputs)[0])

    def _key(self, name: str, cache: PagedCache, shape: BatchShape) -> Hashable | None:
        is_captured = shape.is_padded and shape.tokens <= CAPTURED_CHUNKS * self.config.chunk_tokens
        return (name, cache, shape) if is_captured else None

    def _encode(self, cache: PagedCache, shape: BatchShape, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        table, tokens, prompts, speakers = inputs
        caches = {
            name: CacheBatch(cache.place(name, table, shape, self.steps[:1]), Ops())
            for name in self.encoder.cache_specs
        }
        mu = self.encoder(tokens, shape.tokens, caches)
        for batch in caches.values():
            batch.save_conv_state(batch.next_conv_state())
        frames = table[:, :1] * self.config.chunk_frames + torch.arange(mu.shape[1], device=mu.device)
        conditions = torch.cat([mu, self.speaker(speakers)[:, None].expand_as(mu), prompts], dim=2)
        return self.noise[frames.clamp(max=MAX_FRAMES - 1)], conditions

    def _euler(self, runtime: Runtime, cache: PagedCache, shape: BatchShape, inputs: Sequence[Tensor]) -> tuple[Tensor]:
        (x, conditions, table, step), cfg_rate = inputs, self.config.cfg_rate
        features = (torch.cat([x, conditions], dim=2)[:, None] * self.seen_by_branch).flatten(0, 1)
        place = cache.place(ESTIMATOR, table, shape, step)
        both = self.velocity(runtime, features, self.time_table[step], place).unflatten(0, (-1, BRANCHES))
        return (x + self.step_sizes[step] * ((1 + cfg_rate) * both[:, 0] - cfg_rate * both[:, 1]),)

    def velocity(self, runtime: Runtime, features: Tensor, time: Tensor, place: BatchPlace) -> Tensor:
        """[rows, new, 4 * mel bins] to [rows, new, mel bins], on the estimator's executor if that takes the sizes."""
        if session := runtime.sessions.get(ESTIMATOR):
            return run_step(session, features, time, place)
        batch, executor = CacheBatch(place, runtime.ops), runtime.executors.get(ESTIMATOR)
        if not (call := executor and executor.bind((batch.rows, batch.new, max(batch.past, MIN_SIZE)))):
            velocity = self.estimator(features, time, batch)
            batch.save_conv_state(batch.next_conv_state())
            return velocity
        tensors = call.tensors
        tensors["features"].copy_(features)
        tensors["time"].copy_(time)
        for name in ("conv_state", "past_lengths", "lengths", "kept_lengths", "chunk_ends"):
            tensors[name].copy_(getattr(batch, name))
        batch.gather(tensors["past_kv"])
        call.run()
        batch.scatter(tensors["new_kv"])
        batch.save_conv_state(tensors["next_conv_state"])
        return tensors["velocity"]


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
