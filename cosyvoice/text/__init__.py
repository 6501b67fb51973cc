"""Written text to the words that the model is given, in stretches that it can manage."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from cosyvoice.text import segments
from cosyvoice.text.characters import gap_between, has_speech, respell, simplify_symbols
from cosyvoice.text.language import check_language
from cosyvoice.text.markup import CONTROL_TAGS, MarkupParser, Tags
from cosyvoice.text.reader import Pronunciations, Reader
from cosyvoice.text.segments import MAX_TOKENS, CountTokens, Segment, SentenceStream, WordStream
from cosyvoice.text.sentences import Sentence, SentenceSplitter

__all__ = [
    "CONTROL_TAGS",
    "MAX_TOKENS",
    "Segment",
    "SentenceStream",
    "TextFrontend",
    "WordStream",
    "check_language",
    "is_speakable",
]

_CONTROL_TAGS = Tags(CONTROL_TAGS)

Pace = Callable[[Iterator[Sentence]], Iterator[Sentence]]  # may pause between sentences


class TextFrontend:
    """Safe to share between threads: each call and each stream keeps its own state."""

    def __init__(
        self,
        count_tokens: CountTokens,
        pronunciations: Mapping[str, str] | None = None,
        tags: Iterable[str] = CONTROL_TAGS,
    ) -> None:
        """`tags` are the model's own. They go through whole, and those in square brackets are something to say."""
        self._tags = known = Tags(tags)
        self._count_tokens: CountTokens = lambda text: count_tokens(known.restore(text))
        self._pronunciations = Pronunciations(pronunciations or {}, known)

    def warm_up(self) -> None:
        """Compile the commonest patterns now, so that the first request does not wait for them."""
        for language in ("en", "zh"):
            self.normalize("**On 1/2** at 9:30, 3-5 of 2024 cost $4 or 6m.", language)

    def normalize(self, text: str, language: str | None = None, pace: Pace = iter) -> str:
        """The spoken words in one string, with no punctuation added but between two numbers."""
        reader = Reader(language, self._pronunciations)
        parts, after_number = [""], False
        for sentence in pace(self._splitter().split(text)):
            if spoken := segments.join(reader.read(sentence)):
                if after_number and sentence.source.lstrip()[:1].isdecimal():
                    parts[-1] += segments.closing_mark(parts[-1], ends_sentence=False)
                after_number = sentence.source.rstrip()[-1:].isdecimal()
                parts.append(gap_between(parts[-1], spoken) + spoken)
        return self._tags.restore("".join(parts))

    def segments(
        self, text: str, language: str | None = None, pace: Pace = iter, paragraph_pause: float | None = None
    ) -> Iterator[Segment]:
        """The text in segments, worked out as they are asked for."""
        reader = Reader(language, self._pronunciations)
        parts = (
            part
            for sentence in pace(self._splitter(paragraph_pause).split(text))
            for part in segments.cut_sentence(reader.read(sentence), sentence, self._count_tokens)
        )
        return (segments.finished(segment, self._tags) for segment in segments.pack(parts, self._count_tokens))

    def sentence_stream(
        self, language: str | None = None, paragraph_pause: float | None = None, is_hurried: bool = False
    ) -> SentenceStream:
        reader = Reader(language, self._pronunciations)
        return SentenceStream(self._splitter(paragraph_pause, is_hurried), reader, self._count_tokens, self._tags)

    def word_stream(self, language: str | None = None, paragraph_pause: float | None = None) -> WordStream:
        reader = Reader(language, self._pronunciations)
        return WordStream(self._splitter(paragraph_pause), reader, self._count_tokens, self._tags)

    def _splitter(self, paragraph_pause: float | None = None, is_hurried: bool = False) -> SentenceSplitter:
        return SentenceSplitter(MarkupParser(self._tags, self._pronunciations.literals), paragraph_pause, is_hurried)


def is_speakable(text: str) -> bool:
    """False for text that is blank, or holds only punctuation, emoji or markup."""
    sentences = SentenceSplitter(MarkupParser(_CONTROL_TAGS)).split(text)
    return any(has_speech(simplify_symbols(respell(each.source), each.starts_line).text) for each in sentences)
