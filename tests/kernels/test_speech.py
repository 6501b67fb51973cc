"""Whole models through the fused path, with the padding and buffers of CUDA graphs."""

import time
from unittest import mock

import pytest
import soundfile
import torch

from cosyvoice import AutoModel, CosyVoiceWarning
from cosyvoice.models.ops import Ops
from cosyvoice.models.qwen2 import decoder_logits
from cosyvoice.models.registry import open_folder
from cosyvoice.models.sampling import SamplingParams
from cosyvoice.runners import check
from cosyvoice.runners.cuda_graphs import CudaGraphs
from cosyvoice.runners.torch_lm import LmRunner, Row
from cosyvoice.runners.torch_runner import Runner
from cosyvoice.runners.triton import Card, TritonOps
from tests.kernels.conftest import DEVICE, IS_INTERPRETED
from tests.support.conformance import check_case, check_cases_at_once
from tests.support.signals import snr
from tests.support.speech import (
    PROMPT_TEXT,
    as_on_a_gpu,
    before_each_batch,
    check_every_step_offset,
    joined,
    with_options,
)
from tools.mel_error import audio_of, mel_of
from tools.seeded.make_checkpoint import SIZES, state_dicts, write_all_but_weights

pytestmark = [
    pytest.mark.compilers,
    pytest.mark.timeout(1800),
    pytest.mark.usefixtures("large_tiles"),
    pytest.mark.filterwarnings("ignore:The transcript is too short", "error:.*Falling back"),
]
FUSED = "Triton, CUDA graphs"


def cut_down(folder, size, skipped, **counts):
    """The published widths, with fewer layers."""
    for name, weights in state_dicts(size, "", skipped).items():
        torch.save(weights, folder / name)
    with mock.patch.dict(SIZES[size], counts):
        write_all_but_weights(size, folder, True, "", {})
    return open_folder(folder)


@pytest.fixture(autouse=True)
def a_gpu(monkeypatch):
    if IS_INTERPRETED:
        as_on_a_gpu(monkeypatch, max_chunks=2)


@pytest.mark.parametrize(
    ("size", "compact"),
    [pytest.param("small", True, marks=[pytest.mark.exhaustive] * IS_INTERPRETED), ("small3", False)],
)
def test_the_small_folders_speak_in_16_bits(request, size, compact, prompt_wav, monkeypatch, cli, tmp_path):
    """The vocoder sums pitch, so a rounding in the mel shifts every later sample. So the two are compared apart."""
    model = request.getfixturevalue(f"{size}_model")
    options = {"device": str(DEVICE), "flow_steps": 1, "compact_state": compact, "lm_dtype": "float16"}

    def results(tts, mel=None):
        own = mel_of(tts)
        stream = joined(tts.inference_zero_shot("H", PROMPT_TEXT, prompt_wav, stream=True))
        return own, audio_of(tts, (own if mel is None else mel)[:30]), stream

    with monkeypatch.context() as plain:
        as_on_a_gpu(plain, max_chunks=0)
        with AutoModel(model, device="cpu", flow_steps=1) as tts:
            exact_mel, exact_audio, exact_stream = results(tts)
    with_options(monkeypatch, fp16=None)
    with AutoModel(model, **options) as tts:
        assert tts.fp16 and FUSED in tts.status().backend and FUSED in tts.status().lm
        mel, audio, stream = results(tts, exact_mel)
        assert min(snr(mel, exact_mel), snr(audio, exact_audio)) > 40
        assert len(stream) == len(exact_stream) and 0.7 < stream.std() / exact_stream.std() < 1.4
        monkeypatch.setattr("cosyvoice.AutoModel", lambda *_, **__: tts, raising=False)  # a load takes minutes here
        assert cli("say", "H", "-o", "hi.wav", "--voice", "preset", model=model)[0] == 0
    assert soundfile.read(tmp_path / "hi.wav")[0].std() > exact_stream.std() / 4


@pytest.mark.exhaustive
@pytest.mark.skipif(not IS_INTERPRETED, reason="a card rounds float32 matmuls in these kernels")
@pytest.mark.parametrize(("size", "compact"), [("small", True), ("small3", False)])
def test_in_float32_they_match_the_reference_alone_and_in_a_batch(request, tmp_path, monkeypatch, size, compact):
    monkeypatch.setattr(TritonOps, "matmul_dtypes", [torch.float32])
    as_on_a_gpu(monkeypatch, max_chunks=4)
    with AutoModel(request.getfixturevalue(f"{size}_model"), device="cpu", compact_state=compact) as tts:
        assert FUSED in tts.status().backend and FUSED in tts.status().lm
        check_case(tts, tmp_path, "sft", size)
        before_each_batch(tts, monkeypatch, (sizes := []).append)
        # Two streams would take turns; a pause before each step lets the other one join.
        scheduler = tts._engine.parts.workers.scheduler
        take = scheduler.next
        monkeypatch.setattr(scheduler, "next", lambda lane: time.sleep(0.03) or take(lane))
        check_cases_at_once(tts, tmp_path, ["stream_vc", "stream_sft"], size)
    assert max(sizes) == 2


def test_at_the_published_width_the_fused_lm_is_no_further_from_float32(tmp_path):
    family = cut_down(tmp_path, "full", r"layers\.([3-9]|\d\d)\.|^decoder", layers=3)
    ids, sampling = [271 * index % 6561 for index in range(14)], SamplingParams(0, 1, 1)
    runner, exact = LmRunner(family, DEVICE, torch.float16, 1), decoder_logits(family, ids, 2)

    def agreement(ops):
        runner.use(ops, None)
        rows = Row(ids[:-1], 0, [1], sampling, ()), Row(ids[-1:], len(ids) - 1, [1], sampling, ())
        return check.agreement_db(torch.cat([runner.step([row])[1][0].cpu() for row in rows])[None], exact)

    assert agreement(TritonOps(Card.of(DEVICE), for_lm=True)) >= agreement(Ops()) > 40


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", ["full", "full3"])
def test_at_the_published_widths_the_flow_and_vocoder_pass_their_check(tmp_path, size):
    family = cut_down(
        tmp_path,
        size,
        r"^llm|mid_blocks|blocks\.0\.1\.[1-9]|transformer_blocks\.([2-9]|\d\d)",
        unet_blocks=1,
        unet_mid=0,
        dit_blocks=2,
    )
    model = family.token2wav(2, family.compact_is_cheap)
    expected = check.probe(Runner(model))
    model.to(DEVICE).cast(torch.float16)
    fused = Runner(model, TritonOps(Card.of(DEVICE)), 2, CudaGraphs(DEVICE))
    check.require_parity(check.probe(fused), expected, 40)


def test_a_broken_kernel_gives_way_to_pytorch(small_model, monkeypatch):
    launch = TritonOps.launch

    def without_a_past(ops, kernel, grid, *arguments, **constants):
        if kernel.__name__ in ("paged_attention", "lm_attention"):
            arguments = *arguments[:3], torch.zeros_like(arguments[3]), *arguments[4:]
        launch(ops, kernel, grid, *arguments, **constants)

    monkeypatch.setattr(TritonOps, "launch", without_a_past)
    options = {"device": DEVICE, "flow_steps": 1, "compact_state": False, "fp16": False}
    with (
        pytest.warns(CosyVoiceWarning, match="Triton.*Falling back") as caught,
        AutoModel(small_model, **options) as tts,
    ):
        assert len([one for one in caught if one.category is CosyVoiceWarning]) == 2
        assert "Triton" not in tts.status().lm and tts.status().backend.startswith("torch, CUDA graphs")


@pytest.mark.parametrize("steps", [3, pytest.param(10, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("size", ["small", "small3"])
def test_a_row_among_others_at_every_step_equals_itself_alone(request, size, steps):
    family = open_folder(request.getfixturevalue(f"{size}_model"))
    (model := family.token2wav(steps, family.compact_is_cheap)).to(DEVICE).cast(torch.float16)
    check_every_step_offset(Runner(model, TritonOps(Card.of(DEVICE)), 16, CudaGraphs(DEVICE)), 50)
