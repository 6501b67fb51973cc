"""What every route shares: the model, the limits on what it is given, and the state of the server."""

import asyncio
import socket
import struct
import sys
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection
from starlette.types import Scope

from cosyvoice import Chunk, CosyVoice2, Voice
from cosyvoice.audio.encode import StreamEncoder
from cosyvoice.errors import BusyError, CosyVoiceWarning
from cosyvoice.server.metrics import Metrics
from cosyvoice.server.problems import Problem, from_error
from cosyvoice.server.schemas import SessionConfig, SpeechOptions, SpeechRequest
from cosyvoice.server.settings import Settings
from cosyvoice.server.voices import ServedVoices
from cosyvoice.server.waits import ClientWaits

_UNCOMPRESSED = ("pcm", "wav", "mulaw", "alaw")
TRANSPORT = "cosyvoice.transport"  # in a scope's state, where the ASGI server is our own


class Encoder:
    """A StreamEncoder whose codec runs off the event loop, unless the hop would cost more than the work."""

    def __init__(self, options: SpeechOptions, source_rate: int) -> None:
        self._encoder = StreamEncoder(options.response_format, source_rate, options.sample_rate)
        self._is_quick = options.response_format in _UNCOMPRESSED
        self.sample_rate = self._encoder.sample_rate

    async def encode(self, chunk: Chunk) -> bytes:
        encode = self._encoder.encode
        return encode(chunk.samples) if self._is_quick else await asyncio.to_thread(encode, chunk.samples)

    def finish(self) -> bytes:
        return self._encoder.finish()


class Service:
    def __init__(self, tts: CosyVoice2, settings: Settings) -> None:
        self.tts, self.settings = tts, settings
        self.voices = ServedVoices(tts, settings.aliases)
        self.connections = 0
        self.waits = ClientWaits()
        self.draining = asyncio.Event()
        self.metrics = Metrics(tts.status, lambda: self.connections)
        folders = {"<model folder>": tts.model_dir, "<voice folder>": tts.voices.saved.folder}
        self._private = {str(path): label for label, path in folders.items()}

    def warm_up(self) -> None:
        """For a process that is only a server: find a bad alias now, and spare the first client the cold start."""
        # These warnings quote a request, and by default Python remembers each one that it has shown.
        warnings.simplefilter("always", CosyVoiceWarning)
        for name in self.settings.aliases.values():
            self.tts.voices.get(name)
        with closing(self.tts.stream("Hello.", seed=0)) as chunks:
            next(chunks, None)

    @property
    def engine_alive(self) -> bool:
        return self.tts.status().alive

    def problem(self, error: Exception, param: str | None = None) -> Problem:
        return from_error(error, engine_ready=self.tts.status().ready, private=self._private, param=param)

    @contextmanager
    def blaming(self, param: str) -> Iterator[None]:
        """Bad input found in this block is reported as a fault of the field `param`."""
        try:
            yield
        except Problem:
            raise
        except Exception as error:
            raise self.problem(error, param) from error

    def check_text(self, **fields: str | None) -> None:
        limit = self.settings.max_text_chars
        for param, text in fields.items():
            if text and len(text) > limit:
                message = f"{param} has {len(text)} characters, over the limit of {limit}."
                raise Problem(413, message, param=param, code="text_too_long")

    async def clone(self, recording: bytes, transcript: str | None, param: str, transcribe: bool = False) -> Voice:
        if len(recording) > self.settings.max_upload_bytes:
            message = f"{param} is over the limit of {self.settings.max_upload_mb:g} MiB."
            raise Problem(413, message, param=param, code="upload_too_large")
        with self.blaming(param):
            return await self.voices.cloned(recording, transcript, transcribe)

    async def voice_for(self, options: SpeechOptions) -> Voice:
        self.check_text(instructions=options.instructions, ref_text=options.ref_text)
        with self.blaming("language"):
            self.tts.frontend.text_normalize("", language=options.language)
        if options.ref_audio or options.ref_text:
            recording = await asyncio.to_thread(options.recording)
            return await self.clone(recording, options.ref_text, "ref_audio", options.transcribe)
        with self.blaming("voice"):
            return await self.voices.named(options.voice_name)

    def encoder(self, options: SpeechOptions) -> Encoder:
        with self.blaming("sample_rate"):
            return Encoder(options, self.tts.sample_rate)

    async def speak(
        self, text: str | AsyncIterable[str], voice: Voice, options: SpeechOptions
    ) -> AsyncGenerator[Chunk, None]:
        chunks = self.tts.astream(
            text,
            voice,
            instruction=options.instructions,
            speed=options.speed,
            seed=options.seed,
            language=options.language,
            duration=options.duration if isinstance(options, SpeechRequest) else None,
            paragraph_pause=options.paragraph_pause,
            verify=options.verify,
            timestamps=options.timestamps,
            interleave=isinstance(options, SessionConfig) and options.interleave,
        )
        with self.metrics.request("http" if isinstance(text, str) else "websocket") as note:
            async with aclosing(chunks):
                try:
                    async for chunk in chunks:
                        note(chunk)
                        yield chunk
                except BusyError:
                    self.waits.make_room(in_engine=True)  # for the retry
                    raise


def reset_on_close(scope: Scope, wanted: bool) -> None:
    """Have the connection end in a reset, however it ends, even if this process is killed."""
    if transport := scope.get("state", {}).get(TRANSPORT):
        linger = struct.pack("HH" if sys.platform == "win32" else "ii", wanted, 0)
        with suppress(OSError):  # it has ended already
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def cut_off(scope: Scope) -> None:
    """A plain close would keep the socket until its client had read all that was sent."""
    reset_on_close(scope, True)
    if transport := scope.get("state", {}).get(TRANSPORT):
        transport.abort()


async def _service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service


TheService = Annotated[Service, Depends(_service_of)]
