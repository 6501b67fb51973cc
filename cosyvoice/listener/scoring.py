"""Error rates and timing, from what was said and what was heard."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

from cosyvoice.listener.normalise import comparable_words
from cosyvoice.listener.speaking import Recital

Unit = Literal["word", "character"]


@dataclass(frozen=True)
class Score:
    text: str
    heard: str
    errors: int
    length: int


def edit_distance(expected: Sequence[str], heard: Sequence[str]) -> int:
    row = list(range(len(heard) + 1))
    for item in expected:
        above, row = row, [row[0] + 1]
        for column, other in enumerate(heard):
            row.append(min(above[column] + (item != other), above[column + 1] + 1, row[column] + 1))
    return row[-1]


def score(text: str, heard: str, unit: Unit = "word") -> Score:
    expected, found = (words if unit == "word" else "".join(words) for words in map(comparable_words, (text, heard)))
    return Score(text, heard, edit_distance(expected, found), len(expected))


def error_rate(scores: Sequence[Score]) -> float:
    return sum(each.errors for each in scores) / sum(each.length for each in scores)


def report(scores: Sequence[Score], unit: Unit, recital: Recital | None) -> dict[str, Any]:
    """The result as JSON. Recordings made elsewhere have no `recital`, and so no runaways or timing."""
    summary: dict[str, Any] = {
        "unit": unit,
        "error_rate": error_rate(scores),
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
