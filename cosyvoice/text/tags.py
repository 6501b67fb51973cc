"""The control tags that the model was trained on."""

import re
import unicodedata
from collections.abc import Iterable

# In id order: the tokenizer numbers them as they stand here.
CONTROL_TAGS: tuple[str, ...] = (
    "<|endofprompt|>",
    "[breath]",
    "<strong>",
    "</strong>",
    "[noise]",
    "[laughter]",
    "[cough]",
    "[clucking]",
    "[accent]",
    "[quick_breath]",
    "<laughter>",
    "</laughter>",
    "[hissing]",
    "[sigh]",
    "[vocalized-noise]",
    "[lipsmack]",
    "[mn]",
)

# While text is read, each tag is one private-use character, so that no rule can reach inside it.
# These are the insides of regular-expression classes.
SOUND = "\U000f0000-\U000f3fff"
OPENING = "\U000f4000-\U000f7fff"
CLOSING = "\U000f8000-\U000fbfff"
SILENT = "\U000fc000-\U000fffff"  # such as the end of a prompt
STAND_IN = SOUND + OPENING + CLOSING + SILENT


class Tags:
    """A model's tags, and their stand-ins."""

    def __init__(self, tags: Iterable[str]) -> None:
        names = list(dict.fromkeys(unicodedata.normalize("NFC", tag) for tag in tags if tag))
        self._stand_ins: dict[str, str] = {}
        for index, tag in enumerate(names):
            kind = 0 if tag[0] == "[" else 1 if f"</{tag[1:]}" in names else 2 if tag.startswith("</") else 3
            self._stand_ins[tag] = chr(0xF0000 + 0x4000 * kind + index)
        self._tags = {ord(stand_in): tag for tag, stand_in in self._stand_ins.items()}
        with_combining_mark = r"\[\w{1,8}[\u0300-\u036f]{1,2}\w{0,8}\]"
        self._pattern = re.compile("|".join([*map(re.escape, sorted(names, key=len)[::-1]), with_combining_mark]))
        decomposed = [unicodedata.normalize("NFD", tag) for tag in names]
        self._beginnings = {tag[:end] for tag in decomposed for end in range(1, len(tag))}
        self._longest = max(map(len, decomposed), default=0)

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda tag: self._stand_ins.get(unicodedata.normalize("NFC", tag[0]), tag[0]), text)

    def restore(self, text: str) -> str:
        return text.translate(self._tags)

    def undecided_from(self, text: str) -> int:
        """Where a tag may begin that more text could complete."""
        starts = range(max(len(text) - self._longest, 0), len(text))
        return next((i for i in starts if unicodedata.normalize("NFD", text[i:]) in self._beginnings), len(text))
