"""The LM and the estimator as single calls of onnxruntime, which is the default on a CPU."""

import errno

import numpy as np
import pytest
import torch

from cosyvoice import AutoModel, CosyVoice2, CosyVoiceWarning, EngineError
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.models.flow import ESTIMATOR
from cosyvoice.models.registry import open_folder
from cosyvoice.runners import onnx_writer
from cosyvoice.runners.check import probe, probe_flow, require_parity
from cosyvoice.runners.onnx_cpu import OnnxRunner, quantize_cache, write_estimator
from cosyvoice.runners.onnx_session import kept_program, open_program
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
    runner = OnnxRunner(model, program)
    for weight in program.weights.values():
        weight.fill_(np.nan)
    require_parity(probe(runner), expected, 100)


@pytest.mark.parametrize(("model", "share"), [("small_model", 0.4), ("small3_model", 0.5)])
def test_a_quantized_cache_is_smaller_and_gives_the_same_flow(request, model, share, two_cores):
    """The products stay in float32, so that the cache's effects can be judged too."""
    model = open_folder(request.getfixturevalue(model)).token2wav(10, False)
    expected, sizes = probe_flow(Runner(model)), [model.flow.cache_specs()[ESTIMATOR]]
    quantize_cache(model.flow.estimator)
    sizes.append(model.flow.cache_specs()[ESTIMATOR])
    before, after = (spec.kv_width * spec.kv_dtype.itemsize for spec in sizes)
    assert after <= share * before
    require_parity(probe_flow(OnnxRunner(model, write_estimator(model.flow, int8=False))), expected, 35)


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}])
def test_a_second_load_writes_no_program_and_keeps_no_copy_of_float_weights(model_copy, tmp_path, monkeypatch, options):
    monkeypatch.setenv("COSYVOICE_CACHE", str(tmp_path / "cache"))

    def speech():
        with CosyVoice2(model_copy, device="cpu", **options) as tts:
            return tts.speak("Hi.", seed=0).samples

    first, programs = speech(), sorted((tmp_path / "cache").glob("program-*.derived"))
    stored = [weight for path in programs for weight in torch.load(path)[1].values() if not isinstance(weight, str)]
    assert (len(programs), bool(stored), any(weight.is_floating_point() for weight in stored)) == (
        2,
        bool(options),
        False,
    )
    with monkeypatch.context() as patch:
        patch.setattr(onnx_writer.Writer, "__init__", None)
        assert np.array_equal(speech(), first)
    programs[0].write_bytes(programs[0].read_bytes()[:-99])
    assert np.array_equal(speech(), first)


def test_a_full_cache_costs_only_the_reuse_of_a_program(small_model, tmp_path, monkeypatch):
    def full(_, file):
        raise OSError(errno.ENOSPC, "No space left on device")

    flow, writes = open_folder(small_model).token2wav(10, False).flow, []
    monkeypatch.setattr(torch, "save", full)
    program = kept_program(
        DerivedFiles(tmp_path), [], flow.estimator, lambda: writes.append(write_estimator(flow, True)) or writes[-1]
    )
    assert ([program], list(tmp_path.glob("*.derived"))) == (writes, [])


def test_wrong_ones_give_way_to_pytorch_unless_int8_was_asked_for(model_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("COSYVOICE_CACHE", str(tmp_path / "cache"))
    product = onnx_writer.float_product
    monkeypatch.setattr(onnx_writer, "float_product", lambda x, weight, bias: product(x, weight * 1.1, bias))
    with pytest.warns(CosyVoiceWarning, match="Falling back to PyTorch") as caught:
        tts = AutoModel(model_copy, device="cpu")
    with tts:
        assert len(caught) == 2
        check_case(tts, tmp_path, "stream")
    monkeypatch.setattr(
        "cosyvoice.runners.onnx_cpu.int8_by_groups", lambda x, weight, bias: product(x, weight.flip(0), bias)
    )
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
    program = writer.finish([onnx_writer.int8_by_groups(writer.input("x", np.float32, 3, inputs), weight, None)])
    assert snr(open_program(program)({"x": x.numpy()})[0], x @ weight.T) > (20 if inputs % 64 == 0 else 38)


def test_on_two_cores_the_audio_is_the_same(small_model, tmp_path, two_cores):
    with CosyVoice2(small_model, device="cpu") as tts:
        check_cases_at_once(tts, tmp_path, ["stream", "stream_vc", "stream_sft", "speed"])
