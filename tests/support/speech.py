"""Small helpers for tests that drive the engine."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional as F

from cosyvoice.engine.options import Options
from cosyvoice.models.base import ChunkTask
from cosyvoice.models.ops import Ops
from cosyvoice.runners import RunnerOptions
from tests.support.signals import snr

PROMPT_TEXT = "A short prompt."
TEXT = "Thanks a lot then."
LONG_TEXT = "This goes on for a good while longer, and then for some more, and more. "


def joined(outputs):
    """The samples of `Chunk`s, or of what `inference_*` yields."""
    parts = [out["tts_speech"][0].numpy() if isinstance(out, dict) else out.samples for out in outputs]
    return np.concatenate([np.zeros(0, np.float32), *parts])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def rewrite(path, change):
    """Replace a linked file with a changed copy. `change` takes and returns its tensors, or its text."""
    content = torch.load(path) if path.suffix == ".pt" else path.read_text(encoding="utf-8")
    path.unlink()
    if path.suffix == ".pt":
        torch.save(change(content), path)
    else:
        path.write_text(change(content), encoding="utf-8")


def record_jobs(tts, monkeypatch):
    """A list that gains the task of each flow job as it is submitted."""
    steps, tasks = tts._engine.parts.steps, []
    audio = steps.audio
    monkeypatch.setattr(steps, "audio", lambda task, chunked: tasks.append(task) or audio(task, chunked))
    return tasks


def before_each_batch(tts, monkeypatch, action):
    """Have a worker call `action` with the size of each step of the solver that it begins."""
    monkeypatch.setattr(tts._engine.meters, "count_batch", action)


def as_on_a_gpu(monkeypatch, max_chunks=4):
    """Have models that are loaded from now on pad their batches, and use the buffers of CUDA graphs."""
    monkeypatch.setattr(RunnerOptions, "max_chunks", max_chunks)


def with_options(monkeypatch, **changes):
    """Have models that are loaded from now on take options that only a GPU would."""
    plain = Options.__init__
    monkeypatch.setattr(Options, "__init__", lambda self, **fields: plain(self, **fields | changes))


def vocoded(runner, mel, sizes, seed=0):
    """The audio of one utterance that comes in pieces of these sizes."""
    vocoder, audio, pieces = runner.vocoder, [], mel.split(sizes)
    state = vocoder.blank_state(seed)
    for index, piece in enumerate(pieces):
        [(samples, state)] = runner.vocode(
            [vocoder.plan(state, piece.numpy(), first=index == 0, last=index == len(pieces) - 1)]
        )
        audio.append(samples)
    return torch.from_numpy(np.concatenate(audio))


def pitch_of(vocoder, mel):
    padding = (vocoder.pitch.before, vocoder.pitch.after)
    return vocoder.pitch(F.pad(mel, (0, 0, *padding))[None], F.pad(torch.ones(1, len(mel)), padding), Ops())[0]


def source_of(vocoder, f0, seed=0):
    """Of a whole utterance."""
    vocoder.source.draw_noise(len(f0) * vocoder.config.frame_samples)
    turns = vocoder.harmonic_turns(vocoder.phases(f0[None], torch.zeros(1, dtype=torch.long))[:, 1:])
    return vocoder.source(f0[None], turns, f0[None] >= 0, torch.tensor([vocoder.source.noise_start(seed)]))[0]


def finished(runner, steps):
    """What a job returns, if each of its steps runs alone."""
    results = None
    try:
        while True:
            operation, rows, _ = steps.send(results)
            results = operation.run(runner, list(rows), 1)
    except StopIteration as end:
        return end.value


def solved(runner, tasks, cache, chunked=True):
    """Each task's mel from its `start` on, from one batch."""
    rows = runner.solve(
        runner.encode(tasks, cache=cache, chunked=chunked), runner.flow.steps, cache=cache, chunked=chunked
    )
    ends = [(task.start - 25 * task.cached, task.stop - 25 * task.cached) for task in tasks]
    return [torch.from_numpy(row.mel[2 * start : 2 * stop]) for row, (start, stop) in zip(rows, ends, strict=True)]


@contextmanager
def beside_many(tts, count):
    """Keep `speak_many` of so many long texts under way. Leaving closes the model, which ends it."""
    with ThreadPoolExecutor(1) as threads:
        work = threads.submit(tts.speak_many, [LONG_TEXT] * count, text_frontend=False)
        wait_until(lambda: tts.status().open_requests and tts._engine.parts.lm._holders)
        try:
            yield
            assert not work.done()
        finally:
            tts.close()


def silences(samples, at_least, rate=24000):
    """The start and end, in seconds, of each stretch between two sounds that stays under -40 dBFS."""
    loud = np.flatnonzero(np.abs(samples) > 0.01) / rate
    return [(loud[index], loud[index + 1]) for index in np.flatnonzero(np.diff(loud) >= at_least)]


def check_every_step_offset(runner, least_db):
    """One more stream joins at each step of the solver, with a page behind it. Each must equal itself alone."""
    steps, generator = runner.flow.steps, torch.Generator().manual_seed(0)
    cache, tasks = runner.new_cache(2 * steps), []
    for index in range(steps):
        tokens, speaker = (
            torch.randint(6561, (53,), generator=generator).tolist(),
            torch.randn(192, generator=generator),
        )
        tasks.append(ChunkTask(tokens, torch.zeros(0, 80), speaker, 0, 25, (1 + index,)))
    solved(runner, tasks, cache)
    tasks = [
        replace(one, start=25, stop=50, block_table=(1 + i, 1 + steps + i), cached=1) for i, one in enumerate(tasks)
    ]
    rows, together, where = [], [], {"cache": cache, "chunked": True}
    for turn in range(2 * steps - 1):
        rows = runner.solve(rows + (runner.encode([tasks[turn]], **where) if turn < steps else []), **where)
        if rows[0].mel is not None:
            together.append(rows.pop(0).mel)
    written = [plane[1 + steps :].clone() for plane in (cache._kv["estimator"], cache._histories["estimator"])]
    for task, mel in zip(tasks, together, strict=True):
        assert snr(mel, solved(runner, [task], cache)[0]) > least_db
    for before, plane in zip(written, (cache._kv["estimator"], cache._histories["estimator"]), strict=True):
        assert snr(before.cpu(), plane[1 + steps :].cpu()) > least_db
