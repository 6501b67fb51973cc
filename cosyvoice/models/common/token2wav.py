"""What a worker does with a batch: tokens to mel to samples."""

from dataclasses import dataclass

import numpy as np
import torch

from cosyvoice.backends.device import finish_work
from cosyvoice.backends.kernels import Kernels
from cosyvoice.engine.scheduler import Steps
from cosyvoice.errors import EngineError
from cosyvoice.models.common.paged_cache import FlowState
from cosyvoice.models.common.solver import FlowTask, solve
from cosyvoice.models.common.speed import Stretch
from cosyvoice.models.cosyvoice2.vocoder import HOLD_BACK, MAX_NEW_FRAMES, VocoderState, VocoderTask, vocode


@dataclass(frozen=True)
class RenderTask:
    flow: FlowTask
    skip: int  # leading frames that are the prompt's, or were rendered before
    stretch: Stretch
    vocoder: VocoderState
    hold_back: int  # 0 ends the utterance


@dataclass(frozen=True)
class Rendered:
    samples: np.ndarray
    flow: FlowState
    stretch: Stretch
    vocoder: VocoderState


def render_chunked(kernels: Kernels, tasks: list[RenderTask]) -> Steps:
    return _render(kernels, tasks, chunked=True)


def render_whole(kernels: Kernels, tasks: list[RenderTask]) -> Steps:
    return _render(kernels, tasks, chunked=False)


def _render(kernels: Kernels, tasks: list[RenderTask], *, chunked: bool) -> Steps:
    networks = kernels.networks
    solved = yield from solve(
        networks.flow, networks.layout, kernels.velocity, [t.flow for t in tasks], chunked=chunked
    )
    finish_work(networks.layout.device)  # or a GPU's flow would be timed as the vocoder, which waits for it anyway
    stretched = [
        task.stretch.advance(mel[task.skip :], last=not task.hold_back)
        for task, (mel, _) in zip(tasks, solved, strict=True)
    ]

    # Long mels go through in windows, which bounds memory and lets urgent work in between.
    windows = [mel.split(MAX_NEW_FRAMES) for mel, _ in stretched]
    states = [task.vocoder for task in tasks]
    pieces: list[list[torch.Tensor]] = [[] for _ in tasks]
    for turn in range(max(map(len, windows))):
        yield "vocoder"
        due = {
            i: VocoderTask(own[turn], HOLD_BACK if own[turn + 1 :] else tasks[i].hold_back, states[i])
            for i, own in enumerate(windows)
            if turn < len(own)
        }
        for i, (audio, state) in zip(due, vocode(networks.vocoder, kernels.vocoder_body, [*due.values()]), strict=True):
            pieces[i].append(audio)
            states[i] = state

    results: list[Rendered | Exception] = []
    for own_pieces, (_, flow_state), (_, stretch), state in zip(pieces, solved, stretched, states, strict=True):
        samples = torch.cat(own_pieces).cpu().numpy()
        if np.isfinite(samples).all():
            results.append(Rendered(samples, flow_state, stretch, state))
        else:
            results.append(EngineError("The audio is not finite. Check the voice and the weights, or turn fp16 off."))
    return results


def warm_up(kernels: Kernels) -> None:
    """Render one chunk, so that the first request does not pay for loading kernels."""
    networks = kernels.networks
    config = networks.flow.config
    prompt, speaker = torch.zeros(0, config.mel_bins), torch.ones(config.speaker_size)
    flow = FlowTask([0] * config.chunk_tokens, config.chunk_tokens, prompt, speaker, FlowState(), keep=False)
    for _ in render_chunked(kernels, [RenderTask(flow, 0, Stretch(1), VocoderState.blank(networks.vocoder, 0), 0)]):
        pass
