"""What seeded weights would flatter, on a trained decoder."""

import re

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from cosyvoice import CosyVoice2, EngineError
from cosyvoice.models.qwen2 import BACKBONE, decoder_logits
from cosyvoice.models.registry import open_folder
from cosyvoice.models.sampling import SamplingParams
from cosyvoice.runners.onnx_cpu import OnnxLm
from cosyvoice.runners.torch_lm import Row
from tests.vllm_engine.test_exhaustive import install_plugin
from tools.calibrate_drift import TRAINED, planted_errors, write_folder

PROSE = """The ferry left at seven, an hour before the market opened, and most of the passengers slept through the
crossing. Those who stayed awake stood at the rail and watched the town grow smaller. A woman with two crates of
apples explained to anyone who would listen that the harvest had come early this year, because the spring had been
warm and dry. Prices were low, she said, but at least nothing had been lost to frost. On the far side, a bus was
waiting with its engine running. The driver counted heads, checked his watch and pulled away along the coast road,
which climbs through pine woods before it drops to the harbour. By the time they arrived, the square was already full.
Fish lay on ice under striped awnings, a baker was selling the last of his bread, and children ran between the stalls.
Nobody seemed to be in a hurry. At noon the church bell rang, the traders packed up what they had not sold, and within
half an hour the square was empty again, except for the gulls and a man with a broom, who worked slowly from one
corner to the other."""


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    write_folder(folder := tmp_path_factory.mktemp("trained"))
    return open_folder(folder)


@pytest.mark.slow
def test_int8_keeps_the_distribution_of_a_trained_lm(family, monkeypatch):
    words = Tokenizer.from_file(hf_hub_download(TRAINED, "tokenizer.json")).encode(PROSE.replace("\n", " ")).ids[:224]
    ids, table = family.lm.text_ids(words), (family.lm.backbone.text_vocab, family.lm.backbone.width)
    monkeypatch.setattr(
        type(family.lm), "head", lambda _, weights: (weights.take(f"{BACKBONE}.embed_tokens.weight", *table), None)
    )
    exact = decoder_logits(family, ids, len(ids)).log_softmax(dim=1)
    assert (len(words), -exact[range(223), words[1:]].mean() < 4) == (224, True)  # it does know English
    decoder, sampling = OnnxLm(family, int8=True, slots=1), SamplingParams(0, 1, 1)
    rows = (Row([token], position, [1, 2], sampling, ()) for position, token in enumerate(ids))
    given = torch.cat([decoder.step([row])[1][0] for row in rows]).log_softmax(dim=1)
    divergence = (exact.exp() * (exact - given)).sum(dim=1).mean()
    print(f"mean KL {divergence:.4f}, same top token {(exact.argmax(1) == given.argmax(1)).float().mean():.0%}")
    assert 0 < divergence <= 0.005


@pytest.mark.slow
def test_the_check_of_vllm_fails_each_planted_fault_even_in_bfloat16(family):
    errors = planted_errors(family)
    assert len(errors) == 4
    assert all(error > 1.5 * allowed for error, allowed in errors.values()), errors


@pytest.mark.exhaustive
def test_vllm_passes_its_check_in_bfloat16_with_room_to_spare(family):
    with CosyVoice2(family.folder.path, use_vllm=True, lm_dtype="bfloat16", device="cpu") as tts:
        error, allowed = map(float, re.search(r"off by (\S+), where (\S+)", tts.status().lm).groups())
    assert 0.01 < error < allowed / 1.5


@pytest.mark.exhaustive
def test_vllm_with_the_mildest_fault_does_not_load_in_bfloat16(family, tmp_path, monkeypatch):
    code = """
        def register():
            from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
            rotate = RotaryEmbedding.forward
            RotaryEmbedding.forward = lambda self, at, *rest: rotate(self, at + (len(at) == 1), *rest)
    """
    install_plugin(tmp_path, "vllm.general_plugins", code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EngineError, match="log-probabilities are off") as caught:
        CosyVoice2(family.folder.path, use_vllm=True, lm_dtype="bfloat16", device="cpu")
    print(caught.value)
