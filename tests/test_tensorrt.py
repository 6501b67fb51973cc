"""The real pool and TensorRT code, on a stand-in. No TensorRT engine is built here; tests/test_gpu.py does that."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from cosyvoice import CosyVoice2, CosyVoiceWarning, EngineError
from cosyvoice.runners import tensorrt
from tests.support.conformance import check_case, check_cases_at_once
from tests.support.fake_tensorrt import FakeTensorRt
from tests.support.signals import snr, voice_like
from tests.support.speech import as_on_a_gpu, joined, with_options

pytestmark = pytest.mark.slow


@pytest.fixture
def trt(monkeypatch, request):
    """Each test has a version of its own, and so its own plans; the exported graphs are shared."""
    fake = FakeTensorRt(f"{getattr(request, 'param', '11.4')}+{request.node.name}")
    monkeypatch.setattr(tensorrt, "load_tensorrt", lambda device: fake)
    as_on_a_gpu(monkeypatch)
    return fake


def load(model, **options):
    return CosyVoice2(model, device="cpu", compact_state=True, **{"flow_backend": "tensorrt"} | options)


@pytest.mark.parametrize("trt", ["10.16", "11.4"], indirect=True)
def test_workers_with_their_own_contexts_match_the_reference(small_model, trt, tmp_path, monkeypatch):
    with load(small_model, trt_concurrent=2) as tts:
        for network in (tts._engine.flow.model.flow.estimator, tts._engine.flow.model.vocoder.body):
            monkeypatch.setattr(network, "forward", None)  # nothing here may go round the engine
        check_cases_at_once(tts, tmp_path, ["stream", "stream_vc", "zero_shot"])
    assert len({thread for context in trt.contexts for thread in context.threads}) == 2
    assert trt.counts["build_serialized_network"] == 2
    assert len({id(context.profile) for context in trt.contexts}) > 2


def test_a_call_outside_every_profile_runs_on_pytorch(small_model, tts, trt):
    source = voice_like(21, 16000, 150)  # twice that is more frames than any profile takes
    with load(small_model, flow_steps=1) as ours, CosyVoice2(small_model, device="cpu", flow_steps=1) as plain:
        assert snr(*(joined(model.inference_vc(source, source)) for model in (ours, plain))) > 35


def test_plans_are_reused_and_a_refused_one_is_rebuilt(small_model, trt):
    builds = []
    for refusals in (0, 0, 1):
        trt.failures["deserialize_cuda_engine"] = refusals
        load(small_model).close()
        builds.append(trt.counts["build_serialized_network"])
    trt.__version__ += ".1"
    load(small_model).close()
    assert [*builds, trt.counts["build_serialized_network"]] == [2, 2, 3, 5]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("parse", "not supported"), ("build_serialized_network", "build the estimator"),
        ("deserialize_cuda_engine", "load the estimator"), ("create_execution_context", "context"),
        ("execute_async_v3", "execute"), (1.02, "agrees with float32 PyTorch to [345]"), (float("nan"), "nan dB"),
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:.*Falling back to tensorrt")
def test_a_failure_is_an_error_if_named_and_otherwise_falls_back(
    small_model, trt, monkeypatch, tmp_path, fault, reason
):
    if isinstance(fault, str):
        trt.failures[fault] = 99
    else:
        trt.distort = lambda outputs: [outputs[0] * fault, *outputs[1:]]
    with pytest.raises(EngineError, match=reason):
        load(small_model)

    with_options(monkeypatch, prefer_tensorrt=True)
    with (
        pytest.warns(CosyVoiceWarning, match=f"{reason}.*Falling back to PyTorch"),
        load(small_model, flow_backend=None) as tts,
    ):
        assert tts._engine.flow.name == "torch, CUDA graphs"
        check_case(tts, tmp_path, "stream_sft")


def test_a_build_that_failed_is_repeated_only_on_request(small_model, trt, monkeypatch):
    trt.failures["build_serialized_network"] = 1
    with_options(monkeypatch, prefer_tensorrt=True)
    for _ in range(2):
        with pytest.warns(CosyVoiceWarning, match="could not build.*tries again"):
            load(small_model, flow_backend=None).close()
    assert trt.counts["build_serialized_network"] == 1
    with load(small_model) as tts:
        assert tts._engine.flow.name == "tensorrt, CUDA graphs"


def test_failed_calls_lose_no_context(small_model, trt, tmp_path):
    with load(small_model) as tts:
        for _ in range(3):
            trt.failures["execute_async_v3"] = 1
            with pytest.raises(EngineError, match="could not execute"):
                tts.speak("Hi.")
        check_case(tts, tmp_path, "sft")


def test_without_a_gpu(small_model):
    with pytest.raises(EngineError, match="needs a CUDA GPU"):
        load(small_model)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the bindings are for Linux")
@pytest.mark.parametrize("trt", ["10.16.1.11", "11.4.0.106"], indirect=True)
def test_our_calls_exist_in_the_real_bindings(small_model, trt, tmp_path):
    trt.failures["parse"] = 1
    with pytest.raises(EngineError):
        load(small_model)
    with load(small_model) as tts:
        check_case(tts, tmp_path, "zero_shot")
    version = trt.__version__.partition("+")[0]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, f"tensorrt-cu13-bindings=={version}"], check=True)

    wrong = [["Builder", "build_engine", []], ["IExecutionContext", "execute_async_v3", ["str"]]]
    given = {"uses": [*trt.uses, *wrong], "strongly_typed": trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED}
    script = Path(__file__).parent / "support" / "check_tensorrt_bindings.py"
    command = [sys.executable, script, tmp_path, version[:2]]
    differences = subprocess.check_output(command, input=json.dumps(given), text=True).splitlines()
    assert differences == [" ".join(map(str, use)) for use in wrong]
    assert len(trt.uses) >= 20
