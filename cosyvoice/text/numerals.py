"""Numbers as words. wetext spells each group of digits.

It is given nothing larger, because it guesses: 110 is a telephone number to it, 12.05 a date and "1990s" seconds.
"""

import functools
import re
import threading
from typing import Any

_DIGITS = {
    "en": ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"),
    "zh": tuple("零一二三四五六七八九"),
    "ja": ("ゼロ", *"一二三四五六七八九"),
}
_SCALES = {
    "en": ("", " thousand", " million", " billion", " trillion"),
    "zh": ("", "万", "亿", "万亿"),
    "ja": ("", "万", "億", "兆"),
}
_POINT = {"en": " point ", "zh": "点", "ja": "点"}
_MOST_DIGITS = 15
_wetext_lock = threading.Lock()


class WetextError(Exception):
    """wetext could not be loaded, raised, or left digits unread."""


@functools.cache
def _normalizer(language: str) -> Any:
    from wetext import Normalizer  # takes a second, and most sentences hold no number

    return Normalizer(lang=language, operator="tn")


def ask_wetext(text: str, language: str) -> str:
    try:
        with _wetext_lock:
            words = _normalizer(language).normalize(text)
    except Exception as error:  # it reports text that it cannot parse with AssertionError, among others
        raise WetextError(repr(error)) from error
    if not words or re.search(r"\d", words):
        raise WetextError(f"it read {text!r} as {words!r}")
    return words


class Numerals:
    """One language's numbers. Remembers wetext's answers, of which there are at most about ten thousand."""

    def __init__(self, language: str) -> None:
        self.language = language
        self._space = " " if language == "en" else ""
        self._ask = functools.cache(functools.partial(ask_wetext, language=language))

    def digits(self, written: str) -> str:
        """Digit by digit; whatever else is in `written` is passed over."""
        return self._space.join(_DIGITS[self.language][int(digit)] for digit in written if digit.isdigit())

    def number(self, written: str) -> str:
        """A whole or decimal number, with or without commas."""
        whole, _, decimals = written.replace(",", "").partition(".")
        words = self.digits(whole) if len(whole) > _MOST_DIGITS else self.cardinal(int(whole)) if whole else ""
        return (words + _POINT[self.language] + self.digits(decimals)).strip() if decimals else words

    def cardinal(self, value: int) -> str:
        if not value:
            return _DIGITS[self.language][0]
        base = 1000 if self.language == "en" else 10000
        groups = [(value // base**power % base, scale) for power, scale in enumerate(_SCALES[self.language])][::-1]
        if self.language == "zh":
            return self._chinese(groups)
        return self._space.join(self._ask(str(group)) + scale for group, scale in groups if group)

    def ordinal(self, value: int) -> str:
        """In English; the other languages only put a character before the cardinal."""
        last = value % 100
        if not last:
            return self.cardinal(value) + "th"
        suffix = "th" if 10 < last < 14 else {1: "st", 2: "nd", 3: "rd"}.get(last % 10, "th")
        return (f"{self.cardinal(value - last)} and " if value > last else "") + self._ask(f"{last}{suffix}")

    def _chinese(self, groups: list[tuple[int, str]]) -> str:
        words, skipped = "", False
        for group, scale in groups:
            if group:
                # The measure word keeps wetext from taking 110 or 120 for a hotline.
                spelled = self._ask(f"{group}个").removesuffix("个").replace("两", "二")
                if words and (skipped or group < 1000):
                    spelled = "零" + re.sub("^十", "一十", spelled)
                words += spelled + scale
            skipped = not group
        return re.sub("^二(?=[百千万亿])", "两", re.sub("万亿(?=.*亿)", "万", words))
