import numpy as np
import pytest
import soundfile

from cosyvoice import CosyVoice2
from cosyvoice.audio.silence import speech_bounds
from cosyvoice.longform import Narrator, read_script, write_file
from tests.support.speech import silences

FILM = """1
00:00:01,000 --> 00:00:01,500
<i>Room nine
is open.</i>

3
00:00:06,600 --> 00:00:07,000
Hello.

2
00:00:05,500 --> 00:00:06,000
- Room nine is open.

4
00:00:09,000 --> 00:00:09,500
Welcome and good morning, it is nine now.

5
00:00:09,600 --> 00:00:10,000
Hello.

6
00:00:13,000 --> 00:00:15,000
[door closes]
"""


def test_cues_start_on_time_run_on_into_silence_and_only_then_are_sped_up(cli, demo, tmp_path):
    (tmp_path / "film.srt").write_text(FILM)
    status, _, errors = cli("say", "-f", "film.srt", "--seed", 0, "--subtitles", "said.srt", model="demo")
    (samples, rate), said = soundfile.read("speech.wav"), read_script("said.srt").items
    first, last = np.flatnonzero(np.abs(samples) > 0.01)[[0, -1]] / rate
    (first_end, second), (_, fourth) = silences(samples, at_least=0.5)
    assert (status, len(samples) / rate, last < 12) == (0, 15, True)
    assert ([cue.start for cue in said], (first, second, fourth)) == ([1, 5.5, 6.6, 9, 9.6], approx((1, 5.5, 9)))
    natural = np.ptp(np.flatnonzero(np.abs(demo.speak("Room nine is open.", seed=0).samples) > 0.01)) / rate
    assert (natural > 1.1, first_end - first) == (True, approx(natural))
    assert 6.35 < said[1].end <= 6.5
    [listed] = [line for line in errors.splitlines() if "overruns" in line]
    assert "film.srt, line 15: The cue at 00:00:09,000" in listed
    assert float(listed.split("by ")[1].split()[0]) == approx(said[3].end - 9.5)
    assert cli("say", "-f", "film.srt", "--no-dub", "--paragraph-pause", 0, model="demo")[0] == 0
    assert soundfile.info("speech.wav").duration < 9


def approx(seconds):
    return pytest.approx(seconds, abs=0.06)


def test_a_dub_is_resumed_and_a_new_time_keeps_the_take(demo, tmp_path, monkeypatch):
    def dub(second):
        calls.clear()
        (tmp_path / "a.srt").write_text(f"00:01,0 --> 00:01,5\nGate nine is open.\n\n00:0{second} --> 00:09,0\nGo.")
        write_file(Narrator(demo, resume=True), read_script(tmp_path / "a.srt"), tmp_path / "a.wav")
        return {(call["seed"], call["speed"] > 1) for call in calls}

    calls, speak = [], CosyVoice2.speak
    monkeypatch.setattr(CosyVoice2, "speak", lambda *given, **named: calls.append(named) or speak(*given, **named))
    first, [(seed, is_faster)] = dub("5,0"), dub("2,1")
    assert ((seed, False) in first, is_faster, dub("2,1"), dub("6,0")) == (True, True, set(), set())


def test_each_speaker_has_a_voice_and_cues_that_overlap_are_mixed(cli, demo, tmp_path):
    cues = ["00:01.000 --> 00:04.000\n<v Ben>Room nine.", "00:01.200 --> 00:04.000\nANNA: (sighs) Hello."]
    (tmp_path / "a.vtt").write_text("\n\n".join(["WEBVTT", *cues]))
    flags = ["--seed", 0, "--speaker", "ben=john", "--speaker", "Bne=john"]
    assert cli("say", "-f", "a.vtt", *flags, model="demo")[::2] == (0, "warning: No part is named bne.\n")
    expected = np.zeros(4 * 24000)
    for start, text, voice in [(24000, "Room nine.", "john"), (28800, "Hello.", None)]:
        samples = demo.speak(text, voice, seed=0).samples
        expected[start - speech_bounds(samples, 24000)[0] :][: len(samples)] += samples
    np.testing.assert_allclose(soundfile.read("speech.wav")[0], expected, atol=0.01)


@pytest.mark.parametrize("times", ["00:00:03,000 --> 10:00:04,000", "10:00:03,000 --> 10:00:04,000"])
def test_a_slip_in_the_hours_is_refused_by_line(cli, tmp_path, times):
    (tmp_path / "a.srt").write_text(f"1\n00:00:01,000 --> 00:00:02,000\nHi.\n\n2\n{times}\nHo.")
    status, _, errors = cli("say", "-f", "a.srt", model="absent")
    assert (status, "a.srt, line 6" in errors) == (2, True)


def test_a_first_cue_at_ten_hours_is_refused_too(cli, tmp_path):
    (tmp_path / "a.srt").write_text("1\n10:00:01,000 --> 10:00:02,000\nHi.")
    status, _, errors = cli("say", "-f", "a.srt", model="absent")
    assert (status, "a.srt, line 2" in errors) == (2, True)


def test_say_gives_paragraphs_and_headings_longer_gaps(cli):
    assert cli("say", "# Welcome\nRoom nine. Room nine.\n\nRoom nine.", "--seed", 0, model="demo")[0] == 0
    heading, sentence, paragraph = (end - start for start, end in silences(soundfile.read("speech.wav")[0], 0.15))
    assert (heading, paragraph, sentence < 0.5) == (pytest.approx(0.8, abs=0.1), pytest.approx(0.8, abs=0.1), True)
    assert cli("say", "Room nine.", "--duration", 2, model="demo")[0] == 0
    assert soundfile.info("speech.wav").duration == 2
