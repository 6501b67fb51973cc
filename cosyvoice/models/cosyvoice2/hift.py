"""CosyVoice2's vocoder networks. Their convolutions see both sides, so padding must be zeroed before each."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.hift import Snake, VocoderConfig
from cosyvoice.models.common.layers import Conv, FrameConv, Linear
from cosyvoice.models.common.ops import Ops, masked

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


class Body(nn.Module):
    """The convolutions, which are nearly all of the vocoder's work."""

    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        self.input = Conv(weights / "conv_pre", config.mel_bins, config.width, 7)
        self.stages = nn.ModuleList(_Stage(weights, config, index) for index in range(len(config.rates)))
        self.output = Conv(weights / "conv_post", config.width >> len(config.rates), config.fft_size + 2, 7)

    def forward(self, mel: Tensor, spectrum: Tensor, lengths: Tensor | None = None, ops: Ops | None = None) -> Tensor:
        """Return log magnitudes then phases, in the shape of `spectrum`.

        `mel` is [batch, frames, mel bins]. Past each row's frames in `lengths`, both inputs are zeros.
        """
        h = self.input(mel.transpose(1, 2))
        valid, ops = _valid(h, lengths), ops or Ops()
        for stage in self.stages:
            assert isinstance(stage, _Stage)
            h = stage.upsampled(h, valid)
            lengths = None if lengths is None else lengths * stage.upsample.stride + int(stage.last)
            h = stage(h, spectrum, valid := _valid(h, lengths), ops)
        return self.output(masked(F.leaky_relu(h, 0.01), valid)).float()


def _valid(h: Tensor, lengths: Tensor | None) -> Tensor | None:
    return None if lengths is None else torch.arange(h.shape[2], device=h.device) < lengths[:, None, None]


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

    def upsampled(self, h: Tensor, valid: Tensor | None) -> Tensor:
        h = self.upsample(masked(F.leaky_relu(h, self.slope), valid)).float()
        return torch.cat([h[:, :, 1:2], h], dim=2) if self.last else h  # the spectrum has one more column

    def forward(self, h: Tensor, spectrum: Tensor, valid: Tensor | None, ops: Ops) -> Tensor:
        h = h + self.source_block(self.source_input(spectrum).float(), valid, ops)
        first, *others = (block(h, valid, ops) for block in self.blocks)
        return sum(others, first) / len(self.blocks)


class _Block(nn.Module):
    def __init__(self, weights: Weights, width: int, kernel: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _SnakeConv(weights, half, index, width, kernel, dilation if half == 1 else 1)
            for index, dilation in enumerate(dilations)
            for half in (1, 2)
        )

    def forward(self, h: Tensor, valid: Tensor | None, ops: Ops) -> Tensor:
        for index in range(0, len(self.layers), 2):
            h = h + self.layers[index + 1](self.layers[index](h, valid, ops), valid, ops)
        return h


class _SnakeConv(nn.Module):
    def __init__(self, weights: Weights, half: int, index: int, width: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.snake = Snake(weights / f"activations{half}" / index, width)
        self.conv = Conv(weights / f"convs{half}" / index, width, width, kernel, dilation=dilation)

    def forward(self, x: Tensor, valid: Tensor | None, ops: Ops) -> Tensor:
        return self.conv(self.snake(x, ops, valid, self.conv.weight.dtype))
