"""What is CosyVoice2's own in the vocoder: centred convolutions, and a source whose phase glides between frames."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.hift import Body, Pitch, Source, Vocoder, VocoderConfig

_FIRST_HOLD_BACK = 12  # frames; further ones change a sample by less than rounding does
_NOISE_SAMPLES = 1 << 21  # 87 s, after which it repeats


def build_vocoder(weights: Weights, config: VocoderConfig) -> Vocoder:
    pitch, source = Pitch(weights / "f0_predictor", config, [(1, 1)] * 5), GlidingSource(weights / "m_source", config)
    return Vocoder(config, pitch, source, Body(weights, config, lookahead=None), _FIRST_HOLD_BACK)


class GlidingSource(Source):
    """Its noise is Gaussian, and a seed is a place in the table."""

    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__(weights, config)
        # Mixing independent noise from each harmonic gives one Gaussian, scaled by the mix's norm.
        self.register_buffer("noise", _gaussian_noise() * self.mix.norm())

    def noise_start(self, seed: int) -> int:
        return seed % _NOISE_SAMPLES

    def tone(self, f0: Tensor, turns: Tensor, valid: Tensor) -> Tensor:
        config, size = self.config, self.config.frame_samples
        rates = f0[:, :, None] * torch.arange(1, config.harmonics + 1, device=f0.device) / config.sample_rate % 1
        # The phase is linear between frame centres, and flat outside the utterance's first and last.
        between = rates[:, 1:] * (valid[:, 1:] & valid[:, :-1])[:, :, None]
        slopes = torch.stack([F.pad(between, (0, 0, 1, 0)), F.pad(between, (0, 0, 0, 1))], dim=2)
        offsets = (torch.arange(size, device=f0.device) + (0.5 - size / 2)).view(2, -1, 1)
        angles = 2 * math.pi * torch.addcmul(turns[:, :, None, None], slopes[:, :, :, None], offsets)
        return (angles.sin() @ self.mix).flatten(2)


@cache
def _gaussian_noise() -> Tensor:
    return torch.randn(_NOISE_SAMPLES, generator=torch.Generator().manual_seed(0))
