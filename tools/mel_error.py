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
from cosyvoice.engine.scheduler import Job
from cosyvoice.llm.base import Urgency
from cosyvoice.models.base import ChunkTask, Runtime, StreamState
from cosyvoice.models.common.token2wav import FlowAndVocoder


def _two_chunks(runtime: Runtime, models: list[FlowAndVocoder]) -> Generator[None, None, list[Tensor]]:
    [model], generator = models, torch.Generator().manual_seed(0)
    config, cache, mels = model.flow.config, model.new_cache(1), []
    chunk = config.chunk_tokens
    tokens = torch.randint(config.speech_vocab, (2 * chunk,), generator=generator).tolist()
    speaker = torch.randn(config.speaker_size, generator=generator)
    for index in range(2):
        task = ChunkTask(
            tokens, torch.zeros(0, 0), speaker, StreamState(), index * chunk, (index + 1) * chunk, (1,), index
        )
        mels += yield from model.flow.solve(runtime, [task], cache, chunked=True)
    return [torch.cat(mels)]


def mel_of(tts: CosyVoice2) -> Tensor:
    parts = tts._engine.parts
    return tts._engine._loop.submit(parts.workers.run(Job(_two_chunks, parts.token2wav, lambda: Urgency(0)))).result()


def main(model: str, *variants: str) -> None:
    with CosyVoice2(model, device="cpu") as tts:
        exact = mel_of(tts)
    for variant in variants:
        with CosyVoice2(model, **json.loads(variant)) as tts:
            error = mel_of(tts) - exact
        print(f"{variant}: mean error {error.abs().mean():.4f}, {20 * (exact.norm() / error.norm()).log10():.1f} dB")


if __name__ == "__main__":
    main(*sys.argv[1:])
