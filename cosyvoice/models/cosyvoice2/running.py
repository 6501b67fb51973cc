"""CosyVoice2's vocoder on a CPU, where arithmetic costs more than calls do: no convolution computes a frame twice.

Each keeps the inputs that it will need again, and gives the outputs that are final, so it runs behind the one before.
"""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.models.common.hift import Snake, VocoderConfig
from cosyvoice.models.common.ops import Ops
from cosyvoice.models.layers import Conv


def lag_frames(config: VocoderConfig) -> int:
    """How far the body's output is behind its input, at most. A first pass needs more than that."""

    def columns(kernel: int, dilations: Sequence[int]) -> int:
        return kernel // 2 * (sum(dilations) + len(dilations))

    blocks, lag, rate = max(map(columns, config.block_kernels, config.block_dilations)), 4.0, 1
    for factor, source in zip(config.rates, map(columns, config.source_kernels, config.source_dilations), strict=True):
        rate *= factor
        lag = max(lag + factor / rate, (source + 1) / rate) + blocks / rate
    return math.ceil(lag)


class RunningPass:
    """A `BodyPass` over one utterance's next frames. `held` is the `holds` of the pass before, or empty."""

    def __init__(self, held: Sequence[Tensor], last: bool) -> None:
        self._held, self._is_first, self._is_last = iter(held), not held, last
        self.holds: list[Tensor] = []

    def _padded(self, x: Tensor, before: int, after: int) -> Tensor:
        """With zeros at the utterance's ends."""
        x = F.pad(x, (before, 0)) if self._is_first else torch.cat([next(self._held), x], dim=2)
        return F.pad(x, (0, after)) if self._is_last else x

    def masked(self, x: Tensor) -> Tensor:
        return x

    def convolve(self, conv: Conv, x: Tensor) -> Tensor:
        x = self._padded(x, conv.padding, conv.padding)
        y = conv(x, padding=0)
        self.holds.append(x[:, :, y.shape[2] * conv.stride :].clone())
        return y

    def snake_conv(self, snake: Snake, conv: Conv, x: Tensor) -> Tensor:
        return self.convolve(conv, snake(x, Ops(), dtype=conv.weight.dtype))

    def upsample(self, conv: Conv, x: Tensor, extra_column: bool) -> Tensor:
        rate = conv.stride
        earlier = conv.reach // rate  # inputs that reach into a later one's outputs
        x = self._padded(x, earlier, 1)
        self.holds.append(x[:, :, x.shape[2] - earlier :].clone())
        start = earlier * rate + conv.padding * self._is_first
        y = conv(x, padding=0)[:, :, start : x.shape[2] * rate - (rate - conv.padding) * self._is_last]
        return torch.cat([y[:, :, 1:2], y], dim=2) if extra_column and self._is_first else y

    def add(self, *parts: Tensor) -> Tensor:
        """As far as the one that is furthest behind."""
        whole = [self._padded(part, 0, 0) for part in parts]
        count = min(part.shape[2] for part in whole)
        self.holds += [part[:, :, count:].clone() for part in whole]
        return reduce(torch.add, (part[:, :, :count] for part in whole))
