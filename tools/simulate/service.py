"""The simulated service's model, voices and sentences."""

import random
import string
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cosyvoice import CosyVoice2, Voice
from cosyvoice.voices.voice import VoicePrompt
from tools.seeded.make_checkpoint import make
from tools.simulate.card import Card, simulated

# Prompts of 3 to 5.5 s, half of which need two chunks for first audio; and the best and the worst length.
VOICES = {f"voice{index}": 75 + 9 * index for index in range(8)}
EXTREMES = {"best": 87, "worst": 90}
_draw = random.Random(0)
SENTENCES = [
    "".join(_draw.choices(string.ascii_lowercase, k=_draw.randint(4, 14))) + "." for _ in range(997)
]  # 4 to 12 s


@contextmanager
def loaded(size: str, card: Card, **options: Any) -> Iterator[CosyVoice2]:
    warnings.filterwarnings("ignore", "Speech for .* was cut at the length limit")
    with tempfile.TemporaryDirectory() as root:
        make(size, folder := Path(root, "model"), sampled=True, endless=True)
        with simulated(folder, card, voices_dir=Path(root, "voices"), **options) as tts:
            for name, tokens in (VOICES | EXTREMES).items():
                prompt = VoicePrompt(torch.randn(192), tuple(range(tokens)), torch.zeros(2 * tokens, 80))
                tts.voices.add(name, Voice(prompt, "A prompt of three and a half seconds."))
            yield tts
