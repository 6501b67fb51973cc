"""What the families' vocoders (HiFT) share: pitch from mel, a harmonic source from pitch, and audio from both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.checkpoint.yaml_data import Section
from cosyvoice.models.base import Executor, MelConfig

VOCODER = "vocoder"  # its name as a graph


@dataclass(frozen=True)
class VocoderConfig:
    sample_rate: int
    mel_bins: int
    width: int
    pitch_width: int
    harmonics: int
    sine_amplitude: float
    voiced_noise: float
    voiced_threshold: float
    rates: tuple[int, ...]
    rate_kernels: tuple[int, ...]
    fft_size: int
    fft_hop: int
    block_kernels: tuple[int, ...]
    block_dilations: tuple[tuple[int, ...], ...]
    source_kernels: tuple[int, ...]
    source_dilations: tuple[tuple[int, ...], ...]
    slope: float
    limit: float

    @property
    def frame_samples(self) -> int:
        return math.prod(self.rates) * self.fft_hop

    @classmethod
    def read(cls, hift: Section) -> "VocoderConfig":
        return cls(
            sample_rate=hift.integer("sampling_rate"),
            mel_bins=hift.integer("in_channels"),
            width=hift.integer("base_channels"),
            pitch_width=hift.section("f0_predictor").integer("cond_channels"),
            harmonics=hift.integer("nb_harmonics") + 1,
            sine_amplitude=hift.number("nsf_alpha"),
            voiced_noise=hift.number("nsf_sigma"),
            voiced_threshold=hift.number("nsf_voiced_threshold"),
            rates=hift.sizes("upsample_rates"),
            rate_kernels=hift.sizes("upsample_kernel_sizes"),
            fft_size=hift.section("istft_params").integer("n_fft"),
            fft_hop=hift.section("istft_params").integer("hop_len"),
            block_kernels=hift.sizes("resblock_kernel_sizes"),
            block_dilations=hift.sizes("resblock_dilation_sizes"),
            source_kernels=hift.sizes("source_resblock_kernel_sizes"),
            source_dilations=hift.sizes("source_resblock_dilation_sizes"),
            slope=hift.number("lrelu_slope"),
            limit=hift.number("audio_limit"),
        )

    def mel_config(self, features: Section, default_high_hz: float) -> MelConfig:
        """The mel that this vocoder reads. `features` is the yaml's feature extractor."""
        return MelConfig(
            sample_rate=self.sample_rate,
            fft_size=features.integer("n_fft", 4 * self.frame_samples),
            hop=self.frame_samples,
            bins=self.mel_bins,
            low_hz=features.number("fmin", 0),
            high_hz=features.number("fmax", self.sample_rate / 2 if "fmax" in features else default_high_hz),
        )


class VocoderState:
    """What a vocoder carries from one piece of mel to the next. Never changed once made."""


@dataclass(frozen=True)
class VocoderTask:
    mel: Tensor  # [new frames, mel bins]
    state: VocoderState
    first: bool = False
    last: bool = False


class Hift(nn.Module):
    first_hold_back: int  # how many frames of a `first` task give no audio yet

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        self.window: Tensor
        self.register_buffer("window", torch.hann_window(config.fft_size))

    def blank_state(self, seed: int) -> VocoderState:
        raise NotImplementedError

    def vocode(self, executor: Executor | None, tasks: Sequence[VocoderTask]) -> list[tuple[Tensor, VocoderState]]:
        """Each task's samples and next state."""
        raise NotImplementedError

    def analyse(self, source: Tensor, *, centred: bool = True) -> Tensor:
        """[batch, samples] to [batch, real and imaginary bins, columns]."""
        size, hop = self.config.fft_size, self.config.fft_hop
        spectrum = torch.stft(source, size, hop, window=self.window, center=centred, return_complex=True)
        return torch.cat([spectrum.real, spectrum.imag], dim=1)

    def synthesise(self, output: Tensor) -> Tensor:
        """[batch, log magnitudes then phases, columns] to [batch, samples]."""
        config = self.config
        log_magnitude, phase = output.chunk(2, dim=1)
        spectrum = torch.polar(log_magnitude.clamp(max=math.log(100)).exp(), phase.sin())
        audio = torch.istft(spectrum, config.fft_size, config.fft_hop, window=self.window)
        return audio.clamp(-config.limit, config.limit)


class Snake(nn.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        super().__init__()
        self.alpha: Tensor
        self.reciprocal: Tensor
        self.register_buffer("alpha", weights.take("alpha", width)[:, None])
        self.register_buffer("reciprocal", 1 / (self.alpha + 1e-9))

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return torch.addcmul(x, (x * self.alpha).sin().square(), self.reciprocal)
