import re

import av
import pytest

from cosyvoice.cli.subtitles import Cue, check_subtitle_path, write_subtitles
from cosyvoice.errors import InputError

CUES = [Cue(0, 1.2344, "你好 & 1 < 2"), Cue(2, 3, " \n"), Cue(59.9996, 3661.5, " One --> two\r\n \r\n\nthree\n")]


def test_srt(tmp_path):
    write_subtitles(path := tmp_path / "out.SRT", CUES)
    assert path.read_bytes().decode() == (
        "1\n00:00:00,000 --> 00:00:01,234\n你好 & 1 < 2\n\n2\n00:01:00,000 --> 01:01:01,500\nOne -> two\nthree\n\n"
    )


def test_vtt(tmp_path):
    write_subtitles(path := tmp_path / "out.vtt", CUES)
    assert path.read_bytes().decode() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.234\n你好 &amp; 1 &lt; 2\n\n"
        "00:01:00.000 --> 01:01:01.500\nOne --&gt; two\nthree\n\n"
    )


@pytest.mark.parametrize("name", ["out.srt", "out.vtt"])
def test_ffmpeg_finds_the_same_cues_whatever_they_say(tmp_path, name):
    cues = [Cue(0.5, 2, "Text\n\n2\n00:00:07,000 --> 00:00:08,000\nmore"), Cue(2, 2, "Brief")]
    write_subtitles(tmp_path / name, iter(cues))
    with av.open(tmp_path / name) as file:
        assert [(packet.pts, packet.duration) for packet in file.demux() if packet.size] == [(500, 1500), (2000, 1)]


@pytest.mark.parametrize("name", ["out.srt", "out.vtt"])
def test_what_looks_like_a_style_stays_text(tmp_path, name):
    text = r'{\an8}Use <font color="red">, <b>, {y:i} or C:\new'
    write_subtitles(tmp_path / name, [Cue(0, 1, f"<strong>{text}</strong>")])
    with av.open(tmp_path / name) as file:
        (shown,) = next(file.demux()).decode()
    event = shown.ass.decode().split(",,", 2)[2]
    assert not re.search(r"(?<!\\)\{\\|\\n", event)
    assert re.sub(r"\u2060|\\(?=[{}])|\{\}", "", event).replace("{}", "") == text


@pytest.mark.parametrize(("name", "message"), [("out.txt", r"\.srt or \.vtt"), ("absent/out.srt", "does not exist")])
def test_bad_paths(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        check_subtitle_path(tmp_path / name)
    with pytest.raises(InputError, match=message):
        write_subtitles(tmp_path / name, CUES)


def test_a_failed_write_keeps_the_older_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "out.srt").write_text("older")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_subtitles(path, CUES)
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["older"]
