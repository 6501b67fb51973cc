"""Judging a back end by its graphs' probes, against float32 PyTorch on the CPU."""

import torch
from torch import Tensor

from cosyvoice.errors import EngineError
from cosyvoice.models.base import Probe, Runtime, Token2Wav

LEAST_EFFECT_DB = 6  # a back end that lacks an effect scores 0


def probe(token2wav: Token2Wav, runtime: Runtime) -> Probe:
    joined = Probe({}, {})
    with torch.inference_mode():
        for results, effects in (graph.probe(runtime) for graph in token2wav.graphs):
            joined.results.update(results)
            joined.effects.update(effects)
    return joined


def agreement_db(actual: Tensor, expected: Tensor) -> float:
    """The signal-to-error ratio of the worst copy."""
    return float(20 * torch.log10(expected.norm() / ((actual - expected).flatten(1).norm(dim=1).max() + 1e-12)))


def require_parity(actual: Probe, expected: Probe, least_db: float) -> float:
    """Return the worst agreement of any result."""
    scores = {name: agreement_db(actual.results[name], wanted) for name, wanted in expected.results.items()}
    for name, score in scores.items():
        if not score >= least_db:
            raise EngineError(
                f"its {name} agrees with float32 PyTorch to {score:.1f} dB, not the {least_db:g} required"
            )
    for name, wanted in expected.effects.items():
        if not (score := agreement_db(actual.effects[name], wanted)) >= LEAST_EFFECT_DB:
            raise EngineError(f"the effect of its {name} agrees with float32 PyTorch to only {score:.1f} dB")
    return min(scores.values())
