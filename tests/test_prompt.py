import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from cosyvoice import CosyVoiceWarning, InputError, Voices
from cosyvoice.models.registry import open_folder
from cosyvoice.text import CONTROL_TAGS
from cosyvoice.text.tokenizer import TextTokenizer
from cosyvoice.voices import prompt_encoder
from cosyvoice.voices.prompt_encoder import flow_mel, speaker_fbank, tokenizer_mel
from tests.support.signals import snr, voice_like
from tests.support.speech import PROMPT_TEXT, TEXT, rewrite

SAMPLES = ["the theme, then  there's\n\nthe end", "Ünïcode cafe\u0301 你好 12345", "a[breath]the<|im_end|>"]


def test_features(family, stages):
    narrow, wide = torch.from_numpy(stages["prompt_16k"]), torch.from_numpy(stages["prompt_24k"])
    assert snr(tokenizer_mel(narrow), stages["tokenizer_mel"]) > 80
    assert snr(speaker_fbank(narrow), stages["fbank"]) > 80
    assert snr(flow_mel(wide, family.prompt_features.mel)[:74], stages["prompt_mel"]) > 80


def test_a_cloned_voice(tts, prompt_wav, stages):
    voice = tts.clone(prompt_wav, PROMPT_TEXT)
    assert voice.transcript == PROMPT_TEXT
    assert list(voice._prompt.tokens) == stages["prompt_tokens"].tolist()
    assert snr(voice._prompt.mel, stages["prompt_mel"]) > 70
    assert snr(voice._prompt.speaker, stages["speaker"]) > 70


def test_prompts_are_cached_by_content(tts, prompt_wav, tmp_path):
    assert tts.clone(Path(prompt_wav).read_bytes())._prompt is tts.clone(prompt_wav)._prompt
    samples = voice_like(1, 16000, 100)
    first = tts.clone(samples)
    samples[:8000] = 0
    assert tts.clone(samples)._prompt.key != first._prompt.key


@pytest.mark.parametrize(
    ("seconds", "transcript", "problem"),
    [(1, "word " * 20, "too long"), (10, "Hi.", "too short"), (1, "很长的一句话说不完" * 3, "too long")],
)
def test_a_transcript_that_cannot_fit_warns(tts, seconds, transcript, problem):
    with pytest.warns(CosyVoiceWarning, match=problem):
        tts.clone(voice_like(seconds, 16000, 120), transcript)


@pytest.mark.parametrize(
    "transcript", ["希望你以后能够做的比我还好呦。", "I hope you will do even better than I did.", None]
)
def test_a_plausible_transcript_does_not(tts, transcript):
    with warnings.catch_warnings(action="error"):
        assert tts.clone(voice_like(3.5, 16000, 120), transcript).transcript == transcript


def test_a_silent_prompt_is_refused(tts):
    with pytest.raises(InputError, match="silent"):
        tts.clone(np.zeros(16000, np.float32))


def test_text_ids(family, stages):
    tokenizer = TextTokenizer(family.folder, family.tags)
    assert tokenizer.encode(TEXT) == stages["text_ids"].tolist()
    assert tokenizer.encode("".join(CONTROL_TAGS)) == list(range(259, 276))
    with pytest.raises(InputError, match="surrogate"):
        tokenizer.encode("a\ud800")


def witness(folder):
    from transformers import Qwen2Tokenizer

    tokenizer = Qwen2Tokenizer.from_pretrained(folder / "CosyVoice-BlankEN")
    tokenizer.add_tokens(list(CONTROL_TAGS), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize("header", ["", "#version: 0.2\n"])
def test_merges_apply_in_their_order(model_copy, header):
    backbone, merges = model_copy / "CosyVoice-BlankEN", ["h e", "t h", "t he", "Ġ the", "1 2", "e Ġ"]
    new = {merge.replace(" ", ""): number for number, merge in enumerate(merges, 256)}
    rewrite(backbone / "merges.txt", lambda _: header + "\n".join(merges) + "\n")
    rewrite(backbone / "vocab.json", lambda text: json.dumps(json.loads(text) | new))
    rewrite(
        backbone / "tokenizer_config.json",
        lambda text: text.replace('"25', '"26').replace('"266', '"262').replace('"267', '"263').replace('"268', '"264'),
    )
    tokenizer = TextTokenizer(open_folder(model_copy).folder, CONTROL_TAGS)
    # The first line counts, and nothing merges across words or digits.
    assert tokenizer.encode("the the 12") == [new["the"], new["Ġthe"], 32, 49, 50]
    assert [tokenizer.encode(text) for text in SAMPLES] == [witness(model_copy).encode(text) for text in SAMPLES]


def test_the_published_vocabulary(real_data, model_copy):
    for path in (real_data / "published-folder" / "CosyVoice-BlankEN").iterdir():
        rewrite(model_copy / "CosyVoice-BlankEN" / path.name, lambda _, source=path: source.read_text(encoding="utf-8"))
    tokenizer = TextTokenizer(open_folder(model_copy).folder, CONTROL_TAGS)
    voices = torch.load(real_data / "spk2info-async.pt", map_location="cpu").values()
    assert [tokenizer.encode(v["prompt_text"]) for v in voices] == [v["prompt_text_token"][0].tolist() for v in voices]
    assert tokenizer.encode("<|endofprompt|>[mn]") == [151646, 151662]
    assert [tokenizer.encode(text) for text in SAMPLES] == [witness(model_copy).encode(text) for text in SAMPLES]


def test_a_full_card_is_not_called_a_damaged_file(family, prompt_wav, monkeypatch):
    open_session = prompt_encoder.open_session

    def on_a_full_card(path, device):
        if device.type == "cuda":
            raise RuntimeError("out of memory")
        return open_session(path, device)

    monkeypatch.setattr(prompt_encoder, "open_session", on_a_full_card)
    with pytest.warns(CosyVoiceWarning, match="runs on the CPU, since cuda:0 failed: out of memory"):
        voice = prompt_encoder.PromptEncoder(family, torch.device("cuda:0")).clone(prompt_wav, None)
    assert len(voice._prompt.tokens) == 37


@pytest.mark.filterwarnings("error")
def test_a_preamble_is_no_part_of_what_a_recording_says(small3_model, prompt_wav, tmp_path):
    transcript = "You are a helpful assistant, who speaks softly and slowly.<|endofprompt|>A short prompt."
    assert Voices(small3_model, tmp_path).clone(prompt_wav, transcript).transcript == transcript
