import importlib.metadata
import io
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from cosyvoice.longform.writers import MANIFEST_NAME
from tests.support.signals import snr
from tests.support.speech import PROMPT_TEXT, wait_until

STORY = "第1句话。\nThen 2 more.\n"
PIPE = subprocess.PIPE


def start(model, *arguments):
    command = [sys.executable, "-m", "cosyvoice", "say", "--model", model, *arguments]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE)


def test_say_with_a_recording(cli, tts, prompt_wav):
    assert cli("say", "Hi.", "--voice", prompt_wav, "--transcript", PROMPT_TEXT, "--speed", 2, "-o", "a.flac")[0] == 0
    assert snr(soundfile.read("a.flac")[0], tts.speak("Hi.", tts.clone(prompt_wav, PROMPT_TEXT), speed=2).samples) > 55


def test_an_encoding_is_named_for_a_file_or_a_pipe(cli, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_bytes(data := "谢谢。".encode("gbk"))
    flags = ("--subtitles", "a.srt", "--speed", 4)
    assert cli("say", "-f", "in.txt", "--encoding", "gbk", *flags)[0] == 0
    assert "谢谢。" in (tmp_path / "a.srt").read_text(encoding="utf-8")
    for named, expected in [((), (2, True)), (("--encoding", "gbk"), (0, False))]:
        reader, writer = os.pipe()
        os.write(writer, data)
        os.close(writer)
        with open(reader) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            status, _, errors = cli("say", *named, *flags)
        assert (status, "--encoding" in errors) == expected
    with pytest.raises(SystemExit, match="2"):
        cli("say", "-f", "in.txt", "--encoding", "hex")


def test_the_version_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cosyvoice", "--version"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ended.stdout == f"cosyvoice {importlib.metadata.version('cosyvoice-engine')}\n"
    assert {"torch", "av", "chardet", "mammoth", "epubx"}.isdisjoint(ended.stderr.split())


@pytest.mark.parametrize("content", ["# Ours\nSQL = sequel\n#1\ttop\n", '{"SQL": "sequel", "#1": "top"}'])
def test_a_lexicon_reaches_every_command_that_loads_a_model(cli, tmp_path, monkeypatch, content):
    monkeypatch.setattr("cosyvoice.server.process.serve", lambda load, *_, **__: load())
    monkeypatch.setattr("cosyvoice.AutoModel", lambda **keywords: print(keywords["pronunciations"]))
    (tmp_path / "a.txt").write_text(content, encoding="utf-16")
    printed = cli("serve", "--lexicon", "a.txt", "--options", '{"pronunciations": {"a": "b"}}')[1]
    assert printed == "{'SQL': 'sequel', '#1': 'top', 'a': 'b'}\n"
    (tmp_path / "a.txt").write_text("SQL = sequel\nGIF jif")
    assert "a.txt, line 2" in cli("say", "Hi.", "--lexicon", "a.txt")[2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", "---\ntitle: T\n---\n# One\n\n<!-- No.\nNo. -->\n[Two][a] **go**.\n\n[a]: /b\n"),
        ("a.html", "<html><style>\np {}\n</style>\n<h1>One</h1>\n\n\n\n<p>Two go.</p>\n</html>"),
    ],
)
def test_a_marked_up_file_is_read_for_its_words(cli, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert cli("say", "-f", name, "--subtitles", "a.vtt", "--speed", 4)[0] == 0
    assert (tmp_path / "a.vtt").read_text().splitlines()[4::4] == ["One", "Two go."]
    assert cli("batch", name, "-o", "out", "--speed", 4)[0] == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["00004.wav", "00008.wav", MANIFEST_NAME]


def test_the_audio_is_kept_when_the_subtitles_cannot_be_written(cli, tmp_path):
    (tmp_path / "a.srt").symlink_to("/dev/full")
    status, _, errors = cli("say", "Hi.", "--subtitles", "a.srt")
    assert (status, "The audio was written" in errors) == (1, True)
    assert soundfile.info("speech.wav").duration > 0


def test_subtitles_keep_the_original_wording(cli, tmp_path):
    assert cli("say", STORY, "--subtitles", "a.vtt", "--stream")[0] == 0
    _, first, second = (block.splitlines() for block in (tmp_path / "a.vtt").read_text().strip().split("\n\n"))
    assert (first[2], second[2]) == ("第1句话。", "Then 2 more.")
    assert first[1].split(" --> ")[1] == second[1].split(" --> ")[0]
    assert float(second[1].rpartition(":")[2]) == pytest.approx(soundfile.info("speech.wav").duration)


def test_standard_input_is_spoken_into_a_pipe_as_it_arrives(small_model):
    with start(small_model, "-o", "-") as process:
        process.stdin.write(b"The first one. The sec")
        process.stdin.flush()
        early = process.stdout.read(9000)
        process.stdin.write(b"ond.")
        process.stdin.close()
        samples, rate = soundfile.read(io.BytesIO(early + process.stdout.read()))
    assert (process.returncode, rate, len(early), len(samples) % 960) == (0, 24000, 9000, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_the_older_file(small_model, tmp_path, number):
    (tmp_path / "a.wav").write_text("older")
    with start(small_model, "-o", tmp_path / "a.wav") as process:
        process.stdin.write(b"The first one. The sec")
        process.stdin.flush()
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".*")))
        process.send_signal(number)
        assert process.wait(60) == 128 + number
        assert b"Traceback" not in process.stderr.read()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Hi", "-o", "a.xyz"], "format"), (["Hi", "-o", "no/a.wav"], "does not exist"), (["-f", "no.txt"], "no.txt"),
        (["Hi", "--voice", "nobody"], "'preset'"), (["Hi", "--voice", "no.wav"], "no.wav"),
        (["Hi", "--speed", "9"], "speed"), (["Hi", "--options", '{"fast": 1}'], "fast"),
        (["Hi", "--subtitles", "a.txt"], ".srt"), (["Hi", "--transcript", "Hi"], "--voice"),
        (["Hi", "--speaker", "Anna"], "NAME=VOICE"), (["Hi", "--loudness", "18"], "LUFS"),
        (["Hi", "--stream", "--resume"], "stream"), (["Hi", "-o", "/dev/null", "--format", "m4b"], "pipe"),
        (["Hi", "--timestamps"], "--subtitles"), (["Hi", "--duration", "900"], "cannot be fitted"),
    ],
)  # fmt: skip
def test_mistakes_get_one_line(cli, tmp_path, arguments, cause):
    status, _, errors = cli("say", *arguments)
    assert (status, errors.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert cause in errors


def test_words_outside_a_listed_vocabulary_are_counted(cli, model_copy):
    (model_copy / "words.txt").write_text("it\nis\nseven\n")
    assert (
        "not trained to say 2 word(s) of the segment at 0.0 s"
        in cli("say", "It is 7, zebra time.", model=model_copy)[2]
    )


def test_batch(cli, tts, tmp_path):
    (tmp_path / "lines.txt").write_text("One.\n\nThree.\n")
    status, _, errors = cli("batch", "lines.txt", "-o", "out", "--format", "flac")
    assert (status, sorted(path.name for path in (tmp_path / "out").iterdir())) == (
        0,
        ["00001.flac", "00003.flac", MANIFEST_NAME],
    )
    assert errors == ""
    assert np.allclose(soundfile.read("out/00003.flac")[0], tts.speak("Three.").samples, atol=0.01)


def test_batch_names_a_bad_line_and_makes_the_rest(cli, tmp_path):
    (tmp_path / "lines.txt").write_text(f"One.\n\fTwo.\n{'word ' * 1000}\nFour.\n")
    status, _, errors = cli("batch", "lines.txt", "-o", "out", "--no-text-frontend", "--speed", 4)
    assert sorted(path.stem for path in (tmp_path / "out").glob("*.wav")) == ["00001", "00002", "00004"]
    assert (status, "lines.txt, line 3: The text has" in errors) == (2, True)
    status, _, errors = cli("batch", "lines.txt", "-o", "out", "--speed", 9)
    assert (status, errors.count("error:"), "line 1" in errors) == (2, 1, False)


def test_voices(cli, prompt_wav):
    assert cli("voices", "add", "me", prompt_wav, "--transcript", PROMPT_TEXT)[0] == 0
    assert cli("voices", "add", "me", prompt_wav)[0] == 2
    assert cli("say", "Hi.", "--voice", "me")[0] == 0
    assert cli("voices", "export", "me", "you.voice", model=None)[0] == 0
    assert cli("voices", "export", "me", "spk2info.pt")[0] == 0
    assert cli("voices", "remove", "me", model=None)[0] == 0
    assert cli("voices", "import", "you.voice", model=None)[1] == "you\n"
    assert cli("voices", "list", model=None)[1] == "you\n"
    assert cli("voices", "import", "spk2info.pt")[1] == "me\n"
    assert cli("voices", "list")[1] == "preset\nme\nyou\n"


def test_download_goes_into_pretrained_models(cli, monkeypatch):
    monkeypatch.setattr("cosyvoice.checkpoint.hub.download", lambda _, *arguments: " ".join(map(str, arguments)))
    assert cli("download", model=None)[1] == "FunAudioLLM/CosyVoice2-0.5B pretrained_models/CosyVoice2-0.5B None\n"


@pytest.mark.parametrize("flags", [[], ["--allow-open"]])
def test_an_open_server_is_asked_for_by_a_flag(cli, monkeypatch, flags):
    monkeypatch.setattr("cosyvoice.server.process.serve", lambda _, settings, *__, **___: print(settings.allow_open))
    assert cli("serve", *flags)[:2] == (0, f"{bool(flags)}\n")


def test_doctor(cli, model_copy):
    status, report, _ = cli("doctor")
    assert status == 0
    assert "torch and onnxruntime (the default on " in report
    assert "Speech test: passed" in report
    (model_copy / "hift.pt").unlink()
    status, report, _ = cli("doctor", model=model_copy)
    assert status == 1
    assert "hift.pt is missing" in report


def test_doctor_finds_clashes(cli, monkeypatch):
    installed = {"onnxruntime": "1.30", "onnxruntime-gpu": "1.32", "cosyvoice": "0.0.8", "vllm": "0.40.0"}
    monkeypatch.setattr("cosyvoice.api.installation._installed", installed.get)
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    status, report, _ = cli("doctor", model=None)
    assert status == 1
    for remedy in (
        "pip uninstall onnxruntime onnxruntime-gpu",
        "pip uninstall cosyvoice",
        "0.32 to 0.36",
        "Add `cosyvoice`",
    ):
        assert remedy in report
