import logging
import os
import shutil
import signal
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from cosyvoice import CosyVoice2
from cosyvoice.cli.main import main
from cosyvoice.models.registry import open_folder
from tests.support.signals import voice_like
from tools.seeded.make_checkpoint import make

DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keep tests, and the processes they start, out of the user's voices and cache, and off the network."""
    root = tmp_path_factory.mktemp("home")
    os.environ.update(
        COSYVOICE_VOICES=str(root / "voices"),
        COSYVOICE_CACHE=str(root / "cache"),
        ORT_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOOPBACK_IP="127.0.0.1",
    )


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """A seeded folder with greedy decoding and no source noise: the one that the expected arrays belong to."""
    path = tmp_path_factory.mktemp("small")
    make("small", path)
    return path


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """A seeded folder with the published sampling and noise, whose LM never stops by itself."""
    path = tmp_path_factory.mktemp("endless")
    make("small", path, sampled=True, endless=True)
    return path


@pytest.fixture(scope="session")
def small3_model(tmp_path_factory):
    """The same for CosyVoice3. Its LM makes runs of silent tokens, and its vocoder's noise is on."""
    path = tmp_path_factory.mktemp("small3")
    make("small3", path)
    return path


@pytest.fixture(scope="session")
def family(small_model):
    return open_folder(small_model)


@pytest.fixture(scope="session")
def stages():
    """What FunAudioLLM/CosyVoice computes at each stage on `small_model`."""
    return dict(np.load(DATA / "stages-small.npz"))


@pytest.fixture(scope="session")
def real_data():
    if "COSYVOICE_REAL_DATA" not in os.environ:
        pytest.skip("COSYVOICE_REAL_DATA is not set")
    return Path(os.environ["COSYVOICE_REAL_DATA"])


@pytest.fixture(scope="session")
def prompt_wav(tmp_path_factory):
    path = tmp_path_factory.mktemp("audio") / "prompt.wav"
    soundfile.write(path, voice_like(1.5, 22050, 140), 22050, subtype="FLOAT")
    return str(path)


@pytest.fixture(scope="session")
def tts(small_model):
    with CosyVoice2(small_model, device="cpu") as model:
        yield model


@pytest.fixture(scope="session")
def endless(endless_model):
    with CosyVoice2(endless_model, device="cpu") as model:
        yield model


@pytest.fixture(scope="module")
def demo():
    with CosyVoice2("demo") as model:
        yield model


@pytest.fixture(autouse=True)
def own_log_handlers(monkeypatch):
    """A command adds one that writes to this test's standard error, which is closed after it."""
    logger = logging.getLogger("cosyvoice")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers])


@pytest.fixture
def cli(small_model, tmp_path, monkeypatch, capsys):
    """Run a command in this process, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COSYVOICE_VOICES", str(tmp_path / "voices"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, model=small_model):
        with warnings.catch_warnings(action="default"), mock.patch("logging.Logger.addHandler"):
            status = main([*map(str, arguments), *(["--model", str(model)] if model else [])])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def model_copy(small_model, tmp_path):
    """A folder of links to `small_model`'s files; unlink one before writing to it."""
    return Path(shutil.copytree(small_model, tmp_path / "model", copy_function=os.symlink))


@pytest.fixture(scope="session", autouse=True)
def interruptible_children():
    """A shell's background job ignores SIGINT, and so would the programs that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
