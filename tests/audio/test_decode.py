import io
import os
import re
import subprocess
import sys
import threading
import warnings

import av
import numpy as np
import pytest
import soundfile
import torch

from cosyvoice.audio.decode import read_audio, read_prompt, with_rate
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.utils.file_utils import load_wav
from tests.support.signals import snr, voice_like

pytestmark = pytest.mark.filterwarnings("error::cosyvoice.errors.CosyVoiceWarning")

VOICE = voice_like(1, 16000, 140)


def by_soundfile(samples=VOICE, rate=16000, format="WAV", subtype="FLOAT"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format, subtype=subtype)
    return file.getvalue()


def by_ffmpeg(container, codec, samples, rate, layout="mono", **options):
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=options) as output:
        track = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(track.encode(frame) + track.encode(None))
    return file.getvalue()


class Pipe:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


@pytest.mark.parametrize(
    ("format", "subtype"),
    [
        *(("WAV", name) for name in ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]),
        *((name, "PCM_16") for name in ["WAVEX", "RF64", "W64", "AIFF", "CAF", "AU", "FLAC"]),
        ("FLAC", "PCM_24"),
    ],
)
def test_lossless_files_are_exact(format, subtype):
    data = by_soundfile(format=format, subtype=subtype)
    clip = read_prompt(data)
    assert (clip.rate, clip.seconds, clip.samples.dtype) == (16000, 1, np.float32)
    np.testing.assert_array_equal(clip.samples, soundfile.read(io.BytesIO(data), dtype="float32")[0])


@pytest.mark.parametrize(("format", "subtype"), [("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_lossy_files_agree_with_soundfile(format, subtype):
    data = by_soundfile(voice_like(1, 48000, 140), 48000, format, subtype)
    clip = read_prompt(data)
    assert clip.rate == 48000
    assert snr(clip.samples, soundfile.read(io.BytesIO(data))[0]) > 30


@pytest.mark.parametrize("wrap", [bytes, Pipe])
@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [("ipod", "aac", {}), ("ipod", "alac", {}), ("webm", "libopus", {}), ("webm", "libopus", {"live": "1"})],
    ids=["m4a", "m4a-lossless", "webm", "webm-without-duration"],
)
def test_phone_and_browser_recordings(container, codec, options, wrap):
    voice = voice_like(1, 48000, 140)
    clip = read_prompt(wrap(by_ffmpeg(container, codec, voice, 48000, **options)))
    assert clip.rate == 48000
    assert 1 <= clip.seconds < 1.05
    assert snr(clip.samples[:48000], voice) > 12


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 44101, 96000])
def test_stereo_is_averaged_at_any_rate(rate):
    left, right = voice_like(0.5, rate, 140), voice_like(0.5, rate, 200)
    clip = read_prompt(by_soundfile(np.stack([left, right], 1), rate))
    assert clip.rate == rate
    np.testing.assert_array_equal(clip.samples, (left + right) / 2)


def test_eight_planar_channels():
    data = by_ffmpeg("ipod", "alac", np.repeat(VOICE, 8), 16000, "7.1(wide)")
    assert snr(read_audio(data).samples, VOICE) > 60


@pytest.mark.parametrize("name", ["voice.mp3", "voice", "声 音.txt", "concat:a|b.m3u8"])
def test_the_name_does_not_matter(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(by_soundfile())
    with open(name, "rb") as file:
        for source in (name, tmp_path / name, file, file):
            np.testing.assert_array_equal(read_prompt(source).samples, VOICE)
        assert not file.closed


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO, Pipe])
def test_bytes_and_file_objects(wrap):
    np.testing.assert_array_equal(read_prompt(wrap(by_soundfile())).samples, VOICE)


def test_a_named_pipe(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    threading.Thread(target=fifo.write_bytes, args=[by_soundfile()], daemon=True).start()
    np.testing.assert_array_equal(read_prompt(fifo).samples, VOICE)


def test_tags_in_another_encoding_are_ignored():
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", 16000, 1, "FLOAT", format="WAV") as sound:
        sound.title = "XXXX"
        sound.write(VOICE)
    np.testing.assert_array_equal(read_audio(file.getvalue().replace(b"XXXX", "录音".encode("gbk"))).samples, VOICE)


def test_an_mp3_with_a_cut_off_end_is_read():
    assert 0.8 < read_audio(by_soundfile(format="MP3", subtype="MPEG_LAYER_III")[:-100]).seconds <= 1


@pytest.mark.parametrize(
    ("source", "rate", "tolerance"),
    [
        (VOICE, 16000, 0),
        (torch.tensor(VOICE[None], requires_grad=True), 16000, 0),
        (torch.tensor(VOICE).bfloat16(), 16000, 2e-3),
        ((VOICE.astype(np.float64), 44100), 44100, 0),
        ((np.int64(22050), VOICE), 22050, 0),
        ((VOICE.tolist(), 8000.0), 8000, 0),
        ((np.stack([2 * VOICE, 0 * VOICE]), 8000), 8000, 0),
        ((np.stack([2 * VOICE, 0 * VOICE], 1), 8000), 8000, 0),
        ((VOICE * 2**15).astype(np.int16), 16000, 2**-15),
        (torch.tensor(VOICE * 2**15).short(), 16000, 2**-15),
        ((VOICE * 2**15).astype(np.int64), 16000, 2**-15),
        ((VOICE * 2**31).astype(np.int32), 16000, 1e-7),
        ((VOICE * 128 + 128).astype(np.uint8), 16000, 2**-7),
    ],
)
def test_samples(source, rate, tolerance):
    clip = read_prompt(with_rate(source))
    assert (clip.rate, type(clip.rate), clip.samples.dtype) == (rate, int, np.float32)
    np.testing.assert_allclose(clip.samples, VOICE, rtol=0, atol=tolerance)


def test_a_clip_does_not_change_with_the_callers_array():
    samples = VOICE.copy()
    clip = read_audio((samples, 16000))
    samples[:] = 0
    np.testing.assert_array_equal(clip.samples, VOICE)


REFUSALS = {
    "silent": (by_soundfile(0 * VOICE), "silent"),
    "constant": (0 * VOICE + 0.2, "silent"),
    "nan": (by_soundfile(np.append(VOICE, np.nan)), "not finite"),
    "infinite": (np.append(VOICE, np.inf), "not finite"),
    "unscaled": (VOICE * 32768, "Scale them"),
    "short": (by_soundfile(VOICE[:4799]), "too short.*0.3 s"),
    "long-file": (by_soundfile(np.resize(VOICE, 480001)), "too long.*30 s"),
    "long-array": (np.resize(VOICE, 480001), "too long.*30 s"),
    "no-bytes": (b"", "empty"),
    "no-samples": (by_soundfile(VOICE[:0]), "empty"),
    "empty-array": (VOICE[:0], "empty"),
    "text": (b"This is not a recording.\n" * 100, "not audio"),
    "random": (np.random.default_rng(0).bytes(50000), "not audio"),
    "cut-header": (by_soundfile()[:30], "not audio"),
    "other-codec": (by_ffmpeg("matroska", "ac3", VOICE, 48000), r"codec \(ac3\)"),
    "wma": (by_ffmpeg("asf", "pcm_s16le", VOICE, 44100), "WMA"),
    "long-between-silences": (np.pad(np.resize(VOICE, 31 * 16000), 16000), "too long.*30 s"),
    "long-m4a": (by_ffmpeg("ipod", "aac", np.resize(VOICE, 488000), 16000), "too long.*30 s"),
    "two-rates": (b"".join(by_ffmpeg("adts", "aac", VOICE, rate) for rate in (16000, 32000)), "changes its"),
    "file-rate": (by_soundfile(rate=100), "sample rate"),
    "zero-rate": ((VOICE, 0), "sample rate"),
    "nan-rate": ((VOICE, float("nan")), "sample rate"),
    "no-rate": ((VOICE, None), "sample rate"),
    "cube": (np.ones((2, 2, 8000)), "shape"),
    "spectrogram": (np.ones((80, 8000)), "shape"),
    "ragged": (([[0.1], [0.1, 0.2]], 16000), "equal length"),
    "complex": (VOICE.astype(complex), "type complex"),
    "wide-integers": ((VOICE * 2**23).astype(np.int64), "type int64"),
    "none": (None, "Pass a path"),
    "text-file": (io.StringIO("RIFF"), "'rb'"),
    "folder": (os.path.dirname(__file__), "Cannot open"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(case):
    source, message = REFUSALS[case]
    with pytest.raises(InputError, match=message):
        read_prompt(with_rate(source))


@pytest.mark.parametrize("count", [4800, 480000])
def test_the_limits_themselves_are_allowed(count):
    assert read_prompt(by_soundfile(np.resize(VOICE, count))).samples.size == count


@pytest.mark.parametrize(("container", "codec"), [("ipod", "aac"), ("adts", "aac"), ("mp3", "libmp3lame")])
def test_a_codecs_padding_does_not_count_against_the_limit(container, codec):
    data = by_ffmpeg(container, codec, np.resize(VOICE, 480000), 16000, write_xing="0")
    assert read_audio(data).seconds > 30 >= read_prompt(data).seconds > 29.9


def test_silent_ends_are_trimmed_only_from_a_prompt_over_the_limit():
    speech = np.resize(VOICE, 11 * 16000)
    long = np.pad(speech, (22 * 16000, 8000))
    long += np.random.default_rng(0).normal(0, 0.002, long.size).astype(np.float32)
    np.testing.assert_array_equal(read_prompt(by_soundfile(long)).samples, long[22 * 16000 - 4000 : -4000])
    np.testing.assert_array_equal(read_prompt((long[-480000:], 16000)).samples, long[-480000:])


@pytest.mark.parametrize("gain", [1, 0.7])
def test_channels_that_cancel_are_not_averaged(gain):
    stereo = np.stack([VOICE, -gain * VOICE], 1)
    for source in (by_soundfile(stereo), (stereo, 16000)):
        np.testing.assert_array_equal(read_prompt(source).samples, VOICE)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(np.random.default_rng(0).normal(0, 0.002, 80000), "steady noise"), (np.pad(VOICE[:3200], 78400), "0.2 s")],
    ids=["noise", "brief"],
)
def test_a_prompt_with_almost_no_speech_gives_a_warning(samples, cause):
    with pytest.warns(CosyVoiceWarning, match=f"almost no speech.*{cause}"):
        assert read_prompt((samples, 16000)).samples.size == samples.size


@pytest.mark.parametrize(
    ("container", "codec"),
    [("ogg", "libopus"), ("webm", "libopus"), ("flac", "flac"), ("mp3", "libmp3lame"), ("adts", "aac")],
)
def test_sound_lost_from_the_middle_gives_a_warning(container, codec):
    data = bytearray(by_ffmpeg(container, codec, voice_like(8, 48000, 140), 48000))
    assert read_prompt(data).seconds >= 8
    third = len(data) // 3
    data[third : 2 * third] = bytes(third)
    with pytest.warns(CosyVoiceWarning, match="damaged") as caught:
        seconds = read_prompt(data).seconds
    assert seconds + float(re.search(r"about (\S+) s", str(caught[0].message))[1]) == pytest.approx(8, abs=0.5)


def test_only_prompts_must_be_short_and_audible():
    assert read_audio(by_soundfile(np.zeros(40 * 16000))).seconds == 40


def test_a_missing_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.wav") as caught:
        read_prompt(tmp_path / "absent.wav")
    assert isinstance(caught.value, InputError)


def test_a_url_is_only_a_missing_path(tmp_path):
    (path := tmp_path / "voice.wav").write_bytes(by_soundfile())
    with pytest.raises(FileNotFoundError, match="not fetched"):
        read_prompt(path.as_uri())


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile voice.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nvoice.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, script):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "voice.mp3").write_bytes(by_soundfile(format="MP3", subtype="MPEG_LAYER_III"))
    (playlist := tmp_path / "list.m3u8").write_text(script)
    with av.open(playlist.name) as unconfined:
        assert next(unconfined.decode(audio=0)).samples
    for source in (playlist.name, script.encode()):
        with pytest.raises(InputError, match="not audio"):
            read_audio(source)


@pytest.mark.parametrize("seekable", [True, False])
@pytest.mark.parametrize("kind", ["wav", "zeros"])
def test_a_huge_file_is_refused_after_reading_little(tmp_path, kind, seekable):
    class Counted(io.FileIO):
        count = 0

        def read(self, size=-1):
            self.count += len(data := super().read(size))
            return data

        def seekable(self):
            return seekable

    with open(path := tmp_path / "huge", "wb") as file:
        if kind == "wav":
            file.write(by_soundfile(subtype="PCM_16")[:40] + (2**31).to_bytes(4, "little"))
        file.truncate(2**31 + 44)
    with Counted(path) as file, pytest.raises(InputError, match="too long" if kind == "wav" else "Use a wav|Trim"):
        read_prompt(file)
    assert file.count < (8e6 if seekable else 50e6)


def test_damaged_files_give_audio_or_an_input_error(capfd):
    files = [by_soundfile(format=f, subtype=s) for f, s in [("WAV", "PCM_16"), ("FLAC", "PCM_16"), ("OGG", "VORBIS")]]
    files += [by_ffmpeg(c, k, VOICE, 16000) for c, k in [("ipod", "aac"), ("webm", "libopus"), ("mp3", "libmp3lame")]]
    random = np.random.default_rng(0)
    refused = 0
    warnings.simplefilter("ignore", CosyVoiceWarning)
    for data in files * 40:
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(random.choice([64, len(data)]), size=6)] = random.integers(256, size=6)
        try:
            assert np.isfinite(read_prompt(damaged.tobytes()).samples).all()
        except InputError:
            refused += 1
    assert 0 < refused < 240
    assert capfd.readouterr().err == ""


def test_load_wav(stages):
    loaded = load_wav(by_soundfile(voice_like(1.5, 22050, 140), 22050), 16000)
    assert loaded.dtype == torch.float32
    assert snr(loaded, stages["prompt_16k"].reshape(1, -1)) > 90


def test_importing_loads_no_codec_library():
    code = "import sys, cosyvoice.audio.decode, cosyvoice.audio.encode; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
