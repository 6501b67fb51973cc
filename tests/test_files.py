"""No write loses or exposes what was there, and none leaves litter for good."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from cosyvoice import InputError, Voices
from cosyvoice._assets import DEFAULT_VOICE_AUDIO, DEMO_MODEL
from cosyvoice._files import atomic_path
from cosyvoice.audio.encode import audio_file
from cosyvoice.longform import Item, Narrator, Script, write_file
from tests.support.speech import wait_until


def write(path, text="new"):
    with atomic_path(path) as scratch:
        scratch.write_text(text)


@contextmanager
def disk_full_after(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    with atomic_path(path) as scratch:
        scratch.write_text("private")
        assert not scratch.stat().st_mode & 0o077
    assert path.stat().st_mode & 0o777 == mode


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write(tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a plain file"):
        write(pipe)
    assert pipe.is_fifo()


def test_the_next_write_clears_what_a_killed_one_left_and_nothing_else(tmp_path):
    code = (
        "import pathlib, sys; from cosyvoice._files import atomic_path\n"
        "with atomic_path(pathlib.Path(sys.argv[1])) as scratch:\n"
        "    scratch.write_text('half'); print(scratch.name, flush=True); input()"
    )
    (tmp_path / ".another-programs.part").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "first"], **pipes) as writer:
        scratch = tmp_path / writer.stdout.readline().strip()
        write(tmp_path / "second")
        assert scratch.read_text() == "half"
        writer.kill()
    with atomic_path(tmp_path / "third") as own:
        write(tmp_path / "second")
        own.write_text("whole")
    assert sorted(os.listdir(tmp_path)) == [".another-programs.part", "second", "third"]


def test_a_closed_terminal_leaves_no_file(tmp_path):
    def heeding_hangups():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    command = [sys.executable, "-m", "cosyvoice", "say", "--model", "demo", "-o", tmp_path / "speech.wav"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, preexec_fn=heeding_hangups) as say:
        wait_until(lambda: os.listdir(tmp_path) or say.poll() is not None, 300)
        say.send_signal(signal.SIGHUP)
        assert say.wait() == 128 + signal.SIGHUP
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["spk2info.pt", "copy.voice"])
def test_a_full_disk_is_named_and_the_earlier_voices_stay(tmp_path, name):
    voices, path = Voices("demo", tmp_path / "voices"), tmp_path / "out" / name
    path.parent.mkdir()
    voices.export_file("default", path)
    before = path.read_bytes()
    with (
        pytest.raises(InputError, match=f"{name} cannot be written: File too large"),
        disk_full_after(len(before) // 2),
    ):
        voices.export_file("default", path)
    assert (os.listdir(path.parent), path.read_bytes()) == ([name], before)


@pytest.mark.parametrize("name", ["speech.wav", "speech.mp3"])
def test_a_full_disk_is_named_and_the_earlier_audio_stays(tmp_path, name):
    write(path := tmp_path / name, "earlier")
    with pytest.raises(OSError, match=f"too large.*{name}"), disk_full_after(9000), audio_file(path, 24000) as file:
        file.write(np.random.default_rng(0).uniform(-1, 1, 100_000))
    assert (os.listdir(tmp_path), path.read_text()) == ([name], "earlier")


@pytest.mark.parametrize("name", ["speech.m4b", "speech.flac"])
def test_a_narration_names_the_file_that_is_too_large_and_leaves_nothing(demo, tmp_path, name):
    with pytest.raises(OSError, match=f"too large.*{name}"), disk_full_after(3000):
        write_file(Narrator(demo), Script([Item("Room nine.")]), tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_a_batch_names_a_full_device_and_needs_no_temporary_folder(cli, demo, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/full")
    write(tmp_path / "a.txt", "Hello.")
    status, _, errors = cli("batch", "a.txt", "-o", "out", "--format", "mp3", "--join", "/dev/full", model="demo")
    assert (status, "space left on device: '/dev/full'" in errors, os.path.exists("out/00001.mp3")) == (1, True, True)


def test_a_crowded_folder_is_listed_once(tmp_path, monkeypatch):
    listed = []
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or ["a.wav"] * 5000)
    for name in "abc":
        write(tmp_path / name)
    assert listed == [tmp_path]


@pytest.fixture
def inputs(tmp_path):
    """Files that commands read, some of them under several names."""
    shutil.copytree(DEMO_MODEL, tmp_path / "model")
    for folder in ("script", "whisper"):
        (tmp_path / folder).mkdir()
    for name in ("me.wav", "speech.wav", "001.wav", "script/anna.wav"):
        shutil.copy(DEFAULT_VOICE_AUDIO, tmp_path / name)
    for name in ("lines.txt", "whisper/config.json"):
        write(tmp_path / name, "Hello.\nGoodbye.")
    write(tmp_path / "film.srt", "1\n00:00:01,000 --> 00:00:02,000\n<i>Hello.</i>\n")
    write(tmp_path / "script/cast.csv", "name,text,voice\nanna,Hello.,anna.wav\n")
    write(tmp_path / "batch-manifest.jsonl", '{"text": "Hello."}')
    write(tmp_path / "lexicon.json", "{}")
    for name in ("00001.wav", "002.wav"):
        (tmp_path / name).symlink_to("lines.txt")
    (tmp_path / "soft.wav").symlink_to("me.wav")
    (tmp_path / "hard.wav").hardlink_to(tmp_path / "me.wav")
    (tmp_path / "there").symlink_to("script")
    voices = Voices("demo", tmp_path / "voices")
    voices.add("kept", voices.get("john"))
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "say Hello. --voice speech.wav",
        "say Hello. --voice me.wav -o soft.wav",
        "say Hello. --voice soft.wav -o hard.wav",
        "say Hello. --voice ~/me.wav -o script/../me.wav",
        "say Hello. --voice kept -o voices/kept.voice --format wav",
        "say Hello. -o model/llm.pt --format wav",
        "say Hello. --subtitles model/CosyVoice-BlankEN/config.json",
        "say Hello. --whisper whisper --subtitles whisper/config.json",
        "say Hello. -o new.srt --format wav --subtitles ~/new.srt",
        "say -f film.srt --subtitles ~/film.srt",
        "say -f lines.txt -o lines.txt --format wav",
        "say --subtitles film.srt",
        "batch script/cast.csv -o script",
        "batch there/cast.csv -o script",
        "batch script/cast.csv -o out --join there/anna.wav",
        "batch lines.txt -o out --voice me.wav --join me.wav",
        "batch lines.txt -o out --join out/00002.wav",
        "batch lines.txt -o .",
        "batch lines.txt -o out --speaker A=me.wav --join me.wav",
        "say Hello. --lexicon lexicon.json --subtitles lexicon.json",
        "say -f script/cast.csv -o script/anna.wav",
        "say -f film.srt -f lines.txt --no-dub --subtitles film.srt",
        "batch batch-manifest.jsonl -o .",
        "eval --limit 1 --voice 001.wav --save .",
        "eval -f lines.txt --save ~",
        "voices export john model/campplus.onnx",
        "voices export kept voices/kept.voice",
    ],
)
def test_no_output_replaces_an_input_or_another_output(cli, inputs, tmp_path, monkeypatch, command):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("cosyvoice.listener.scoring.Judge", lambda *_: None)
    before = inputs()
    with open("film.srt") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        status, _, errors = cli(*command.split(), model="model")
    assert (status, "would replace" in errors, inputs() == before) == (2, True, True)


def test_an_earlier_output_beside_the_inputs_is_replaced(cli, inputs, tmp_path):
    for text in ("Hello.", "Goodbye."):
        flags = ["--voice", "me.wav", "-o", "model/out.wav", "--subtitles", "model/out.json"]
        assert cli("say", text, *flags, model="model")[0] == 0
        assert text in (tmp_path / "model/out.json").read_text()
