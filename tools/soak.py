"""Many mixed requests to the library and the server, with too small a cache; some are slow, abandoned or bad.

    python -m tools.soak [--requests 10000] [--at-once 8] [--vllm] [--as-card]

It runs a tiny seeded model. Every request's audio is compared with what the same request gave alone. The exit status
is 1 after a hang, wrong audio, an unexpected error, or memory that rises over the second half. With --vllm, the LM
runs there, and is killed twice in the first half. With --as-card, it pads, schedules and admits as on a GPU.
"""

import argparse
import asyncio
import base64
import gc
import json
import random
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np
import psutil
from websockets.asyncio.client import connect

from cosyvoice import CosyVoice2, CosyVoiceWarning, InputError
from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from cosyvoice.audio.decode import read_audio
from cosyvoice.engine import admission
from cosyvoice.models.registry import open_folder
from cosyvoice.runners import RunnerOptions
from cosyvoice.runners.device import trim_heap
from cosyvoice.server.process import Server, bind
from cosyvoice.server.service import Service
from cosyvoice.server.settings import Settings
from tools import soak_model

HANG_SECONDS = 600  # longer than a restart of vLLM
SAME_AUDIO_DB = 25  # another request's audio measures about -3
ALLOWED_RISE = 1000  # bytes a request
ROUNDS = 40  # memory is read after each, with nothing under way
CACHE_PAGES, CARD_PAGES = 6, 16  # a card admits only the streams that it expects to fit
FLOW_STEPS = 3  # so that requests join and leave between them
SHORT_TEXTS = ["Yes.", "No.", "Hello.", "Two.", "Thank you.", "No. Yes.", "The next train leaves in ten minutes."]
LONG_TEXT = "The next train leaves from platform nine in about twenty minutes. " * 7
LONG_SHARE = 0.005
WAYS = {"speak": 2, "many": 1, "stream": 4, "sentences": 2, "interleaved": 2, "http": 3, "sse": 1, "websocket": 3}
READERS = {"completed": 10, "read slowly": 2, "left after a chunk": 3, "vanished": 3, "bad input refused": 2}
BAD_ARGUMENTS: list[dict[str, Any]] = [
    {"voice": "nobody"},
    {"speed": 0},
    {"language": "??"},
    {"instruction": "x " * 9000},
]

Pieces = AsyncGenerator[np.ndarray, None]


class RefusedError(Exception):
    """The server's answer to bad input."""


@dataclass
class Job:
    text: str
    arguments: dict[str, Any]
    alone: dict[str, np.ndarray] = field(default_factory=dict)  # by the library's way


class Clients:
    """Each way of asking for speech, as a generator of its pieces."""

    def __init__(self, tts: CosyVoice2, address: str) -> None:
        self._tts, self._address = tts, address
        self.session = httpx.AsyncClient(base_url=f"http://{address}", timeout=None, trust_env=False)

    async def speak(self, text: str, **arguments: Any) -> Pieces:
        yield (await asyncio.to_thread(self._tts.speak, text, **arguments)).samples

    async def many(self, text: str, **arguments: Any) -> Pieces:
        first, second = await asyncio.to_thread(self._tts.speak_many, [text, text], **arguments)
        yield first.samples if is_same_audio(second.samples, first.samples) else first.samples[:0]

    async def stream(self, text: str | AsyncIterator[str], **arguments: Any) -> Pieces:
        async with aclosing(self._tts.astream(text, **arguments)) as chunks:
            async for chunk in chunks:
                yield chunk.samples

    def sentences(self, text: str, **arguments: Any) -> Pieces:
        return self.stream(arriving(text), **arguments)

    def interleaved(self, text: str, **arguments: Any) -> Pieces:
        # Until a whole group of text has come, the model may stop, and this one would.
        return self.stream(arriving(f"{text} Thank you."), interleave=True, **arguments)

    async def http(self, text: str, stream_format: str = "audio", **arguments: Any) -> Pieces:
        body = {"input": text, "stream_format": stream_format, **as_fields(arguments)}
        async with self.session.stream("POST", "/v1/audio/speech", json=body) as reply:
            if reply.status_code in (400, 413):
                raise RefusedError
            reply.raise_for_status()
            if stream_format == "audio":
                async for pcm in reply.aiter_bytes(9600):
                    yield samples_of(pcm)
                return
            async for line in reply.aiter_lines():
                if line and (event := json.loads(line.removeprefix("data: ")))["type"] != "speech.audio.done":
                    yield samples_of(base64.b64decode(event["audio"]))

    def sse(self, text: str, **arguments: Any) -> Pieces:
        return self.http(text, "sse", **arguments)

    async def websocket(self, text: str, **arguments: Any) -> Pieces:
        socket = await connect(f"ws://{self._address}/v1/audio/speech/stream", proxy=None, open_timeout=None)
        try:
            await socket.send(json.dumps({"type": "session.config", **as_fields(arguments)}))
            async for piece in arriving(text):
                await socket.send(json.dumps({"type": "input.text", "text": piece}))
            await socket.send(json.dumps({"type": "session.close"}))
            async for frame in socket:
                if isinstance(frame, bytes):
                    yield samples_of(frame)
                elif error := json.loads(frame).get("error"):
                    raise RefusedError if error["type"] == "invalid_request_error" else RuntimeError(error["message"])
        finally:
            socket.transport.abort()


LIBRARY_WAY = {"many": "speak", "http": "stream", "sse": "stream", "websocket": "sentences"}


async def arriving(text: str) -> AsyncIterator[str]:
    for start in range(0, len(text), 3):
        await asyncio.sleep(0.001)
        yield text[start : start + 3]


def as_fields(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"response_format": "pcm", "instructions": arguments.get("instruction"), **arguments}


def samples_of(pcm: bytes) -> np.ndarray:
    return np.frombuffer(pcm, "<i2") / 32768


def is_same_audio(audio: np.ndarray, expected: np.ndarray) -> bool:
    if audio.shape != expected.shape or not len(audio):
        return False
    rounding = len(audio) / 32768**2  # to 16 bits, which is all there is to a silent first chunk
    return bool(np.sum((audio - expected) ** 2) <= np.sum(expected**2) / 10 ** (SAME_AUDIO_DB / 10) + rounding)


def rise_over_second_half(memory: Sequence[tuple[int, int]]) -> float:
    """Bytes a request, from (requests so far, bytes): the median slope, which no single reading can hide or fake."""
    half = [reading for reading in memory if reading[0] >= memory[-1][0] / 2]
    return median((later - earlier) / (end - start) for (start, earlier), (end, later) in combinations(half, 2))


async def read(pieces: Pieces, most: int | None = None, pause: float = 0) -> np.ndarray:
    parts = [np.zeros(0)]
    async with aclosing(pieces):
        async for part in pieces:
            parts.append(part)
            if len(parts) - 1 == most:
                break
            await asyncio.sleep(pause)
    return np.concatenate(parts)


async def one_request(clients: Clients, job: Job, way: str, reader: str, choose: random.Random) -> str:
    """Return what became of it. Capitals mark a fault."""
    ask: Callable[..., Pieces] = getattr(clients, way)
    if reader == "bad input refused":
        try:
            await read(ask(job.text, **job.arguments | choose.choice(BAD_ARGUMENTS)))
        except (InputError, RefusedError):
            return reader
        return "BAD INPUT ACCEPTED"
    pieces, expected = ask(job.text, **job.arguments), job.alone[LIBRARY_WAY.get(way, way)]
    if reader == "vanished":
        task = asyncio.create_task(read(pieces))
        await asyncio.sleep(choose.uniform(0, 0.1))
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return reader
    leaves = reader == "left after a chunk"
    audio = await read(pieces, 1 if leaves else None, pause=0.05 * (reader == "read slowly"))
    return (
        reader
        if is_same_audio(audio, expected[: len(audio)] if leaves else expected)
        else f"WRONG AUDIO BY {way.upper()}"
    )


async def make_jobs(tts: CosyVoice2, clients: Clients) -> list[Job]:
    """The last is the long one."""
    clip = read_audio(DEFAULT_VOICE_AUDIO)
    tts.voices.add("bare", tts.voices.get("default").speaker_only())
    for name, seconds in {"short": 0.5, "longer": 1.2}.items():
        tts.voices.add(name, tts.clone((clip.samples[clip.rate :][: int(seconds * clip.rate)], clip.rate)))
    voices = ["bare", "short", "bare", "longer", "bare"]
    jobs = [
        Job(text, {"voice": voices[number % 5], "seed": number // 7, "speed": 1.5 if number % 6 == 3 else 1})
        for number, text in enumerate([*SHORT_TEXTS * 3, LONG_TEXT])
    ]
    for job in jobs:
        for way in WAYS.keys() - LIBRARY_WAY.keys():
            job.alone[way] = await read(getattr(clients, way)(job.text, **job.arguments))
    if any(
        is_same_audio(one.alone[way], other.alone[way]) for one, other in combinations(jobs, 2) for way in one.alone
    ):
        raise RuntimeError("Two jobs sound alike, so a mix-up would go unnoticed.")
    return jobs


async def settled_bytes(tts: CosyVoice2, service: Service) -> int:
    """Of this process and vLLM's. Whatever is still open by now was never let go."""
    async with asyncio.timeout(HANG_SECONDS):
        while service.clients.count or (status := tts.status()).open_requests or status.queued_jobs or not status.ready:
            await asyncio.sleep(0.05)
    gc.collect()
    trim_heap()
    return sum(one.memory_info().rss for one in [psutil.Process(), *psutil.Process().children(recursive=True)])


async def soak(tts: CosyVoice2, service: Service, address: str, args: argparse.Namespace) -> dict[str, Any]:
    clients, outcomes, ways, memory = Clients(tts, address), Counter[str](), Counter[str](), []
    *jobs, long_job = await make_jobs(tts, clients)
    doomed = {args.requests // 8, args.requests // 4} if args.vllm else set()
    kills = 0

    async def client(numbers: Iterator[int]) -> None:
        nonlocal kills
        for number in numbers:
            if number in doomed:
                psutil.Process(tts._engine.parts.lm._process.core_pids[0]).kill()
                kills += 1
            choose, kills_before = random.Random(number), kills - (number in doomed)
            job = long_job if choose.random() < LONG_SHARE else choose.choice(jobs)
            way, reader = (choose.choices([*shares], [*shares.values()])[0] for shares in (WAYS, READERS))
            ways.update([way, *["long text"] * (job is long_job)])
            try:
                outcomes[await asyncio.wait_for(one_request(clients, job, way, reader, choose), HANG_SECONDS)] += 1
            except TimeoutError:
                outcomes["HUNG"] += 1
            except Exception as error:
                outcomes["failed with vLLM" if kills > kills_before else f"UNEXPECTED: {error!r}".upper()] += 1

    start, recomputed = time.monotonic(), tts.status().recomputed_seconds
    async with clients.session:
        for first, end in pairwise(args.requests * part // ROUNDS for part in range(ROUNDS + 1)):
            numbers = iter(range(first, end))
            await asyncio.gather(*(client(numbers) for _ in range(args.at_once)))
            memory.append((end, await settled_bytes(tts, service)))
            print(
                f"{end} requests, {time.process_time():.0f} s of CPU, {memory[-1][1] / 1e6:.1f} MB, {dict(outcomes)}",
                file=sys.stderr,
            )
    if (rise := rise_over_second_half(memory)) > ALLOWED_RISE:
        outcomes["MEMORY RISES"] += 1
    if not (recomputed := tts.status().recomputed_seconds - recomputed):
        outcomes["THE CACHE NEVER RAN SHORT"] += 1
    return {
        "outcomes": dict(outcomes),
        "ways": dict(ways),
        "seconds": round(time.monotonic() - start),
        "recomputed_seconds": round(recomputed),
        "mb_at_half_and_end": [round(memory[index][1] / 1e6, 1) for index in (ROUNDS // 2 - 1, -1)],
        "rise_in_bytes_a_request": round(rise),
    }


@contextmanager
def serving(service: Service) -> Iterator[str]:
    server = Server(service)
    with bind("127.0.0.1", 0) as listener, closing(service.voices):
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield "{}:{}".format(*listener.getsockname())
        finally:
            server.should_exit = True
            thread.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--at-once", type=int, default=8)
    parser.add_argument("--vllm", action="store_true")
    parser.add_argument("--as-card", action="store_true")
    args = parser.parse_args()
    if args.requests < ROUNDS:
        parser.error(f"--requests must be at least {ROUNDS}")
    warnings.simplefilter("ignore", CosyVoiceWarning)
    if args.as_card:
        RunnerOptions.max_chunks, admission.WAIT_SECONDS = 8, HANG_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        soak_model.make(model := Path(folder, "model"))
        pages = CARD_PAGES if args.as_card else CACHE_PAGES
        cache_mb = (pages + 0.5) * open_folder(model).token2wav(FLOW_STEPS, compact_cache=False).page_bytes / 1e6
        options = {"use_vllm": args.vllm, "device": "cpu", "flow_steps": FLOW_STEPS, "state_memory_mb": cache_mb}
        with (
            CosyVoice2(model, voices_dir=folder, **options) as tts,
            serving(service := Service(tts, Settings())) as address,
        ):
            report = asyncio.run(soak(tts, service, address, args))
    print(json.dumps(report, indent=1))
    return int(any(outcome.isupper() for outcome in report["outcomes"]))


if __name__ == "__main__":
    sys.exit(main())
