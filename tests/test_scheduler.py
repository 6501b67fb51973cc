import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from cosyvoice import EngineError
from cosyvoice.engine.block_manager import BlockManager
from cosyvoice.engine.request import Playhead
from cosyvoice.engine.scheduler import Job, Scheduler
from cosyvoice.engine.status import Meters
from cosyvoice.engine.workers import Workers
from cosyvoice.llm.base import Urgency


def echo(runtime, tasks):
    yield
    if "bad" in tasks:
        raise ZeroDivisionError
    return tasks


def job(name, rank, tokens=0, procedure=echo):
    return Job(procedure, name, lambda: Urgency(rank), tokens)


def run_in_pool(scenario, workers=1, stall_seconds=60):
    pool = Workers(dict, torch.device("cpu"), workers, 200, stall_seconds, Meters())
    try:
        return asyncio.run(scenario(pool))
    finally:
        pool.close()


def test_the_order_of_urgency(monkeypatch):
    def playhead(streaming, since, sent=0):
        monkeypatch.setattr("cosyvoice.engine.request.time", SimpleNamespace(monotonic=lambda: since))
        made = Playhead(streaming)
        made.advance(sent, 10)
        return made

    long_dry, old_job, newer_job = playhead(True, 90, sent=10), playhead(False, 1), playhead(False, 50)
    just_dry, nearly_dry, ahead = (playhead(True, 99, sent) for sent in (5, 20, 200))
    order = [long_dry, playhead(True, 100), just_dry, nearly_dry, old_job, newer_job, ahead]
    monkeypatch.setattr("cosyvoice.engine.scheduler.time", SimpleNamespace(monotonic=lambda: 100))
    scheduler = Scheduler(100)
    scheduler.submit(*(Job(echo, one, one.urgency) for one in order[3:] + order[:3]))
    assert [scheduler.next([]).jobs[0].task for _ in order] == order


def test_batches_take_like_jobs_in_order_of_urgency_up_to_the_limit():
    scheduler = Scheduler(max_batch_tokens=150)
    withdrawn = job("withdrawn", 0, 50)
    scheduler.submit(job("late", 9, 50), job("lead", 1, 50), withdrawn, job("long", 2, 140), job("alone", 3))
    scheduler.submit(job("other", 4, 50, procedure=print), job("second", 5, 20), job("third", 6, 50))
    scheduler.withdraw(withdrawn)
    batches = [[one.task for one in scheduler.next([]).jobs] for _ in range(4)]
    assert batches == [["lead", "second", "third"], ["long"], ["alone"], ["other"]]


def test_an_urgent_job_cuts_in_between_the_steps_of_a_long_one():
    events, begun, urgent_sent = [], threading.Event(), threading.Event()

    def steps(runtime, tasks):
        for _ in range(3):
            events.extend(tasks)
            begun.set()
            urgent_sent.wait()
            yield
        return tasks

    async def scenario(pool):
        long = asyncio.create_task(pool.run(job("long", 5, procedure=steps)))
        await asyncio.to_thread(begun.wait)
        urgent = asyncio.create_task(pool.run(job("urgent", 1, procedure=steps)))
        await asyncio.sleep(0)
        urgent_sent.set()
        await asyncio.gather(long, urgent)

    run_in_pool(scenario)
    assert events == ["long", "urgent", "urgent", "urgent", "long", "long"]


def test_a_failing_batch_fails_only_the_job_at_fault():
    async def scenario(pool):
        sizes, jobs = [], [job(name, 1, 50) for name in ("a", "bad", "b")]
        pool._meters.count_batch = sizes.append
        pool.scheduler.submit(*jobs)
        return await asyncio.gather(*(asyncio.wrap_future(one.future) for one in jobs), return_exceptions=True), sizes

    (first, error, second), sizes = run_in_pool(scenario)
    assert (first, second, sizes) == ("a", "b", [3, 1, 1, 1])
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_a_stuck_step_times_out_and_its_worker_is_replaced():
    release = threading.Event()

    def stuck(runtime, tasks):
        release.wait()
        yield

    async def scenario(pool):
        jobs = [job("stuck", 1, procedure=stuck), job("queued", 2)]
        return await asyncio.gather(*map(pool.run, jobs), return_exceptions=True)

    error, result = run_in_pool(scenario, stall_seconds=0.3)
    release.set()
    assert isinstance(error, EngineError)
    assert "no progress" in str(error)
    assert result == "queued"


def test_steps_and_queueing_are_not_stalls():
    def slow(runtime, tasks):
        for _ in range(30):
            time.sleep(0.05)
            yield
        return tasks

    async def scenario(pool):
        return await asyncio.gather(pool.run(job("slow", 1, procedure=slow)), pool.run(job("queued", 2)))

    assert run_in_pool(scenario, stall_seconds=1) == ["slow", "queued"]


def test_a_worker_that_cannot_start_is_reported():
    with pytest.raises(ZeroDivisionError):
        Workers(lambda: 1 / 0, torch.device("cpu"), 2, 200, 1, Meters())


def test_idle_voices_are_evicted_by_use_and_busy_ones_never():
    blocks = BlockManager(SimpleNamespace(pages=3, page_bytes=10))
    for key in (b"a", b"b", b"c", b"a", b"d"):
        with blocks.voice(key) as voice:
            blocks.grow(voice, 1)
    assert set(blocks._voices) == {b"a", b"c", b"d"}
    with blocks.voice(b"c") as voice, blocks.stream(voice) as stream:
        blocks.grow(stream, 9)
        assert (stream.pages[0], sorted(stream.pages), blocks.used_bytes) == (voice.pages[0], [1, 2, 3], 30)
    assert (set(blocks._voices), blocks.used_bytes) == ({b"c"}, 10)
