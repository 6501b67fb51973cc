import json
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile

from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from cosyvoice.listener.scoring import bundled_sentences
from cosyvoice.longform.writers import MANIFEST_NAME
from tests.support.speech import rewrite

ROWS = [
    {"text": "Hello.", "name": "greeting", "voice": "john", "seed": 3},
    {"text": "Room nine, now.", "speed": 1.5, "instruction": "Nice"},
    {"text": "Goodbye.", "name": "再见.wav", "voice": "me.flac", "duration": 1},
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def manifest(folder):
    return [json.loads(line) for line in (folder / MANIFEST_NAME).read_text().splitlines()]


def identities(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.wav")}


def test_each_row_has_its_own_options_and_they_join(cli, demo, tmp_path):
    (tmp_path / "script").mkdir()
    shutil.copy(DEFAULT_VOICE_AUDIO, tmp_path / "script/me.flac")
    write_rows(tmp_path / "script/rows.jsonl", ROWS)
    assert cli("batch", "script/rows.jsonl", "-o", "out", "--seed", 1, "--join", "all.flac", model="demo")[0] == 0
    entries, (whole, rate) = manifest(tmp_path / "out"), soundfile.read("all.flac")
    assert [entry["file"] for entry in entries] == ["greeting.wav", "00002.wav", "再见.wav"]
    expected = [
        demo.speak("Hello.", "john", seed=3),
        demo.speak("Room nine, now.", speed=1.5, instruction="Nice", seed=1),
        demo.speak("Goodbye.", demo.clone(DEFAULT_VOICE_AUDIO), duration=1, seed=1),
    ]
    for entry, audio in zip(entries, expected, strict=True):
        np.testing.assert_allclose(soundfile.read(tmp_path / "out" / entry["file"])[0], audio.samples, atol=0.01)
        np.testing.assert_allclose(
            whole[round(entry["start"] * rate) :][: len(audio.samples)], audio.samples, atol=0.01
        )
        assert (entry["seconds"], entry["segments"][0]["source_text"]) == (audio.duration, entry["text"])
    assert len(whole) / rate == pytest.approx(sum(audio.duration for audio in expected) + 2 * 0.5)


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([{"name": "../a"}], [], "line 1: .* plain file name"),
        ([{"name": "con.a"}], [], "line 1: .* plain file name"),
        ([{"name": "A"}, {"name": "a.wav"}], [], "line 2: .* line 1 too"),
        ([{}], ["--join", "a.mp3", "--sample-rate", 96000], "mp3 cannot have a sample rate"),
    ],
)
def test_a_fault_is_refused_before_any_speech_is_made(cli, tmp_path, rows, flags, cause):
    write_rows(tmp_path / "a.jsonl", [{"text": "Hi."} | row for row in rows])
    status, _, errors = cli("batch", "a.jsonl", "-o", "out", *flags, model="demo")
    assert (status, bool(re.search(cause, errors)), list(tmp_path.glob("out/*"))) == (2, True, [])


def test_a_name_that_the_locale_cannot_hold_is_refused_by_line(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "Hi.", "name": "Zoë"}])
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "cosyvoice", "batch", tmp_path / "a.jsonl", "-o", tmp_path, "--model", "demo"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (ended.returncode, bool(re.fullmatch(r"error: .*line 1: .*PYTHONUTF8=1.\n", ended.stderr))) == (2, True)


def test_after_an_inserted_line_or_a_mistyped_row_the_takes_stay(cli, tmp_path):
    def run(*rows, flags=()):
        write_rows(tmp_path / "a.jsonl", rows)
        cli("batch", "a.jsonl", "-o", "out", "--resume", *flags, model="demo")
        return [path.read_bytes() for path in sorted((tmp_path / "out").glob("*.wav"))]

    one, two, three = ({"text": f"Gate {number}."} for number in (1, 2, 3))
    first, second, before = run(one, three), run(one, two, three), identities(tmp_path / "out")
    assert second[::2] == first
    run(one, two | {"voice": "jhon"}, three)
    cli("cache", "--clear", model=None)
    assert (run(one, two, three), identities(tmp_path / "out")) == (second, before)
    assert [
        old == new for old, new in zip(second, run(one, two, three, flags=["--retake", "Gate 2"]), strict=True)
    ] == [
        1,
        0,
        1,
    ]


def test_resume_makes_what_is_missing_changed_or_damaged_and_no_more(cli, tmp_path):
    out, rows = tmp_path / "out", [{"text": "Hello.", "name": name} for name in "abcdef"]
    rows[4]["voice"], rows[5]["voice"] = "me", "nobody"

    def run(*flags):
        write_rows(tmp_path / "rows.jsonl", rows)
        before = identities(out)
        status, _, errors = cli("batch", "rows.jsonl", "-o", out, "--join", "all.wav", *flags, model="demo")
        return (
            status,
            errors,
            "".join(sorted(name[0] for name, now in identities(out).items() if before.get(name) != now)),
        )

    cli("voices", "add", "me", DEFAULT_VOICE_AUDIO, model="demo")
    status, errors, made = run()
    assert (status, "line 6" in errors, made, (tmp_path / "all.wav").exists()) == (2, True, "abcde", False)
    assert "nobody" in manifest(out)[5]["error"]
    cli("voices", "add", "me", out / "a.wav", "--overwrite", model="demo")
    rows[1]["text"], rows[5]["voice"] = "Goodbye.", "john"
    (out / "c.wav").unlink()
    (out / "d.wav").write_bytes((out / "d.wav").read_bytes()[:100])
    assert run("--resume")[::2] == (0, "bcdef")
    assert run("--resume", "--options", '{"max_requests": 1}')[::2] == (0, "")
    assert run("--resume", "--speed", 2, "--options", '{"max_requests": 2}')[::2] == (0, "abcdef")


def test_a_row_that_ran_into_the_length_limit_is_named_by_its_line(cli, endless_model, tmp_path):
    (tmp_path / "rows.txt").write_text("\nA\n")
    status, _, errors = cli("batch", "rows.txt", "-o", "out", model=endless_model)
    assert (status, "rows.txt, line 2: The speech may be wrong" in errors) == (0, True)


def test_the_manifest_keeps_the_files_of_another_batch(cli, tmp_path):
    out = tmp_path / "out"
    for name in "abc":
        write_rows(tmp_path / f"{name}.jsonl", [{"text": "Hello.", "name": name}])
        assert cli("batch", f"{name}.jsonl", "-o", out, model="demo")[0] == 0
    (out / "b.wav").unlink()
    before = identities(out)
    assert cli("batch", "a.jsonl", "-o", out, "--resume", model="demo")[0] == 0
    assert ([entry["file"] for entry in manifest(out)], identities(out)) == (["a.wav", "c.wav"], before)


def test_resume_notices_new_weights_but_not_new_voices(cli, model_copy, tmp_path):
    (tmp_path / "rows.txt").write_text("Hi.")

    def run():
        assert cli("batch", "rows.txt", "-o", "out", "--resume", "--speed", 4, model=model_copy)[0] == 0
        return identities(tmp_path / "out")

    first = run()
    rewrite(model_copy / "spk2info.pt", lambda voices: voices | {"other": voices["preset"]})
    assert run() == first
    rewrite(model_copy / "llm.pt", lambda state: {key: value * 1.01 for key, value in state.items()})
    assert run() != first


def test_a_batch_that_is_killed_and_resumed_equals_one_that_ran_through(cli, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in bundled_sentences()[:10]])
    broken, whole, flags = tmp_path / "broken", tmp_path / "whole", ["rows.jsonl", "--seed", "1"]
    command = [sys.executable, "-m", "cosyvoice", "batch", *flags, "-o", broken, "--model", "demo"]
    with subprocess.Popen([*command, "--options", '{"max_requests": 2}']) as process:
        while len(identities(broken)) < 4 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    finished = identities(broken)
    assert 4 <= len(finished) < 10
    with (broken / MANIFEST_NAME).open("a") as journal:
        journal.write('{"line": 9, "fi')
    assert cli("batch", *flags, "-o", broken, "--resume", model="demo")[0] == 0
    assert cli("batch", *flags, "-o", whole, model="demo")[0] == 0
    assert finished.items() <= identities(broken).items()
    assert sorted(path.name for path in broken.iterdir()) == sorted(path.name for path in whole.iterdir())
    for ours, theirs in zip(manifest(broken), manifest(whole), strict=True):
        assert ours | {"sha256": ""} == theirs | {"sha256": ""}
        np.testing.assert_allclose(*(soundfile.read(one / ours["file"])[0] for one in (broken, whole)), atol=0.002)
