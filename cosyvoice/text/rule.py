"""What a reading rule is, and what the three languages' rules share."""

import functools
import re
from collections.abc import Callable, Iterable

from cosyvoice.text.characters import LATIN
from cosyvoice.text.numerals import Numerals

Match = re.Match[str]
Reading = Callable[[Match, Numerals], str | None]

NUMBER = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
WORD_START = rf"(?<![{LATIN}\d])"
WORD_END = rf"(?![{LATIN}\d])"


class Rules:
    """Patterns with their readings, tried in the order given. A reading may decline by returning None.

    So that streamed text can be released early, a rule looks at most three words past what it matches, or
    past the last operator of a sum.
    """

    def __init__(self, *earlier: "Rules") -> None:
        self._rules: list[tuple[re.Pattern[str], Reading]] = []
        self.include(*earlier)

    def include(self, *others: "Rules") -> None:
        self._rules += [rule for rules in others for rule in rules._rules]

    def reads(self, pattern: str) -> Callable[[Reading], Reading]:
        def register(reading: Reading) -> Reading:
            self._rules.append((re.compile(pattern, re.ASCII), reading))
            return reading

        return register

    def replace(self, pattern: str, words: str) -> None:
        self.reads(pattern)(lambda found, say: words)

    def read(self, text: str, position: int, say: Numerals) -> tuple[str, int] | None:
        """The words for what starts at `position`, and where it ends."""
        for pattern, reading in self._rules:
            if (found := pattern.match(text, position)) and (words := reading(found, say)) is not None:
                return words, found.end()
        return None


def any_of(choices: Iterable[str]) -> str:
    return "(?:" + "|".join(map(re.escape, sorted(choices, key=len, reverse=True))) + ")"


def follows(found: Match, pattern: str) -> Match | None:
    """Whether the text before the match ends in `pattern`."""
    return _compiled(f"(?:{pattern})$").search(found.string, max(found.start() - 48, 0), found.start())


def precedes(found: Match, pattern: str) -> Match | None:
    """Whether the text after the match starts with `pattern`."""
    return _compiled(pattern).match(found.string, found.end(), found.end() + 48)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)
