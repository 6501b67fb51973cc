"""CosyVoice2's vocoder networks. Their convolutions see both sides."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.hift import Snake, VocoderConfig
from cosyvoice.models.common.layers import Conv, FrameConv, Linear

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


class Pitch(nn.Module):
    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        width = config.pitch_width
        self.convs = nn.ModuleList(
            FrameConv(weights / "condnet" / (2 * i), width if i else config.mel_bins, width, 3) for i in range(5)
        )
        self.output = Linear.load(weights / "classifier", width, 1)

    def forward(self, mel: Tensor) -> Tensor:
        """[batch, frames, mel bins] to [batch, frames], in Hz."""
        for conv in self.convs:
            mel = F.elu(conv(F.pad(mel, (0, 0, 1, 1))))
        return self.output(mel)[..., 0].abs()


class Body(nn.Module):
    """The convolutions, which are nearly all of the vocoder's work."""

    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        self.input = Conv(weights / "conv_pre", config.mel_bins, config.width, 7)
        self.stages = nn.ModuleList(_Stage(weights, config, index) for index in range(len(config.rates)))
        self.output = Conv(weights / "conv_post", config.width >> len(config.rates), config.fft_size + 2, 7)

    def forward(self, mel: Tensor, spectrum: Tensor) -> Tensor:
        """`mel` is [batch, frames, mel bins]. The result, log magnitudes then phases, has the shape of `spectrum`."""
        h = self.input(mel.transpose(1, 2))
        for stage in self.stages:
            h = stage(h, spectrum)
        return self.output(F.leaky_relu(h, 0.01)).float()


class _Stage(nn.Module):
    def __init__(self, weights: Weights, config: VocoderConfig, index: int) -> None:
        super().__init__()
        width, stride = config.width >> (index + 1), math.prod(config.rates[index + 1 :])
        self.slope, self.last = config.slope, index == len(config.rates) - 1
        self.upsample = Conv(
            weights / "ups" / index,
            2 * width,
            width,
            config.rate_kernels[index],
            stride=config.rates[index],
            transposed=True,
        )
        self.source_input = Conv(
            weights / "source_downs" / index,
            config.fft_size + 2,
            width,
            1 if stride == 1 else 2 * stride,
            stride=stride,
        )
        self.source_block = _Block(
            weights / "source_resblocks" / index, width, config.source_kernels[index], config.source_dilations[index]
        )
        shapes = list(zip(config.block_kernels, config.block_dilations, strict=True))
        self.blocks = nn.ModuleList(
            _Block(weights / "resblocks" / number, width, *shape)
            for number, shape in enumerate(shapes, start=index * len(shapes))
        )

    def forward(self, h: Tensor, spectrum: Tensor) -> Tensor:
        h = self.upsample(F.leaky_relu(h, self.slope)).float()
        if self.last:
            h = torch.cat([h[:, :, 1:2], h], dim=2)  # one reflected sample: the spectrum has one more column
        h = h + self.source_block(self.source_input(spectrum).float())
        first, *others = (block(h) for block in self.blocks)
        return sum(others, first) / len(self.blocks)


class _Block(nn.Module):
    def __init__(self, weights: Weights, width: int, kernel: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                Snake(weights / "activations1" / index, width),
                Conv(weights / "convs1" / index, width, width, kernel, dilation=dilation),
                Snake(weights / "activations2" / index, width),
                Conv(weights / "convs2" / index, width, width, kernel),
            )
            for index, dilation in enumerate(dilations)
        )

    def forward(self, h: Tensor) -> Tensor:
        for branch in self.branches:
            h = h + branch(h)
        return h
