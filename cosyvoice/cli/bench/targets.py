"""What is measured: the library in this process, or a server. Both give a stream as the durations of its pieces."""

import http.client
import json
import re
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

import psutil

from cosyvoice._concurrency import start_thread
from cosyvoice.errors import BusyError, EngineError, InputError

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2, Voice

OK, BUSY, UNREACHABLE, BROKEN = "200", "429", "unreachable", "broken"
_PCM_BYTES_PER_SECOND = 24_000 * 2
_SILENCE_SECONDS = 300  # after which a server is given up on
_METRICS_SECONDS = 10
_RESIDENT_MEMORY = re.compile(r"^process_resident_memory_bytes (\S+)$", re.MULTILINE)
_BUSY_SECONDS = re.compile(r'^cosyvoice_busy_seconds_total\{stage="(\w+)"\} (\S+)$', re.MULTILINE)


class Failure(Exception):
    """`status` is an HTTP status, UNREACHABLE if none came, or BROKEN if the audio was cut off."""

    def __init__(self, status: str, reason: object) -> None:
        super().__init__(f"{status}: {reason}")
        self.status = status


class Target(Protocol):
    def stream(self, text: str, seed: int) -> Generator[float, None, None]:
        """Closing the generator hangs up."""

    def memory_bytes(self) -> float | None: ...

    def busy_seconds(self) -> Mapping[str, float]:
        """By stage, since the model was loaded."""


class Library:
    """Errors count under the status that a server would have given."""

    def __init__(self, tts: "CosyVoice2", voice: "Voice | str") -> None:
        self._tts, self._voice = tts, voice

    def keep_busy(self, texts: Sequence[str]) -> None:
        """Have these spoken again and again, until the model is closed."""

        def speak() -> None:
            while True:
                self._tts.speak_many(texts, self._voice)

        work = start_thread(speak, "cosyvoice-bench")
        while not self._tts.status().open_requests:
            if wait([work], 0.01).done:
                work.result()

    def stream(self, text: str, seed: int) -> Generator[float, None, None]:
        try:
            with closing(self._tts.stream(text, self._voice, seed=seed)) as chunks:
                yield from (chunk.duration for chunk in chunks if chunk.duration)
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
    """Asks for pcm, on a new connection each time."""

    def __init__(self, url: str, voice: str, api_key: str | None) -> None:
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
        self._voice = voice
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def stream(self, text: str, seed: int) -> Generator[float, None, None]:
        fields = {"model": "tts-1", "input": text, "voice": self._voice, "seed": seed, "response_format": "pcm"}
        headers, failure = {"Content-Type": "application/json", **self._headers}, UNREACHABLE
        try:
            with closing(self._connection(self._host, self._port, timeout=_SILENCE_SECONDS)) as connection:
                connection.request("POST", f"{self._root}/v1/audio/speech", json.dumps(fields).encode(), headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise Failure(str(response.status), _message(response))
                    failure = BROKEN
                    while audio := response.read1(1 << 20):
                        yield len(audio) / _PCM_BYTES_PER_SECOND
        except (OSError, http.client.HTTPException) as error:
            raise Failure(failure, error) from error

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
