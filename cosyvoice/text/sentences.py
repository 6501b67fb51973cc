"""Finding sentence ends in text that arrives in pieces. Where the pieces were cut never changes the result."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from cosyvoice.text import lexicon
from cosyvoice.text.characters import CJK, CLOSERS, LATIN, STOPS, fold_width, is_unspaced, tidy
from cosyvoice.text.tags import TAG

_SLICE = 512
_MEMORY = 200
_WRAPPED_LINE_BYTES = 50

# A sentence that goes on and on is cut at ever worse places, which keeps all later work linear.
_RUN_ON_CUTS = (
    (300, re.compile(r"(?<=[^\d][,;])(?= \D)|(?<=[，；])(?=\D)")),
    (400, re.compile(rf"(?<=[a-z]{{3}})(?=\s[a-z]{{3}})|(?<=[{CJK}]{{2}})(?=[{CJK}]{{2}})")),
    (500, re.compile(r"(?=\s\S)")),
    (600, re.compile("")),
)
_RUN_ON_LOOKAHEAD = 24

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_UNFINISHED_COLOUR_CODE = re.compile(r"(?:\x1b(?:\[[0-9;?]{0,32})?)?\Z")
_MARK = re.compile(rf"\n|\.+|[{STOPS}]")
_TAIL = re.compile(rf"[{STOPS}]*(?:[{CLOSERS}*_`~]|</[a-z]{{1,10}}>)*")
_UNFINISHED_TAIL = re.compile(r"(?:</?[a-z]{0,10})?")
_BLOCK_START = re.compile(r"[-*+]\s|[>•·|#]|\d{1,3}(?:[.)]\s|、)|```|~~~|---|===|\*\*")
_UNFINISHED_BLOCK_START = re.compile(r"[-*+\d.)`~=]{0,5}")
_WHOLE_LINE_BLOCK = re.compile(r"#{1,6} |\||```|~~~")
_LIST_NUMBER = re.compile(r"(?:[#>*-] ?)*\d{1,3}")
_LAST_WORD = re.compile(rf"(?<![{LATIN}\d'’])[{LATIN}]+(?:\.[{LATIN}]+)*$")
_NEXT_WORD = re.compile(r"\s+[\"'“‘(*]{0,3}([\w']{0,12})")
_GERMAN_ORDINAL = re.compile(r"\b(?:[Aa]m|[Ii]m|[Dd]e[rmns]|[Dd]ie|[Dd]as|vom|zu[mr]|bis|ab) \d{1,2}$")
_ADDRESS = re.compile(r"(?:://|www\.|\.[a-z]{2,4}/)[!-~]*$")
_PAIRS = (
    "“”",
    "「」",
    "『』",
    "（）",
    "()",
    "《》",
    "[]",
    "«»",
    ("<strong>", "</strong>"),
    ("<laughter>", "</laughter>"),
)


@dataclass(frozen=True)
class Sentence:
    source: str  # with the whitespace that came before it
    starts_line: bool
    is_complete: bool  # false where a run-on sentence was cut, or more may come


class _Undecided(Exception):
    """The text that would settle the matter has not arrived."""


class SentenceSplitter:
    def __init__(self) -> None:
        self._buffer = ""
        self._paragraph = "\n"  # the end of what has been given out
        self._after_return = False
        self._certain = 0
        self._held_code = ""

    def feed(self, piece: str) -> Iterator[Sentence]:
        for start in range(0, len(piece), _SLICE):
            if not (part := self._without_colour_codes(piece[start : start + _SLICE])):
                continue
            unseen = part.removeprefix("\n") if self._after_return else part
            self._after_return = part.endswith("\r")
            self._buffer = tidy(self._buffer + unseen)
            yield from self._drain(final=False)

    def finish(self) -> Iterator[Sentence]:
        yield from self._drain(final=True)
        if self._buffer:
            yield self._take(len(self._buffer), is_complete=True)

    def unfinished(self) -> Sentence:
        """As much of the next sentence as is sure to belong to it."""
        return self._sentence(self._certain, is_complete=False)

    def _without_colour_codes(self, part: str) -> str:
        part = self._held_code + part
        unfinished = _UNFINISHED_COLOUR_CODE.search(part)
        assert unfinished
        self._held_code = unfinished[0]
        return _COLOUR_CODE.sub("", part[: unfinished.start()])

    def _drain(self, final: bool) -> Iterator[Sentence]:
        while sentence := self._next(final):
            yield sentence

    def _next(self, final: bool) -> Sentence | None:
        text = fold_width(self._buffer)
        cut = _run_on_cut(text)
        self._certain = cut or len(text)
        for mark in _MARK.finditer(text, len(text) - len(text.lstrip())):
            if mark.start() >= self._certain:
                break
            before = self._paragraph + text[: mark.start()]
            try:
                length = _ending(before, text[mark.start() :], final)
            except _Undecided:
                self._certain = mark.end()
                return None
            if length is not None:
                return self._take(mark.start() + length, is_complete=True)
        if cut and (final or len(text.rstrip()) >= cut + _RUN_ON_LOOKAHEAD):
            return self._take(cut, is_complete=False)
        return None

    def _sentence(self, end: int, is_complete: bool) -> Sentence:
        source = self._buffer[:end]
        return Sentence(source, self._paragraph == "\n" or source.startswith("\n"), is_complete)

    def _take(self, end: int, is_complete: bool) -> Sentence:
        sentence = self._sentence(end, is_complete)
        self._paragraph = (self._paragraph + fold_width(sentence.source)).rpartition("\n\n")[2][-_MEMORY:]
        self._buffer = self._buffer[end:]
        self._certain = 0
        return sentence


def split_sentences(text: str) -> Iterator[Sentence]:
    splitter = SentenceSplitter()
    yield from splitter.feed(text)
    yield from splitter.finish()


def _run_on_cut(text: str) -> int | None:
    cuts = [
        found.start() for start, place in _RUN_ON_CUTS if len(text) > start and (found := place.search(text, start))
    ]
    if not cuts:
        return None
    cut = min(cuts)
    return next((tag.start() for tag in TAG.finditer(text) if tag.start() < cut < tag.end()), cut)


def _ending(before: str, rest: str, final: bool) -> int | None:
    """How much of `rest`, which starts with a mark, closes the sentence; None if the sentence goes on."""
    line = before.rpartition("\n")[2]
    if rest[0] == "\n":
        return 0 if _line_ends_sentence(line, rest[1:], final) else None
    in_address = bool(_ADDRESS.search(line))
    is_plain_stop = rest[0] in "。！？" or (rest[0] in "!?" and line[-1:].isalpha() and not in_address)
    if is_plain_stop and not _is_inside_pair(before):
        return 1
    tail = _TAIL.match(rest[:_RUN_ON_LOOKAHEAD])
    assert tail
    after = rest[tail.end() :]
    if not final and _UNFINISHED_TAIL.fullmatch(after):
        raise _Undecided
    if rest[0] in "。！？":
        return None if after.startswith(("と", "って")) and tail[0][-1] in CLOSERS else tail.end()
    if after[:1].strip():
        ends = is_unspaced(after[0]) and is_unspaced(line[-1:]) and tail[0][0] != "…" and ".." not in tail[0]
    elif tail[0] == ".":
        ends = _full_stop_ends_sentence(line, after, final)
    elif tail[0][-1] in "!?" or tail[0].rstrip(CLOSERS + "*_`") == ".":
        ends = True
    else:
        ends = not _next_word(after, final)[:1].islower()
    return tail.end() if ends else None


def _line_ends_sentence(line: str, after: str, final: bool) -> bool:
    """Tell a heading, a list item or a paragraph's end from a line that was merely wrapped."""
    if after.startswith("\n") or _WHOLE_LINE_BLOCK.match(line):
        return True
    if not final and _UNFINISHED_BLOCK_START.fullmatch(after):
        raise _Undecided
    if not after or _BLOCK_START.match(after):
        return True
    last_word = line.rpartition(" ")[2]
    if after[0].islower() or line.endswith((",", "，", "、")) or last_word in lexicon.MAYBE_ENGLISH | {"the", "and"}:
        return False
    return bool(_BLOCK_START.match(line)) or len(line.encode()) < _WRAPPED_LINE_BYTES


def _full_stop_ends_sentence(line: str, after: str, final: bool) -> bool:
    if _LIST_NUMBER.fullmatch(line) or _GERMAN_ORDINAL.search(line):
        return False
    found = _LAST_WORD.search(line[-20:])
    word = found[0] if found else ""
    is_title = word in lexicon.TITLES or (word in ("Dr", "Ms") and not re.search(r"\w [A-Z]\w+ Dr$", line))
    if is_title or word.lower() in lexicon.LEADING_ABBREVIATIONS:
        return False
    if word in lexicon.NUMBER_LABELS:
        return not _next_word(after, final)[:1].isdigit()
    is_initials = re.fullmatch(r"[A-Z]|[A-Za-z](?:\.[A-Za-z])+", word) and not line[: -len(word)].endswith("°")
    if is_initials or word.lower() in lexicon.OTHER_ABBREVIATIONS:
        following = _next_word(after, final)
        return not following or (following[0].isupper() and following.lower() in lexicon.SENTENCE_OPENERS)
    return True


def _next_word(after: str, final: bool) -> str:
    found = _NEXT_WORD.match(after)
    if not found or after.startswith("\n\n"):
        return ""
    if found.end() == len(after) and not final:
        raise _Undecided
    return found[1]


def _is_inside_pair(before: str) -> bool:
    """Whether a closing quote, bracket or tag may follow, which belongs to this sentence."""
    if before.count('"') % 2 or before.count("**") % 2:
        return True
    return any(before.rfind(opener) > before.rfind(closer) for opener, closer in map(tuple, _PAIRS))
