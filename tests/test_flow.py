from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.models.common.flow import Flow
from cosyvoice.models.common.paged_cache import FlowState
from cosyvoice.models.common.solver import FlowTask, eager_velocity, shareable_tokens, solve, state_layout
from cosyvoice.models.cosyvoice2.encoder import EncoderState
from tests.support.signals import snr

BLANK = FlowState()


@pytest.fixture(scope="module")
def flow(folder):
    return WeightFile(folder.flow).build(lambda weights: Flow(weights, folder.config.flow))


@pytest.fixture(scope="module")
def tokens(stages):
    return [*stages["prompt_tokens"].tolist(), *stages["speech_tokens"].tolist()]


@pytest.fixture(scope="module")
def task(stages, tokens):
    def make(stop, state=BLANK, keep=False):
        mel, speaker = torch.from_numpy(stages["prompt_mel"]), torch.from_numpy(stages["speaker"])
        return FlowTask(tokens, stop, mel, speaker, state, keep)

    return make


def run(flow, tasks, chunked=True, compact=False, velocity=None):
    layout = state_layout(flow, compact, torch.float32)
    steps = solve(flow, layout, velocity or partial(eager_velocity, flow), tasks, chunked=chunked)
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value


def test_noise(flow, stages):
    assert torch.equal(flow.noise[:4].T, torch.from_numpy(stages["noise_head"]))


@pytest.mark.parametrize("mode", ["whole", "chunked"])
def test_encoder(flow, stages, tokens, mode):
    mu, _ = flow.encoder(torch.tensor([tokens]), len(tokens), EncoderState(), chunked=mode == "chunked")
    assert snr(mu[0].T, stages[f"mu_{mode}"]) > 90


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("mode", ["whole", "chunked"])
def test_velocity_and_mel(flow, stages, task, tokens, mode, compact):
    seen = []

    def velocity(*args):
        seen.append(eager_velocity(flow, *args))
        return seen[-1]

    [(mel, _)] = run(flow, [task(len(tokens))], mode == "chunked", compact, velocity)
    assert snr(seen[0].transpose(1, 2), stages[f"first_velocity_{mode}"]) > 85
    assert snr(mel[74:].T, stages[f"mel_{mode}"]) > 85


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("stops", [[25, 50, 75, 100, 125, 149], [75, 125, 149]])
def test_chunks_join_into_the_one_shot_result(flow, stages, task, stops, compact):
    state, pieces = BLANK, []
    for stop in stops:
        [(mel, state)] = run(flow, [task(stop, state, keep=stop % 25 == 0)], compact=compact)
        pieces.append(mel)
    assert snr(torch.cat(pieces)[74:].T, stages["mel_chunked"]) > 85


@pytest.mark.parametrize("compact", [False, True])
def test_a_batch_of_different_histories_equals_each_alone(flow, task, compact):
    [(_, short)], [(_, long)] = (run(flow, [task(stop, keep=True)], compact=compact) for stop in (25, 125))
    tasks = [task(75, short, keep=True), task(149, long), task(25, keep=True)]
    for one, (mel, state) in zip(tasks, run(flow, tasks, compact=compact), strict=True):
        [(alone, alone_state)] = run(flow, [one], compact=compact)
        assert snr(mel, alone) > 90
        assert snr(state.tails, alone_state.tails) > 90
        assert snr(state.blocks[-1], alone_state.blocks[-1]) > 90


def test_a_chunk_projects_only_its_own_frames(flow, task):
    def work(start):
        [(_, state)] = run(flow, [task(start, keep=True)])
        with FlopCounterMode(display=False) as counter:
            run(flow, [task(start + 25, state, keep=True)])
        counts = counter.get_flop_counts()["Global"]
        return counts[torch.ops.aten.addmm] + counts[torch.ops.aten.mm]

    assert work(25) == work(100) > 0


def test_a_continued_state_shares_its_blocks_and_leaves_them_unchanged(flow, task):
    [(_, voice)] = run(flow, [task(25, keep=True)])
    before = voice.blocks[0].clone(), voice.tails.clone()
    [(_, stream)] = run(flow, [task(50, voice, keep=True)])
    assert stream.blocks[0] is voice.blocks[0]
    assert torch.equal(voice.blocks[0], before[0])
    assert torch.equal(voice.tails, before[1])
    assert [block.nbytes for block in stream.blocks] == [state_layout(flow, False, torch.float32).block_bytes(50)] * 2


def test_a_prompt_is_shared_only_as_far_as_its_own_look_ahead(folder):
    assert [shareable_tokens(folder.config.flow, n) for n in (0, 2, 27, 28, 52, 53)] == [0, 0, 0, 25, 25, 50]
