"""One request's trouble stays its own, and leaving a stream frees all that it held."""

import asyncio
import copy
import gc
import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from cosyvoice import BusyError, CosyVoice2, EngineError
from cosyvoice.engine import workers
from cosyvoice.runners.torch_runner import Runner
from tests.support.signals import snr
from tests.support.speech import before_each_batch, joined, wait_until

LONG = "This goes on for a good while longer."


def is_idle(tts):
    status, blocks = tts.status(), tts._engine.parts.blocks
    voices_bytes = sum(len(table.pages) for table in list(blocks._voices.values())) * blocks.cache.page_bytes
    reading = [thread for thread in threading.enumerate() if thread.name == "cosyvoice-text"]
    return (
        not (status.open_requests or tts._engine.parts.lm._sequences or reading) and status.state_bytes == voices_bytes
    )


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_leaving_a_stream_stops_its_work(endless, monkeypatch, leave):
    chunks, batches = endless.stream(LONG), []
    next(chunks)
    assert endless.status().state_bytes > 0
    if leave == "close":
        chunks.close()
    else:
        del chunks
    before_each_batch(endless, monkeypatch, batches.append)
    wait_until(lambda: is_idle(endless))
    assert len(batches) <= 1


@pytest.mark.parametrize("leave", ["cancel", "close", "drop"])
def test_leaving_an_async_stream_stops_its_work_and_its_text(endless, leave):
    async def scenario():
        text_ended = asyncio.Event()

        async def text():
            try:
                yield "Hi there. And"
                await asyncio.Future()
            finally:
                text_ended.set()

        chunks = endless.astream(text())
        await anext(chunks)
        if leave == "cancel":
            task = asyncio.create_task(read_all(chunks))
            await asyncio.sleep(0.05)
            task.cancel()
        elif leave == "close":
            await chunks.aclose()
        else:
            del chunks
            gc.collect()
        await asyncio.wait_for(text_ended.wait(), 20)
        await asyncio.to_thread(wait_until, lambda: is_idle(endless))

    asyncio.run(scenario())


async def read_all(chunks):
    return [chunk async for chunk in chunks]


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(3), TimeoutError()], ids=repr)
@pytest.mark.parametrize("interleave", [False, True])
def test_the_texts_own_exception_comes_back_unchanged(endless, error, interleave):
    def text():
        yield "Some words first. And"
        raise error

    with pytest.raises(type(error)) as caught:
        list(endless.stream(text(), interleave=interleave))
    assert caught.value is error
    wait_until(lambda: is_idle(endless))


def test_an_async_texts_own_exception_comes_back_unchanged(endless):
    error = ConnectionError("upstream")

    async def text():
        yield "Some"
        raise error

    with pytest.raises(ConnectionError) as caught:
        asyncio.run(read_all(endless.astream(text())))
    assert caught.value is error


@pytest.mark.parametrize("stage", ["flow", "vocoder", "nan"])
def test_a_fault_in_one_stream_spares_the_others(endless, prompt_wav, monkeypatch, stage):
    doomed, encode, solve, vocode = endless.clone(prompt_wav), Runner.encode, Runner.solve, Runner.vocode
    expected = joined(endless.stream("Fine, ok.", seed=1))

    def faulty_encode(runner, tasks, **where):
        marks = [task.speaker is doomed._prompt.speaker and task.stop > 75 for task in tasks]
        rows = zip(marks, encode(runner, tasks, **where), strict=True)
        return [row._replace(features=row.features * torch.nan) if mark else row for mark, row in rows]

    def faulty_solve(runner, rows, steps, **where):
        if stage == "flow" and any(row.span.step == 4 and row.features.isnan().any() for row in rows):
            raise RuntimeError("injected")
        return solve(runner, rows, steps, **where)

    def faulty_vocode(runner, pieces):
        if stage == "vocoder" and any(np.isnan(piece.state.mel).any() for piece in pieces):
            raise RuntimeError("injected")
        return vocode(runner, pieces)

    monkeypatch.setattr(Runner, "encode", faulty_encode)
    monkeypatch.setattr(Runner, "solve", faulty_solve)
    monkeypatch.setattr(Runner, "vocode", faulty_vocode)
    with ThreadPoolExecutor(3) as threads:
        broken, *others = (
            threads.submit(joined, endless.stream("Fine, ok.", voice, seed=1)) for voice in (doomed, None, None)
        )
    with pytest.raises(EngineError, match="not finite" if stage == "nan" else "injected"):
        broken.result()
    assert all(snr(other.result(), expected) > 45 for other in others)
    wait_until(lambda: is_idle(endless))


def test_past_max_requests_new_ones_are_refused(endless_model):
    with CosyVoice2(endless_model, device="cpu", max_requests=2) as tts:
        first, second = tts.stream(LONG), tts.stream(LONG)
        next(first), next(second)
        with pytest.raises(BusyError, match="max_requests"):
            tts.speak("Hi.")
        first.close()
        assert tts.speak("Hi.").duration > 0


def test_a_stuck_lm_times_out_but_slow_text_and_a_slow_reader_do_not(endless_model, monkeypatch):
    def slow_text():
        time.sleep(2.5)
        yield "Go on now."

    with CosyVoice2(endless_model, device="cpu", stall_timeout_s=2) as tts:
        release = threading.Event()
        with monkeypatch.context() as patch:
            patch.setattr(tts._engine.parts.lm, "_next_tokens", lambda batch: release.wait() / 0)
            with pytest.raises(EngineError, match="no progress"):
                tts.speak("Hi.")
        release.set()
        chunks = tts.stream(slow_text())
        first = next(chunks)
        time.sleep(4)
        assert np.size(joined([first, *chunks])) == 200 * 960


@pytest.mark.parametrize("ending", ["finish", "close", "error"])
def test_pages_are_freed_at_once_without_the_garbage_collector(endless, monkeypatch, ending):
    solve = Runner.solve

    def failing(runner, rows, steps, **where):
        results = solve(runner, rows, steps, **where)
        if ending == "error" and rows[0].span.cached == 2:
            raise RuntimeError("injected")
        return results

    monkeypatch.setattr(Runner, "solve", failing)
    gc.disable()
    try:
        chunks = endless.stream("Go on now.", "preset")
        next(chunks), next(chunks)
        if ending == "close":
            chunks.close()
        with pytest.raises(EngineError) if ending == "error" else nullcontext() as kept_by_the_caller:
            list(chunks)
        wait_until(lambda: is_idle(endless), 10)
    finally:
        gc.enable()
    assert bool(kept_by_the_caller) == (ending == "error")


def text_threads():
    return [thread for thread in threading.enumerate() if thread.name == "cosyvoice-text"]


@pytest.mark.parametrize("interleave", [False, True])
def test_a_closed_stream_takes_no_more_text_than_it_was_waiting_for(endless, interleave):
    words = queue.Queue()
    words.put("Hello there, my friend. And")
    chunks = endless.stream(iter(words.get, None), interleave=interleave)
    next(chunks)
    chunks.close()
    for _ in range(8):
        words.put(" word")
    wait_until(lambda: not text_threads())
    assert words.qsize() >= 7


@pytest.mark.parametrize("text_frontend", [True, False])
@pytest.mark.parametrize("text", [itertools.repeat(""), ". " * 5_000_000, iter([". " * 5_000_000])], ids=type)
def test_text_with_nothing_to_say_is_dropped_with_its_stream(endless, text, text_frontend):
    async def scenario():
        reader = asyncio.create_task(read_all(endless.astream(copy.copy(text), text_frontend=text_frontend)))
        await asyncio.to_thread(wait_until, text_threads)
        reader.cancel()

    asyncio.run(scenario())
    wait_until(lambda: not text_threads(), 20)


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("said", ["Go on now.", "Go on now. "])
def test_what_the_text_gave_before_it_raised_is_spoken_whole(endless, said, interleave):
    def text():
        yield said
        raise KeyError("mine")

    chunks = []
    with pytest.raises(KeyError, match="mine"):
        chunks.extend(endless.stream(text(), seed=1, interleave=interleave))
    assert np.array_equal(joined(chunks), joined(endless.stream(iter([said]), seed=1, interleave=interleave)))


def test_an_async_text_may_raise_anything(endless):
    class Stop(BaseException):
        pass

    async def text():
        yield "Hi."
        raise Stop

    with pytest.raises(Stop):
        asyncio.run(asyncio.wait_for(read_all(endless.astream(text())), 60))


def test_closing_does_not_wait_out_a_stuck_worker(endless_model, monkeypatch):
    monkeypatch.setattr(workers, "_CLOSE_SECONDS", 0.1)
    tts, stuck, release = CosyVoice2(endless_model, device="cpu"), threading.Event(), threading.Event()
    before_each_batch(tts, monkeypatch, lambda _: stuck.set() or release.wait())
    with ThreadPoolExecutor(2) as threads:
        try:
            speech = threads.submit(tts.speak, "Hi.")
            stuck.wait()
            threads.submit(tts.close).result(60)
        finally:
            release.set()
    with pytest.raises(EngineError, match="closed"):
        speech.result()


def test_a_call_of_many_texts_is_one_request_and_finishes_once_admitted(endless_model):
    with CosyVoice2(endless_model, device="cpu", max_requests=3, flow_steps=1) as tts:
        calls = [tts.speak_each(list("ABCDEFGHIJKLMNOPQRST")) for _ in range(3)]
        firsts = [next(call) for call in calls]
        assert tts.status().open_requests == 3
        with pytest.raises(BusyError):
            tts.speak_many(["A"])
        assert [len([first, *call]) for first, call in zip(firsts, calls, strict=True)] == [20] * 3
        assert tts.status().open_requests == 0
