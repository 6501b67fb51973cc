import re

import av
import pytest

from cosyvoice import InputError, TimedSegment, TimedWord
from cosyvoice.longform import read_script
from cosyvoice.longform.subtitles import check_subtitle_path, write_subtitles


def said(start, end, text, words=None):
    return TimedSegment(text, text, start, end, "stop", words)


CUES = [said(0, 1.2344, "你好 & 1 < 2"), said(2, 3, " \n"), said(59.9996, 3661.5, " One --> two\r\n \r\n\nthree\n")]


def test_srt(tmp_path):
    write_subtitles(path := tmp_path / "out.SRT", CUES)
    assert path.read_bytes().decode() == (
        "1\n00:00:00,000 --> 00:00:01,234\n你好 & 1 < 2\n\n2\n00:01:00,000 --> 01:01:01,500\nOne -> two three\n\n"
    )


def test_vtt(tmp_path):
    write_subtitles(path := tmp_path / "out.vtt", CUES)
    assert path.read_bytes().decode() == (
        "WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.234\n你好 &amp; 1 &lt; 2\n\n"
        "2\n00:01:00.000 --> 01:01:01.500\nOne --&gt; two three\n\n"
    )


@pytest.mark.parametrize("name", ["out.srt", "out.vtt"])
def test_ffmpeg_finds_the_same_cues_whatever_they_say(tmp_path, name):
    cues = [said(0.5, 2, "Text\n\n2\n00:00:07,000 --> 00:00:08,000\nmore"), said(2, 2, "Brief")]
    write_subtitles(tmp_path / name, cues)
    with av.open(tmp_path / name) as file:
        assert [(packet.pts, packet.duration) for packet in file.demux() if packet.size] == [(500, 1500), (2000, 1)]


@pytest.mark.parametrize("name", ["out.srt", "out.vtt"])
def test_what_looks_like_a_style_stays_text(tmp_path, name):
    text = r'{\an8}Use <font color="red">, <b>, {y:i} or C:\new'
    write_subtitles(tmp_path / name, [said(0, 1, f"<strong>{text}</strong>")])
    with av.open(tmp_path / name) as file:
        (shown,) = next(file.demux()).decode()
    event = shown.ass.decode().split(",,", 2)[2]
    assert not re.search(r"(?<!\\)\{\\|\\n", event)
    assert re.sub(r"\u2060|\\(?=[{}])|\{\}", "", event).replace("{}", "") == text


@pytest.mark.parametrize(("name", "message"), [("out.txt", r"\.srt or \.vtt"), ("absent/out.srt", "does not exist")])
def test_bad_paths(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        check_subtitle_path(tmp_path / name)


def test_a_failed_write_keeps_the_older_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "out.srt").write_text("older")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_subtitles(path, CUES)
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["older"]


def test_a_long_cue_is_split_at_its_punctuation(tmp_path):
    text = "今天天气很好我们一起去公园散步看看那里的花，然后再去湖边的小饭馆吃一顿好吃的午饭然后回家休息"
    texts = [character + "，" * (character == "花") for character in text.replace("，", "")]
    words = tuple(TimedWord(word, 1 + index / 8, 1 + (index + 1) / 8, False) for index, word in enumerate(texts))
    write_subtitles(tmp_path / "a.srt", [said(0.9, 8, text, words)])
    first, second = read_script(tmp_path / "a.srt").items
    assert (first.text + second.text, first.text[-1]) == (text, "，")
    assert (first.start, first.end, second.start, second.end) == (0.9, words[21].start, words[21].start, 8)
