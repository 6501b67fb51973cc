"""Sending speech to a client as it is made: in an HTTP response, or in a conversation on a WebSocket."""

import asyncio
import base64
import json
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
from fastapi import WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from cosyvoice import FLUSH, Chunk, Voice
from cosyvoice._concurrency import first_of, stop
from cosyvoice.audio.encode import FileEncoder, StreamEncoder, media_type
from cosyvoice.server.gate import can_reset, cut_off, reset_on_close
from cosyvoice.server.protocol import (
    CLIENT_MESSAGES,
    NO_CONFIG,
    InputText,
    Problem,
    SessionConfig,
    SpeechOptions,
    invalid_fields,
    shutting_down,
)
from cosyvoice.server.request_log import CLIENT_LEFT, Record, current_record
from cosyvoice.server.service import Service

EVENT_STREAM = "text/event-stream"
DIFFERENCES_HEADER = "x-speech-differences"
FINISH_HEADER = "x-speech-finish-reason"
_TEXT_LIMIT_HEADER = b"x-max-text-chars"
_PIECE_SECONDS = 2  # the most audio that is encoded or sent at a stretch
_TOKENS_PER_SECOND = 25
_FILE_PIECE_BYTES = 1 << 16
_MAX_WAITING_UTTERANCES = 64
_MAX_WAITING_CONFIGS = 4  # each holds a recording
_NORMAL_CLOSURE, _SERVICE_RESTART, _TRY_AGAIN_LATER = 1000, 1012, 1013

T = TypeVar("T")


class _Pacer:
    """Passes one request's audio to its encoder in short pieces, between which the event loop serves others."""

    def __init__(self, service: Service, *, is_quick: bool) -> None:
        """A codec that `is_quick` runs on the loop, since the hop to a thread would cost more than its work."""
        self._service, self._is_quick = service, is_quick
        self._speech_less_silence = 0  # in samples

    async def encoded(self, chunk: Chunk, encode: Callable[[np.ndarray], T]) -> AsyncIterator[T]:
        size = _PIECE_SECONDS * chunk.sample_rate
        for start in range(0, len(chunk.samples), size):
            work = partial(encode, samples := chunk.samples[start : start + size])
            self._speech_less_silence += len(samples) if chunk.text else -len(samples)
            # The engine's own speed holds speech back, but it makes any length of pause at once.
            if self._speech_less_silence < 0 and not chunk.text:
                yield await self._service.silences.run(work)
            elif self._is_quick:
                yield work()
                await asyncio.sleep(0)
            else:
                yield await asyncio.to_thread(work)


def _encoder(service: Service, options: SpeechOptions) -> StreamEncoder:
    with service.blaming("sample_rate"):
        return StreamEncoder(options.response_format, service.tts.sample_rate, options.sample_rate)


class SpeechResponse(Response):
    """Unlike a StreamingResponse, it holds the status back until there is audio, and hears a disconnect meanwhile."""

    def __init__(
        self,
        service: Service,
        text: str,
        find_voice: Callable[[], Awaitable[Voice]],
        options: SpeechOptions,
        voice_label: str,
        *,
        events: bool = False,
        stream: bool = True,
    ) -> None:
        self._service, self._text, self._find_voice, self._options = service, text, find_voice, options
        self._voice_label, self._events, self._stream = voice_label, events, stream
        self._record = current_record.get()
        self._record.characters = len(text)
        self._encoder = _encoder(service, options)
        self.status_code, self.background = 200, None
        self.media_type = EVENT_STREAM if events else media_type(options.response_format)
        # The second keeps nginx from holding the audio back.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_stalled(message: Message) -> None:
            try:
                async with self._service.clients.for_reader(is_speaking=True):
                    await send(message)
            except OSError:  # which includes the timeout
                cut_off(scope)
                raise _ReaderGone from None

        with suppress(_ReaderGone):
            await first_of(self._send_all(scope, send_unless_stalled), _disconnection(receive))

    async def _send_all(self, scope: Scope, send: Send) -> None:
        ends_by_closing = scope["http_version"] == "1.0"  # it has no chunks, so any clean close looks like the end

        async def send_body(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            if not more:
                reset_on_close(scope, False)
                await send({"type": "http.response.body"})

        # Where a failure could not be shown by a reset, a file's stated length shows it.
        streams = self._stream and (can_reset(scope) or not ends_by_closing)
        make = self._event_pieces if self._events else self._audio_pieces if streams else self._file_pieces
        record = self._record
        record.is_played_live = self._events or streams
        async with aclosing(make()) as pieces:
            try:
                piece: bytes | None = await anext(pieces, b"")
            except Exception as error:
                raise self._service.problem(error) from error
            reset_on_close(scope, ends_by_closing)
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            record.status = CLIENT_LEFT  # unless all is sent
            while piece is not None:
                await send_body(piece)
                try:
                    piece = await anext(pieces, None)
                except Exception as error:
                    problem = self._service.problem(error)
                    record.status = problem.status_code
                    if self._events:
                        await send_body(_event("error", error=problem.fields()))
                    return  # without the last chunk, so no client takes it for complete
            record.status = self.status_code
            await send_body(b"", more=False)

    async def _chunks(self) -> AsyncGenerator[Chunk, None]:
        voice = await self._find_voice()
        self._record.voice = self._voice_label
        return self._service.speak(self._text, voice, self._options)

    async def _audio_pieces(self) -> AsyncGenerator[bytes, None]:
        pacer = _Pacer(self._service, is_quick=self._encoder.is_quick)
        async with aclosing(await self._chunks()) as chunks:
            async for chunk in chunks:
                async for audio in pacer.encoded(chunk, self._encoder.encode):
                    if audio:
                        yield audio
        yield self._encoder.finish()

    async def _file_pieces(self) -> AsyncGenerator[bytes, None]:
        options, pacer, differences, reason = self._options, _Pacer(self._service, is_quick=False), 0, "stop"
        file = FileEncoder(options.response_format, self._service.tts.sample_rate, options.sample_rate)
        try:
            async with aclosing(await self._chunks()) as chunks:
                async for chunk in chunks:
                    async for _ in pacer.encoded(chunk, file.encode):
                        pass
                    differences += len(chunk.differences)
                    reason = "length" if chunk.finish_reason == "length" else reason
            if options.verify:
                self.headers[DIFFERENCES_HEADER] = str(differences)
            self.headers[FINISH_HEADER] = reason
            self.headers["Content-Length"] = str(await asyncio.to_thread(file.finish))
            while piece := await asyncio.to_thread(file.read, _FILE_PIECE_BYTES):
                yield piece
        finally:
            await asyncio.shield(asyncio.to_thread(file.close))  # freeing a large file takes long

    async def _event_pieces(self) -> AsyncGenerator[bytes, None]:
        service, options = self._service, self._options
        pacer, segments, seconds = _Pacer(service, is_quick=self._encoder.is_quick), [], 0.0
        async with aclosing(await self._chunks()) as chunks:
            async for chunk in chunks:
                seconds += chunk.duration if chunk.text else 0  # a pause takes no tokens
                async for event in pacer.encoded(chunk, lambda samples: _delta(self._encoder.encode(samples))):
                    if event:
                        yield event
                for segment in map(asdict, chunk.segments):
                    segments.append(segment)
                    if options.timestamps:  # unasked, an event of a new type could trip a client
                        yield _event("speech.audio.segment", **segment)
        yield _delta(self._encoder.finish())
        read = await asyncio.to_thread(sum, map(service.tts.count_tokens, [self._text, options.instructions or ""]))
        written = round(seconds * options.speed * _TOKENS_PER_SECOND)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        yield _event("speech.audio.done", usage=usage, segments=segments)


class _ReaderGone(Exception):
    pass


def _event(kind: str, **fields: Any) -> bytes:
    return f"data: {json.dumps({'type': kind, **fields})}\n\n".encode()


def _delta(audio: bytes) -> bytes:
    """Base64 needs no escaping, and `json.dumps` would take longer to find that out than the codec took."""
    return b'data: {"type": "speech.audio.delta", "audio": "%b"}\n\n' % base64.b64encode(audio) if audio else b""


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@dataclass(frozen=True)
class _Config:
    options: SessionConfig = NO_CONFIG
    voice: Voice | None = None  # None is the default, which is looked up when it speaks
    voice_label: str = NO_CONFIG.voice_label
    is_quick: bool = True  # of its codec


@dataclass(eq=False)
class _Utterance:
    """The text up to an `input.done`, which is one request to the engine."""

    index: int
    config: asyncio.Future[_Config | None]  # None if it was refused, and then no other voice may speak
    record: Record
    unread: deque[str] = field(default_factory=deque)  # texts and flushes by turns
    unread_characters: int = 0
    has_ended: bool = False
    sentences: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, piece: str) -> None:
        if self.unread and (self.unread[-1] is FLUSH) == (piece is FLUSH):
            self.unread[-1] = self.unread[-1] + piece or FLUSH
        else:
            self.unread.append(piece)
        self.unread_characters += len(piece)
        self.record.characters += len(piece)
        self.changed.set()

    def end(self) -> None:
        self.has_ended, self.record.text_ended_at = True, time.monotonic()
        self.changed.set()

    async def pieces(self) -> AsyncIterator[str]:
        while self.unread or not self.has_ended:
            if self.unread:
                self.unread_characters -= len(self.unread[0])
                yield self.unread.popleft()
            else:
                self.changed.clear()
                await self.changed.wait()


class Session:
    """Messages are read by one task and others clone and speak, so a cancel waits for neither."""

    def __init__(self, socket: WebSocket, service: Service) -> None:
        self._socket, self._service = socket, service
        self._config = _settled(_Config())
        self._cloning: set[asyncio.Task[_Config | None]] = set()
        self._numbers = count()
        self._open: _Utterance | None = None
        self._unfinished: dict[asyncio.Task[None], _Utterance] = {}
        self._turn = asyncio.Lock()  # granted in order of arrival
        self._closing, self._gone = asyncio.Event(), asyncio.Event()
        self._last_use = time.monotonic()

    async def run(self) -> None:
        await self._socket.accept(headers=[(_TEXT_LIMIT_HEADER, b"%d" % self._service.settings.max_text_chars)])
        try:
            try:
                async with self._service.clients.for_sender(self._unused_since):
                    await first_of(self._listen(), self._close_when_asked(), self._gone.wait())
            finally:
                await stop([*self._unfinished, *self._cloning])
        except TimeoutError:
            reason = "The server is full, and this connection was idle."
            await self._send({"type": "websocket.close", "code": _TRY_AGAIN_LATER, "reason": reason})

    def _unused_since(self) -> float:
        is_owed_work = self._cloning or any(utterance.has_ended for utterance in self._unfinished.values())
        return time.monotonic() if is_owed_work else self._last_use

    async def _close_when_asked(self) -> None:
        await first_of(self._closing.wait(), self._service.clients.draining.wait())
        while self._unfinished:
            await asyncio.wait([*self._unfinished])
        code = _NORMAL_CLOSURE if self._closing.is_set() else _SERVICE_RESTART
        await self._send({"type": "websocket.close", "code": code})

    async def _listen(self) -> None:
        while (frame := await self._socket.receive())["type"] != "websocket.disconnect":
            try:
                await self._obey(frame.get("text"))
            except Problem as problem:
                await self._tell_of(problem)
            await asyncio.sleep(0)  # `receive` does not yield to the loop while messages are queued

    async def _obey(self, frame: str | None) -> None:
        if frame is None:
            raise Problem(400, "Send messages as JSON in text frames.", code="invalid_body")
        fields = await self._service.parse(frame)
        if isinstance(fields, dict) and fields.get("type") == "session.config":
            self._config = _settled(None)  # refused, unless all of it is accepted
        try:
            message = CLIENT_MESSAGES.validate_python(fields)
        except ValidationError as error:
            raise invalid_fields(error.errors()) from None
        if isinstance(message, SessionConfig):
            await self._configure(message, is_answered=isinstance(fields.get("session"), dict))
        elif isinstance(message, InputText):
            self._add_text(message.text, bool(message.flush))
        elif message.type == "input.done":
            self._open = self._open or self._begin()  # each is answered
            self._end_text()
        elif message.type == "input.cancel":
            self._open = None
            await stop([*self._unfinished])
            await self._tell("input.cancelled")
        else:
            self._end_text()
            self._closing.set()

    async def _configure(self, message: SessionConfig, is_answered: bool) -> None:
        is_quick = _encoder(self._service, message).is_quick  # which refuses a sample rate now
        await stop(self._cloning - {utterance.config for utterance in self._unfinished.values()})  # none will use them
        if not message.ref_audio:
            self._config = _settled(await self._accept(message, is_answered, is_quick))
            return
        if len(self._cloning) >= _MAX_WAITING_CONFIGS:
            await asyncio.wait(self._cloning, return_when=asyncio.FIRST_COMPLETED)
        self._config = task = asyncio.create_task(self._accept(message, is_answered, is_quick))
        self._cloning.add(task)
        task.add_done_callback(self._cloning.remove)

    async def _accept(self, message: SessionConfig, is_answered: bool, is_quick: bool) -> _Config | None:
        with suppress(WebSocketDisconnect):
            try:
                voice = await self._service.voice_for(message)
            except Problem as problem:
                await self._tell_of(problem)
                return None
            if is_answered:  # clients that nest the fields wait for this
                await self._tell("session.configured")
            return _Config(message.model_copy(update={"ref_audio": None}), voice, message.voice_label, is_quick)
        return None

    def _add_text(self, text: str, flush: bool) -> None:
        limit = self._service.settings.max_text_chars
        if len(text) + sum(utterance.unread_characters for utterance in self._unfinished.values()) > limit:
            message = f"This text was dropped: at most {limit} characters may wait to be spoken."
            raise Problem(413, message, param="text", code="text_too_long")
        if text:
            self._open = self._open or self._begin()
            self._open.add(text)
            self._last_use = time.monotonic()
        if flush and self._open:
            self._open.add(FLUSH)

    def _end_text(self) -> None:
        if self._open:
            self._open.end()
            self._open = None

    def _begin(self) -> _Utterance:
        if self._service.clients.draining.is_set():
            raise shutting_down()
        if self._closing.is_set():
            raise Problem(400, "The session is closing.", code="session_closed")
        if len(self._unfinished) >= _MAX_WAITING_UTTERANCES:
            message = f"This message was dropped: {_MAX_WAITING_UTTERANCES} utterances are waiting."
            raise Problem(429, message, code="queue_full")
        index, route = next(self._numbers), self._socket.scope["route"].path
        record = Record(current_record.get().id, route, utterance=index, text_ended_at=math.inf)
        utterance = _Utterance(index, self._config, record)
        task = asyncio.create_task(self._take_turn(utterance))
        self._unfinished[task] = utterance
        task.add_done_callback(lambda _: self._service.report(self._unfinished.pop(task).record))
        return utterance

    async def _take_turn(self, utterance: _Utterance) -> None:
        current_record.set(record := utterance.record)
        with suppress(WebSocketDisconnect):
            async with self._turn:
                record.began = time.monotonic()
                try:
                    await self._speak(utterance)
                    record.status = 200
                except WebSocketDisconnect:
                    raise
                except Exception as error:
                    problem = self._service.problem(error)
                    record.status = problem.status_code
                    await self._tell_of(problem, utterance_index=utterance.index)
                    async for _ in utterance.pieces():  # the rest would start in mid-sentence
                        pass
                await self._tell("session.done", utterance_index=utterance.index, total_sentences=utterance.sentences)

    async def _speak(self, utterance: _Utterance) -> None:
        if (config := await asyncio.shield(utterance.config)) is None:  # it outlasts a cancel
            raise Problem(400, "The last session.config was refused. Send another.", code="config_refused")
        service, options, encoder = self._service, config.options, None
        voice = config.voice or await service.voice_for(options)
        utterance.record.voice, pacer = config.voice_label, _Pacer(service, is_quick=config.is_quick)
        pieces = self._reporting_progress(utterance) if options.report_progress else utterance.pieces()
        async with aclosing(service.speak(pieces, voice, options)) as chunks:
            async for chunk in chunks:
                place = {"utterance_index": utterance.index, "sentence_index": utterance.sentences}
                if encoder is None:  # one for each sentence, so that no codec holds its end back
                    encoder = _encoder(service, options)
                    sound = {"format": options.response_format, "sample_rate": encoder.sample_rate}
                    await self._tell("audio.start", **place, sentence_text=chunk.source_text, **sound)
                async for audio in pacer.encoded(chunk, encoder.encode):
                    await self._send_audio(audio)
                if chunk.finish_reason:
                    await self._send_audio(encoder.finish())
                    timed = asdict(chunk.segments[0]) if chunk.segments else {"finish_reason": chunk.finish_reason}
                    await self._tell("audio.done", **place, **timed)
                    encoder = None
                    utterance.sentences += 1

    async def _reporting_progress(self, utterance: _Utterance) -> AsyncIterator[str]:
        """Told seldom, but always before a client that keeps within the limit would have to wait for ever."""
        taken = told = 0
        async for piece in utterance.pieces():
            taken += len(piece)
            if 2 * (taken - told) >= self._service.settings.max_text_chars:
                await self._tell("input.taken", utterance_index=utterance.index, characters=(told := taken))
            yield piece

    async def _send_audio(self, audio: bytes) -> None:
        if audio:
            await self._send({"type": "websocket.send", "bytes": audio})

    async def _tell_of(self, problem: Problem, **place: int) -> None:
        """The message stands at the top too, where vllm-omni's clients look."""
        await self._tell("error", **place, message=problem.detail, error=problem.fields())

    async def _tell(self, kind: str, **fields: Any) -> None:
        await self._send({"type": "websocket.send", "text": json.dumps({"type": kind, **fields})})

    async def _send(self, message: Message) -> None:
        try:
            async with self._service.clients.for_reader(is_speaking=bool(self._unfinished)):
                await self._socket.send(message)
            self._last_use = time.monotonic()
        except TimeoutError:
            cut_off(self._socket.scope)
            self._gone.set()
            raise WebSocketDisconnect from None
        except RuntimeError:  # what a send raises once another task has found the socket closed
            raise WebSocketDisconnect from None


def _settled(config: _Config | None) -> asyncio.Future[_Config | None]:
    future = asyncio.get_running_loop().create_future()
    future.set_result(config)
    return future
