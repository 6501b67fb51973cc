"""Small helpers for tests that drive the engine."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional as F

from cosyvoice.engine.options import Options
from cosyvoice.models.ops import Ops
from cosyvoice.runners import RunnerOptions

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
    workers, tasks = tts._engine.parts.workers, []
    run = workers.run

    def recording(job):
        if job.task is not None:
            tasks.append(job.task)
        return run(job)

    monkeypatch.setattr(workers, "run", recording)
    return tasks


def before_each_batch(tts, monkeypatch, action):
    """Have a worker call `action` with the size of each batch of the flow that it begins."""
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
            [vocoder.plan(state, piece, first=index == 0, last=index == len(pieces) - 1)]
        )
        audio.append(samples)
    return torch.cat(audio)


def pitch_of(vocoder, mel):
    padding = (vocoder.pitch.before, vocoder.pitch.after)
    return vocoder.pitch(F.pad(mel, (0, 0, *padding))[None], F.pad(torch.ones(1, len(mel)), padding), Ops())[0]


def source_of(vocoder, f0, seed=0):
    """Of a whole utterance."""
    vocoder.source.draw_noise(len(f0) * vocoder.config.frame_samples)
    turns = vocoder.harmonic_turns(vocoder.phases(f0[None], torch.zeros(1, dtype=torch.long))[:, 1:])
    return vocoder.source(f0[None], turns, f0[None] >= 0, torch.tensor([vocoder.source.noise_start(seed)]))[0]


def finished(steps):
    """What a generator of steps returns."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


@contextmanager
def beside_many(tts, count):
    """Keep `speak_many` of so many long texts under way. Leaving closes the model, which ends it."""
    with ThreadPoolExecutor(1) as threads:
        work = threads.submit(tts.speak_many, [LONG_TEXT] * count, text_frontend=False)
        wait_until(lambda: tts.status().open_requests and tts._engine.parts.lm._slots._holders)
        try:
            yield
            assert not work.done()
        finally:
            tts.close()


def silences(samples, at_least, rate=24000):
    """The start and end, in seconds, of each stretch between two sounds that stays under -40 dBFS."""
    loud = np.flatnonzero(np.abs(samples) > 0.01) / rate
    return [(loud[index], loud[index + 1]) for index in np.flatnonzero(np.diff(loud) >= at_least)]
