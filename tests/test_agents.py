"""Runs tests/agents/checks.py with the real Pipecat and LiveKit, where loopback is the only network.

They get an environment of their own, since they replace onnxruntime and protobuf. Set COSYVOICE_AGENTS_PYTHON to the
Python of one that exists, to skip building it.
"""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.isolation import isolated

ROOT = Path(__file__).parent.parent
FRAMEWORKS = ["pipecat-ai==1.15.0", "livekit-agents==1.8.10", "livekit-plugins-openai==1.8.9"]


def environment_with_frameworks(folder):
    """It borrows this environment's packages, pip among them."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", "--no-compile", *FRAMEWORKS], check=True)
    return folder / "bin/python"


@pytest.mark.slow
def test_pipecat_and_livekit(tmp_path):
    whisper = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"])
    variables = {"PYTHONPATH": str(ROOT), "COSYVOICE_TEST_WHISPER": whisper}
    prefix, environment = isolated([], os.environ | variables, tmp_path / "home")
    python = os.environ.get("COSYVOICE_AGENTS_PYTHON") or environment_with_frameworks(tmp_path / "env")
    checks = ["tests/agents/checks.py", "-q", "-p", "no:cacheprovider", "--timeout=180", f"--basetemp={tmp_path / 't'}"]
    subprocess.run([*prefix, python, "-m", "pytest", *checks], cwd=ROOT, env=environment, check=True)
