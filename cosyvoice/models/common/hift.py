"""The vocoder (HiFT): pitch from mel, a harmonic source from pitch, and audio from both."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.layers import Conv, FrameConv, Linear
from cosyvoice.models.cosyvoice2.config import VocoderConfig
from cosyvoice.models.cosyvoice2.source import Source


class Vocoder(nn.Module):
    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        self.pitch = Pitch(weights / "f0_predictor", config)
        self.source = Source(weights / "m_source", config)
        self.body = Body(weights, config)
        self.window: Tensor
        self.register_buffer("window", torch.hann_window(config.fft_size))

    def analyse(self, source: Tensor) -> Tensor:
        """[batch, samples] to the body's [batch, real and imaginary bins, samples / hop + 1]."""
        config = self.config
        spectrum = torch.stft(source, config.fft_size, config.fft_hop, window=self.window, return_complex=True)
        return torch.cat([spectrum.real, spectrum.imag], dim=1)

    def synthesise(self, output: Tensor) -> Tensor:
        """The body's output to [batch, samples]."""
        config = self.config
        log_magnitude, phase = output.chunk(2, dim=1)
        spectrum = torch.polar(log_magnitude.clamp(max=math.log(100)).exp(), phase.sin())
        audio = torch.istft(spectrum, config.fft_size, config.fft_hop, window=self.window)
        return audio.clamp(-config.limit, config.limit)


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
                _Snake(weights / "activations1" / index, width),
                Conv(weights / "convs1" / index, width, width, kernel, dilation=dilation),
                _Snake(weights / "activations2" / index, width),
                Conv(weights / "convs2" / index, width, width, kernel),
            )
            for index, dilation in enumerate(dilations)
        )

    def forward(self, h: Tensor) -> Tensor:
        for branch in self.branches:
            h = h + branch(h)
        return h


class _Snake(nn.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        super().__init__()
        self.alpha: Tensor
        self.reciprocal: Tensor
        self.register_buffer("alpha", weights.take("alpha", width)[:, None])
        self.register_buffer("reciprocal", 1 / (self.alpha + 1e-9))

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return torch.addcmul(x, (x * self.alpha).sin().square(), self.reciprocal)
