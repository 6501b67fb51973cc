"""From the text that a caller passes to the LM's prompt, and to segments with their ids."""

import asyncio
import contextvars
import queue
import re
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass, replace
from typing import TypeVar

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
_MARKER_CHARACTERS = 32  # more than the mark that ends a preamble has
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
        self._split_preamble = spec.split_preamble
        in_text, self._text = self._without_preamble(text)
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
        yield from cut(self._refusing_preamble(_until_failure(pace(self._text), failures)), pace)
        if failures:
            raise failures.pop()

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


class AsyncText:
    """An async iterable as a blocking one. Each piece is awaited on the caller's loop, where the iterable belongs."""

    def __init__(self, pieces: AsyncIterable[str]) -> None:
        self._wanted: asyncio.Queue[Future[list[str]]] = asyncio.Queue()
        self._closed: Future[list[str]] = Future()
        # One task reads all pieces, since timeouts and task groups inside a generator are bound to their task.
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.create_task(self._serve(pieces))

    def close(self) -> None:
        self._closed.set_exception(CancelledError())
        if not self._loop.is_closed():
            self._task.cancel()

    def __iter__(self) -> Iterator[str]:
        while True:
            piece: Future[list[str]] = Future()
            self._loop.call_soon_threadsafe(self._wanted.put_nowait, piece)
            done, _ = wait([piece, self._closed], return_when=FIRST_COMPLETED)
            if not (found := done.pop().result()):
                return
            yield from found

    async def _serve(self, pieces: AsyncIterable[str]) -> None:
        wanted = await self._wanted.get()
        try:
            async for piece in pieces:
                wanted.set_result([piece])
                wanted = await self._wanted.get()
            wanted.set_result([])
        except BaseException as error:  # the reader raises it, whatever it is
            if not self._closed.done() and not wanted.done():
                wanted.set_exception(error)
