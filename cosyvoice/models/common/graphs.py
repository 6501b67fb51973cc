"""The two heavy parts as functions of plain tensors, which is how ONNX, TensorRT and CUDA graphs take them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from cosyvoice.models.common.flow import Flow
from cosyvoice.models.common.masks import batch_mask
from cosyvoice.models.common.paged_cache import PastWithTails, StateLayout, allocate
from cosyvoice.models.cosyvoice2.config import VocoderConfig
from cosyvoice.models.cosyvoice2.estimator import TAIL_FRAMES, Estimator

Sizes = tuple[int, ...]  # the sizes that change from call to call
MIN_SIZE = 2  # tracers take a size of 1 for a constant; shorter inputs are padded and masked


class Port(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Signature:
    name: str
    ports: Callable[..., dict[str, Port]]  # from the sizes; inputs in their order, then outputs
    outputs: tuple[str, ...]
    smallest: Sizes
    typical: Sizes
    largest: tuple[Sizes, ...]  # where a back end needs bounds; a call that fits none of them runs on PyTorch

    def inputs(self, sizes: Sizes) -> dict[str, Port]:
        return {name: port for name, port in self.ports(*sizes).items() if name not in self.outputs}

    def allocate(self, sizes: Sizes, device: torch.device) -> dict[str, Tensor]:
        return {name: allocate(port.shape, port.dtype, device) for name, port in self.ports(*sizes).items()}


def fits(sizes: Sizes, bound: Sizes) -> bool:
    return all(size <= limit for size, limit in zip(sizes, bound, strict=True))


@dataclass(frozen=True)
class Call:
    """Fill the input tensors, `run`, and read the outputs before the executor's next call."""

    sizes: Sizes  # may exceed those asked for
    tensors: dict[str, Tensor]
    run: Callable[[], None]


class Executor(Protocol):
    """Runs one graph, for one worker."""

    def bind(self, sizes: Sizes) -> Call | None:
        """None if the sizes are out of its range."""


def step_signature(flow: Flow, layout: StateLayout) -> Signature:
    bins, chunk = flow.config.mel_bins, flow.config.chunk_frames

    def ports(rows: int, new: int, past: int) -> dict[str, Port]:
        tails = Port((rows, TAIL_FRAMES, layout.tail_width))
        return {
            "features": Port((rows, new, 4 * bins)),
            "time_bias": Port((1, *flow.time_biases.shape[1:])),
            "tails": tails,
            "past": Port((layout.layers, rows, past, layout.memory_width), layout.dtype),
            "past_lengths": Port((rows,), torch.int64),
            "lengths": Port((rows,), torch.int64),
            "chunk_ends": Port((new,), torch.int64),
            "velocity": Port((rows, new, bins)),
            "new_tails": tails,
            "memory": Port((layout.layers, rows, new, layout.memory_width), layout.dtype),
        }

    largest = ((32, 4 * chunk, 2000), (2, 2000, 750))  # many streams' chunks; one whole segment
    return Signature(
        "estimator", ports, ("velocity", "new_tails", "memory"), (2, MIN_SIZE, MIN_SIZE), (2, chunk, 300), largest
    )


def body_signature(config: VocoderConfig) -> Signature:
    def ports(rows: int, frames: int) -> dict[str, Port]:
        spectrum = Port((rows, config.fft_size + 2, frames * config.frame_samples // config.fft_hop + 1))
        return {"mel": Port((rows, frames, config.mel_bins)), "spectrum": spectrum, "output": spectrum}

    return Signature("vocoder", ports, ("output",), (1, MIN_SIZE), (1, 86), ((16, 140), (4, 440)))


class Step(nn.Module):
    """One estimator pass. It takes the saved state and the lengths, and returns only the new frames' state."""

    def __init__(self, estimator: Estimator, compact: bool, *, portable: bool) -> None:
        super().__init__()
        self.estimator, self._compact = estimator, compact
        self._past_type = _PortablePast if portable else _TensorPast

    def forward(
        self,
        features: Tensor,
        time_bias: Tensor,
        tails: Tensor,
        past: Tensor,
        past_lengths: Tensor,
        lengths: Tensor,
        chunk_ends: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mask = batch_mask(past.shape[2], past_lengths, lengths, chunk_ends)
        saved = self._past_type(mask, tails, lengths, self._compact, past)
        velocity = self.estimator(features, time_bias, saved)
        return velocity, saved.new_tails(), torch.stack(saved.new_memory)


class _TensorPast(PastWithTails):
    def __init__(self, mask: Tensor, tails: Tensor, lengths: Tensor, compact: bool, past: Tensor) -> None:
        super().__init__(mask, tails, lengths, compact)
        self._past = past
        self.new_memory: list[Tensor] = []

    def before_attention(self, memory: Tensor) -> Tensor:
        self.new_memory.append(memory)
        return torch.cat([self._past[len(self.new_memory) - 1], memory], dim=1)


class _PortablePast(_TensorPast):
    """Attention in the form that TensorRT fuses and float16 survives: the query scaled first, and a finite mask."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        assert self.mask is not None
        scores = torch.where(self.mask, (query * scale) @ key.transpose(2, 3), -1e4)
        return scores.softmax(dim=3) @ value
