"""How much the heaviest requests of some clients delay the others, on the demo model over loopback.

    python -m tools.fairness

It starts `cosyvoice serve`, and runs each load from a process of its own. Meanwhile it asks for `/health` 20 times a
second, and has a WebSocket speak one sentence after another. A sentence's delay is how long after sending it a player
could start, and never run dry. The exit status is 1 if a worst delay is over 100 ms more than on the idle server.
It needs the `test` extra, and fetches Whisper once.
"""

import argparse
import asyncio
import base64
import io
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import httpx
import numpy as np
import soundfile
from websockets.asyncio.client import ClientConnection, connect

from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from tools.loopback import server

SPEECH = "/v1/audio/speech"
SENTENCE = "Please hold the line. "
MOST_EXTRA_MS = 100
_PCM_BYTES_PER_SECOND = 48_000
_HEALTH_EVERY_SECONDS = 0.05
_SENTENCE_EVERY_SECONDS = 1.0
_PATIENCE_SECONDS = 25  # for any one step; a delay is counted as no more than this

Tell = Callable[[str], None]


def recording(seconds: float, number: int) -> str:
    """Speech as a data URL. Each number gives other bytes, so that the server remembers none."""
    samples, rate = soundfile.read(DEFAULT_VOICE_AUDIO)
    soundfile.write(
        file := io.BytesIO(), np.resize(np.roll(samples, number), round(seconds * rate)), rate, format="WAV"
    )
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()


def client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, trust_env=False, timeout=None, limits=httpx.Limits(max_connections=None))


def session(url: str) -> connect:
    return connect(f"ws{url.removeprefix('http')}{SPEECH}/stream", proxy=None, max_queue=None, close_timeout=1)


async def send(socket: ClientConnection, kind: str, **fields: Any) -> None:
    await socket.send(json.dumps({"type": kind, **fields}))


async def until(socket: ClientConnection, kind: str) -> None:
    while isinstance(frame := await socket.recv(), bytes) or json.loads(frame)["type"] != kind:
        if isinstance(frame, str) and json.loads(frame)["type"] == "error":
            raise RuntimeError(frame)


# The loads. Each tells "begin" when it is about to send, and "full" once its own plain speech is over: that is the
# engine's ordinary work, which `cosyvoice bench` measures, so sentences are timed only from then on.


async def nothing(url: str, tell: Tell) -> None:
    tell("begin")
    tell("full")


async def pauses(url: str, tell: Tell) -> None:
    """80 clients, each of which reads 36 minutes of pauses at 96 kHz as fast as it can."""
    text = "Hello." + '<break time="10s"/>' * 214
    fields = {"input": text, "response_format": "pcm", "stream_format": "sse", "sample_rate": 96000}

    async def read(has_spoken: asyncio.Event) -> None:
        async with http.stream("POST", SPEECH, json=fields) as reply:
            async for _ in reply.raise_for_status().aiter_raw():
                has_spoken.set()

    async with client(url) as http, asyncio.TaskGroup() as readers:
        tell("begin")
        for _ in range(80):
            readers.create_task(read(has_spoken := asyncio.Event()))
            await has_spoken.wait()
        await asyncio.sleep(1)
        tell("full")


async def transcriptions(url: str, tell: Tell) -> None:
    """60 recordings of 100 s to transcribe, and then a plain one of 4 s."""
    bodies = [json.dumps({"input": ".", "ref_audio": recording(100, n), "transcribe": True}) for n in range(60)]
    plain = {"input": ".", "ref_audio": recording(4, 0), "response_format": "pcm"}

    async def post(body: str) -> None:
        (await http.post(SPEECH, content=body, headers={"Content-Type": "application/json"})).raise_for_status()

    async with client(url) as http, asyncio.TaskGroup() as posts:
        tell("begin")
        tell("full")
        for body in bodies:
            posts.create_task(post(body))
        await asyncio.sleep(5)
        began = time.monotonic()
        await post(json.dumps(plain))
        tell(f"a plain clone took {1000 * (time.monotonic() - began):.0f} ms")


async def configs(url: str, tell: Tell) -> None:
    """10 WebSockets, each of which sends such a recording while it speaks, and then cancels."""
    recordings, waits = [recording(100, 100 + n) for n in range(10)], []
    async with AsyncExitStack() as sockets:
        tell("begin")
        for one in recordings:
            socket = await sockets.enter_async_context(session(url))
            await send(socket, "input.text", text=SENTENCE * 20)
            await until(socket, "audio.start")
            await send(socket, "session.config", ref_audio=one, transcribe=True)
            began = time.monotonic()
            await send(socket, "input.cancel")
            await until(socket, "input.cancelled")
            waits.append(time.monotonic() - began)
        tell("full")
        tell(f"the slowest cancel took {1000 * max(waits):.0f} ms, with the upload before it")
        await asyncio.Event().wait()


async def durations(url: str, tell: Tell) -> None:
    """10 texts of 4,000 characters, each to be fitted to half a second."""
    async with client(url) as http:
        tell("begin")
        tell("full")
        began, fields = time.monotonic(), {"input": (SENTENCE * 200)[:4000], "duration": 0.5}
        replies = await asyncio.gather(*(http.post(SPEECH, json=fields) for _ in range(10)))
        if (statuses := {reply.status_code for reply in replies}) != {400}:
            raise RuntimeError(f"They got {statuses}.")
        tell(f"all were refused within {1000 * (time.monotonic() - began):.0f} ms")


LOADS: dict[str, Callable[[str, Tell], Awaitable[None]]] = {
    load.__name__: load for load in (pauses, durations, configs, transcriptions)
}


def run_load(name: str, url: str, pipe: Connection) -> None:
    os.nice(19)  # real clients have cores of their own
    asyncio.run(LOADS.get(name, nothing)(url, pipe.send))  # type: ignore[arg-type]


@dataclass
class Delays:
    """In ms."""

    health: list[float]
    stream: list[float]
    remarks: list[str]


async def timed(step: Awaitable[float]) -> float:
    try:
        return 1000 * await asyncio.wait_for(step, _PATIENCE_SECONDS)
    except TimeoutError:
        return 1000 * _PATIENCE_SECONDS


async def health_delay(http: httpx.AsyncClient) -> float:
    began = time.monotonic()
    (await http.get("/health")).raise_for_status()
    return time.monotonic() - began


async def sentence_delay(socket: ClientConnection) -> float:
    began, seconds, delay = time.monotonic(), 0.0, 0.0
    await send(socket, "input.text", text=SENTENCE)
    await send(socket, "input.done")
    while isinstance(frame := await socket.recv(), bytes) or json.loads(frame)["type"] != "session.done":
        if isinstance(frame, bytes):
            delay = max(delay, time.monotonic() - began - seconds)
            seconds += len(frame) / _PCM_BYTES_PER_SECOND
    if not seconds:
        raise RuntimeError("A sentence was not spoken.")
    return delay


async def measure(name: str, url: str, seconds: float) -> Delays:
    delays, context = Delays([], [], []), multiprocessing.get_context("spawn")
    told, pipe = context.Pipe(duplex=False)
    load = context.Process(target=run_load, args=[name, url, pipe], daemon=True)

    async def hear_from_load() -> None:
        if not await asyncio.to_thread(told.poll, 2 * _PATIENCE_SECONDS):
            raise SystemExit(f"The load {name!r} did not get under way.")
        told.recv()

    async def watch_health() -> None:
        while True:
            delays.health.append(await timed(health_delay(http)))
            await asyncio.sleep(_HEALTH_EVERY_SECONDS)

    async with client(url) as http, session(url) as socket:
        await send(socket, "session.config", seed=1)
        await health_delay(http)
        await sentence_delay(socket)
        load.start()
        try:
            await hear_from_load()
            watching = asyncio.create_task(watch_health())
            await hear_from_load()
            end = time.monotonic() + seconds
            while (began := time.monotonic()) < end:
                delays.stream.append(await timed(sentence_delay(socket)))
                await asyncio.sleep(began + _SENTENCE_EVERY_SECONDS - time.monotonic())
            if load.exitcode or watching.done():
                raise SystemExit(f"The load {name!r} or the health check failed.")
            watching.cancel()
            delays.health.append(await timed(health_delay(http)))  # the one under way may have been the longest
            while told.poll():
                delays.remarks.append(told.recv())
        finally:
            load.kill()
            load.join()
    return delays


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=[*LOADS])
    parser.add_argument("--seconds", type=float, default=15, help="to measure each for (default: %(default)s)")
    parser.add_argument("--whisper", default="openai/whisper-base")
    args = parser.parse_args()
    os.environ.pop("COSYVOICE_API_KEY", None)
    with server("--model", "demo", "--whisper", args.whisper) as url:
        warm_up = {"input": SENTENCE, "ref_audio": recording(4, 1), "transcribe": True}
        httpx.post(url + SPEECH, json=warm_up, timeout=None, trust_env=False).raise_for_status()
        print(f"{'ms':16}{'/health: median':>16}{'worst':>8}{'stream: median':>17}{'worst':>8}")
        worst = {}
        for name in ("idle", *args.loads):
            delays = asyncio.run(measure(name, url, args.seconds))
            worst[name] = health, stream = max(delays.health), max(delays.stream)
            row = f"{statistics.median(delays.health):16.0f}{health:8.0f}{statistics.median(delays.stream):17.0f}"
            print(f"{name:16}{row}{stream:8.0f}  ", *delays.remarks, flush=True)
    late = [name for name, times in worst.items() if max(np.subtract(times, worst["idle"])) > MOST_EXTRA_MS]
    print(f"Over {MOST_EXTRA_MS} ms more than idle: {', '.join(late) or 'none'}.")
    return bool(late)


if __name__ == "__main__":
    sys.exit(main())
