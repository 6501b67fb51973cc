"""Where what was heard departs from a text by more than the listener's own slips."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby

from cosyvoice.text.written import MARKER

_TAG = re.compile(r"\[[^\[\]\s]{1,20}\]")
_ANYTHING = "ǂ"  # stands for a tag, which may be heard as any words or none
_LONGEST_SLIP = 4  # words in a row

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_IRREGULAR_ORDINALS = {"first": 1, "second": 2, "third": 3, "fifth": 5, "eighth": 8, "ninth": 9, "twelfth": 12}
_CARDINALS = {word: value for value, word in enumerate(_SMALL.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
_VALUES = (
    _CARDINALS
    | {re.sub("y$", "ie", word) + "th": value for word, value in _CARDINALS.items()}
    | _IRREGULAR_ORDINALS
    | {char: value for value, char in enumerate("零一二三四五六七八九")}
    | {"oh": 0, "o": 0, "〇": 0, "幺": 1, "两": 2}
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9} | {
    char: 10**power for char, power in zip("十百千万亿", (1, 2, 3, 4, 8), strict=True)
}
_LINKS = ("and", "零")  # "one hundred and five", 一百零五
_SEPARATORS = ("point", "点")  # dropped between digits, as the "." of 3.5 and the ":" of 7:45 are
_SINGULARS = {"dollars": "dollar", "cents": "cent", "degrees": "degree"}

_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff〇"  # scripts in which each character counts as a word
_TOKEN = re.compile(rf"[{_UNSPACED}]|\d+|(?:(?![{_UNSPACED}])[^\W\d_])+|[,.;:!?。、]")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"['’]", ""),
        (r"(?<=\d),(?=\d{3}\b)", ""),
        (r"\$0?\.0?(\d\d?)\b", r" \1 cents"),
        (r"\$(\d+)\.(?!00)0?(\d\d?)\b", r" \1 dollars \2 cents"),
        (r"\$(\d+)(?:\.00)?((?: [mb]illion)?)", r" \1\2 dollars"),
        (r"(?<=dollar)(s?),? and\b", r"\1"),
        (r"(?<![a-z])([ap])[. ]+m\b", r" \1m"),
        (r"(?<=\d)[:.]00\b|\bo ?clock\b", ""),
        (r"(?<=\d)(?:st|nd|rd|th)\b", ""),
        (r"(?<!\S)[-−](?=\d)", " minus "),
        (r"百分之([零一二三四五六七八九十百点]+)", r"\1%"),
        (r"%|\bper cent\b", " percent "),
        (r"°", " degrees "),
    ]
]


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


def comparable_words(text: str) -> list[str]:
    """Words in which "seven forty-five" and "7:45" are the same: every number becomes digits, and each digit is a word.

    Whisper's own normaliser makes one word of "four one seven", in which a missing digit would pass for a mishearing.
    """
    text = unicodedata.normalize("NFKC", text).casefold()
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    words = [_SINGULARS.get(word, word) for word in _with_digits(_TOKEN.findall(text)) if word.isalnum()]
    return [
        word
        for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False)
        if not (word in _SEPARATORS and before.isdigit() and after.isdigit())
    ]


def _with_digits(tokens: list[str]) -> Iterator[str]:
    terms: list[int] = []  # of the number in progress, largest first
    room = 0  # what may still be added is below this
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if token in _LINKS and room >= 100 and _VALUES.get(following):
            continue
        if scale := _SCALES.get(token):
            multiplier = sum(term for term in terms if term < scale)
            terms, room = [*(term for term in terms if term >= scale), (multiplier or 1) * scale], scale
            continue
        value = _VALUES.get(token)
        if not (value and value < room):
            yield from str(sum(terms)) if terms else ""
            terms, room = [], 0
        if value:
            terms, room = [*terms, value], 10 if value >= 20 else 0
        elif value == 0:
            yield "0"
        elif token.isdecimal() and following in _SCALES:  # "5 million"
            terms = [int(token)]
        else:
            yield from token if token.isdecimal() else [token]
    yield from str(sum(terms)) if terms else ""
