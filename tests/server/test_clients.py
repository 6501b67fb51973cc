"""What other servers' clients send and expect."""

import io
import json
import re
import socket
import wave

import pytest
import soundfile

from cosyvoice.audio.encode import FORMATS
from tests.server.support import (
    DATA_URL,
    LONG_TEXT,
    RECORDING,
    SPEECH,
    TRANSCRIPT,
    VOICES,
    assert_same_speech,
    audio_of,
    decoded,
    error_of,
    serving,
    streamed,
    wait_for,
)

ID = "x-request-id"


@pytest.mark.parametrize("format", FORMATS)
def test_a_finished_file_states_its_length(server, tts, format):
    reply, expected = server.speak(response_format=format, stream=False, sample_rate=24000), streamed(tts)
    assert int(reply.headers["content-length"]) == len(reply.content) and "transfer-encoding" not in reply.headers
    assert reply.headers["x-speech-finish-reason"] == "length"  # these weights never stop by themselves
    if format in ("wav", "flac"):
        assert_same_speech(soundfile.read(io.BytesIO(reply.content), dtype="int16")[0].tobytes(), expected)
    if format == "wav":
        with wave.open(io.BytesIO(reply.content)) as file:
            assert file.getnframes() == len(expected)
    if width := {"pcm": 2, "mulaw": 1, "alaw": 1}.get(format):
        assert len(reply.content) == width * len(expected)
    else:
        samples, rate, _ = decoded(reply.content)
        assert len(samples) / rate == pytest.approx(len(expected) / 24000, abs=0.1)


def test_a_file_that_fails_late_is_an_error_and_one_of_nothing_is_empty(server, break_engine):
    assert soundfile.info(io.BytesIO(server.speak("...", response_format="wav", stream=False).content)).frames == 0
    headers = server.speak("...", stream=False).headers
    assert (headers["content-length"], headers["x-speech-finish-reason"]) == ("0", "stop")
    break_engine(1)
    assert error_of(server.speak("Hello there.", stream=False), 500)["code"] == "internal_error"


def test_leaving_before_the_file_is_finished_stops_the_work(server):
    with socket.create_connection(("127.0.0.1", server.base_url.port)) as connection:
        body = json.dumps({"input": LONG_TEXT, "stream": False})
        head = f"POST {SPEECH} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: server.metric("cosyvoice_audio_seconds_total"))
    server.wait_until_idle()
    assert server.metric("cosyvoice_requests_total", outcome="cancelled") == 1


def test_every_reply_has_an_id_and_the_log_gives_a_failures(tts, break_engine, monkeypatch, caplog):
    with serving(tts, api_key="sesame") as server:
        replies = [
            server.speak(),
            server.speak(""),
            server.get("/none"),
            server.get(VOICES, headers={"Authorization": ""}),
        ]
        replies.append(server.get("/health", headers={ID: "not usable"}))
        with server.session() as session:
            replies.append(session.socket.response)
        assert server.get("/health", headers={ID: "mine-1"}).headers[ID] == "mine-1"
        break_engine(0)
        monkeypatch.setattr(tts.voices, "list", lambda: 1 / 0)
        failures = [server.speak(), server.get(VOICES)]
    ids = [reply.headers[ID] for reply in replies + failures]
    assert all(re.fullmatch("[0-9a-f]{32}", one) for one in ids) and len(set(ids)) == len(ids)
    assert [(reply.status_code, reply.headers[ID] in caplog.text) for reply in failures] == [(500, True)] * 2


def test_references_and_a_nested_session_choose_the_voice(server, tts):
    expected = streamed(tts, voice=tts.clone(RECORDING, TRANSCRIPT))
    references = [{"audio_path": DATA_URL, "text": TRANSCRIPT}]
    assert_same_speech(server.speak(references=references, speaker="").content, expected)
    with server.session() as session:
        session.send("session.config", session={"references": references, "seed": 1, "voice": None})
        assert session.receive() == {"type": "session.configured"}
        session.say("Hi.")
        assert_same_speech(audio_of(session.until("session.done")), expected)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"references": [{"audio_path": "me.wav", "text": "Hi."}]}, "references"),
        ({"references": [{"audio_path": DATA_URL}] * 2}, "references"),
        ({"references": "me"}, "references"),
        ({"references": [{"audio_path": DATA_URL}], "ref_audio": "data:audio/wav;base64,AAAA"}, "references"),
        ({"session": {"voice": "nobody"}}, "voice"),
        ({"session": {"voice": "preset"}, "voice": "default"}, "session"),
        ({"speaker": "nobody"}, "voice"),
        ({"speaker": "preset", "voice": "alloy"}, "speaker"),
        ({"ref_audio": "data:audio/wav;base64,AAAA"}, "ref_audio"),
        ({"speaker_id": 0}, "speaker_id"),
        ({"voice": "nobody"}, "voice"),
        ({"voice": "preset", "speed": 9}, "speed"),
    ],
)
def test_a_voice_that_is_not_honoured_is_refused_and_no_other_speaks(server, fields, param):
    assert error_of(server.speak(**fields), 400)["param"] == param
    with server.session() as session:
        session.send("session.config", voice="preset")
        session.send("session.config", **fields)
        session.say("Hi.")
        refusal, unspoken, _ = session.until("session.done")
        assert (refusal["error"]["param"], refusal["message"]) == (param, refusal["error"]["message"])
        assert (unspoken["error"]["code"], unspoken["utterance_index"]) == ("config_refused", 0)
        session.send("session.config")
        session.say("Hi.")
        assert audio_of(session.until("session.done"))


def test_a_voice_beside_a_piece_of_text_is_refused(server):
    with server.session() as session:
        session.send("input.text", text="Hi.", voice="anna")
        session.send("input.done")
        refusal, done = session.until("session.done")
    assert (refusal["error"]["param"], done["total_sentences"]) == ("voice", 0)


def test_interleaved_speech_starts_within_a_sentence(server, tts):
    pieces = ["The next train leaves from ", "here."]
    with server.session() as session:
        session.send("session.config", interleave=True, seed=1)
        session.send("input.text", text=pieces[0])
        early = session.until("audio")
        session.say(pieces[1])
        audio = audio_of(early + session.until("session.done"))
    assert_same_speech(audio, streamed(tts, iter(pieces), interleave=True))


def test_only_a_saved_voice_is_said_to_be_deletable(server):
    server.upload("mine")
    told = {name: "delete it" in error_of(server.upload(name), 409)["message"] for name in ("mine", "preset")}
    assert told == {"mine": True, "preset": False}
