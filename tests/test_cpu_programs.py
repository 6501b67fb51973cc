"""The LM and the estimator as single calls of onnxruntime, which is the default on a CPU."""

import numpy as np
import pytest
import torch

from cosyvoice import AutoModel, CosyVoice2, CosyVoiceWarning, EngineError
from cosyvoice.models.registry import open_folder
from cosyvoice.runners import onnx_writer
from cosyvoice.runners.check import probe, require_parity
from cosyvoice.runners.onnx_cpu import OnnxRunner, write_estimator
from cosyvoice.runners.onnx_session import open_program
from cosyvoice.runners.torch_runner import Runner
from tests.support.conformance import check_case, check_cases_at_once
from tests.support.signals import snr
from tests.support.speech import joined
from tools.mel_error import audio_of, mel_of

pytestmark = pytest.mark.filterwarnings("ignore:The transcript is too short")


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
    model = open_folder(request.getfixturevalue(model)).token2wav(10, False)
    expected, program = probe(Runner(model)), write_estimator(model.flow, int8=False)
    session = open_program(program)
    for weight in program.weights.values():
        weight.fill(np.nan)
    require_parity(probe(OnnxRunner(model, session)), expected, 100)


def test_wrong_ones_give_way_to_pytorch_unless_int8_was_asked_for(model_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("COSYVOICE_CACHE", str(tmp_path / "cache"))
    product = onnx_writer.float_product
    monkeypatch.setattr(onnx_writer, "float_product", lambda x, weight: product(x, weight * 1.1))
    with pytest.warns(CosyVoiceWarning, match="Falling back to PyTorch") as caught:
        tts = AutoModel(model_copy, device="cpu")
    with tts:
        assert len(caught) == 2
        check_case(tts, tmp_path, "stream")
    monkeypatch.setattr("cosyvoice.runners.onnx_cpu.int8_by_groups", lambda x, weight: product(x, weight.flip(0)))
    with pytest.raises(EngineError, match="LM agrees with float32 PyTorch"):
        AutoModel(model_copy, device="cpu", quantize="int8", flow_backend="torch")


@pytest.mark.parametrize("model", ["small_model", "small3_model"])
def test_int8_takes_bfloat16_for_the_vocoder_only_where_the_processor_has_it(request, model, monkeypatch):
    folder = request.getfixturevalue(model)
    with AutoModel(folder, device="cpu") as tts:
        exact = audio_of(tts, mel := mel_of(tts))
    for has_it, least, most in [(False, 100, np.inf), (True, 35, 70)]:
        monkeypatch.setattr("cosyvoice.runners.has_bfloat16", lambda has_it=has_it: has_it)
        with AutoModel(folder, device="cpu", quantize="int8") as tts:
            assert least < snr(audio_of(tts, mel), exact) <= most
            assert np.abs(joined(tts.stream("Hi.", seed=0))).max() > 0.01


@pytest.mark.parametrize("inputs", [896, 72, 35])
def test_int8_by_groups_spreads_an_outlier_and_takes_any_width(inputs):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(16, inputs, generator=generator), torch.randn(2, 3, inputs, generator=generator)
    if inputs % 64 == 0:  # as in trained models: huge inputs that meet small weights
        x[..., ::64], weight[:, ::64] = 60, 0
    writer = onnx_writer.Writer()
    program = writer.finish([onnx_writer.int8_by_groups(writer.input("x", np.float32, 3, inputs), weight)])
    assert snr(open_program(program)({"x": x.numpy()})[0], x @ weight.T) > (20 if inputs % 64 == 0 else 38)


def test_on_two_cores_the_audio_is_the_same(small_model, tmp_path, two_cores):
    with CosyVoice2(small_model, device="cpu") as tts:
        check_cases_at_once(tts, tmp_path, ["stream", "stream_vc", "stream_sft", "speed"])
