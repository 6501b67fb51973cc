"""`tools.breadth`, on a few of its rows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cosyvoice._assets import DEMO_MODEL
from tools.breadth import inputs


def test_the_demo_knows_every_word_of_the_inputs():
    said = " ".join([inputs.RECORDED, inputs.PROSE.plain("small")]).lower()
    assert {word.strip(".?") for word in said.split()} <= set((DEMO_MODEL / "words.txt").read_text().split())


def test_each_interface_does_the_work_of_its_floor(tmp_path):
    earlier = {"model": "demo", "feature": "stream", "interface": "http", "size": "small", "seconds": 987.654}
    (before := tmp_path / "before.json").write_text(json.dumps({"rows": [earlier]}))
    flags = ["--only", "stream", "small", "--json", tmp_path / "now.json", "--before", before]
    command = [sys.executable, "-m", "tools.breadth", "demo", *flags]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)

    rows = json.loads((tmp_path / "now.json").read_text())["rows"]
    whole, first = ({row["interface"]: row for row in rows if row["detail"] == one} for one in ("", "first audio"))
    assert [*whole] == [*first] == ["python", "command", "http", "websocket"]
    assert whole["python"]["audio"] > 1
    for interface, row in whole.items():
        assert row["audio"] == pytest.approx(whole["python"]["audio"])
        assert 0 < first[interface]["seconds"] < row["seconds"]
    assert whole["http"]["floor"] == whole["websocket"]["floor"] == whole["python"]["seconds"]
    (line,) = [line for line in table.partition("\n\n")[0].splitlines() if "987654" in line]
    assert line.split()[:4] == ["demo", "stream", "http", "small"]
