"""How far an option moves the flow's mel from float32 PyTorch's, on fixed tokens.

python -m tools.mel_error MODEL '{"quantize": "int8"}' '{"flow_steps": 5}'

The vocoder is compared apart, on the exact mel: it sums pitch, so a tiny change in mel shifts all later samples.
"""

import json
import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cosyvoice import CosyVoice2
from cosyvoice.llm.base import Urgency
from cosyvoice.models.base import ChunkTask
from cosyvoice.runners.check import agreement_db
from cosyvoice.runners.torch_runner import Runner


def _two_chunks(runner: Runner) -> Generator[None, None, Tensor]:
    config, cache, mels, generator = runner.flow.config, runner.new_cache(1), [], torch.Generator().manual_seed(0)
    chunk = config.chunk_tokens
    tokens = torch.randint(config.speech_vocab, (2 * chunk,), generator=generator).tolist()
    speaker = torch.randn(config.speaker_size, generator=generator)
    for index in range(2):
        task = ChunkTask(tokens, torch.zeros(0, 0), speaker, index * chunk, (index + 1) * chunk, (1,), index)
        rows = runner.encode([task], cache=cache, chunked=True)
        mels.append(torch.from_numpy(runner.solve(rows, runner.flow.steps, cache=cache, chunked=True)[0].mel))
        yield
    return torch.cat(mels)


def _vocode(mel: Tensor, runner: Runner) -> Generator[None, None, Tensor]:
    yield
    [(samples, _)] = runner.vocode([runner.vocoder.plan(runner.vocoder.blank_state(0), mel.numpy(), last=True)])
    return torch.from_numpy(samples)


def on_a_worker(tts: CosyVoice2, work: Callable[[Runner], Generator[None, None, Any]]) -> Any:
    return tts._engine._loop.submit(tts._engine.parts.workers.run_alone("flow", work, lambda: Urgency(0))).result()


def mel_of(tts: CosyVoice2) -> Tensor:
    return on_a_worker(tts, _two_chunks)


def audio_of(tts: CosyVoice2, mel: Tensor) -> Tensor:
    return on_a_worker(tts, partial(_vocode, mel))


def main(model: str, *variants: str) -> None:
    with CosyVoice2(model, device="cpu") as tts:
        exact_audio = audio_of(tts, exact := mel_of(tts))
    for variant in variants:
        with CosyVoice2(model, **json.loads(variant)) as tts:
            mel, audio = mel_of(tts), audio_of(tts, exact)
        mel_db, audio_db = agreement_db(mel[None], exact), agreement_db(audio[None], exact_audio)
        print(f"{variant}: mean error {(mel - exact).abs().mean():.4f}, {mel_db:.1f} dB; vocoder {audio_db:.1f} dB")


if __name__ == "__main__":
    main(*sys.argv[1:])
