"""What every route shares: the model and its voices, behind calls that keep blocking work off the event loop."""

import asyncio
import hashlib
import logging
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from cosyvoice import Chunk, CosyVoice2, InputError, Voice
from cosyvoice.errors import BusyError, CosyVoiceWarning
from cosyvoice.server.gate import Clients
from cosyvoice.server.metrics import Metrics
from cosyvoice.server.protocol import DEFAULT_VOICE, Problem, SessionConfig, SpeechOptions, SpeechRequest, request_id
from cosyvoice.server.settings import Settings

logger = logging.getLogger(__name__)

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_CLONES_AT_ONCE = 2
_CLONES_KEPT = 32


class ServedVoices:
    def __init__(self, tts: CosyVoice2, aliases: Mapping[str, str]) -> None:
        self._tts, self._voices, self._aliases = tts, tts.voices, aliases
        # A pool of its own, so that a burst of uploads delays no stream.
        self._cloning = ThreadPoolExecutor(_CLONES_AT_ONCE, "cosyvoice-clone")
        self._clones: dict[tuple[bytes, str | None, bool], Voice] = {}  # least recently used first

    async def listing(self) -> dict[str, bool]:
        """Each name, and whether it is built in."""
        return await asyncio.to_thread(
            lambda: {name: self._is_built_in(name) for name in [*self._voices.list(), *self._aliases]}
        )

    async def named(self, name: str) -> Voice:
        return await asyncio.to_thread(self._find, name)

    async def cloned(self, recording: bytes, transcript: str | None, transcribe: bool) -> Voice:
        """Remembered, because many clients send the same recording with every sentence."""
        key = (await asyncio.to_thread(hashlib.sha256, recording)).digest(), transcript, transcribe
        voice = self._clones.pop(key, None)
        if voice is None:
            cloning = self._cloning.submit(self._tts.clone, recording, transcript, transcribe=transcribe)
            voice = await asyncio.wrap_future(cloning)
        self._clones[key] = voice
        if len(self._clones) > _CLONES_KEPT:
            del self._clones[next(iter(self._clones))]
        return voice

    async def save(self, name: str, voice: Voice) -> None:
        await asyncio.to_thread(self._save, name, voice)

    async def delete(self, name: str) -> None:
        await asyncio.to_thread(self._delete, name)
        self._clones.clear()  # a deleted voice should not linger

    def close(self) -> None:
        self._cloning.shutdown(cancel_futures=True)

    def _exists(self, name: str) -> bool:
        return name in self._tts.frontend.spk2info or name in self._voices.saved

    def _is_built_in(self, name: str) -> bool:
        """Whether it comes from the model, the package or a flag, so that no client can delete it."""
        return name in self._aliases or name in self._tts.frontend.spk2info or name not in self._voices.saved

    def _find(self, name: str) -> Voice:
        name = self._aliases.get(name, name)
        return self._voices.get(DEFAULT_VOICE if name in OPENAI_VOICES and not self._exists(name) else name)

    def _save(self, name: str, voice: Voice) -> None:
        try:
            if name not in self._aliases:
                return self._voices.add(name, voice)
        except InputError:
            if not self._exists(name):  # asked only now, since another request or process may have just saved it
                raise
        remedy = "Choose another name" if self._is_built_in(name) else "Choose another name, or delete it first"
        message = f"A voice named {name!r} exists. {remedy}."
        raise Problem(409, message, param="name", code="voice_exists")

    def _delete(self, name: str) -> None:
        try:
            self._voices.remove(name)
        except InputError:
            if self._exists(name):
                raise
            message = f"There is no saved voice named {name!r}."
            raise Problem(404, message, param="name", code="voice_not_found") from None


class Service:
    def __init__(self, tts: CosyVoice2, settings: Settings) -> None:
        self.tts, self.settings = tts, settings
        self.voices = ServedVoices(tts, settings.aliases)
        self.clients = Clients()
        self.metrics = Metrics(tts.status, lambda: self.clients.count)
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
        """What a client is told of a failure."""
        if isinstance(error, Problem):
            return error
        if isinstance(error, BusyError):
            return Problem(429, "The queue is full. Try again shortly.", code="queue_full")
        if isinstance(error, InputError) and not isinstance(error.__cause__, OSError):  # a disk's fault is the server's
            message = str(error)
            for folder in sorted(self._private, key=len, reverse=True):
                message = message.replace(folder, self._private[folder])
            return Problem(400, message, param=param, code="invalid_value")
        logger.error("A request failed. Its id is %s.", request_id.get(), exc_info=error)
        if self.tts.status().ready:
            return Problem(500, "The request failed. The server's log has the reason.", code="internal_error")
        return Problem(503, "The engine has stopped. The server's log has the reason.", code="engine_stopped")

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
                    self.clients.drop_longest_stalled(in_engine=True)  # for the retry
                    raise


async def _service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service


TheService = Annotated[Service, Depends(_service_of)]
