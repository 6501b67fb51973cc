from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from cosyvoice.models.base import ChunkTask
from cosyvoice.models.cache import NULL_PAGE, LayerCache, chunk_mask
from cosyvoice.models.ops import Ops
from cosyvoice.runners.torch_runner import Runner
from tests.support.signals import snr
from tests.support.speech import solved


@pytest.fixture(scope="module", params=[False, True], ids=["keys and values", "compact"])
def model(family, request):
    return family.token2wav(10, compact_cache=request.param)


@pytest.fixture
def cache(model):
    return Runner(model).new_cache(24)


@pytest.fixture(scope="module")
def tokens(stages):
    return [*stages["prompt_tokens"].tolist(), *stages["speech_tokens"].tolist()]


@pytest.fixture(scope="module")
def task(stages, tokens):
    def make(stop, pages=(), cached=0):
        mel, speaker = torch.from_numpy(stages["prompt_mel"]), torch.from_numpy(stages["speaker"])
        return ChunkTask(tokens, mel, speaker, 25 * cached, stop, tuple(pages), cached)

    return make


def run(model, cache, tasks, chunked=True, max_chunks=0):
    return solved(Runner(model, max_chunks=max_chunks), tasks, cache, chunked)


def contents(cache, pages):
    return torch.cat([plane[pages].flatten() for plane in (*cache._kv.values(), *cache._histories.values())])


def test_noise(model, stages):
    assert torch.equal(model.flow.noise[:4].T, torch.from_numpy(stages["noise_head"]))


@pytest.mark.parametrize("mode", ["whole", "chunked"])
def test_encoder(model, stages, tokens, mode):
    masks = {
        name: chunk_mask(0, rate * len(tokens), 25 * rate if mode == "chunked" else None, torch.zeros(0))
        for name, rate in (("tokens", 1), ("frames", 2))
    }
    mu = model.flow.encoder(
        torch.tensor([[*tokens, -1, -1, -1]]), Ops(), {name: LayerCache(masks[name]) for name in masks}
    )
    assert snr(mu[0].T, stages[f"mu_{mode}"]) > 90


@pytest.mark.parametrize("mode", ["whole", "chunked"])
def test_velocity_and_mel(model, cache, stages, task, tokens, mode, monkeypatch):
    seen, plain = [], Runner.velocity

    def velocity(*args):
        seen.append(plain(*args))
        return seen[-1]

    monkeypatch.setattr(Runner, "velocity", velocity)
    [mel] = run(model, cache, [task(len(tokens))], mode == "chunked")
    assert snr(seen[0].transpose(1, 2), stages[f"first_velocity_{mode}"]) > 85
    assert snr(mel[74:].T, stages[f"mel_{mode}"]) > 85


@pytest.mark.parametrize(
    "steps",
    [
        [(25, 1), (50, 2), (75, 3), (100, 4), (125, 5), (149, 5)],
        [(75, 3), (125, 5), (149, 5)],
        [(75, 1), (125, 3), (149, 3)],
    ],
    ids=["chunk by chunk", "several at once", "too few pages"],
)
def test_chunks_join_into_the_one_shot_result(model, cache, stages, task, steps):
    pages, cached, start, pieces = [7, 2, 20, 1, 9], 0, 0, []
    for stop, count in steps:
        pieces += run(model, cache, [replace(task(stop, pages[:count], cached), start=start)])
        cached, start = count, stop
    assert snr(torch.cat(pieces)[74:].T, stages["mel_chunked"]) > 85


@pytest.mark.parametrize("max_chunks", [0, 8], ids=["exact", "padded and split"])
def test_a_batch_of_different_pasts_equals_each_alone(model, cache, task, max_chunks):
    run(model, cache, [task(25, [1])])
    run(model, cache, [task(125, [2, 3, 4, 5, 6])])
    tasks = [task(75, [1, 7, 8], 1), task(149, [2, 3, 4, 5, 6], 5), task(25, [9]), task(100, [1, 10], 1)]
    together, written = run(model, cache, tasks, max_chunks=max_chunks), contents(cache, [7, 8, 9, 10])
    for one, mel in zip(tasks, together, strict=True):
        assert snr(mel, run(model, cache, [one])[0]) > 90
    assert snr(written, contents(cache, [7, 8, 9, 10])) > 90


@pytest.mark.parametrize("max_chunks", [0, 8], ids=["exact", "padded"])
def test_a_step_writes_only_its_new_pages_and_reads_only_its_own(model, cache, task, max_chunks):
    run(model, cache, [task(25, [1])])
    [expected], voice = run(model, cache, [task(50, [1], 1)]), contents(cache, [1])
    for plane in (*cache._kv.values(), *cache._histories.values()):
        plane[2:] = torch.nan  # as a request that failed may leave them
    broken = replace(task(100, [4, 5, 6, 7], 3), speaker=torch.full([192], torch.nan))
    mel, *_ = run(
        model, cache, [task(50, [1, 2], 1), broken, replace(broken, cached=4, stop=110)], max_chunks=max_chunks
    )
    assert snr(mel, expected) > 90
    assert torch.equal(contents(cache, [1]), voice)
    assert contents(cache, [2]).isfinite().all()
    assert contents(cache, [3, 8]).isnan().all()
    assert not contents(cache, [NULL_PAGE]).any()


def test_a_chunk_projects_only_its_own_frames(model, cache, task):
    def work(cached):
        with FlopCounterMode(display=False) as counter:
            run(model, cache, [task(25 * cached + 25, range(1, cached + 2), cached)])
        counts = counter.get_flop_counts()["Global"]
        return counts[torch.ops.aten.addmm] + counts[torch.ops.aten.mm]

    assert work(1) == work(4) > 0


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def test_a_solver_step_takes_as_many_operations_for_any_streams_and_pages(model, cache, task):
    def operations(streams, cached):
        tasks = [task(25 * cached + 25, [*range(1, cached + 1), 10 + index], cached) for index in range(streams)]
        rows = (runner := Runner(model)).encode(tasks, cache=cache, chunked=True)
        with Operations() as counter:
            runner.solve(rows, cache=cache, chunked=True)
        return counter.count

    assert operations(2, 1) == operations(2, 4) == operations(9, 3) > 0
