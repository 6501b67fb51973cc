"""The examples, the notebooks, the README's code and the installed package, run as a user would."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile

from tests.support.speech import PROMPT_TEXT

ROOT = Path(__file__).parent.parent


def run(*command, cwd, **options):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def example(name, *arguments, cwd):
    return run(sys.executable, ROOT / "examples" / f"{name}.py", *arguments, cwd=cwd)


@pytest.mark.slow
def test_zero_shot_stream(small_model, prompt_wav, tmp_path):
    assert example("zero_shot_stream", small_model, prompt_wav, PROMPT_TEXT, cwd=tmp_path).count("of audio") > 1
    assert soundfile.info(tmp_path / "zero_shot.wav").duration > 2


@pytest.mark.slow
def test_instruct(small_model, prompt_wav, tmp_path):
    example("instruct", small_model, prompt_wav, cwd=tmp_path)
    assert soundfile.info(tmp_path / "instruct.wav").duration > 1.5


def test_voice_agent(tmp_path):
    assert "'Your code is four one seven.'" in example("voice_agent", "demo", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "plots", "players"), [("first_listen", 0, 1), ("speed_test", 3, 2)])
def test_the_notebooks(name, plots, players):
    import nbclient
    import nbformat

    cells = nbclient.execute(nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4), timeout=500).cells
    shown = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    assert sum("image/png" in data for data in shown) == plots
    assert sum("<audio" in data.get("text/html", "") for data in shown) == players


def test_the_readmes_python(tmp_path):
    shutil.copy(ROOT / "cosyvoice" / "assets" / "default_voice.flac", tmp_path / "me.flac")
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S))
    on_the_demo = re.sub(r"CosyVoice2\(.*\)", "CosyVoice2('demo')", code)
    run(sys.executable, "-W", "ignore", "-c", f"def play(samples): assert len(samples)\n{on_the_demo}", cwd=tmp_path)
    assert soundfile.info(tmp_path / "hello.mp3").duration > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    """The new environment borrows this one's dependencies, but not its editable install of the package."""
    run("git", "clone", "-q", ROOT, "clone", cwd=tmp_path)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)
    target = next(tmp_path.glob("dist/*.whl")) if source == "wheel" else f"git+{(tmp_path / 'clone').as_uri()}"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "-q", "--no-deps", target, cwd=tmp_path)
    shutil.rmtree(tmp_path / "clone")
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    found = run("env/bin/python", "-c", "import cosyvoice; print(cosyvoice.__file__)", cwd=tmp_path, env=environment)
    assert Path(found.strip()).is_relative_to(packages)
    run("env/bin/cosyvoice", "say", "It is 7:45.", "--model", "demo", "-o", "out.wav", cwd=tmp_path, env=environment)
    assert soundfile.info(tmp_path / "out.wav").duration > 0.5
    assert (packages / "cosyvoice" / "server" / "static" / "index.html").is_file()
