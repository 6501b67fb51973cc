import asyncio
import threading
import time
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from cosyvoice import EngineError
from cosyvoice.engine.block_manager import BlockManager
from cosyvoice.engine.scheduler import Job, Lane, Scheduler
from cosyvoice.engine.status import STAGES, Meters
from cosyvoice.engine.workers import Workers
from cosyvoice.llm.base import Urgency
from cosyvoice.runners.steps import Operation, Step, _of_like_size

NOW = 100


def echo(runner, rows, turn):
    if "bad" in rows:
        raise ZeroDivisionError
    return rows


def operation(stage, **options):
    return Operation(stage, echo, partial(_of_like_size, 0.8, lambda size: 64 / size), **options)


ENCODE, SOLVE, VOCODE, DECODE = (
    operation("flow"),
    operation("flow", is_solver=True),
    operation("vocoder"),
    operation("lm"),
)
FLOW, LM = ["flow", "vocoder"], ["lm"]


def starting(waited=0):
    return Urgency(NOW - waited, is_starting=True)


def ahead(seconds):
    return Urgency(NOW + seconds)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=NOW)
    monkeypatch.setattr("cosyvoice.engine.scheduler.time", clock)
    return clock


def one_step(operation, name, size=1):
    [result] = yield Step(operation, [name], size)
    return result


def filled(on_card, *jobs):
    """Each job is (name, urgency, operation, size)."""
    scheduler = Scheduler(on_card)
    for name, urgency, operation, *size in jobs:
        urgency = urgency if callable(urgency) else lambda urgency=urgency: urgency
        scheduler.submit(Job(partial(one_step, operation, name, *size), urgency, Future()))
    return scheduler


def take(scheduler, stages=STAGES):
    """The names in the next batch, which then leave; None if the worker would wait."""
    lane = Lane(stages)
    batch = scheduler._batch(
        scheduler._ranked([one for one in scheduler.jobs() if one.step.operation.stage in stages], lane)
    )
    scheduler.remove(batch.jobs if batch else [])
    return batch and [job.step.rows[0] for job in batch.jobs]


URGENCIES = {
    "long dry": ahead(-9),
    "old start": starting(3),
    "new start": starting(),
    "just dry": ahead(-0.5),
    "nearly dry": ahead(0.2),
    "a second ahead": ahead(1),
    "old job": Urgency(1, is_stream=False),
    "newer job": Urgency(50, is_stream=False),
    "far ahead": ahead(19),
}


@pytest.mark.parametrize("on_card", [False, True])
def test_the_order_of_urgency(clock, on_card):
    order = list(URGENCIES)
    scheduler = filled(on_card, *((name, URGENCIES[name], Operation("flow", echo)) for name in order[4:] + order[:4]))
    if on_card:  # those who are listening go on whole
        order.insert(4, order.pop(2))
    assert [take(scheduler)[0] for _ in order] == order


def test_a_batch_takes_like_steps_in_order_of_urgency_with_no_rows_of_padding(clock):
    sizes = {"lead": 12, "short": 9, "second": 10, "long": 16, "third": 12, "fourth": 10, "fifth": 12, "late": 12}
    jobs = [(name, ahead(1 + index), SOLVE, size) for index, (name, size) in enumerate(sizes.items())]
    scheduler = filled(True, ("other", ahead(1.5), VOCODE, 12), *jobs[::-1])
    batches = [["lead", "second", "third", "fourth"], ["other"], ["short"], ["long"], ["fifth", "late"]]
    assert [take(scheduler) for _ in batches] == batches


def test_on_a_cpu_a_first_chunk_runs_alone_and_nothing_gives_way(clock):
    scheduler = filled(False, ("first", starting(1), SOLVE), ("next", starting(), ENCODE), ("dry", ahead(0), SOLVE))
    scheduler.submit(Job(partial(one_step, DECODE, "tokens"), lambda: ahead(9), Future()))
    assert [take(scheduler, LM), take(scheduler), take(scheduler)] == [["tokens"], ["first"], ["next"]]


def test_on_a_card_a_first_chunk_joins_the_solver_at_its_next_step(clock):
    scheduler = filled(True, ("first", starting(0.1), SOLVE), ("next", starting(), ENCODE), ("far", ahead(5), VOCODE))
    assert [take(scheduler) for _ in range(3)] == [["next"], ["first"], ["far"]]


def test_beside_a_first_chunk_ride_those_due_soon_those_that_fill_padding_and_a_backlog(clock):
    def rows(soon, later):
        others = [(index, ahead(0.5 if index < soon else 3), SOLVE) for index in range(soon + later)]
        return len(take(filled(True, ("first", starting(), SOLVE), *others)))

    assert [rows(0, 20), rows(2, 0), rows(2, 20), rows(8, 20), rows(0, 87), rows(0, 300)] == [1, 3, 4, 12, 24, 64]
    assert len(take(filled(True, *((index, ahead(3), SOLVE) for index in range(21))))) == 21


def test_only_a_large_and_urgent_batch_takes_several_steps_in_a_turn(clock):
    def turn(rows, seconds):
        return filled(True, *((index, ahead(seconds), SOLVE) for index in range(rows))).next(Lane(FLOW)).turn

    assert [turn(4, 0), turn(64, 3)] == [1, 1] and turn(64, 0) > turn(24, 0) > 1


def test_the_lm_waits_for_a_first_chunk_until_somebody_needs_it_and_then_all_ride_along(clock):
    scheduler = filled(True, ("first", starting(), SOLVE), ("a", ahead(1), DECODE), ("b", ahead(9), DECODE))
    assert take(scheduler, LM) is None
    clock.now += 0.5
    assert take(scheduler, LM) == ["a", "b"]
    assert take(filled(True, ("chunk", ahead(0), SOLVE), ("alone", ahead(9), DECODE)), LM) == ["alone"]


def test_one_shot_work_gets_a_quarter_of_a_busy_worker_and_no_more_for_being_many(clock):
    one_shots = [("one-shot", Urgency(0, is_stream=False), SOLVE)] * 50
    scheduler, lane, served = filled(False, ("stream", lambda: Urgency(clock.now), ENCODE), *one_shots), Lane(FLOW), []
    for _ in range(420):
        served.append((lead := scheduler.next(lane).jobs[0]).step.rows[0])
        clock.now += 0.1
        scheduler.charge(lane, lead, 0.1)
    assert served.index("one-shot") == pytest.approx(20, abs=1)
    assert served.count("one-shot") == pytest.approx(100, abs=1)
    scheduler.submit(Job(partial(one_step, VOCODE, "first"), lambda: Urgency(clock.now, is_starting=True), Future()))
    assert scheduler.next(lane).jobs[0].step.rows == ["first"]


def run_in_pool(scenario, stall_seconds=60, workers=1):
    pool = Workers(torch.device("cpu"), False, stall_seconds, Meters())
    try:
        for _ in range(workers):
            pool.start(object, FLOW)
        return asyncio.run(scenario(pool))
    finally:
        pool.close()


def alone(pool, rank, work):
    return asyncio.create_task(pool.run_alone("flow", work, lambda: Urgency(rank)))


def test_an_urgent_job_cuts_in_between_the_steps_of_a_long_one():
    events, begun, urgent_sent = [], threading.Event(), threading.Event()

    def steps(name, runner):
        for _ in range(3):
            events.append(name)
            begun.set()
            urgent_sent.wait()
            yield

    async def scenario(pool):
        long = alone(pool, 5, partial(steps, "long"))
        await asyncio.to_thread(begun.wait)
        urgent = alone(pool, 1, partial(steps, "urgent"))
        await asyncio.sleep(0)
        urgent_sent.set()
        await asyncio.gather(long, urgent)

    run_in_pool(scenario)
    assert events == ["long", "urgent", "urgent", "urgent", "long", "long"]


def test_a_job_stays_with_the_worker_that_began_it():
    def runners():
        seen = set()
        for _ in range(50):
            seen.update((yield Step(Operation("flow", lambda runner, *_: time.sleep(0.001) or [runner]), [None])))
        return seen

    async def scenario(pool):
        return await asyncio.gather(*(pool.run(runners, partial(Urgency, rank)) for rank in range(6)))

    seen = run_in_pool(scenario, workers=3)
    assert {len(own) for own in seen} == {1} and len(set().union(*seen)) > 1


def test_a_failing_batch_fails_only_the_job_at_fault():
    async def scenario(pool):
        sizes, released = [], []
        pool._meters.count_batch = sizes.append
        with pool.scheduler._changed:  # so that the worker finds all three
            names = ("a", "bad", "b")
            jobs = [
                pool.run(partial(one_step, SOLVE, one), lambda: Urgency(1), partial(released.append, one))
                for one in names
            ]
            results = asyncio.gather(*jobs, return_exceptions=True)
            await asyncio.sleep(0)
        return await results, sizes, sorted(released)

    (first, error, second), sizes, released = run_in_pool(scenario)
    assert (first, second, sizes, released) == ("a", "b", [3, 1, 1, 1], ["a", "b", "bad"])
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_a_stuck_step_times_out_and_its_workers_other_jobs_start_again():
    begun, stuck_sent, release, starts = threading.Event(), threading.Event(), threading.Event(), []

    def stuck(runner):
        release.wait()
        yield

    def other(runner):
        starts.append(runner)
        begun.set()
        stuck_sent.wait()
        yield
        return "done"

    async def scenario(pool):
        jobs = [alone(pool, 2, other)]
        await asyncio.to_thread(begun.wait)
        jobs.append(alone(pool, 1, stuck))
        await asyncio.sleep(0)
        stuck_sent.set()
        return await asyncio.gather(*jobs, return_exceptions=True)

    result, error = run_in_pool(scenario, stall_seconds=0.5)
    release.set()
    assert isinstance(error, EngineError) and "no progress" in str(error)
    assert (result, len(set(starts))) == ("done", 2)


def test_steps_and_queueing_are_not_stalls():
    def slow(steps, runner):
        for _ in range(steps):
            time.sleep(0.05)
            yield
        return steps

    async def scenario(pool):
        return await asyncio.gather(alone(pool, 1, partial(slow, 30)), alone(pool, 2, partial(slow, 1)))

    assert run_in_pool(scenario, stall_seconds=1) == [30, 1]


def test_a_worker_that_cannot_start_is_reported():
    with pytest.raises(ZeroDivisionError):
        Workers(torch.device("cpu"), False, 1, Meters()).start(lambda: 1 / 0, FLOW)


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


def test_an_idle_voice_loses_its_pages_before_a_stream_that_waits_for_its_reader():
    blocks = BlockManager(SimpleNamespace(pages=2, page_bytes=10))
    with blocks.voice(b"a") as voice, blocks.stream(voice) as waiting, blocks.stream(voice) as other:
        blocks.grow(waiting, 1)
        with blocks.idle(waiting):
            with blocks.voice(b"b") as idle:
                blocks.grow(idle, 1)
            blocks.grow(other, 1)
        assert (len(waiting.pages), len(other.pages), idle.pages) == (1, 1, [])
