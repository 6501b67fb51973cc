"""Many mixed requests through vLLM, some abandoned and some bad, while the engine is killed now and then.

    python -m tools.soak [--requests 2000] [--at-once 8] [--kills 2]

It runs a small seeded model. Every request's audio is compared with what the same request gave alone, and the exit
status is 1 after a hang, wrong audio, an unexpected error or memory growth.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from cosyvoice import CosyVoice2, CosyVoiceWarning, EngineError, InputError
from tools.seeded.make_checkpoint import make

DISTINCT_JOBS = 48
HANG_SECONDS = 600  # longer than a restart
SAME_AUDIO_DB = 25  # another request's audio measures about -3
ALLOWED_GROWTH = 0.05
BAD_ARGUMENTS: list[dict[str, Any]] = [
    {"voice": "nobody"},
    {"speed": 0},
    {"text": "x" * 999},
    {"text": "a\ud800"},
    {"instruction": "x" * 9000},
    {"text": [b"bytes"]},
]


class TextBroke(Exception):
    pass


@dataclass
class Job:
    text: str
    mode: str
    arguments: dict[str, Any]
    alone: np.ndarray = field(init=False)

    async def run(self, tts: CosyVoice2, leave_after: int | None = None, **changes: Any) -> np.ndarray:
        text = arriving(self.text) if self.mode in ("sentences", "interleaved") else self.text
        arguments = {"text": text, "text_frontend": False, **self.arguments, **changes}
        if self.mode == "whole" and leave_after is None and not changes:
            return (await asyncio.to_thread(lambda: tts.speak(**arguments))).samples
        pieces = []
        async with aclosing(tts.astream(**arguments, interleave=self.mode == "interleaved")) as chunks:
            async for chunk in chunks:
                pieces.append(chunk.samples)
                if len(pieces) == leave_after:
                    break
        return np.concatenate(pieces)


async def arriving(text: str, *, broken: bool = False) -> AsyncIterator[str]:
    for character in text:
        await asyncio.sleep(0.001)
        yield character
    if broken:
        raise TextBroke


def make_jobs(tts: CosyVoice2) -> list[Job]:
    noise = np.random.default_rng(0)
    voices = ["preset", *(tts.clone(noise.uniform(-0.3, 0.3, size), "A prompt.") for size in (16000, 23000, 30000))]
    return [
        Job(
            "Hello!"[: 6 if mode == "interleaved" else 2 + seed % 3],
            mode,
            {"voice": voices[seed // 4 % 4], "seed": seed, "speed": [1, 1, 1.5][seed % 3]},
        )
        for seed in range(DISTINCT_JOBS)
        for mode in [["whole", "stream", "sentences", "interleaved"][seed % 4]]
    ]


async def one_request(tts: CosyVoice2, jobs: list[Job], choose: random.Random) -> str:
    """Return what became of it. Capitals mark a fault."""
    roll, job = choose.random(), choose.choice(jobs)
    streamed = choose.choice([one for one in jobs if one.mode != "whole"])
    if roll < 0.1:
        bad = choose.choice([*BAD_ARGUMENTS, {"text": arriving("Hi. A", broken=True)}])
        try:
            await streamed.run(tts, **bad)
        except (InputError, TextBroke):
            return "bad input refused"
        return "BAD INPUT ACCEPTED"
    if roll < 0.1 + 1 / 6:
        task = asyncio.create_task(streamed.run(tts))
        await asyncio.sleep(choose.uniform(0, 0.1))
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return "cancelled"
    if left := roll < 0.1 + 1 / 3:
        job = streamed
    audio = await job.run(tts, leave_after=1 if left else None)
    expected = job.alone[: len(audio)] if left else job.alone
    if audio.shape != expected.shape or np.sum((audio - expected) ** 2) > np.sum(expected**2) / 10 ** (
        SAME_AUDIO_DB / 10
    ):
        return "WRONG AUDIO"
    return "left after a chunk" if left else "completed"


async def soak(tts: CosyVoice2, requests: int, at_once: int, kills: int) -> dict[str, Any]:
    jobs, outcomes, memory = make_jobs(tts), Counter[str](), []
    for job in jobs:
        job.alone = await job.run(tts)
    numbers, doomed = iter(range(requests)), {requests * (kill + 1) // (kills + 1) for kill in range(kills)}

    async def client() -> None:
        for number in numbers:
            cores = tts._engine.parts.lm._process.core_pids
            if tts.status().ready:
                with suppress(psutil.NoSuchProcess):
                    memory.append((number, *(psutil.Process(p).memory_info().rss / 1e6 for p in (None, cores[0]))))
            if number in doomed:
                psutil.Process(cores[0]).kill()
                outcomes["engine killed"] += 1
            try:
                outcomes[await asyncio.wait_for(one_request(tts, jobs, random.Random(number)), HANG_SECONDS)] += 1
            except TimeoutError:
                outcomes["HUNG"] += 1
            except EngineError as error:
                outcomes["failed with the engine" if "SIGKILL" in str(error) else f"UNEXPECTED: {error}".upper()] += 1

    start = time.monotonic()
    await asyncio.gather(*(client() for _ in range(at_once)))
    tenths = [[row for row in memory if row[0] * 10 // requests == tenth] for tenth in range(10)]
    return {
        "outcomes": dict(outcomes),
        "seconds": round(time.monotonic() - start),
        "mb_by_tenth": [round(median(row[1] for row in rows)) for rows in tenths if rows],
        "vllm_mb_by_tenth": [round(median(row[2] for row in rows)) for rows in tenths if rows],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in {"--requests": 2000, "--at-once": 8, "--kills": 2}.items():
        parser.add_argument(flag, type=int, default=default)
    warnings.simplefilter("ignore", CosyVoiceWarning)  # this model always runs into the length limit
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        make("small", Path(folder), sampled=True, endless=True)
        with CosyVoice2(folder, use_vllm=True, device="cpu", flow_steps=2) as tts:
            report = asyncio.run(soak(tts, **vars(args)))
    print(json.dumps(report, indent=1))
    grew = any(report[key][-1] > report[key][2] * (1 + ALLOWED_GROWTH) for key in ("mb_by_tenth", "vllm_mb_by_tenth"))
    return int(grew or any(outcome.isupper() for outcome in report["outcomes"]))


if __name__ == "__main__":
    sys.exit(main())
