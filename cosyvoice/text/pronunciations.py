"""The user's replacement dictionary."""

import re
from collections.abc import Mapping

from cosyvoice.errors import InputError
from cosyvoice.text.characters import CJK, Tidier
from cosyvoice.text.spelling import Traced, respell
from cosyvoice.text.tags import Tags

# A letter or digit of a script that is written with spaces: entries in those match whole words only.
_WORD_CHARACTER = rf"[^\W_{CJK}\uac00-\ud7a3]"


class Pronunciations:
    def __init__(self, entries: Mapping[str, str], tags: Tags) -> None:
        self._spoken: dict[str, str] = {}
        for written, spoken in entries.items():
            if not (isinstance(written, str) and isinstance(spoken, str) and _clean(written, tags)):
                raise InputError(f"A pronunciation maps some text to other text, but got {written!r}: {spoken!r}.")
            self._spoken[_clean(written, tags)] = _clean(spoken, tags)
        longest_first = sorted(self._spoken, key=len, reverse=True)
        self.literals = tuple(written for written in longest_first if not written[0].isalnum())  # never markup
        self._pattern = re.compile("|".join(map(_whole_word, longest_first)))
        self._longest = max(map(len, self._spoken), default=0)
        self._beginnings = {written[:end] for written in self._spoken for end in range(1, len(written) + 1)}

    def apply(self, traced: Traced) -> Traced:
        return traced.sub(self._pattern, lambda found: self._spoken[found[0]]) if self._spoken else traced

    def undecided_from(self, traced: Traced) -> int | None:
        """The place in the source where an entry may begin that more text could complete."""
        for start in range(max(len(traced.text) - self._longest, 0), len(traced.text)):
            if traced.text[start:] in self._beginnings:
                return traced.ends[start] - 1
        return None


def _clean(text: str, tags: Tags) -> str:
    return respell(tags.hide(Tidier().feed(text))).text.strip()


def _whole_word(written: str) -> str:
    left = f"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, written[0]) else ""
    right = f"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, written[-1]) else ""
    return left + re.escape(written) + right
