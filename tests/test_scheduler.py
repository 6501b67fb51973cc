import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from cosyvoice import EngineError
from cosyvoice.engine.block_manager import StateStore
from cosyvoice.engine.request import Playhead
from cosyvoice.engine.scheduler import Job, Scheduler
from cosyvoice.engine.stages import StageClock
from cosyvoice.engine.workers import Pool
from cosyvoice.models.common.paged_cache import FlowState


def echo(kernels, tasks):
    yield
    if "bad" in tasks:
        raise ZeroDivisionError
    return tasks


def job(name, rank, frames=0, procedure=echo):
    return Job(procedure, name, lambda: (rank,), frames)


def run_in_pool(scenario, workers=1, stall_seconds=60):
    pool = Pool(lambda: None, torch.device("cpu"), workers, 200, stall_seconds, StageClock())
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
    assert sorted(order[3:] + order[:3], key=Playhead.rank) == order


def test_batches_take_like_jobs_in_order_of_urgency_up_to_the_limit():
    scheduler = Scheduler(max_batch_frames=150)
    withdrawn = job("withdrawn", 0, 50)
    withdrawn.future.cancel()
    scheduler.submit(job("late", 9, 50), job("lead", 1, 50), withdrawn, job("long", 2, 140), job("alone", 3))
    scheduler.submit(job("other", 4, 50, procedure=print), job("second", 5, 20), job("third", 6, 50))
    batches = [[one.task for one in scheduler.next([]).jobs] for _ in range(4)]
    assert batches == [["lead", "second", "third"], ["long"], ["alone"], ["other"]]


def test_an_urgent_job_cuts_in_between_the_steps_of_a_long_one():
    events, begun, urgent_sent = [], threading.Event(), threading.Event()

    def steps(kernels, tasks):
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
        pool.on_batch = sizes.append
        pool._scheduler.submit(*jobs)
        return await asyncio.gather(*(asyncio.wrap_future(one.future) for one in jobs), return_exceptions=True), sizes

    (first, error, second), sizes = run_in_pool(scenario)
    assert (first, second, sizes) == ("a", "b", [3, 1, 1, 1])
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_a_stuck_step_times_out_and_its_worker_is_replaced():
    release = threading.Event()

    def stuck(kernels, tasks):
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
    def slow(kernels, tasks):
        for _ in range(30):
            time.sleep(0.05)
            yield
        return tasks

    async def scenario(pool):
        return await asyncio.gather(pool.run(job("slow", 1, procedure=slow)), pool.run(job("queued", 2)))

    assert run_in_pool(scenario, stall_seconds=1) == ["slow", "queued"]


def test_a_worker_that_cannot_start_is_reported():
    with pytest.raises(ZeroDivisionError):
        Pool(lambda: 1 / 0, torch.device("cpu"), 2, 200, 1, StageClock())


def test_idle_voices_are_evicted_by_use_and_busy_ones_never():
    store = StateStore(budget=30)

    def use(key):
        with store.voice(key) as holding:
            if not holding.state.tokens and store.reserve(holding, 10):
                holding.state = FlowState(25)

    for key in (b"a", b"b", b"c", b"a", b"d"):
        use(key)
    assert set(store._voices) == {b"a", b"c", b"d"}
    with store.voice(b"c") as voice, store.stream(voice.state) as stream:
        assert not store.reserve(stream, 21)
        assert store.used == 30  # nothing was dropped in vain
        assert store.reserve(stream, 20)
    assert (set(store._voices), store.used) == ({b"c"}, 10)
