import threading
from collections import Counter

import pytest

from cosyvoice import CosyVoice2
from cosyvoice.engine.task import RequestTask
from tests.server.support import serving
from tests.support.speech import before_each_batch


@pytest.fixture(scope="package")
def engine(endless_model, tmp_path_factory):
    with CosyVoice2(endless_model, voices_dir=tmp_path_factory.mktemp("voices"), flow_steps=1, max_requests=4) as tts:
        yield tts


@pytest.fixture
def tts(engine):
    yield engine
    for name in engine.voices.saved.list():
        engine.voices.remove(name)


@pytest.fixture
def server(tts):
    with serving(tts) as client:
        yield client


@pytest.fixture
def held_workers(server, tts, monkeypatch):
    """No audio is made until this is set."""
    released = threading.Event()
    before_each_batch(tts, monkeypatch, lambda size: released.wait())
    yield released
    released.set()


@pytest.fixture
def break_engine(monkeypatch):
    """Makes each request fail, with a message that names a path, once it has made so many chunks."""

    def after(chunks):
        emit, made = RequestTask._emit, Counter()

        async def emit_or_fail(task, *arguments, **keywords):
            if made[task] == chunks:
                raise OSError("cannot read /srv/secret/flow.pt")
            made[task] += 1
            await emit(task, *arguments, **keywords)

        monkeypatch.setattr(RequestTask, "_emit", emit_or_fail)

    return after
