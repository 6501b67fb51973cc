"""CosyVoice2's vocoder networks. Their convolutions see both sides, so padding must be zeroed before each."""

import math
from functools import reduce
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.hift import BlockPass, Fusion, Snake, VocoderConfig
from cosyvoice.models.common.ops import Ops, masked
from cosyvoice.models.layers import Conv, FrameConv, Linear

_NOISE_BLOCK = 4800


class Source(nn.Module):
    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        self.mix: Tensor
        self.bias: Tensor
        self.register_buffer("mix", weights.take("l_linear.weight", 1, config.harmonics)[0])
        self.register_buffer("bias", weights.take("l_linear.bias", 1))

    def forward(self, f0: Tensor, turns: Tensor, noise: Tensor, valid: Tensor | None = None) -> Tensor:
        """Return [batch, samples]. `turns` is each frame's phases, and `noise` is [batch, samples] of unit variance."""
        config, size = self.config, self.config.frame_samples
        rates = f0[:, :, None] * torch.arange(1, config.harmonics + 1, device=f0.device) / config.sample_rate % 1

        # The phase is linear between frame centres, and flat outside the first and last of them.
        between = masked(rates, valid)[:, 1:]
        slopes = torch.stack([F.pad(between, (0, 0, 1, 0)), F.pad(between, (0, 0, 0, 1))], dim=2)
        offsets = (torch.arange(size, device=f0.device) + 0.5 - size / 2).view(2, -1, 1)
        turns = turns[:, :, None, None] + slopes[:, :, :, None] * offsets
        tone = (torch.sin(2 * math.pi * turns) @ self.mix).flatten(2)  # [batch, frames, size]

        # Mixing independent noise from each harmonic gives one Gaussian, scaled by the mix's norm.
        hiss = noise.view_as(tone) * self.mix.norm()
        voiced = (f0 > config.voiced_threshold)[:, :, None]
        amplitude = config.sine_amplitude
        wave = torch.where(voiced, amplitude * tone + config.voiced_noise * hiss, amplitude / 3 * hiss)
        return torch.tanh(wave + self.bias).flatten(1)


def source_noise(seed: int, start: int, count: int) -> Tensor:
    """Gaussian noise that depends only on the seed and each sample's position, however a stream is cut."""
    blocks = range(start // _NOISE_BLOCK, math.ceil((start + count) / _NOISE_BLOCK))
    noise = np.concatenate([np.random.default_rng([seed, i]).standard_normal(_NOISE_BLOCK, np.float32) for i in blocks])
    return torch.from_numpy(noise[start % _NOISE_BLOCK :][:count])


class Pitch(nn.Module):
    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        width = config.pitch_width
        self.convs = nn.ModuleList(
            FrameConv(weights / "condnet" / (2 * i), width if i else config.mel_bins, width, 3) for i in range(5)
        )
        self.output = Linear.load(weights / "classifier", width, 1)

    def forward(self, mel: Tensor, valid: Tensor | None = None) -> Tensor:
        """[batch, frames, mel bins] to [batch, frames], in Hz. `valid` is [batch, frames, 1]."""
        for conv in self.convs:
            mel = masked(F.elu(conv(F.pad(mel, (0, 0, 1, 1)))), valid)
        return self.output(mel)[..., 0].abs()


class BodyPass(BlockPass, Protocol):
    def masked(self, x: Tensor) -> Tensor: ...

    def convolve(self, conv: Conv, x: Tensor) -> Tensor: ...

    def upsample(self, conv: Conv, x: Tensor, extra_column: bool) -> Tensor:
        """The spectrum has one more column than the last stage, which gets a copy of its second in front."""


class Body(nn.Module):
    """The convolutions, which are nearly all of the vocoder's work."""

    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        self.slope, width = config.slope, config.width
        self.input = Conv(weights / "conv_pre", config.mel_bins, width, 7)
        self.upsamplers = nn.ModuleList(
            Conv(weights / "ups" / index, width >> index, width >> (index + 1), kernel, stride=rate, transposed=True)
            for index, (kernel, rate) in enumerate(zip(config.rate_kernels, config.rates, strict=True))
        )
        self.fusions = nn.ModuleList(Fusion(weights, config, index, padded=True) for index in range(len(config.rates)))
        self.output = Conv(weights / "conv_post", width >> len(config.rates), config.fft_size + 2, 7)

    def forward(self, mel: Tensor, spectrum: Tensor, lengths: Tensor | None = None, ops: Ops | None = None) -> Tensor:
        """Return log magnitudes then phases, in the shape of `spectrum`.

        `mel` is [batch, frames, mel bins]. Past each row's frames in `lengths`, both inputs are zeros.
        """
        return self.through(_WindowPass(mel.shape[1], lengths, ops or Ops()), mel, spectrum)

    def through(self, run: BodyPass, mel: Tensor, spectrum: Tensor) -> Tensor:
        h = run.convolve(self.input, mel.transpose(1, 2))
        for upsampler, fusion in zip(self.upsamplers, self.fusions, strict=True):
            assert isinstance(upsampler, Conv) and isinstance(fusion, Fusion)
            h = run.upsample(upsampler, run.masked(F.leaky_relu(h, self.slope)), fusion is self.fusions[-1])
            h = fusion(h, run.convolve(fusion.source_input, spectrum), run)
        return run.convolve(self.output, run.masked(F.leaky_relu(h, 0.01))).float()


class _WindowPass:
    """Each row is all there is, with zeros on both sides."""

    def __init__(self, frames: int, lengths: Tensor | None, ops: Ops) -> None:
        self._ops = ops
        self._measure(frames, lengths)

    def _measure(self, size: int, lengths: Tensor | None) -> None:
        self._lengths = lengths
        self._valid = None if lengths is None else torch.arange(size, device=lengths.device) < lengths[:, None, None]

    def masked(self, x: Tensor) -> Tensor:
        return masked(x, self._valid)

    def convolve(self, conv: Conv, x: Tensor) -> Tensor:
        return conv(x)

    def snake_conv(self, snake: Snake, conv: Conv, x: Tensor) -> Tensor:
        return conv(snake(x, self._ops, self._valid, conv.weight.dtype))

    def upsample(self, conv: Conv, x: Tensor, extra_column: bool) -> Tensor:
        h = conv(x).float()
        h = torch.cat([h[:, :, 1:2], h], dim=2) if extra_column else h
        self._measure(h.shape[2], None if self._lengths is None else self._lengths * conv.stride + int(extra_column))
        return h

    def add(self, *parts: Tensor) -> Tensor:
        return reduce(torch.add, parts)
