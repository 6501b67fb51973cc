import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from cosyvoice import CosyVoice2, InputError, Voice, Voices
from cosyvoice.voices import store as store_module
from cosyvoice.voices.store import VoiceStore, read_voice, write_voice
from tests.conftest import DATA
from tests.support.signals import voice_like
from tests.support.speech import PROMPT_TEXT, joined, rewrite
from tools.seeded.make_checkpoint import write_speaker_encoder

FORM_2 = {"prompt_text", "llm_prompt_speech_token", "flow_prompt_speech_token", "prompt_speech_feat"}


@pytest.fixture
def own(model_copy, tmp_path):
    with CosyVoice2(model_copy, device="cpu", voices_dir=tmp_path / "voices") as tts:
        yield tts


@pytest.fixture(scope="module")
def voice(tts, prompt_wav):
    return tts.clone(prompt_wav, PROMPT_TEXT)


def same(one, other):
    return (one._prompt.key, one.transcript) == (other._prompt.key, other.transcript)


def form_3(voice):
    return {
        "name": "Three",
        "spk_id": "three",
        "prompt_text": PROMPT_TEXT,
        "prompt_text_token": torch.tensor([list(PROMPT_TEXT.encode())]),
        "speech_token": torch.tensor([voice._prompt.tokens], dtype=torch.int32),
        "speech_feat": torch.cat([voice._prompt.mel, torch.zeros(1, 80)])[None],
        "embedding": voice._prompt.speaker[None],
    }


def test_add_list_export_import_remove(own, voice, tmp_path):
    own.voices.add("小明 2", voice)
    assert own.voices.list() == own.list_available_spks() == ["preset", "小明 2"]
    assert np.array_equal(own.speak("Hi.", "小明 2", seed=0).samples, own.speak("Hi.", voice, seed=0).samples)
    for file in (tmp_path / "copy.voice", tmp_path / "copy.pt"):
        own.voices.export_file("小明 2", file)
    own.voices.remove("小明 2")
    assert own.voices.import_file(tmp_path / "copy.voice") == ["copy"]
    assert own.voices.import_file(tmp_path / "copy.pt") == ["小明 2"]
    assert same(own.voices.get("copy"), voice)
    assert same(own.voices.get("小明 2"), voice)


def test_a_name_is_not_overwritten_unasked(own, voice, tmp_path):
    own.voices.add("a", voice)
    own.voices.export_file("preset", tmp_path / "a.voice")
    with pytest.raises(InputError, match="exists"):
        own.voices.import_file(tmp_path / "a.voice")
    assert same(own.voices.get("a"), voice)
    own.voices.import_file(tmp_path / "a.voice", overwrite=True)
    assert same(own.voices.get("a"), own.voices.get("preset"))
    with pytest.raises(InputError, match="hide"):
        own.voices.add("preset", voice)


@pytest.mark.parametrize(
    "name", ["", "..", "../x", "/tmp/x", "a\\b", ".hidden", "a\0", "a\nb", "NUL", "x" * 300, "\ud800", "\u0958" * 66]
)
def test_a_name_cannot_escape_the_folder(voice, tmp_path, name):
    store = VoiceStore(tmp_path / "voices")
    with pytest.raises(InputError, match="cannot name"):
        store._save({"fine": voice, name: voice}, overwrite=True)
    for action in (store.get, store.remove):
        with pytest.raises(InputError, match="no voice"):
            action(name)
    assert list(tmp_path.iterdir()) == []


def test_format_1_opens_whole():
    """This file was written by the first release. It must never be regenerated."""
    voice = read_voice(DATA / "format-1.voice")
    assert (voice.transcript, voice._prompt.tokens, voice._prompt.prompt_models) == (
        "Héllo, 世界.",
        (1, 6560),
        "ab" * 32,
    )
    assert torch.equal(voice._prompt.mel, torch.arange(320.0).view(4, 80))
    assert torch.equal(voice._prompt.speaker, torch.arange(192.0))


def test_format_2_opens_whole():
    """Nor must this one."""
    voice, first = read_voice(DATA / "format-2.voice"), read_voice(DATA / "format-1.voice")
    assert same(voice, first) and voice._prompt.prompt_models == "ab" * 32
    assert (first._prompt.generation, voice._prompt.generation) == ("CosyVoice2", "CosyVoice3")


def test_no_changed_byte_of_a_voice_goes_unnoticed(tmp_path):
    content, path = (DATA / "format-2.voice").read_bytes(), tmp_path / "x.voice"
    header = 8 + int.from_bytes(content[:8], "little")
    for position in [*range(header), *range(header, len(content), 37), len(content) - 1]:
        path.write_bytes(content[:position] + bytes([content[position] ^ 3]) + content[position + 1 :])
        with pytest.raises(InputError):
            read_voice(path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_half_zeroed_voice_is_refused(tmp_path, version):
    content = (DATA / f"format-{version}.voice").read_bytes()
    (tmp_path / "x.voice").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match="Make it again"):
        read_voice(tmp_path / "x.voice")


def test_damaged_and_newer_files(own, tmp_path):
    content, path = (DATA / "format-1.voice").read_bytes(), tmp_path / "x.voice"
    for damaged, problem in [
        (content[:-9], "cannot be read"),
        (b"", "cannot be read"),
        (safetensors.torch.save({"x": torch.ones(1)}), "something else"),
        (content.replace(b'"version":"1"', b'"version":"3"'), "Upgrade"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=problem):
            own.voices.import_file(path)


def test_a_voice_survives_a_fine_tuned_lm_but_not_other_prompt_models(voice, model_copy, tmp_path):
    VoiceStore(tmp_path / "voices")._save({"mine": voice}, overwrite=False)
    rewrite(model_copy / "llm.pt", lambda state: {key: value * 1.01 for key, value in state.items()})
    with CosyVoice2(model_copy, device="cpu", voices_dir=tmp_path / "voices") as tts:
        assert tts.speak("Hi.", "mine").duration > 0
    (model_copy / "campplus.onnx").unlink()
    write_speaker_encoder(model_copy / "campplus.onnx", salt="other")
    with CosyVoice2(model_copy, device="cpu", voices_dir=tmp_path / "voices") as tts:
        assert tts.voices.list() == ["preset"]
        for foreign in ("mine", voice):
            with pytest.raises(InputError, match="other prompt models"):
                tts.speak("Hi.", foreign)


def test_processes_that_save_at_once(tmp_path):
    code = """
import pathlib, sys
from cosyvoice import InputError
from cosyvoice.voices.store import VoiceStore, read_voice
store, voice = VoiceStore(sys.argv[1]), read_voice(pathlib.Path(sys.argv[2]))
print(flush=True); input()
for number in range(40):
    store._save({"shared": voice}, overwrite=True)
    store.get("shared")
    try: store._save({str(number): voice}, overwrite=False); print(number)
    except InputError: pass
"""
    command, pipes = [sys.executable, "-c", code, tmp_path, DATA / "format-1.voice"], subprocess.PIPE
    runs = [subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True) for _ in "ab"]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        print(file=run.stdin, flush=True)
    assert sorted(int(word) for run in runs for word in run.communicate()[0].split()) == list(range(40))
    assert [run.returncode for run in runs] == [0, 0]


def test_every_form_works_in_every_mode(own, voice, prompt_wav):
    own.add_zero_shot_spk(PROMPT_TEXT, prompt_wav, "two")
    bare = {
        "embedding": voice._prompt.speaker[None],
        "speech_token": torch.ones(1, 9),
        "speech_feat": torch.ones(1, 7, 80),
    }
    own.frontend.spk2info = {"one": bare, "two": own.frontend.spk2info["two"], "three": form_3(voice)}

    def modes(name):
        calls = [
            own.inference_sft("Hi.", name),
            own.inference_zero_shot_by_spk_id("Hi.", name),
            own.inference_cross_lingual("Hi.", "", name),
            own.inference_instruct2_by_spk_id("Hi.", "Sadly", name),
            own.inference_instruct2("Hi.", "Sadly", "", name),
        ]
        return [joined(call).tobytes() for call in calls]

    one, two, three = map(modes, own.list_available_spks())
    assert two == three
    assert len(set(two)) == 4
    assert two[3] == two[4] == joined(own.inference_instruct2("Hi.", "Sadly", prompt_wav)).tobytes()
    assert one[0] == one[1] == one[2] == two[0] != one[3]


def test_save_spkinfo_writes_form_2(own, voice, prompt_wav, model_copy):
    (model_copy / "spk2info.pt").unlink()
    assert own.add_zero_shot_spk(PROMPT_TEXT, prompt_wav, "two") is True
    own.add_spk_info("added", form_3(voice))
    own.frontend.spk2info["assigned"] = form_3(voice)
    own.save_spkinfo()
    saved = torch.load(model_copy / "spk2info.pt", weights_only=True)
    assert list(saved) == ["preset", "two", "added", "assigned"]
    for info in list(saved.values())[1:]:
        assert set(info) == FORM_2 | {f"{key}_len" for key in FORM_2} | {"llm_embedding", "flow_embedding"}
        assert [info[f"{key}_len"].tolist() for key in FORM_2] == [[info[key].shape[1]] for key in FORM_2]
        assert (info["prompt_text"].dtype, info["prompt_speech_feat"].shape) == (torch.int32, (1, 74, 80))
    with CosyVoice2(model_copy, device="cpu") as again:
        assert same(again.voices.get("two"), voice)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"embedding": torch.full((1, 192), torch.nan)}, "not finite"),
        ({"embedding": torch.ones(1, 7)}, "other prompt models"),
        ({"speech_token": torch.full((1, 37), 7000)}, "other prompt models"),
        ({"prompt_text": torch.tensor([[10**6]])}, "vocabulary"),
        ({"speech_feat": None}, "cannot be used"),
    ],
)
def test_a_broken_voice_is_refused(tts, voice, change, problem):
    with pytest.raises(InputError, match=problem):
        tts.add_spk_info("broken", form_3(voice) | change)


def test_a_folder_without_voices_has_the_bundled_one(model_copy, tmp_path):
    (model_copy / "spk2info.pt").unlink()
    with CosyVoice2(model_copy, device="cpu", voices_dir=tmp_path / "none") as tts:
        assert tts.list_available_spks() == ["default"]
        assert tts.voices.get("default").transcript
        assert tts.speak("Hi.").duration > 0


def test_voices_made_with_the_published_model(real_data, own):
    assert own.voices.import_file(real_data / "spk2info-async.pt") == ["001", "longxiaoxia", "xiaohe"]
    assert own.voices.get("001").transcript == "希望你以后能够做的比我还好呦"
    assert own.speak("你好。", "xiaohe").duration > 0


@pytest.fixture
def second(small_model, tmp_path):
    return Voices(small_model, tmp_path / "voices")


@pytest.fixture
def third(small3_model, tmp_path):
    return Voices(small3_model, tmp_path / "voices")


def test_errors_name_their_cause_in_a_code(second, voice, tmp_path):
    second.add("taken", voice)
    for code, action, *arguments in [
        ("audio_unreadable", second.clone, b"Not a recording."),
        ("audio_unreadable", second.clone, b""),
        ("audio_unreadable", second.clone, tmp_path / "absent.wav"),
        ("audio_silent", second.clone, (np.zeros(16000), 16000)),
        ("audio_too_short", second.clone, (voice_like(0.2, 16000, 120), 16000)),
        ("audio_too_long", second.clone, (np.resize(voice_like(1, 16000, 120), 31 * 16000), 16000)),
        ("audio_too_long", second.clone, (np.zeros(121 * 8000), 8000)),
        ("voice_name_invalid", second.add, "a/b", voice),
        ("voice_not_found", second.get, "nobody"),
        ("voice_not_found", second.remove, "nobody"),
        ("voice_exists", second.add, "taken", voice),
        ("voice_exists", second.add, "preset", voice),
        (None, second.add, "free", "not a voice"),
    ]:
        with pytest.raises(InputError) as caught:
            action(*arguments)
        copy = pickle.loads(pickle.dumps(caught.value))  # as from a worker process
        assert (caught.value.code, copy.code, str(copy)) == (code, code, str(caught.value))


def test_an_export_keeps_the_other_voices_of_a_spk2info(second, voice, tmp_path):
    torch.save({"theirs": form_3(voice), "mine": {"embedding": torch.ones(1, 192)}}, path := tmp_path / "spk2info.pt")
    second.add("mine", voice)
    second.export_file("mine", path)
    saved = torch.load(path)
    assert list(saved) == ["theirs", "mine"] and saved["theirs"]["name"] == "Three"
    assert saved["mine"].keys() > FORM_2


def test_an_export_spares_a_pt_file_that_holds_something_else(second, voice, small_model, tmp_path):
    second.add("mine", voice)
    weights = shutil.copy(small_model / "hift.pt", tmp_path / "hift.pt")
    for voices in (second, second.saved):
        with pytest.raises(InputError, match=r"spk2info\.pt"):
            voices.export_file("mine", weights)
    assert weights.read_bytes() == (small_model / "hift.pt").read_bytes()


@pytest.mark.parametrize("transcript", ["word " * 800, "\U0001f600" * 2000, "$777,777 " * 300], ids=len)
def test_a_transcript_that_would_spoil_every_request_is_not_saved(second, voice, transcript):
    half_a_minute = replace(voice._prompt, tokens=(1,) * 750, mel=torch.ones(1500, 80))
    second.add("fine", Voice(half_a_minute, "word " * 150))
    with pytest.raises(InputError, match="too long"):
        second.add("default", Voice(half_a_minute, transcript))
    assert second.saved.list() == ["fine"]


def test_voices_are_read_only_when_that_is_needed(second, voice, monkeypatch):
    second.add("0", voice)
    for number in range(1, 50):
        shutil.copy(second.saved.path("0"), second.saved.path(str(number)))
    read = []
    monkeypatch.setattr(store_module, "read_voice", lambda path: read.append(path) or read_voice(path))
    with pytest.raises(InputError, match=r"Known voices: 'preset', '0', .* and 31 more"):
        second.get("nobody")
    assert read == []
    assert len(second.list()) == len(second.list()) == 51 and len(read) == 50
    second.saved.path("7").write_bytes(b"damaged")
    assert "7" not in second.list()


def test_each_generation_has_its_own_voice_of_a_name(second, third, prompt_wav):
    second.add("me", second.clone(prompt_wav, "The second."))
    third.add("me", third.clone(prompt_wav, "The third."))
    assert (second.get("me").transcript, third.get("me").transcript) == ("The second.", "The third.")
    everything = VoiceStore(second.saved.folder)
    assert everything.list() == ["me"]
    with pytest.raises(InputError, match="Several generations"):
        everything.remove("me")
    third.remove("me")
    assert everything.get("me").transcript == "The second."


@pytest.mark.parametrize("transcript", [PROMPT_TEXT, None])
def test_the_other_generation_refuses_a_voice_by_name(model_copy, third, prompt_wav, tmp_path, transcript):
    shutil.rmtree(backbone := model_copy / "CosyVoice-BlankEN")
    backbone.symlink_to(third._folder.vocabulary.parent)  # the published models share their text ids
    second = Voices(model_copy, third.saved.folder)
    for maker, other, made_for in [(second, third, "CosyVoice2"), (third, second, "CosyVoice3")]:
        maker.add(made_for, voice := maker.clone(prompt_wav, transcript))
        attempts = [(other.get, made_for), (other.add, "copy", voice), (other._resolve, voice)]
        # A spk2info.pt's entry with no text at all could be either's.
        for suffix in (".voice", ".pt") if transcript or maker is third else (".voice",):
            maker.export_file(made_for, file := tmp_path / (made_for + suffix))
            assert same(maker.get(*maker.import_file(file, overwrite=True)), voice)
            attempts.append((other.import_file, file))
        for action, *arguments in attempts:
            with pytest.raises(InputError, match=f"made for {made_for}.*Clone it again"):
                action(*arguments)
        assert made_for not in other.list()
    with pytest.raises(InputError, match="made for CosyVoice3"):
        second.export_file("CosyVoice2", tmp_path / "CosyVoice3.pt")


@pytest.mark.parametrize("own_preamble", ["", "Whisper.<|endofprompt|>"])
def test_a_spk2info_entry_has_the_preamble_that_its_model_needs(second, third, prompt_wav, tmp_path, own_preamble):
    default = "You are a helpful assistant.<|endofprompt|>"
    for voices, preamble in [(second, own_preamble), (third, own_preamble or default)]:
        voices.add("me", voices.clone(prompt_wav, own_preamble + "Hi."))
        voices.export_file("me", path := tmp_path / f"{id(voices)}.pt")
        assert voices._tokenizer.decode(torch.load(path)["me"]["prompt_text"][0].tolist()) == preamble + "Hi."
        assert voices.get(*voices.import_file(path, overwrite=True)).transcript == own_preamble + "Hi."


def test_a_voice_of_the_first_release_stays_where_it_is(second, third, voice):
    second.add("default", voice)
    path = second.saved.folder / "default.voice"
    metadata = {"format": "cosyvoice-engine voice", "version": "1", "transcript": PROMPT_TEXT}
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))
    assert same(second.get("default"), voice)
    assert not same(third.get("default"), voice)


def test_a_voice_file_cannot_choose_its_folder(voice, tmp_path):
    write_voice(tmp_path / "x.voice", replace(voice, _prompt=replace(voice._prompt, generation="../elsewhere")))
    with pytest.raises(InputError, match="no generation"):
        VoiceStore(tmp_path / "voices").import_file(tmp_path / "x.voice")
