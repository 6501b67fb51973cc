"""Text to 16-bit samples at any rate, with the same errors from a model in this process and from a server."""

import asyncio
import json
import math
from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from cosyvoice.audio.encode import StreamEncoder
from cosyvoice.errors import BusyError, CosyVoiceError, EngineError, InputError

if TYPE_CHECKING:  # a server's client should not wait for torch to load
    from cosyvoice import CosyVoice2, CosyVoice3, Voice

Source: TypeAlias = "CosyVoice2 | CosyVoice3 | str"
AnyVoice: TypeAlias = "Voice | str | None"
Text = str | AsyncIterable[str]
Words = list[dict[str, Any]]  # the fields of each `TimedWord` of a sentence, which come after its audio
Speech = AsyncGenerator[bytes | Words, None]

_ROUTE = "/v1/audio/speech/stream"
_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
_ERRORS = {"rate_limit_error": BusyError, "server_error": EngineError}


@dataclass(frozen=True)
class Speaker:
    source: Source
    api_key: str | None = field(repr=False)
    voice: AnyVoice
    instruction: str | None
    speed: float
    seed: int | None
    language: str | None
    verify: bool
    timestamps: bool
    pronunciations: Mapping[str, str] | None
    volume: float
    max_buffer_delay_ms: float
    interleave: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            if not hasattr(self.source, "astream"):
                raise InputError(f"Give a loaded model or a server's URL, not a {type(self.source).__name__}.")
        elif urlsplit(self.source).scheme not in _SCHEMES:
            raise InputError(
                f"{self.source!r} is not a URL such as http://localhost:8000. Load a model with AutoModel."
            )
        elif not isinstance(self.voice, str | None):
            raise InputError("A server takes a voice by name. Save it there first, with POST /v1/audio/voices.")

    def speak(self, text: Text, sample_rate: int, connect_seconds: float = 10) -> Speech:
        """Closing the result stops the work."""
        if isinstance(self.source, str):
            return self._from_server(_socket_url(self.source), text, sample_rate, connect_seconds)
        return self._from_model(self.source, text, sample_rate)

    @property
    def _manner(self) -> dict[str, Any]:
        names = "speed", "seed", "language", "verify", "timestamps", "volume", "interleave", "max_buffer_delay_ms"
        return {name: getattr(self, name) for name in names} | {"pronunciations": dict(self.pronunciations or {})}

    async def _from_model(self, tts: "CosyVoice2 | CosyVoice3", text: Text, rate: int) -> Speech:
        encoder = None
        async with aclosing(tts.astream(text, self.voice, instruction=self.instruction, **self._manner)) as chunks:
            async for chunk in chunks:
                # One for each sentence, so that the resampler does not hold its end back.
                encoder = encoder or StreamEncoder("pcm", tts.sample_rate, rate)
                audio = encoder.encode(chunk.samples)
                if chunk.finish_reason:
                    audio, encoder = audio + encoder.finish(), None
                if audio:
                    yield audio
                if chunk.words:
                    yield [*map(asdict, chunk.words)]

    async def _from_server(self, url: str, text: Text, rate: int, seconds: float) -> Speech:
        """A connection for each utterance: nothing of an interrupted one can reach the next, and none goes stale."""
        config = {"voice": self.voice, "instructions": self.instruction, "sample_rate": rate, **self._manner}
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            # With a bounded queue, closing would wait behind audio that no one reads.
            socket = await connect(
                url, additional_headers=headers, open_timeout=seconds, close_timeout=1, max_size=None, max_queue=None
            )
        except InvalidStatus as refusal:
            raise _refused(refusal) from None
        except (OSError, WebSocketException) as error:
            raise EngineError(f"The speech server cannot be reached: {str(error) or 'it did not answer'}.") from error
        sender = _Sender(socket)
        sending = asyncio.create_task(sender.send(config, text))
        try:
            while True:
                if isinstance(frame := await socket.recv(), bytes):
                    yield frame
                elif (message := json.loads(frame))["type"] == "error":
                    raise _error(message["error"])
                elif message["type"] == "input.taken":
                    sender.note_taken(message["characters"])
                elif message.get("words"):
                    yield message["words"]
                elif message["type"] == "session.done":
                    await sending  # raises what the text did, as a model in this process does
                    return
        except ConnectionClosed as error:
            raise EngineError(f"The connection to the speech server broke: {error}.") from error
        finally:
            sending.cancel()
            await asyncio.gather(sending, socket.close(), return_exceptions=True)


def _socket_url(server: str) -> str:
    parts = urlsplit(server)
    prefix = parts.path.rstrip("/").removesuffix(_ROUTE).removesuffix("/v1")
    return parts._replace(scheme=_SCHEMES[parts.scheme], path=prefix + _ROUTE).geturl()


class _Sender:
    """Keeps no more text waiting on the server than the server allows."""

    def __init__(self, socket: ClientConnection) -> None:
        assert socket.response
        self._socket, self._limit = socket, float(socket.response.headers.get("x-max-text-chars", math.inf))
        self._sent = self._taken = 0
        self._has_room = asyncio.Event()

    def note_taken(self, characters: int) -> None:
        self._taken = characters
        self._has_room.set()

    async def send(self, config: dict[str, Any], text: Text) -> None:
        await self._tell("session.config", **config, report_progress=True)
        try:
            if isinstance(text, str):
                await self._add(text)
            else:
                async for piece in text:
                    await self._add(piece)
        except Exception:  # but not a cancellation, after which nothing more should be spoken
            await self._tell("input.done")
            raise
        await self._tell("input.done")

    async def _add(self, text: str) -> None:
        while text:
            if size := int(min(self._taken + self._limit - self._sent, len(text))):
                self._sent += size
                await self._tell("input.text", text=text[:size])
                text = text[size:]
            else:
                self._has_room.clear()
                await self._has_room.wait()

    async def _tell(self, kind: str, **fields: Any) -> None:
        await self._socket.send(json.dumps({"type": kind, **fields}))


def _error(fields: dict[str, str]) -> CosyVoiceError:
    return _ERRORS.get(fields["type"], InputError)(fields["message"])


def _refused(refusal: InvalidStatus) -> CosyVoiceError:
    try:
        return _error(json.loads(refusal.response.body)["error"])
    except (ValueError, LookupError, TypeError):  # a proxy's answer, say
        return EngineError(f"The speech server refused the connection with status {refusal.response.status_code}.")
