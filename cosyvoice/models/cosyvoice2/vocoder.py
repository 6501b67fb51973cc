"""Mel to audio, piece by piece. The vocoder is not causal, so each window has context on both sides."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cosyvoice.models.common.hift import Vocoder
from cosyvoice.models.cosyvoice2.source import source_noise

LEFT_CONTEXT = 16
HOLD_BACK = 20
FIRST_HOLD_BACK = 12
MAX_NEW_FRAMES = 400  # in one window

VocoderBody = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class VocoderState:
    seed: int
    mel: Tensor  # [frames, mel bins]: the left context, then the frames held back
    f0: Tensor  # the left context's pitch, as it was sent
    phase: Tensor  # [harmonics], before the first frame of `mel`
    start: int  # the position of that frame in the utterance

    @classmethod
    def blank(cls, vocoder: Vocoder, seed: int) -> "VocoderState":
        config, like = vocoder.config, vocoder.window
        phase = torch.zeros(config.harmonics, dtype=torch.float64)
        return cls(seed, like.new_zeros(0, config.mel_bins), like.new_zeros(0), phase, 0)


@dataclass(frozen=True)
class VocoderTask:
    mel: Tensor  # new frames
    hold_back: int  # 0 at the end of the utterance
    state: VocoderState


def vocode(vocoder: Vocoder, body: VocoderBody, tasks: Sequence[VocoderTask]) -> list[tuple[Tensor, VocoderState]]:
    """Return each task's samples and next state. Windows of equal length run as one batch."""
    results: dict[int, tuple[Tensor, VocoderState]] = {}
    by_length: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for index, task in enumerate(tasks):
        state = task.state
        mel = torch.cat([state.mel, task.mel])
        if len(mel) - task.hold_back > len(state.f0):
            by_length[len(mel)][index] = mel
        else:
            results[index] = mel.new_zeros(0), VocoderState(state.seed, mel, state.f0, state.phase, state.start)
    for windows in by_length.values():
        rendered = _render(vocoder, body, torch.stack(list(windows.values())), [tasks[index] for index in windows])
        results.update(zip(windows, rendered, strict=True))
    return [results[index] for index in range(len(tasks))]


def _render(
    vocoder: Vocoder, body: VocoderBody, mel: Tensor, tasks: list[VocoderTask]
) -> list[tuple[Tensor, VocoderState]]:
    frames, size = mel.shape[1], vocoder.config.frame_samples
    states = [task.state for task in tasks]
    f0 = vocoder.pitch(mel)
    for row, state in enumerate(states):
        f0[row, : len(state.f0)] = state.f0
    noise = torch.stack([source_noise(state.seed, state.start * size, frames * size) for state in states])
    source, phases = vocoder.source(f0, torch.stack([state.phase for state in states]), noise.to(mel.device))
    audio = vocoder.synthesise(body(mel, vocoder.analyse(source)))

    results = []
    for row, (task, state) in enumerate(zip(tasks, states, strict=True)):
        sent = frames - task.hold_back
        cut = max(sent - LEFT_CONTEXT, 0)
        phase = phases[row, cut - 1] if cut else state.phase
        after = VocoderState(state.seed, mel[row, cut:].clone(), f0[row, cut:sent].clone(), phase, state.start + cut)
        results.append((audio[row, len(state.f0) * size : sent * size], after))
    return results
