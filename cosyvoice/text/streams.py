"""Text that arrives in pieces, given out by sentence or by word."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from cosyvoice.text.characters import PAUSES, gap_between
from cosyvoice.text.reader import Reader, Word
from cosyvoice.text.segments import (
    AIM_HIGH,
    AIM_LOW,
    MAX_WORD_TOKENS,
    CountTokens,
    Segment,
    closing_mark,
    cut_sentence,
    finished,
    join,
    last_mark,
    within_bound,
)
from cosyvoice.text.sentences import Sentence, SentenceSplitter
from cosyvoice.text.tags import Tags

# Past this, a segment ends between any two words that do not belong together.
_CROWDED = 100


class SentenceStream:
    """Gives each sentence as soon as it is surely complete; one over the bound comes in several segments."""

    def __init__(self, splitter: SentenceSplitter, reader: Reader, count_tokens: CountTokens, tags: Tags) -> None:
        self._splitter, self._reader, self._count_tokens, self._tags = splitter, reader, count_tokens, tags

    def feed(self, piece: str) -> Iterator[Segment]:
        return self._segments(self._splitter.feed(piece))

    def finish(self) -> Iterator[Segment]:
        return self._segments(self._splitter.finish())

    def _segments(self, sentences: Iterable[Sentence]) -> Iterator[Segment]:
        for sentence in sentences:
            for part in cut_sentence(self._reader.read(sentence), sentence, self._count_tokens):
                yield finished(part, self._tags)


class WordStream:
    """Gives each word as soon as no further text can change how it is read."""

    def __init__(self, splitter: SentenceSplitter, reader: Reader, count_tokens: CountTokens, tags: Tags) -> None:
        self._splitter, self._reader, self._count_tokens, self._tags = splitter, reader, count_tokens, tags
        self._words_released = 0  # of the sentence in progress
        self._source_released = 0
        self._segment_tokens = 0
        self._last_text = ""

    def feed(self, piece: str) -> Iterator[Segment]:
        for sentence in self._splitter.feed(piece):
            yield from self._complete(sentence)
        yield from self._release(self._reader.read_beginning(self._splitter.unfinished()))

    def finish(self) -> Iterator[Segment]:
        for sentence in self._splitter.finish():
            yield from self._complete(sentence)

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
