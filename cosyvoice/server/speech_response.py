"""Speech as an HTTP response: plain audio, server-sent events, or a finished file."""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import asdict
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from cosyvoice import TimedSegment, Voice
from cosyvoice._concurrency import first_of
from cosyvoice.audio.encode import FileEncoder, media_type
from cosyvoice.server.schemas import SpeechOptions
from cosyvoice.server.service import Service, cut_off, reset_on_close

EVENT_STREAM = "text/event-stream"
DIFFERENCES_HEADER = "x-speech-differences"
_TOKENS_PER_SECOND = 25
_FILE_PIECE_BYTES = 1 << 16


class SpeechResponse(Response):
    """Unlike a StreamingResponse, it holds the status back until there is audio, and hears a disconnect meanwhile."""

    def __init__(
        self,
        service: Service,
        text: str,
        find_voice: Callable[[], Awaitable[Voice]],
        options: SpeechOptions,
        *,
        events: bool = False,
        stream: bool = True,
    ) -> None:
        self._service, self._text, self._find_voice, self._options = service, text, find_voice, options
        self._events, self._stream = events, stream
        self._encoder = service.encoder(options)
        self._seconds = 0.0
        self.status_code, self.background = 200, None
        self.media_type = EVENT_STREAM if events else media_type(options.response_format)
        # The second keeps nginx from holding the audio back.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_stalled(message: Message) -> None:
            try:
                async with self._service.waits.for_reader(is_speaking=True):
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

        make = self._event_pieces if self._events else self._audio_pieces if self._stream else self._file_pieces
        async with aclosing(make()) as pieces:
            try:
                piece: bytes | None = await anext(pieces, b"")
            except Exception as error:
                raise self._service.problem(error) from error
            reset_on_close(scope, ends_by_closing)
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while piece is not None:
                await send_body(piece)
                try:
                    piece = await anext(pieces, None)
                except Exception as error:
                    problem = self._service.problem(error)
                    if self._events:
                        await send_body(_event("error", error=problem.fields()))
                    return  # without the last chunk, so no client takes it for complete
            await send_body(b"", more=False)

    async def _encoded(self) -> AsyncGenerator[tuple[bytes, Sequence[TimedSegment]], None]:
        """Audio, and the segments that end with it."""
        voice = await self._find_voice()
        async with aclosing(self._service.speak(self._text, voice, self._options)) as chunks:
            async for chunk in chunks:
                self._seconds += chunk.duration if chunk.text else 0  # a pause takes no tokens
                yield await self._encoder.encode(chunk), chunk.segments
        yield self._encoder.finish(), ()

    async def _audio_pieces(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._encoded()) as pieces:
            async for audio, _ in pieces:
                if audio:
                    yield audio

    async def _file_pieces(self) -> AsyncGenerator[bytes, None]:
        service, options, voice = self._service, self._options, await self._find_voice()
        differences = 0
        with closing(FileEncoder(options.response_format, service.tts.sample_rate, options.sample_rate)) as file:
            async with aclosing(service.speak(self._text, voice, options)) as chunks:
                async for chunk in chunks:
                    await asyncio.to_thread(file.encode, chunk.samples)
                    differences += len(chunk.differences)
            if options.verify:
                self.headers[DIFFERENCES_HEADER] = str(differences)
            self.headers["Content-Length"] = str(await asyncio.to_thread(file.finish))
            while piece := await asyncio.to_thread(file.read, _FILE_PIECE_BYTES):
                yield piece

    async def _event_pieces(self) -> AsyncGenerator[bytes, None]:
        segments = []
        async with aclosing(self._encoded()) as pieces:
            async for audio, ended in pieces:
                if audio:
                    yield _event("speech.audio.delta", audio=base64.b64encode(audio).decode())
                for segment in map(asdict, ended):
                    segments.append(segment)
                    if self._options.timestamps:  # unasked, an event of a new type could trip a client
                        yield _event("speech.audio.segment", **segment)
        read = sum(map(self._service.tts.count_tokens, [self._text, self._options.instructions or ""]))
        written = round(self._seconds * self._options.speed * _TOKENS_PER_SECOND)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        yield _event("speech.audio.done", usage=usage, segments=segments)


class _ReaderGone(Exception):
    pass


def _event(kind: str, **fields: Any) -> bytes:
    return f"data: {json.dumps({'type': kind, **fields})}\n\n".encode()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
