"""What the families' vocoders (HiFT) share: pitch from mel, a harmonic source from pitch, and audio from both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import MIN_SIZE, Function, MelConfig, Probe, Profile, Runtime, Sizes
from cosyvoice.models.common.buckets import REQUESTS, rounded_up
from cosyvoice.models.common.onnx_writer import Program
from cosyvoice.models.common.ops import Ops
from cosyvoice.models.layers import Conv, cast_matmuls

VOCODER = "vocoder"  # its name as a graph
_FULL_BATCH_FRAMES = 132  # longer pieces go in smaller batches
_CAPTURED_FRAMES = 264
_PHASE_STEPS_PER_HZ = 1 << 24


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


@dataclass(frozen=True)
class VocoderState:
    """What a vocoder carries from one piece of mel to the next. Tensors are on the host unless they say otherwise."""

    mel: Tensor  # [frames, mel bins] that the next piece begins with
    start: int  # the position of the first of them in the utterance
    phase: int  # before that frame; see `Hift.phases`


@dataclass(frozen=True)
class VocoderTask:
    mel: Tensor  # [new frames, mel bins], on the host
    state: VocoderState
    first: bool = False
    last: bool = False


VocoderResult = tuple[Tensor, VocoderState]  # the samples, on the host


class Hift(nn.Module):
    first_hold_back: int  # how many frames of a `first` task give no audio yet
    frame_step: int  # where batches are padded, it is to multiples of this
    body: nn.Module  # the convolutions

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        # The transforms are so short that they are matmuls, which need no plans and never wait for the device.
        size, window = config.fft_size, torch.hann_window(config.fft_size, dtype=torch.float64)
        forward = torch.fft.rfft(torch.diag(window))
        units = torch.eye(size // 2 + 1, dtype=torch.complex128)
        self.analysis: Tensor
        self.synthesis: Tensor
        self.window_squares: Tensor
        self.register_buffer("analysis", torch.cat([forward.real, forward.imag], dim=1).float())
        self.register_buffer("synthesis", (torch.fft.irfft(torch.cat([units, 1j * units])) * window).float())
        self.register_buffer("window_squares", window.square().float())

    def blank_state(self, seed: int) -> VocoderState:
        raise NotImplementedError

    def frames_due(self, task: VocoderTask) -> int:
        """How many a pass over the task's `state.mel` has, or 0 if it would give no audio yet."""
        raise NotImplementedError

    def vocode_batch(self, runtime: Runtime, tasks: list[VocoderTask], rows: int, frames: int) -> list[VocoderResult]:
        """One pass, padded to those sizes."""
        raise NotImplementedError

    def vocode(self, runtime: Runtime, tasks: Sequence[VocoderTask]) -> list[VocoderResult]:
        """Each task's samples and next state."""
        tasks = [replace(task, state=replace(task.state, mel=torch.cat([task.state.mel, task.mel]))) for task in tasks]
        results = [(torch.zeros(0), task.state) for task in tasks]
        due = sorted(((self.frames_due(task), index) for index, task in enumerate(tasks)), reverse=True)
        while due and (frames := due[0][0]):
            # A CPU gains nothing from a batch, and oneDNN would build and keep kernels for each size of it.
            most = 1 if runtime.device.type == "cpu" else len(due)
            if runtime.max_chunks:
                frames = rounded_up(frames, [self.frame_step])
                most = self.most_rows(runtime, frames)
            batch = [index for count, index in due[:most] if count]
            rows = rounded_up(len(batch), REQUESTS) if runtime.max_chunks else len(batch)
            for index, result in zip(
                batch, self.vocode_batch(runtime, [tasks[i] for i in batch], rows, frames), strict=True
            ):
                results[index] = result
            due = due[most:]
        return results

    def most_rows(self, runtime: Runtime, frames: int) -> int:
        fitting = (rows for rows in REQUESTS if rows <= runtime.max_chunks * min(_FULL_BATCH_FRAMES / frames, 1))
        return max(fitting, default=1)

    def run_captured(self, runtime: Runtime, function: Function, frames: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        return runtime.run(VOCODER if runtime.max_chunks and frames <= _CAPTURED_FRAMES else None, function, *inputs)

    def run_body(self, runtime: Runtime, sizes: Sizes, *inputs: Tensor) -> list[Tensor] | None:
        """The outputs of the body's executor, which its next call may overwrite; None if none takes these sizes."""
        executor = runtime.executors.get(VOCODER)
        if not (call := executor and sizes[1] >= MIN_SIZE and executor.bind(sizes)):
            return None
        tensors = [*call.tensors.values()]
        for tensor, given in zip(tensors, inputs, strict=False):
            tensor.copy_(given)
        call.run()
        return tensors[len(inputs) :]

    def phases(self, f0: Tensor, start: Tensor) -> Tensor:
        """The fundamental's phase after each frame of [rows, frames].

        It is summed in integers, exactly and alike on every device: float32 drifts audibly within seconds.
        """
        steps = (f0 * _PHASE_STEPS_PER_HZ).long() * self.config.frame_samples % self._turn
        return (start[:, None] + steps.cumsum(dim=1)) % self._turn

    def harmonic_turns(self, phases: Tensor) -> Tensor:
        """[rows, frames, harmonics], from 0 to 1."""
        numbers = torch.arange(1, self.config.harmonics + 1, device=phases.device)
        return (phases[:, :, None] * numbers % self._turn).float() / self._turn

    @property
    def _turn(self) -> int:
        return self.config.sample_rate * _PHASE_STEPS_PER_HZ

    def reflected(self, source: Tensor, lengths: Tensor, count: int) -> Tensor:
        """`count` samples of each row and half a window on both sides, reflected at 0 and at the row's length."""
        margin, last = self.config.fft_size // 2, lengths[:, None] - 1
        index = torch.arange(-margin, count + margin, device=source.device).abs()
        return source.gather(1, torch.minimum(index, 2 * last - index).clamp(min=0))

    def analyse(self, samples: Tensor) -> Tensor:
        """[rows, samples] to [rows, real and imaginary bins, whole windows]."""
        return (samples.unfold(1, self.config.fft_size, self.config.fft_hop) @ self.analysis).transpose(1, 2)

    def synthesise(self, output: Tensor, valid: Tensor | None = None) -> Tensor:
        """[rows, log magnitudes then phases, columns] to the samples from the first column's centre to the last's.

        Only the columns where `valid`, [rows, 1, columns], is true count.
        """
        config = self.config
        log_magnitude, phase = output.transpose(1, 2).chunk(2, dim=2)
        magnitude, phase = log_magnitude.clamp(max=math.log(100)).exp(), phase.sin()
        pieces = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], dim=2) @ self.synthesis
        both = torch.stack([pieces, self.window_squares.expand_as(pieces)])
        if valid is not None:
            both = torch.where(valid.transpose(1, 2), both, 0)
        parts = both.split(config.fft_hop, dim=3)
        first, *others = (F.pad(part, (0, 0, index, len(parts) - 1 - index)) for index, part in enumerate(parts))
        margin = config.fft_size // 2
        total, envelope = sum(others, first).flatten(2)[:, :, margin : -margin or None]
        return (total / envelope.clamp(min=1e-6)).clamp(-config.limit, config.limit)


def stacked(parts: Sequence[Tensor], rows: int, length: int) -> Tensor:
    """On the host, with zeros up to [rows, length, ...]."""
    batch = parts[0].new_zeros(rows, length, *parts[0].shape[1:])
    for row, part in zip(batch, parts, strict=False):
        row[: len(part)] = part
    return batch


class BodyGraph:
    """Most of a `Graph`, of sizes (rows, frames). Pitch and source are cheap, and too sensitive for 16 bits."""

    name = VOCODER
    outputs: tuple[str, ...]
    smallest: Sizes = (1, MIN_SIZE)
    is_worth_compiling = False
    profile_chunks = 16

    def __init__(self, vocoder: Hift, key: tuple[object, ...]) -> None:
        self.vocoder, self.network, self.key = vocoder, vocoder.body, key

    def profiles(self) -> list[Profile]:
        """A chunk each of many streams; and the longest pieces."""
        chunk = self.vocoder.frame_step * 2
        return [Profile((8, chunk), (self.profile_chunks, _FULL_BATCH_FRAMES)), Profile((1, 2 * chunk), (4, 440))]

    def function(self, *, portable: bool) -> nn.Module:
        return self.network

    def cast(self, dtype: torch.dtype) -> None:
        cast_matmuls(self.network, dtype)

    def int8_parts(self) -> list[nn.Module]:
        return []

    def bfloat16_parts(self) -> list[nn.Module]:
        """Only branches, so that the stream which they add to keeps its precision."""
        return [part for part in self.network.modules() if isinstance(part, ResBlock)]

    def program(self, int8: bool) -> Program | None:
        return None

    def probe(self, runtime: Runtime) -> Probe:
        """An utterance in two pieces, beside a shorter one."""
        vocoder, copies = self.vocoder, max(runtime.max_chunks - 1, 1)
        mel = torch.randn(36, vocoder.config.mel_bins, generator=torch.Generator().manual_seed(0)) - 4
        begun, short = VocoderTask(mel[:24], vocoder.blank_state(0), first=True), mel[:7]
        *firsts, (whole, _) = vocoder.vocode(runtime, [*[begun] * copies, VocoderTask(short, begun.state, last=True)])
        [(rest, _)] = vocoder.vocode(runtime, [VocoderTask(mel[24:], firsts[-1][1], last=True)])
        results = {"vocoder": torch.stack([samples for samples, _ in firsts]), "vocoder from its state": rest[None]}
        return Probe(results | {"vocoder of a short row": whole[None]}, {})


class Snake(nn.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        """Trained alphas are as small as 1e-6, so that their reciprocals need float32."""
        super().__init__()
        self.alpha: Tensor
        self.reciprocal: Tensor
        self.register_buffer("alpha", weights.take("alpha", width)[:, None])
        self.register_buffer("reciprocal", 1 / (self.alpha + 1e-9))

    def forward(self, x: Tensor, ops: Ops, valid: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        return ops.snake(x, self.alpha, self.reciprocal, valid, dtype)


class BlockPass(Protocol):
    """How one call's convolutions find the inputs around their own, which differs by family and by device."""

    def snake_conv(self, snake: Snake, conv: Conv, x: Tensor) -> Tensor: ...

    def add(self, *parts: Tensor) -> Tensor: ...


class Fusion(nn.Module):
    """What follows each upsampling: the source joins in, then residual blocks of several reaches are averaged."""

    def __init__(self, weights: Weights, config: VocoderConfig, index: int, *, padded: bool) -> None:
        super().__init__()
        width, stride = config.width >> (index + 1), math.prod(config.rates[index + 1 :])
        kernel, bins = 1 if stride == 1 else 2 * stride, config.fft_size + 2
        self.source_input = Conv(weights / "source_downs" / index, bins, width, kernel, stride=stride, padded=padded)
        self.source_block = ResBlock(
            weights / "source_resblocks" / index,
            width,
            config.source_kernels[index],
            config.source_dilations[index],
            padded,
        )
        shapes = list(zip(config.block_kernels, config.block_dilations, strict=True))
        self.blocks = nn.ModuleList(
            ResBlock(weights / "resblocks" / number, width, *shape, padded)
            for number, shape in enumerate(shapes, start=index * len(shapes))
        )

    def forward(self, h: Tensor, source: Tensor, run: BlockPass) -> Tensor:
        """`source` is from `source_input`."""
        h = run.add(h, self.source_block(source.float(), run))
        return run.add(*(block(h, run) for block in self.blocks)) / len(self.blocks)


class ResBlock(nn.Module):
    def __init__(self, weights: Weights, width: int, kernel: int, dilations: tuple[int, ...], padded: bool) -> None:
        super().__init__()
        layers = [(half, index) for index in range(len(dilations)) for half in (1, 2)]
        self.snakes = nn.ModuleList(Snake(weights / f"activations{half}" / index, width) for half, index in layers)
        self.convs = nn.ModuleList(
            Conv(
                weights / f"convs{half}" / index,
                width,
                width,
                kernel,
                dilation=dilations[index] if half == 1 else 1,
                padded=padded,
            )
            for half, index in layers
        )

    def forward(self, h: Tensor, run: BlockPass) -> Tensor:
        layers = [*zip(self.snakes, self.convs, strict=True)]
        for pair in zip(layers[::2], layers[1::2], strict=True):
            branch = h
            for snake, conv in pair:
                assert isinstance(snake, Snake) and isinstance(conv, Conv)
                branch = run.snake_conv(snake, conv, branch)
            h = run.add(h, branch)
        return h
