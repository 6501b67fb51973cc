"""The vocoder (HiFT): pitch from mel, a harmonic source from pitch, and audio from both, piece by piece.

Every convolution carries its last inputs on, so no frame is computed twice and there are no joins to fade. Where they
are centred, each runs behind the one before, and an utterance ends with frames of nothing that bring out the rest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import FRAMES_PER_TOKEN, ChunkGeometry, Mel, MelConfig, Samples
from cosyvoice.models.cache import History, Timing
from cosyvoice.models.flow import MAX_FRAMES, FlowConfig
from cosyvoice.models.layers import Conv, Linear, Padding, Snake
from cosyvoice.models.ops import Ops, Signal

_NO_END = 1 << 22  # frames; longer than any utterance, and within 32 bits when counted in columns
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

    @property
    def frame_columns(self) -> int:
        """Of the spectrum."""
        return math.prod(self.rates)

    @property
    def overlap(self) -> int:
        """The columns before its own that reach into a sample."""
        return self.fft_size // self.fft_hop - 1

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

    def geometry(self, flow: FlowConfig) -> ChunkGeometry:
        return ChunkGeometry(
            chunk=flow.chunk_tokens,
            lookahead=flow.lookahead,
            longest=MAX_FRAMES // FRAMES_PER_TOKEN,
            sample_rate=self.sample_rate,
            token_samples=self.frame_samples * FRAMES_PER_TOKEN,
        )


# The networks


class Pitch(nn.Module):
    """It is so small that it keeps no history, and reads `before` earlier frames again."""

    def __init__(self, weights: Weights, config: VocoderConfig, reaches: Sequence[tuple[int, int]]) -> None:
        """`reaches` gives the frames that each convolution sees before and after its own."""
        super().__init__()
        width, self.reaches, self.act = config.pitch_width, reaches, nn.ELU()
        self.convs = nn.ModuleList(
            Conv.load(
                weights / "condnet" / (2 * index), width if index else config.mel_bins, width, sum(reach) + 1, "none",
                im2col=True,
            )
            for index, reach in enumerate(reaches)
        )  # fmt: skip
        self.output = Linear.load(weights / "classifier", width, 1)
        self.before, self.after = map(sum, zip(*reaches, strict=True))

    def forward(self, mel: Tensor, valid: Tensor, ops: Ops) -> Tensor:
        """[rows, before + frames + after, mel bins] to [rows, frames], in Hz. `valid` marks the utterance in `mel`."""
        h, valid = mel, valid[:, :, None]
        for conv, (before, after) in zip(self.convs, self.reaches, strict=True):
            assert isinstance(conv, Conv)
            valid = valid[:, before : -after or None]
            h = ops.conv(h, conv, History(), act=self.act).out * valid
        return self.output(h)[..., 0].abs()


class Source(nn.Module):
    """The excitation: harmonics of the pitch, and noise from a table, so that it depends only on a sample's place."""

    noise: Tensor

    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        self.mix: Tensor
        self.bias: Tensor
        self.register_buffer("mix", weights.take("l_linear.weight", 1, config.harmonics)[0])
        self.register_buffer("bias", weights.take("l_linear.bias", 1))

    def noise_start(self, seed: int) -> int:
        """Where an utterance begins in the table."""
        raise NotImplementedError

    def draw_noise(self, stop: int) -> None:
        """Have the table ready that far, if it is drawn as it is needed."""

    def tone(self, f0: Tensor, turns: Tensor, valid: Tensor) -> Tensor:
        """The mixed harmonics, [rows, frames, samples of a frame or 1]. `turns` is each frame's phases."""
        raise NotImplementedError

    def forward(self, f0: Tensor, turns: Tensor, valid: Tensor, noise_starts: Tensor) -> Tensor:
        """[rows, frames] to [rows, samples]."""
        config, amplitude = self.config, self.config.sine_amplitude
        at = noise_starts[:, None] + torch.arange(f0.shape[1] * config.frame_samples, device=f0.device)
        hiss, voiced = self.noise[at % len(self.noise)].view(*f0.shape, -1), (f0 > config.voiced_threshold)[:, :, None]
        tone = torch.where(voiced, amplitude * self.tone(f0, turns, valid), 0) + self.bias
        return torch.addcmul(tone, torch.where(voiced, config.voiced_noise, amplitude / 3), hiss).tanh().flatten(1)


class ResBlock(nn.Module):
    def __init__(self, weights: Weights, width: int, taps: int, dilations: Sequence[int], padding: Padding) -> None:
        super().__init__()
        layers = [(half, index, step if half == 1 else 1) for index, step in enumerate(dilations) for half in (1, 2)]
        convs = [
            Conv.load(weights / f"convs{half}" / index, width, width, taps, padding, dilation=step)
            for half, index, step in layers
        ]
        self.snakes = nn.ModuleList(Snake(weights / f"activations{half}" / index, width) for half, index, _ in layers)
        self.convs, self.delay = nn.ModuleList(convs), sum(conv.delay for conv in convs)

    def forward(
        self,
        h: Signal,
        others: list[Signal],
        ops: Ops,
        history: History,
        scale: float = 1,
        act: nn.Module | None = None,
    ) -> Signal:
        """`act(scale * (block(h) + others))`. Each activation belongs to the convolution before it."""
        convs = [conv for conv in self.convs if isinstance(conv, Conv)]
        x, timing = ops.activate(h, self.snakes[0], history, convs[0].matmul.dtype), h.timing
        for index, conv in enumerate(convs[:-1]):
            timing, ends_pair = timing.later(conv.delay), index % 2 == 1
            convolved = ops.conv(
                x, conv, history, timing=timing, residuals=[h] * ends_pair, act=self.snakes[index + 1],
                keeps_sum=ends_pair,
            )  # fmt: skip
            x = convolved.out
            if ends_pair:
                assert convolved.sum is not None
                h = Signal(convolved.sum, timing)
        timing = timing.later(convs[-1].delay)
        last = ops.conv(x, convs[-1], history, timing=timing, residuals=[h, *others], scale=scale, act=act)
        return Signal(last.out, timing)


class _Stage(nn.Module):
    """An upsampling; then the source joins in, and residual blocks of several reaches are averaged."""

    def __init__(self, weights: Weights, config: VocoderConfig, index: int, padding: Padding, timing: Timing) -> None:
        """`timing` is its input's."""
        super().__init__()
        width, bins, is_causal = config.width >> (index + 1), config.fft_size + 2, padding == "causal"
        self.rate, self.stride = config.rates[index], math.prod(config.rates[index + 1 :])
        self.is_last = index == len(config.rates) - 1
        self.act = nn.LeakyReLU(0.01 if self.is_last else config.slope)
        upsampling = _repeating if is_causal else _transposed
        self.upsample = upsampling(weights / "ups" / index, width, config.rate_kernels[index], self.rate)

        # A strided convolution of the spectrum, as a short one over groups of `stride` columns.
        source, taps = weights / "source_downs" / index, 1 if self.stride == 1 else 2
        weight = source.take("weight", width, bins, taps * self.stride).mT.reshape(width, taps, -1)
        self.source_input = Conv(weight, source.take("bias", width), "none")
        source_shape = config.source_kernels[index], config.source_dilations[index]
        self.source_block = ResBlock(weights / "source_resblocks" / index, width, *source_shape, padding)
        shapes = list(zip(config.block_kernels, config.block_dilations, strict=True))
        blocks = [
            ResBlock(weights / "resblocks" / number, width, *shape, padding)
            for number, shape in enumerate(shapes, start=index * len(shapes))
        ]
        self.blocks = nn.ModuleList(sorted(blocks, key=lambda block: block.delay))  # a sum waits for its latest part

        self.before_upsampling = timing.later(self.upsample.delay)
        self.upsampled = Timing(timing.rate * self.rate, self.before_upsampling.delay * self.rate, int(self.is_last))
        source_delay = max(self.upsampled.delay - self.source_block.delay, 0 if is_causal else taps - 1)
        self.source_timing = self.upsampled._replace(delay=source_delay)
        self.columns_back = source_delay * self.stride + (self.stride - 1 if is_causal else self.stride // 2)
        self.timing = self.source_timing.later(self.source_block.delay + max(block.delay for block in blocks))

    def forward(self, x: Tensor, spectrum: Tensor, ops: Ops, history: History) -> Tensor:
        """`spectrum` begins `columns_back` before the piece. The result is the next layer's input."""
        h = ops.conv(x, self.upsample, history, timing=self.before_upsampling).out
        h, (rate, delay, _) = h.reshape(h.shape[0], -1, h.shape[2] // self.rate), self.upsampled
        if self.is_last:  # the spectrum has one more column, so an utterance begins with a copy of its second
            index = torch.arange(h.shape[1], device=h.device)[:, None] + 2 * (history.places(h, rate)[0] == delay)
            h = history.extend(h, 1, rate).gather(1, index.expand_as(h))
        columns = (h.shape[1] + self.source_input.reach) * self.stride
        groups = spectrum.narrow(1, 0, columns).reshape(h.shape[0], -1, self.source_input.inputs)
        source = Signal(ops.conv(groups, self.source_input, history).out, self.source_timing)
        joined, total = self.source_block(source, [Signal(h, self.upsampled)], ops, history), list[Signal]()
        *others, last = self.blocks
        for block in others:
            total = [block(joined, total, ops, history)]
        return last(joined, total, ops, history, 1 / len(self.blocks), self.act).values


def _transposed(weights: Weights, width: int, kernel: int, rate: int) -> Conv:
    """A transposed convolution, as a short centred one whose outputs are `rate` positions side by side."""
    padding = (kernel - rate) // 2
    side = max(rate - 1 + padding, kernel - 1 - padding) // rate
    # Which tap of the long kernel takes each input to each of the outputs: [rate, taps]
    tap = torch.arange(rate)[:, None] + padding + rate * torch.arange(side, -side - 1, -1)
    weight = weights.take("weight", 2 * width, width, kernel)[:, :, tap.clamp(0, kernel - 1)]
    weight = (weight * ((tap >= 0) & (tap < kernel))).permute(2, 1, 3, 0).flatten(0, 1)
    return Conv(weight, weights.take("bias", width).repeat(rate), "centred")


def _repeating(weights: Weights, width: int, kernel: int, rate: int) -> Conv:
    """Repeating each input `rate` times and then a causal convolution, in the same short form."""
    taps = math.ceil((kernel - 1) / rate) + 1
    # Which input each tap of the long kernel reads, for each of the outputs: [rate, kernel]
    read = (torch.arange(rate)[:, None] + torch.arange(1 - kernel, 1)) // rate + taps - 1
    weight = torch.einsum("oik,rkt->roti", weights.take("weight", width, 2 * width, kernel), F.one_hot(read).float())
    return Conv(weight.flatten(0, 1), weights.take("bias", width).repeat(rate), "causal")


class Body(nn.Module):
    """The convolutions, which are nearly all of the vocoder's work."""

    def __init__(self, weights: Weights, config: VocoderConfig, lookahead: int | None) -> None:
        """With `lookahead`, the first convolution sees so many frames ahead and the others are causal."""
        super().__init__()
        self.config, self.is_causal, self.act = config, lookahead is not None, nn.LeakyReLU(config.slope)
        padding: Padding = "causal" if self.is_causal else "centred"
        taps, self.lookahead = 7 if lookahead is None else lookahead + 1, lookahead or 0
        own_padding: Padding = "none" if self.is_causal else "centred"
        self.input = Conv.load(weights / "conv_pre", config.mel_bins, config.width, taps, own_padding)
        timing, stages = Timing(delay=self.input.delay), list[_Stage]()
        for index in range(len(config.rates)):
            stages.append(_Stage(weights, config, index, padding, timing))
            timing = stages[-1].timing
        self.stages = nn.ModuleList(stages)
        self.output = Conv.load(weights / "conv_post", config.width >> len(stages), config.fft_size + 2, 7, "none")
        self.delay = timing.delay + (0 if self.is_causal else self.output.reach // 2)  # in columns
        # A multiple of 8, so that what follows it in the state stays aligned for wide loads.
        self._columns_back = math.ceil(max(stage.columns_back for stage in stages) / 8) * 8

    @property
    def dtype(self) -> torch.dtype:
        return self.input.matmul.dtype

    @cached_property
    def state_size(self) -> int:
        config, like = self.config, self.input.matmul.weight
        mel = like.new_zeros(1, 1 + self.lookahead, config.mel_bins)
        spectrum, counts = like.new_zeros(1, config.frame_columns + 1, config.fft_size + 2), like.new_ones(1, 3).long()
        return self(mel, spectrum, None, counts, Ops())[1].shape[1]

    def forward(
        self, mel: Tensor, spectrum: Tensor, state: Tensor | None, counts: Tensor, ops: Ops
    ) -> tuple[Tensor, Tensor]:
        """Return log magnitudes then phases, [rows, overlap + columns, bins] and `delay` late; and the next state.

        `mel` is [rows, frames + lookahead, mel bins]. `spectrum` has those frames' columns and one more. Both are zeros
        past an utterance's end. `counts` is a `History`'s three columns, in frames.
        """
        history, rate = History(state, counts, masks=not self.is_causal), self.config.frame_columns
        spectrum = history.extend(spectrum.to(self.dtype), self._columns_back, rate)
        x = ops.conv(mel, self.input, history, timing=Timing(delay=self.input.delay), act=self.act).out
        for stage in self.stages:
            assert isinstance(stage, _Stage)
            x = stage(x, spectrum[:, self._columns_back - stage.columns_back :], ops, history)
        x = history.extend(x, self.output.reach + self.config.overlap, rate)
        return ops.conv(x, self.output, history).out, history.next_state()


# An utterance, piece by piece. What is done for each row is in NumPy, which does not give up the GIL at every call.


@dataclass(frozen=True)
class Stretch:
    """Changes the speaking rate by linear interpolation. A stream has no known length, so it takes `speed` exactly."""

    speed: float
    kept: Mel | None = None  # the last input frames, which the next output still needs
    received: int = 0
    made: int = 0

    def advance(self, mel: Mel, *, last: bool) -> tuple[Mel, "Stretch"]:
        if self.speed == 1:
            return mel, self
        received = self.received + len(mel)
        known = mel if self.kept is None else np.concatenate([self.kept, mel])
        count, step = int(received / self.speed), self.speed
        if not last:
            count = max(min(count, math.floor((received - 0.5) / step - 0.5) + 1), self.made)
        elif not self.received and count:
            step = received / count  # the whole utterance at once fits its ends exactly
        position = ((np.arange(self.made, count) + 0.5) * step - 0.5).clip(0, received - 1)
        left, share = position.astype(int) - (received - len(known)), (position % 1).astype(np.float32)[:, None]
        stretched = known[left] + share * (known[(left + 1).clip(max=len(known) - 1)] - known[left])
        return stretched, replace(self, kept=known[-math.ceil(self.speed) - 2 :], received=received, made=count)


class VocoderState(NamedTuple):
    """What a segment carries from piece to piece. It is small, never dropped and never changed."""

    stretch: Stretch
    noise_start: int
    mel: Mel  # the pitch's context, then those that have not been through the body
    fed: int = 0  # frames that have
    sent: int = 0  # samples
    phase: int = 0  # after the frames that were fed; see `Vocoder.phases`
    carried: Tensor | None = None  # the body's state, which stays beside its weights


class Piece(NamedTuple):
    """What one pass does for one utterance."""

    state: VocoderState
    frames: int  # to feed
    stop: int  # the samples that will then have been sent
    end: int | None  # the utterance's length in frames, if the pass takes it to have ended


BodyCall = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


class Vocoder(nn.Module):
    def __init__(self, config: VocoderConfig, pitch: Pitch, source: Source, body: Body, first_hold_back: int) -> None:
        """A segment's first piece gives the audio of all but `first_hold_back` frames, even if that is not final."""
        super().__init__()
        self.config, self.pitch, self.source, self.body = config, pitch, source, body
        self.first_hold_back = first_hold_back
        # The spectrum's windows reach into the frames on both sides.
        self.context, self.lookahead = pitch.before + 1, max(pitch.after + 1, body.lookahead)
        self.lag = body.delay * config.fft_hop + config.fft_size // 2  # in samples
        # The transforms are so short that they are matmuls, which need no plans and can be captured.
        size, window = config.fft_size, torch.hann_window(config.fft_size, dtype=torch.float64)
        forward = torch.fft.rfft(torch.diag(window))
        units = torch.eye(size // 2 + 1, dtype=torch.complex128)
        self.analysis: Tensor
        self.synthesis: Tensor
        self.window_squares: Tensor
        self.register_buffer("analysis", torch.cat([forward.real, forward.imag], dim=1).float())
        self.register_buffer("synthesis", (torch.fft.irfft(torch.cat([units, 1j * units])) * window).float())
        self.register_buffer("window_squares", window.square().float())

    def blank_state(self, seed: int, speed: float = 1) -> VocoderState:
        mel = np.zeros((self.context, self.config.mel_bins), np.float32)
        return VocoderState(Stretch(speed), self.source.noise_start(seed), mel)

    def first_chunk_tokens(self, seconds: float, speed: float) -> int:
        """How many new tokens a first piece needs to give that much audio."""
        config = self.config
        frames = max(math.ceil(round(seconds * config.sample_rate) / config.frame_samples), 1)
        source_frames = (frames + self.first_hold_back) * speed + (speed < 1)  # interpolating needs the next
        return math.ceil(source_frames / FRAMES_PER_TOKEN)

    def plan(self, state: VocoderState, mel: Mel, *, first: bool = False, last: bool = False) -> Piece:
        """`mel` is the new frames, already stretched. No pass is needed if the piece has no frames."""
        state, size = state._replace(mel=np.concatenate([state.mel, mel])), self.config.frame_samples
        known = state.fed + len(state.mel) - self.context
        ready = max(known - self.lookahead, state.fed)
        final, wanted = max(ready * size - self.lag, state.sent), known if last else known - self.first_hold_back
        if (last or first) and wanted * size > final:
            # A first piece cannot wait until it is final. It is spoken as if it were the last, and later fed again.
            return Piece(state, wanted + math.ceil(self.lag / size) - state.fed, wanted * size, known)
        return Piece(state, ready - state.fed, final, None)

    def inputs(self, pieces: Sequence[Piece], rows: int, frames: int) -> list[Tensor]:
        """For `forward`, padded to those sizes: the facts, the mel and the body's state.

        The facts are a `History`'s three counts, then the phase, and the place in the noise of the frame before.
        """
        size, facts = self.config.frame_samples, np.zeros((rows, 5), np.int64)
        mel = np.zeros((rows, self.context + frames + self.lookahead, self.config.mel_bins), np.float32)
        for row, (state, count, _, end) in enumerate(pieces):
            noise_start = state.noise_start + (state.fed - 1) * size
            facts[row] = count, state.fed, _NO_END if end is None else end, state.phase, noise_start
            mel[row, : len(state.mel)] = state.mel[: mel.shape[1]]
            self.source.draw_noise(noise_start + (count + 2) * size)
        blank = self.analysis.new_zeros(self.body.state_size, dtype=self.body.dtype)
        carried = [blank if piece.state.carried is None else piece.state.carried for piece in pieces]
        return [torch.from_numpy(facts), torch.from_numpy(mel), torch.stack(carried + [blank] * (rows - len(pieces)))]

    def forward(self, inputs: Sequence[Tensor], ops: Ops, body: BodyCall) -> tuple[Tensor, Tensor]:
        """Return each row's next phase and then its samples, and the body's next state."""
        facts, mel, carried = inputs
        frames, pitch = mel.shape[1] - self.context - self.lookahead, self.pitch
        valid = _inside(facts, 1, -self.context, mel.shape[1])
        seen = slice(pitch.before + frames + 2 + pitch.after)
        f0 = pitch(mel[:, seen], valid[:, seen], ops)
        # The source is of the frames that are fed, and of one more on each side.
        phases, valid = self.phases(f0[:, 1:], facts[:, 3]), valid[:, pitch.before :][:, : frames + 2]
        spectrum = self.analyse(self.source(f0, self.harmonic_turns(phases), valid, facts[:, 4]), facts)
        output, carried = body(
            mel[:, self.context :][:, : frames + self.body.lookahead], spectrum, carried, facts[:, :3]
        )
        phase_bits = phases.gather(1, facts[:, :1]).view(torch.float32)  # so that one copy takes all to the host
        return torch.cat([phase_bits, self.synthesise(output, facts)], dim=1), carried

    def results(self, pieces: Sequence[Piece], made: Tensor, carried: Tensor) -> list[tuple[Samples, VocoderState]]:
        """Each piece's samples and next state, from what `forward` gave."""
        size, results = self.config.frame_samples, []
        phases, audio = made.numpy()[:, :2].copy().view(np.int64)[:, 0].tolist(), made.numpy()[:, 2:]
        # Each gets memory of its own, in one operation, so that a stream that stalls does not hold its whole batch's.
        own_carried = torch._foreach_mul(carried.unbind()[: len(pieces)], 1)
        for row, (state, count, stop, end) in enumerate(pieces):
            zero = state.fed * size - self.lag  # the place in the utterance of this row's first sample
            samples = audio[row, state.sent - zero : stop - zero]
            if end is None:
                mel, phase = state.mel[count:].copy(), phases[row]
                state = state._replace(mel=mel, fed=state.fed + count, phase=phase, carried=own_carried[row])
            results.append((samples, state._replace(sent=stop)))
        return results

    def phases(self, f0: Tensor, start: Tensor) -> Tensor:
        """The fundamental's phase before [rows, frames], and after each of them.

        It is summed in integers, exactly and alike everywhere: float32 drifts audibly within seconds.
        """
        steps = (f0 * _PHASE_STEPS_PER_HZ).long() * self.config.frame_samples % self._turn
        return torch.cat([start[:, None], steps], dim=1).cumsum(dim=1) % self._turn

    @property
    def _turn(self) -> int:
        return self.config.sample_rate * _PHASE_STEPS_PER_HZ

    def harmonic_turns(self, phases: Tensor) -> Tensor:
        """[rows, frames, harmonics], from 0 to 1."""
        numbers = torch.arange(1, self.config.harmonics + 1, device=phases.device)
        return (phases[:, :, None] * numbers % self._turn).float() / self._turn

    def analyse(self, source: Tensor, facts: Tensor) -> Tensor:
        """The spectrum for the body. The source is reflected at the utterance's ends."""
        config, size, margin = self.config, self.config.frame_samples, self.config.fft_size // 2
        before, last = facts[:, 1:2] * size, facts[:, 2:3] * size - 1
        at = (before + torch.arange(-margin, source.shape[1] - 2 * size + margin, device=source.device)).abs()
        samples = source.gather(1, (torch.minimum(at, 2 * last - at) - before + size).clamp(0, source.shape[1] - 1))
        spectrum = samples.unfold(1, config.fft_size, config.fft_hop) @ self.analysis
        return torch.where(_inside(facts, config.frame_columns, 0, spectrum.shape[1], 1)[:, :, None], spectrum, 0)

    def synthesise(self, output: Tensor, facts: Tensor) -> Tensor:
        """The inverse transform of the body's output: a frame of samples for each that was fed, and `lag` late."""
        config, overlap, columns = self.config, self.config.overlap, output.shape[1]
        log_magnitude, phase = output.chunk(2, dim=2)
        magnitude, phase = log_magnitude.clamp(max=math.log(100)).exp(), phase.sin()
        windows = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], dim=2) @ self.synthesis
        valid = _inside(facts, config.frame_columns, -overlap - self.body.delay, columns, 1)[:, :, None]
        both = torch.where(valid, torch.stack([windows, self.window_squares.expand_as(windows)]), 0)
        parts = both.split(config.fft_hop, dim=3)
        first, *others = (part[:, :, overlap - index : columns - index] for index, part in enumerate(parts))
        total, envelope = sum(others, first).flatten(2)
        return (total / envelope.clamp(min=1e-6)).clamp(-config.limit, config.limit)


def _inside(facts: Tensor, rate: int, first: int, count: int, extra: int = 0) -> Tensor:
    """[rows, count]: which positions lie in the utterance, from `first` on. They count from the piece's start."""
    places = facts[:, 1:2] * rate + torch.arange(first, first + count, device=facts.device)
    return (places >= 0) & (places < facts[:, 2:3] * rate + extra)
