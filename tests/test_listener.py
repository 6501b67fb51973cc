import asyncio
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.nn import functional as F

from cosyvoice import CosyVoice2, CosyVoice3, CosyVoiceWarning, Difference, EngineError, InputError, ModelError, Voices
from cosyvoice._assets import DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT
from cosyvoice.audio.decode import Clip, read_audio
from cosyvoice.listener import whisper
from cosyvoice.listener.compare import comparable_words, differences
from cosyvoice.listener.listener import Listener, Verdict, to_end
from cosyvoice.listener.scoring import bundled_sentences
from cosyvoice.listener.whisper import Whisper, monotonic_path
from cosyvoice.text import Segment
from tests.server.support import serving
from tests.support.hub import ONLY_THE_STAND_IN, StandInHub
from tests.support.signals import voice_like
from tests.support.speech import silences
from tools.listener_check import (
    FAULTS,
    SPEEDS,
    first_token,
    lm_output,
    spoken_words,
    start_errors,
    with_fault,
    word_starts,
)

WHISPER = "openai/whisper-base"
SAID = DEFAULT_VOICE_TRANSCRIPT.read_text().strip()


@pytest.mark.parametrize(
    ("text", "heard", "expected"),
    [
        ("The total is four dollars and fifty cents.", "The total is $4.50", []),
        ("Your order is ready, goodbye.", "Your water is ready. Good bye!", []),
        ("Well [laughter] that is <strong>it</strong>.", "Well ha ha that is it", []),
        ("Your code is four one seven.", "Your code is 47.", ["'1' missing"]),
        ("Wait thirty five minutes.", "Wait 30 minutes", ["'0' for '5'"]),
        ("The door is open.", "The door door is open", ["'door' added"]),
        ("The bus is late today.", "Twenty minutes. The boss is", ["'2 0 minutes' added", "'late today' missing"]),
        ("The bus is late.", "A cat ate mine.", ["'a cat ate mine' for 'the bus is late'"]),
        ("Hello.", "", ["'hello' missing"]),
        ("今天天气很好。", "今天天氣很好", []),
        ("今天天气很好。", "今天天气好", ["'很' missing"]),
    ],
)
def test_what_counts_as_a_difference(text, heard, expected):
    assert [str(one) for one in differences(text, heard)] == expected


def test_a_stretch_is_looked_for_in_a_longer_transcript():
    text = "The bus is late. The door is open and the room is ready. The train is here."
    assert differences(text, "the door is open and the room", in_part=True) == []
    assert differences(text, "please hold the line for a while", in_part=True)


@pytest.mark.parametrize("seed", range(5))
def test_the_path_is_the_best_of_all_monotonic_ones(seed):
    similarity = np.random.default_rng(seed).random((4, 7))

    def total(starts):
        return sum(row[start:end].sum() for row, start, end in zip(similarity, starts, [*starts[1:], 7], strict=True))

    best = max(([0, *cuts] for cuts in itertools.combinations_with_replacement(range(8), 3)), key=total)
    assert monotonic_path(similarity, to_end=True) == best


@pytest.fixture
def verdicts(monkeypatch):
    """In place of Whisper: how many words are missing from each try."""
    missing, clips = [], []

    def check(_, clip, segment, language):
        yield
        clips.append(clip.samples)
        return Verdict([Difference("word", "")] * missing.pop(0), clip, None)

    monkeypatch.setattr(Listener, "load", lambda _: None)
    monkeypatch.setattr(Listener, "check", check)
    return missing, clips


def test_verify_keeps_the_best_of_three_tries_and_reports_the_rest(endless, verdicts):
    missing, clips = verdicts
    missing += [2, 1, 3]
    audio = endless.speak("A", verify=True, seed=0)
    assert len({clip.tobytes() for clip in clips}) == 3
    assert np.array_equal(audio.samples, clips[1])
    assert (audio.segments[0].tries, audio.differences) == (3, (Difference("word", ""),))


def test_verify_changes_nothing_that_is_sound_and_warns_of_what_is_not(demo, verdicts):
    missing, clips = verdicts
    missing += [0, 1, 0, 1, 1, 1]
    plain = demo.speak("Room nine.", seed=0, speed=3)
    [chunk] = demo.stream("Room nine.", seed=0, speed=3, verify=True)
    assert np.array_equal(chunk.samples, plain.samples)
    assert (chunk.segments[0].differences, len(clips[0]) / len(plain.samples)) == ((), pytest.approx(3, abs=0.2))
    fitted = demo.speak("Room nine.", duration=2, verify=True)
    assert (fitted.segments[0].tries, fitted.duration) == (2, 2)
    with pytest.warns(CosyVoiceWarning, match="after 3 tries.* 1 place"):
        demo.speak("Room nine.", verify=True)


def test_a_stream_goes_by_while_the_listener_loads_and_works(demo, monkeypatch):
    loading, loaded, listening, done = (threading.Event() for _ in range(4))

    def check(_, clip, *__):
        listening.set()
        while not done.wait(0.001):
            yield
        return Verdict([], clip, None)

    monkeypatch.setattr(Listener, "load", lambda _: (loading.set(), loaded.wait(60)))
    monkeypatch.setattr(Listener, "check", check)
    (asker := threading.Thread(target=demo.speak, args=["Hello."], kwargs={"verify": True})).start()
    for reached, release in ((loading, loaded), (listening, done)):
        assert reached.wait(60)
        assert list(demo.stream("Room nine."))[-1].finish_reason == "stop"
        release.set()
    asker.join()


def test_nothing_of_it_is_imported_until_it_is_asked_for():
    program = """
import sys, cosyvoice
cosyvoice.CosyVoice2("demo").speak('Hello. <break time="1s"/> Nine.', duration=3)
assert not {"transformers", "jiwer"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_without_the_extra_each_door_names_the_command(demo, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "transformers", None)
    command = "pip install '.[listener]'"
    for ask in (
        lambda: demo.speak("Hello.", verify=True),
        lambda: demo.stream("Hello.", timestamps=True),
        lambda: demo.clone(DEFAULT_VOICE_AUDIO, transcribe=True),
    ):
        with pytest.raises(EngineError) as raised:
            ask()
        assert command in str(raised.value)
    assert command in cli("say", "Hi.", "--verify")[2]
    with serving(demo) as server:
        reply = server.post("/v1/audio/speech", json={"input": "Hello.", "verify": True})
        assert (reply.status_code, command in reply.text) == (400, True)
        reply = server.post("/v1/audio/speech", json={"input": "Hello.", "timestamps": True})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "timestamps")


@pytest.fixture(scope="module")
def tts():
    with CosyVoice2("demo", whisper=WHISPER) as model:
        yield model


@pytest.fixture
def tiny_whisper(tmp_path):
    published = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"])
    return shutil.copytree(published, tmp_path / "whisper")


def remove(folder, *patterns):
    for path in {path for pattern in patterns for path in folder.glob(pattern)}:
        path.unlink()


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.slow
class TestWithWhisper:
    @pytest.mark.parametrize("speed", SPEEDS)
    def test_word_starts_are_near_the_truth(self, tts, speed):
        jobs = zip(bundled_sentences()[:8], itertools.cycle(["linda", "john"]))
        errors = np.abs(np.concatenate([start_errors(tts, *job, speed=speed, seed=0) for job in jobs]))
        assert np.median(errors) <= 0.08
        assert np.percentile(errors, 95) <= 0.2

    def test_a_segment_longer_than_whispers_window(self, tts):
        text = " ".join(tts.frontend.text_normalize(" ".join(bundled_sentences()[2:9]), split=False).split()[:60])
        firsts = [first_token(tts, word) for word in spoken_words(tts, text)]
        with lm_output() as seen:
            audio = tts.speak(text, speed=0.5, timestamps=True, text_frontend=False, seed=0)
        errors = np.abs([word.start for word in audio.words] - np.array(word_starts(seen[0], firsts)) * 0.04 / 0.5)
        assert (audio.duration > 32, np.median(errors) <= 0.08, np.percentile(errors, 90) <= 0.2) == (True,) * 3

    @pytest.mark.parametrize("interleave", [False, True])
    def test_a_stream_gives_words_as_written_with_its_last_chunk(self, tts, interleave):
        async def chunks(**options):
            text = iter(["It is **$12**.", ' <break time="1s"/> Room', " 9 is open."])
            return [chunk async for chunk in tts.astream(text, seed=0, interleave=interleave, **options)]

        timed, plain = asyncio.run(chunks(timestamps=True)), asyncio.run(chunks())
        samples = np.concatenate([chunk.samples for chunk in timed])
        assert np.array_equal(samples, np.concatenate([chunk.samples for chunk in plain]))
        first, second = (chunk.words for chunk in timed if chunk.finish_reason and chunk.text)
        assert [word.text for chunk in timed for word in chunk.words] == "It is $12. Room 9 is open.".split()  # noqa: SIM905
        [gap] = silences(samples, at_least=0.5)
        assert (first[-1].end, second[0].start) == pytest.approx(gap, abs=0.1)

    def test_verify_mends_planted_faults_and_leaves_sound_speech(self, tts):
        text = "The next train leaves from platform nine in twelve minutes."
        assert tts.speak(text, verify=True, seed=0).segments[0].tries == 1
        for seed, fault in enumerate(FAULTS):
            [segment] = with_fault(tts, text, "linda", fault, seed).segments
            assert (segment.tries, segment.differences) == (2, ()), fault

    def test_checked_speech_is_timed_without_encoding_it_again(self, tts, monkeypatch):
        text, encode, lengths = "The next train leaves from platform 9 in twelve minutes.", Whisper.encode, []
        plain = tts.speak(text, timestamps=True, seed=0)
        monkeypatch.setattr(
            Whisper,
            "encode",
            lambda self, samples, *a, **k: lengths.append(len(samples)) or encode(self, samples, *a, **k),
        )
        checked = tts.speak(text, verify=True, timestamps=True, seed=0)
        assert (checked.words, lengths.count(max(lengths))) == (plain.words, 1)
        fitted = tts.speak(text, verify=True, timestamps=True, seed=0, duration=2 * plain.duration)
        assert fitted.words[-1].start == pytest.approx(2 * plain.words[-1].start, abs=0.3)

    def test_a_transcript_is_written_or_checked(self, tts):
        assert comparable_words(tts.clone(DEFAULT_VOICE_AUDIO, transcribe=True).transcript) == comparable_words(SAID)
        with warnings.catch_warnings(action="error", category=CosyVoiceWarning):
            assert tts.clone(DEFAULT_VOICE_AUDIO, SAID, transcribe=True).transcript == SAID
        with pytest.warns(CosyVoiceWarning, match="does not match.* 1 place"):
            tts.clone(DEFAULT_VOICE_AUDIO, SAID.replace(" and welcome", ""), transcribe=True)
        with pytest.raises(InputError, match="silent"):
            tts.clone((np.zeros(16000 * 40, np.float32), 16000), transcribe=True)

    def test_a_long_recording_gives_a_clean_stretch_between_words(self, tts):
        text = " ".join(bundled_sentences()[20:32])
        speech, noise = tts.speak(text, seed=0).samples, np.random.default_rng(0).normal(0, 0.05, 20 * 24000)
        recording = np.concatenate([speech[: len(noise)] + noise, speech, np.zeros(100 * 24000)]).astype(np.float32)
        tts._engine.listener.load()
        clip, heard = to_end(tts._engine.listener.choose_prompt(Clip(recording[: 60 * 24000], 24000)))
        start = recording.tobytes().index(clip.samples.tobytes()) // 4
        assert (start >= len(noise), 5 <= clip.seconds <= 16) == (True, True)
        assert max(clip.samples[:240].std(), clip.samples[-240:].std()) < 0.01 * np.abs(speech).max()
        assert differences(text, heard, in_part=True) == []
        with pytest.warns(CosyVoiceWarning, match="does not match"):
            assert (
                tts.clone((recording, 24000), "Quite other words, and many of them.", transcribe=True).transcript
                == heard
            )

    def test_a_persons_chinese(self, real_data):
        text, voices = "希望你以后能够做的比我还好呦。", Voices("demo", whisper=WHISPER)
        assert len(comparable_words(voices.clone(real_data / "zero_shot_prompt.wav", transcribe=True).transcript)) == 14
        clip = read_audio(real_data / "zero_shot_prompt.wav")
        words = to_end(voices._listener.time_words(clip, Segment(text, text), None, 0))
        assert ("".join(word.text for word in words), len(words)) == (text, 14)
        assert all(0.04 < word.end - word.start < 0.6 and not word.spaced for word in words)

    @pytest.mark.filterwarnings("ignore::cosyvoice.CosyVoiceWarning")
    def test_cosyvoice3_and_a_whisper_that_is_not_there(self, small3_model, tmp_path):
        with CosyVoice3(small3_model, whisper=WHISPER) as tts:
            audio = tts.speak("好[h][áng] a", timestamps=True, verify=True)
        assert [word.text for word in audio.words] == ["好", "[h][áng]", "a"]
        assert all(0 <= word.start <= word.end <= audio.duration for word in audio.words)
        with pytest.raises(ModelError, match="Whisper"):
            Voices("demo", whisper=tmp_path).clone(DEFAULT_VOICE_AUDIO, transcribe=True)

    @pytest.mark.parametrize(
        ("damage", "problem"),
        [
            (
                lambda at: remove(at, "tokenizer*", "vocab.json", "merges.txt", "*tokens*"),
                "tokenizer files are missing",
            ),
            (lambda at: remove(at, "tokenizer.json", "vocab.json", "merges.txt"), "tokenizer files are missing"),
            (lambda at: os.truncate(at / "model.safetensors", 10**7), "cannot be loaded"),
            (lambda at: os.truncate(at / "tokenizer.json", 10**5), "cannot be loaded"),
            (lambda at: change(at / "config.json", decoder_layers=5), "weights lack `model.decoder.layers.4"),
            (lambda at: change(at / "preprocessor_config.json", feature_size=128), "another model's"),
            (shutil.rmtree, "no such folder"),
        ],
    )
    def test_a_damaged_whisper_is_an_error(self, cli, tiny_whisper, damage, problem):
        damage(tiny_whisper)
        status, _, errors = cli("say", "Hello.", "--verify", "--whisper", tiny_whisper, model="demo")
        assert (status != 0, problem in errors) == (True, True), errors

    def test_loading_it_prints_nothing(self, tiny_whisper, capfd):
        capfd.readouterr()
        Whisper(str(tiny_whisper), torch.device("cpu"))
        assert capfd.readouterr() == ("", "")

    def test_a_whisper_without_generation_settings_still_knows_its_languages(self, tiny_whisper):
        named = json.loads((tiny_whisper / "generation_config.json").read_text())["lang_to_id"]
        remove(tiny_whisper, "generation_config.json")
        assert {f"<|{code}|>": id for code, id in Whisper(tiny_whisper, torch.device("cpu")).languages.items()} == named

    def test_whisper_is_fetched_once_and_the_hub_asked_nothing_else(self, tiny_whisper, tmp_path):
        """With weights in the older format, which transformers would have the hub convert."""
        torch.save(load_file(tiny_whisper / "model.safetensors"), tiny_whisper / "pytorch_model.bin")
        remove(tiny_whisper, "model.safetensors")
        files = {path.name: path.read_bytes() for path in tiny_whisper.iterdir()}
        program = f"""{ONLY_THE_STAND_IN}
import cosyvoice
voices = cosyvoice.Voices("demo", whisper="someone/older")
assert "welcome" in voices.clone({str(DEFAULT_VOICE_AUDIO)!r}, transcribe=True).transcript"""
        with StandInHub({("huggingface", "someone/older"): files}) as hub:
            run = partial(subprocess.run, [sys.executable, "-c", program], env=hub.environment(tmp_path), check=True)
            run()
            assert sorted(name for name, _ in hub.transfers()) == sorted(files)
            assert not any("torch" in one.headers["user-agent"] or "discussions" in one.path for one in hub.requests)
            hub.requests.clear()
            run()
            assert hub.requests == []

    def test_off_the_cpu_it_uses_no_fused_attention(self, tiny_whisper, monkeypatch):
        """That would be cuDNN's. Here the device is another in name only."""
        fused, calls = F.scaled_dot_product_attention, []
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k))
        processor, model = whisper._load(tiny_whisper, torch.float32, torch.device("cuda"))
        monkeypatch.setattr(whisper, "_load", lambda *_: (processor, model))
        monkeypatch.setattr(whisper.Whisper, "_has_slow_layers", False)
        monkeypatch.setattr(whisper, "_fast_dtype", lambda _: torch.float32)
        voices = Voices("demo", whisper=tiny_whisper)
        assert "welcome" in voices.clone(DEFAULT_VOICE_AUDIO, transcribe=True).transcript
        assert not calls

    @torch.inference_mode()
    def test_the_encoder_in_short_steps_equals_whispers_own(self, tiny_whisper, monkeypatch):
        monkeypatch.setattr(whisper, "_fast_dtype", lambda _: torch.float32)
        listener, samples = whisper.Whisper(tiny_whisper, torch.device("cpu")), voice_like(3, 16000, 140)
        stepped = to_end(listener.encode(samples, "en"))
        monkeypatch.setattr(whisper.Whisper, "_has_slow_layers", False)
        torch.testing.assert_close(stepped.states, to_end(listener.encode(samples, "en")).states, atol=1e-3, rtol=0)
        ids = torch.tensor([stepped.prompt])
        own = listener._model.model.decoder(ids, encoder_hidden_states=stepped.states).last_hidden_state
        torch.testing.assert_close(listener._decode(stepped, stepped.prompt, None)[0], own, atol=1e-3, rtol=0)

    def test_over_http_and_the_websocket(self, tts):
        asked = {"input": "Room 9 is open.", "seed": 0, "timestamps": True, "verify": True, "duration": 2}
        with serving(tts) as server:
            reply = server.post("/v1/audio/speech", json=asked | {"stream_format": "sse"})
            segment, done = [json.loads(line[6:]) for line in reply.text.splitlines() if line and ".delta" not in line]
            assert (segment.pop("type"), done["segments"]) == ("speech.audio.segment", [segment])
            assert ([word["text"] for word in segment["words"]], segment["end"]) == (asked["input"].split(), 2)
            reply = server.post("/v1/audio/speech", json=asked | {"timestamps": False, "stream": False})
            assert reply.headers["x-speech-differences"] == "0"
            files = {"audio_sample": DEFAULT_VOICE_AUDIO.read_bytes()}
            reply = server.post("/v1/audio/voices", data={"name": "heard", "transcribe": True}, files=files)
            assert comparable_words(reply.json()["ref_text"]) == comparable_words(SAID)
            server.delete("/v1/audio/voices/heard")
            with server.session() as session:
                session.send("session.config", timestamps=True)
                session.say(asked["input"])
                assert [word["text"] for word in session.until("audio.done")[-1]["words"]] == asked["input"].split()

    def test_the_commands(self, cli, tmp_path):
        text = "The next train leaves from platform 9 in about 20 minutes, and the last bus leaves from gate 7 at noon."
        listening = ("--whisper", WHISPER, "--seed", 0, "--timestamps")
        assert cli("say", text, "--subtitles", "a.vtt", *listening, model="demo")[0] == 0
        assert (tmp_path / "a.vtt").read_text().splitlines()[4::4] == text.replace(", ", ",|").split("|")
        (tmp_path / "in.srt").write_text("1\n00:00:05,000 --> 00:00:09,000\nRoom 9.\n")
        assert cli("say", "-f", "in.srt", "--subtitles", "a.json", *listening, model="demo")[0] == 0
        [segment] = json.loads((tmp_path / "a.json").read_text())["segments"]
        assert segment["words"][0]["start"] == pytest.approx(5, abs=0.05)
        _, heard, _ = cli(
            "voices", "add", "me", DEFAULT_VOICE_AUDIO, "--transcribe", "--whisper", WHISPER, model="demo"
        )
        assert comparable_words(heard) == comparable_words(SAID)
