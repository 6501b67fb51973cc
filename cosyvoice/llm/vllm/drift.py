"""Comparing vLLM's output with the PyTorch decoder's, so that a change in vLLM is an error and not wrong speech.

The probe is a chain of short requests, each of which goes on from the last. A fault in positions or in the cache shows
most in a short context and in the first token that is decoded after a prompt, so errors are averaged for each step of a
request apart, and the worst step counts.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cosyvoice.models.base import Family, LmPrompt, LmSpec
from cosyvoice.models.qwen2 import decoder_logits
from cosyvoice.models.sampling import SamplingParams, sample_rows

PROBE_STEPS = 3
PROBE_REQUESTS = tuple(SamplingParams(seed, PROBE_STEPS, PROBE_STEPS) for seed in range(12))
PROBE_LOGPROBS = 20
# The error that is always allowed in the likeliest tokens' log-probabilities, against float32.
_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.05}
# What bfloat16's rounding costs depends on the weights, so it is measured on them, and this multiple is allowed.
_ROUNDING_MARGIN = 3

Logprobs = Sequence[Mapping[int, float]]  # of the likeliest tokens, at each step


class Drift(Exception):
    pass


def probe_prompt(spec: LmSpec) -> list[int]:
    return spec.whole_layout(LmPrompt(), [ord("T") % spec.backbone.text_vocab])


def measure_drift(
    family: Family, dtype: torch.dtype, device: torch.device, tokens: Sequence[int], logprobs: Logprobs
) -> tuple[float, float]:
    """The error of what an engine gave for the probe, and the most that is allowed. Raises for wrong sampling."""
    spec, count = family.lm, PROBE_STEPS * len(PROBE_REQUESTS)
    if len(tokens) != count or max(tokens) >= spec.speech_vocab:
        raise Drift(f"it drew {list(tokens)} where {count} speech tokens were due")
    ids = [*probe_prompt(spec), *tokens[:-1]]
    logits = decoder_logits(family, ids, count)

    rows = [(PROBE_REQUESTS[at // PROBE_STEPS], tokens[at - at % PROBE_STEPS : at]) for at in range(count)]
    speech = slice(spec.speech_vocab)
    departures = sample_rows(logits, rows, spec.sampling, spec.speech_vocab) != logits[:, speech].argmax(dim=1)
    greedy = all(given[token] == max(given.values()) for token, given in zip(tokens, logprobs, strict=True))
    if greedy and departures.sum() >= count / 4:
        raise Drift("it decodes greedily, so it is not running our sampler")

    # On CUDA, vLLM's float32 attention rounds to TF32, which has float16's ten bits.
    allowed = _TOLERANCES[torch.float16 if dtype == torch.float32 and device.type == "cuda" else dtype]
    if dtype == torch.bfloat16:
        with _RoundedToBfloat16():
            rounded = decoder_logits(family, ids, count)
        allowed = max(allowed, _ROUNDING_MARGIN * _error(logits, likeliest(rounded)))
    return _error(logits, logprobs), allowed


def likeliest(logits: Tensor) -> Logprobs:
    """In the form that vLLM gives."""
    values, tokens = logits.log_softmax(dim=1).topk(PROBE_LOGPROBS)
    return [dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def _error(logits: Tensor, logprobs: Logprobs) -> float:
    pairs = zip(logits.log_softmax(dim=1), logprobs, strict=True)
    errors = torch.stack([(row[[*given]] - torch.tensor([*given.values()])).abs().mean() for row, given in pairs])
    return float(errors.view(-1, PROBE_STEPS).mean(dim=0).max())


class _RoundedToBfloat16(TorchFunctionMode):
    """Rounds what goes into and comes out of products and sums. Real bfloat16 is very slow on a CPU that lacks it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("add", "addmm", "linear", "matmul", "scaled_dot_product_attention"):
            return func(*args, **kwargs or {})
        return self._rounded(func(*map(self._rounded, args), **kwargs or {}))

    @staticmethod
    def _rounded(value: Any) -> Any:
        return value.bfloat16().float() if isinstance(value, Tensor) and value.dtype == torch.float32 else value
