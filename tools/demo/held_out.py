"""Keeps the evaluation's sentences out of training. Run it to print them as they are spoken."""

import re
from functools import cache

from cosyvoice.listener.scoring import bundled_sentences
from cosyvoice.text import TextFrontend


def spoken_sentences() -> list[str]:
    frontend = TextFrontend(lambda text: len(text.split()))
    return [" ".join(segment.text for segment in frontend.segments(sentence)) for sentence in bundled_sentences()]


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall("[a-z]+", text.lower()))


@cache
def _held_out() -> set[tuple[str, ...]]:
    return set(map(_words, spoken_sentences()))


def is_held_out(text: str) -> bool:
    return _words(text) in _held_out()


if __name__ == "__main__":
    print(*spoken_sentences(), sep="\n")
