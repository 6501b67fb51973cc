"""What the families' vocoders (HiFT) share: pitch from mel, a harmonic source from pitch, and audio from both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.checkpoint.yaml_data import Section
from cosyvoice.models.base import MIN_SIZE, Executor, MelConfig, Sizes
from cosyvoice.models.common.layers import cast_matmuls

VOCODER = "vocoder"  # its name as a graph
PROBE_FRAMES = 24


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
    body: nn.Module  # the convolutions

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

    def run_body(self, executor: Executor | None, sizes: Sizes, *inputs: Tensor) -> list[Tensor]:
        """The body's outputs, which an executor's next call may overwrite."""
        if call := executor and sizes[1] >= MIN_SIZE and executor.bind(sizes):
            tensors = [*call.tensors.values()]
            for tensor, given in zip(tensors, inputs, strict=False):
                tensor.copy_(given)
            call.run()
            return tensors[len(inputs) :]
        # A CPU gains nothing from a batch, and oneDNN would build and keep kernels for each size of it.
        rows = 1 if inputs[0].device.type == "cpu" else sizes[0]
        results = [self.body(*part) for part in zip(*(given.split(rows) for given in inputs), strict=True)]
        return [torch.cat(results)] if isinstance(results[0], Tensor) else [*map(torch.cat, zip(*results, strict=True))]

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


class BodyGraph:
    """Most of a `Graph`, of sizes (rows, frames). Pitch and source are cheap, and too sensitive for 16 bits."""

    name = VOCODER
    outputs: tuple[str, ...]
    smallest: Sizes = (1, MIN_SIZE)
    largest: tuple[Sizes, ...]

    def __init__(self, vocoder: Hift, key: tuple[object, ...]) -> None:
        self.vocoder, self.network, self.key = vocoder, vocoder.body, key

    def buckets(self) -> list[Sizes]:
        return []

    def function(self, *, portable: bool) -> nn.Module:
        return self.network

    def cast(self, dtype: torch.dtype) -> None:
        cast_matmuls(self.network, dtype)

    def int8_parts(self) -> list[nn.Module]:
        return []

    def probe_inputs(self, lookahead: int = 0) -> tuple[Tensor, Tensor]:
        """Mel and the source's spectrum."""
        config, device, generator = self.vocoder.config, self.vocoder.window.device, torch.Generator().manual_seed(0)
        source = 0.05 * torch.randn(1, PROBE_FRAMES * config.frame_samples, generator=generator)
        mel = torch.randn(1, PROBE_FRAMES + lookahead, config.mel_bins, generator=generator) - 4
        return mel.to(device), self.vocoder.analyse(source.to(device))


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
