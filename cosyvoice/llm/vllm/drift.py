"""Comparing vLLM's output with the PyTorch decoder's, so that a change in vLLM is an error and not wrong speech."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cosyvoice.checkpoint.folder import ModelFolder
from cosyvoice.checkpoint.weights import WeightFile, Weights
from cosyvoice.llm.layout import whole_prompt
from cosyvoice.llm.sampling import Draws, sample_rows
from cosyvoice.models.common.qwen2 import Embedding, Head, Layer, attend_causally, embedding_tables, rotation_at
from cosyvoice.models.cosyvoice2.config import LmConfig

PROBE_DRAWS = Draws(seed=1, count=12, barred=12)
PROBE_LOGPROBS = 20
# The mean error allowed in the likeliest tokens' log-probabilities, against float32.
_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.25}


def probe_prompt(config: LmConfig) -> list[int]:
    text, speech = b"The quick brown fox.", range(0, 24 * 271, 271)
    return whole_prompt(config, [], [i % config.text_vocab for i in text], [i % config.speech_vocab for i in speech])


def decoder_logits(folder: ModelFolder, ids: Sequence[int], last: int) -> Tensor:
    """The logits after each of the `last` ids. Layers are read one at a time, so no second LM is ever held."""
    config = folder.config.lm

    def run(weights: Weights) -> Tensor:
        x = Embedding(embedding_tables(weights, config))(torch.tensor([ids]))
        rotation = rotation_at(config, torch.arange(len(ids)))
        for index in range(config.layers):
            x = Layer(weights, config, index)(x, rotation, attend_causally)
        return Head(weights, config)(x[0, -last:])

    return WeightFile(folder.lm).build(run)


class Drift(Exception):
    pass


def measure_drift(
    folder: ModelFolder, dtype: torch.dtype, tokens: Sequence[int], logprobs: Sequence[Mapping[int, float]]
) -> float:
    """Judge what an engine drew for the probe, and each step's top log-probabilities. Returns their mean error."""
    config = folder.config.lm
    if len(tokens) != PROBE_DRAWS.count or max(tokens) >= config.speech_vocab:
        raise Drift(f"it drew {list(tokens)} where {PROBE_DRAWS.count} speech tokens were due")
    logits = decoder_logits(folder, [*probe_prompt(config), *tokens[:-1]], len(tokens))
    pairs = zip(logits.log_softmax(dim=1), logprobs, strict=True)
    error = torch.cat([row[list(given)] - torch.tensor(list(given.values())) for row, given in pairs]).abs().mean()
    if not error <= _TOLERANCES[dtype]:
        raise Drift(f"its log-probabilities are off by {error:.3f} on average, where {_TOLERANCES[dtype]} is allowed")

    rows = [(PROBE_DRAWS, tokens[:step]) for step in range(len(tokens))]
    speech = slice(config.speech_vocab)
    departures = sample_rows(logits, rows, config.sampling, config.speech_vocab) != logits[:, speech].argmax(dim=1)
    greedy = all(given[token] == max(given.values()) for token, given in zip(tokens, logprobs, strict=True))
    if greedy and departures.sum() >= len(tokens) / 2:
        raise Drift("it decodes greedily, so it is not running our sampler")
    return float(error)
