import asyncio
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cosyvoice import CosyVoice2, EngineError, ModelError
from cosyvoice._environment import environment_defaults
from tests.support.speech import rewrite, wait_until


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


def test_closing_ends_open_streams_with_an_error_and_leaves_no_thread(endless_model, new_threads):
    environment = dict(os.environ)
    with CosyVoice2(endless_model, device="cpu") as tts:
        unread, short, read = tts.stream("Never begun."), tts.stream("A."), tts.stream("This goes on and on. " * 50)
        next(short), next(read)
        with ThreadPoolExecutor(1) as threads:
            reader = threads.submit(list, read)
            tts.close()
    for ending in (reader.result, lambda: list(short), lambda: list(unread), lambda: tts.speak("Hi.")):
        with pytest.raises(EngineError, match="closed"):
            ending()
    assert new_threads() == set()
    assert dict(os.environ) == environment


def test_garbage_collection_closes_but_not_under_an_open_stream(small_model, new_threads):
    chunks = CosyVoice2(small_model, device="cpu").stream("Hello there.")
    gc.collect()
    assert list(chunks)[-1].finish_reason == "stop"
    del chunks
    wait_until(lambda: not new_threads())


def test_a_failed_load_leaves_no_thread(model_copy, new_threads):
    rewrite(model_copy / "llm.pt", lambda state: {})
    with pytest.raises(ModelError):
        CosyVoice2(model_copy, device="cpu")
    wait_until(lambda: not new_threads())


def test_a_second_instance_inside_a_running_loop(tts, small_model):
    async def scenario():
        with CosyVoice2(small_model, device="cpu") as second:
            return second.speak("Hi.").samples

    assert np.array_equal(asyncio.run(scenario()), tts.speak("Hi.").samples)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_a_fork_is_an_error_not_a_hang(tts):
    def child():
        with pytest.raises(EngineError, match="fork"):
            tts.speak("Hi.")

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_a_program_exits_quietly_with_streams_open(endless_model):
    code = """
import sys, threading
from cosyvoice import CosyVoice2
def blocked():
    yield "Some words. And"
    threading.Event().wait()
tts = CosyVoice2(sys.argv[1])
streams = [tts.stream("This goes on for a good while."), tts.stream(blocked())]
print(*(next(stream).start for stream in streams))
"""
    done = subprocess.run([sys.executable, "-c", code, endless_model], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0.0 0.0\n", "")


def test_ten_cycles_return_their_memory(small_model):
    code = """
import sys, psutil
from cosyvoice import CosyVoice2
kept = []
for cycle in range(11):
    with CosyVoice2(sys.argv[1], device="cpu") as tts:
        list(tts.stream("Hi."))
        loaded = psutil.Process().memory_info().rss
    kept.append(tts)
    print(loaded, psutil.Process().memory_info().rss)
"""
    # glibc keeps up to 64 MB of freed memory in each further arena, which would pass for a leak of this small model.
    run = {"env": os.environ | {"MALLOC_ARENA_MAX": "1"}, "capture_output": True, "check": True}
    output = subprocess.run([sys.executable, "-c", code, small_model], **run).stdout
    loaded, closed = np.array(output.split(), float).reshape(-1, 2).T
    assert closed[-1] - closed[0] < 0.25 * np.median(loaded - closed)  # a quarter of one model, over ten


def test_variables_that_another_thread_sets_meanwhile_are_left_alone(monkeypatch):
    monkeypatch.setattr(os, "environ", {"THEIRS": "1", "GIVEN": "theirs"})
    with environment_defaults({"OURS": "1", "GIVEN": "ours", "CONTESTED": "ours", "LIBRARY": None}):
        assert os.environ == {"THEIRS": "1", "GIVEN": "theirs", "OURS": "1", "CONTESTED": "ours"}
        os.environ.update(THEIRS="2", NEW="1", CONTESTED="theirs", LIBRARY="1")
    assert os.environ == {"THEIRS": "2", "GIVEN": "theirs", "NEW": "1", "CONTESTED": "theirs"}


def test_the_exit_waits_for_a_model_that_is_being_freed(small_model):
    code = f"""
import threading, time
from cosyvoice import CosyVoice2
from cosyvoice.engine import engine
tts, freeing = CosyVoice2({str(small_model)!r}, device="cpu"), threading.Event()
engine.release_memory = lambda device: (freeing.set(), time.sleep(3), print("freed", flush=True))
del tts
assert freeing.wait(60)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "freed\n"
