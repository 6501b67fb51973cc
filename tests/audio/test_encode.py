import io
import os
import subprocess
import sys
import wave

import numpy as np
import pytest
import soundfile

from cosyvoice import Audio
from cosyvoice.audio.decode import read_audio
from cosyvoice.audio.encode import FORMATS, StreamEncoder, audio_file, format_for, media_type
from cosyvoice.audio.resample import resample
from cosyvoice.errors import InputError
from tests.support.signals import snr, voice_like

RATE = 24000
VOICE = voice_like(2, RATE, 140)
PIECES = np.split(VOICE, [0, 1, 8, 4800, 4800, 9999, 30001])
RAW = {"pcm": "PCM_16", "mulaw": "ULAW", "alaw": "ALAW"}
FIDELITY = {"wav": 65, "flac": 65, "pcm": 65, "mulaw": 30, "alaw": 30, "mp3": 15, "opus": 15, "aac": 15}


def streamed(format, pieces, rate=None):
    encoder = StreamEncoder(format, RATE, rate)
    return b"".join(map(encoder.encode, pieces)) + encoder.finish()


def test_bare_pcm_is_what_ffmpeg_writes():
    samples = np.concatenate([VOICE, [-2, -1, 1, 2, np.nan, np.inf, 0.5 / 32768, 1.5 / 32768]])
    assert streamed("pcm", [samples]) == streamed("wav", [samples])[44:]


def heard(data, format, rate=RATE, stream=False):
    if format == "aac" or (format == "flac" and stream):  # libsndfile lacks AAC, and needs a FLAC's length
        clip = read_audio(data)
        return clip.samples, clip.rate
    raw = {"format": "RAW", "subtype": RAW[format], "samplerate": rate, "channels": 1} if format in RAW else {}
    return soundfile.read(io.BytesIO(data), dtype="float32", **raw)


def after_codec_delay(samples, expected):
    delay = np.correlate(samples[:12000], expected[:9000]).argmax()
    return samples[delay : delay + expected.size]


@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_holds_the_audio(format):
    samples, rate = heard(streamed(format, PIECES, RATE), format, stream=True)
    assert rate == RATE
    assert 0 <= samples.size - VOICE.size <= (2048 if format in ("mp3", "aac") else 0)
    assert snr(after_codec_delay(samples, VOICE), VOICE) > FIDELITY[format]


@pytest.mark.parametrize("rate", [None, 8000, 48000])
@pytest.mark.parametrize("format", FORMATS)
def test_cuts_between_pieces_leave_no_trace(format, rate):
    cut, whole = (heard(streamed(format, pieces, rate), format, stream=True)[0] for pieces in (PIECES, [VOICE]))
    np.testing.assert_array_equal(cut, whole)


@pytest.mark.parametrize("format", FORMATS)
def test_bytes_leave_without_waiting_for_the_end(format):
    samples, rate = heard(StreamEncoder(format, RATE, RATE).encode(VOICE[: RATE // 2]), format, stream=True)
    assert samples.size / rate >= (0.5 if format in ("wav", *RAW) else 0.35)


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 96000])
def test_resampling_keeps_pitch_and_length_and_does_not_alias(rate):
    def tone(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)

    source = tone(440, RATE) + (tone(10000, RATE) if rate <= 16000 else 0)
    samples, heard_rate = heard(streamed("wav", np.array_split(source, 37), rate), "wav")
    assert (heard_rate, samples.size) == (rate, rate)
    assert snr(samples[200:-200], tone(440, rate)[200:-200]) > 60


def test_pcm_is_rounded_and_clipped_and_a_wav_stream_adds_44_bytes():
    samples = np.array([0, 0.5, -0.5, 1.6 / 32768, 1, -1, 7, -7, np.nan])
    pcm = streamed("pcm", [samples])
    assert np.frombuffer(pcm, "<i2").tolist() == [0, 16384, -16384, 2, 32767, -32768, 32767, -32768, 0]
    assert streamed("wav", [samples])[44:] == pcm


@pytest.mark.parametrize(
    ("format", "rate", "message"),
    [
        ("wma", None, "wav, flac, mp3"),
        ("opus", 44100, "48000"),
        ("mp3", 96000, "44100"),
        ("aac", 20000, "22050"),
        ("wav", 0, "8000 to 96000"),
        ("pcm", 10**9, "8000 to 96000"),
        ("flac", 16000.5, "whole number"),
    ],
)
def test_unsupported_choices_are_refused_at_once(tmp_path, format, rate, message):
    with pytest.raises(InputError, match=message):
        StreamEncoder(format, RATE, rate)
    with pytest.raises(InputError, match=message):
        audio_file(tmp_path / "out", RATE, format=format, sample_rate=rate).__enter__()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_every_rate_that_is_accepted_works(format):
    worked = 0
    for rate in (8000, 11025, 12000, 16000, 22050, 32000, 44100, 48000, 64000, 70001, 88200, 96000):
        try:
            data = streamed(format, [VOICE[: RATE // 2]], rate)
        except InputError:
            continue
        samples, heard_rate = heard(data, format, rate, stream=True)
        assert heard_rate == rate
        assert 0.499 < samples.size / rate < 0.76
        worked += 1
    assert worked >= 4


@pytest.mark.parametrize("format", ["mulaw", "alaw"])
def test_telephone_formats_have_the_telephones_rate(tmp_path, format):
    Audio(VOICE, RATE).save(path := tmp_path / f"out.{format}")
    assert path.read_bytes() == streamed(format, [VOICE]) == streamed(format, [VOICE], 8000)


def test_unfinished_streams_can_be_dropped():
    code = """
import gc
from cosyvoice.audio.encode import FORMATS, StreamEncoder
for format in FORMATS:
    cycle = [StreamEncoder(format, 24000)]
    cycle[0].encode([0.1] * 9000)
    cycle.append(cycle)
    gc.collect()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_names():
    assert [format_for(f"a.b.{format.upper()}") for format in FORMATS] == list(FORMATS)
    assert (format_for("a.ogg"), media_type("opus"), media_type("mp3")) == ("opus", "audio/ogg", "audio/mpeg")
    with pytest.raises(InputError, match=r"\.wav, \.flac"):
        format_for("speech.txt")


@pytest.mark.parametrize("rate", [RATE, 48000])
@pytest.mark.parametrize("format", FORMATS)
def test_a_file_has_the_right_length(tmp_path, format, rate):
    with audio_file(path := tmp_path / f"out.{format}", RATE, sample_rate=rate) as file:
        for piece in PIECES:
            file.write(piece)
    assert list(tmp_path.iterdir()) == [path]
    samples, heard_rate = heard(path.read_bytes(), format, rate)
    assert heard_rate == rate
    if format == "aac":
        samples = samples[1024 : 1024 + 2 * rate]
    elif format not in RAW:
        assert soundfile.info(path).frames == 2 * rate
    assert snr(samples, resample(VOICE, RATE, rate)) > (FIDELITY[format] if rate == RATE else 15)


@pytest.mark.parametrize("format", FORMATS)
def test_no_samples_make_a_valid_file(tmp_path, format):
    with audio_file(path := tmp_path / f"out.{format}", RATE):
        pass
    for data in (path.read_bytes(), streamed(format, [])):
        if format == "flac":  # a length of zero means an unknown one
            assert soundfile.info(io.BytesIO(data)).samplerate == RATE
            with pytest.raises(InputError, match="empty"):
                read_audio(data)
        else:
            samples, rate = heard(data, format)
            assert samples.size <= (0.1 * rate if format in ("mp3", "opus", "aac") else 0)
            assert np.all(np.abs(samples) < 1e-4)
    if format == "wav":
        with wave.open(str(path)) as opened:
            assert opened.getnframes() == 0


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("older", [[], [b"older"]])
def test_an_interrupted_run_changes_nothing(tmp_path, format, older, capfd):
    path = tmp_path / f"out.{format}"
    for content in older:
        path.write_bytes(content)
    with pytest.raises(KeyboardInterrupt), audio_file(path, RATE) as file:
        file.write(VOICE)
        raise KeyboardInterrupt
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == older
    assert capfd.readouterr().err == ""


def test_a_file_is_written_as_it_goes_under_another_name(tmp_path):
    with audio_file(path := tmp_path / "out.wav", RATE) as file:
        for _ in range(10):
            file.write(VOICE)
        (scratch,) = tmp_path.iterdir()
        assert scratch != path
        assert scratch.stat().st_size > 8 * 2 * VOICE.size


@pytest.mark.parametrize(("name", "message"), [("absent/out.wav", "does not exist"), ("", "is a folder")])
def test_a_bad_path_is_refused_on_entry(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        audio_file(tmp_path / name, RATE).__enter__()


def test_a_fifo_gets_each_piece_at_once(tmp_path):
    os.mkfifo(fifo := tmp_path / "out.pcm")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as reader, audio_file(fifo, RATE) as file:
        file.write(VOICE[:100])
        assert reader.read(1000) == streamed("pcm", [VOICE[:100]])
    assert fifo.is_fifo()


def test_standard_output_is_written_in_place_even_when_it_is_a_file(tmp_path):
    code = "from cosyvoice.audio.encode import audio_file\nwith audio_file('/dev/stdout', 24000) as f: f.write([0.5])"
    with open(tmp_path / "captured", "w+b") as captured:
        subprocess.run([sys.executable, "-c", code], stdout=captured, check=True)
        assert captured.read() == streamed("wav", [np.array([0.5])])
