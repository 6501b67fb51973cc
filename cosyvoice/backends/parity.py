"""A short fixed job, on which a back end must agree with float32 PyTorch before it is used."""

from dataclasses import replace

import torch
from torch import Tensor

from cosyvoice.backends.kernels import Kernels
from cosyvoice.errors import EngineError
from cosyvoice.models.common.paged_cache import BRANCHES, FlowState, History
from cosyvoice.models.cosyvoice2.config import FRAMES_PER_TOKEN
from cosyvoice.models.cosyvoice2.encoder import EncoderState

_VOCODER_FRAMES = 24


def probe(kernels: Kernels) -> dict[str, Tensor]:
    """One solver step of two chunks, then of a batch with unequal histories and lengths; and a vocoder window."""
    networks = kernels.networks
    config, layout = networks.flow.config, replace(networks.layout, steps=1)
    chunk, generator = config.chunk_frames, torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(layout.device)

    def step(states: list[FlowState], frames: list[int]) -> tuple[Tensor, History]:
        history = History(layout, states, frames, [True] * len(states), chunk)
        velocity = kernels.velocity(noise(history.rows, history.new, 4 * config.mel_bins), 0, history)
        valid = [velocity[row, : frames[row // BRANCHES]] for row in range(history.rows)]
        return torch.cat(valid).cpu(), history

    first, history = step([FlowState()], [chunk + FRAMES_PER_TOKEN * 2])
    continued, _ = step(
        [history.state_after(0, EncoderState()), FlowState()], [FRAMES_PER_TOKEN * 4, FRAMES_PER_TOKEN * 6]
    )
    source = 0.05 * noise(1, _VOCODER_FRAMES * networks.vocoder.config.frame_samples)
    body = kernels.vocoder_body(noise(1, _VOCODER_FRAMES, config.mel_bins) - 4, networks.vocoder.analyse(source))
    return {"flow": first, "flow from saved state": continued, "vocoder": body.cpu()}


def require_parity(actual: dict[str, Tensor], expected: dict[str, Tensor], least_db: float) -> float:
    """Return the worst signal-to-error ratio, in dB."""
    ratios = []
    for part, wanted in expected.items():
        ratios.append(float(20 * torch.log10(wanted.norm() / ((actual[part] - wanted).norm() + 1e-12))))
        if not ratios[-1] >= least_db:
            raise EngineError(
                f"its {part} agrees with float32 PyTorch to {ratios[-1]:.1f} dB, not the {least_db:g} required"
            )
    return min(ratios)
