"""CosyVoice2's mel to audio, piece by piece. The vocoder is not causal, so each window has context on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import Port, Runtime, Sizes
from cosyvoice.models.common.hift import (
    VOCODER,
    BodyGraph,
    Hift,
    VocoderConfig,
    VocoderResult,
    VocoderState,
    VocoderTask,
    stacked,
)
from cosyvoice.models.common.ops import masked
from cosyvoice.models.cosyvoice2.hift import Body, Pitch, Source, source_noise
from cosyvoice.models.cosyvoice2.running import RunningPass, lag_frames

_LEFT_CONTEXT = 16
_HOLD_BACK = 20
_SOURCE_REACH = 7  # frames: the pitch sees five ahead, the source's phase one more, and its spectrum into the next
_OVERLAP = 2  # columns on each side of a sample that its inverse transform needs


@dataclass(frozen=True)
class _Window(VocoderState):
    """Its mel is the left context, then the frames that are not yet done with."""

    seed: int
    f0: Tensor  # the left context's pitch, as it was used

    def after(self, done: int, f0: Tensor, phases: Tensor, context: int = _LEFT_CONTEXT) -> "_Window":
        cut = max(done - context, 0)
        phase = int(phases[cut - 1]) if cut else self.phase
        return replace(self, mel=self.mel[cut:].clone(), start=self.start + cut, phase=phase, f0=f0[cut:done].clone())


@dataclass(frozen=True)
class _Running(_Window):
    """The window serves only the pitch and source. The body has had the frames of its left context."""

    sent: int  # frames of audio
    held: Sequence[Tensor] = ()  # by the body's convolutions
    columns: Tensor = field(default_factory=lambda: torch.zeros(0))  # of the body's output, that are still needed
    first_column: int = 0


class Vocoder(Hift):
    body: Body
    first_hold_back = 12
    frame_step = 44  # two hold the window of one chunk

    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__(config)
        self.pitch = Pitch(weights / "f0_predictor", config)
        self.source = Source(weights / "m_source", config)
        self.body = Body(weights, config)
        self._lag = lag_frames(config)

    def blank_state(self, seed: int) -> VocoderState:
        return _Window(torch.zeros(0, self.config.mel_bins), 0, 0, seed, torch.zeros(0))

    def _done_frames(self, task: VocoderTask) -> int:
        usual = _SOURCE_REACH if isinstance(task.state, _Running) else _HOLD_BACK
        return len(task.state.mel) - (0 if task.last else self.first_hold_back if task.first else usual)

    def frames_due(self, task: VocoderTask) -> int:
        assert isinstance(task.state, _Window)
        return len(task.state.mel) if self._done_frames(task) > len(task.state.f0) else 0

    def vocode_batch(self, runtime: Runtime, tasks: list[VocoderTask], rows: int, frames: int) -> list[VocoderResult]:
        windows = [task.state for task in tasks if isinstance(task.state, _Window)]
        if runtime.device.type == "cpu" and not runtime.max_chunks and VOCODER not in runtime.executors:
            return [self._vocode_on_cpu(runtime, task, window) for task, window in zip(tasks, windows, strict=True)]
        return self._vocode_windows(runtime, tasks, windows, rows, frames, _LEFT_CONTEXT)

    def _vocode_windows(
        self, runtime: Runtime, tasks: list[VocoderTask], windows: list[_Window], rows: int, frames: int, context: int
    ) -> list[VocoderResult]:
        inputs, size = self._inputs(windows, rows, frames), self.config.frame_samples
        is_ragged = bool(runtime.max_chunks) or any(len(one.mel) != frames for one in windows)
        [both] = self.run_captured(runtime, partial(self._pass, runtime, is_ragged), frames, *inputs)
        f0, audio = both.cpu().split([frames, frames * size], dim=1)
        phases = self.phases(f0, inputs[0][:, 2])
        return [
            (audio[row, len(window.f0) * size : done * size], window.after(done, f0[row], phases[row], context))
            for row, (window, done) in enumerate(zip(windows, map(self._done_frames, tasks), strict=True))
        ]

    def _vocode_on_cpu(self, runtime: Runtime, task: VocoderTask, window: _Window) -> VocoderResult:
        if isinstance(window, _Running):
            return self._run_on(task, window)
        if task.first or task.last or len(window.mel) <= _SOURCE_REACH + self._lag:
            # A first chunk cannot wait for its frames to be final, so the running body goes over them again.
            return self._vocode_windows(runtime, [task], [window], 1, len(window.mel), context=len(window.mel))[0]
        running = _Running(window.mel, 0, 0, window.seed, torch.zeros(0), len(window.f0))
        return self._run_on(replace(task, state=running), running)

    def _run_on(self, task: VocoderTask, state: _Running) -> VocoderResult:
        per_frame, hop = self.config.frame_samples // self.config.fft_hop, self.config.fft_hop
        inputs, fed, done = self._inputs([state], 1, len(state.mel)), len(state.f0), self._done_frames(task)
        f0, spectrum = self._excitation(inputs, None)
        run = RunningPass(state.held, task.last)
        new = self.body.through(
            run, state.mel[None, fed:done], spectrum[:, :, fed * per_frame : done * per_frame + task.last]
        )
        columns = torch.cat([state.columns, new], dim=2)
        final = (state.first_column + columns.shape[2] - 1 - (0 if task.last else _OVERLAP)) // per_frame
        sent = max(final, state.sent)
        start, stop = (frames * per_frame - state.first_column for frames in (state.sent, sent))
        cut = min(max(stop - _OVERLAP, 0), columns.shape[2])
        after = replace(
            state, sent=sent, held=run.holds, columns=columns[:, :, cut:].clone(), first_column=state.first_column + cut
        )
        return self.synthesise(columns)[0, start * hop : stop * hop], after.after(
            done, f0[0], self.phases(f0, inputs[0][:, 2])[0]
        )

    def _inputs(self, windows: list[_Window], rows: int, frames: int) -> list[Tensor]:
        size = self.config.frame_samples
        counts = stacked([torch.tensor([len(one.mel), len(one.f0), one.phase]) for one in windows], rows, 3)
        mel, used_f0 = (stacked([getattr(one, name) for one in windows], rows, frames) for name in ("mel", "f0"))
        noises = [source_noise(one.seed, one.start * size, len(one.mel) * size) for one in windows]
        return [counts, mel, used_f0, stacked(noises, rows, frames * size)]

    def _excitation(self, inputs: Sequence[Tensor], valid: Tensor | None) -> tuple[Tensor, Tensor]:
        """The pitch, and the source's spectrum."""
        counts, mel, used_f0, noise = inputs
        lengths, used, phase = counts.unbind(1)
        f0 = torch.where(torch.arange(mel.shape[1], device=mel.device) < used[:, None], used_f0, self.pitch(mel, valid))
        source = self.source(f0, self.harmonic_turns(self.phases(f0, phase)), noise, valid)
        return f0, self.analyse(self.reflected(source, lengths * self.config.frame_samples, source.shape[1]))

    def _pass(self, runtime: Runtime, is_ragged: bool, inputs: Sequence[Tensor]) -> tuple[Tensor]:
        """Return each row's pitch, then its samples."""
        mel, lengths, size = inputs[1], inputs[0][:, 0], self.config.frame_samples
        valid = (torch.arange(mel.shape[1], device=mel.device) < lengths[:, None])[:, :, None] if is_ragged else None
        f0, spectrum = self._excitation(inputs, valid)
        if is_ragged:
            columns = torch.arange(spectrum.shape[2], device=mel.device)
            valid = columns <= (lengths * (size // self.config.fft_hop))[:, None, None]
        inputs = mel, masked(spectrum, valid)
        [output] = self.run_body(runtime, tuple(mel.shape[:2]), *inputs, lengths) or [
            self.body(*inputs, lengths if is_ragged else None, runtime.ops)
        ]
        return (torch.cat([f0, self.synthesise(output, valid)], dim=1),)


class WindowGraph(BodyGraph):
    outputs: tuple[str, ...] = ("output",)

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        (rows, frames), config = sizes, self.vocoder.config
        spectrum = Port((rows, config.fft_size + 2, frames * config.frame_samples // config.fft_hop + 1))
        lengths = Port((rows,), torch.int64)
        return {
            "mel": Port((rows, frames, config.mel_bins)),
            "spectrum": spectrum,
            "lengths": lengths,
            "output": spectrum,
        }
