"""A conversation's speech on one WebSocket: text in as it is written, audio out, flush and cancel."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from starlette.types import Message

from cosyvoice import Voice
from cosyvoice._concurrency import first_of, stop
from cosyvoice.server.problems import Problem, invalid_fields, shutting_down
from cosyvoice.server.schemas import CLIENT_MESSAGES, InputText, SessionConfig, SpeechOptions, parse_json
from cosyvoice.server.service import Service, TheService, cut_off

_MAX_WAITING_UTTERANCES = 64
_NORMAL_CLOSURE, _SERVICE_RESTART, _TRY_AGAIN_LATER = 1000, 1012, 1013

router = APIRouter()


@router.websocket("/v1/audio/speech/stream")
async def stream_speech(socket: WebSocket, service: TheService) -> None:
    await socket.accept()
    with suppress(WebSocketDisconnect):
        await _Session(socket, service).run()


@dataclass(eq=False)
class _Utterance:
    """The text between two flushes, which is one request to the engine."""

    index: int
    options: SpeechOptions
    voice: Voice | None
    is_refused: bool  # its config was, so no other voice may speak it
    unread: str = ""
    is_flushed: bool = False
    sentences: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def pieces(self) -> AsyncIterator[str]:
        while self.unread or not self.is_flushed:
            if self.unread:
                piece, self.unread = self.unread, ""
                yield piece
            else:
                self.changed.clear()
                await self.changed.wait()


class _Session:
    """Messages are read by one task and each utterance is spoken by another, so a cancel never waits for speech."""

    def __init__(self, socket: WebSocket, service: Service) -> None:
        self._socket, self._service = socket, service
        self._options = SpeechOptions()
        self._voice: Voice | None = None
        self._is_refused = False
        self._numbers = count()
        self._open: _Utterance | None = None
        self._unfinished: dict[asyncio.Task[None], _Utterance] = {}
        self._turn = asyncio.Lock()  # granted in order of arrival
        self._closing, self._gone = asyncio.Event(), asyncio.Event()
        self._last_use = time.monotonic()

    async def run(self) -> None:
        try:
            try:
                async with self._service.waits.for_sender(self._unused_since):
                    await first_of(self._listen(), self._close_when_asked(), self._gone.wait())
            finally:
                await stop([*self._unfinished])
        except TimeoutError:
            reason = "The server is full, and this connection was idle."
            await self._send({"type": "websocket.close", "code": _TRY_AGAIN_LATER, "reason": reason})

    def _unused_since(self) -> float:
        is_owed_speech = any(utterance.is_flushed for utterance in self._unfinished.values())
        return time.monotonic() if is_owed_speech else self._last_use

    async def _close_when_asked(self) -> None:
        await first_of(self._closing.wait(), self._service.draining.wait())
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
        fields = await parse_json(frame, self._service.settings)
        if isinstance(fields, dict) and fields.get("type") == "session.config":
            self._is_refused = True  # unless all of it is accepted
        try:
            message = CLIENT_MESSAGES.validate_python(fields)
        except ValidationError as error:
            raise invalid_fields(error.errors()) from None
        if isinstance(message, SessionConfig):
            self._service.encoder(message)  # refuses a sample rate now
            self._voice = await self._service.voice_for(message)
            self._options, self._is_refused = message.model_copy(update={"ref_audio": None}), False
            if isinstance(fields.get("session"), dict):  # clients of that form wait for an answer
                await self._tell("session.configured")
        elif isinstance(message, InputText):
            self._add_text(message.text)
        elif message.type == "input.done":
            self._open = self._open or self._begin()  # every flush is answered
            self._flush()
        elif message.type == "input.cancel":
            self._open = None
            await stop([*self._unfinished])
            await self._tell("input.cancelled")
        else:
            self._flush()
            self._closing.set()

    def _add_text(self, text: str) -> None:
        limit = self._service.settings.max_text_chars
        if len(text) + sum(len(utterance.unread) for utterance in self._unfinished.values()) > limit:
            message = f"This text was dropped: at most {limit} characters may wait to be spoken."
            raise Problem(413, message, param="text", code="text_too_long")
        if text:
            self._open = self._open or self._begin()
            self._open.unread += text
            self._open.changed.set()
            self._last_use = time.monotonic()

    def _flush(self) -> None:
        if self._open:
            self._open.is_flushed = True
            self._open.changed.set()
            self._open = None

    def _begin(self) -> _Utterance:
        if self._service.draining.is_set():
            raise shutting_down()
        if self._closing.is_set():
            raise Problem(400, "The session is closing.", code="session_closed")
        if len(self._unfinished) >= _MAX_WAITING_UTTERANCES:
            message = f"This message was dropped: {_MAX_WAITING_UTTERANCES} utterances are waiting."
            raise Problem(429, message, code="queue_full")
        utterance = _Utterance(next(self._numbers), self._options, self._voice, self._is_refused)
        task = asyncio.create_task(self._take_turn(utterance))
        self._unfinished[task] = utterance
        task.add_done_callback(self._unfinished.pop)
        return utterance

    async def _take_turn(self, utterance: _Utterance) -> None:
        with suppress(WebSocketDisconnect):
            async with self._turn:
                try:
                    await self._speak(utterance)
                except WebSocketDisconnect:
                    raise
                except Exception as error:
                    problem = self._service.problem(error)
                    await self._tell_of(problem, utterance_index=utterance.index)
                    async for _ in utterance.pieces():  # the rest would start in mid-sentence
                        pass
                await self._tell("session.done", utterance_index=utterance.index, total_sentences=utterance.sentences)

    async def _speak(self, utterance: _Utterance) -> None:
        service, options, encoder = self._service, utterance.options, None
        if utterance.is_refused:
            raise Problem(400, "The last session.config was refused. Send another.", code="config_refused")
        voice = utterance.voice or await service.voice_for(options)
        async with aclosing(service.speak(utterance.pieces(), voice, options)) as chunks:
            async for chunk in chunks:
                place = {"utterance_index": utterance.index, "sentence_index": utterance.sentences}
                if encoder is None:  # one for each sentence, so that no codec holds its end back
                    encoder = service.encoder(options)
                    sound = {"format": options.response_format, "sample_rate": encoder.sample_rate}
                    await self._tell("audio.start", **place, sentence_text=chunk.source_text, **sound)
                if audio := await encoder.encode(chunk) + (encoder.finish() if chunk.finish_reason else b""):
                    await self._send({"type": "websocket.send", "bytes": audio})
                if chunk.finish_reason:
                    timed = asdict(chunk.segments[0]) if chunk.segments else {"finish_reason": chunk.finish_reason}
                    await self._tell("audio.done", **place, **timed)
                    encoder = None
                    utterance.sentences += 1

    async def _tell_of(self, problem: Problem, **place: int) -> None:
        """The message stands at the top too, where vllm-omni's clients look."""
        await self._tell("error", **place, message=problem.detail, error=problem.fields())

    async def _tell(self, kind: str, **fields: Any) -> None:
        await self._send({"type": "websocket.send", "text": json.dumps({"type": kind, **fields})})

    async def _send(self, message: Message) -> None:
        try:
            async with self._service.waits.for_reader(is_speaking=bool(self._unfinished)):
                await self._socket.send(message)
            self._last_use = time.monotonic()
        except TimeoutError:
            cut_off(self._socket.scope)
            self._gone.set()
            raise WebSocketDisconnect from None
        except RuntimeError:  # what a send raises once another task has found the socket closed
            raise WebSocketDisconnect from None
