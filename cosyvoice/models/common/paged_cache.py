"""What the flow remembers of the chunks it has finished, and how a batch reads and extends that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cosyvoice.models.common.masks import batch_mask, chunk_ends, chunk_mask
from cosyvoice.models.cosyvoice2.config import FRAMES_PER_TOKEN
from cosyvoice.models.cosyvoice2.encoder import EncoderState
from cosyvoice.models.cosyvoice2.estimator import TAIL_FRAMES, Past

ALIGNMENT = 256
_TOUCH_EVERY_BYTES = 1024  # under a page, so that PyTorch finds enough elements to share out
_CACHE_SKEW = 16  # numbers; frames exactly a page apart would compete for the same few cache lines
BRANCHES = 2  # guided and unguided; a request's rows in a batch are 2i and 2i + 1


@dataclass(frozen=True)
class FlowState:
    """Never changed once made: a call adds one block, so streams in one voice share that voice's blocks."""

    tokens: int = 0
    encoder: EncoderState = field(default_factory=EncoderState)
    tails: Tensor | None = None  # [steps, branches, TAIL_FRAMES, tail width]
    blocks: tuple[Tensor, ...] = ()  # each [steps, layers, branches, frames, memory width]

    @property
    def frames(self) -> int:
        return self.tokens * FRAMES_PER_TOKEN


@dataclass(frozen=True)
class StateLayout:
    steps: int
    layers: int
    memory_width: int
    tail_width: int
    compact: bool
    dtype: torch.dtype
    device: torch.device

    def block_bytes(self, frames: int) -> int:
        return self.steps * self.layers * BRANCHES * frames * self.memory_width * self.dtype.itemsize

    def new_block(self, frames: int) -> Tensor:
        block = allocate((self.steps, self.layers, BRANCHES, frames, self.memory_width), self.dtype, self.device)
        if self.device.type == "cpu":
            # Fault the pages in on all cores at once. Left to the solver, one core would do it while the others wait.
            block.view(-1)[:: _TOUCH_EVERY_BYTES // self.dtype.itemsize].zero_()
        return block


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised memory, aligned as TensorRT requires; CUDA's allocator does that by itself."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks for huge pages, which makes the first write to a large array several times as fast.
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % ALIGNMENT :][:size]).view(dtype).view(shape)


class History:
    """The saved states of a batch, and the blocks being written for those that keep their new frames."""

    def __init__(
        self,
        layout: StateLayout,
        states: Sequence[FlowState],
        frames: Sequence[int],
        keep: Sequence[bool],
        chunk: int | None,
    ) -> None:
        self.layout, self.states, self.frames, self.chunk = layout, states, frames, chunk
        self.rows = BRANCHES * len(states)
        self.past, self.new = max(state.frames for state in states), max(frames)
        self.blocks = {index: layout.new_block(count) for index, count in enumerate(frames) if keep[index]}
        blank = torch.zeros(layout.steps, BRANCHES, TAIL_FRAMES, layout.tail_width, device=layout.device)
        # Each step reads its tails, then replaces them.
        self.tails = torch.cat([blank if state.tails is None else state.tails for state in states], dim=1)
        self.ragged = any(state.frames != self.past for state in states) or min(frames) != self.new
        self.chunk_ends = chunk_ends(self.new, chunk, layout.device)
        self.lengths = self._per_row(frames)
        self.past_lengths = self._per_row([state.frames for state in states])

    def _per_row(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([value for value in values for _ in range(BRANCHES)], device=self.layout.device)

    @cached_property
    def mask(self) -> Tensor | None:
        if not self.ragged:
            return chunk_mask(self.past, self.new, self.chunk, self.layout.device)
        return batch_mask(self.past, self.past_lengths, self.lengths, self.chunk_ends)

    @cached_property
    def scratch(self) -> Tensor:
        """Room for one layer's saved and new frames. Padding is masked, but must be finite, so it starts as zeros."""
        width = self.layout.memory_width
        shape = (self.rows, self.past + self.new, width + _CACHE_SKEW)
        return torch.zeros(shape, dtype=self.layout.dtype, device=self.layout.device)[..., :width]

    def read(self, step: int, layers: int | slice, out: Tensor) -> None:
        """Copy saved frames to the start of `out`, which is [(layers,) rows, frames, width]."""
        for index, state in enumerate(self.states):
            start, rows = 0, out[..., rows_of(index), :, :]
            for block in state.blocks:
                rows[..., start : start + block.shape[3], :] = block[step, layers]
                start += block.shape[3]

    def write(self, step: int, layers: int | slice, memory: Tensor) -> None:
        """Save new frames from `memory`, which is [(layers,) rows, new, width]."""
        for index, block in self.blocks.items():
            block[step, layers] = memory[..., rows_of(index), : block.shape[3], :]

    def state_after(self, index: int, encoder: EncoderState) -> FlowState:
        state = self.states[index]
        if index not in self.blocks:
            return state
        tokens = state.tokens + self.frames[index] // FRAMES_PER_TOKEN
        return FlowState(tokens, encoder, self.tails[:, rows_of(index)].clone(), (*state.blocks, self.blocks[index]))


def rows_of(index: int) -> slice:
    return slice(BRANCHES * index, BRANCHES * (index + 1))


class PastWithTails(Past):
    """Feeds each causal convolution its saved inputs, and collects the ones to save."""

    def __init__(self, mask: Tensor | None, tails: Tensor, lengths: Tensor, compact: bool) -> None:
        super().__init__(mask)
        self.compact = compact
        self._tails, self._offset = tails, 0
        self._last_frames = (lengths[:, None] + torch.arange(TAIL_FRAMES, device=lengths.device))[:, :, None]
        self._new_tails: list[Tensor] = []

    def before_conv(self, x: Tensor) -> Tensor:
        channels = x.shape[2]
        padded = torch.cat([self._tails[:, :, self._offset : self._offset + channels], x], dim=1)
        self._offset += channels
        self._new_tails.append(padded.gather(1, self._last_frames.expand(-1, -1, channels)))
        return padded

    def new_tails(self) -> Tensor:
        return torch.cat(self._new_tails, dim=2)


class BlockPast(PastWithTails):
    """Reads a `History` one layer at a time, through a scratch buffer small enough to stay in the CPU's cache."""

    def __init__(self, history: History, step: int) -> None:
        super().__init__(history.mask, history.tails[step], history.lengths, history.layout.compact)
        self._history, self._step, self._layer = history, step, -1

    def before_attention(self, memory: Tensor) -> Tensor:
        history = self._history
        self._layer += 1
        history.write(self._step, self._layer, memory)
        if not history.past:
            return memory
        history.read(self._step, self._layer, history.scratch)
        history.scratch[:, history.past :] = memory
        return history.scratch
