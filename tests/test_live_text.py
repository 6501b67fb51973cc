"""Text that arrives while it is spoken, and what a voice agent asks of each call."""

import asyncio
import contextvars
import io
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import soundfile

from cosyvoice import FLUSH, CosyVoice2, InputError
from cosyvoice.audio.encode import FORMATS, StreamEncoder
from tests.server.support import PATIENCE, RECORDING, wait_for

HOLD = ["Please", " hold", " the", " line", "."]
ROOT = Path(__file__).parents[1]


def spoken(chunks):
    return [segment.text for chunk in chunks for segment in chunk.segments]


def around_a_tool_call(tts, before, after, **options):
    """The call returns only once all that came before it has been heard."""
    heard, texts = threading.Event(), []

    def reply():
        yield from before
        assert heard.wait(PATIENCE)
        yield from after

    for chunk in tts.stream(reply(), seed=0, **options):
        if chunk.finish_reason:
            texts += spoken([chunk])
            heard.set()
    return texts


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("text_frontend", [False, True])
def test_a_sentence_is_heard_during_a_tool_call(demo, interleave, text_frontend):
    options = {"interleave": interleave, "text_frontend": text_frontend}
    assert around_a_tool_call(demo, HOLD, ["Hello."], **options) == ["Please hold the line.", "Hello."]


def test_and_through_astream(demo):
    async def listen():
        heard, texts = asyncio.Event(), []

        async def reply():
            for token in HOLD:
                yield token
            await heard.wait()
            yield "Hello."

        async with asyncio.timeout(PATIENCE):
            async for chunk in demo.astream(reply(), seed=0):
                texts += spoken([chunk])
                if texts:
                    heard.set()
        return texts

    assert asyncio.run(listen()) == ["Please hold the line.", "Hello."]


def test_any_text_is_heard_after_the_longer_wait(demo):
    texts = around_a_tool_call(demo, ["Your code", " is"], [" 4."], max_buffer_delay_ms=100)
    assert texts == ["Your code is,", "four."]


@pytest.mark.parametrize(
    ("pieces", "options", "expected"),
    [
        (["It is 3.", "14."], {}, ["It is three point one four."]),
        (["Hello.", "com is open."], {"max_buffer_delay_ms": None}, ["Hello dot com is open."]),
    ],
)
def test_a_short_pause_cuts_nothing_that_may_go_on(demo, pieces, options, expected):
    def reply():
        yield pieces[0]
        time.sleep(0.3)
        yield pieces[1]

    assert spoken(demo.stream(reply(), seed=0, **options)) == expected


def test_a_flush_speaks_now_and_the_text_goes_on(demo):
    texts = around_a_tool_call(demo, ["Room 3.", FLUSH, FLUSH], ["Hello."], max_buffer_delay_ms=None)
    assert texts == ["Room three.", "Hello."]


def test_an_iterator_is_read_on_one_thread_in_the_callers_context_which_then_ends(demo):
    name, seen = contextvars.ContextVar("name"), set()
    name.set("caller")

    def endless():
        while True:
            seen.add((threading.current_thread(), name.get()))
            yield "Hello there. "

    with closing(demo.stream(endless(), seed=0)) as chunks:
        next(chunks)
    [(thread, value)] = seen
    assert value == "caller"
    wait_for(lambda: not thread.is_alive())


def test_interleaving_starts_when_the_docs_say(demo):
    """A voice's recording must first be matched with text, if it has a transcript."""

    def starts_within(count, voice, seconds=PATIENCE):
        timer = threading.Timer(seconds, (ended := threading.Event()).set)

        def reply():
            yield from (f"{word} " for word in ("please hold the line and " * 20).split()[:count])
            timer.start()
            ended.wait()

        with closing(demo.stream(reply(), voice, seed=0, interleave=True, max_buffer_delay_ms=None)) as chunks:
            next(chunks)
            is_early = not ended.is_set()
        timer.cancel()
        ended.set()
        return is_early

    assert not starts_within(15, None, seconds=1)
    assert starts_within(60, None)
    assert starts_within(15, demo.clone(RECORDING))
    for page in ("agents", "api", "server"):
        text = " ".join((ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8").split())
        assert "within a few words" not in text and "few dozen words" in text


@pytest.mark.parametrize("format", FORMATS)
def test_the_data_of_a_stream_joins_into_one(demo, format):
    text = 'Hi.<break time="200ms"/>Hello.'
    chunks = list(demo.stream(text, seed=0, format=format))
    encoder = StreamEncoder(format, demo.sample_rate)
    whole = b"".join(encoder.encode(chunk.samples) for chunk in chunks) + encoder.finish()
    assert b"".join(chunk.data for chunk in chunks) == whole
    assert chunks[-1].start + chunks[-1].duration == pytest.approx(sum(chunk.duration for chunk in chunks))


@pytest.mark.parametrize(
    ("format", "rate", "bytes_a_second"), [("mulaw", None, 8000), ("alaw", None, 8000), ("pcm", 16000, 32000)]
)
def test_astream_speaks_to_telephones(demo, format, rate, bytes_a_second):
    async def listen():
        return [chunk async for chunk in demo.astream("Hi.", seed=0, format=format, sample_rate=rate)]

    chunks = asyncio.run(listen())
    size, seconds = sum(len(chunk.data) for chunk in chunks), sum(chunk.duration for chunk in chunks)
    assert size == pytest.approx(seconds * bytes_a_second, abs=2) and chunks[0].data


def test_audio_is_saved_to_a_binary_file(demo, tmp_path):
    audio = demo.speak("Hi.", seed=0)
    audio.save(tmp_path / "by_path.flac")
    with (tmp_path / "open.flac").open("wb") as file:
        audio.save(file)
    assert (tmp_path / "open.flac").read_bytes() == (tmp_path / "by_path.flac").read_bytes()
    (memory := io.BytesIO()).write(b"mine")
    audio.save(memory, format="wav")
    assert soundfile.info(io.BytesIO(memory.getvalue()[4:])).frames == len(audio.samples)
    audio.save(memory := io.BytesIO(), format="mulaw")
    assert memory.tell() == len(audio.samples) // 3
    for file, cause in [(io.BytesIO(), "format"), (io.StringIO(), "'wb'"), (None, "'wb'")]:
        with pytest.raises(InputError, match=cause):
            audio.save(file)


def test_pronunciations_hold_for_one_call_and_add_to_the_models():
    with CosyVoice2("demo", pronunciations={"HQ": "the room", "ETA": "the time"}) as tts:
        own = {"ETA": "the order", "Acme": "the train"}
        assert spoken([tts.speak("HQ, ETA, Acme.", pronunciations=own)]) == ["the room, the order, the train."]
        assert spoken(tts.stream(iter(["Ac", "me."]), pronunciations=own)) == ["the train."]
        assert spoken([tts.speak("ETA.")]) == ["the time."]


def test_volume_scales_and_never_clips(demo):
    plain = demo.speak("Hi.", seed=0).samples
    [many], [segment] = demo.speak_many(["Hi."], seed=0, volume=0.5), demo.speak_segments("Hi.", seed=0, volume=0.5)
    assert np.array_equal(many.samples, plain / 2) and np.array_equal(segment.samples, plain / 2)
    loud, is_soft = demo.speak("Hi.", seed=0, volume=2).samples, np.abs(plain) <= 0.45
    assert np.array_equal(loud[is_soft], 2 * plain[is_soft]) and not is_soft.all()
    assert 0.9 < np.abs(loud).max() <= 1 and loud.dtype == np.float32


@pytest.mark.parametrize(
    "options",
    [
        {"volume": 3},
        {"volume": float("nan")},
        {"pronunciations": ["a"]},
        {"pronunciations": {"a": ["b"]}},
        {"pronunciations": {" ": "b"}},
        {"pronunciations": {"a": "b"}, "text_frontend": False},
        {"max_buffer_delay_ms": -1},
        {"format": "ogg"},
        {"format": "opus", "sample_rate": 44100},
        {"sample_rate": 8000},
    ],
    ids=str,
)
def test_what_cannot_be_used_is_refused_at_the_call(demo, options):
    with pytest.raises(InputError):
        demo.stream("Hi.", **options)
