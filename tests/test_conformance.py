import os
import shutil

import pytest
import torch

from cosyvoice import AutoModel, CosyVoice2
from tests.support.conformance import CASES, check_case
from tests.support.speech import joined
from tools.seeded.make_checkpoint import make

pytestmark = pytest.mark.filterwarnings("ignore:The transcript is too short")


@pytest.mark.parametrize("name", CASES)
def test_audio_matches_the_reference(tts, tmp_path, name):
    check_case(tts, tmp_path, name)


@pytest.mark.parametrize(
    "options",
    [{"compact_state": True}, {"state_memory_mb": 0}, {"state_memory_mb": 5}, {"trt_concurrent": 2}],
    ids=str,
)
def test_options_that_change_no_audio(small_model, tmp_path, options):
    with CosyVoice2(small_model, device="cpu", **options) as tts:
        for name in ("stream", "stream_voice_reused"):
            check_case(tts, tmp_path, name)


@pytest.fixture(scope="module")
def full_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("full")
    make("full", path)
    yield path
    for weights in path.glob("*.pt"):
        weights.unlink()


@pytest.mark.parametrize(
    "use_vllm", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.exhaustive)]
)
def test_at_the_published_size(full_model, tmp_path, use_vllm):
    with CosyVoice2(full_model, use_vllm=use_vllm, device="cpu") as tts:
        for name in ("zero_shot", "stream"):
            check_case(tts, tmp_path, name, "full")


@pytest.mark.exhaustive
def test_cosyvoice3_at_the_published_size(tmp_path):
    make("full3", folder := tmp_path / "model")
    with AutoModel(folder, device="cpu") as tts:
        check_case(tts, tmp_path, "stream", "full3")
    shutil.rmtree(folder)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "backend", [pytest.param("torch", marks=pytest.mark.slow), pytest.param("onnx", marks=pytest.mark.exhaustive)]
)
def test_the_published_folder_streams_chinese_through_vllm(real_data, full_model, tmp_path, backend):
    published = real_data / "published-folder"
    for source in [*(path for path in published.rglob("*") if path.is_file()), *full_model.glob("*.onnx")]:
        link = tmp_path / (source.relative_to(published) if source.is_relative_to(published) else source.name)
        link.parent.mkdir(exist_ok=True)
        os.symlink(source, link)
    for name in ("llm.pt", "flow.pt", "hift.pt"):
        os.symlink(full_model / name, tmp_path / name)

    with CosyVoice2(tmp_path, use_vllm=True, flow_backend=backend, device="cpu") as tts:
        torch.manual_seed(0)
        prompt = str(real_data / "zero_shot_prompt.wav")
        outputs = list(
            tts.inference_zero_shot("收到了3份生日礼物。", "希望你以后能够做的比我还好呦。", prompt, stream=True)
        )
        assert len(outputs) > 1
        assert 20 * 960 <= len(joined(outputs)) <= 200 * 960
        assert joined(outputs).std() > 0.001
        assert tts.list_available_spks() == ["default"]
