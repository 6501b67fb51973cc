"""The vocoder's excitation: harmonics of the pitch, plus noise."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.cosyvoice2.config import VocoderConfig

_NOISE_BLOCK = 4800


class Source(nn.Module):
    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        self.mix: Tensor
        self.bias: Tensor
        self.register_buffer("mix", weights.take("l_linear.weight", 1, config.harmonics)[0])
        self.register_buffer("bias", weights.take("l_linear.bias", 1))

    def forward(self, f0: Tensor, start_phase: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the source [batch, samples] and the phase after each frame [batch, frames, harmonics].

        `f0` is [batch, frames] and `noise` is [batch, samples] of unit variance. Phases are in turns, wrapped, and
        summed in float64 on the CPU: float32 drifts audibly within seconds, and Apple GPUs have no float64.
        """
        config, size = self.config, self.config.frame_samples
        rates = f0.cpu().double()[:, :, None] * torch.arange(1, config.harmonics + 1) / config.sample_rate % 1
        phases = (start_phase[:, None] + size * rates.cumsum(dim=1)) % 1

        # The phase is linear between frame centres, and flat outside the first and last of them.
        between = rates[:, 1:].float().to(f0.device)
        slopes = torch.stack([F.pad(between, (0, 0, 1, 0)), F.pad(between, (0, 0, 0, 1))], dim=2)
        offsets = (torch.arange(size, device=f0.device) + 0.5 - size / 2).view(2, -1, 1)
        turns = phases.float().to(f0.device)[:, :, None, None] + slopes[:, :, :, None] * offsets
        tone = (torch.sin(2 * math.pi * turns) @ self.mix).flatten(2)  # [batch, frames, size]

        # Mixing independent noise from each harmonic gives one Gaussian, scaled by the mix's norm.
        hiss = noise.view_as(tone) * self.mix.norm()
        voiced = (f0 > config.voiced_threshold)[:, :, None]
        amplitude = config.sine_amplitude
        wave = torch.where(voiced, amplitude * tone + config.voiced_noise * hiss, amplitude / 3 * hiss)
        return torch.tanh(wave + self.bias).flatten(1), phases


def source_noise(seed: int, start: int, count: int) -> Tensor:
    """Gaussian noise that depends only on the seed and each sample's position, however a stream is cut."""
    blocks = range(start // _NOISE_BLOCK, math.ceil((start + count) / _NOISE_BLOCK))
    noise = np.concatenate([np.random.default_rng([seed, i]).standard_normal(_NOISE_BLOCK, np.float32) for i in blocks])
    return torch.from_numpy(noise[start % _NOISE_BLOCK :][:count])
