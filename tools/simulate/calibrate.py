"""Run the policies of the prototypes on the simulated card, beside what they gave on a real H200."""

import argparse
import asyncio
import math
import threading
import time
from concurrent.futures import Future
from functools import partial
from itertools import count
from types import SimpleNamespace

from cosyvoice.cli.bench import summarise, warm_up
from cosyvoice.cli.load import Library, Plan, gaps, run_load
from cosyvoice.engine import scheduler, task, workers
from cosyvoice.llm import in_process
from cosyvoice.models.cache import PageSpan
from cosyvoice.runners.cuda_graphs import flow_batches, rounded_up
from cosyvoice.runners.torch_runner import Runner
from tools.simulate.card import SLOWDOWN, TABLES, Card, _milliseconds, _sound
from tools.simulate.service import EXTREMES, SENTENCES, VOICES, loaded

policy = SimpleNamespace(rows=24, paced=False, continuous=False)
MEASURED = {  # listeners: first audio at p50 and p95
    "small": {64: (138, 244), 128: (184, 315), 192: (261, 438)},
    "small3": {128: (141, 257)},
}
ALONE = {"small": {"best": 54, "worst": 86}, "small3": {"best": 48}}
POLICIES = {(False, True): (251, 456), (True, False): (234, 414), (True, True): (194, 332)}  # on a slower host


async def stream(self, speech, table):
    """Every job is one chunk."""
    parts, chunk = self._parts, self._parts.geometry.chunk
    first_stop = math.ceil((self._prompt_tokens + self._first_tokens) / chunk) * chunk
    for stop in count((len(table.pages) + 1) * chunk, chunk):
        self._playhead.wanted = max(stop, first_stop) + parts.geometry.lookahead - self._prompt_tokens
        await speech.tokens.wait_for(stop + parts.geometry.lookahead - self._prompt_tokens)
        last, cached = speech.tokens.finish_reason is not None and self._known(speech) <= stop, len(table.pages)
        if not last:
            parts.blocks.grow(table, stop // chunk)
        end = self._known(speech) if last else stop
        samples = await self._step(speech, table, cached, end, first=stop == first_stop, last=last)
        if last or len(samples):
            with parts.blocks.idle(table):
                await self._emit(speech, samples, last)
        if last:
            return


def take_batch(self, waiting):
    lead = waiting[0]
    if not 0 < lead.tokens <= 25:
        return plain_take(self, [job for job in waiting if job is lead or job.tokens > 25])
    jobs = [job for job in waiting if job.procedure == lead.procedure and 0 < job.tokens <= 25][: policy.rows]
    self._waiting = [job for job in self._waiting if job not in jobs]
    return scheduler.Batch(jobs)


def next_batch(self, started, *, runs_lm=True):
    """Nothing cuts into a batch."""
    if started and started[-1].jobs[0].tokens and started[-1].jobs[0].urgency().is_stream:
        return started[-1]
    return plain_next(self, started, runs_lm=runs_lm)


def lm_steps(self, lead):
    def is_needed(sequence, is_alone):
        is_awaited = len(sequence.drawn) < getattr(sequence.request.urgency.__self__, "wanted", 1)
        return is_awaited and (is_alone or sequence.urgency().due < time.monotonic() + 0.6)

    while not lead.closed:
        others = self._open()
        if not policy.paced or any(is_needed(one, len(others) == 1) for one in others):
            self._step(self._schedule(lead))
        else:
            time.sleep(0.0004)
        yield


class Solver:
    """On a thread of its own, with each row at its own step."""

    def __init__(self, card):
        self.card, self.active, self.changed = card, [], threading.Condition()
        threading.Thread(target=self.work, daemon=True).start()

    def encode(self, cache, runner, tasks):
        spans = [PageSpan(one.block_table, one.cached, one.stop - one.cached * 25) for one in tasks]
        for own, shape in flow_batches(spans, 25, True, runner.max_chunks):
            runner.encode(cache, [tasks[i] for i in own], [spans[i] for i in own], shape)
        yield
        return [None] * len(tasks)

    def vocode(self, runner, tasks):
        def solve(tasks, cache, chunked):
            return [_sound(2 * (one.stop - one.start), 80) for one in tasks]
            yield

        only_vocoder = SimpleNamespace(solve=solve, vocoder=runner.vocoder, vocode=runner.vocode)
        return (yield from Runner.step(only_vocoder, tasks, cache=None, chunked=True))

    def work(self):
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.active)
                rows = sorted(self.active, key=lambda row: row.due)[: policy.rows]
            size = rounded_up(len(rows), (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64))
            self.card.run(_milliseconds(TABLES["CosyVoice2"].solver_step, size))
            for row in rows:
                row.step += 1
            with self.changed:
                self.active = [row for row in self.active if row.step < 10]
            for row in rows:
                if row.step == 10:
                    row.done.set_result(None)

    async def run(self, job, on_a_worker):
        vars(self).setdefault("encoding", partial(self.encode, job.procedure.keywords["cache"]))
        if job.urgency().due > time.monotonic() + 0.5:
            await asyncio.sleep(0.04 - time.monotonic() % 0.04)
        await on_a_worker(scheduler.Job(self.encoding, job.task, job.urgency, job.tokens))
        with self.changed:
            self.active.append(row := SimpleNamespace(step=0, due=job.urgency().due, done=Future()))
            self.changed.notify()
        await asyncio.wrap_future(row.done)
        result = await on_a_worker(scheduler.Job(self.vocode, job.task, job.urgency, job.tokens))
        job.release()
        return result


async def run(self, job):
    if job.first_stage == "flow":
        job.tokens = job.task.stop - 25 * job.task.cached  # not alone, as a first chunk is on a CPU
    if policy.continuous and 0 < job.tokens <= 25:
        return await solver.run(job, partial(plain_run, self))
    return await plain_run(self, job)


def listen(tts, name, listeners, measured):
    found = run_load(Library(tts), Plan(listeners, SENTENCES, math.inf, 20, list(VOICES), listen=True))
    first, dry = summarise(found)["first_audio_ms"], sum(sum(gaps(one.arrivals)) > 0.02 for one in found.trials)
    figures = f"{first['p50']:.0f} / {first['p95']:.0f}, {dry} of {len(found.trials)} dry"
    print(f"{name}, {listeners} listeners: {figures}; the card gave {measured[0]} / {measured[1]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="small")
    parser.add_argument("--slowdown", type=float, default=SLOWDOWN)
    parser.add_argument("--parts", nargs="+", default=["alone", "default", "policies"])
    args = parser.parse_args()
    plain_take, plain_next, plain_run = scheduler.Scheduler._take_batch, scheduler.Scheduler.next, workers.Workers.run
    task.RequestTask._stream, in_process.InProcessLM._steps, workers.Workers.run = stream, lm_steps, run
    scheduler.Scheduler._take_batch, scheduler.Scheduler.next = take_batch, next_batch
    solver = Solver(card := Card(args.slowdown))
    with loaded(args.size, card, free_gb=135, max_requests=1024) as tts:
        warm_up(Library(tts), "H", [*VOICES, *EXTREMES])
        for voice, measured in ALONE[args.size].items() if "alone" in args.parts else ():
            alone = summarise(run_load(Library(tts), Plan(1, ["Go on now."], 5, math.inf, [voice])))
            figures = f"{alone['first_audio_ms']['p50']:.0f} ms, RTF {alone['real_time_factor']['p50']:.3f}"
            print(f"alone, after the {voice} prompt: {figures}; the card gave {measured}", flush=True)
        for listeners, measured in MEASURED[args.size].items() if "default" in args.parts else ():
            listen(tts, "whole batches, LM flat out", listeners, measured)
        for (policy.continuous, policy.paced), measured in POLICIES.items() if "policies" in args.parts else ():
            policy.rows = 32
            listen(tts, f"continuous {policy.continuous}, paced {policy.paced}", 128, measured)
