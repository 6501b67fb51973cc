"""What every route shares: the model and its voices, behind calls that keep blocking work off the event loop."""

import asyncio
import gc
import hashlib
import logging
import sys
import time
import traceback
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends
from starlette.requests import HTTPConnection

from cosyvoice import Chunk, CosyVoice2, InputError, Voice
from cosyvoice.errors import BusyError, CosyVoiceWarning, ModelError
from cosyvoice.server.gate import Clients
from cosyvoice.server.metrics import Metrics
from cosyvoice.server.protocol import (
    DEFAULT_VOICE,
    NO_CONFIG,
    Problem,
    SessionConfig,
    SpeechOptions,
    SpeechRequest,
    parse_json,
)
from cosyvoice.server.request_log import Record, current_record
from cosyvoice.server.settings import Settings

logger = logging.getLogger(__name__)

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_SPARE_CONNECTIONS = 128  # for WebSockets between their utterances, and for uploads
_CLONES_AT_ONCE = 2
_CLONES_KEPT = 32
_LARGE_UPLOAD = 1 << 20  # bytes or characters; reading fewer takes a few milliseconds
_REST_PER_SECOND_OF_WORK = 4
# These come from the system or from a network, which sees no text. A KeyError or a ValueError quotes its value.
_LOGGED_IN_FULL = (OSError, MemoryError, RuntimeError, ModelError)

T = TypeVar("T")


class BulkWork:
    """Work of which a client can ask for any amount at once, so that it would crowd out everyone else's.

    It runs a piece at a time. While others are being served it rests between pieces, since a thread alone would not
    do: it would hold the GIL, which the event loop and the engine need.
    """

    def __init__(self, clients: Clients) -> None:
        self._clients, self._turn, self._rested_at = clients, asyncio.Lock(), 0.0

    async def run(self, work: Callable[[], T]) -> T:
        async with self._turn:
            if self._clients.count > 1:
                await asyncio.sleep(self._rested_at - time.monotonic())
            began = time.monotonic()
            try:
                return await asyncio.to_thread(work)
            finally:
                ended = time.monotonic()
                self._rested_at = ended + _REST_PER_SECOND_OF_WORK * (ended - began)


class ServedVoices:
    def __init__(self, tts: CosyVoice2, aliases: Mapping[str, str]) -> None:
        self._tts, self._voices, self._aliases = tts, tts.voices, aliases
        # Pools of their own, so that uploads delay no stream, and Whisper's long work delays no plain clone.
        self._cloning = ThreadPoolExecutor(_CLONES_AT_ONCE, "cosyvoice-clone")
        self._transcribing = ThreadPoolExecutor(_CLONES_AT_ONCE, "cosyvoice-transcribe")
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
            pool = self._transcribing if transcribe else self._cloning
            voice = await asyncio.wrap_future(
                pool.submit(self._tts.clone, recording, transcript, transcribe=transcribe)
            )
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
        for pool in (self._transcribing, self._cloning):
            pool.shutdown(cancel_futures=True)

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
        except InputError as error:
            if error.code == "voice_name_invalid":
                raise Problem(400, str(error), param="name", code=error.code) from None
            if error.code != "voice_exists":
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
        self.clients = Clients(settings.max_connections or tts.max_requests + _SPARE_CONNECTIONS)
        self.silences, self._uploads = BulkWork(self.clients), BulkWork(self.clients)
        self.metrics = Metrics(tts.status, lambda: self.clients.count)
        folders = {"<model folder>": tts.model_dir, "<voice folder>": tts.voices.saved.folder}
        self._private = {str(path): label for label, path in folders.items()}

    def warm_up(self) -> None:
        """For a process that is only a server: find a bad alias now, and spare the first client the cold start."""
        for name in self.settings.aliases.values():
            self.tts.voices.get(name)
        with closing(self.tts.stream("Hello.", seed=0)) as chunks:
            next(chunks, None)
        _exempt_imports_from_collection()
        # Warnings about a client's text or recording are not the operator's business. Those about the engine are.
        warnings.simplefilter("ignore", CosyVoiceWarning)
        warnings.filterwarnings("default", category=CosyVoiceWarning, module=r"cosyvoice\.(engine|llm|runners)\.")

    @property
    def engine_alive(self) -> bool:
        return self.tts.status().alive

    def report(self, record: Record) -> None:
        self.metrics.count(record)
        if self.settings.request_log != "off":
            record.log(as_json=self.settings.request_log == "json")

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
            return Problem(400, message, param=param, code=error.code or "invalid_value")
        logger.error("A request failed. Its id is %s.\n%s", current_record.get().id, _traceback_without_text(error))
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

    async def parse(self, document: str | bytes) -> Any:
        return await self.read_upload(len(document), partial(parse_json, document, self.settings))

    async def read_upload(self, size: int, read: Callable[[], T]) -> T:
        return read() if size < _LARGE_UPLOAD else await self._uploads.run(read)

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
            recording = await self.read_upload(len(options.ref_audio or ""), options.recording)
            return await self.clone(recording, options.ref_text, "ref_audio", options.transcribe)
        with self.blaming("voice"):
            return await self.voices.named(options.voice_name)

    async def speak(
        self, text: str | AsyncIterable[str], voice: Voice, options: SpeechOptions
    ) -> AsyncGenerator[Chunk, None]:
        record, session = current_record.get(), options if isinstance(options, SessionConfig) else NO_CONFIG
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
            pronunciations=options.pronunciations,
            volume=options.volume,
            interleave=session.interleave,
            max_buffer_delay_ms=session.max_buffer_delay_ms,
        )
        with self.metrics.request("http" if isinstance(text, str) else "websocket") as note:
            async with aclosing(chunks):
                try:
                    async for chunk in chunks:
                        note(chunk)
                        record.note(chunk, session.interleave)
                        if chunk.finish_reason == "length":
                            logger.warning("Request %s had a segment cut at the length limit.", record.id)
                        elif chunk.differences:
                            logger.warning("Request %s had a segment that failed verify.", record.id)
                        yield chunk
                except BusyError:
                    self.clients.drop_longest_stalled(in_engine=True)  # for the retry
                    raise


def _exempt_imports_from_collection() -> None:
    """A full collection walks all that torch and Whisper have imported, and stops every thread for as long."""
    modules = 0

    def freeze_after_imports(phase: str, details: dict[str, int]) -> None:
        nonlocal modules
        if phase == "stop" and details["generation"] == 2 and len(sys.modules) > modules:
            modules = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_after_imports)  # Whisper is imported at its first use
    gc.collect()


def _traceback_without_text(error: BaseException) -> str:
    """Every cause's frames and type, but no message that may quote a request."""
    chain = [error]
    while (cause := chain[0].__cause__ or chain[0].__context__) and cause not in chain:
        chain.insert(0, cause)
    lines, may_quote = [], False
    for one in chain:
        may_quote = may_quote or not isinstance(one, _LOGGED_IN_FULL)  # a wrapper repeats its cause's message
        lines += traceback.format_tb(one.__traceback__)
        lines += [f"{note}\n" for note in getattr(one, "__notes__", ())]  # the engine keeps a worker's frames there
        lines.append(f"{type(one).__name__}: {'(its message may quote the request)' if may_quote else one}\n")
    return "".join(lines).rstrip()


async def _service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service


TheService = Annotated[Service, Depends(_service_of)]
