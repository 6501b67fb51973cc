"""From the text that a caller passes to the LM's prompt, and to segments with their ids."""

import asyncio
import contextvars
import queue
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

from cosyvoice.engine.request import Pace
from cosyvoice.errors import InputError
from cosyvoice.llm.generation import text_limit
from cosyvoice.models.base import Family, LmPrompt
from cosyvoice.models.qwen2 import END_OF_PROMPT
from cosyvoice.text import Segment, SentenceStream, TextFrontend, is_speakable
from cosyvoice.text.tokenizer import TextTokenizer
from cosyvoice.voices.voice import Voice

_RAW_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[。！？])")
_RAW_LOOKS_COMPLETE = re.compile(r"(?:(?<!\d)\.|\.\s|[!?。！？])\s*\Z")
_RAW_RESTART_TOKENS = 160  # raw interleaved text starts afresh at the first piece past this that ends a sentence
_MAX_CHARACTERS_PER_TOKEN = 64
_SLICE = 1024  # characters that are worked on between two looks at whether the request is still wanted
_MARKER_CHARACTERS = 32  # more than the mark that ends a preamble has
_END = Segment("", "")
_SENTENCE_DELAY_SHARE = 0.1  # of the longest wait for more text, if what has come ends like a sentence


class Flush(str):
    """Among the pieces of a text, `FLUSH` has all before it spoken now. The text may go on. It is an empty string."""


FLUSH = Flush()
_FLUSH_SENTENCE = Flush()  # only if the text so far ends like one


@dataclass(frozen=True)
class TextOptions:
    instruction: str | None = None
    language: str | None = None
    text_frontend: bool = True
    interleave: bool = False
    paragraph_pause: float | None = None
    max_buffer_delay_ms: float | None = field(default=None, kw_only=True)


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
        text_frontend: TextFrontend | None = None,
    ) -> None:
        """`text_frontend` reads the text, if the call has its own. The transcript stays what the recording says."""
        self._tokenizer, self._frontend, self._options = tokenizer, text_frontend or frontend, options
        spec, speech = family.lm, voice._prompt.tokens
        self._spec = spec
        in_text, self._text = self._without_preamble(text)
        in_transcript, transcript = spec.split_preamble(voice.transcript or "")
        instruction = spec.instruction_preamble(options.instruction or "")
        if not spec.default_preamble:  # then all that can stand before a text is an instruction
            instruction, in_text = instruction or spec.instruction_preamble(in_text), ""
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
        text, delay = self._text, self._options.max_buffer_delay_ms
        with ExitStack() as held:
            if delay is not None and not isinstance(text, Sized):
                source = text if isinstance(text, AsyncText) else held.enter_context(closing(_ThreadedText(text)))
                text = source.flushed_when_idle(delay / 1000)
            yield from cut(self._refusing_preamble(_until_failure(pace(text), failures)), pace)
        if failures:
            raise failures.pop()

    def _split_preamble(self, text: str) -> tuple[str, str]:
        head, marker, rest = text.partition(END_OF_PROMPT)
        return (head + marker, rest) if marker and self._options.text_frontend else self._spec.split_preamble(text)

    def _without_preamble(self, text: str | Iterable[str]) -> tuple[str, str | Iterable[str]]:
        """The preamble at the head of a text that is all here, and the rest."""
        if isinstance(text, str):
            return self._split_preamble(text)
        if isinstance(text, Sequence) and all(isinstance(piece, str) for piece in text):
            preamble, rest = self._split_preamble("".join(text))
            if preamble:
                return preamble, [rest]
        return "", text

    def _refusing_preamble(self, pieces: Iterator[str]) -> Iterator[str]:
        """The prompt is made before an iterator is read, so a preamble in it could only be spoken."""
        tail = ""
        for piece in pieces:
            if self._split_preamble(tail := tail[-_MARKER_CHARACTERS:] + piece)[0]:
                raise InputError("Text that arrives in pieces cannot bring a preamble. Give it as the instruction.")
            yield piece

    def _whole(self, text: str, pace: Pace) -> Iterator[Segment]:
        if (options := self._options).text_frontend:
            yield from map(
                self._with_ids, self._frontend.segments(text, options.language, pace, options.paragraph_pause)
            )
        elif any(map(is_speakable, _slices(text, pace))):
            yield self._with_ids(Segment(text, text))

    def _by_sentence(self, pieces: Iterator[str], pace: Pace) -> Iterator[Segment]:
        if self._options.text_frontend:
            options = self._options
            is_hurried = options.max_buffer_delay_ms is not None
            stream = self._frontend.sentence_stream(options.language, options.paragraph_pause, is_hurried)
            yield from self._through(stream, pieces, pace)
            return
        rest = ""
        for piece in pieces:
            *sentences, rest = _RAW_SENTENCE_END.split(rest + piece)
            if _flushes_raw(piece, rest):
                sentences, rest = [*sentences, rest], ""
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

    def _through(self, stream: SentenceStream, pieces: Iterator[str], pace: Pace) -> Iterator[Segment]:
        for piece in pieces:
            for part in _slices(piece, pace):
                yield from map(self._with_ids, stream.feed(part))
            if piece is FLUSH or (piece is _FLUSH_SENTENCE and stream.splitter.looks_complete):
                yield from map(self._with_ids, stream.flush())
        yield from map(self._with_ids, stream.finish())

    def _raw_parts(self, pieces: Iterator[str], pace: Pace) -> Iterator[Segment]:
        held: list[Segment] = []  # until there is something to say
        used, tail = 0, ""
        for piece in pieces:
            if used and _flushes_raw(piece, tail):
                yield _END
                used = 0
            if not piece:
                continue
            tail = (tail + piece)[-_MARKER_CHARACTERS:]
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


def _flushes_raw(piece: str, before: str) -> bool:
    return piece is FLUSH or (piece is _FLUSH_SENTENCE and bool(_RAW_LOOKS_COMPLETE.search(before)))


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


T = TypeVar("T")


class Feeder:
    """Pulls segments on demand, all on one thread and in the caller's context, as a generator may expect."""

    def __init__(
        self, segments: Callable[[Pace], Iterator[Segment]], yield_gil: Pace, stopped: Callable[[], bool]
    ) -> None:
        """Once `stopped`, nothing more is taken from the caller, but for an item that is being waited for."""
        self.failure: BaseException | None = None  # what the text raised, which ends it as any end does
        self._yield_gil, self._stopped = yield_gil, stopped
        self._wanted: queue.SimpleQueue[Future[Segment | None] | None] = queue.SimpleQueue()
        run = contextvars.copy_context().run
        self.thread = threading.Thread(target=run, args=[self._serve, segments(self._paced)], name="cosyvoice-text")
        self.thread.daemon = True
        self.thread.start()

    async def next(self) -> Segment | None:
        segment: Future[Segment | None] = Future()
        self._wanted.put(segment)
        return await asyncio.wrap_future(segment)

    def __enter__(self) -> "Feeder":
        return self

    def __exit__(self, *_: object) -> None:
        self._wanted.put(None)

    def _paced(self, items: Iterable[T]) -> Iterator[T]:
        return self._yield_gil(self._while_open(iter(items)))

    def _while_open(self, items: Iterator[T]) -> Iterator[T]:
        while not self._stopped():
            try:
                yield next(items)
            except StopIteration:
                return
        raise CancelledError

    def _serve(self, segments: Iterator[Segment]) -> None:
        while (wanted := self._wanted.get()) is not None:
            if wanted.set_running_or_notify_cancel():
                try:
                    wanted.set_result(next(segments, None))
                except BaseException as error:
                    self.failure = error
                    wanted.set_result(None)


class _PulledText(ABC):
    """Text that is pulled elsewhere, a piece at a time as it is asked for, so that a wait for it can time out."""

    def __init__(self) -> None:
        self._answers: queue.SimpleQueue[list[str] | BaseException] = queue.SimpleQueue()  # an empty list ends it
        self._pulled_at: float | None = None  # so that only the caller's own delay counts, and not a busy machine's

    @abstractmethod
    def _ask(self) -> None:
        """Have `_pulled_at` set, and the next piece put in `_answers`."""

    def __iter__(self) -> Iterator[str]:
        return self._pieces(())

    def flushed_when_idle(self, seconds: float) -> Iterator[str]:
        return self._pieces([(_SENTENCE_DELAY_SHARE * seconds, _FLUSH_SENTENCE), (seconds, FLUSH)])

    def _pieces(self, flushes: Sequence[tuple[float, Flush]]) -> Iterator[str]:
        while True:
            self._pulled_at = None
            self._ask()
            for seconds, flush in flushes:
                if (answer := self._answer_within(seconds)) is not None:
                    break
                yield flush
            else:
                answer = self._answers.get()
            if isinstance(answer, BaseException):
                raise answer
            if not answer:
                return
            yield from answer

    def _answer_within(self, seconds: float) -> list[str] | BaseException | None:
        left = seconds
        while left > 0:
            try:
                return self._answers.get(timeout=left)
            except queue.Empty:
                left = seconds if self._pulled_at is None else self._pulled_at + seconds - time.monotonic()
        return None


class _ThreadedText(_PulledText):
    """A blocking iterable, read on one thread of its own and in the caller's context."""

    def __init__(self, pieces: Iterable[str]) -> None:
        super().__init__()
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._serve, pieces], name="cosyvoice-text", daemon=True).start()

    def close(self) -> None:
        self._wanted.put(False)

    def _ask(self) -> None:
        self._wanted.put(True)

    def _serve(self, pieces: Iterable[str]) -> None:
        try:
            pieces = iter(pieces)
            while self._wanted.get():
                self._pulled_at = time.monotonic()
                self._answers.put(list(islice(pieces, 1)))
        except BaseException as error:  # the reader raises it, whatever it is
            self._answers.put(error)


class AsyncText(_PulledText):
    """An async iterable as a blocking one. Each piece is awaited on the caller's loop, where the iterable belongs."""

    def __init__(self, pieces: AsyncIterable[str]) -> None:
        super().__init__()
        self._wanted = asyncio.Semaphore(0)
        # One task reads all pieces, since timeouts and task groups inside a generator are bound to their task.
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.create_task(self._serve(pieces))

    def close(self) -> None:
        self._answers.put(CancelledError())
        if not self._loop.is_closed():
            self._task.cancel()

    def _ask(self) -> None:
        self._loop.call_soon_threadsafe(self._wanted.release)

    async def _serve(self, pieces: AsyncIterable[str]) -> None:
        await self._until_wanted()
        try:
            async for piece in pieces:
                self._answers.put([piece])
                await self._until_wanted()
            self._answers.put([])
        except BaseException as error:  # the reader raises it, whatever it is
            self._answers.put(error)
            if isinstance(pieces, AsyncGenerator):  # as it would have ended, had the cancel found it at work
                await pieces.aclose()

    async def _until_wanted(self) -> None:
        await self._wanted.acquire()
        self._pulled_at = time.monotonic()
