"""Comparing vLLM's output with the PyTorch decoder's, so that a change in vLLM is an error and not wrong speech."""

from collections.abc import Mapping, Sequence

import torch

from cosyvoice.models.base import Family, LmPrompt, LmSpec
from cosyvoice.models.qwen2 import decoder_logits
from cosyvoice.models.sampling import SamplingParams, sample_rows

PROBE_PARAMS = SamplingParams(seed=1, count=12, barred=12)
PROBE_LOGPROBS = 20
# The mean error allowed in the likeliest tokens' log-probabilities, against float32.
_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.25}
# Past this share of it there is a warning, since bfloat16's rounding lies near to the mildest faults.
SUSPECT_SHARE = 1 / 3


def probe_prompt(spec: LmSpec) -> list[int]:
    text, speech = b"The quick brown fox.", range(0, 24 * 271, 271)
    return spec.whole_layout(
        LmPrompt(speech=[i % spec.speech_vocab for i in speech]), [i % spec.backbone.text_vocab for i in text]
    )


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """On CUDA, vLLM's float32 attention rounds to TF32, which has float16's ten bits."""
    return _TOLERANCES[torch.float16 if dtype == torch.float32 and device.type == "cuda" else dtype]


class Drift(Exception):
    pass


def measure_drift(
    family: Family, allowed: float, tokens: Sequence[int], logprobs: Sequence[Mapping[int, float]]
) -> float:
    """Judge what an engine drew for the probe, and each step's top log-probabilities. Returns their mean error."""
    spec = family.lm
    if len(tokens) != PROBE_PARAMS.count or max(tokens) >= spec.speech_vocab:
        raise Drift(f"it drew {list(tokens)} where {PROBE_PARAMS.count} speech tokens were due")
    logits = decoder_logits(family, [*probe_prompt(spec), *tokens[:-1]], len(tokens))
    pairs = zip(logits.log_softmax(dim=1), logprobs, strict=True)
    error = torch.cat([row[list(given)] - torch.tensor(list(given.values())) for row, given in pairs]).abs().mean()
    if not error <= allowed:
        raise Drift(f"its log-probabilities are off by {error:.3f} on average, where {allowed} is allowed")

    rows = [(PROBE_PARAMS, tokens[:step]) for step in range(len(tokens))]
    speech = slice(spec.speech_vocab)
    departures = sample_rows(logits, rows, spec.sampling, spec.speech_vocab) != logits[:, speech].argmax(dim=1)
    greedy = all(given[token] == max(given.values()) for token, given in zip(tokens, logprobs, strict=True))
    if greedy and departures.sum() >= len(tokens) / 2:
        raise Drift("it decodes greedily, so it is not running our sampler")
    return float(error)
