import asyncio

import pytest
from websockets.exceptions import ConnectionClosed

from cosyvoice.integrations._speaker import Speaker
from tests.server.support import (
    DATA_URL,
    LONG_TEXT,
    RECORDING,
    assert_same_speech,
    audio_of,
    decoded,
    error_of,
    serving,
    streamed,
)


def kinds(messages):
    return [message["type"] for message in messages if message["type"] != "audio"]


def test_a_sentence_is_spoken_before_the_text_ends(server, tts):
    pieces = ["H", "i! ", "Go", " on"]
    with server.session() as session:
        session.send("session.config", seed=1)
        for piece in pieces[:3]:
            session.send("input.text", text=piece)
        first = session.until("audio.done")
        session.say(pieces[3])
        rest = session.until("session.done")
    assert kinds(first + rest) == ["audio.start", "audio.done"] * 2 + ["session.done"]
    assert (first[0]["sentence_text"].strip(), first[0]["format"], first[0]["sample_rate"]) == ("Hi!", "pcm", 24000)
    assert (rest[0]["sentence_text"].strip(), rest[0]["sentence_index"]) == ("Go on", 1)
    assert rest[-1] == {"type": "session.done", "utterance_index": 0, "total_sentences": 2}
    assert_same_speech(audio_of(first + rest), streamed(tts, pieces))


def test_utterances_keep_their_order_and_each_its_own_settings(server, tts):
    with server.session() as session:
        session.send("session.config", seed=1, ref_audio=DATA_URL, instructions="Slowly")
        session.say("A")
        session.send("session.config", response_format="opus", sample_rate=48000)
        session.say("B")
        session.send("input.done")
        first, second, empty = (session.until("session.done") for _ in range(3))
    assert_same_speech(audio_of(first), streamed(tts, ["A"], tts.clone(RECORDING), instruction="Slowly"))
    assert decoded(audio_of(second))[1:] == (48000, "opus")
    assert empty == [{"type": "session.done", "utterance_index": 2, "total_sentences": 0}]


def test_cancel_drops_all_speech_and_keeps_the_connection(server, tts):
    with server.session() as session:
        session.send("session.config", seed=1)
        session.say(LONG_TEXT)
        session.send("input.text", text="And more")
        session.until("audio")
        session.send("input.cancel")
        assert "session.done" not in kinds(session.until("input.cancelled"))
        session.say("Hi.")
        after = session.until("session.done")
    assert after[0]["utterance_index"] == 2
    assert_same_speech(audio_of(after), streamed(tts, ["Hi."]))
    assert server.metric("cosyvoice_requests_total", outcome="cancelled") == 1


def test_cancel_does_not_wait_for_the_engine(server, held_workers):
    with server.session() as session:
        session.say("Hi.")
        server.wait_for_requests(1)
        session.send("input.cancel")
        assert session.receive() == {"type": "input.cancelled"}


def test_close_speaks_what_is_left(server):
    with server.session() as session:
        session.send("input.text", text="Hi")
        session.send("session.close")
        assert audio_of(session.until("session.done"))
        with pytest.raises(ConnectionClosed) as closed:
            session.receive()
    assert closed.value.rcvd.code == 1000


def test_hanging_up_stops_the_work(server):
    with server.session() as session:
        session.say(LONG_TEXT)
        session.until("audio")
    server.wait_until_idle()
    assert server.metric("cosyvoice_requests_total", outcome="cancelled") == 1


def test_bad_messages_are_answered_and_the_session_goes_on(server):
    with server.session() as session:
        for frame, param in [
            ("{", None),
            ("[]", None),
            (b"binary", None),
            ('{"type": "sing"}', None),
            ('{"type": "input.text"}', "text"),
            ('{"type": "session.config", "speed": 9}', "speed"),
            ('{"type": "session.config", "voice": "nobody"}', "voice"),
            ('{"type": "session.config", "sample_rate": 1}', "sample_rate"),
        ]:
            session.socket.send(frame)
            reply = session.receive()
            assert (reply["type"], reply["error"]["param"]) == ("error", param)
        session.send("session.config")
        session.say("A")
        assert audio_of(session.until("session.done"))


def test_a_failed_utterance_is_reported_and_the_next_is_spoken(server, break_engine, monkeypatch):
    with server.session() as session:
        break_engine(0)
        session.send("input.text", text="Hi! Go")
        error = session.receive()
        assert (error["utterance_index"], error["error"]["type"]) == (0, "server_error")
        assert "secret" not in error["error"]["message"]
        monkeypatch.undo()
        session.say(" on.")
        assert [message["type"] for message in session.until("session.done")] == ["session.done"]
        session.say("A")
        assert audio_of(session.until("session.done"))


def test_waiting_text_is_bounded(tts):
    with serving(tts, max_text_chars=10) as server, server.session() as session:
        session.send("input.text", text="x" * 11)
        assert session.receive()["error"]["code"] == "text_too_long"
        for _ in range(3):  # what has been spoken does not count
            session.say("A" + " " * 8)
            assert "error" not in kinds(session.until("session.done"))


def test_a_flood_of_flushes_is_refused(server, held_workers):
    with server.session() as session:
        for _ in range(65):
            session.say("A")
        assert session.receive()["error"]["code"] == "queue_full"


def test_a_pause_or_a_flush_has_the_text_spoken_and_the_utterance_goes_on(server):
    with server.session() as session:
        session.send("input.text", text="Hi.")
        heard = session.until("audio.done")
        session.send("input.done")
        session.until("session.done")
        session.send("session.config", max_buffer_delay_ms=1e6)
        session.send("input.text", text="A", flush=True)
        heard += session.until("audio.done")
        session.send("input.text", text="B")
        session.send("input.text", flush=True)
        heard += session.until("audio.done")
        session.send("input.done")
        assert session.receive() == {"type": "session.done", "utterance_index": 1, "total_sentences": 2}
    assert [message["sentence_text"] for message in heard if message["type"] == "audio.start"] == ["Hi.", "A", "B"]


@pytest.mark.parametrize("field", ["format", "response_format"])
def test_a_telephones_format_under_either_name(server, tts, field):
    with server.session() as session:
        session.send("session.config", seed=1, **{field: "mulaw"})
        session.say("A")
        messages = session.until("session.done")
    assert (messages[0]["format"], messages[0]["sample_rate"]) == ("mulaw", 8000)
    assert audio_of(messages) == b"".join(chunk.data for chunk in tts.stream(["A"], seed=1, format="mulaw"))


def test_pronunciations_and_volume_here_and_over_http(server, tts):
    fields, expected = {"pronunciations": {"Zed": "A"}, "volume": 0.5}, streamed(tts, "A.") / 2
    with server.session() as session:
        session.send("session.config", seed=1, **fields)
        session.say("Zed.")
        assert_same_speech(audio_of(session.until("session.done")), expected)
    assert_same_speech(server.speak("Zed.", **fields).content, expected)
    for wrong in ({"volume": 3}, {"pronunciations": {"a": "b" * 101}}, {"format": "mp3"}):
        assert [error_of(server.speak(**wrong), 400)["param"]] == [*wrong]


def test_a_client_that_follows_the_progress_never_overruns_the_limit(tts):
    async def listen(url):
        speaker = Speaker(url, None, None, None, 1, 1, None, False, False, None, 1, 1e6)
        return b"".join([piece async for piece in speaker.speak("A!" + " " * 100 + "B!", 24000)])

    with serving(tts, max_text_chars=7) as server:
        assert_same_speech(asyncio.run(listen(server.url)), streamed(tts, ["A! B!"]))
