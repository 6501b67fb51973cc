"""No one client holds up the rest, or spoils the server for them; and a broken reply never looks whole."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed
from websockets.uri import parse_uri

from cosyvoice.server import gate
from cosyvoice.server.app import create_app
from cosyvoice.server.service import Service
from cosyvoice.server.settings import Settings
from tests.server.support import (
    DATA_URL,
    LONG_TEXT,
    PATIENCE,
    RECORDING,
    SPEECH,
    VOICES,
    assert_same_speech,
    audio_of,
    error_of,
    serving,
    streamed,
    wait_for,
)

MUCH_AUDIO = {"sample_rate": 96000, "speed": 0.25, "response_format": "pcm"}


def connected(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", server.base_url.port))
    return connection


def post(server, version="1.1", **fields):
    connection, body = connected(server), json.dumps(fields)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection.sendall(f"POST {SPEECH} HTTP/{version}\r\n{headers}\r\n\r\n{body}".encode())
    return connection


def rest_of(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@contextmanager
def unread_session(server, *messages):
    """A WebSocket that reads nothing, pings included, until the function given is called for all its frames."""
    protocol = ClientProtocol(parse_uri(f"ws://localhost{SPEECH}/stream"), max_size=None)
    with connected(server) as connection:
        protocol.send_request(protocol.connect())
        connection.sendall(b"".join(protocol.data_to_send()))
        while not protocol.events_received():
            protocol.receive_data(connection.recv(1))
        for message in messages:
            protocol.send_text(json.dumps(message).encode())
        connection.sendall(b"".join(protocol.data_to_send()))

        def close_code():
            while not protocol.close_rcvd:
                data = connection.recv(1 << 16)
                assert data, "it closed without a frame"
                protocol.receive_data(data)
            return protocol.close_rcvd.code

        yield close_code


def unread_speech(server, via):
    if via == "http":
        return post(server, input=LONG_TEXT, **MUCH_AUDIO)
    return unread_session(server, {"type": "session.config", **MUCH_AUDIO}, {"type": "input.text", "text": LONG_TEXT})


@pytest.mark.parametrize("start", ["", "Go", "A! Go"])
def test_sessions_with_nothing_to_speak_hold_no_place(server, tts, start):
    with ExitStack() as held:
        for _ in range(tts.max_requests + 1):
            session = held.enter_context(server.session())
            session.send("session.config", seed=1)
            session.send("input.text", text=start)
            spoken = session.until("audio.done") if "!" in start else []
            session.send("nonsense")  # its answer shows that the text has been taken
            spoken += session.until("error")
            server.wait_for_requests(0)
        assert server.speak("A").status_code == 200
        session.say(" on.")
        assert_same_speech(audio_of(spoken + session.until("session.done")), streamed(tts, [start, " on."]))


def test_the_longest_idle_session_gives_way_when_the_server_is_full(tts, monkeypatch):
    with serving(tts, max_connections=2) as server, server.session() as older, server.session() as newer:
        newer.say("A")
        newer.until("session.done")
        monkeypatch.setattr(gate, "CROWDED_SECONDS", 0)
        error_of(server.get(VOICES), 429)
        with pytest.raises(ConnectionClosed) as closed:
            older.receive()
        assert closed.value.rcvd.code == 1013
        wait_for(lambda: server.metric("cosyvoice_connections") == 1)
        assert server.get(VOICES).status_code == 200
        newer.say("A")
        assert audio_of(newer.until("session.done"))


def test_a_session_that_waits_for_its_speech_does_not(tts, held_workers, monkeypatch):
    monkeypatch.setattr(gate, "CROWDED_SECONDS", 0.2)
    with serving(tts, max_connections=1) as server, server.session() as session:
        session.say("A")
        server.wait_for_requests(1)
        with pytest.raises(TimeoutError):
            session.socket.recv(0.3)
        error_of(server.get(VOICES), 429)
        held_workers.set()
        assert audio_of(session.until("session.done"))


def test_a_reader_that_answers_no_ping_is_still_served(tts, monkeypatch):
    config = uvicorn.Config
    hurried = {"ws_ping_interval": 0.001, "ws_ping_timeout": 0.001}
    monkeypatch.setattr(uvicorn, "Config", lambda app, **options: config(app, **hurried | options))
    messages = {"type": "input.text", "text": "Hi."}, {"type": "session.close"}
    with serving(tts) as server, unread_session(server, *messages) as close_code:
        wait_for(lambda: server.metric("cosyvoice_requests_total"))
        assert close_code() == 1000


def test_a_session_that_never_reads_loses_its_place_and_its_connection(server, monkeypatch):
    monkeypatch.setattr(gate, "STALLED_READER_SECONDS", 0.2)
    with unread_speech(server, "websocket") as close_code:
        wait_for(lambda: server.metric("cosyvoice_requests_total", outcome="cancelled") == 1)
        server.wait_until_idle()
        with pytest.raises(ConnectionResetError):
            close_code()


@pytest.mark.parametrize("via", ["http", "websocket"])
def test_a_stalled_reader_gives_way_when_the_engine_is_full(server, tts, monkeypatch, via):
    monkeypatch.setattr(gate, "CROWDED_SECONDS", 0)
    with ExitStack() as held:
        for _ in range(tts.max_requests - 1):
            held.enter_context(tts._engine.admitted_call())
        held.enter_context(unread_speech(server, via))
        wait_for(lambda: server.metric("cosyvoice_audio_seconds_total"))
        wait_for(lambda: server.speak("A").status_code == 200)
        assert server.metric("cosyvoice_requests_total", outcome="cancelled") == 1


def test_a_connection_that_never_finishes_its_headers_is_closed(server, monkeypatch):
    monkeypatch.setattr(gate, "STALLED_READER_SECONDS", 0.2)
    with connected(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHo")
        assert rest_of(connection) == b""


@pytest.mark.filterwarnings("ignore:The transcript is too long")
@pytest.mark.parametrize("letter", ["x", "好"])
def test_no_one_can_save_a_default_voice_that_cannot_speak(server, letter):
    assert error_of(server.upload("default", ref_text=letter * 4096), 400)["param"] == "ref_text"
    assert server.speak("A").status_code == 200


def test_json_of_very_many_values_is_refused_unparsed(server, monkeypatch):
    body = '{"input": "A", "type": "input.done", "unknown": [' + "[]," * 4_000_000 + "0]}"
    with monkeypatch.context() as patch, server.session() as session:
        patch.setattr(json, "loads", None)
        reply = server.post(SPEECH, content=body, headers={"Content-Type": "application/json"})
        session.socket.send(body)
        assert "too many values" in session.socket.recv(PATIENCE)
    assert "too many values" in error_of(reply, 400)["message"]
    commas = "," * 4096
    assert server.speak(commas, instructions=commas[:99], model=commas * 2, embedding=[0.5] * 2048).status_code == 200


def test_so_is_a_form_that_is_larger_than_its_texts_could_be(server):
    fields = {"tts_text": "\U0001f600" * 4096, "spk_id": "preset"}
    assert server.post("/inference_sft", data=fields).status_code == 200
    assert error_of(server.post("/inference_sft", data=fields | {"unknown": "%" * 100_000}), 413)["param"] is None


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "9" * 4000, '"\\ud800"', "NaN"], ids=len)
def test_odd_json_is_the_clients_fault(server, value):
    with server.session() as session:
        for field in ("seed", "speed", "voice", "language", "ref_audio"):
            body = f'{{"input": "A", "type": "session.config", "{field}": {value}}}'
            error_of(server.post(SPEECH, content=body, headers={"Content-Type": "application/json"}), 400)
            session.socket.send(body)
            assert session.receive()["error"]["type"] == "invalid_request_error"


def test_over_http_1_0_a_failure_is_a_reset(server, break_engine):
    with post(server, "1.0", input="Hello there.", response_format="pcm", seed=1) as connection:
        assert rest_of(connection).partition(b"\r\n\r\n")[2] == server.speak("Hello there.").content
    break_engine(1)
    with post(server, "1.0", input="Hello there.") as connection, pytest.raises(ConnectionResetError):
        rest_of(connection)


def test_and_so_is_a_server_that_stops(tts):
    with serving(tts, drain_seconds=0) as server:
        connection = post(server, "1.0", input=LONG_TEXT, response_format="pcm")
        assert connection.recv(12).endswith(b"200")
    with connection, pytest.raises(ConnectionResetError):
        rest_of(connection)


async def asked_directly(app, send, version="1.1", **fields):
    """As another ASGI server would, such as Ray's proxy, whose sockets the application cannot reach."""
    body = asyncio.Queue()
    body.put_nowait({"type": "http.request", "body": json.dumps({"response_format": "pcm", **fields}).encode()})
    scope = {"type": "http", "http_version": version, "method": "POST", "path": SPEECH, "query_string": b""}
    await app({**scope, "headers": [(b"content-type", b"application/json")]}, body.get, send)


def test_where_there_can_be_no_reset_http_1_0_gets_a_length_or_an_error(tts, break_engine):
    def reply():
        sent = asyncio.Queue()
        asyncio.run(asked_directly(create_app(Service(tts, Settings())), sent.put, "1.0", input="Hello there."))
        start, *rest = (sent.get_nowait() for _ in range(sent.qsize()))
        return start["status"], dict(start["headers"]), b"".join(message.get("body", b"") for message in rest)

    status, headers, body = reply()
    assert (status, int(headers[b"content-length"])) == (200, len(body)) and body
    break_engine(1)
    assert reply()[0] == 500


@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_long_pauses_take_turns_with_all_else_on_the_loop(tts, stream_format):
    """However many clients ask for them, one turn of the loop sends no more than a few seconds."""
    turns, fields = [0], {"input": '<break time="10s"/>' * 3, "sample_rate": 96000, "stream_format": stream_format}

    async def send(message):
        turns[-1] += len(message.get("body", b""))

    async def count_turns():
        app = create_app(Service(tts, Settings()))
        clients = asyncio.gather(*(asked_directly(app, send, **fields) for _ in range(4)))
        while not clients.done():
            await asyncio.sleep(0)
            turns.extend([0] * bool(turns[-1]))
        await clients

    asyncio.run(count_turns())
    assert sum(turns) > 4 * 29 * 96000 * 2 and max(turns) < 1 << 20


def test_no_frame_is_too_large_for_a_client_with_default_settings(server):
    with server.session() as session:
        session.send("session.config", sample_rate=96000)
        session.say('A<break time="10s"/>')
        sizes = [len(message.get("bytes", b"")) for message in session.until("session.done")]
    assert max(sizes) < 1 << 20 < sum(sizes)


@pytest.fixture
def held_listener(server, tts, monkeypatch):
    """No transcription ends until this is set. It counts those that have begun."""
    released, clone = threading.Event(), tts.clone
    released.begun = 0

    def slow_clone(audio, transcript=None, *, transcribe=False):
        if transcribe:
            released.begun += 1
            released.wait()
        return clone(audio, transcript)

    monkeypatch.setattr(tts, "clone", slow_clone)
    yield released
    released.set()


def test_transcriptions_hold_up_no_plain_clone(server, held_listener):
    with ExitStack() as held:
        for _ in range(6):
            held.enter_context(post(server, input=".", ref_audio=DATA_URL, transcribe=True))
        wait_for(lambda: held_listener.begun >= 2)
        assert server.speak("A", ref_audio=DATA_URL).content


def test_a_cancel_waits_for_no_recording_and_later_text_does(server, tts, held_listener):
    with server.session() as session:
        session.say(LONG_TEXT)
        session.until("audio")
        for _ in range(10):
            session.send("session.config", ref_audio=DATA_URL, transcribe=True, seed=1)
        session.say("Dropped.")
        session.send("input.cancel")
        session.until("input.cancelled")
        session.say("A")
        held_listener.set()
        audio = audio_of(session.until("session.done"))
    assert_same_speech(audio, streamed(tts, ["A"], tts.clone(RECORDING)))


def test_a_name_that_grows_when_it_is_normalised(server):
    assert error_of(server.upload("\u0958" * 66), 400)["param"] == "name"
    error_of(server.speak(voice="\u0958" * 66), 400)
    assert server.upload("\u0958" * 33).status_code == 200


def test_of_many_who_add_or_delete_one_name_one_wins(server):
    server.upload("warm")  # so that all get to saving at once
    with ThreadPoolExecutor(8) as clients:
        assert sorted(reply.status_code for reply in clients.map(server.upload, ["me"] * 8)) == [200] + [409] * 7
        deleted = clients.map(server.delete, [f"{VOICES}/me"] * 8)
        assert sorted(reply.status_code for reply in deleted) == [200] + [404] * 7


@pytest.mark.parametrize("path", ["/health", "/ready", "/", "/static/page.js"])
def test_head(server, path):
    assert server.head(path).status_code == 200


def test_a_message_that_is_too_large_gets_its_close_frame(server):
    with unread_session(server, {"type": "input.text", "text": "x" * (14 << 20)}) as close_code:
        assert close_code() == 1009
    server.wait_until_idle()
