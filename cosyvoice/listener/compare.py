"""Where what was heard departs from a text by more than the listener's own slips."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby

from cosyvoice.listener.normalise import comparable_words
from cosyvoice.text.written import MARKER

_TAG = re.compile(r"\[[^\[\]\s]{1,20}\]")
_ANYTHING = "ǂ"  # stands for a tag, which may be heard as any words or none
_LONGEST_SLIP = 4  # words in a row


@dataclass(frozen=True)
class Difference:
    """A place where speech departs from its text, in lower case and with each digit as a word.

    Attributes:
        expected: The text's words; empty if words were added.
        heard: What the listener heard in their place; empty if they are missing.
    """

    expected: str
    heard: str

    def __str__(self) -> str:
        if self.expected and self.heard:
            return f"{self.heard!r} for {self.expected!r}"
        return f"{self.heard!r} added" if self.heard else f"{self.expected!r} missing"


def size(differences: Sequence[Difference]) -> int:
    return sum(max(len(one.expected.split()), len(one.heard.split())) for one in differences)


def differences(text: str, heard: str, *, in_part: bool = False) -> list[Difference]:
    """With `in_part`, only some stretch of the text should have been heard."""
    expected, found = comparable_words(_TAG.sub(f" {_ANYTHING} ", MARKER.sub("", text))), comparable_words(heard)
    if in_part:
        match = SequenceMatcher(None, expected, found, autojunk=False).find_longest_match()
        expected = expected[max(match.a - match.b, 0) :][: len(found)]
    blocks = [(wanted, got) for wanted, got in _changes(expected, found) if _ANYTHING not in wanted]
    blocks = [(wanted, got) for wanted, got in blocks if "".join(wanted) != "".join(got)]
    is_other_text = sum(len(wanted) for wanted, _ in blocks) > max(len(expected) * 0.6, 2)
    return [
        Difference(" ".join(wanted), " ".join(got))
        for wanted, got in blocks
        if is_other_text or not _is_slip(wanted, got)
    ]


def _changes(expected: list[str], heard: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    import jiwer

    [chunks] = jiwer.process_words(" ".join(expected), " ".join(heard)).alignments
    for is_equal, run in groupby(chunks, lambda chunk: chunk.type == "equal"):
        if not is_equal:
            first, last = (parts := list(run))[0], parts[-1]
            yield expected[first.ref_start_idx : last.ref_end_idx], heard[first.hyp_start_idx : last.hyp_end_idx]


def _is_slip(expected: list[str], heard: list[str]) -> bool:
    """Whisper often takes a word for a like one, but seldom loses or invents one, or takes a digit for another."""
    if not (expected and heard) or len(expected) > _LONGEST_SLIP or "".join(expected + heard).isdecimal():
        return False
    return len(expected) == len(heard) or abs(_letters(expected) - _letters(heard)) <= 1


def _letters(words: list[str]) -> int:
    """A digit or a Chinese character is a syllable, of about three."""
    return sum(3 if len(word) == 1 and not "a" <= word <= "z" else len(word) for word in words)
