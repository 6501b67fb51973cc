"""`make test-gpu`, or `python -m tools.gpu_check`. With COSYVOICE_TEST_DEVICE=cpu, these check themselves."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cosyvoice import AutoModel, CosyVoice2
from tests.support.conformance import check_case, check_cases_at_once
from tests.support.lm import NO_PROMPT, check_expected_tokens, generate, generate_all
from tests.support.signals import snr
from tests.support.speech import as_on_a_gpu, before_each_batch, joined
from tools.mel_error import mel_of

DEVICE = os.environ.get("COSYVOICE_TEST_DEVICE", "cuda")
EXACT = {"device": DEVICE, "lm_dtype": "float32", "fp16": False}
cuda_only = pytest.mark.skipif(DEVICE == "cpu", reason="needs CUDA")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(3600),
    pytest.mark.filterwarnings("error:.*(Falling back|was not captured|warm-up failed)"),
]


@pytest.fixture(autouse=True)
def a_gpu(monkeypatch):
    if DEVICE == "cpu":
        as_on_a_gpu(monkeypatch)
        monkeypatch.setattr("cosyvoice.engine.admission.WAIT_SECONDS", 600)  # a CPU cannot keep them all live
    else:
        assert torch.cuda.is_available(), "these tests need a CUDA GPU"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(
    ("size", "compact"), [("small", True), pytest.param("small", False, marks=cuda_only), ("small3", False)]
)
def test_float32_matches_the_reference_alone_and_at_once(request, tmp_path, size, compact):
    for package in ("av", "kaldi_native_fbank"):
        pytest.importorskip(package)
    with AutoModel(request.getfixturevalue(f"{size}_model"), compact_state=compact, **EXACT) as tts:
        assert not tts.fp16 and tts._engine.flow.name.endswith("CUDA graphs")
        for name in ("zero_shot", "stream_voice_reused"):
            check_case(tts, tmp_path, name, size)
        check_cases_at_once(tts, tmp_path, ["stream", "stream_sft", "stream_vc", "streamed_text", "speed"], size)


def test_streams_at_once_sound_as_they_do_alone(small_model, monkeypatch):
    texts, sizes = [f"{word} now." for word in ["Go", "Hold it", "Not", "Do so", "Try", "Stop", "And", "Ask"]], []
    with CosyVoice2(small_model, trt_concurrent=2, **EXACT) as tts, ThreadPoolExecutor(len(texts)) as threads:

        def say(text):
            return joined(tts.stream(text, "preset", seed=0, text_frontend=False))

        alone = list(map(say, texts))
        before_each_batch(tts, monkeypatch, sizes.append)
        together = list(threads.map(say, texts))
    assert max(sizes) > 1
    assert min(map(snr, together, alone)) >= 45


def test_the_lm_decodes_a_batch_as_it_does_each_alone(small_model, stages):
    jobs = [(f"Call number {number}.", NO_PROMPT, number) for number in range(20)]
    with CosyVoice2(small_model, **EXACT) as tts:
        check_expected_tokens(tts, stages)
        assert [one.tokens for one in generate_all(tts, jobs)] == [generate(tts, *job).tokens for job in jobs]


@cuda_only
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("size", ["small", "small3"])
@pytest.mark.parametrize("backend", ["torch", "onnx", "tensorrt"])
def test_each_back_end_with_two_workers(request, backend, size, fp16):
    """Mels are compared: the vocoder sums pitch, so a rounding in the mel shifts every later sample."""
    if backend == "tensorrt":
        pytest.importorskip("tensorrt")
    model = request.getfixturevalue(f"{size}_model")
    options = {"flow_backend": backend}
    with AutoModel(model, device="cpu") as standard:
        expected, length = mel_of(standard), len(joined(standard.stream("Go on now.", "preset")))
    with (
        AutoModel(model, trt_concurrent=2, **options, **EXACT | {"fp16": fp16}) as tts,
        ThreadPoolExecutor(8) as threads,
    ):
        assert snr(mel_of(tts), expected) > 40
        streams = list(threads.map(lambda _: joined(tts.stream("Go on now.", "preset", seed=0)), range(8)))
    assert [len(audio) for audio in streams] == [length] * 8
    assert all(0.5 < audio.std() / streams[0].std() < 2 for audio in streams)


def test_vllm_matches_the_reference_and_the_pytorch_engine(small_model, endless_model, endless, stages):
    pytest.importorskip("vllm")
    with CosyVoice2(small_model, use_vllm=True, **EXACT) as tts:
        check_expected_tokens(tts, stages)
    with CosyVoice2(endless_model, use_vllm=True, **EXACT) as tts:
        assert generate(tts, ["Go on ", "now."]).tokens[:40] == generate(endless, ["Go on ", "now."]).tokens[:40]
    with CosyVoice2(endless_model, use_vllm=True, device=DEVICE) as tts:
        assert len(generate(tts, "Hi.").tokens) == 60


@cuda_only
@pytest.mark.parametrize("size", ["small", "small3"])
def test_the_default_is_fused_and_in_16_bits(request, size):
    pytest.importorskip("triton")
    with AutoModel(request.getfixturevalue(f"{size}_model")) as tts:
        assert tts.fp16 and "Triton, CUDA graphs" in tts.status().backend and "Triton, CUDA graphs" in tts.status().lm
        assert joined(tts.stream("Go on now.", "preset")).std() > 0.001


@cuda_only
def test_closing_frees_the_card(endless_model):
    held = []
    for _ in range(3):
        with CosyVoice2(endless_model, fp16=True, device=DEVICE) as tts:
            tts.speak("Hi.", "preset")
            loaded = torch.cuda.memory_allocated()
        held.append(torch.cuda.memory_allocated())
    assert held[-1] - held[0] < loaded - held[-1]
