"""A segment's words as their writer would count them, each with what is said for it."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import accumulate

from cosyvoice.text.characters import CJK, CJK_PUNCTUATION, CLOSERS, PAUSES, STOPS
from cosyvoice.text.reader import Word

MARKER = re.compile(r"</?(?:strong|laughter)>|<\|\w+\|>")
# With the space before it, and its punctuation.
_PIECE = re.compile(
    rf"\s*(?:[“‘（(「『《【〈]*(?:[{CJK}]|[^\s{CJK}{CJK_PUNCTUATION}“‘][^\s{CJK}{CJK_PUNCTUATION}]*)|\S)"
    rf"[{STOPS}{PAUSES}{CLOSERS}〉]*"
)


def written_words(words: Iterable[Word]) -> list[Word]:
    """Each is a run between spaces, or a Chinese or Japanese character. What has no sound joins a neighbour."""
    found: list[Word] = []
    space = ""
    for word in words:
        source = space + MARKER.sub("", word.source)
        space = source[len(source.rstrip()) :]
        for piece in _split(MARKER.sub("", word.text), unicodedata.normalize("NFC", source.rstrip())):
            if found and not (_key(piece.text) and _key(found[-1].text) and piece.source):
                last = found.pop()
                piece = Word(f"{last.text} {piece.text}".strip(), last.source + piece.source)
            found.append(piece)
    return found if found and _key(found[0].text) else []


def _key(text: str) -> str:
    return "".join(filter(str.isalnum, text)).casefold()


def _split(spoken: str, source: str) -> Iterator[Word]:
    """Pieces that are said as they are written anchor the others, which share what lies between by their lengths."""
    written, said = _PIECE.findall(source) or [""], _PIECE.findall(spoken)
    starts: list[int] = []
    matcher = SequenceMatcher(None, [*map(_key, written)], [*map(_key, said)], autojunk=False)
    for kind, first, last, begin, end in matcher.get_opcodes():
        sizes = [0, *accumulate(1 if kind == "equal" else len(_key(one)) or 1 for one in written[first:last])]
        starts += [begin + round((end - begin) * size / sizes[-1]) for size in sizes[:-1]]
    for piece, start, end in zip(written, [0, *starts[1:]], [*starts[1:], len(said)], strict=True):
        yield Word("".join(said[start:end]).strip(), piece)
