"""Where speech breaks: at the end of a sentence, and at a pause that the text asks for.

The text arrives in pieces. Where the pieces were cut never changes the result.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from cosyvoice.errors import CosyVoiceWarning
from cosyvoice.text import language
from cosyvoice.text.characters import CJK, CLOSERS, CLOSING, LATIN, OPENING, STOPS, fold_width, has_speech, is_unspaced
from cosyvoice.text.markup import Attributes, MarkupParser, Undecided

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
_FIRST_CLAUSE = re.compile(r"(?s)(?:.{19,150}?[^\d][,;](?= \D)|.{6,60}?[，；](?=\D))")
_JOINED = re.compile(r"""(?:\A|\s)["“(]?(?:[A-Za-z][a-z'’]+|[$€£]?\d[\d,.:]*%?)\Z""")  # "Hold the line.Your order"
_FIRST_WORD = re.compile(r"[A-Z][a-z]{0,20}(?:[\s,!?'’]|\.(?!\w)|\Z)")

_BLANKS = re.compile(r"\s{2,}")
_LETTER = re.compile(r"[^\W\d_]")
_MARK = re.compile(rf"\n|\.+|[{STOPS}]")
_TAIL = re.compile(rf"[{STOPS}]*[{CLOSERS}{CLOSING}*~]*")
_LIST_NUMBER = re.compile(r" ?[(（Q]?(?!(?:19|20)\d\d)\d{1,4}(?:\.\d\d?){,4}[)）]?| ?[Ⅰ-Ⅻ]")
_SPEAKER = re.compile(r" (?:(?:Mrs?|Ms|Dr)\.? )?[A-Z]\w{0,20} (\w{0,12})")
_UNFINISHED_SPEAKER = re.compile(r" (?:(?:Mrs?|Ms|Dr)\.? ?)?(?:[A-Z]\w{0,20}(?: \w{0,12})?)?|[他她我]\w{0,6}")
_CHINESE_SPEAKER = re.compile(r"[他她我]\w{0,4}[说說问問道答喊][着著]?[。，]")
# Here an exclamation mark may be a factorial, or the start of "!=".
_OPERAND = re.compile(rf"(?:[\d)]|(?<![A-Za-z'’])[b-z])[!！]\Z|[{CJK}][ -~]{{,40}}[A-Za-z]!\Z")
_LAST_WORD = re.compile(rf"(?<![{LATIN}\d'’])[{LATIN}]+(?:\.[{LATIN}]+)*$")
_NEXT_WORD = re.compile(r"\s+[\"'“‘(*]{0,3}([\w']{0,12})")
_GERMAN_ORDINAL = re.compile(r"\b(?:[Aa]m|[Ii]m|[Dd]e[rmns]|[Dd]ie|[Dd]as|vom|zu[mr]|bis|ab) \d{1,2}$")
_ADDRESS = re.compile(r"(?:://|www\.|\.[a-z]{2,4}/)[!-~]*$")
_PAIRS = ("“”", "‘’", "「」", "『』", "（）", "()", "《》", "[]", "«»")
_OPEN_PAIR = re.compile(rf"[{OPENING}][^{CLOSING}]*\Z|(?<![\w.,!?])'\w(?:[^']|'\w)*\Z")


@dataclass(frozen=True)
class Sentence:
    source: str  # without markup, and with the whitespace that came before it
    starts_line: bool
    is_complete: bool  # false where a run-on sentence was cut, or more may come
    language: str | None = None  # as a tag in the text has set it
    first_words: str = ""  # of the text, if this is only numbers and comes before them
    pause: float | None = None  # if it is no words, but the seconds between those on either side


class SentenceSplitter:
    def __init__(self, markup: MarkupParser, paragraph_pause: float | None = None, is_hurried: bool = False) -> None:
        self._markup, self._paragraph_pause, self._is_hurried = markup, paragraph_pause, is_hurried
        self._follows_words = False  # with no pause since
        self._buffer = ""
        self._paragraph = "\n"  # the end of what has been given out
        self._certain = 0
        self._language: str | None = None
        self._has_had_words = False

    def feed(self, piece: str) -> Iterator[Sentence]:
        for start in range(0, len(piece), _SLICE):
            yield from self._add(self._markup.feed(piece[start : start + _SLICE]))

    def finish(self) -> Iterator[Sentence]:
        yield from self._add(self._markup.feed("", final=True))
        while text := self._markup.take_unclosed():
            yield from self.feed(text)
            yield from self._add(self._markup.feed("", final=True))
        yield from self._drain(final=True)

    @property
    def looks_complete(self) -> bool:
        """Whether the text so far ends as a sentence does, and not as a number, an address or "Dr." may."""
        line = fold_width(self._buffer + self._markup.undecided).rstrip(f"{CLOSERS}{CLOSING}*_~ ")
        if line.rstrip()[-1:] not in STOPS or re.search(r"(?:\d| \w)\.\Z", line) or _ADDRESS.search(line):
            return False
        return not line.endswith(".") or _full_stop_ends_sentence(line[:-1], " 1", True)

    def flush(self) -> Iterator[Sentence]:
        """Give out the words that wait. More may follow, so markup that is open stays open."""
        if self._markup.undecided:
            yield from self._add(self._markup.feed("", final=True))
        if self._buffer.strip():
            yield from self._drain(final=True, is_complete=self.looks_complete)

    def split(self, text: str) -> Iterator[Sentence]:
        """A whole text. Much markup gives blank sentences, so that whoever paces the work sees it go on."""
        for start in range(0, len(text), 4 * _SLICE):
            sentence = None
            for sentence in self.feed(text[start : start + 4 * _SLICE]):
                yield sentence
            if not sentence and start:
                yield self._sentence(0, is_complete=False)
        yield from self.finish()

    def unfinished(self) -> Sentence:
        """As much of the next sentence as is sure to belong to it."""
        return self._sentence(self._certain, is_complete=False)

    def _add(self, parts: Iterator[str | Attributes]) -> Iterator[Sentence]:
        for part in parts:
            if not isinstance(part, str):
                if (seconds := _break_seconds(part)) is not None:
                    yield from self._drain(final=True, is_complete=False)
                    yield self._pause(seconds)
                continue
            if self._markup.language != self._language:
                yield from self._drain(final=True)
                self._language = self._markup.language
            self._buffer += part
        yield from self._drain(final=False)

    def _drain(self, final: bool, is_complete: bool = True) -> Iterator[Sentence]:
        self._buffer = _BLANKS.sub(lambda run: "\n" * min(run[0].count("\n"), 2) or " ", self._buffer)
        with contextlib.suppress(Undecided):
            while sentence := self._next(final):
                yield sentence
        if final and self._buffer:
            yield self._take(len(self._buffer), is_complete)

    def _pause(self, seconds: float) -> Sentence:
        self._follows_words = False
        return Sentence("", starts_line=False, is_complete=False, pause=seconds)

    def _next(self, final: bool) -> Sentence | None:
        if self._paragraph_pause and self._follows_words and re.match(r"\n\n\S", self._buffer):
            return self._pause(self._paragraph_pause)
        text = fold_width(self._buffer[: 2 * _SLICE])
        cut = _run_on_cut(text)
        needed = (cut or 0) + _RUN_ON_LOOKAHEAD
        self._certain = limit = cut or len(text)
        if self._is_hurried and not self._has_had_words and (clause := _FIRST_CLAUSE.match(text)):
            cut = clause.end()  # if the sentence goes on for long after it
            limit = needed = cut + (40 if clause[0][-1] in ",;" else 14)
        for mark in _MARK.finditer(text, len(text) - len(text.lstrip())):
            if mark.start() >= limit:
                break
            self._certain = mark.end()
            length = _ending(self._paragraph + text[: mark.start()], text[mark.start() :], final)
            if length is not None:
                end = mark.start() + length
                return self._take(end, is_complete=True, first_words="" if length else self._first_words(end, final))
        self._certain = limit
        if cut and ((final and cut == limit) or len(text.rstrip()) >= needed):
            return self._take(cut, is_complete=False)
        return None

    def _first_words(self, end: int, final: bool) -> str:
        """Lines of numbers at the start of a text wait for a few letters, to tell their language by."""
        if self._has_had_words or _LETTER.search(self._buffer, 0, end) or not re.search(r"\d", self._buffer[:end]):
            return ""
        ahead = self._buffer[end : end + _MEMORY].rstrip()
        found = re.search(rf"{_LETTER.pattern}(?:\w{{7}}|\w*\W)", self._buffer[end : end + _MEMORY])
        if not (found or final or len(ahead) >= _MEMORY - 2):
            raise Undecided
        return found[0] if found else ahead

    def _sentence(self, end: int, is_complete: bool, first_words: str = "") -> Sentence:
        source = self._buffer[:end]
        starts_line = self._paragraph == "\n" or source.startswith("\n")
        return Sentence(source, starts_line, is_complete, self._language, first_words)

    def _take(self, end: int, is_complete: bool, first_words: str = "") -> Sentence:
        sentence = self._sentence(end, is_complete, first_words)
        self._paragraph = (self._paragraph + fold_width(sentence.source)).rpartition("\n\n")[2][-_MEMORY:]
        self._has_had_words = self._has_had_words or bool(_LETTER.search(sentence.source))
        self._follows_words = self._follows_words or has_speech(sentence.source)
        self._buffer = self._buffer[end:]
        self._certain = 0
        return sentence


def _run_on_cut(text: str) -> int | None:
    cuts = (place.search(text, start) for start, place in _RUN_ON_CUTS if len(text) > start)
    return min((found.start() for found in cuts if found), default=None)


def _ending(before: str, rest: str, final: bool) -> int | None:
    """How much of `rest`, which starts with a mark, closes the sentence; None if the sentence goes on."""
    line = before.rpartition("\n")[2]
    if rest[0] == "\n":
        return 0 if _line_ends_sentence(line, rest[1:], final) else None
    if rest[0] in "!！" and _OPERAND.search(line + rest[0]):
        if not final and rest[1:] in ("", " "):
            raise Undecided
        if re.match(r". ?[=×/÷+*]", rest) or ("=" in line and re.match(". ?-", rest)):
            return None
    in_address = bool(_ADDRESS.search(line))
    is_plain_stop = rest[0] in "。！？" or (rest[0] in "!?" and line[-1:].isalpha() and not in_address)
    if is_plain_stop and not _is_inside_pair(before):
        return 1
    tail = _TAIL.match(rest[:_RUN_ON_LOOKAHEAD])
    assert tail
    after = rest[tail.end() :]
    if not final and not after:
        raise Undecided
    is_quoted = tail[0][-1] in CLOSERS and tail[0][-1] not in ")）"
    if is_quoted and _names_speaker(tail[0], after, final):
        return None
    if rest[0] in "。！？":
        return tail.end()
    if tail[0].rstrip(CLOSERS) == "." and "A" <= after[:1] <= "Z" and _JOINED.search(line) and not in_address:
        if not final and re.fullmatch(r"[A-Z][a-z]{0,20}\.?", after):
            raise Undecided
        ends = bool(_FIRST_WORD.match(after)) and _full_stop_ends_sentence(line, f" {after}", final)
    elif after[:1].strip():
        ends = is_unspaced(after[0]) and is_unspaced(line[-1:]) and tail[0][0] != "…" and ".." not in tail[0]
    elif tail[0] == ".":
        ends = _full_stop_ends_sentence(line, after, final)
    elif tail[0][-1] in "!?" or re.match(rf"\.[^{STOPS}]", tail[0]):
        ends = True
    else:
        ends = not _next_word(after, final)[:1].islower()
    return tail.end() if ends else None


def _names_speaker(tail: str, after: str, final: bool) -> bool:
    """Whether a quotation is followed by "she said" or the like."""
    if re.match(" [a-z]|と|って", after) or _CHINESE_SPEAKER.match(after):
        return True
    opener = re.match(r" (?!S?[Hh]e |I )(\w+) ", after)
    if (tail[0] == "." and after != " ") or (opener and opener[1].lower() in language.SENTENCE_OPENERS):
        return False
    if not final and (after == "っ" or _UNFINISHED_SPEAKER.fullmatch(after)):
        raise Undecided
    return bool((found := _SPEAKER.match(after)) and found[1] in language.SAYING)


def _line_ends_sentence(line: str, after: str, final: bool) -> bool:
    """Tell a short line or a paragraph's end from a line that was merely wrapped."""
    if not after and not final:
        raise Undecided
    if after[:1] in "\n":
        return True
    last_word = line.rpartition(" ")[2]
    if after[0].islower() or line.endswith((",", "，", "、")) or last_word in language.MAYBE_ENGLISH | {"the", "and"}:
        return False
    return len(line.encode()) < _WRAPPED_LINE_BYTES


def _full_stop_ends_sentence(line: str, after: str, final: bool) -> bool:
    if _LIST_NUMBER.fullmatch(line) or _GERMAN_ORDINAL.search(line):
        return False
    found = _LAST_WORD.search(line[-20:])
    word = found[0] if found else ""
    is_title = word in language.TITLES or (word in ("Dr", "Ms") and not re.search(r"\w [A-Z]\w+ Dr$", line))
    if is_title or word.lower() in language.LEADING_ABBREVIATIONS:
        return False
    if word in language.NUMBER_LABELS:
        return not _next_word(after, final)[:1].isdigit()
    is_initials = re.fullmatch(r"[A-Z]|[A-Za-z](?:\.[A-Za-z])+", word) and not line[: -len(word)].endswith("°")
    if is_initials or word.lower() in language.OTHER_ABBREVIATIONS:
        following = _next_word(after, final)
        return not following or (following[0].isupper() and following.lower() in language.SENTENCE_OPENERS)
    return True


def _next_word(after: str, final: bool) -> str:
    found = _NEXT_WORD.match(after)
    if not found or after.startswith("\n\n"):
        return ""
    if found.end() == len(after) and not final:
        raise Undecided
    return found[1]


def _is_inside_pair(before: str) -> bool:
    """Whether a closing quote, bracket or tag may follow, which belongs to this sentence."""
    if before.count('"') % 2 or _OPEN_PAIR.search(before):
        return True
    return any(before.rfind(pair[0]) > before.rfind(pair[1]) for pair in _PAIRS)


MAX_PAUSE_SECONDS = 10.0
_STRENGTHS = {"none": None, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.8, "x-strong": 1.2}
_TIME = re.compile(r"\+?(\d+\.?\d*|\.\d+) ?(m?s)")


def _break_seconds(attributes: Attributes) -> float | None:
    """None if it asks for no pause. A fault only warns, since a chat model may have written it in mid-stream."""
    time, strength = attributes.get("time"), (attributes.get("strength") or "medium").lower()
    if time is None and strength in _STRENGTHS:
        return _STRENGTHS[strength]
    if found := _TIME.fullmatch((time or "").strip().lower()):
        if (seconds := float(found[1]) / (1000 if found[2] == "ms" else 1)) <= MAX_PAUSE_SECONDS:
            return seconds
        message = f"A <break> of {seconds:g} s is cut to the limit of {MAX_PAUSE_SECONDS:g} s."
        warnings.warn(message, CosyVoiceWarning, stacklevel=2)
        return MAX_PAUSE_SECONDS
    message = 'A <break> that cannot be read is taken for a medium one. Write time="700ms" or time="2s".'
    warnings.warn(message, CosyVoiceWarning, stacklevel=2)
    return _STRENGTHS["medium"]
