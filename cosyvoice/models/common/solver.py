"""Tokens to mel for a batch of requests, each continuing from its own saved state."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cosyvoice.models.common.flow import Flow
from cosyvoice.models.common.paged_cache import BRANCHES, BlockPast, FlowState, History, StateLayout
from cosyvoice.models.cosyvoice2.config import FRAMES_PER_TOKEN, FlowConfig
from cosyvoice.models.cosyvoice2.encoder import EncoderState

# (features [rows, new, 4 * mel bins], solver step, history) to velocity [rows, new, mel bins]
Velocity = Callable[[Tensor, int, History], Tensor]


@dataclass(frozen=True)
class FlowTask:
    """Compute the frames of `tokens[state.tokens : stop]`."""

    tokens: Sequence[int]  # the prompt's, then the new ones; any past `stop` are look-ahead
    stop: int
    prompt_mel: Tensor  # [frames, mel bins]
    speaker: Tensor
    state: FlowState
    keep: bool  # return a state that includes the new frames; `stop` must then be a chunk boundary


def shareable_tokens(config: FlowConfig, prompt_tokens: int) -> int:
    """How much of a prompt has the same state in every request: whole chunks whose look-ahead is in the prompt too."""
    return max(prompt_tokens - config.encoder.lookahead, 0) // config.chunk_tokens * config.chunk_tokens


def state_layout(flow: Flow, compact: bool, dtype: torch.dtype) -> StateLayout:
    estimator = flow.estimator
    return StateLayout(
        steps=len(flow.step_sizes),
        layers=estimator.attention_layers,
        memory_width=estimator.memory_width(compact),
        tail_width=estimator.tail_width,
        compact=compact,
        dtype=dtype,
        device=flow.noise.device,
    )


def eager_velocity(flow: Flow, features: Tensor, step: int, history: History) -> Tensor:
    past = BlockPast(history, step)
    velocity = flow.estimator(features, flow.time_biases[step : step + 1], past)
    history.tails[step] = past.new_tails()
    return velocity


def solve(
    flow: Flow, layout: StateLayout, velocity: Velocity, tasks: Sequence[FlowTask], *, chunked: bool
) -> Generator[None, None, list[tuple[Tensor, FlowState]]]:
    """Return each task's mel [frames, mel bins] and next state. Pauses after each step, so that others can cut in."""
    bins, guidance = flow.config.mel_bins, flow.config.guidance
    starts, encoder_states = zip(*(_start(flow, task, chunked) for task in tasks), strict=True)
    frames = [len(start) for start in starts]
    chunk = flow.config.chunk_frames if chunked else None
    history = History(layout, [task.state for task in tasks], frames, [task.keep for task in tasks], chunk)

    features = pad_sequence(list(starts), batch_first=True)[:, None].repeat(1, BRANCHES, 1, 1)
    features[:, 1, :, bins:] = 0  # the unguided branch sees x alone
    x = features[..., :bins]  # [tasks, branches, new, mel bins], advanced in place
    for step, size in enumerate(flow.step_sizes):
        both = velocity(features.flatten(0, 1), step, history).unflatten(0, (-1, BRANCHES))
        x += size * ((1 + guidance) * both[:, :1] - guidance * both[:, 1:])
        yield
    return [
        (x[index, 0, :count].clone(), history.state_after(index, encoder_states[index]))
        for index, count in enumerate(frames)
    ]


def _start(flow: Flow, task: FlowTask, chunked: bool) -> tuple[Tensor, EncoderState]:
    """The estimator's input at the first step: [new, (noise, mu, speaker, prompt mel)]."""
    state, device = task.state, flow.noise.device
    tokens = torch.tensor([task.tokens[state.tokens : task.stop + flow.encoder.lookahead]], device=device)
    mu, encoder_state = flow.encoder(tokens, task.stop - state.tokens, state.encoder, chunked=chunked)
    frames = slice(state.frames, task.stop * FRAMES_PER_TOKEN)
    noise, known = flow.noise[frames], task.prompt_mel[frames]
    prompt = torch.zeros_like(noise)
    prompt[: len(known)] = known
    speaker = flow.speaker(task.speaker.to(device)[None]).expand_as(noise)
    return torch.cat([noise, mu[0], speaker, prompt], dim=1), encoder_state
