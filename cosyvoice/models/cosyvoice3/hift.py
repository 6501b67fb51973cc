"""CosyVoice3's vocoder networks. Their convolutions are causal, so each can carry its last inputs on."""

import math
import threading
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.attention import LayerCache
from cosyvoice.models.common.hift import Fusion, Snake, VocoderConfig
from cosyvoice.models.common.ops import Ops
from cosyvoice.models.layers import CausalConv, Conv, FrameConv, Linear

PITCH_LOOKAHEAD = 3
_NOISE_BLOCK = 240_000


class Pitch(nn.Module):
    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        width = config.pitch_width
        self.ahead = FrameConv(weights / "condnet.0", config.mel_bins, width, PITCH_LOOKAHEAD + 1)
        self.convs = nn.ModuleList(CausalConv(weights / "condnet" / i, width, width, 3) for i in (2, 4, 6, 8))
        self.output = Linear.load(weights / "classifier", width, 1)
        self.state_width = len(self.convs) * width

    def forward(self, mel: Tensor, cache: LayerCache) -> Tensor:
        """[batch, frames + look-ahead, mel bins] to [batch, frames], in Hz."""
        h = F.elu(self.ahead(mel))
        for conv in self.convs:
            h = F.elu(conv(h, cache))
        return self.output(h)[..., 0].abs()


class Source(nn.Module):
    """The excitation: harmonics whose phase is held for each frame, plus one fixed table of uniform noise."""

    def __init__(self, weights: Weights, config: VocoderConfig, skipped_noise: int) -> None:
        """The table is what a generator seeded 0 gives after `skipped_noise` values."""
        super().__init__()
        self.config = config
        self.mix: Tensor
        self.bias: Tensor
        self.register_buffer("mix", weights.take("l_linear.weight", 1, config.harmonics)[0])
        self.register_buffer("bias", weights.take("l_linear.bias", 1))
        self._generator, self._drawing = torch.Generator().manual_seed(0), threading.Lock()
        torch.rand(skipped_noise, generator=self._generator)
        self._host_mix = self.mix.clone()
        self._noise: list[Tensor] = []

    def noise(self, start: int, count: int) -> Tensor:
        """The harmonics' noise, mixed, on the host. All utterances share it, and it is drawn as far as any needs."""
        blocks = slice(start // _NOISE_BLOCK, math.ceil((start + count) / _NOISE_BLOCK))
        with self._drawing:
            while len(self._noise) < blocks.stop:
                table = torch.rand(_NOISE_BLOCK, self.config.harmonics, generator=self._generator)
                self._noise.append(table @ self._host_mix)
        first, *others = self._noise[blocks]
        return (torch.cat([first, *others]) if others else first)[start % _NOISE_BLOCK :][:count]

    def forward(self, f0: Tensor, turns: Tensor, noise: Tensor) -> Tensor:
        """Return [batch, samples]. `turns` is each frame's phases."""
        config = self.config
        tone = config.sine_amplitude * torch.sin(2 * math.pi * turns) @ self.mix
        hiss, voiced = noise.unflatten(1, (-1, config.frame_samples)), (f0 > config.voiced_threshold)[:, :, None]
        wave = torch.where(voiced, tone[:, :, None] + config.voiced_noise * hiss, config.sine_amplitude / 3 * hiss)
        return torch.tanh(wave + self.bias).flatten(1)


class _Carry:
    """All convolutions' last inputs, as one vector a row. It serves one pass, whose layers call it in their order."""

    def __init__(self, state: Tensor, lengths: Tensor, ops: Ops) -> None:
        self._state, self._used, self._ops = state, 0, ops
        self._lengths, self._last_inputs = lengths, dict[tuple[int, int], Tensor]()
        self.next: list[Tensor] = []

    def upsample(self, rate: int) -> None:
        self._lengths, self._last_inputs = self._lengths * rate, {}

    def before(self, x: Tensor, count: int, stride: int = 1) -> Tensor:
        """[rows, channels, new] behind the `count` inputs before it. It has `stride` for each of the stage's."""
        size = x.shape[1] * count
        earlier = self._state[:, self._used : self._used + size].unflatten(1, (x.shape[1], count))
        joined = torch.cat([earlier, x.float()], dim=2)
        self._used += size
        if (count, stride) not in self._last_inputs:
            self._last_inputs[count, stride] = self._lengths[:, None, None] * stride + torch.arange(
                count, device=x.device
            )
        self.next.append(joined.gather(2, self._last_inputs[count, stride].expand_as(earlier)).flatten(1))
        return joined

    def convolve(self, conv: Conv, x: Tensor) -> Tensor:
        return conv(self.before(x, conv.reach)).float()

    def snake_conv(self, snake: Snake, conv: Conv, x: Tensor) -> Tensor:
        return self.convolve(conv, snake(x, self._ops))

    def add(self, *parts: Tensor) -> Tensor:
        return reduce(torch.add, parts)


class Body(nn.Module):
    """The convolutions, which are nearly all of the vocoder's work."""

    def __init__(self, weights: Weights, config: VocoderConfig, lookahead: int) -> None:
        super().__init__()
        self.input = Conv(weights / "conv_pre", config.mel_bins, config.width, lookahead + 1, padded=False)
        stages = [_Stage(weights, config, index) for index in range(len(config.rates))]
        self.stages = nn.ModuleList(stages)
        self.output = Conv(weights / "conv_post", config.width >> len(stages), config.fft_size + 2, 7, padded=False)
        self.state_size = sum(stage.carried for stage in stages) + self.output.inputs * self.output.reach

    def forward(
        self, mel: Tensor, spectrum: Tensor, state: Tensor, starts: Tensor, lengths: Tensor, ops: Ops | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return log magnitudes and phases [rows, bins, columns], and the next state.

        `mel` is [rows, frames + look-ahead, mel bins]. `spectrum` has those frames' columns and one more. `starts` is
        1 for the rows that begin an utterance, and the next state is taken after each row's frames in `lengths`.
        """
        h, carry = self.input(mel.transpose(1, 2)).float(), _Carry(state, lengths, ops or Ops())
        for stage in self.stages:
            h = stage(h, spectrum, starts, carry)
        return carry.convolve(self.output, F.leaky_relu(h, 0.01)), torch.cat(carry.next, dim=1)


class _Stage(nn.Module):
    def __init__(self, weights: Weights, config: VocoderConfig, index: int) -> None:
        super().__init__()
        width, bins = config.width >> (index + 1), config.fft_size + 2
        self.slope, self.rate, self.stride = config.slope, config.rates[index], math.prod(config.rates[index + 1 :])
        self.upsample = _upsampling(weights / "ups" / index, width, config.rate_kernels[index], self.rate)
        self.fusion = Fusion(weights, config, index, padded=False)
        convs = [part for part in self.modules() if isinstance(part, Conv) and part is not self.fusion.source_input]
        self.carried = sum(conv.inputs * conv.reach for conv in convs)
        self.carried += width if self.stride == 1 else bins * (self.stride - 1)

    def forward(self, h: Tensor, spectrum: Tensor, starts: Tensor, carry: _Carry) -> Tensor:
        h = carry.convolve(self.upsample, F.leaky_relu(h, self.slope)).unflatten(1, (-1, self.rate)).mT.flatten(2)
        carry.upsample(self.rate)
        if self.stride == 1:  # the last stage runs a column behind: an utterance begins with a copy of its second
            late = carry.before(h, 1)
            h = torch.cat([torch.where(starts[:, None, None] > 0, h[:, :, 1:2], late[:, :, :1]), h[:, :, :-1]], dim=2)
            spectrum = spectrum[:, :, :-1]
        else:
            spectrum = carry.before(spectrum, self.stride - 1, self.stride)
        return self.fusion(h, self.fusion.source_input(spectrum), carry)


def _upsampling(weights: Weights, width: int, kernel: int, rate: int) -> Conv:
    """Repeating each input `rate` times and then convolving, as a short convolution with `rate` outputs a channel."""
    taps = math.ceil((kernel - 1) / rate) + 1
    # Which input each tap of the long kernel reads, for each of the outputs: [rate, kernel]
    read = (torch.arange(rate)[:, None] + torch.arange(1 - kernel, 1)) // rate + taps - 1
    weight = torch.einsum(
        "oik,rkt->orit", weights.take("weight", width, 2 * width, kernel), F.one_hot(read, taps).float()
    )
    folded = {"weight": weight.flatten(0, 1).contiguous(), "bias": weights.take("bias", width).repeat_interleave(rate)}
    return Conv(Weights(lambda name, shape: folded[name]), 2 * width, rate * width, taps, padded=False)
