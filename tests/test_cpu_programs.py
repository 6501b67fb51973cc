"""The LM and the estimator as single calls of onnxruntime, which is the default on a CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from cosyvoice import AutoModel, CosyVoice2, CosyVoiceWarning, EngineError
from cosyvoice.backends.onnx import open_program
from cosyvoice.backends.parity import require_parity
from cosyvoice.llm.onnx_decoder import OnnxDecoder
from cosyvoice.llm.paged_decoder import Row
from cosyvoice.llm.sampling import SamplingParams
from cosyvoice.llm.vllm.drift import decoder_logits
from cosyvoice.models.common import onnx_writer
from cosyvoice.models.common.qwen2 import BACKBONE
from cosyvoice.models.registry import open_folder
from tests.support.conformance import check_case, check_cases_at_once
from tests.support.speech import CPU
from tools.calibrate_drift import TRAINED, write_folder

pytestmark = pytest.mark.filterwarnings("ignore:The transcript is too short")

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


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def test_they_are_the_default_and_eager_rules_them_out(tts, small_model, tmp_path):
    assert "onnxruntime" in tts.status().lm and "onnxruntime" in tts.status().backend
    with CosyVoice2(small_model, device="cpu", flow_backend="eager") as plain:
        assert "onnxruntime" not in plain.status().lm + plain.status().backend
        check_case(plain, tmp_path, "stream")


@pytest.mark.parametrize("model", ["small_model", "small3_model"])
def test_the_estimator_equals_pytorchs_and_holds_its_own_weights(request, model, two_cores):
    graph = open_folder(request.getfixturevalue(model)).token2wav(10, False).graphs[0]
    expected, program = graph.probe(CPU), graph.program(int8=False)
    session = open_program(program)
    for weight in program.weights.values():
        weight.fill(np.nan)
    require_parity(graph.probe(replace(CPU, sessions={graph.name: session})), expected, 100)


def test_wrong_ones_give_way_to_pytorch_unless_int8_was_asked_for(model_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("COSYVOICE_CACHE", str(tmp_path / "cache"))
    product = onnx_writer.float_product
    monkeypatch.setattr(onnx_writer, "float_product", lambda x, weight: product(x, weight * 1.1))
    with pytest.warns(CosyVoiceWarning, match="Falling back to PyTorch") as caught:
        tts = AutoModel(model_copy, device="cpu")
    with tts:
        assert len(caught) == 2
        check_case(tts, tmp_path, "stream")
    monkeypatch.setattr("cosyvoice.llm.onnx_decoder.int8_by_groups", lambda x, weight: product(x, weight.flip(0)))
    with pytest.raises(EngineError, match="agrees with PyTorch to only"):
        AutoModel(model_copy, device="cpu", quantize="int8", flow_backend="torch")


def test_on_two_cores_the_audio_is_the_same(small_model, tmp_path, two_cores):
    with CosyVoice2(small_model, device="cpu") as tts:
        check_cases_at_once(tts, tmp_path, ["stream", "stream_vc", "stream_sft", "speed"])


@pytest.mark.slow
def test_int8_keeps_the_distribution_of_a_trained_lm(tmp_path, monkeypatch):
    write_folder(tmp_path)
    family = open_folder(tmp_path)
    words = Tokenizer.from_file(hf_hub_download(TRAINED, "tokenizer.json")).encode(PROSE.replace("\n", " ")).ids[:224]
    ids, table = family.lm.text_ids(words), (family.lm.backbone.text_vocab, family.lm.backbone.width)
    monkeypatch.setattr(
        type(family.lm), "head", lambda _, weights: (weights.take(f"{BACKBONE}.embed_tokens.weight", *table), None)
    )
    exact = decoder_logits(family, ids, len(ids)).log_softmax(dim=1)
    assert (len(words), -exact[range(223), words[1:]].mean() < 4) == (224, True)  # it does know English
    decoder, sampling = OnnxDecoder(family, int8=True, places=1), SamplingParams(0, 1, 1)
    rows = (Row([token], position, [1, 2], sampling, ()) for position, token in enumerate(ids))
    given = torch.cat([decoder.run([row])[1] for row in rows]).log_softmax(dim=1)
    divergence = (exact.exp() * (exact - given)).sum(dim=1).mean()
    print(f"mean KL {divergence:.4f}, same top token {(exact.argmax(1) == given.argmax(1)).float().mean():.0%}")
    assert 0 < divergence <= 0.005
