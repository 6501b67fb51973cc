"""The interface of model runner V2, which GPUs use. A CPU engine runs V1, so here its buffers are filled by hand."""

from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

from cosyvoice._environment import environment_defaults
from cosyvoice.checkpoint.folder import ModelFolder
from cosyvoice.llm.sampling import Draws, sample_rows
from cosyvoice.llm.vllm import drift


def test_slots_draw_what_the_pytorch_engine_does(endless_model):
    with environment_defaults({}):
        from vllm import SamplingParams
        from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

        from cosyvoice.llm.vllm.sampler import SpeechSampler

    history, lengths = torch.full((4, 64), 1, dtype=torch.int32), torch.tensor([3, 20, 7, 5], dtype=torch.int32)
    buffers = [SimpleNamespace(gpu=tensor) for tensor in (history, lengths, lengths, lengths)]
    config = SimpleNamespace(model_config=SimpleNamespace(hf_config=SimpleNamespace(cosyvoice_folder=endless_model)))
    sampler = SpeechSampler(config, LogitsProcRequestState(torch.device("cpu"), 4, 7078, *buffers))

    def add(slot, draws):
        return sampler.add_request(slot, SamplingParams(extra_args=draws and {"draws": asdict(draws)}))

    for slot in range(4):
        add(slot, Draws(99, 40, 40, 5, [0, 1, 2]))  # earlier occupants
    sampler.apply_staged_writes()
    rows = {2: (Draws(1, 30, 10), []), 0: (Draws(2, 30, 0, 15, [2, 3, 0]), []), 1: (Draws(3, 30, 30), [])}
    assert all(add(slot, draws) for slot, (draws, _) in rows.items())
    assert not add(3, None)
    sampler.apply_staged_writes()

    slots, generator = torch.tensor([*rows, 3], dtype=torch.int32), torch.Generator().manual_seed(0)
    for step in range(30):
        logits = torch.randn(4, 6564, generator=generator)
        logits[:, [0, 1, 2, 3, 4, 5, 6561]] += 9  # few likely tokens, so that repeats and the bar both matter
        positions = lengths[slots].long() - 1 + step
        result = sampler.apply(logits.clone(), LogitsContext(slots, slots, slots.numpy(), None, None, positions, None))
        expected = sample_rows(logits[:3], list(rows.values()), ModelFolder(endless_model).config.lm.sampling, 6561)
        assert result[:3].argmax(dim=1).tolist() == expected.tolist()
        assert torch.equal(result[3], logits[3])
        for (slot, (_, drawn)), token in zip(rows.items(), expected.tolist(), strict=True):
            history[slot, lengths[slot] + step] = token
            drawn.append(token)


def test_an_engine_that_skips_our_sampler_is_noticed(endless_model):
    folder, tokens, logprobs = ModelFolder(endless_model), [], []
    for _ in range(drift.PROBE_DRAWS.count):
        top = drift.decoder_logits(folder, drift.probe_prompt(folder.config.lm) + tokens, 1)[0].log_softmax(0).topk(20)
        tokens.append(int(top.indices[0]))
        logprobs.append(dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
    with pytest.raises(drift.Drift, match="greedily"):
        drift.measure_drift(folder, torch.float32, tokens, logprobs)
