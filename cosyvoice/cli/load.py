"""A load of concurrent clients on the library or a server, and what each of them heard when."""

import asyncio
import http.client
import itertools
import json
import random
import re
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

import psutil

from cosyvoice._concurrency import off_loop, start_thread, together
from cosyvoice.errors import BusyError, EngineError, InputError

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2

OK, BUSY, UNREACHABLE, BROKEN = "200", "429", "unreachable", "broken"
_PCM_BYTES_PER_SECOND = 24_000 * 2
_SILENCE_SECONDS = 300  # after which a server is given up on
_METRICS_SECONDS = 10
_RESIDENT_MEMORY = re.compile(r"^process_resident_memory_bytes (\S+)$", re.MULTILINE)
_BUSY_SECONDS = re.compile(r'^cosyvoice_busy_seconds_total\{stage="(\w+)"\} (\S+)$', re.MULTILINE)
_PAUSE_AFTER_FAILURE_SECONDS = 1.0  # the server's Retry-After
_MEMORY_EVERY_SECONDS = 1.0
# Past the first chunk: those go before other work, so a run would measure little else.
_HANG_UP_AFTER_SECONDS = 1.0
_JOINING_SHARE = 0.4  # of a run, over which listeners arrive


class Failure(Exception):
    """`status` is an HTTP status, UNREACHABLE if none came, or BROKEN if the audio was cut off."""

    def __init__(self, status: str, reason: object) -> None:
        super().__init__(f"{status}: {reason}")
        self.status = status


class Target(Protocol):
    """What is measured. It gives a stream as the durations of its pieces."""

    def stream(self, text: str, voice: str, seed: int) -> AsyncGenerator[float, None]:
        """Closing the generator hangs up."""

    def memory_bytes(self) -> float | None: ...

    def busy_seconds(self) -> Mapping[str, float]:
        """By stage, since the model was loaded."""


class Library:
    """Errors count under the status that a server would have given."""

    def __init__(self, tts: "CosyVoice2") -> None:
        self._tts = tts

    def keep_busy(self, texts: Sequence[str], voice: str) -> None:
        """Have these spoken again and again, until the model is closed."""

        def speak() -> None:
            while True:
                self._tts.speak_many(texts, voice)

        work = start_thread(speak, "cosyvoice-bench")
        while not self._tts.status().open_requests:
            if wait([work], 0.01).done:
                work.result()

    async def stream(self, text: str, voice: str, seed: int) -> AsyncGenerator[float, None]:
        try:
            async with aclosing(self._tts.astream(text, voice, seed=seed)) as chunks:
                async for chunk in chunks:
                    if chunk.duration:
                        yield chunk.duration
        except BusyError as error:
            raise Failure(BUSY, error) from error
        except InputError as error:
            raise Failure("400", error) from error
        except EngineError as error:
            raise Failure("500", error) from error

    def memory_bytes(self) -> float | None:
        return psutil.Process().memory_info().rss

    def busy_seconds(self) -> Mapping[str, float]:
        return self._tts.status().busy_seconds


class Remote:
    """Asks on a new connection each time."""

    format = "pcm"

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise InputError(f"{url!r} is not a URL: {error}.") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise InputError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
        self._connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._port = self._port or self._connection.default_port
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def stream(self, text: str, voice: str, seed: int) -> AsyncGenerator[float, None]:
        fields = {"model": "tts-1", "input": text, "voice": voice, "seed": seed, "response_format": self.format}
        pieces = self._post(json.dumps(fields).encode())
        while (seconds := await off_loop(partial(next, pieces, None))) is not None:
            try:
                yield seconds
            except GeneratorExit:
                pieces.close()
                raise

    def _post(self, body: bytes) -> Generator[float, None, None]:
        headers, failure = {"Content-Type": "application/json", **self._headers}, UNREACHABLE
        try:
            with closing(self._connection(self._host, self._port, timeout=_SILENCE_SECONDS)) as connection:
                connection.request("POST", f"{self._root}/v1/audio/speech", body, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise Failure(str(response.status), _message(response))
                    failure = BROKEN
                    yield from self.durations(response)
        except (OSError, http.client.HTTPException) as error:
            raise Failure(failure, error) from error

    def durations(self, response: http.client.HTTPResponse) -> Generator[float, None, None]:
        while audio := response.read1(1 << 20):
            yield len(audio) / _PCM_BYTES_PER_SECOND

    def memory_bytes(self) -> float | None:
        found = _RESIDENT_MEMORY.search(self._metrics())
        return float(found[1]) if found else None

    def busy_seconds(self) -> Mapping[str, float]:
        return {stage: float(seconds) for stage, seconds in _BUSY_SECONDS.findall(self._metrics())}

    def _metrics(self) -> str:
        connection = self._connection(self._host, self._port, timeout=_METRICS_SECONDS)
        with suppress(OSError, http.client.HTTPException, ValueError), closing(connection):
            connection.request("GET", f"{self._root}/metrics", headers=self._headers)
            return connection.getresponse().read().decode()
        return ""


def _message(response: http.client.HTTPResponse) -> str:
    try:
        return json.loads(response.read(1 << 16))["error"]["message"]
    except (ValueError, KeyError, TypeError):
        return response.reason


@dataclass(frozen=True)
class Plan:
    """No request starts past either bound; those in progress finish."""

    streams: int
    texts: Sequence[str]
    requests: float
    seconds: float
    voices: Sequence[str] = ("default",)
    disconnect: float = 0  # the share of clients that hang up in mid-stream
    listen: bool = False  # a client plays its audio before it asks again; `seconds` must be finite


@dataclass
class Trial:
    """One request. Each arrival is (seconds since the request, seconds of audio)."""

    arrivals: list[tuple[float, float]] = field(default_factory=list)
    status: str = OK
    hung_up: bool = False


@dataclass(frozen=True)
class Run:
    streams: int
    seconds: float
    trials: list[Trial]
    memory_bytes: list[float]
    busy_seconds: dict[str, float]  # by stage


def run_load(target: Target, plan: Plan) -> Run:
    """Each client asks for one stream after another."""
    memory, busy_before, started = [target.memory_bytes()], target.busy_seconds(), time.perf_counter()

    async def watched() -> tuple[list[Trial], float]:
        clients = asyncio.create_task(_clients(target, plan, started))
        while not clients.done():
            await asyncio.wait([clients], timeout=_MEMORY_EVERY_SECONDS)
            memory.append(await off_loop(target.memory_bytes))
        return clients.result()

    trials, seconds = asyncio.run(watched())
    busy = {stage: total - busy_before[stage] for stage, total in target.busy_seconds().items() if stage in busy_before}
    return Run(plan.streams, seconds, trials, [size for size in memory if size is not None], busy)


async def _clients(target: Target, plan: Plan, started: float) -> tuple[list[Trial], float]:
    trials, numbers, draw, end = list[Trial](), itertools.count(), random.Random(plan.streams), started + plan.seconds

    async def client(hangs_up: bool) -> None:
        if plan.listen:
            await asyncio.sleep(draw.random() * _JOINING_SHARE * plan.seconds)
        while (asked := time.perf_counter()) < end and (number := next(numbers)) < plan.requests:
            text, voice = plan.texts[number % len(plan.texts)], draw.choice(plan.voices)
            trials.append(trial := await _trial(target.stream(text, voice, number), hangs_up))
            if trial.status != OK:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
            elif plan.listen and trial.arrivals:
                playing = sum(gaps(trial.arrivals)) + sum(seconds for _, seconds in trial.arrivals)
                await asyncio.sleep(min(asked + trial.arrivals[0][0] + playing, end) - time.perf_counter())

    leaving = int(plan.disconnect * plan.streams + 0.5)
    await together(*(client(index < leaving) for index in range(plan.streams)))
    return trials, time.perf_counter() - started


async def _trial(pieces: AsyncGenerator[float, None], hangs_up: bool) -> Trial:
    trial, started = Trial(), time.perf_counter()
    try:
        async with aclosing(pieces):
            async for seconds in pieces:
                trial.arrivals.append((time.perf_counter() - started, seconds))
                if hangs_up and sum(length for _, length in trial.arrivals) >= _HANG_UP_AFTER_SECONDS:
                    trial.hung_up = True
                    break
    except Failure as failure:
        trial.status = failure.status
    return trial


def gaps(arrivals: Sequence[tuple[float, float]]) -> list[float]:
    """The silences that a client hears who starts at the first audio, and resumes as soon as more comes."""
    found, dry_at = [], arrivals[0][0] if arrivals else 0.0
    for at, seconds in arrivals:
        if at > dry_at:
            found.append(at - dry_at)
        dry_at = max(dry_at, at) + seconds
    return found
