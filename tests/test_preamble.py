"""A CosyVoice3 preamble at the head of a text is never spoken, however the text is given."""

import numpy as np
import pytest
import soundfile

from cosyvoice import CosyVoice3, InputError
from cosyvoice.longform import Narrator, read_script, write_file
from tests.support.speech import joined

PREAMBLE = "Be calm. Take 2 breaths.<|endofprompt|>"
TEXT = PREAMBLE + "Hi."


@pytest.fixture(scope="module")
def third(small3_model):
    with CosyVoice3(small3_model, device="cpu", flow_steps=1) as model:
        yield model


def test_subtitles_leave_it_out(cli, small3_model, tmp_path):
    assert cli("say", TEXT, "--subtitles", "x.srt", "--options", '{"flow_steps": 1}', model=small3_model)[0] == 0
    assert (tmp_path / "x.srt").read_text().strip().splitlines()[2:] == ["Hi."]


def test_it_holds_for_each_sentence_and_paragraph_of_a_document(third, tmp_path):
    (tmp_path / "a.md").write_text(f"{PREAMBLE}\n\nHo. Hi.\n")
    write_file(Narrator(third, seed=0), read_script(tmp_path / "a.md"), tmp_path / "a.wav")
    expected = third.speak(TEXT, seed=0).samples
    np.testing.assert_allclose(soundfile.read(tmp_path / "a.wav")[0][-len(expected) :], expected, atol=0.01)


def test_a_list_of_pieces_speaks_as_the_string_does(third):
    expected = third.speak(TEXT, seed=0).samples
    assert not np.array_equal(expected, third.speak("Hi.", seed=0).samples)
    for pieces in ([TEXT], tuple(TEXT)):
        assert np.array_equal(third.speak(pieces, seed=0).samples, expected)


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("pieces", [[TEXT], ["Calm<|endof", "prompt|>Hi."]], ids=["whole", "cut"])
def test_an_iterator_that_brings_one_is_refused(third, pieces, interleave):
    with pytest.raises(InputError, match="instruction"):
        next(third.stream(iter(pieces), interleave=interleave))


def test_each_normalised_segment_keeps_it_as_written(third):
    text = "This is a long sentence. " * 6
    plain = third.frontend.text_normalize(text)
    assert len(plain) > 1
    assert third.frontend.text_normalize(PREAMBLE + text) == [PREAMBLE + segment for segment in plain]
    inputs = third.frontend.frontend_sft(third.frontend.text_normalize(TEXT, split=False), "default")
    assert len(joined(third.model.tts(**inputs))) == len(joined(third.inference_sft(TEXT, "default")))
