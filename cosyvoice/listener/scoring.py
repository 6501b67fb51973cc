"""Sentences to be spoken, and error rates from what was heard of them, counted as Whisper's own are."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from cosyvoice._assets import EVALUATION_SENTENCES
from cosyvoice.audio.decode import Clip
from cosyvoice.errors import InputError
from cosyvoice.listener.compare import comparable_words
from cosyvoice.listener.listener import Listener, to_end
from cosyvoice.text.characters import CJK
from cosyvoice.text.language import detect

Unit = Literal["word", "character"]


@dataclass(frozen=True)
class Score:
    text: str
    heard: str
    errors: int
    length: int
    errors_by_digit: int  # with each digit as a word, so that how a number is written down is no error
    length_by_digit: int


class Judge:
    def __init__(self, model: str, language: str | None = None) -> None:
        """`model` is a hub id or a folder. With no `language`, Whisper tells it from each clip."""
        self._listener = Listener(model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        whisper, self._language = self._listener.load(), language
        if language and language not in (whisper.languages or ["en"]):
            raise InputError(f"{model} does not know the language {language!r}. Give a code such as en or zh.")
        self._spellings = whisper.tokenizer.english_spelling_normalizer or {}

    def transcribe(self, samples: np.ndarray, rate: int) -> str:
        return to_end(self._listener.transcribe(Clip(samples, rate), self._language))

    def score(self, text: str, heard: str, unit: Unit = "word") -> Score:
        return score(text, heard, unit, self._language, self._spellings)


def score(
    text: str, heard: str, unit: Unit = "word", language: str | None = None, spellings: dict[str, str] | None = None
) -> Score:
    """`spellings` maps British words to American ones."""
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    is_english = (language or detect(text, None)[0]) == "en"
    normalise: Callable[[str], str] = EnglishTextNormalizer(spellings or {}) if is_english else BasicTextNormalizer()
    counted = r"\S" if unit == "character" else rf"[{CJK}]|[^\s{CJK}]+"
    usual = [re.findall(counted, normalise(one)) for one in (text, heard)]
    by_digit = [re.findall(counted, " ".join(comparable_words(one))) for one in (text, heard)]
    return Score(text, heard, *_count(*usual), *_count(*by_digit))


def _count(expected: list[str], heard: list[str]) -> tuple[int, int]:
    import jiwer

    counts = jiwer.process_words(" ".join(expected), " ".join(heard))
    return counts.substitutions + counts.deletions + counts.insertions, len(expected)


def error_rate(scores: Sequence[Score]) -> float:
    return sum(each.errors for each in scores) / max(sum(each.length for each in scores), 1)


def error_rate_by_digit(scores: Sequence[Score]) -> float:
    return sum(each.errors_by_digit for each in scores) / max(sum(each.length_by_digit for each in scores), 1)


def split_sentences(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def bundled_sentences() -> list[str]:
    """Announcements within the demo's vocabulary, and kept out of its training."""
    return split_sentences(EVALUATION_SENTENCES.read_text(encoding="utf-8"))
