"""The imports and calls of programs written for FunAudioLLM/CosyVoice."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from cosyvoice import CosyVoiceWarning, InputError, ModelError
from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from cosyvoice.cli.cosyvoice import AutoModel, CosyVoice, CosyVoice2, CosyVoice3
from cosyvoice.utils.common import set_all_random_seed
from cosyvoice.utils.file_utils import load_wav
from tests.support.signals import voice_like
from tests.support.speech import PROMPT_TEXT, joined, rewrite

TEXT = "Hi there."
PREAMBLE = "You are a helpful assistant.<|endofprompt|>"
GUIDE = "docs/moving.md"
ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module", params=["small_model", "small3_model"])
def model(request, prompt_wav):
    with CosyVoice(request.getfixturevalue(request.param), flow_steps=1) as loaded:
        assert type(loaded) is {"small_model": CosyVoice2, "small3_model": CosyVoice3}[request.param]
        assert loaded.add_zero_shot_spk(PROMPT_TEXT, prompt_wav, "kept")
        yield loaded


@pytest.fixture(scope="module")
def other_wav():
    return voice_like(2.0, 16000, 220).astype("float32"), 16000


def heard(outputs):
    set_all_random_seed(3)
    samples = joined(outputs)
    assert np.abs(samples).max() > 0.001
    return samples


def same(first, second):
    return first.shape == second.shape and np.allclose(first, second, atol=1e-5)


@pytest.mark.parametrize("mode", ["zero_shot", "named", "cross_lingual", "instruct2", "sft", "vc"])
@pytest.mark.parametrize("options", [{}, {"stream": True, "speed": 1.5}], ids=["whole", "streamed"])
def test_the_two_halves_give_the_audio_of_the_whole_call(model, prompt_wav, other_wav, mode, options):
    rate = model.sample_rate
    name, arguments, rest = {
        "zero_shot": ("zero_shot", (TEXT, PROMPT_TEXT, prompt_wav), (rate, "")),
        "named": ("zero_shot", (TEXT, "", ""), (rate, "kept")),
        "cross_lingual": ("cross_lingual", (TEXT, prompt_wav), (rate, "")),
        "instruct2": ("instruct2", (TEXT, "Sadly", prompt_wav), (rate,)),
        "sft": ("sft", (TEXT, "kept"), ()),
        "vc": ("vc", (other_wav, prompt_wav), (rate,)),
    }[mode]
    inputs = getattr(model.frontend, f"frontend_{name}")(*arguments, *rest)
    whole = getattr(model, f"inference_{name}")(*arguments, *rest[1:], **options)
    assert same(heard(model.model.tts(**inputs, **options)), heard(whole))


def test_text_from_a_generator_even_one_id_at_a_time(model, prompt_wav):
    pieces = ["早上", "好。"]
    expected = heard(model.inference_zero_shot(iter(pieces), PROMPT_TEXT, prompt_wav, text_frontend=False))
    inputs = model.frontend.frontend_zero_shot(iter(pieces), PROMPT_TEXT, prompt_wav, 24000, "")
    assert same(heard(model.model.tts(**inputs)), expected)
    ids, count = model.frontend._extract_text_token("".join(pieces))
    assert count > len("".join(pieces))  # so some id is part of a character
    assert same(heard(model.model.tts(**inputs | {"text": iter(ids.split(1, dim=1))})), expected)


def test_a_cached_prompt_takes_new_text(model, prompt_wav):
    inputs = model.frontend.frontend_zero_shot("", PROMPT_TEXT, prompt_speech_16k=prompt_wav, resample_rate=24000)
    model.frontend.spk2info["cached"] = dict(inputs)
    assert model.voices.get("cached").transcript == PROMPT_TEXT
    inputs["text"], inputs["text_len"] = model.frontend._extract_text_token("Good day.")
    assert same(
        heard(model.model.tts(**inputs)), heard(model.inference_zero_shot("Good day.", PROMPT_TEXT, prompt_wav))
    )


def test_each_edited_entry_reaches_the_network_that_reads_it(model, prompt_wav, other_wav, monkeypatch):
    mine = model.frontend.frontend_zero_shot(TEXT, PROMPT_TEXT, prompt_wav)
    theirs = model.frontend.frontend_zero_shot(TEXT, "Some other words.", other_wav)
    requests, start = [], model._engine.open
    monkeypatch.setattr(model._engine, "open", lambda request: requests.append(request) or start(request))
    for manner, sound in [(mine, theirs), (theirs, mine)]:
        mixed = sound | {key: manner[key] for key in ("prompt_text", "llm_prompt_speech_token")}
        mixed["flow_embedding"] = (mine["flow_embedding"] + theirs["flow_embedding"]) / 2
        heard(model.model.tts(**mixed))
        lm, flow = requests[-1].prompt, requests[-1].voice
        assert [list(lm.speech)] == manner["llm_prompt_speech_token"].tolist() != [list(flow.tokens)]
        assert [[*lm.preamble, *lm.transcript]] == manner["prompt_text"].tolist()
        assert [list(flow.tokens)] == sound["flow_prompt_speech_token"].tolist()
        assert torch.equal(flow.mel[None], sound["prompt_speech_feat"])
        assert torch.equal(flow.speaker[None], mixed["flow_embedding"])


def test_editing_the_dict_in_place_leaves_the_voice_alone(model):
    before = heard(model.inference_zero_shot(TEXT, "", "", "kept"))
    for value in model.frontend.frontend_zero_shot(TEXT, "", "", 24000, "kept").values():
        value.zero_()
    assert same(heard(model.inference_zero_shot(TEXT, "", "", "kept")), before)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_a_voice_built_from_the_extractors(model, prompt_wav, as_tensors):
    frontend = model.frontend
    narrow, wide = (load_wav(prompt_wav, rate) if as_tensors else prompt_wav for rate in (16000, 24000))
    frontend.spk2info["built"] = {
        "embedding": frontend._extract_spk_embedding(narrow).to(frontend.device),
        "speech_token": frontend._extract_speech_token(narrow)[0],
        "speech_feat": frontend._extract_speech_feat(wide)[0],
        "prompt_text": frontend._extract_text_token(PREAMBLE * isinstance(model, CosyVoice3) + PROMPT_TEXT)[0],
    }
    built, cloned = (heard(model.inference_zero_shot(TEXT, "", "", name)) for name in ("built", "kept"))
    assert same(built, cloned)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"text": TEXT}, "text must be a tensor of ids"),
        ({"text": None}, "needs text or source_speech_token"),
        ({"text": torch.tensor([[10**7]])}, "not in this model's vocabulary"),
        ({"flow_embedding": None}, "needs flow_embedding"),
        ({"flow_embedding": torch.zeros(1, 3)}, "The voice 'given'"),
        ({"prompt_speech_feat": None}, "go together"),
        ({"llm_prompt_speech_token": torch.tensor([[-1]])}, "llm_prompt_speech_token holds -1"),
        ({"source_speech_token": torch.zeros(1, 10**5)}, "source_speech_token has 100000 tokens"),
    ],
)
def test_entries_that_cannot_be_used_are_named(tts, prompt_wav, edit, cause):
    with pytest.raises(InputError, match=cause):
        next(tts.model.tts(**tts.frontend.frontend_zero_shot(TEXT, PROMPT_TEXT, prompt_wav) | edit))


def test_a_long_source_is_sent_to_inference_vc(tts, prompt_wav):
    with pytest.raises(InputError, match="inference_vc"):
        tts.frontend.frontend_vc((voice_like(31, 16000, 140), 16000), prompt_wav, 24000)


def test_inference_instruct_speaks_and_says_what_it_did(model):
    with pytest.warns(CosyVoiceWarning, match=f"CosyVoice 1.*{GUIDE}"):
        outputs = model.inference_instruct(TEXT, "kept", "Sadly", stream=False, speed=1.0)
    assert same(heard(outputs), heard(model.inference_instruct2_by_spk_id(TEXT, "Sadly", "kept")))


def test_what_programs_ask_of_a_model(model):
    assert isinstance(model, CosyVoice)
    assert (model.instruct, model.frontend.instruct, model.fp16) == (False, False, False)
    assert "kept" in model.list_avaliable_spks() == model.list_available_spks()


def test_cosyvoice_1_is_refused_by_name(model_copy):
    rewrite(model_copy / "cosyvoice2.yaml", lambda text: text.replace("CausalMaskedDiff", "MaskedDiff"))
    (model_copy / "cosyvoice2.yaml").rename(model_copy / "cosyvoice.yaml")
    (model_copy / "speech_tokenizer_v2.onnx").rename(model_copy / "speech_tokenizer_v1.onnx")
    with pytest.raises(ModelError, match="CosyVoice 1"):
        CosyVoice(model_copy, load_jit=False)
    with pytest.raises(TypeError, match="derive from CosyVoice2"):
        type("Mine", (CosyVoice,), {})(model_copy)


@pytest.mark.parametrize("generation", ["small_model", "small3_model"])
def test_a_script_that_tours_the_modes(request, generation, prompt_wav, tmp_path):
    """As the published examples do: CosyVoice3's preamble, tags, and a voice saved in the folder."""
    folder = tmp_path / "model"
    folder.mkdir()
    for entry in request.getfixturevalue(generation).iterdir():
        if entry.name != "spk2info.pt":
            (folder / entry.name).symlink_to(entry)
    lead = PREAMBLE if generation == "small3_model" else ""
    with pytest.warns(CosyVoiceWarning, match="Ignoring load_jit, load_trt, fp16"):
        model = AutoModel(model_dir=str(folder), load_jit=True, load_trt=True, fp16=True, device="cpu", flow_steps=1)
    with model:
        assert model.add_zero_shot_spk(lead + PROMPT_TEXT, prompt_wav, "mine") is True
        model.save_spkinfo()
        for outputs in [
            model.inference_zero_shot("早[j][ǐ]。", lead + PROMPT_TEXT, prompt_wav, stream=False),
            model.inference_zero_shot("早。", "", "", zero_shot_spk_id="mine"),
            model.inference_zero_shot((piece for piece in "早啊。"), lead + PROMPT_TEXT, prompt_wav, stream=False),
            model.inference_cross_lingual(lead + "<|zh|>早[laughter]。", prompt_wav, stream=True, speed=1),
            model.inference_instruct2("早。", "慢一点<|endofprompt|>", prompt_wav),
            model.inference_sft("早。", model.list_available_spks()[0], stream=True, speed=1),
        ]:
            heard(outputs)
    assert list(torch.load(folder / "spk2info.pt")) == ["mine"]


def test_load_wav_refuses_a_low_rate_only_when_asked(tmp_path):
    soundfile.write(path := tmp_path / "phone.wav", voice_like(1, 8000, 140), 8000)
    assert load_wav(path, 16000).shape == (1, 16000)
    assert load_wav(path, 8000, min_sr=16000).shape == (1, 8000)
    with pytest.raises(InputError, match="8000 Hz, below min_sr=16000"):
        load_wav(path, 16000, min_sr=16000)


@pytest.mark.parametrize(
    "line",
    [
        "from cosyvoice.cli.model import CosyVoice2Model",
        "from cosyvoice.cli import frontend",
        "import cosyvoice.flow.flow_matching",
        "from cosyvoice.llm.llm import Qwen2LM",
        "from cosyvoice.tokenizer.tokenizer import get_qwen_tokenizer",
        "from cosyvoice.utils.frontend_utils import contains_chinese",
        "from cosyvoice.utils.common import ras_sampling",
        "from cosyvoice.utils.file_utils import read_lists",
        "tts.configs",
        "tts.frontend.tokenizer",
        "tts.model.llm",
        "tts.model.token_hop_len = 10",
    ],
)
def test_what_is_lacking_points_to_the_guide(tts, line):
    with pytest.raises(ImportError if "import" in line else AttributeError, match=GUIDE):
        exec(line, {"tts": tts})
    assert (ROOT / GUIDE).is_file()


def test_the_usual_imports_configure_nothing():
    program = """
import sys
finders, hooks = list(sys.meta_path), list(sys.path_hooks)
from cosyvoice.vllm.cosyvoice2 import CosyVoice2ForCausalLM
assert (finders, hooks) == (sys.meta_path, sys.path_hooks) and not {"torch", "vllm"} & set(sys.modules)
from importlib.util import find_spec
assert find_spec("cosyvoice.never_was") is None
from cosyvoice.utils.file_utils import logging
print(logging.root.level, logging.root.handlers)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == f"{logging.WARNING} []"


def test_the_guides_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "me.flac").symlink_to(DEFAULT_VOICE_AUDIO)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / GUIDE).read_text(encoding="utf-8"), re.S)
    for block in blocks:
        exec(re.sub(r"AutoModel\(.*\)", "AutoModel('demo', flow_steps=1)", block), {})
    assert [soundfile.info(name).duration > 0.3 for name in ("mixed.wav", "hello.mp3")] == [True, True]


@pytest.mark.slow
def test_registering_the_model_with_vllm_does_no_harm(small_model, prompt_wav, tts, tmp_path):
    program = f"""
import numpy
from vllm import ModelRegistry
from cosyvoice.vllm.cosyvoice2 import CosyVoice2ForCausalLM as model_class
ModelRegistry.register_model("CosyVoice2ForCausalLM", model_class)
from cosyvoice.cli.cosyvoice import AutoModel
from cosyvoice.utils.common import set_all_random_seed

model = AutoModel(model_dir={str(small_model)!r}, load_vllm=True, device="cpu")
set_all_random_seed(3)
[output] = model.inference_zero_shot({TEXT!r}, {PROMPT_TEXT!r}, {prompt_wav!r})
numpy.save("speech.npy", output["tts_speech"][0])
assert ModelRegistry.models["CosyVoice2ForCausalLM"].load_model_cls().__name__ == "SpeechLM"
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = heard(tts.inference_zero_shot(TEXT, PROMPT_TEXT, prompt_wav))
    np.testing.assert_allclose(np.load(tmp_path / "speech.npy"), expected, atol=1e-3)
