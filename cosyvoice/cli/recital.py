"""Speaking a list of sentences with a clock running, and the report of `cosyvoice eval`."""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

import numpy as np

from cosyvoice import Audio, CosyVoice2
from cosyvoice.listener.scoring import Score, Unit, error_rate, error_rate_by_digit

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
    tts: CosyVoice2, sentences: Sequence[str], *, mode: Mode = "whole", at_once: int = 1, seed: int = 0, **speech: Any
) -> Recital:
    """Sentence i gets `seed + i`, whatever the mode. `speech` holds keywords of `speak` and `stream`."""

    def take(index: int) -> Take:
        return _take(tts, sentences[index], mode, seed=seed + index, **speech)

    take(0)  # not timed: the first request also prepares the voice
    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        takes = list(pool.map(take, range(len(sentences))))
    return Recital(takes, time.perf_counter() - started)


def _take(tts: CosyVoice2, text: str, mode: Mode, **speech: Any) -> Take:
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


def report(scores: Sequence[Score], unit: Unit, recital: Recital | None) -> dict[str, Any]:
    """The result as JSON. Recordings made elsewhere have no `recital`, and so no runaways or timing."""
    summary: dict[str, Any] = {
        "unit": unit,
        "error_rate": error_rate(scores),
        "error_rate_by_digit": error_rate_by_digit(scores),
        "errors": sum(each.errors for each in scores),
        "length": sum(each.length for each in scores),
    }
    sentences = [dict(vars(each)) for each in scores]
    if recital:
        for sentence, take in zip(sentences, recital.takes, strict=True):
            sentence.update(runaway=take.runaway, audio_s=take.audio.duration, first_audio_s=take.first_audio_s)
        summary.update(
            runaways=sum(take.runaway for take in recital.takes),
            audio_s=sum(take.audio.duration for take in recital.takes),
            wall_s=recital.wall_s,
            median_first_audio_s=median(take.first_audio_s for take in recital.takes),
        )
    return summary | {"sentences": sentences}
