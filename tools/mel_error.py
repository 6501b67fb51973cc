"""How far an option moves the flow's mel from float32 PyTorch's, on fixed tokens.

python -m tools.mel_error MODEL '{"quantize": "int8"}' '{"flow_steps": 5}'

Waveforms cannot be compared for this: the vocoder sums pitch, so a tiny change in mel shifts all later samples.
"""

import json
import sys
from collections.abc import Generator

import torch
from torch import Tensor

from cosyvoice import CosyVoice2
from cosyvoice.backends.kernels import Kernels
from cosyvoice.engine.scheduler import Job
from cosyvoice.models.common.paged_cache import FlowState
from cosyvoice.models.common.solver import FlowTask, solve


def _two_chunks(kernels: Kernels, _tasks: list[None]) -> Generator[None, None, list[Tensor]]:
    flow, layout, generator = kernels.networks.flow, kernels.networks.layout, torch.Generator().manual_seed(0)
    config = flow.config
    tokens = torch.randint(config.speech_vocab, (2 * config.chunk_tokens,), generator=generator).tolist()
    speaker = torch.randn(config.speaker_size, generator=generator)
    state, mels = FlowState(), []
    for stop in (config.chunk_tokens, len(tokens)):
        task = FlowTask(tokens, stop, torch.zeros(0, config.mel_bins), speaker, state, keep=True)
        [(mel, state)] = yield from solve(flow, layout, kernels.velocity, [task], chunked=True)
        mels.append(mel)
    return [torch.cat(mels).cpu()]


def mel_of(tts: CosyVoice2) -> Tensor:
    engine = tts._engine
    return engine._loop.submit(engine.backend.pool.run(Job(_two_chunks, None, lambda: (0,)))).result()


def main(model: str, *variants: str) -> None:
    with CosyVoice2(model, device="cpu") as tts:
        exact = mel_of(tts)
    for variant in variants:
        with CosyVoice2(model, **json.loads(variant)) as tts:
            error = mel_of(tts) - exact
        print(f"{variant}: mean error {error.abs().mean():.4f}, {20 * (exact.norm() / error.norm()).log10():.1f} dB")


if __name__ == "__main__":
    main(*sys.argv[1:])
