"""The bundled demo."""

import json
import re
import shutil
from itertools import groupby
from random import Random

import numpy as np
import pytest
import torch

from cosyvoice import CosyVoice2
from cosyvoice._assets import DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT, DEMO_MODEL
from cosyvoice.audio.decode import Clip, read_audio
from cosyvoice.cli.main import main
from cosyvoice.models.registry import open_folder
from cosyvoice.text import CONTROL_TAGS
from cosyvoice.text.tokenizer import TextTokenizer
from tools.demo.corpus import track_pitch
from tools.demo.held_out import is_held_out, spoken_sentences
from tools.demo.vocabulary import DIGITS

WORDS = (DEMO_MODEL / "words.txt").read_text().split()


@pytest.fixture(scope="module")
def tts():
    with CosyVoice2("demo") as engine:
        yield engine


def median_pitch(audio):
    f0 = track_pitch(torch.tensor(audio.samples), 60, 400)
    return f0[f0 > 0].median()


def test_it_is_small():
    assert sum(path.stat().st_size for path in DEMO_MODEL.rglob("*") if path.is_file()) <= 15e6


def test_each_listed_word_is_one_token():
    tokenizer = TextTokenizer(open_folder(DEMO_MODEL).folder, CONTROL_TAGS)
    assert len(WORDS) >= 80
    for word in filter(str.isalpha, WORDS):
        assert [len(tokenizer.encode(text)) for text in (word, f" {word}", word.capitalize())] == [1, 1, 1]


def test_its_words_cover_numbers_times_prices_and_the_evaluation(tts):
    texts = [f"It is {number:,}." for number in [*range(120), 999, 1000, 9999]]
    texts += [f"It is {time}." for time in ["7:00", "7:05 am", "12:45 p.m.", "23:00", "$1", "$0.01", "$4.50", "2.5%"]]
    spoken = [tts.frontend.text_normalize(text, split=False) for text in texts]
    spoken += [*spoken_sentences(), DEFAULT_VOICE_TRANSCRIPT.read_text()]
    assert set(re.findall(r"[\w']+", " ".join(spoken).lower())) <= set(WORDS)


def test_training_leaves_out_the_evaluation():
    assert is_held_out("it is seven forty-five !")
    assert not is_held_out("It is seven forty six.")


def test_the_default_clip_is_a_good_prompt():
    clip = read_audio(DEFAULT_VOICE_AUDIO)
    assert clip.rate == 24000
    assert 4 < clip.seconds < 7
    assert 0.2 < np.abs(clip.samples).max() < 0.99


def test_the_prompt_picks_the_voice(tts):
    text = "Your order is ready."
    low, high = (tts.speak("Good morning, it is nine fifteen.", name, seed=0) for name in ("john", "linda"))
    assert median_pitch(low) < 150 < median_pitch(high)
    assert median_pitch(tts.speak(text, tts.clone((low.samples, low.sample_rate)), seed=0)) < 150
    assert median_pitch(tts.speak(text, tts.clone((high.samples, high.sample_rate)), seed=0)) > 150
    assert median_pitch(tts.speak(text, seed=0)) > 150


def heard_tokens(tts, chunks):
    samples = np.concatenate([chunk.samples for chunk in chunks])
    return tts.voices._encoder.speech_tokens(Clip(samples, tts.sample_rate))


@pytest.fixture(scope="module")
def digit_of_token(tts):
    """Each of the demo's speech tokens belongs to one word, so its speech tokenizer can stand in for Whisper."""
    heard = {digit: heard_tokens(tts, [tts.speak(digit, seed=0)]) for digit in DIGITS[:10]}
    owners = {token: [digit for digit in heard if token in heard[digit]] for token in set().union(*heard.values())}
    return {token: digits[0] for token, digits in owners.items() if len(digits) == 1}


@pytest.mark.parametrize("layout", ["zero-shot", "cross-lingual", "interleaved"])
def test_digits_are_said_in_order(tts, digit_of_token, layout):
    voice = tts.clone(DEFAULT_VOICE_AUDIO, None if layout == "cross-lingual" else DEFAULT_VOICE_TRANSCRIPT.read_text())
    digits = Random(layout).sample(DIGITS[:10], 10)
    chunks = tts.stream((f"{digit} " for digit in digits), voice, seed=0, interleave=layout == "interleaved")
    labels = [digit_of_token[token] for token in heard_tokens(tts, chunks) if token in digit_of_token]
    assert [digit for digit, run in groupby(labels) if len(list(run)) > 2] == digits


def evaluate(capsys, model, *flags):
    assert main(["eval", "--json", "--whisper", "openai/whisper-base", "--model", str(model), *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [[], ["--voice", "john", "--mode", "stream", "--at-once", "4"], ["--mode", "interleave"]],
    ids=["whole", "streams", "interleaved"],
)
def test_whisper_understands_it(capsys, flags):
    result = evaluate(capsys, "demo", "--limit", "12", *flags)
    assert result["error_rate_by_digit"] <= 0.1
    assert result["runaways"] == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cosyvoice.CosyVoiceWarning")
def test_whisper_notices_a_corrupted_head(capsys, tmp_path):
    model = shutil.copytree(DEMO_MODEL, tmp_path / "model")
    state = torch.load(model / "llm.pt")
    state["llm_decoder.weight"] = state["llm_decoder.weight"].roll(1, dims=1)
    torch.save(state, model / "llm.pt")
    assert evaluate(capsys, model, "--limit", "4")["error_rate_by_digit"] > 0.5
