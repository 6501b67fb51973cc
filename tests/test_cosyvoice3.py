import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cosyvoice import AutoModel, CosyVoice2, CosyVoice3, InputError, ModelError, download
from cosyvoice.api.tts import SpeechOptions
from cosyvoice.models import registry
from cosyvoice.models.base import ChunkTask, LmPrompt
from cosyvoice.models.cache import LayerCache
from cosyvoice.models.cosyvoice3 import TAGS
from cosyvoice.models.ops import Ops
from cosyvoice.models.qwen2 import decoder_logits
from cosyvoice.models.registry import open_folder
from cosyvoice.runners.torch_runner import Runner
from tests.conftest import DATA
from tests.support.conformance import CASES3, PREAMBLE, check_case, check_cases_at_once
from tests.support.lm import generate
from tests.support.signals import snr
from tests.support.speech import (
    PROMPT_TEXT,
    as_on_a_gpu,
    before_each_batch,
    joined,
    pitch_of,
    solved,
    source_of,
    vocoded,
)
from tests.test_streaming import in_one_call, request_for, voice_of
from tools.mel_error import mel_of

pytestmark = pytest.mark.filterwarnings("ignore:The transcript is too short")
TEXT = "Stop, Peter?"


@pytest.fixture(scope="module")
def tts(small3_model):
    with AutoModel(small3_model, device="cpu") as model:
        yield model


@pytest.fixture(scope="module")
def family(small3_model):
    return open_folder(small3_model)


@pytest.fixture(scope="module")
def model(family):
    return family.token2wav(10, compact_cache=False)


@pytest.fixture(scope="module")
def stages():
    return {name: torch.from_numpy(array) for name, array in np.load(DATA / "stages-small3.npz").items()}


@pytest.fixture(scope="module")
def prompt(stages):
    lead = stages["prompt_text_ids"].tolist()
    return LmPrompt(lead[: -len(PROMPT_TEXT)], lead[-len(PROMPT_TEXT) :], stages["prompt_tokens"].tolist())


@pytest.mark.parametrize("name", CASES3)
def test_audio_matches_the_reference(tts, tmp_path, name):
    check_case(tts, tmp_path, name, "small3")


def test_the_prompt(tts, prompt_wav, stages):
    voice = tts.clone(prompt_wav)._prompt
    assert list(voice.tokens) == stages["prompt_tokens"].tolist()
    assert min(snr(voice.mel, stages["prompt_mel"]), snr(voice.speaker, stages["speaker"])) > 70


def test_the_lm(tts, family, prompt, stages):
    ids = family.lm.whole_layout(prompt, stages["text_ids"].tolist())
    assert ids == stages["lm_input"].tolist()
    logits = decoder_logits(family, [*ids, *stages["lm_tokens"][:3].tolist()], 4)
    torch.testing.assert_close(logits.log_softmax(dim=1), stages["first_logprobs"], atol=1e-4, rtol=0)
    assert generate(tts, TEXT, prompt).tokens == stages["speech_tokens"].tolist()
    drawn = stages["interleaved_tokens"].tolist()
    spoken = [token for index, token in enumerate(drawn) if family.lm.is_spoken(drawn[: index + 1])]
    assert generate(tts, list(TEXT), prompt).tokens == spoken != drawn


def test_a_silence_is_cut_to_five_tokens_across_groups_and_the_lm_still_reads_all_of_it(tts, monkeypatch):
    groups, prompts = iter([[9] * 12 + [1, 2, 28], [29, 55, 248, 494, 9, *[2241] * 10], [1, 9, 1, 6561]]), []

    async def scripted(request):
        prompts.append(request.prompt)
        yield next(groups)

    monkeypatch.setattr(tts._engine.parts.lm, "generate", scripted)
    assert generate(tts, ["Ten bytes."]).tokens == [*[9] * 12, 1, 2, 28, 29, 55, 9, *[2241] * 5, 9, 1]
    assert prompts[-1].count(2241) == 10


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("mode", ["whole", "chunked"])
def test_the_flow(family, stages, mode, compact):
    model, seen = family.token2wav(10, compact), []
    runner = Runner(model)
    plain = runner.velocity
    flow, tokens = model.flow, [*stages["prompt_tokens"].tolist(), *stages["speech_tokens"].tolist()]

    def velocity(place, features, *rest):
        seen.append((features.clone(), plain(place, features, *rest)))
        return seen[-1][1]

    runner.velocity = velocity
    task = ChunkTask(tokens, stages["prompt_mel"], stages["speaker"], 37, len(tokens))
    steps = [task] if mode == "whole" else [task, replace(task, stop=75, block_table=(2, 1, 3))]
    mel, *_ = solved(runner, steps, cache := runner.new_cache(3), mode == "chunked")
    features, first_velocity = (part[:2] for part in seen[0])
    assert torch.equal(features[0, :4, :80].T, stages["noise_head"])
    assert snr(features[0, :, 80:160].T, stages["mu"]) > 100
    assert snr(flow.estimator.embed(features, Ops(), LayerCache()).mT, stages["first_embedding"]) > 100
    assert snr(first_velocity.mT, stages[f"first_velocity_{mode}"]) > 100
    assert snr(mel.T, stages[f"mel_{mode}"]) > 100
    if mode == "chunked":
        continued = replace(task, start=75, block_table=(2, 1, 3), cached=3)
        [rest] = solved(Runner(model, max_chunks=8), [continued], cache)
        assert snr(rest.T, stages["mel_chunked"][:, 76:]) > 100


def test_the_time_weights_are_dropped(model, small3_model):
    stored = torch.load(small3_model / "flow.pt")
    timeless = [key for key in stored if "estimator" in key and not any(p in key for p in ("time_", "norm"))]
    assert sum(buffer.numel() for buffer in model.flow.estimator.buffers()) == sum(stored[k].numel() for k in timeless)


def test_the_vocoder(model, stages):
    vocoder, mel = model.vocoder, stages["mel_whole"].T.contiguous()
    assert snr(pitch_of(vocoder, mel), stages["f0"]) > 100
    assert snr(source_of(vocoder, stages["f0"]), stages["source"]) > 60
    assert snr(vocoder.source.noise[:4], stages["source_noise_head"] @ vocoder.source.mix) > 100
    assert snr(vocoded(Runner(model), mel, 284), stages["audio"]) > 60


@pytest.mark.parametrize("sizes", [[26, 50, 50, 50, 108], [2, 3, 1, 0, 30, 248, 0], [4, 280], [283, 1]])
def test_the_vocoder_gives_the_same_however_the_mel_is_cut(model, stages, sizes):
    mel = stages["mel_whole"].T.contiguous()
    assert snr(vocoded(Runner(model), mel, sizes), vocoded(Runner(model), mel, 284)) > 70


def test_the_noise_does_not_depend_on_how_far_it_was_drawn(family, model):
    fresh = family.token2wav(1, False).vocoder.source
    for stop in (10, 250_000, 480_010):
        fresh.draw_noise(stop)
    model.vocoder.source.draw_noise(500_000)
    assert torch.equal(fresh.noise[:480_010], model.vocoder.source.noise[:480_010]) and fresh.noise[480_009]


def test_the_vocoder_computes_each_frame_once(model, stages):
    def work(sizes):
        with FlopCounterMode(display=False) as counter:
            vocoded(Runner(model), stages["mel_whole"].T, sizes)
        return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]

    assert model.vocoder.body.state_size
    assert work(50) == pytest.approx(work(284), rel=1e-4)  # but for three columns of the last layer


@pytest.mark.parametrize(("length", "count"), [(0, 1), (0, 2), (37, 13), (37, 15), (49, 1), (49, 60), (50, 28)])
def test_a_stream_equals_one_call(tts, length, count):
    audio = joined(tts._read(request_for(voice_of(length), count)))
    assert len(audio) == 960 * count
    assert snr(audio, in_one_call(tts, voice_of(length), count)) > 60


def test_streams_sound_the_same_alone_in_batches_and_under_a_tiny_budget(tts, small3_model, monkeypatch):
    def speak(model, length):
        return joined(model._read(request_for(voice_of(length), 120)))

    lengths, sizes = [0, 30, 44, 77], []
    alone = [speak(tts, length) for length in lengths]
    before_each_batch(tts, monkeypatch, sizes.append)
    tiny = CosyVoice3(small3_model, device="cpu", state_memory_mb=2.5 * tts._engine.parts.token2wav.page_bytes / 1e6)
    with tiny, ThreadPoolExecutor(4) as threads:
        for model in (tts, tiny):
            for together, expected in zip(threads.map(speak, [model] * 4, lengths), alone, strict=True):
                assert snr(together, expected) > 45
        assert tiny.status().recomputed_seconds > 0
    assert max(sizes) > 1


@pytest.mark.parametrize(
    ("instruction", "text", "transcript", "preamble"),
    [
        (None, "5", "6", PREAMBLE),
        (" ", "5", "Said 1.<|endofprompt|>6", "Said 1.<|endofprompt|>"),
        (None, "*Text* 2.<|endofprompt|>5", "Said 1.<|endofprompt|>6", "*Text* 2.<|endofprompt|>"),
        ("Mine 3.<|endofprompt|>", "Text 2.<|endofprompt|>5", "6", "Mine 3.<|endofprompt|>"),
        ("Softly.", "5", "6", "You are a helpful assistant. Softly.<|endofprompt|>"),
        ("You are a helpful assistant. Softly.", "5", "6", "You are a helpful assistant. Softly.<|endofprompt|>"),
    ],
)
def test_whose_preamble_wins_and_that_only_the_rest_is_normalised(
    tts, prompt_wav, instruction, text, transcript, preamble
):
    request = tts._request(text, tts.clone(prompt_wav, transcript), SpeechOptions(instruction, seed=0), streaming=False)
    assert tts._tokenizer.decode(request.prompt.preamble) == preamble
    assert tts._tokenizer.decode(request.prompt.transcript) == ("" if (instruction or "").strip() else "six")
    assert [segment.text for segment in request.segments(iter)] == ["five."]


def test_tags_have_their_published_ids_and_pass_through_the_frontend(small3_model):
    with CosyVoice3(small3_model, device="cpu", pronunciations={"Hallo": "[HH][AH0][L][OW1]"}) as tts:
        assert tts._tokenizer.encode("".join(TAGS)) == list(range(151646, 151924))
        assert tts._tokenizer.encode("[AA][ZH][a][ǜ]") == [151664, 151747, 151748, 151923]
        assert tts.frontend.text_normalize("Hallo, 2 of you.") == ["[HH][AH0][L][OW1], two of you."]
        assert tts.frontend.text_normalize("银[h][a\u0301ng]有3个。") == ["银[h][áng]有三个。"]
        assert tts.speak("[AH0]", text_frontend=False).duration > 0


def test_each_class_takes_its_own_generation(tts, small_model, small3_model):
    with AutoModel(small_model, device="cpu") as second:
        assert (type(second), type(tts)) == (CosyVoice2, CosyVoice3)
    with pytest.raises(ModelError, match=r"CosyVoice3 model, not CosyVoice2.*AutoModel"):
        CosyVoice2(small3_model)
    with pytest.raises(ModelError, match=r"CosyVoice2 model, not CosyVoice3.*download cosyvoice3"):
        CosyVoice3(small_model)


def test_names_and_defaults_lead_to_the_published_models(small3_model, monkeypatch, tmp_path):
    asked = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "locate", lambda found, model: asked.append((found[0].name, model)) or small3_model)
    registry.open_model("cosyvoice3"), registry.open_model(None, required="CosyVoice3"), registry.open_model(None)
    assert asked == [("CosyVoice3", None), ("CosyVoice3", None), ("CosyVoice2", None)]
    monkeypatch.setattr("cosyvoice.checkpoint.hub.download", lambda found, *rest: (found[0].weights, *rest))
    files, model_id, folder, _ = download("cosyvoice3", lm_file="llm.rl.pt")
    assert files == ("llm.rl.pt", "flow.pt", "hift.pt", "speech_tokenizer_v3.onnx", "campplus.onnx")
    assert (model_id, folder.as_posix()) == (
        "FunAudioLLM/Fun-CosyVoice3-0.5B-2512",
        "pretrained_models/Fun-CosyVoice3-0.5B",
    )


def test_another_lm_file(small3_model, tmp_path):
    folder = shutil.copytree(small3_model, tmp_path / "model", copy_function=os.symlink)
    (folder / "llm.pt").rename(folder / "llm.rl.pt")
    with AutoModel(folder, device="cpu", lm_file="llm.rl.pt") as tts:
        check_case(tts, tmp_path, "sft", "small3")
    with pytest.raises(InputError, match="lm_file"):
        AutoModel(folder, lm_file="../llm.pt")


def test_padded_batches_match_the_reference(small3_model, tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    with CosyVoice3(small3_model, device="cpu") as tts:
        check_cases_at_once(tts, tmp_path, ["stream", "stream_prompt_49", "stream_prompt_53", "vc_tiny"], "small3")


def test_int8_stays_close(tts, small3_model):
    with CosyVoice3(small3_model, device="cpu", quantize="int8") as quantized:
        assert 30 < snr(mel_of(quantized), mel_of(tts)) < 90


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"use_vllm": True}, {"flow_backend": "onnx"}], ids=str)
def test_other_engines_match_the_reference(small3_model, tmp_path, options):
    with CosyVoice3(small3_model, device="cpu", **options) as tts:
        for name in CASES3[::3]:
            check_case(tts, tmp_path, name, "small3")
