"""From the text that a caller passes to the LM's prompt, and to segments with their ids."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from cosyvoice.engine.request import Pace
from cosyvoice.errors import InputError
from cosyvoice.llm.generation import text_limit
from cosyvoice.models.base import Family, LmPrompt
from cosyvoice.text import Segment, SentenceStream, TextFrontend, WordStream, is_speakable
from cosyvoice.text.tokenizer import TextTokenizer
from cosyvoice.voices.voice import Voice

_RAW_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[。！？])")
_RAW_RESTART_TOKENS = 160  # raw interleaved text starts afresh at the first piece past this that ends a sentence
_MAX_CHARACTERS_PER_TOKEN = 64
_SLICE = 1024  # characters that are worked on between two looks at whether the request is still wanted
_END = Segment("", "")


@dataclass(frozen=True)
class TextOptions:
    instruction: str | None = None
    language: str | None = None
    text_frontend: bool = True
    interleave: bool = False
    paragraph_pause: float | None = None


class Segmenter:
    """For one request."""

    def __init__(
        self,
        family: Family,
        tokenizer: TextTokenizer,
        frontend: TextFrontend,
        text: str | Iterable[str],
        voice: Voice,
        options: TextOptions,
    ) -> None:
        self._tokenizer, self._frontend, self._options = tokenizer, frontend, options
        spec, speech = family.lm, voice._prompt.tokens
        in_text, self._text = spec.split_preamble(text) if isinstance(text, str) else ("", text)
        in_transcript, transcript = spec.split_preamble(voice.transcript or "")
        instruction = spec.instruction_preamble(options.instruction or "")
        if instruction or not speech:
            transcript = ""
        elif transcript and options.text_frontend:
            transcript = frontend.normalize(transcript)
        preamble = instruction or in_text or in_transcript or spec.default_preamble
        self.prompt = LmPrompt(tokenizer.encode(preamble), tokenizer.encode(transcript), speech if transcript else ())
        self.interleaved = (
            options.interleave and not isinstance(text, str) and (spec.interleaves_preamble or not preamble)
        )
        self._limit = text_limit(self.prompt, family.geometry.longest - len(speech))

    def segments(self, pace: Pace) -> Iterator[Segment]:
        """If the caller's iterator raises, all that it gave is spoken first."""
        if isinstance(self._text, str):
            yield from self._whole(self._text, pace)
            return
        failures: list[BaseException] = []
        cut: Callable[[Iterator[str], Pace], Iterator[Segment]] = (
            self._interleave if self.interleaved else self._by_sentence
        )
        yield from cut(_until_failure(pace(self._text), failures), pace)
        if failures:
            raise failures.pop()

    def _whole(self, text: str, pace: Pace) -> Iterator[Segment]:
        if (options := self._options).text_frontend:
            yield from map(
                self._with_ids, self._frontend.segments(text, options.language, pace, options.paragraph_pause)
            )
        elif any(map(is_speakable, _slices(text, pace))):
            yield self._with_ids(Segment(text, text))

    def _by_sentence(self, pieces: Iterator[str], pace: Pace) -> Iterator[Segment]:
        if self._options.text_frontend:
            stream = self._frontend.sentence_stream(self._options.language, self._options.paragraph_pause)
            yield from self._through(stream, pieces, pace)
            return
        rest = ""
        for piece in pieces:
            *sentences, rest = _RAW_SENTENCE_END.split(rest + piece)
            for sentence in sentences:
                yield from self._whole(sentence, pace)
            self._check_length(len(rest) // _MAX_CHARACTERS_PER_TOKEN)
        yield from self._whole(rest, pace)

    def _interleave(self, pieces: Iterator[str], pace: Pace) -> Iterator[Segment]:
        if self._options.text_frontend:
            stream = self._frontend.word_stream(self._options.language, self._options.paragraph_pause)
            parts = self._through(stream, pieces, pace)
        else:
            parts = self._raw_parts(pieces, pace)
        used = 0
        for part in parts:
            if used + len(part.ids) > self._limit:
                yield _END
                used = 0
            yield part
            used = 0 if part.is_complete else used + len(part.ids)

    def _through(self, stream: SentenceStream | WordStream, pieces: Iterator[str], pace: Pace) -> Iterator[Segment]:
        for piece in pieces:
            for part in _slices(piece, pace):
                yield from map(self._with_ids, stream.feed(part))
        yield from map(self._with_ids, stream.finish())

    def _raw_parts(self, pieces: Iterator[str], pace: Pace) -> Iterator[Segment]:
        held: list[Segment] = []  # until there is something to say
        used = 0
        for piece in filter(None, pieces):
            held.append(self._with_ids(Segment(piece, piece, is_complete=False)))
            if used or any(map(is_speakable, _slices(piece, pace))):
                used += sum(len(part.ids) for part in held)
                yield from held
                held.clear()
                if used >= _RAW_RESTART_TOKENS and _RAW_SENTENCE_END.search(piece.rstrip()[-1:] + " "):
                    yield _END
                    used = 0

    def _with_ids(self, segment: Segment) -> Segment:
        ids = self._tokenizer.encode(segment.text)
        self._check_length(len(ids))
        return replace(segment, ids=tuple(ids))

    def _check_length(self, tokens: int) -> None:
        if tokens > self._limit:
            remedy = (
                "Shorten the transcript or instruction"
                if self._options.text_frontend
                else "Split it, or let text_frontend=True do so"
            )
            raise InputError(f"The text has {tokens} tokens; the model takes {self._limit} at a time here. {remedy}.")


def _slices(text: str, pace: Pace) -> Iterator[str]:
    return pace(text[start : start + _SLICE] for start in range(0, len(text), _SLICE))


def _until_failure(pieces: Iterator[str], failures: list[BaseException]) -> Iterator[str]:
    while True:
        try:
            if not isinstance(piece := next(pieces), str):
                raise InputError(f"Streamed text must yield strings, not {type(piece).__name__}.")
        except StopIteration:
            return
        except BaseException as error:
            failures.append(error)
            return
        yield piece
