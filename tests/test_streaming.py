import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

from cosyvoice import CosyVoice2, Voice
from cosyvoice.engine.delivery import CAPACITY
from cosyvoice.engine.request import Playhead, Request
from cosyvoice.models.base import ChunkTask
from cosyvoice.runners.steps import Token2WavSteps
from cosyvoice.runners.torch_runner import Runner
from cosyvoice.text import Segment
from cosyvoice.voices.voice import VoicePrompt
from tests.support.signals import snr, voice_like
from tests.support.speech import before_each_batch, finished, joined, record_jobs, wait_until

TOKENS = np.random.default_rng(0).integers(6561, size=600).tolist()
RAW = {"text_frontend": False}


def voice_of(length):
    generator = torch.Generator().manual_seed(length)
    speaker, mel = torch.randn(192, generator=generator), torch.randn(2 * length, 80, generator=generator)
    return VoicePrompt(speaker, tuple(TOKENS[:length]), mel)


def request_for(voice, count, speed=1.0):
    segments = [Segment("", "", ids=tuple(TOKENS[-count:]))]
    return Request(lambda pace: iter(segments), None, voice, seed=1, speed=speed, streaming=True)


@cache
def on_pytorch(family):
    return Runner(family.token2wav(10, compact_cache=False))


def in_one_call(tts, voice, count):
    """Chunked mode over the whole utterance with no cache, which is what a stream is defined to equal."""
    model, tokens = on_pytorch(tts._family), [*voice.tokens, *TOKENS[-count:]]
    state = model.vocoder.blank_state(request_for(voice, count).seed_for(0, 2), 1)
    task = ChunkTask(tokens, voice.mel, voice.speaker, len(voice.tokens), len(tokens), state=state, last=True)
    return np.concatenate(finished(model, Token2WavSteps(model, model.new_cache(0), 0).audio(task, True)).pieces)


@pytest.mark.parametrize("length", [0, 2, *range(25, 50), 52, 53])
def test_a_stream_equals_one_call_for_every_prompt_length(endless, length):
    voice = voice_of(length)
    chunks = list(endless._read(request_for(voice, 45)))
    assert snr(joined(chunks), in_one_call(endless, voice, 45)) > 50
    # The first boundary that leaves 200 ms after the 12 frames held back.
    first = next(tokens for tokens in range(11, 36) if (length + tokens) % 25 == 0)
    assert len(chunks[0].samples) == (2 * first - 12) * 480


@pytest.mark.parametrize("count", [1, 12, 13, 14, 15, 16, 38])
def test_speech_may_end_anywhere_around_a_boundary(endless, count):
    voice = voice_of(37)
    chunks = list(endless._read(request_for(voice, count)))
    assert snr(joined(chunks), in_one_call(endless, voice, count)) > 50
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_a_stream_that_stalls_among_others_takes_larger_steps_to_the_same_audio(endless, monkeypatch):
    tasks, voice = record_jobs(endless, monkeypatch), voice_of(12)
    monkeypatch.setattr(endless._engine.parts, "contended", lambda: True)
    monkeypatch.setattr(Playhead, "seconds_ahead", lambda _: 0)
    monkeypatch.setattr(Playhead, "stalled_seconds", property(lambda _: 2, lambda *_: None), raising=False)
    assert snr(joined(endless._read(request_for(voice, 150))), in_one_call(endless, voice, 150)) > 50
    assert [task.stop for task in tasks] == [25, 50, 100, 162]


def test_each_call_computes_only_new_frames_and_a_voice_is_prepared_once(endless, monkeypatch):
    tasks, voice = record_jobs(endless, monkeypatch), voice_of(61)
    for _ in range(2):
        list(endless._read(request_for(voice, 70)))
    stream = [(50, 75), (75, 100), (100, 125), (125, 131)]
    assert [(25 * task.cached, task.stop) for task in tasks] == [(0, 50), *stream, *stream]
    assert tasks[0].block_table == tasks[1].block_table[:2] == tasks[-1].block_table[:2]
    assert [task.first - task.last for task in tasks[:5]] == [0, 1, 0, 0, -1]


@pytest.mark.parametrize("length", [5, 15, 38, 40, 64, 87])
def test_a_trimmed_prompt_gives_every_voice_the_soonest_first_chunk(endless, monkeypatch, length):
    monkeypatch.setitem(vars(endless._engine.options), "trim_prompt", True)
    tasks, voice = record_jobs(endless, monkeypatch), voice_of(length)
    chunks, first = list(endless._read(request_for(voice, 30))), next(task for task in tasks if task.first)
    assert first.stop - first.start == (11 if length >= 14 else 20)
    assert 0 <= length - first.start < 25
    assert torch.equal(first.prompt_mel, voice.mel[2 * (length - first.start) :])
    assert len(joined(chunks)) == 30 * 960


def test_first_chunk_ms(endless_model):
    with CosyVoice2(endless_model, device="cpu", first_chunk_ms=1000) as tts:
        assert next(tts._read(request_for(voice_of(37), 100))).duration == pytest.approx(1.28)


@pytest.mark.parametrize("speed", [0.25, 0.7, 1.5, 4])
def test_speed_in_a_stream_does_not_depend_on_its_cuts(endless, speed, monkeypatch):
    chunks = list(endless._read(request_for(voice_of(37), 90, speed)))
    assert len(joined(chunks)) == int(180 / speed) * 480
    assert chunks[0].duration >= 0.2
    monkeypatch.setitem(vars(endless._engine.options), "first_chunk_ms", 2400 / speed)
    other = list(endless._read(request_for(voice_of(37), 90, speed)))
    assert len(other[0].samples) > len(chunks[0].samples)
    assert snr(joined(other), joined(chunks)) > 40


def test_streams_at_once_are_batched_and_sound_as_they_do_alone(endless, monkeypatch):
    def speak(length):
        return joined(endless._read(request_for(voice_of(length), 120)))

    lengths, sizes = [0, 30, 44, 77], []
    alone = list(map(speak, lengths))
    before_each_batch(endless, monkeypatch, sizes.append)
    with ThreadPoolExecutor(4) as threads:
        for together, expected in zip(threads.map(speak, lengths), alone, strict=True):
            assert snr(together, expected) > 45
    assert max(sizes) > 1


def test_a_stream_that_is_well_ahead_takes_several_chunks(endless, monkeypatch):
    expected = joined(endless._read(request_for(voice_of(37), 250)))
    monkeypatch.setattr(endless._engine.parts, "contended", lambda: True)
    monkeypatch.setattr(Playhead, "seconds_ahead", lambda _: 60)
    chunks = list(endless._read(request_for(voice_of(37), 250)))
    assert [round(chunk.duration, 2) for chunk in chunks] == [0.28, 3.83, 4.0, 1.0, 0.89]
    assert snr(joined(chunks), expected) > 45


def test_a_tiny_budget_gives_the_same_audio_and_is_never_exceeded(endless, endless_model, monkeypatch):
    lengths = [30, 44, 77]
    expected = [joined(endless._read(request_for(voice_of(length), 100))) for length in lengths]
    with CosyVoice2(endless_model, device="cpu", state_memory_mb=7) as tts, ThreadPoolExecutor(3) as threads:
        used = []
        before_each_batch(tts, monkeypatch, lambda _: used.append(tts.status().state_bytes))
        results = threads.map(lambda length: joined(tts._read(request_for(voice_of(length), 100))), lengths)
        for audio, wanted in zip(results, expected, strict=True):
            assert snr(audio, wanted) > 45
    assert 0 < max(used) <= 7e6


def test_a_stalled_reader_holds_little_and_gives_its_pages_up_to_others(endless, endless_model, monkeypatch):
    five_pages = 5.5 * endless._engine.parts.token2wav.page_bytes / 1e6
    with CosyVoice2(endless_model, device="cpu", state_memory_mb=five_pages) as tts:
        expected = joined(tts._read(request_for(voice_of(0), 300)))
        tasks = record_jobs(tts, monkeypatch)
        stalled = tts._read(request_for(voice_of(0), 300))
        first = next(stalled)
        wait_until(lambda: tts._engine.parts.blocks._idle and len(tasks) == CAPACITY + 2)
        tasks.clear()
        list(tts._read(request_for(voice_of(0), 110)))
        assert [task.stop - 25 * task.cached for task in tasks] == [25, 25, 25, 25, 10]
        assert snr(joined([first, *stalled]), expected) > 45


def test_the_lm_runs_ahead_into_the_next_segment(endless):
    asked = threading.Event()

    def sentences():
        yield "This is the first one. "
        yield "Two. "
        asked.set()

    chunks = endless.stream(sentences(), seed=0)
    next(chunks)  # 17 s of audio remain in this segment, and the reader takes none
    assert asked.wait(60)
    chunks.close()


@pytest.mark.parametrize("interleave", [False, True])
def test_speech_starts_before_the_text_has_ended(endless, interleave):
    heard = threading.Event()

    def pieces():
        yield "Please go on now. Then"
        assert heard.wait(60)
        yield " stop."

    chunks = endless.stream(pieces(), seed=0, interleave=interleave)
    assert next(chunks).text.startswith("Please")
    heard.set()
    chunks.close()


def test_voice_conversion_of_a_long_source_goes_by_windows(tts, prompt_wav, monkeypatch):
    source, tasks = voice_like(31, 16000, 200), record_jobs(tts, monkeypatch)
    source[20 * 16000 : 21 * 16000] *= 0.001
    outputs = list(tts.inference_vc(source, prompt_wav))
    assert len(outputs) == len(tasks) == 2
    assert 20 <= outputs[0]["tts_speech"].shape[1] / 24000 <= 21
    assert len(joined(outputs)) == 31 * 24000


def test_a_seed_repeats_a_stream_bit_for_bit(endless):
    audio = [joined(endless.stream("Hi.", Voice(voice_of(30)), seed=seed, **RAW)) for seed in (1, 1, 2)]
    assert np.array_equal(audio[0], audio[1])
    assert snr(audio[0], audio[2]) < 10
