import importlib.util
import json

import pytest

from tools import gpu_check

pytestmark = pytest.mark.slow


def test_the_first_visit_to_a_gpu_runs_on_a_cpu(tmp_path, monkeypatch):
    find_spec, report = importlib.util.find_spec, tmp_path / "report.json"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "tensorrt" else find_spec(name))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = ["--size", "small", "--device", "cpu", "--streams", "1", "4", f"--work={tmp_path}", f"--report={report}"]
    assert gpu_check.main([*flags, "--parts", "tests", "bench-tensorrt"]) == 0
    assert gpu_check.main([*flags, "--parts", "bench"]) == 0

    found = json.loads(report.read_text())
    assert "4 passed" in found["tests (small)"]["output"][-1]
    assert found["bench-tensorrt (small)"] == {"result": "skipped", "missing": ["tensorrt"]}
    loaded, *runs = found["bench (small)"]["figures"]
    assert loaded["backend"].startswith("torch")
    assert [(run["streams"], run["completed"]) for run in runs] == [(1, 6), (4, 8)]
