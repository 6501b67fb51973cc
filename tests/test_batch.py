import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile

from cosyvoice import CosyVoiceWarning, InputError
from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from cosyvoice.cli.batch import MANIFEST_NAME
from cosyvoice.cli.text_input import read_rows
from cosyvoice.listener.scoring import bundled_sentences

ROWS = [
    {"text": "Hello.", "name": "greeting", "voice": "john", "seed": 3},
    {"text": "Room nine, now.", "speed": 1.5, "instruction": "Nice"},
    {"text": "Goodbye.", "name": "再见.wav", "voice": "me.flac", "duration": 1},
]
TABLE = 'Text;name;voice;seed;speed;instruction;duration\r\nHello.;greeting;john;3\r\n"Room nine, now.";;;;1.5;Nice\r\n'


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


def test_a_spreadsheet_gives_the_same_rows(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS[:2])
    (tmp_path / "a.csv").write_bytes(TABLE.encode("utf-16"))
    listed, tabled = (read_rows(str(tmp_path / name), None, "wav") for name in ("a.jsonl", "a.csv"))
    assert [(row.text, row.voice, row.keywords) for row in tabled] == [(r.text, r.voice, r.keywords) for r in listed]
    assert [row.name for row in tabled] == ["greeting", "00003"]
    (tmp_path / "a.tsv").write_text('text\tnotes\n"Go," she said.\tnone\n')
    with pytest.warns(CosyVoiceWarning, match="ignoring notes"):
        assert read_rows(str(tmp_path / "a.tsv"), None, "wav")[0].text == '"Go," she said.'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "Hi"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '["Hi"]', "as an object"),
        ("a.jsonl", '{"name": "a"}', "no text"),
        ("a.jsonl", '{"text": "Hi", "name": "../a"}', "plain file name"),
        ("a.jsonl", '{"text": "Hi", "seed": 1.5}', "seed must be a whole number"),
        ("a.jsonl", '{"text": "Hi", "name": "A"}\n{"text": "Ho", "name": "a.wav"}', "line 2: .* line 1 too"),
        ("a.csv", "name,text\na,Hi, there\n", "line 2 .* more cells"),
        ("a.csv", 'text,speed\n"Hi\nthere",1\nHo,fast\n', "line 4: speed must be a number"),
        ("a.csv", 'text\n"Hi\nHo\n', "line 2 cannot be read"),
        ("a.csv", "words,name\nHi,a\n", "head it 'text'"),
    ],
)
def test_a_faulty_file_is_refused_by_line(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_rows(str(tmp_path / name), None, "wav")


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
