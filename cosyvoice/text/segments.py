"""Segments of a length that the model manages well: packed from a whole text, or given out as it arrives."""

import bisect
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from cosyvoice.text.characters import CJK, CLOSERS, PAUSES, SILENT, STAND_IN, STOPS, gap_between
from cosyvoice.text.markup import Tags
from cosyvoice.text.reader import Reader, Word
from cosyvoice.text.sentences import Sentence, SentenceSplitter

CountTokens = Callable[[str], int]

MAX_TOKENS = 120
AIM_HIGH = 80
AIM_LOW = 60
_SHORT = 20
# Leaves room for the closing mark, even where a token is a byte.
MAX_WORD_TOKENS = MAX_TOKENS - 4

_ATOM = re.compile(r"\s?.", re.DOTALL)
_STAND_IN = re.compile(f"[{STAND_IN}]")


@dataclass(frozen=True)
class Segment:
    """A stretch of text that the LM speaks in one go, from the frontend to the result.

    Interleaved text gives one in parts, whose texts and sources carry their own spaces: join them with nothing.
    """

    text: str  # what the model is given
    source: str  # the same stretch as it was written, less its markup
    is_complete: bool = True  # false for each part but the last
    ids: tuple[int, ...] = ()  # `text` tokenised, which the engine does; in voice conversion, speech tokens
    pause: float | None = None  # the seconds from its last word to the next. With no text, it is only a pause.
    words: tuple[Word, ...] = field(default=(), compare=False)  # `text` and `source` side by side, where they differ

    def then(self, following: "Segment", gap: str = "") -> "Segment":
        text, source = self.text + gap + following.text, self.source + following.source
        ids, words = self.ids + following.ids, self.words + following.words
        return replace(following, text=text, source=source, ids=ids, words=words)


def join(words: Iterable[Word]) -> str:
    return "".join(word.text for word in words).strip()


def last_mark(text: str) -> str:
    return _STAND_IN.sub("", text).rstrip(CLOSERS + " ")[-1:] or " "


def closing_mark(text: str, ends_sentence: bool) -> str:
    """What to add so that the text ends in punctuation, without which the model may not stop."""
    if last_mark(text) in STOPS + PAUSES or re.search(f"[{SILENT}]$", text):
        return ""
    is_cjk = re.search(f"[{CJK}]", text[-30:]) and not re.search(r"(?:[A-Za-z]+ ){2}\S+$", text[-30:])
    return ("，。" if is_cjk else ",.")[ends_sentence]


def within_bound(words: Iterable[Word], count_tokens: CountTokens) -> Iterator[Word]:
    """The words, with any that is too long for a segment of its own in parts."""
    for word in words:
        if count_tokens(word.text) <= MAX_WORD_TOKENS:
            yield word
            continue
        atoms, source = _ATOM.findall(word.text), word.source
        while atoms:
            size = _most_that_fit(atoms, AIM_HIGH, count_tokens)
            if size < len(atoms):
                size = next((i for i in range(size, 0, -1) if atoms[i].startswith(" ")), size)
            share = len(source) * size // len(atoms)
            yield Word("".join(atoms[:size]), source[:share])
            atoms, source = atoms[size:], source[share:]


def cut_sentence(words: list[Word], sentence: Sentence, count_tokens: CountTokens) -> Iterator[Segment]:
    """The sentence in one segment if it fits. Sources keep their outer whitespace, so that they can be joined."""
    if sentence.pause is not None:
        yield Segment("", "", pause=sentence.pause)
    if count_tokens(join(words)) > MAX_WORD_TOKENS:
        words = list(within_bound(words, count_tokens))
    while words:
        size = len(words) if count_tokens(join(words)) <= MAX_WORD_TOKENS else _best_cut(words, count_tokens)
        part, words = words[:size], words[size:]
        text, source = join(part), "".join(word.source for word in part)
        yield Segment(text + closing_mark(text, sentence.is_complete and not words), source, words=tuple(part))


def pack(parts: Iterable[Segment], count_tokens: CountTokens) -> Iterator[Segment]:
    """Join neighbours up to the aimed-at length. A short segment is joined beyond it rather than left alone."""

    def join_while(segments: Iterable[Segment], limit: int, if_one_is_short: bool) -> Iterator[Segment]:
        current: Segment | None = None
        for segment in segments:
            if current:
                both = current.then(segment, gap_between(current.text, segment.text) if segment.text else "")
                is_wanted = not if_one_is_short or min(map(count_tokens, (current.text, segment.text))) < _SHORT
                if not segment.text or (is_wanted and count_tokens(both.text) <= limit):
                    segment = both
                else:
                    yield current
            current = segment
            if current.pause is not None:
                yield current
                current = None
        if current:
            yield current

    return join_while(join_while(parts, AIM_HIGH, if_one_is_short=False), AIM_HIGH + _SHORT, if_one_is_short=True)


def finished(segment: Segment, tags: Tags) -> Segment:
    source = re.sub(r" (?=[.,](?: |$))", "", " ".join(segment.source.split()))  # as a citation mark leaves behind
    text, source = tags.restore(segment.text), tags.restore(unicodedata.normalize("NFC", source))
    words = tuple(Word(tags.restore(word.text), tags.restore(word.source)) for word in segment.words)
    return Segment(text, source, pause=segment.pause, words=words)


def _most_that_fit(texts: list[str], limit: int, count_tokens: CountTokens) -> int:
    sizes = range(1, len(texts) + 1)
    return max(bisect.bisect_right(sizes, limit, key=lambda size: count_tokens("".join(texts[:size]).strip())), 1)


def _best_cut(words: list[Word], count_tokens: CountTokens) -> int:
    texts = [word.text for word in words]
    least, aim, most = (_most_that_fit(texts, limit, count_tokens) for limit in (_SHORT, AIM_HIGH, MAX_WORD_TOKENS))
    most = min(most, len(words) - 1)
    places = [*range(min(aim, most), least - 1, -1), *range(aim + 1, most + 1), *range(least - 1, 0, -1)]
    free = [place for place in places if not words[place].is_bound]
    after_pause = (place for place in free if place >= least and last_mark(texts[place - 1]) in PAUSES)
    return next(after_pause, free[0] if free else max(min(aim, most), 1))


# Past this, a segment ends between any two words that do not belong together.
_CROWDED = 100


class SentenceStream:
    """Gives each sentence as soon as it is surely complete; one over the bound comes in several segments."""

    def __init__(self, splitter: SentenceSplitter, reader: Reader, count_tokens: CountTokens, tags: Tags) -> None:
        self.splitter, self._reader, self._count_tokens, self._tags = splitter, reader, count_tokens, tags

    def feed(self, piece: str) -> Iterator[Segment]:
        return self._segments(self.splitter.feed(piece))

    def finish(self) -> Iterator[Segment]:
        return self._segments(self.splitter.finish())

    def flush(self) -> Iterator[Segment]:
        return self._segments(self.splitter.flush())

    def _segments(self, sentences: Iterable[Sentence]) -> Iterator[Segment]:
        for sentence in sentences:
            for part in cut_sentence(self._reader.read(sentence), sentence, self._count_tokens):
                yield finished(part, self._tags)


class WordStream(SentenceStream):
    """Gives each word as soon as no further text can change how it is read."""

    def __init__(self, splitter: SentenceSplitter, reader: Reader, count_tokens: CountTokens, tags: Tags) -> None:
        super().__init__(splitter, reader, count_tokens, tags)
        self._words_released = 0  # of the sentence in progress
        self._source_released = 0
        self._segment_tokens = 0
        self._last_text = ""

    def feed(self, piece: str) -> Iterator[Segment]:
        yield from super().feed(piece)
        yield from self._release(self._reader.read_beginning(self.splitter.unfinished()))

    def flush(self) -> Iterator[Segment]:
        yield from super().flush()
        if self._segment_tokens:  # the LM would hold its last words until more came
            yield self._part(closing_mark(self._last_text, ends_sentence=False), "", ends_segment=True)

    def _segments(self, sentences: Iterable[Sentence]) -> Iterator[Segment]:
        return (part for sentence in sentences for part in self._complete(sentence))

    def _complete(self, sentence: Sentence) -> Iterator[Segment]:
        if sentence.pause is not None:
            mark = closing_mark(self._last_text, ends_sentence=False) if self._segment_tokens else ""
            yield replace(self._part(mark, "", ends_segment=True), pause=sentence.pause)
        words = self._reader.read(sentence)
        yield from self._release(words)
        if words:
            mark = closing_mark(join(words), ends_sentence=True) if sentence.is_complete else ""
            source = sentence.source[self._source_released :]
            ends_segment = sentence.is_complete and self._segment_tokens >= AIM_LOW
            if mark or source or ends_segment:
                yield self._part(mark, source, ends_segment)
        self._words_released = self._source_released = 0

    def _release(self, words: list[Word]) -> Iterator[Segment]:
        for whole in words[self._words_released :]:
            starts_sentence = self._words_released == 0
            self._words_released += 1
            self._source_released += len(whole.source)
            gap = gap_between(self._last_text, whole.text) if starts_sentence else ""
            for word in within_bound([Word(gap + whole.text, whole.source, whole.is_bound)], self._count_tokens):
                if self._must_end_before(word):
                    yield self._part(closing_mark(self._last_text, ends_sentence=False), "", ends_segment=True)
                yield self._part(word.text if self._segment_tokens else word.text.lstrip(), word.source, False)

    def _must_end_before(self, word: Word) -> bool:
        used = self._segment_tokens
        if used and used + self._count_tokens(word.text) > MAX_WORD_TOKENS:
            return True
        return not word.is_bound and used >= (AIM_HIGH if last_mark(self._last_text) in PAUSES else _CROWDED)

    def _part(self, text: str, source: str, ends_segment: bool) -> Segment:
        self._segment_tokens = 0 if ends_segment else self._segment_tokens + self._count_tokens(text)
        self._last_text = text or self._last_text
        word = Word(self._tags.restore(text), self._tags.restore(source))
        return Segment(word.text, word.source, ends_segment, words=(word,))
