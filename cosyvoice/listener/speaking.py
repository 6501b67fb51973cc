"""Speaking a list of sentences, with a clock running."""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from cosyvoice.api.results import Audio

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2

Mode = Literal["whole", "stream", "interleave"]


@dataclass(frozen=True)
class Take:
    audio: Audio
    first_audio_s: float

    @property
    def runaway(self) -> bool:
        """Whether the LM was cut off, rather than stopping by itself."""
        return self.audio.finish_reason == "length"


@dataclass(frozen=True)
class Recital:
    takes: list[Take]
    wall_s: float


def recite(
    tts: "CosyVoice2", sentences: Sequence[str], *, mode: Mode = "whole", at_once: int = 1, seed: int = 0, **speech: Any
) -> Recital:
    """Sentence i gets `seed + i`, whatever the mode. `speech` holds keywords of `speak` and `stream`."""

    def take(index: int) -> Take:
        return _take(tts, sentences[index], mode, seed=seed + index, **speech)

    take(0)  # not timed: the first request also prepares the voice
    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        takes = list(pool.map(take, range(len(sentences))))
    return Recital(takes, time.perf_counter() - started)


def _take(tts: "CosyVoice2", text: str, mode: Mode, **speech: Any) -> Take:
    started = time.perf_counter()
    if mode == "whole":
        return Take(tts.speak(text, **speech), time.perf_counter() - started)
    interleave = mode == "interleave"
    source = iter(re.findall(r"\s*\S+", text)) if interleave else text
    arrivals = [(chunk, time.perf_counter()) for chunk in tts.stream(source, interleave=interleave, **speech)]
    samples = np.concatenate([np.zeros(0, np.float32), *(chunk.samples for chunk, _ in arrivals)])
    cut = any(chunk.finish_reason == "length" for chunk, _ in arrivals)
    first = next((when for chunk, when in arrivals if len(chunk.samples)), time.perf_counter())
    return Take(Audio(samples, tts.sample_rate, "length" if cut else "stop"), first - started)
