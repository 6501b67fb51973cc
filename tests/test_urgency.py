"""Streams go first and other work still ends. Work is counted, not timed."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from cosyvoice import CosyVoice2
from cosyvoice.llm import in_process, llm_vllm
from cosyvoice.llm.base import Urgency
from cosyvoice.llm.llm_vllm import Slots
from cosyvoice.models.base import LmPrompt
from cosyvoice.runners.onnx_cpu import OnnxRunner
from cosyvoice.runners.torch_lm import PREFILL_TOKENS
from tests.support.lm import generate
from tests.support.speech import LONG_TEXT, beside_many, wait_until

STARTING = Urgency(0, is_starting=True)


def record_steps(tts, monkeypatch):
    """A list that gains, for each step of the LM or the flow, (the urgency of its lead, the LM's tokens in it)."""
    parts, steps = tts._engine.parts, []
    run, next_tokens = parts.workers._run, parts.lm._next_tokens

    def running(batch, *others):
        steps.append([batch.jobs[0].urgency(), 0])
        return run(batch, *others)

    def reading(batch):
        steps[-1][1] += sum(len(sequence.next_positions) for sequence in batch)
        return next_tokens(batch)

    monkeypatch.setattr(parts.workers, "_run", running)
    monkeypatch.setattr(parts.lm, "_next_tokens", reading)
    return steps


def test_first_audio_takes_as_few_steps_beside_64_long_texts_as_beside_one(endless_model, monkeypatch):
    def cost(texts):
        with CosyVoice2(endless_model, device="cpu") as tts, beside_many(tts, texts):
            steps = record_steps(tts, monkeypatch)
            with closing(tts.stream(LONG_TEXT)) as chunks:
                next(chunks)
                assert tts.status().open_requests == 2
        # Until the stream's first step, the others must not have got to the end of a segment, as they once had to.
        starting = [index for index, (urgency, _) in enumerate(steps) if urgency.is_starting]
        assert starting[0] < 20 * len(LONG_TEXT) / 2
        own = steps[starting[0] : starting[-1] + 1]
        return len(own), sum(tokens for _, tokens in own)

    (steps, tokens), (steps_beside_one, tokens_beside_one) = cost(64), cost(1)
    assert steps <= 2 * steps_beside_one
    assert tokens <= 2 * tokens_beside_one


def test_a_long_prompt_is_read_in_pieces_and_a_stream_cuts_in_between_them(endless, monkeypatch):
    steps, lm, arrived = record_steps(endless, monkeypatch), endless._engine.parts.lm, threading.Event()
    next_tokens = lm._next_tokens
    monkeypatch.setattr(lm, "_next_tokens", lambda batch: arrived.wait() and next_tokens(batch))
    with ThreadPoolExecutor(2) as threads, closing(endless.stream("Hi.", instruction="Sadly. " * 585)) as instructed:
        slow = threads.submit(next, instructed)
        wait_until(lambda: steps)
        with closing(endless.stream(LONG_TEXT)) as chunks:
            quick = threads.submit(lambda: next(chunks) and sum(tokens for _, tokens in steps))
            wait_until(lambda: len(lm._sequences) == 2)
            arrived.set()
            assert quick.result() < 4096 / 2
        slow.result()
    assert max(tokens for _, tokens in steps) <= PREFILL_TOKENS + 1


def test_reading_a_prompt_in_pieces_gives_the_same_tokens(endless, monkeypatch):
    prompt = LmPrompt(b"Sadly. " * 100)
    in_pieces = generate(endless, "Hi.", prompt).tokens
    monkeypatch.setattr(in_process, "PREFILL_TOKENS", 10_000)
    assert generate(endless, "Hi.", prompt).tokens == in_pieces


def test_a_one_shot_job_ends_beside_streams_that_are_slower_than_real_time(endless_model, monkeypatch):
    velocity, done = OnnxRunner.velocity, threading.Event()

    def slow(runner, place, *inputs):
        time.sleep(0.6 * place.shape.chunked)
        return velocity(runner, place, *inputs)

    def listen():
        with closing(tts.stream(LONG_TEXT * 9)) as chunks:
            for _ in chunks:
                heard.release()
                if done.is_set():
                    return "left in mid-stream"
        return "ended"

    monkeypatch.setattr(OnnxRunner, "velocity", slow)
    heard = threading.Semaphore(0)
    with CosyVoice2(endless_model, device="cpu", flow_steps=2) as tts, ThreadPoolExecutor(3) as threads:
        listeners = [threads.submit(listen) for _ in range(2)]
        heard.acquire(), heard.acquire()
        try:
            assert threads.submit(tts.speak, "Hello.").result(60).duration == 4.8
        finally:
            done.set()
        assert [listener.result() for listener in listeners] == ["left in mid-stream"] * 2


def in_slots(count, scenario):
    """`scenario` gets `ask(name, urgency)`, `leave(name)` and the names that hold a place, in order of getting it."""

    async def run():
        slots, holders, tasks = Slots(count), [], {}

        async def hold(name, urgency):
            async with slots.take(lambda: urgency):
                holders.append(name)
                try:
                    await asyncio.Future()
                finally:
                    holders.remove(name)

        async def ask(name, urgency):
            tasks[name] = asyncio.create_task(hold(name, urgency))
            await asyncio.sleep(0.001)

        async def leave(name):
            tasks[name].cancel()
            await asyncio.sleep(0.001)

        await scenario(ask, leave, holders)

    asyncio.run(run())


def test_slots_go_by_rank_and_a_quarter_is_kept_for_streams():
    async def scenario(ask, leave, holders):
        for name in "abcd":
            await ask(name, Urgency(0, is_stream=False))
        for name, due in [("first", 5), ("late", 9), ("gone", 1), ("soon", 2)]:
            await ask(name, Urgency(due))
        assert holders == ["a", "b", "c", "first"]
        for name in ("gone", "a", "b", "c"):
            await leave(name)
        assert holders == ["first", "soon", "late", "d"]

    in_slots(4, scenario)


def test_a_one_shot_request_waits_for_first_chunks_but_not_for_ever(monkeypatch):
    async def scenario(ask, leave, holders):
        await ask("starting", STARTING)
        await ask("a", Urgency(0, is_stream=False))
        await ask("b", Urgency(1, is_stream=False))
        assert holders == ["starting"]
        monkeypatch.setattr(llm_vllm, "ONE_SHOT_SLACK_SECONDS", 0)
        await ask("another", STARTING)
        assert set(holders) == {"starting", "a", "another"}

    monkeypatch.setattr(llm_vllm, "ONE_SHOT_SLACK_SECONDS", 600)
    in_slots(8, scenario)


def test_the_queue_counts_requests_that_wait_for_the_lm(endless_model, monkeypatch):
    with CosyVoice2(endless_model, device="cpu") as tts, ThreadPoolExecutor(1) as threads:
        release, lm = threading.Event(), tts._engine.parts.lm
        next_tokens = lm._next_tokens
        monkeypatch.setattr(lm, "_next_tokens", lambda batch: release.wait() and next_tokens(batch))
        try:
            spoken = threads.submit(tts.speak_many, ["A"] * 16)
            wait_until(lambda: tts.status().queued_jobs == 16)
        finally:
            release.set()
        assert (len(spoken.result()), tts.status().queued_jobs) == (16, 0)
