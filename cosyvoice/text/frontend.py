"""The text frontend's entry points."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from cosyvoice.text.characters import gap_between
from cosyvoice.text.markup import respell, strip_markup
from cosyvoice.text.numerals import WetextError, ask_wetext
from cosyvoice.text.pronunciations import Pronunciations
from cosyvoice.text.reader import Reader
from cosyvoice.text.segments import CountTokens, Segment, cut_sentence, finished, join, pack
from cosyvoice.text.sentences import Sentence, split_sentences
from cosyvoice.text.streams import SentenceStream, WordStream

Pace = Callable[[Iterator[Sentence]], Iterator[Sentence]]  # may pause between sentences


class TextFrontend:
    """Safe to share between threads: each call and each stream keeps its own state."""

    def __init__(self, count_tokens: CountTokens, pronunciations: Mapping[str, str] | None = None) -> None:
        self._count_tokens = count_tokens
        self._pronunciations = Pronunciations(pronunciations or {})

    def warm_up(self) -> None:
        """Load wetext now, so that the first number does not wait for it."""
        # A failure is reported with the first sentence that it affects.
        with contextlib.suppress(WetextError):
            for language in ("en", "zh"):
                ask_wetext("1", language)

    def normalize(self, text: str, language: str | None = None, pace: Pace = iter) -> str:
        """The spoken words in one string, with no punctuation added."""
        reader = Reader(language, self._pronunciations)
        parts = [""]
        for sentence in pace(split_sentences(text)):
            if spoken := join(reader.read(sentence)):
                parts.append(gap_between(parts[-1], spoken) + spoken)
        return "".join(parts)

    def segments(self, text: str, language: str | None = None, pace: Pace = iter) -> Iterator[Segment]:
        """The text in segments, worked out as they are asked for."""
        reader = Reader(language, self._pronunciations)
        parts = (
            part
            for sentence in pace(split_sentences(text))
            for part in cut_sentence(reader.read(sentence), sentence.is_complete, self._count_tokens)
        )
        return map(finished, pack(parts, self._count_tokens))

    def sentence_stream(self, language: str | None = None) -> SentenceStream:
        return SentenceStream(Reader(language, self._pronunciations), self._count_tokens)

    def word_stream(self, language: str | None = None) -> WordStream:
        return WordStream(Reader(language, self._pronunciations), self._count_tokens)


def is_speakable(text: str) -> bool:
    """False for text that is blank, or holds only punctuation, emoji or markup."""
    return any(
        strip_markup(respell(sentence.source), sentence.starts_line).has_speech() for sentence in split_sentences(text)
    )
