"""From what the caller passes to the lines that the engine speaks."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cosyvoice.audio.decode import Clip
from cosyvoice.audio.windows import quiet_windows
from cosyvoice.engine.request import Line, Script
from cosyvoice.errors import InputError
from cosyvoice.llm.generation import Prompt, text_limit
from cosyvoice.text import CONTROL_TAGS, is_speakable
from cosyvoice.voices.model_inputs import ModelInputs
from cosyvoice.voices.voice import Voice

END_OF_PROMPT = CONTROL_TAGS[0]
_RAW_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[。！？])")
_RAW_RESTART_TOKENS = 160  # raw interleaved text starts afresh at the first piece past this that ends a sentence
_MAX_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Reading:
    """How text is to be read."""

    instruction: str | None = None
    language: str | None = None
    text_frontend: bool = True
    interleave: bool = False


def text_script(inputs: ModelInputs, text: str | Iterable[str], voice: Voice, reading: Reading) -> Script:
    instruction = (reading.instruction or "").replace(END_OF_PROMPT, "")
    prompt, encode = Prompt(), inputs.tokenizer.encode
    if instructed := bool(instruction.strip()):
        prompt = Prompt(encode(instruction + END_OF_PROMPT))
    elif voice.transcript and voice._print.tokens:
        transcript = inputs.text.normalize(voice.transcript) if reading.text_frontend else voice.transcript
        prompt = Prompt(encode(transcript), voice._print.tokens) if transcript else prompt

    writer = _LineWriter(inputs, reading, text_limit(prompt, len(voice._print.tokens)))
    if isinstance(text, str):
        return Script(prompt, writer.whole(text))
    if reading.interleave and not instructed:  # that layout has no place for an instruction
        return Script(prompt, writer.interleaved(_strings(text)), interleaved=True)
    return Script(prompt, writer.by_sentence(_strings(text)))


def conversion_script(inputs: ModelInputs, source: Clip) -> Script:
    return Script(None, (Line(inputs.prompts.speech_tokens(window)) for window in quiet_windows(source)))


def _strings(pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        if not isinstance(piece, str):
            raise InputError(f"Streamed text must yield strings, not {type(piece).__name__}.")
        yield piece


@dataclass(frozen=True)
class _LineWriter:
    inputs: ModelInputs
    reading: Reading
    limit: int

    def whole(self, text: str) -> Iterator[Line]:
        if self.reading.text_frontend:
            for segment in self.inputs.text.segments(text, self.reading.language):
                yield self._line(segment.text, segment.source)
        elif is_speakable(text):
            yield self._line(text, text)

    def by_sentence(self, pieces: Iterator[str]) -> Iterator[Line]:
        if not self.reading.text_frontend:
            yield from self._raw_sentences(pieces)
            return
        stream = self.inputs.text.sentence_stream(self.reading.language)
        for piece in pieces:
            yield from (self._line(segment.text, segment.source) for segment in stream.feed(piece))
        yield from (self._line(segment.text, segment.source) for segment in stream.finish())

    def interleaved(self, pieces: Iterator[str]) -> Iterator[Line]:
        used = 0
        for line in self._words(pieces) if self.reading.text_frontend else self._raw_pieces(pieces):
            if used + len(line.ids) > self.limit:
                yield Line([])
                used = 0
            yield line
            used = 0 if line.ends_segment else used + len(line.ids)

    def _words(self, pieces: Iterator[str]) -> Iterator[Line]:
        stream = self.inputs.text.word_stream(self.reading.language)
        for piece in pieces:
            yield from (self._line(span.text, span.source, span.is_complete) for span in stream.feed(piece))
        yield from (self._line(span.text, span.source, span.is_complete) for span in stream.finish())

    def _raw_sentences(self, pieces: Iterator[str]) -> Iterator[Line]:
        rest = ""
        for piece in pieces:
            *sentences, rest = _RAW_SENTENCE_END.split(rest + piece)
            for sentence in sentences:
                yield from self.whole(sentence)
            self._check_length(len(rest) // _MAX_CHARACTERS_PER_TOKEN)
        yield from self.whole(rest)

    def _raw_pieces(self, pieces: Iterator[str]) -> Iterator[Line]:
        held: list[Line] = []  # until there is something to say
        used = 0
        for piece in filter(None, pieces):
            held.append(self._line(piece, piece, ends_segment=False))
            if used or is_speakable(piece):
                used += sum(len(line.ids) for line in held)
                yield from held
                held.clear()
                if used >= _RAW_RESTART_TOKENS and _RAW_SENTENCE_END.search(piece.rstrip()[-1:] + " "):
                    yield Line([])
                    used = 0

    def _line(self, text: str, source: str, ends_segment: bool = True) -> Line:
        ids = self.inputs.tokenizer.encode(text)
        self._check_length(len(ids))
        return Line(ids, text, source, ends_segment)

    def _check_length(self, tokens: int) -> None:
        if tokens > self.limit:
            remedy = (
                "Shorten the transcript or instruction"
                if self.reading.text_frontend
                else "Split it, or let text_frontend=True do so"
            )
            raise InputError(f"The text has {tokens} tokens; the model takes {self.limit} at a time here. {remedy}.")
