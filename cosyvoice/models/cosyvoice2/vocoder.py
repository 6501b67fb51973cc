"""CosyVoice2's mel to audio, piece by piece. The vocoder is not causal, so each window has context on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import Port, Runtime, Sizes
from cosyvoice.models.common.hift import (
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

_LEFT_CONTEXT = 16
_HOLD_BACK = 20


@dataclass(frozen=True)
class _Window(VocoderState):
    """Its mel is the left context, then the frames that have given no audio yet."""

    seed: int
    f0: Tensor  # the left context's pitch, as it was sent


class Vocoder(Hift):
    first_hold_back = 12
    frame_step = 44  # two hold the window of one chunk

    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__(config)
        self.pitch = Pitch(weights / "f0_predictor", config)
        self.source = Source(weights / "m_source", config)
        self.body = Body(weights, config)

    def blank_state(self, seed: int) -> VocoderState:
        return _Window(torch.zeros(0, self.config.mel_bins), 0, 0, seed, torch.zeros(0))

    def _final_frames(self, task: VocoderTask) -> int:
        return len(task.state.mel) - (0 if task.last else self.first_hold_back if task.first else _HOLD_BACK)

    def frames_due(self, task: VocoderTask) -> int:
        assert isinstance(task.state, _Window)
        return len(task.state.mel) if self._final_frames(task) > len(task.state.f0) else 0

    def vocode_batch(self, runtime: Runtime, tasks: list[VocoderTask], rows: int, frames: int) -> list[VocoderResult]:
        windows, size = [task.state for task in tasks if isinstance(task.state, _Window)], self.config.frame_samples
        counts = stacked([torch.tensor([len(one.mel), len(one.f0), one.phase]) for one in windows], rows, 3)
        mel, sent_f0 = (stacked([getattr(one, name) for one in windows], rows, frames) for name in ("mel", "f0"))
        noise = stacked(
            [source_noise(one.seed, one.start * size, len(one.mel) * size) for one in windows], rows, frames * size
        )
        is_ragged = bool(runtime.max_chunks) or any(len(one.mel) != frames for one in windows)
        [both] = self.run_captured(
            runtime, partial(self._pass, runtime, is_ragged), frames, counts, mel, sent_f0, noise
        )
        f0, audio = both.cpu().split([frames, frames * size], dim=1)
        phases = self.phases(f0, counts[:, 2])

        results: list[VocoderResult] = []
        for row, (task, window) in enumerate(zip(tasks, windows, strict=True)):
            final = self._final_frames(task)
            cut = max(final - _LEFT_CONTEXT, 0)
            phase = int(phases[row, cut - 1]) if cut else window.phase
            after = _Window(
                window.mel[cut:].clone(), window.start + cut, phase, window.seed, f0[row, cut:final].clone()
            )
            results.append((audio[row, len(window.f0) * size : final * size], after))
        return results

    def _pass(self, runtime: Runtime, is_ragged: bool, inputs: Sequence[Tensor]) -> tuple[Tensor]:
        """Return each row's pitch, then its samples."""
        (counts, mel, sent_f0, noise), size = inputs, self.config.frame_samples
        (lengths, sent, phase), frames = counts.unbind(1), torch.arange(mel.shape[1], device=mel.device)
        valid = (frames < lengths[:, None])[:, :, None] if is_ragged else None
        f0 = torch.where(frames < sent[:, None], sent_f0, self.pitch(mel, valid))
        source = self.source(f0, self.harmonic_turns(self.phases(f0, phase)), noise, valid)
        spectrum = self.analyse(self.reflected(source, lengths * size, source.shape[1]))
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
