import numpy as np
import pytest
import soundfile

from cosyvoice import InputError, TimedSegment, TimedWord
from cosyvoice.cli.subtitles import Cue, cues_of, read_cues
from tests.support.speech import silences

FILM = """1
00:00:01,000 --> 00:00:04,000
<i>Room nine
is open.</i>

3
00:00:09,000 --> 00:00:09,500
Welcome and good morning, it is nine now.

2
00:00:05,500 --> 00:00:06,500
- Room nine is open.

4
00:00:13,000 --> 00:00:15,000
♪
"""


def test_cues_start_on_time_and_only_those_that_must_are_sped_up(cli, demo, tmp_path):
    (tmp_path / "film.srt").write_text(FILM)
    status, _, errors = cli("say", "-f", "film.srt", "--seed", 0, "--subtitles", "said.srt", model="demo")
    samples, rate = soundfile.read("speech.wav")
    first, last = np.flatnonzero(np.abs(samples) > 0.01)[[0, -1]] / rate
    (first_end, second), (second_end, third) = silences(samples, at_least=0.5)
    assert (status, len(samples) / rate) == (0, 15)
    assert (first, second, third) == pytest.approx((1, 5.5, 9), abs=0.06)
    natural = np.ptp(np.flatnonzero(np.abs(demo.speak("Room nine is open.", seed=0).samples) > 0.01)) / rate
    assert (natural > 1.1, first_end - first) == (True, pytest.approx(natural, abs=0.06))
    assert 6.35 < second_end <= 6.5
    [listed] = [line for line in errors.splitlines() if "overruns" in line]
    assert "00:00:09,000" in listed
    assert float(listed.split("by ")[1].split()[0]) == pytest.approx(last - 9.5, abs=0.1)
    assert [cue.start for cue in read_cues((tmp_path / "said.srt").read_text(), "")] == [1, 5.5, 9]
    assert cli("say", "-f", "film.srt", "--no-dub", "--paragraph-pause", 0, model="demo")[0] == 0
    assert soundfile.info("speech.wav").duration < 9


def test_overlapping_cues_are_mixed(cli, tmp_path):
    tracks = []
    for cues in (["00:01.000 --> 00:04.000\nRoom nine."], ["00:01.200 --> 00:04.000\nHello."], None):
        cues = cues or ["00:01.000 --> 00:04.000\nRoom nine.", "00:01.200 --> 00:04.000\nHello."]
        (tmp_path / "a.vtt").write_text("\n\n".join(["WEBVTT", *cues]))
        assert cli("say", "-f", "a.vtt", "--seed", 0, model="demo")[0] == 0
        tracks.append(soundfile.read("speech.wav")[0])
    np.testing.assert_allclose(tracks[0] + tracks[1], tracks[2], atol=0.01)


def test_webvtt_is_read_without_its_notes_names_and_styles():
    text = "WEBVTT\n\nNOTE no\n\nintro\n00:01.5 --> 1:00:02.000 line:0\n"
    text += "<v Ann>{\\an8}-5 <c.red>is</c> < 7<break/>\n\nNOTE no\n"
    assert read_cues(text, "a.vtt") == [Cue(1.5, 3602, "-5 is < 7<break/>")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\n00:00:02,000 --> soon\nHi", "line 2"),
        ("00:02.000 --> 00:01.000\nHi", "before it"),
    ],
)
def test_faulty_subtitles_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read_cues(text, "a.srt")


def test_a_file_without_cues_is_read_through(cli, tmp_path):
    (tmp_path / "a.srt").write_text("Hello.")
    status, _, errors = cli("say", "-f", "a.srt", model="demo")
    assert (status, "not dubbed" in errors, soundfile.info("speech.wav").duration > 0.3) == (0, True, True)


def test_a_long_cue_is_split_at_its_punctuation():
    text = "今天天气很好我们一起去公园散步看看那里的花，然后再去湖边的小饭馆吃一顿好吃的午饭然后回家休息"
    texts = [character + "，" * (character == "花") for character in text.replace("，", "")]
    words = tuple(TimedWord(word, 1 + index / 8, 1 + (index + 1) / 8, False) for index, word in enumerate(texts))
    first, second = cues_of(TimedSegment(text, text, 0.9, 8, "stop", words))
    assert (first.text + second.text, first.text[-1]) == (text, "，")
    assert (first.start, first.end, second.start, second.end) == (0.9, words[21].start, words[21].start, 8)


def test_say_gives_paragraphs_and_headings_longer_gaps(cli):
    assert cli("say", "# Welcome\nRoom nine. Room nine.\n\nRoom nine.", "--seed", 0, model="demo")[0] == 0
    heading, sentence, paragraph = (end - start for start, end in silences(soundfile.read("speech.wav")[0], 0.15))
    assert (heading, paragraph, sentence < 0.5) == (pytest.approx(0.8, abs=0.1), pytest.approx(0.8, abs=0.1), True)
    assert cli("say", "Room nine.", "--duration", 2, model="demo")[0] == 0
    assert soundfile.info("speech.wav").duration == 2
