"""CosyVoice2's mel to audio, piece by piece. The vocoder is not causal, so each window has context on both sides."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import Executor, Port, Sizes
from cosyvoice.models.common.hift import PROBE_FRAMES, BodyGraph, Hift, VocoderConfig, VocoderState, VocoderTask
from cosyvoice.models.cosyvoice2.hift import Body, Pitch, Source, source_noise

_LEFT_CONTEXT = 16
_HOLD_BACK = 20


@dataclass(frozen=True)
class _Window(VocoderState):
    seed: int
    mel: Tensor  # [frames, mel bins]: the left context, then the frames that have given no audio yet
    f0: Tensor  # the left context's pitch, as it was sent
    phase: Tensor  # [harmonics], before the first frame of `mel`
    start: int  # the position of that frame in the utterance


class Vocoder(Hift):
    first_hold_back = 12

    def __init__(self, weights: Weights, config: VocoderConfig) -> None:
        super().__init__(config)
        self.pitch = Pitch(weights / "f0_predictor", config)
        self.source = Source(weights / "m_source", config)
        self.body = Body(weights, config)

    def blank_state(self, seed: int) -> VocoderState:
        phase = torch.zeros(self.config.harmonics, dtype=torch.float64)
        return _Window(seed, self.window.new_zeros(0, self.config.mel_bins), self.window.new_zeros(0), phase, 0)

    def vocode(self, executor: Executor | None, tasks: Sequence[VocoderTask]) -> list[tuple[Tensor, VocoderState]]:
        """Windows of equal length run as one batch."""
        results: dict[int, tuple[Tensor, VocoderState]] = {}
        by_length: dict[int, dict[int, tuple[_Window, int]]] = defaultdict(dict)
        for index, task in enumerate(tasks):
            assert isinstance(task.state, _Window)
            window = replace(task.state, mel=torch.cat([task.state.mel, task.mel]))
            ready = len(window.mel) - (0 if task.last else self.first_hold_back if task.first else _HOLD_BACK)
            if ready > len(window.f0):
                by_length[len(window.mel)][index] = window, ready
            else:
                results[index] = window.mel.new_zeros(0), window
        for batch in by_length.values():
            results.update(zip(batch, self._vocode_alike(executor, [*batch.values()]), strict=True))
        return [results[index] for index in range(len(tasks))]

    def _vocode_alike(
        self, executor: Executor | None, batch: list[tuple[_Window, int]]
    ) -> list[tuple[Tensor, _Window]]:
        """Each window comes with the number of its frames whose audio is final."""
        windows, size = [window for window, _ in batch], self.config.frame_samples
        mel = torch.stack([window.mel for window in windows])
        f0 = self.pitch(mel)
        for row, window in enumerate(windows):
            f0[row, : len(window.f0)] = window.f0
        noise = torch.stack([source_noise(window.seed, window.start * size, mel.shape[1] * size) for window in windows])
        source, phases = self.source(f0, torch.stack([window.phase for window in windows]), noise.to(mel.device))
        audio = self.synthesise(*self.run_body(executor, tuple(mel.shape[:2]), mel, self.analyse(source)))

        results = []
        for row, (window, ready) in enumerate(batch):
            cut = max(ready - _LEFT_CONTEXT, 0)
            phase = phases[row, cut - 1] if cut else window.phase
            after = _Window(window.seed, mel[row, cut:].clone(), f0[row, cut:ready].clone(), phase, window.start + cut)
            results.append((audio[row, len(window.f0) * size : ready * size], after))
        return results


class WindowGraph(BodyGraph):
    outputs = ("output",)
    typical: Sizes = (1, 86)
    largest = ((16, 140), (4, 440))

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        (rows, frames), config = sizes, self.vocoder.config
        spectrum = Port((rows, config.fft_size + 2, frames * config.frame_samples // config.fft_hop + 1))
        return {"mel": Port((rows, frames, config.mel_bins)), "spectrum": spectrum, "output": spectrum}

    def probe(self, executor: Executor | None) -> dict[str, Tensor]:
        return {"vocoder": self.vocoder.run_body(executor, (1, PROBE_FRAMES), *self.probe_inputs())[0].cpu()}
