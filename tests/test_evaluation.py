import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cosyvoice import CosyVoice2, CosyVoiceError, CosyVoiceWarning
from cosyvoice.cli.evaluate import report, speak_sentences
from cosyvoice.cli.main import main
from cosyvoice.listener.compare import comparable_words
from cosyvoice.listener.scoring import Judge, error_rate, score
from cosyvoice.text import TextFrontend


@pytest.mark.parametrize(
    "spellings",
    [
        ["Your code is four one seven.", "your code is 417", "Your code is 4-1-7!", "Your code is 4, 1, 7."],
        ["It is 7:45.", "It is 7.45", "it is seven forty-five"],
        ["7:05 p.m.", "seven oh five PM", "7.05pm"],
        ["9:00", "nine o'clock", "9 o’clock"],
        ["$4.50", "four dollars and fifty cents", "4 dollars, 50 cents"],
        ["$1.05", "one dollar and five cents"],
        ["$0.60", "sixty cents"],
        ["$1,268.00", "one thousand two hundred and sixty-eight dollars", "twelve hundred sixty eight dollars"],
        ["$5 million", "five million dollars", "$5,000,000"],
        ["2024", "twenty twenty four", "two thousand and twenty four"],
        ["-8°", "minus eight degrees"],
        ["3.5%", "three point five per cent"],
        ["the 21st", "the twenty-first"],
        ["一百零五个", "105个"],
        ["三万二千", "32000"],
        ["百分之二十三", "23%"],
    ],
)
def test_spellings_of_a_number_agree(spellings):
    assert len({tuple(comparable_words(text)) for text in spellings}) == 1


@pytest.mark.parametrize(
    ("text", "heard", "errors"),
    [
        ("four one seven", "471", 2),
        ("four four one", "41", 1),
        ("fifteen", "50", 2),
        ("twenty, four", "24", 1),
        ("$4.50", "450", 2),
        ("one and two", "12", 1),
        ("your order is ready", "", 4),
        ("ready", "ready ready ready", 2),
        ("你好，世界。", "你好事界", 1),
    ],
)
def test_real_differences_count(text, heard, errors):
    assert score(text, heard).errors_by_digit == errors


@settings(deadline=None)
@given(st.integers(0, 999_999))
def test_a_number_survives_the_frontend(number):
    [segment] = TextFrontend(len).segments(f"It is {number:,} metres.")
    assert comparable_words(segment.text) == ["it", "is", *str(number), "metres"]


@pytest.mark.parametrize(
    ("text", "heard", "errors", "length"),
    [
        ("Mr. Li's code is four one seven.", "mister li is code is 417", 0, 6),
        ("It costs four dollars and fifty cents.", "It costs $4.50", 0, 3),
        ("Your code is 417.", "your code is 471 now", 2, 4),
        ("Das ist schön!", "das ist schon", 1, 3),
        ("你好，世界。", "你好事界", 1, 4),
    ],
)
def test_errors_are_counted_after_whispers_normaliser(text, heard, errors, length):
    assert (score(text, heard).errors, score(text, heard).length) == (errors, length)


def test_the_rate_weighs_sentences_by_length():
    assert error_rate([score("yes", "no"), score("the door is open", "The door is open.")]) == 1 / 5
    assert error_rate([score("good night", "good light", "character")]) == 1 / 9


@pytest.mark.parametrize("mode", ["whole", "stream", "interleave"])
def test_runaways_are_counted(endless_model, mode):
    with CosyVoice2(endless_model) as tts, pytest.warns(CosyVoiceWarning, match="length limit"):
        eval_run = speak_sentences(tts, ["A", "B"], mode=mode, at_once=2, voice="preset")
    result = report([score("A", ""), score("B", "b")], "word", eval_run)
    assert (result["runaways"], result["error_rate"]) == (2, 0.5)
    assert result["audio_s"] == pytest.approx(2 * 2 * 20 / 25)  # a letter and its full stop, each


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CosyVoiceError, match=r"pip install '\.\[listener\]'"):
        Judge("openai/whisper-base")


def test_bad_input_is_refused_before_any_model_loads(tmp_path, capsys):
    (tmp_path / "blank.txt").write_text("\n...\n")
    assert main(["eval", "-f", str(tmp_path / "blank.txt")]) == 2
    assert main(["eval", "--recordings", str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert "holds no words" in errors
    assert "001.wav" in errors


@pytest.mark.slow
def test_saved_speech_is_scored_against_its_own_line(tmp_path, capsys):
    def evaluate(lines, *flags):
        Path(file := tmp_path / "sentences.txt").write_text("\n\n".join(lines))
        common = ["--json", "--whisper", "openai/whisper-base", "--language", "en", "-f", str(file)]
        assert main(["eval", *common, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    lines, folder = ["Your balance is $25.", "Good morning and welcome."], str(tmp_path / "speech")
    spoken = evaluate(lines, "--model", "demo", "--save", folder)
    assert spoken["error_rate"] < 0.3
    assert spoken["runaways"] == 0
    assert evaluate(lines[::-1], "--recordings", folder)["error_rate"] > 0.8


@pytest.mark.slow
def test_whisper_takes_empty_and_long_audio():
    listener = Judge("openai/whisper-base", "en")
    assert listener.transcribe(np.zeros(0, np.float32), 24000) == ""
    with CosyVoice2("demo") as tts:
        first, last = (tts.speak(text, seed=0).samples for text in ["Good morning.", "Thank you for your call."])
    heard = listener.transcribe(np.concatenate([first, np.zeros(30 * 24000, np.float32), last]), 24000).lower()
    assert "morning" in heard
    assert "your call" in heard
