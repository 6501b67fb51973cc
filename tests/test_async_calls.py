"""The calls of programs written for qi-hua/async_cosyvoice."""

import asyncio

import numpy as np
import pytest
import torch

from cosyvoice import AsyncCosyVoice2, InputError
from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from cosyvoice.utils.common import set_all_random_seed
from cosyvoice.utils.file_utils import load_wav
from tests.server.support import TRANSCRIPT
from tests.support.speech import joined

RECORDING = load_wav(DEFAULT_VOICE_AUDIO, 16000)
CALLS = {
    "inference_sft": ["default"],
    "inference_zero_shot": [TRANSCRIPT, RECORDING],
    "inference_cross_lingual": [RECORDING],
    "inference_instruct2": ["Slowly", RECORDING],
    "inference_zero_shot_by_spk_id": ["default"],
    "inference_instruct2_by_spk_id": ["Slowly", "default"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with AsyncCosyVoice2("demo", load_jit=False, fp16=False, voices_dir=tmp_path_factory.mktemp("voices")) as model:
        yield model


async def collected(outputs):
    return joined([output async for output in outputs])


@pytest.mark.parametrize(("name", "stream"), [*((name, False) for name in CALLS), ("inference_zero_shot", True)])
def test_each_call_gives_what_the_blocking_one_does(model, demo, name, stream):
    set_all_random_seed(0)
    expected = joined(getattr(demo, name)("Hello.", *CALLS[name], stream=stream))
    set_all_random_seed(0)
    assert np.array_equal(asyncio.run(collected(getattr(model, name)("Hello.", *CALLS[name], stream))), expected)


def test_generators_of_both_kinds_are_spoken_side_by_side(model):
    async def arriving():
        yield "Hello "
        yield "there."

    async def speak_all():
        texts = arriving(), iter(["Hello ", "there."]), "Hello there."
        calls = [model.inference_zero_shot_by_spk_id(text, spk_id="default", stream=True) for text in texts]
        return await asyncio.gather(*map(collected, calls))

    assert all(len(samples) > model.sample_rate / 4 for samples in asyncio.run(speak_all()))


def test_added_voices_outlast_the_program(model):
    model.frontend.generate_spk_info("001", prompt_text=TRANSCRIPT, prompt_speech_16k=RECORDING, name="Anna")
    asyncio.run(model.add_spk_info("002", model.frontend.spk2info["001"]))
    model.frontend.generate_spk_info("001", "", RECORDING, model.sample_rate)  # replaces it
    assert {"001", "002"} <= set(model.list_available_spks())
    assert [model.voices.saved.get(name).transcript for name in ("001", "002")] == [None, TRANSCRIPT]


def test_the_files_of_that_projects_voices_are_read(model_copy):
    with AsyncCosyVoice2(model_copy, flow_steps=1) as model:
        (model_copy / "spk2info").mkdir()
        torch.save(model.frontend.spk2info["preset"], model_copy / "spk2info" / "mine.pt")
        assert len(asyncio.run(collected(model.inference_sft("A", "mine"))))
        with pytest.raises(InputError, match="no voice"):
            asyncio.run(collected(model.inference_sft("A", "../spk2info")))
