import asyncio
import inspect
import itertools
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

import cosyvoice
from cosyvoice import CosyVoice2, CosyVoiceWarning, EngineError, InputError
from cosyvoice.api.tts import SpeechOptions
from cosyvoice.cli.cosyvoice import AutoModel
from cosyvoice.utils.common import set_all_random_seed
from cosyvoice.utils.file_utils import load_wav
from tests.support.signals import snr
from tests.support.speech import PROMPT_TEXT, TEXT, joined

STORY = "It was 3 o'clock. Nobody came, so we left! Why? Dr. Quill knew. " * 4


def lines(tts, text, voice="preset", **reading):
    return list(tts._request(text, voice, SpeechOptions(seed=0, **reading), streaming=True).segments(iter))


def test_the_public_names():
    names = {*cosyvoice.__all__} - {"FLUSH"}
    assert [name for name in names if getattr(cosyvoice, name).__name__ != name] == []
    first = list(inspect.signature(CosyVoice2).parameters)[:6]
    assert first == ["model_dir", "load_jit", "load_trt", "fp16", "use_vllm", "trt_concurrent"]


def test_importing_changes_no_global_and_loads_nothing_optional():
    code = """
import logging, os, random, sys, threading, torch
def state(): return dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate(), logging.root.handlers[:], threading.active_count()
before = state()
from cosyvoice import CosyVoice2
assert state() == before
assert not {"vllm", "tensorrt", "av", "onnxruntime", "onnx", "torchaudio", "transformers", "fastapi", "ray"} & set(sys.modules)
"""  # noqa: E501
    subprocess.run([sys.executable, "-c", code], check=True)


def test_speak_and_save(tts, prompt_wav, tmp_path):
    audio = tts.speak(TEXT, tts.clone(prompt_wav, PROMPT_TEXT), seed=1)
    assert np.array_equal(audio.samples, joined(tts.inference_zero_shot(TEXT, PROMPT_TEXT, prompt_wav)))
    assert (audio.samples.dtype, audio.duration, audio.finish_reason) == (np.float32, 4.48, "stop")
    audio.save(tmp_path / "out.flac")
    assert snr(soundfile.read(tmp_path / "out.flac")[0], audio.samples) > 55


def test_chunks_carry_their_time_text_and_reason(tts):
    chunks = list(tts.stream(iter(["I have 2", " cats. Bye", "."])))
    assert [chunk.start for chunk in chunks] == pytest.approx(np.cumsum([0, *(c.duration for c in chunks[:-1])]))
    ends = [(chunk.text, chunk.source_text.strip()) for chunk in chunks if chunk.finish_reason]
    assert ends == [("I have two cats.", "I have 2 cats."), ("Bye.", "Bye.")]


@pytest.mark.parametrize("interleave", [False, True])
def test_astream_equals_stream(endless, interleave):
    pieces = ["Go ", "on. No", "w."]

    async def arriving():
        task = asyncio.current_task()
        for piece in pieces:
            await asyncio.sleep(0)
            assert asyncio.current_task() is task
            yield piece

    async def listen(text):
        return joined([chunk async for chunk in endless.astream(text, seed=3, interleave=interleave)])

    expected = joined(endless.stream(iter(pieces), seed=3, interleave=interleave))
    assert np.array_equal(asyncio.run(listen(arriving())), expected)
    assert np.array_equal(asyncio.run(listen(iter(pieces))), expected)


def test_speak_many_equals_speak(endless):
    texts = ["A.", "", "Bee.", *"cdefghijklmnopqr"]
    many = endless.speak_many(texts, seed=4)
    assert len(many) == len(texts)
    assert len(many[1].samples) == 0
    for index in (0, 2, -1):
        assert snr(many[index].samples, endless.speak(texts[index], seed=4).samples) > 45


def test_set_all_random_seed(endless):
    def speak():
        return joined(endless.inference_sft("Hi.", "preset", stream=True))

    set_all_random_seed(5)
    first, second = speak(), speak()
    set_all_random_seed(5)
    assert np.array_equal(speak(), first)
    assert not np.array_equal(first, second)


def test_a_runaway_is_reported_and_only_speak_retries_it(endless, monkeypatch):
    lm, seeds = endless._engine.parts.lm, []
    generate = lm.generate
    monkeypatch.setattr(lm, "generate", lambda request: seeds.append(request.sampling.seed) or generate(request))
    with pytest.warns(CosyVoiceWarning, match="ends at 2.4 s was cut at the length limit"):
        audio = endless.speak("Hi.", seed=1)
    assert (audio.finish_reason, len(audio.samples), len(set(seeds))) == ("length", 60 * 960, 2)
    seeds.clear()
    with pytest.warns(CosyVoiceWarning, match="length limit"):
        list(endless.inference_sft("Hi.", "preset"))
    with pytest.warns(CosyVoiceWarning, match="length limit"):
        assert list(endless.stream("Hi."))[-1].finish_reason == "length"
    assert len(seeds) == 2


def test_a_retry_that_stops_replaces_the_runaway(endless, monkeypatch):
    attempts = iter([[5] * 60, [7] * 9 + [6561]])

    async def generate(request):
        yield next(attempts)

    monkeypatch.setattr(endless._engine.parts.lm, "generate", generate)
    audio = endless.speak("Hi.")
    assert (audio.finish_reason, len(audio.samples)) == ("stop", 9 * 960)


def test_older_call_forms(tts, prompt_wav):
    wav = load_wav(prompt_wav, 16000)
    newer = list(tts.inference_zero_shot("Hi 2.", PROMPT_TEXT, wav, "", True, 2.0, False))
    assert newer[0]["tts_speech"].dtype == torch.float32
    assert inspect.isgenerator(older := tts.inference_zero_shot("Hi 2.", PROMPT_TEXT, wav, True, 2.0, False))
    assert np.array_equal(joined(older), joined(newer))
    pairs = [
        (
            tts.inference_cross_lingual("Hi.", wav, True, speed=2),
            tts.inference_cross_lingual("Hi.", prompt_speech_16k=wav, stream=True, speed=2),
        ),
        (tts.inference_instruct2("Hi.", "Sadly", wav, True), tts.inference_instruct2("Hi.", "Sadly", wav, stream=True)),
        (tts.inference_vc(wav, wav), tts.inference_vc(source_speech_16k=wav, prompt_speech_16k=wav)),
    ]
    for one, other in pairs:
        assert np.array_equal(joined(one), joined(other))


def test_gpu_flags_give_one_warning_on_a_cpu(small_model):
    with pytest.warns(CosyVoiceWarning) as caught:
        tts = AutoModel(model_dir=small_model, load_jit=True, load_trt=True, fp16=True, load_onnx=True, device="cpu")
    with tts:
        assert [str(one.message) for one in caught] == ["Ignoring load_jit, load_trt, fp16: no CUDA GPU is in use."]
        assert (tts.sample_rate, tts._engine.options.lm_dtype) == (24000, torch.float32)


def test_vllm_that_is_not_installed(small_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(EngineError, match="pip install"):
        CosyVoice2(small_model, load_vllm=True)


@pytest.mark.parametrize(
    "options",
    [{"device": "abacus"}, {"device": "cuda:99"}, {"lm_dtype": "int3"}, {"flow_backend": "jax"}, {"flow_steps": 0},
     {"quantize": "int4"}, {"trt_concurrent": 0}, {"state_memory_mb": -1}, {"vllm_options": {"seed": 1}},
     {"vllm_options": "x"}, {"pronunciations": ["a"]}, {"voices_dir": 5}, {"model_dir": 5}, {"device": 1.5}],
    ids=str,
)  # fmt: skip
def test_bad_options(small_model, options):
    with pytest.raises(InputError, match=next(iter(options))):
        CosyVoice2(**{"model_dir": small_model} | options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"text": b"bytes"}, "string"), ({"text": None}, "string"), ({"text": iter([1])}, "yield strings"),
        ({"speed": 0}, "speed"), ({"speed": float("nan")}, "speed"), ({"speed": "fast"}, "speed"),
        ({"seed": 1.5}, "seed"), ({"voice": "nobody"}, "'preset'"), ({"voice": b"RIFF"}, "clone"),
        ({"language": "not a code"}, "language"), ({"instruction": 3}, "instruction"),
        ({"instruction": "x" * 9000}, "no room"), ({"text": "x" * 400, "text_frontend": False}, "400 tokens"),
    ],
)  # fmt: skip
def test_bad_input(tts, arguments, cause):
    with pytest.raises(InputError, match=cause):
        tts.speak(**{"text": "Hi."} | arguments)


@pytest.mark.parametrize("texts", [None, 5, "One text.", b"bytes", [None]])
def test_bad_lists_of_texts(tts, texts):
    with pytest.raises(InputError, match="text"):
        tts.speak_many(texts)


def test_segments_one_at_a_time_are_what_speak_gives(tts):
    segments = list(tts.speak_segments(STORY, seed=1, speed=4))
    assert [segment.text for segment in segments] == tts.frontend.text_normalize(STORY)
    assert np.array_equal(joined(segments), tts.speak(STORY, seed=1, speed=4).samples)


def test_status_and_token_counts(small_model):
    with CosyVoice2(small_model, device="cpu") as tts:
        tts.speak("Hi.")
        status = tts.status()
        assert (status.alive, status.ready, status.open_requests, status.batch_sizes) == (True, True, 0, {1: 10})
        assert tts.count_tokens("Hi[breath]") == 3
    assert (tts.status().alive, tts.status().busy_seconds) == (False, status.busy_seconds)


@pytest.mark.parametrize("text", ["", " \n", "...!?", "。"])
@pytest.mark.parametrize("text_frontend", [True, False])
def test_nothing_to_say_gives_no_audio(tts, text, text_frontend):
    assert len(tts.speak(text, text_frontend=text_frontend).samples) == 0
    assert list(tts.stream(iter(text), text_frontend=text_frontend)) == []
    assert list(tts.inference_sft(iter(text), "preset", text_frontend=text_frontend)) == []


def test_without_the_frontend_neither_text_nor_transcript_changes(tts, prompt_wav):
    voice = tts.clone(prompt_wav, "Room 4  is free")
    raw, normal = (
        tts._request(" *5* ", voice, SpeechOptions(text_frontend=on, seed=0), streaming=True) for on in (False, True)
    )
    assert (bytes(raw.prompt.transcript), bytes(next(raw.segments(iter)).ids)) == (b"Room 4  is free", b" *5* ")
    assert bytes(normal.prompt.transcript) == b"Room four is free"
    assert tts.frontend.text_normalize("5  cats", text_frontend=False) == ["5  cats"]
    assert tts.frontend.text_normalize("5  cats", split=False) == "five cats"


@pytest.mark.parametrize("text_frontend", [True, False])
def test_interleaved_text_of_any_length_starts_afresh_at_sentence_ends(tts, text_frontend):
    found = lines(tts, iter(STORY * 5), interleave=True, text_frontend=text_frontend)
    utterances = "".join(line.text + "|" * line.is_complete for line in found).strip("| ").split("|")
    assert len(utterances) > 5
    assert all(len(text) <= 200 and text.strip()[-1] in ".!?" for text in utterances)
    assert "".join(line.source for line in found).split() == (STORY * 5).split()


def test_raw_interleaved_text_with_no_sentence_end_is_still_bounded(tts):
    found = lines(tts, iter(["word "] * 200), interleave=True, text_frontend=False)
    assert [index for index, line in enumerate(found) if line.is_complete] == [75, 151]


@pytest.mark.parametrize("text_frontend", [True, False])
def test_with_an_instruction_streamed_text_goes_by_sentence(tts, text_frontend):
    found = lines(tts, iter("One. Two!"), instruction="Sadly", interleave=True, text_frontend=text_frontend)
    assert [(line.text.strip(), line.is_complete) for line in found] == [("One.", True), ("Two!", True)]


def test_pronunciations(small_model):
    with CosyVoice2(small_model, device="cpu", pronunciations={"SQL": "sequel"}) as tts:
        assert next(tts.stream("I like SQL.")).text == "I like sequel."


@pytest.mark.parametrize("split", [True, False])
def test_normalising_makes_way_for_open_streams(endless, monkeypatch, split):
    monkeypatch.setattr("cosyvoice.engine.engine._FREE_SECONDS", -1)  # as if it had worked for long already
    rests = []
    monkeypatch.setattr("time.sleep", rests.append)
    alone = endless.frontend.text_normalize("One. Two. Three.", split)
    assert rests == []
    with closing(endless.stream("This goes on for a good while.")) as stream:
        next(stream)
        assert endless.frontend.text_normalize("One. Two. Three.", split) == alone
    assert len(rests) == 3


def test_a_sentence_takes_its_volume(tts):
    [sentence] = tts.sentences("Hi.")
    quiet, usual = (tts.speak_sentence(sentence, seed=1, volume=volume).samples for volume in (0.5, 1))
    assert usual.any() and np.array_equal(2 * quiet, usual)


def test_long_text_work_of_many_callers_rests_in_turn_and_short_work_not_at_all(tts, monkeypatch):
    engine, clock, rests = tts._engine, itertools.count(step=0.0015), []
    fake = SimpleNamespace(
        monotonic=lambda: 0, thread_time=clock.__next__, sleep=lambda _: rests.append(engine._resting.locked())
    )
    monkeypatch.setattr("cosyvoice.engine.engine.time", fake)
    monkeypatch.setattr(engine, "_running", {"another request"})
    assert (list(engine.yield_gil("a")), rests) == (["a"], [])
    assert (list(engine.yield_gil("abc")), rests) == (["a", "b", "c"], [True, True])
