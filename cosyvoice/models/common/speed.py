"""Changing the speaking rate by resampling the mel, piece by piece."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stretch:
    """Linear interpolation in time. A stream's length is unknown, so it reads at exactly `speed` frames per frame."""

    speed: float
    kept: Tensor | None = None  # the last input frames, which the next output still needs
    received: int = 0
    made: int = 0

    def advance(self, mel: Tensor, *, last: bool) -> tuple[Tensor, "Stretch"]:
        if self.speed == 1:
            return mel, self
        received = self.received + len(mel)
        known = mel if self.kept is None else torch.cat([self.kept, mel])
        count, step = int(received / self.speed), self.speed
        if not last:
            count = max(min(count, math.floor((received - 0.5) / step - 0.5) + 1), self.made)
        elif not self.received and count:
            step = received / count  # the whole utterance at once fits its ends exactly
        position = ((torch.arange(self.made, count, dtype=torch.float64) + 0.5) * step - 0.5).clamp(0, received - 1)
        left = position.long() - (received - len(known))
        share = position.frac().float()[:, None]
        stretched = torch.lerp(known[left], known[(left + 1).clamp(max=len(known) - 1)], share)
        return stretched, replace(self, kept=known[-math.ceil(self.speed) - 2 :], received=received, made=count)
