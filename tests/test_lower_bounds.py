"""The oldest releases that pyproject.toml allows, all at once. torch stays as it is installed."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.hub import ONLY_THE_STAND_IN, StandInHub
from tests.support.hub_calls import PUBLISHED_MODEL

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib.metadata, json, sys, warnings
import cosyvoice

warnings.simplefilter("error", cosyvoice.CosyVoiceWarning)  # such as that of a back end that gave way
with cosyvoice.CosyVoice2("demo", device="cpu", voices_dir="voices", whisper="openai/whisper-base") as tts:
    tts.speak("Your **order** is ready, and the door is open.", seed=0).save("first.mp3")
    tts.voices.add("heard", tts.clone("first.mp3", transcribe=True))
    voice = tts.voices.get("heard")
    chunks = tts.stream("Room 9 is open.", voice, seed=0, timestamps=True)
    words = [word.text for chunk in chunks for word in chunk.words]
    checked = tts.speak("The bus is late.", seed=0, verify=True)
versions = {name: importlib.metadata.version(name) for name in sys.argv[1:]}
print(json.dumps([versions, voice.transcript, words, [*map(str, checked.differences)]]))
"""


def lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = map(Requirement, project["dependencies"] + extras["listener"] + extras["books"])
    return {
        one.name: next(Version(bound.version) for bound in one.specifier if bound.operator == ">=")
        for one in requirements
        if one.name != "torch" and (not one.marker or one.marker.evaluate())
    }


@pytest.fixture(scope="module")
def search_path(tmp_path_factory):
    folder, pins = tmp_path_factory.mktemp("oldest"), [f"{name}=={bound}" for name, bound in lower_bounds().items()]
    flags = ["--quiet", "--no-compile", "--no-warn-conflicts", "--only-binary", ":all:", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, *pins], check=True)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


def test_they_speak_clone_and_listen(search_path, tmp_path):
    command = [sys.executable, "-c", PROGRAM, *lower_bounds()]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | search_path)
    versions, transcript, words, differences = json.loads(output)
    assert {name: Version(version) for name, version in versions.items()} == lower_bounds()
    assert "the door is open" in transcript.lower()
    assert (words, differences) == (["Room", "9", "is", "open."], [])


def test_they_pool_rightly_and_read_and_write_books(search_path):
    files = [f"tests/test_{name}.py" for name in ("onnx_session", "readers", "longform")]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", "averaged or test_readers or a_book_has"]
    subprocess.run(
        command, cwd=ROOT, env=os.environ | search_path | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, check=True
    )


def test_they_download_from_a_busy_hub(search_path, small_model, tmp_path):
    paths = (path for path in small_model.rglob("*") if path.is_file())
    files = {path.relative_to(small_model).as_posix(): path.read_bytes() for path in paths}
    with StandInHub({("huggingface", PUBLISHED_MODEL): files}) as hub:
        hub.statuses = {"listing": iter([429]), "flow.pt": iter([429])}
        command = [sys.executable, "-c", f"{ONLY_THE_STAND_IN}import cosyvoice; cosyvoice.download(folder='m')"]
        subprocess.run(command, cwd=tmp_path, env=hub.environment(tmp_path) | search_path, check=True)
    assert (tmp_path / "m/flow.pt").read_bytes() == files["flow.pt"]
