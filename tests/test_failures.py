"""One request's trouble stays its own, and leaving a stream frees all that it held."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from cosyvoice import BusyError, CosyVoice2, EngineError
from cosyvoice.models.common import token2wav as render
from cosyvoice.models.common.paged_cache import StateLayout
from tests.support.signals import snr
from tests.support.speech import joined, wait_until

LONG = "This goes on for a good while longer."


def is_idle(tts):
    status, store = tts._engine.status(), tts._engine.renderer.store
    voices_bytes = sum(holding.size for holding in list(store._voices.values()))
    reading = [thread for thread in threading.enumerate() if thread.name == "cosyvoice-text"]
    return not (status.open_requests or tts._engine.lm._sequences or reading) and status.state_bytes == voices_bytes


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_leaving_a_stream_stops_its_work(endless, monkeypatch, leave):
    chunks, batches = endless.stream(LONG), []
    next(chunks)
    assert endless._engine.status().state_bytes > 0
    if leave == "close":
        chunks.close()
    else:
        del chunks
    monkeypatch.setattr(endless._engine, "on_batch", batches.append)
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
    doomed, solve, vocode = endless.clone(prompt_wav), render.solve, render.vocode
    expected = joined(endless.stream("Fine, ok.", seed=1))

    def faulty_solve(flow, layout, velocity, tasks, chunked):
        marks = [task.speaker is doomed._print.speaker and task.stop > 75 for task in tasks]
        if stage == "flow" and any(marks):
            raise RuntimeError("injected")
        results = yield from solve(flow, layout, velocity, tasks, chunked=chunked)
        return [(mel * torch.nan if mark else mel, state) for mark, (mel, state) in zip(marks, results, strict=True)]

    def faulty_vocode(vocoder, body, tasks):
        if stage == "vocoder" and any(task.mel.isnan().any() for task in tasks):
            raise RuntimeError("injected")
        return vocode(vocoder, body, tasks)

    monkeypatch.setattr(render, "solve", faulty_solve)
    monkeypatch.setattr(render, "vocode", faulty_vocode)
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
            patch.setattr(tts._engine.lm, "_next_tokens", lambda batch: release.wait() / 0)
            with pytest.raises(EngineError, match="no progress"):
                tts.speak("Hi.")
        release.set()
        chunks = tts.stream(slow_text())
        first = next(chunks)
        time.sleep(4)
        assert np.size(joined([first, *chunks])) == 200 * 960


@pytest.mark.parametrize("ending", ["finish", "close", "error"])
def test_state_is_freed_at_once_without_the_garbage_collector(endless, monkeypatch, ending):
    blocks, new_block, solve = [], StateLayout.new_block, render.solve

    def watched(layout, frames):
        blocks.append(weakref.ref(block := new_block(layout, frames)))
        return block

    def failing(*arguments, **keywords):
        results = yield from solve(*arguments, **keywords)
        if ending == "error" and len(blocks) == 3:
            raise RuntimeError("injected")
        return results

    monkeypatch.setattr(StateLayout, "new_block", watched)
    monkeypatch.setattr(render, "solve", failing)
    gc.disable()
    try:
        chunks = endless.stream("Go on now.", "preset")
        next(chunks), next(chunks)
        if ending == "close":
            chunks.close()
        with pytest.raises(EngineError) if ending == "error" else nullcontext() as kept_by_the_caller:
            list(chunks)
        wait_until(lambda: not any(block() is not None for block in blocks), 10)
    finally:
        gc.enable()
    assert len(blocks) >= 2
    assert bool(kept_by_the_caller) == (ending == "error")
