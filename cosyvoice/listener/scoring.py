"""Sentences to be spoken, and error rates from what was heard of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cosyvoice._assets import EVALUATION_SENTENCES
from cosyvoice.listener.normalise import comparable_words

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


def split_sentences(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def bundled_sentences() -> list[str]:
    """Announcements within the demo's vocabulary, and kept out of its training."""
    return split_sentences(EVALUATION_SENTENCES.read_text(encoding="utf-8"))
