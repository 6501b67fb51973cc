"""What is done only on a card, run on a CPU: rows at their own steps, admission, and the simulation of one."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing

import numpy as np
import pytest

from cosyvoice import AutoModel, BusyError, CosyVoice2
from cosyvoice.engine import admission
from cosyvoice.engine.admission import Admission, Claim, Limits
from cosyvoice.engine.delivery import CAPACITY, Channel
from cosyvoice.models.registry import open_folder
from cosyvoice.runners.cuda_graphs import CudaGraphs
from cosyvoice.runners.torch_runner import Runner
from cosyvoice.server.service import Service
from cosyvoice.server.settings import Settings
from tests.support.signals import snr
from tests.support.speech import (
    as_on_a_gpu,
    before_each_batch,
    check_every_step_offset,
    joined,
    record_jobs,
    wait_until,
)
from tests.test_streaming import request_for, voice_of
from tools.simulate.__main__ import shortfalls
from tools.simulate.card import Card


@pytest.mark.parametrize("max_chunks", [0, 16], ids=["exact", "padded"])
@pytest.mark.parametrize(("model", "compact"), [("small_model", True), ("small3_model", False)])
def test_a_row_among_others_at_every_step_equals_itself_alone(request, model, compact, max_chunks):
    model = open_folder(request.getfixturevalue(model)).token2wav(5, compact)
    graphs = CudaGraphs(model.flow.noise.device) if max_chunks else None
    check_every_step_offset(Runner(model, max_chunks=max_chunks, graphs=graphs), 90)


@pytest.mark.parametrize("model", ["endless_model", "small3_model"])
def test_streams_sound_as_on_a_cpu_and_every_row_is_one_chunk(request, model, monkeypatch):
    def speak(tts, length):
        return joined(tts._read(request_for(voice_of(length), 70)))

    folder, lengths, solve, spans = request.getfixturevalue(model), [0, 15, 25, 30, 44, 52], Runner.solve, []
    with AutoModel(folder, device="cpu", flow_steps=4) as tts:
        expected = [speak(tts, length) for length in lengths]
    as_on_a_gpu(monkeypatch, 8)
    monkeypatch.setattr("cosyvoice.engine.scheduler._TURNS", [(3, 2)])
    with AutoModel(folder, device="cpu", flow_steps=4) as tts, ThreadPoolExecutor(len(lengths)) as threads:
        monkeypatch.setattr(Runner, "solve", lambda *a, **k: spans.append([row.span for row in a[1]]) or solve(*a, **k))
        assert np.array_equal(speak(tts, 44), speak(tts, 44))
        assert [[span.step for span in batch] for batch in spans[4:9]] == [[0], [1, 0], [2, 1], [3, 2], [3]]
        for audio, wanted in zip(threads.map(lambda length: speak(tts, length), lengths), expected, strict=True):
            assert snr(audio, wanted) > 45
    assert max(span.tokens for batch in spans for span in batch) == 25 and max(map(len, spans)) > 2


@pytest.fixture(scope="module")
def small_card(endless_model):
    """With room for the pages of two streams of 10 s."""
    page_mb = open_folder(endless_model).token2wav(1, False).page_bytes / 1e6
    with pytest.MonkeyPatch.context() as patch:
        as_on_a_gpu(patch)
        patch.setattr(admission, "WAIT_SECONDS", 0.2)
        with CosyVoice2(endless_model, device="cpu", flow_steps=1, state_memory_mb=25.5 * page_mb) as tts:
            yield tts


def test_a_stream_without_room_is_refused_with_its_text_unread_and_the_others_go_on_whole(small_card, monkeypatch):
    go_on, text = threading.Event(), iter(["Hello."])
    before_each_batch(small_card, monkeypatch, lambda _: go_on.wait())
    with ThreadPoolExecutor(2) as threads:
        speaking = [threads.submit(joined, small_card._read(request_for(voice_of(0), 250))) for _ in range(2)]
        wait_until(lambda: len(small_card._engine.parts.admission._admitted) == 2)
        try:
            with pytest.raises(BusyError, match="full with 2 streams"):
                next(small_card.stream(text))
        finally:
            go_on.set()
    assert [len(one.result()) for one in speaking] == [250 * 960] * 2
    assert (list(text), small_card.status().recomputed_seconds) == (["Hello."], 0)


def test_the_references_calls_wait_for_room(small_card, monkeypatch):
    gate, has_room = small_card._engine.parts.admission, threading.Event()
    monkeypatch.setattr(gate, "_fit", lambda _: has_room.is_set())
    with ThreadPoolExecutor(1) as threads:
        patient = threads.submit(joined, small_card.inference_sft("H", "default", stream=True))
        try:
            wait_until(lambda: gate.waiting)
            with pytest.raises(BusyError):
                next(small_card.stream("H"))
        finally:
            has_room.set()
    assert len(patient.result())


def test_limits_come_from_the_card_and_the_collector_runs_seldom_until_it_is_closed(small_model, monkeypatch):
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr("cosyvoice.runners.FlowLoader.warm_up", lambda *_: 500)
    before = gc.get_threshold()
    try:
        gc.set_threshold(700)
        with CosyVoice2(small_model, device="cpu", flow_steps=1) as tts:
            assert (tts.max_requests, Service(tts, Settings()).clients.most) == (600, 728)
            assert gc.get_threshold() == (20_000, *before[1:])
        assert gc.get_threshold() == (700, *before[1:])
    finally:
        gc.set_threshold(*before)


def test_readers_who_have_stopped_keep_nobody_out(small_card, monkeypatch):
    tasks = record_jobs(small_card, monkeypatch)
    monkeypatch.setattr("cosyvoice.engine.request.Playhead.seconds_ahead", lambda _: 0)
    stalled = [small_card._engine.open(request_for(voice_of(0), 250)) for _ in range(2)]
    wait_until(lambda: len(tasks) == 2 * (CAPACITY + 1))
    assert len(joined(small_card._read(request_for(voice_of(0), 250)))) == 250 * 960
    for channel in stalled:
        channel.abort()


@pytest.mark.parametrize("is_contended", [False, True])
def test_among_others_a_first_chunk_that_would_end_too_soon_starts_later(small_card, monkeypatch, is_contended):
    holds, hold = [], Channel.hold
    monkeypatch.setattr(small_card._engine.parts, "contended", lambda: is_contended)
    monkeypatch.setattr(small_card._engine.parts.admission, "first_step_seconds", 0.4)
    monkeypatch.setattr(Channel, "hold", lambda self, seconds: holds.append(seconds) or hold(self, seconds))
    began = time.monotonic()
    with closing(small_card._read(request_for(voice_of(12), 250))) as chunks:
        assert next(chunks).duration == 0.28
    assert len(holds) == is_contended and time.monotonic() - began >= sum(holds) >= 0.25 * is_contended


def claim(share=1, is_working=True, pages=0, final_pages=0, voice=b"", voice_pages=0):
    return Claim(share, is_working, pages, final_pages, voice, voice_pages)


def admitted(limits, claims, chunks=0):
    """How many of them get in."""

    async def scenario():
        gate, count = Admission(limits, 60), 0
        for _ in range(chunks):
            gate.note_chunk(0.1, is_first=False)
        async with AsyncExitStack() as held:
            for one in claims:
                try:
                    await held.enter_async_context(gate.admitted(lambda one=one: one))
                except BusyError:
                    break
                count += 1
        return count

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(admission, "WAIT_SECONDS", 0.001)
        return asyncio.run(scenario())


def test_what_limits_admission():
    assert admitted(Limits(streams=10), [claim(share=2)] * 9) == 5
    assert admitted(Limits(streams=0.1, pages=0), [claim(final_pages=9)] * 2) == 1
    assert admitted(Limits(streams=2), [None, None, claim(), claim(), claim()]) == 4
    assert admitted(Limits(pages=100), [claim(final_pages=10, voice=bytes(n), voice_pages=5) for n in range(9)]) == 6
    assert admitted(Limits(pages=100), [claim(final_pages=10, voice_pages=5)] * 20) == 8
    # Streams that are spread over their segments never all hold their most at once.
    assert admitted(Limits(pages=100), [claim(pages=n * 7 % 10, final_pages=9) for n in range(30)]) >= 17
    assert [admitted(Limits(batch=4), [claim()] * 99, chunks) for chunks in (0, 40)] == [4, 30]
    assert admitted(Limits(batch=4), [claim(is_working=False)] * 99) == 99
    assert admitted(Limits(batch=4), [claim()._replace(is_starting=True)] * 99, chunks=200) == 24


def test_streams_wait_in_order_and_a_patient_one_for_as_long_as_it_takes(monkeypatch):
    async def scenario():
        gate, order, leave = Admission(Limits(streams=1), 1), [], asyncio.Event()

        async def stream(name, **options):
            async with gate.admitted(lambda: claim(), **options):
                order.append(name)
                await leave.wait()

        tasks = [asyncio.create_task(stream(name, is_patient=name != "hurried")) for name in ("a", "hurried", "b", "c")]
        with pytest.raises(BusyError):
            await tasks.pop(1)
        await asyncio.sleep(0.05)
        assert (order, gate.waiting) == (["a"], 2)
        leave.set()
        await asyncio.gather(*tasks)
        return order, gate.waiting, gate._admitted

    monkeypatch.setattr(admission, "WAIT_SECONDS", 0.01)
    assert asyncio.run(scenario()) == (["a", "b", "c"], 0, {})


def test_a_stream_waits_on_while_the_card_is_still_filling(monkeypatch):
    async def timing_out(waiting, seconds):
        waiting.close()
        gate._admitted |= {(lambda: None): None for _ in range(growth.pop(0))}
        raise TimeoutError

    async def scenario():
        async with gate.admitted(claim), gate.admitted(lambda: claim()):
            pass

    gate, growth = Admission(Limits(streams=1), 1), [60, 30, 5, 60]
    monkeypatch.setattr(asyncio, "wait_for", timing_out)
    with pytest.raises(BusyError):
        asyncio.run(scenario())
    assert growth == [60]


def test_on_the_simulated_card_work_is_slowed_only_while_it_overlaps():
    card = Card(slowdown=0.5)
    first, second = card.begin(1, now=0), card.begin(0.2, now=0.4)
    assert (first.ends, second.ends) == pytest.approx((1.1, 0.7))
    third = card.begin(1, now=0.9)
    assert (first.ends, third.ends) == pytest.approx((1.2, 2.0))
    assert card.begin(1, now=5).ends == 6


def test_the_simulations_verdict_can_fail():
    def run(listeners, p50=100, p95=200, gaps=0, audio=250, statuses=("200",)):
        first = {"first_audio_ms": {"p50": p50, "p95": p95}, "statuses": dict.fromkeys(statuses, 1)}
        return {"streams": listeners, "underruns": {"streams": gaps}, "audio_seconds_per_second": audio, **first}

    good = [run(128, audio=125), run(256, 400, 500), run(400, 2000, 3000, audio=226, statuses=["200", "429"])]
    assert shortfalls(good) == []
    for bad in [
        *(run(128, p50=121), run(128, p95=221), run(128, gaps=1), run(256, p95=501), run(256, statuses=["200", "429"])),
        *(run(400, gaps=1), run(400, audio=224), run(400, statuses=["200", "500"])),
    ]:
        assert len(shortfalls([bad if one["streams"] == bad["streams"] else one for one in good])) == 1
