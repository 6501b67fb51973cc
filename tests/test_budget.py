"""The flow's cache under a budget: the same audio, for work that grows in step with length."""

import logging
import sys
import threading

import pytest

from cosyvoice import CosyVoice2
from cosyvoice.engine import engine
from cosyvoice.runners.onnx_cpu import OnnxRunner
from tests.support.signals import snr
from tests.support.speech import before_each_batch, joined, record_jobs, wait_until
from tests.test_streaming import request_for, voice_of


@pytest.fixture(scope="module")
def with_room(endless_model):
    def load(seconds):
        page_mb = roomy._engine.parts.token2wav.page_bytes / 1e6
        return CosyVoice2(endless_model, device="cpu", flow_steps=1, state_memory_mb=seconds * page_mb)

    with CosyVoice2(endless_model, device="cpu", flow_steps=1) as roomy:
        load.roomy = roomy
        yield load


def streamed(tts, monkeypatch, prompt, count):
    """The audio, the tokens whose frames were computed, and how many of those came before the first audio."""
    with monkeypatch.context() as patch:
        tasks = record_jobs(tts, patch)
        audio = joined(tts._read(request_for(voice_of(prompt), count)))
    work = [task.stop - 25 * task.cached for task in tasks]
    first = next((index for index, task in enumerate(tasks) if task.first), 0)
    return audio, sum(work), sum(work[: first + 1])


@pytest.mark.parametrize("prompt", [0, 87, 140, 260])
def test_20_seconds_with_room_for_less_than_9(with_room, monkeypatch, prompt):
    expected, least, least_first = streamed(with_room.roomy, monkeypatch, prompt, 500)
    with with_room(8.7) as tts:
        audio, work, first = streamed(tts, monkeypatch, prompt, 500)
    assert least == prompt + 500 < work <= 7 / 3 * least
    assert first == least_first
    assert snr(audio, expected) > 45


@pytest.mark.parametrize("seconds", [0, 1.5, 4])
def test_work_grows_in_step_with_length(with_room, monkeypatch, seconds):
    with with_room(seconds) as tts:
        for count in (30, 99, 160, 290, 310, 590):
            assert streamed(tts, monkeypatch, 0, count)[1] <= 7 / 3 * count


def test_it_is_logged_once_and_counted(with_room, monkeypatch, caplog):
    with with_room(2.5) as tts, caplog.at_level(logging.WARNING, "cosyvoice"):
        streamed(tts, monkeypatch, 0, 70)
        assert (tts.status().recomputed_seconds, caplog.records) == (0, [])
        extra = sum(streamed(tts, monkeypatch, 0, 300)[1] - 300 for _ in range(2))
        assert tts.status().recomputed_seconds == pytest.approx(extra / 25) != 0
    assert ["state_memory_mb" in record.message for record in caplog.records] == [True]


def test_the_pages_of_a_request_that_left_are_not_reused_while_a_step_writes_them(with_room, monkeypatch):
    begun, go_on = threading.Event(), threading.Event()
    with with_room(3.5) as tts:
        page = tts._engine.parts.token2wav.page_bytes
        before_each_batch(tts, monkeypatch, lambda _: begun.set() or go_on.wait())
        channel = tts._engine.open(request_for(voice_of(0), 100))
        begun.wait()
        channel.abort()
        wait_until(lambda: not tts._engine.parts.blocks._voices)
        assert tts.status().state_bytes == page
        go_on.set()
        wait_until(lambda: tts.status().state_bytes == 0)


def test_a_voice_whose_preparation_failed_keeps_no_half_filled_pages(with_room, monkeypatch):
    expected = streamed(with_room.roomy, monkeypatch, 61, 30)[0]
    with with_room(9) as tts:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="division"):
            patch.setattr(OnnxRunner, "velocity", lambda *_: 1 / 0)
            streamed(tts, monkeypatch, 61, 30)
        assert snr(streamed(tts, monkeypatch, 61, 30)[0], expected) > 45


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_memory_is_taken_when_pages_are_used_and_given_back_when_idle(endless_model, monkeypatch):
    def resident_pages():
        """By the kernel's own account of the estimator's pages."""
        start, size = plane.data_ptr(), plane[0].nbytes
        with open("/proc/self/pagemap", "rb") as table:
            for page in range(1, 41):
                table.seek((start + page * size + size // 2) // 4096 * 8)
                yield table.read(8)[7] >> 7

    monkeypatch.setattr(engine, "IDLE_SECONDS", 0.05)
    with CosyVoice2(endless_model, device="cpu") as tts:
        plane = tts._engine.parts.blocks.cache._kv["estimator"]
        assert sum(resident_pages()) <= 1  # a huge page may reach past the null page
        chunks = tts._read(request_for(voice_of(0), 400))
        for _ in range(8):
            next(chunks)
        assert 8 <= sum(resident_pages()) < 20
        chunks.close()
        wait_until(lambda: sum(resident_pages()) <= 1)
