"""The interface of model runner V2, which GPUs use. A CPU engine runs V1, so here its buffers are filled by hand."""

import os
from dataclasses import asdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cosyvoice.llm.vllm import drift
from cosyvoice.models.registry import open_folder
from cosyvoice.models.sampling import SamplingParams, sample_rows


def test_slots_draw_what_the_pytorch_engine_does(endless_model):
    with mock.patch.dict(os.environ):
        from vllm import SamplingParams as VllmParams
        from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

        from cosyvoice.llm.vllm.model import SpeechSampler

    history, lengths = torch.full((4, 64), 1, dtype=torch.int32), torch.tensor([3, 20, 7, 5], dtype=torch.int32)
    buffers = [SimpleNamespace(gpu=tensor) for tensor in (history, lengths, lengths, lengths)]
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            hf_config=SimpleNamespace(cosyvoice_folder=endless_model, cosyvoice_lm_file="llm.pt")
        )
    )
    sampler = SpeechSampler(config, LogitsProcRequestState(torch.device("cpu"), 4, 7078, *buffers))

    def add(slot, draws):
        return sampler.add_request(slot, VllmParams(extra_args=draws and {"sampling": asdict(draws)}))

    for slot in range(4):
        add(slot, SamplingParams(99, 40, 40, 5, [0, 1, 2]))  # earlier occupants
    sampler.apply_staged_writes()
    rows = {
        2: (SamplingParams(1, 30, 10), []),
        0: (SamplingParams(2, 30, 0, 15, [2, 3, 0]), []),
        1: (SamplingParams(3, 30, 30), []),
    }
    assert all(add(slot, draws) for slot, (draws, _) in rows.items())
    assert not add(3, None)
    sampler.apply_staged_writes()

    slots, generator = torch.tensor([*rows, 3], dtype=torch.int32), torch.Generator().manual_seed(0)
    for step in range(30):
        logits = torch.randn(4, 6564, generator=generator)
        logits[:, [0, 1, 2, 3, 4, 5, 6561]] += 9  # few likely tokens, so that repeats and the bar both matter
        positions = lengths[slots].long() - 1 + step
        result = sampler.apply(logits.clone(), LogitsContext(slots, slots, slots.numpy(), None, None, positions, None))
        expected = sample_rows(logits[:3], list(rows.values()), open_folder(endless_model).lm.sampling, 6561)
        assert result[:3].argmax(dim=1).tolist() == expected.tolist()
        assert torch.equal(result[3], logits[3])
        for (slot, (_, drawn)), token in zip(rows.items(), expected.tolist(), strict=True):
            history[slot, lengths[slot] + step] = token
            drawn.append(token)


def test_an_engine_that_skips_our_sampler_is_noticed(endless_model):
    family, tokens, logprobs = open_folder(endless_model), [], []
    for _ in range(drift.PROBE_STEPS * len(drift.PROBE_REQUESTS)):
        logprobs += drift.likeliest(drift.decoder_logits(family, drift.probe_prompt(family.lm) + tokens, 1))
        tokens.append(max(logprobs[-1], key=logprobs[-1].get))
    with pytest.raises(drift.Drift, match="greedily"):
        drift.measure_drift(family, torch.float32, torch.device("cpu"), tokens, logprobs)
