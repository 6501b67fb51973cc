"""`make test-gpu`. With the stored outputs in float32, waveforms are compared; otherwise mels and tokens."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cosyvoice import CosyVoice2
from cosyvoice.models.common.solver import Flow
from tests.support.conformance import check_case
from tests.support.lm import check_expected_tokens, generate
from tests.support.signals import snr
from tests.support.speech import joined
from tools.mel_error import mel_of

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3600)]


@pytest.fixture(autouse=True)
def a_gpu():
    assert torch.cuda.is_available(), "these tests need a CUDA GPU"


@pytest.mark.parametrize("compact", [True, False])
def test_float32_matches_the_reference(small_model, tmp_path, monkeypatch, compact):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with CosyVoice2(small_model, lm_dtype="float32", flow_backend="torch", compact_state=compact) as tts:
        assert tts._engine.backend.name == "torch, CUDA graphs"
        for name in ("zero_shot", "speed", "stream", "stream_voice_reused", "streamed_text"):
            check_case(tts, tmp_path, name)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("backend", ["torch", "compiled", "onnx", "tensorrt"])
def test_each_back_end_with_two_workers(endless_model, endless, backend, fp16):
    if backend == "tensorrt":
        pytest.importorskip("tensorrt")
    options = {"flow_backend": "torch", "torch_compile": True} if backend == "compiled" else {"flow_backend": backend}
    with CosyVoice2(endless_model, fp16=fp16, trt_concurrent=2, **options) as tts, ThreadPoolExecutor(8) as threads:
        assert snr(mel_of(tts), mel_of(endless)) > 40
        streams = threads.map(lambda count: joined(tts.stream("A" * count, text_frontend=False)), range(1, 17))
        assert [len(audio) for audio in streams] == [count * 20 * 960 for count in range(1, 17)]
        assert tts.speak("Go on now.").duration == 8


def test_the_solver_loop_never_waits_for_the_gpu(endless_model, monkeypatch):
    solve = Flow.solve

    def strict(*arguments, **keywords):
        steps = solve(*arguments, **keywords)
        yield next(steps)  # the first also copies the inputs over
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(9):
                yield next(steps)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return (yield from steps)

    with CosyVoice2(endless_model, fp16=True) as tts:
        monkeypatch.setattr(Flow, "solve", strict)
        source = torch.rand(1, 48000) - 0.5
        assert len(joined(tts.inference_vc(source, source, stream=True))) == 72000


def test_vllm_matches_the_reference_and_the_pytorch_engine(small_model, endless_model, endless, stages):
    pytest.importorskip("vllm")
    with CosyVoice2(small_model, use_vllm=True, lm_dtype="float32") as tts:
        check_expected_tokens(tts, stages)
    with CosyVoice2(endless_model, use_vllm=True, lm_dtype="float32") as tts:
        assert generate(tts, ["Go on ", "now."]).tokens[:40] == generate(endless, ["Go on ", "now."]).tokens[:40]
    with CosyVoice2(endless_model, use_vllm=True) as tts:
        assert len(generate(tts, "Hi.").tokens) == 60


def test_closing_frees_the_card(endless_model):
    held = []
    for _ in range(3):
        with CosyVoice2(endless_model, fp16=True) as tts:
            tts.speak("Hi.")
            loaded = torch.cuda.memory_allocated()
        held.append(torch.cuda.memory_allocated())
    assert held[-1] - held[0] < loaded - held[-1]
