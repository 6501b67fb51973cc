"""Books: the cache of sentences, chapters, tags, loudness and progress."""

import io
import json
import signal
import sys
import threading
from concurrent.futures import Future

import av
import numpy as np
import pytest
import soundfile

from cosyvoice import Audio, BusyError, CosyVoice2, CosyVoiceWarning, InputError, TimedSegment
from cosyvoice.longform import Item, Narrator, Script, TakeCache, read_script, write_file, write_folder
from tests.support.books import write_epub
from tests.support.speech import silences, wait_until

PAGES = ["<h1>One</h1><p>Room nine is open.</p>", "<h1>Two</h1><p>The bus is late.</p>"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda _: str(tmp_path / "cache"))
    monkeypatch.setenv("COSYVOICE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def made(monkeypatch):
    """The sentences that reach the model. A tone that depends on the text and the seed takes the place of speech."""

    def speak_sentence(tts, sentence, voice, *, seed, **_):
        texts.append(sentence.text)
        noise = np.random.default_rng([seed, *sentence.text.encode()]).uniform(-0.2, 0.2, 2400).astype(np.float32)
        return Audio(noise, 24000, segments=(TimedSegment(sentence.text, sentence.source_text, 0, 0.1, "stop"),))

    texts = []
    monkeypatch.setattr(CosyVoice2, "speak_sentence", speak_sentence)
    return texts


def takes(tts, text, **keywords):
    """Each sentence's samples."""
    write_file(Narrator(tts, **keywords), Script([Item(text)]), "a.wav", subtitles="a.json")
    samples = soundfile.read("a.wav")[0]
    with open("a.json") as file:
        segments = json.load(file)["segments"]
    return {one["source_text"]: samples[round(one["start"] * 24000) :][:2400].tobytes() for one in segments}


def test_only_what_changed_is_made_again(demo, made):
    first = takes(demo, "Room 9. The bus. Go.\n\nGo. Late.", cache=TakeCache())
    assert sorted(made) == ["Go.", "Late.", "Room nine.", "The bus."]
    made.clear()
    second = takes(demo, "Room nine. The train. Go.\n\nNew one.\n\nGo. Late.", resume=True)
    assert sorted(made) == ["New one.", "The train."]
    assert (second["Room nine."], second["Go."], second["Late."]) == (first["Room 9."], first["Go."], first["Late."])
    for other in ({"voice": "john"}, {"speed": 2}, {"instruction": "Nice"}, {"seed": 0}, {"resume": False}):
        made.clear()
        takes(demo, "Go.", **{"resume": True, "cache": TakeCache(), **other})
        assert made == ["Go."]


def test_one_sentence_is_retaken_whatever_the_seed_and_the_new_take_stays(demo, made):
    text = "Room nine. The bus."
    first, second = takes(demo, text, seed=1, resume=True), takes(demo, text, seed=1, retake=["bus"])
    assert [first[name] == second[name] for name in first] == [True, False]
    assert (takes(demo, text, seed=1, resume=True), len(made)) == (second, 3)
    with pytest.warns(CosyVoiceWarning, match="in no sentence"):
        assert takes(demo, text, seed=1, retake=["us", ""]) == second


def test_say_goes_on_after_ctrl_c_and_a_new_pronunciation_costs_its_sentences(cli, made, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("One. Two SQL. Three. Four.")
    (tmp_path / "lexicon.txt").write_text("# Names\nSQL = sequel\n")
    command, speak = ["say", "-f", "a.txt", "--options", '{"max_requests": 1}'], CosyVoice2.speak_sentence

    def interrupted(tts, sentence, *arguments, **keywords):
        if len(made) == 2:
            raise KeyboardInterrupt
        return speak(tts, sentence, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(CosyVoice2, "speak_sentence", interrupted)
        assert (cli(*command, model="demo")[0], (tmp_path / "speech.wav").exists()) == (128 + signal.SIGINT, False)
    assert cli(*command, "--resume", model="demo")[0] == 0
    assert cli(*command, "--resume", "--lexicon", "lexicon.txt", model="demo")[0] == 0
    assert made == ["One.", "Two SQL.", "Three.", "Four.", "Two sequel."]
    assert (cli("cache", "--clear", model=None)[1][:6], list(tmp_path.rglob("*.take"))) == ("0.0 MB", [])
    assert (cli("say", "Private.", model="demo")[0], list(tmp_path.rglob("*.take"))) == (0, [])


def test_the_cache_is_bounded_and_a_book_too_large_for_it_still_gains_from_it(demo, made, tmp_path):
    def run(numbers):
        made.clear()
        takes(demo, " ".join(f"Room {number}." for number in numbers), resume=True, cache=TakeCache(max_gb=60e-6))
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.take")) <= 60_000
        return len(made)

    assert [run(range(8)), run(range(8, 16)), run(range(8, 16))] == [8, 8, 0]
    with pytest.warns(CosyVoiceWarning, match="--cache-gb"):
        assert (run(range(100, 130)), run(range(100, 130)) <= 20) == (30, True)


def test_a_damaged_or_unwritable_cache_costs_only_time(demo, made, tmp_path):
    first = takes(demo, "Go.", seed=0, resume=True)
    [take] = tmp_path.rglob("*.take")
    assert not take.parents[1].stat().st_mode & 0o077
    for content in (b"", (whole := take.read_bytes())[:2000], whole[:2000] + bytes(99) + whole[2099:]):
        take.write_bytes(content)
        assert takes(demo, "Go.", seed=0, resume=True) == first
    with pytest.warns(CosyVoiceWarning, match="Not all speech is kept"):
        assert (takes(demo, "Go.", seed=0, cache=TakeCache(take / "under")), len(made)) == (first, 5)


def test_as_many_sentences_are_open_as_the_model_takes_and_leaving_ends_them(monkeypatch):
    waiting, release = [], Future()
    monkeypatch.setattr(CosyVoice2, "speak_sentence", lambda *_, **__: waiting.append(1) or release.result())
    with CosyVoice2("demo", max_requests=40) as tts:
        stream = Narrator(tts).takes(Item(f"Room {number}.") for number in range(10**6))
        next(stream)
        wait_until(lambda: len(waiting) == 40)
        stream.close()
        release.set_exception(InputError())
        wait_until(lambda: not any(one.name[10:14] in ("call", "plan") for one in threading.enumerate()))
    assert len(waiting) == 40


def test_a_narrator_waits_for_a_model_that_others_fill(demo, monkeypatch):
    def speak_sentence(*_, **__):
        if not tries:
            raise tries.append(1) or BusyError()
        return Audio(np.full(240, 0.5, np.float32), 24000)

    tries = []
    monkeypatch.setattr(CosyVoice2, "speak_sentence", speak_sentence)
    assert [take().duration for _, take in Narrator(demo).takes([Item("Go.")])] == [0.01]


@pytest.mark.parametrize("suffix", ["m4b", "mp3"])
def test_a_book_has_chapters_tags_and_subtitles_at_its_words(demo, tmp_path, suffix):
    script = read_script(write_epub(tmp_path / "a.epub", PAGES, [("Première", "0.xhtml"), ("Second", "1.xhtml")]))
    for name in ("a.wav", f"a.{suffix}"):
        write_file(
            Narrator(demo, seed=0, resume=True, loudness=-20), script, name, subtitles="a.srt", sample_rate=48000
        )
    cues, plain = read_script("a.srt").items, soundfile.read("a.wav")[0]
    with av.open(f"a.{suffix}") as file:
        tags, chapters = file.metadata, file.chapters()
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert (tags["title"], tags["artist"]) == ("The Late Bus", "Zoë Marsh")
    assert [one["metadata"]["title"] for one in chapters] == ["Première", "Second"]
    first, second = (float(one["start"] * one["time_base"]) for one in chapters)
    [two] = [cue for cue in cues if cue.text.startswith("Two")]
    assert (first, second) == (0, pytest.approx(two.start - 0.25, abs=0.01))
    assert np.corrcoef(plain, samples[: len(plain)])[0, 1] > 0.9  # no codec's delay shifts it
    gaps = [end - start for start, end in silences(plain[::2], 0.5)]
    assert gaps == pytest.approx([0.8, 1.6, 0.8], abs=0.1)


def test_long_chapters_keep_the_quicktime_chapter_track(demo, made):
    items = [Item("Go." + '<break time="5s"/>' * 40, chapter=title) for title in ("One", "Two")]
    write_file(Narrator(demo), Script(items), "a.m4b")
    with av.open("a.m4b") as file:
        starts = [float(one["start"] * one["time_base"]) for one in file.chapters()]
        assert ([one.type for one in file.streams], starts) == (["audio", "data"], pytest.approx([0, 200], abs=1))


def test_more_chapters_than_an_mp3_can_list_are_warned_of(demo, made):
    with pytest.warns(CosyVoiceWarning, match="255 chapters"):
        write_file(Narrator(demo, paragraph_pause=0), Script([Item("Go.", chapter="One") for _ in range(256)]), "a.mp3")


def test_a_file_for_each_chapter(demo, made, tmp_path):
    script = read_script(write_epub(tmp_path / "a.epub", PAGES, [("Who/what?", "0.xhtml"), ("Who/what?", "1.xhtml")]))
    write_folder(Narrator(demo), script, "out", chapters=True, format="mp3", subtitles="vtt")
    names = [f"00{number} Whowhat.{suffix}" for number in (1, 2) for suffix in ("mp3", "vtt")]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [*names, "batch-manifest.jsonl"]
    assert (tmp_path / "out" / names[3]).read_text().splitlines()[4::4] == ["Two", "The bus is late."]
    with av.open(tmp_path / "out" / names[2]) as file:
        assert (file.metadata["title"], file.metadata["album"]) == ("Who/what?", "The Late Bus")


def test_several_files_are_the_chapters_of_one(cli, made, tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.txt").write_text(f"Room {name}.")
    assert cli("say", "-f", "one.txt", "-f", "two.txt", "-o", "a.m4b", "--title", "Rooms", model="demo")[0] == 0
    with av.open("a.m4b") as file:
        assert [file.metadata["title"], *(one["metadata"]["title"] for one in file.chapters())] == [
            "Rooms",
            "one",
            "two",
        ]
    assert sorted(made) == ["Room one.", "Room two."]


def measured(path):
    """By FFmpeg's own meter."""
    with av.open(str(path)) as file:
        graph = av.filter.Graph()
        source = graph.add_abuffer(template=file.streams.audio[0])
        graph.link_nodes(source, graph.add("ebur128", "metadata=1"), graph.add("abuffersink")).configure()
        for frame in [*file.decode(audio=0), None]:
            graph.push(frame)
        frames = []
        with pytest.raises(EOFError):
            while True:
                frames.append(graph.pull().metadata)
    return float([one for one in frames if one][-1]["lavfi.r128.I"])


@pytest.mark.parametrize("lufs", [-30, -14])
def test_every_voice_has_the_loudness(demo, tmp_path, lufs):
    items = [Item("Welcome and good morning. Room nine is open.", voice=one) for one in (None, "john")]
    write_folder(Narrator(demo, seed=0, loudness=lufs), Script(items), "out")
    for path in (tmp_path / "out/00001.wav", tmp_path / "out/00002.wav"):
        assert (measured(path), np.abs(soundfile.read(path)[0]).max() < 0.85) == (pytest.approx(lufs, abs=0.7), True)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_is_shown_the_chapter_and_the_time_left(demo, made, tmp_path, monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    monkeypatch.setattr("cosyvoice.longform.writers._PROGRESS_AFTER_SECONDS", 0)
    shown.isatty = lambda: is_terminal
    write_file(Narrator(demo), read_script(write_epub(tmp_path / "a.epub", PAGES)), "a.wav")
    last = shown.getvalue().rpartition("\r")[2]
    assert (last.startswith("Two: 100%") and last.strip().endswith("left")) if is_terminal else not last
