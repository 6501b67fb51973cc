"""Numbers as words."""

import re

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
_TEENS = ("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth", "nine": "ninth"}
_PLACES = ("千", "百", "十", "")


class Numerals:
    """One language's numbers."""

    def __init__(self, language: str) -> None:
        self.language = language
        self._space = " " if language == "en" else ""

    def digits(self, written: str) -> str:
        """Digit by digit; whatever else is in `written` is passed over."""
        return self._space.join(_DIGITS[self.language][int(digit)] for digit in written if digit.isdecimal())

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
            return _chinese(groups)
        spell = _english if self.language == "en" else _japanese
        return self._space.join(spell(group) + scale for group, scale in groups if group)

    def ordinal(self, value: int) -> str:
        """In English; the other languages only put a character before the cardinal."""
        last = value % 100
        words = f"{self.cardinal(value - last)} and {_english(last)}" if value > last > 0 else self.cardinal(value)
        start, space, word = words.rpartition(" ")
        return start + space + (_ORDINALS.get(word) or re.sub("ve$", "f", re.sub("y$", "ie", word)) + "th")


def _english(group: int) -> str:
    hundreds, tens, ones = map(int, f"{group:03}")
    words = [_DIGITS["en"][hundreds], "hundred", "and" * bool(tens or ones)] if hundreds else []
    words += [_TEENS[ones]] if tens == 1 else [_TENS[tens - 2] * bool(tens), _DIGITS["en"][ones] * bool(ones)]
    return " ".join(filter(None, words))


def _japanese(group: int) -> str:
    places = zip(map(int, f"{group:04}"), _PLACES, strict=True)
    return "".join(_DIGITS["ja"][digit] * (digit > 1 or not place) + place for digit, place in places if digit)


def _chinese(groups: list[tuple[int, str]]) -> str:
    words = ""
    for group, scale in groups:
        places = zip(map(int, f"{group:04}"), _PLACES, strict=True)
        spelled = "".join(_DIGITS["zh"][digit] + place * bool(digit) for digit, place in places)
        words += spelled.rstrip("零") + scale if group else "零"
    words = re.sub("零+", "零", words).strip("零")
    return re.sub("^一十", "十", re.sub("^二(?=[百千万亿])", "两", re.sub("万亿(?=.*亿)", "万", words)))
