"""Repetition-aware sampling, shared by both engines.

The random numbers come from the request's seed and the step alone, never from an engine's generator. So a seed gives
the same tokens on either engine, in any batch, and across the resubmissions of interleaved text.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cosyvoice.models.base import SamplingConfig

NOTHING = -1  # pads a repetition window
PLAN_COLUMNS = 3


@dataclass(frozen=True)
class SamplingParams:
    """The sampling of one LM request, as plain values that can cross to vLLM's processes."""

    seed: int
    count: int  # the most tokens to draw
    min_tokens: int  # how many of the first must be speech
    offset: int = 0  # tokens that earlier requests drew for the same segment
    earlier: Sequence[int] = ()  # the last of those

    @cached_property
    def plan(self) -> NDArray[np.float32]:
        """[count, (first uniform, second uniform, whether it must be speech)]."""
        uniforms = np.random.default_rng(self.seed).random((self.offset + self.count, 2), np.float32)[self.offset :]
        return np.column_stack([uniforms, np.arange(self.count) < self.min_tokens])

    def window(self, drawn: Sequence[int], size: int) -> list[int]:
        tokens = [*[NOTHING] * size, *self.earlier, *drawn[-size:]]
        return tokens[len(tokens) - size :]


def failure_id(end: int) -> int:
    """What `sample` returns for logits that are not finite: an id that it returns for nothing else."""
    return end + 1


def sample(logits: Tensor, windows: Tensor, plans: Tensor, config: SamplingConfig, end: int) -> Tensor:
    """Draw a token for each row, with tensor operations alone. Every id that stops speech comes back as `end`.

    `logits` is [rows, outputs], `windows` is [rows, window size], and `plans` holds a step of each row's `plan`.
    """
    ids = torch.arange(logits.shape[1], device=logits.device)
    finite = logits.isfinite().all(dim=1)
    logits = logits.float().masked_fill((plans[:, 2:] > 0) & (ids >= end), -math.inf)

    top, candidates = logits.softmax(dim=1).topk(min(config.top_k, end))
    nucleus = top * (top.cumsum(dim=1) - top < config.top_p)
    first = candidates.gather(1, _pick(nucleus, plans[:, :1]))
    second = _pick(logits.masked_fill(ids == first, -math.inf).softmax(dim=1), plans[:, 1:2])
    repeated = (windows == first).sum(dim=1, keepdim=True) >= config.window * config.repeat_share
    return torch.where(finite, torch.where(repeated, second, first)[:, 0].clamp(max=end), failure_id(end))


def sample_rows(
    logits: Tensor, rows: Sequence[tuple[SamplingParams, Sequence[int]]], config: SamplingConfig, end: int
) -> Tensor:
    """`sample`, where each row's `SamplingParams` and the tokens drawn so far are plain Python values."""
    windows = torch.tensor([params.window(drawn, config.window) for params, drawn in rows])
    plans = torch.from_numpy(np.stack([params.plan[min(len(drawn), params.count - 1)] for params, drawn in rows]))
    return sample(logits, windows.to(logits.device), plans.to(logits.device), config, end)


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """Invert the cumulative weights. The second bound keeps rounding from selecting an index of weight zero."""
    cumulative = weights.cumsum(dim=1)
    beyond = (cumulative > uniform * cumulative[:, -1:]) & (weights > 0)
    return torch.where(
        beyond.any(1, keepdim=True), beyond.byte().argmax(1, keepdim=True), weights.argmax(1, keepdim=True)
    )
