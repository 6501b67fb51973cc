"""Disconnects, failures, health, metrics, and the life of the process."""

import json
import os
import signal
import socket
from http.client import HTTPConnection

import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from cosyvoice import CosyVoice2, EngineError, InputError
from cosyvoice.server import gate
from cosyvoice.server.process import bind, serve
from cosyvoice.server.settings import Settings
from tests.server.support import (
    DATA_URL,
    LONG_TEXT,
    PATIENCE,
    SPEECH,
    VOICES,
    Client,
    audio_of,
    error_of,
    serve_command,
    serving,
    wait_for,
)


def test_a_disconnect_in_mid_stream_stops_the_work(server):
    with server.speaking() as reply:
        next(reply.iter_raw())
    server.wait_until_idle()
    assert server.metric("cosyvoice_requests_total", outcome="cancelled") == 1


def test_a_disconnect_before_any_audio_stops_the_work(server, held_workers):
    connection = HTTPConnection("127.0.0.1", server.base_url.port)
    connection.request("POST", SPEECH, json.dumps({"input": "Hi."}), {"Content-Type": "application/json"})
    server.wait_for_requests(1)
    connection.close()
    wait_for(lambda: server.metric("cosyvoice_requests_total", outcome="cancelled") == 1)
    held_workers.set()
    server.wait_until_idle()
    assert server.metric("cosyvoice_audio_seconds_total") == 0


def test_a_client_that_stops_reading_loses_its_place(server, monkeypatch):
    monkeypatch.setattr(gate, "STALLED_READER_SECONDS", 0.1)
    with server.speaking(sample_rate=96000, speed=0.25):
        wait_for(lambda: server.metric("cosyvoice_requests_total", outcome="cancelled") == 1)


@pytest.mark.parametrize("format", ["pcm", "wav"])
def test_a_failure_before_any_audio_gets_a_status(server, break_engine, caplog, format):
    break_engine(0)
    error = error_of(server.speak(response_format=format), 500)
    assert "secret" not in error["message"] and "/srv/secret" in caplog.text
    assert server.get("/health").status_code == 200


def test_a_failure_in_mid_stream_cannot_pass_for_the_end(server, break_engine):
    break_engine(1)
    with pytest.raises(httpx.RemoteProtocolError):
        server.speak("Hello there.")
    events = []
    with server.speaking("Hello there.", stream_format="sse") as reply, pytest.raises(httpx.RemoteProtocolError):
        events += filter(None, reply.iter_lines())
    assert [json.loads(event[6:])["type"] for event in events] == ["speech.audio.delta", "error"]
    assert server.metric("cosyvoice_requests_total", outcome="failed") == 2


def test_health_follows_the_engine(small_model):
    with CosyVoice2(small_model) as tts, serving(tts) as server:
        assert server.get("/health").status_code == server.get("/ready").status_code == 200
        tts._engine.parts.lm.ready = False  # as while vLLM restarts
        assert server.get("/health").status_code == 200
        assert error_of(server.get("/ready"), 503)["code"] == "engine_restarting"
        tts.close()
        for reply in (server.get("/health"), server.get("/ready"), server.speak()):
            assert error_of(reply, 503)["code"] == "engine_stopped"
        assert server.get("/metrics").status_code == 200


def test_metrics(server, tts):
    seconds = len(server.speak().content) / 48000
    assert server.metric("cosyvoice_audio_seconds_total") == pytest.approx(seconds)
    for name in ("first_audio_seconds_count", "real_time_factor_count", "requests_total"):
        assert server.metric(f"cosyvoice_{name}") == 1
    whole = server.metric("cosyvoice_real_time_factor_sum") * seconds
    assert 0 < server.metric("cosyvoice_first_audio_seconds_sum") < whole
    assert server.metric("cosyvoice_batch_size_count") > 0
    assert server.metric("cosyvoice_state_budget_bytes") == tts.status().state_budget_bytes
    with server.speaking():
        wait_for(lambda: server.metric("cosyvoice_state_bytes") > 0)
        assert server.metric("cosyvoice_open_requests") == server.metric("cosyvoice_connections") == 1


def test_the_queue_is_in_the_metrics(server, held_workers):
    with server.session() as first, server.session() as second:
        first.say("Hi.")
        second.send("session.config", ref_audio=DATA_URL)  # a new voice is a job of its own
        second.say("Hi.")
        wait_for(lambda: server.metric("cosyvoice_queued_jobs") > 0)


def test_sigterm_lets_speech_finish_and_refuses_more(endless_model, tmp_path):
    flags = ["--model", endless_model, "--options", '{"flow_steps": 1}', "--drain-seconds", 600]
    environment = {**os.environ, "COSYVOICE_API_KEY": "sesame"}
    with (
        serve_command(tmp_path / "log", *flags, env=environment) as (process, url),
        Client(url, "sesame") as server,
        server.session() as idle,
        server.session() as busy,
    ):
        listening = [each.laddr.ip for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
        assert listening == ["127.0.0.1"]
        error_of(server.get("/metrics", headers={"Authorization": ""}), 401)
        busy.send("input.text", text="Hi! Hi")
        busy.until("audio.done")
        with server.speaking("Hello there, all of you.") as reply:
            process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.get("/ready").status_code == 503)
            assert reply.read()  # raises if it was cut off
        assert server.get("/health").status_code == 200
        assert error_of(server.speak(), 503)["code"] == "shutting_down"
        busy.say(" all.")
        assert audio_of(busy.until("session.done"))
        for session in (idle, busy):
            with pytest.raises(ConnectionClosed) as closed:
                session.receive()
            assert closed.value.rcvd.code == 1012
        assert process.wait(PATIENCE) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_the_drain_has_an_end(endless_model, tmp_path):
    with serve_command(tmp_path / "log", "--model", endless_model, "--drain-seconds", 0.1) as (process, url):
        with Client(url) as server, server.speaking(LONG_TEXT) as reply:
            process.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.RemoteProtocolError):
                reply.read()
        assert process.wait(PATIENCE) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_the_port_refuses_connections_while_the_model_loads():
    with bind("127.0.0.1", 0) as listener, pytest.raises(ConnectionRefusedError):
        socket.create_connection(listener.getsockname())


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_no_key_and_no_flag_no_address_beyond_loopback(host):
    with pytest.raises(InputError, match=r"COSYVOICE_API_KEY.*--allow-open"):
        serve(lambda: pytest.fail("The model was loaded."), Settings(), host, 0, verbose=False)


@pytest.mark.parametrize("settings", [{"api_key": "sesame"}, {"allow_open": True}])
def test_either_is_enough(settings):
    with pytest.raises(ZeroDivisionError):  # it has gone on to load the model, and has not listened yet
        serve(lambda: 1 / 0, Settings(**settings), "0.0.0.0", 0, verbose=False)


def test_the_log_quotes_no_request(endless_model, tmp_path):
    flags = ["--model", endless_model, "--options", '{"flow_steps": 1}']
    with serve_command(log := tmp_path / "log", *flags, verbose=True) as (_, url), Client(url) as server:
        cut = server.speak('Zebra<break time="zebra"/>')
        error_of(server.speak(["zebra"]), 400)
        error_of(server.get("/inference_sft?tts_text=zebra"), 400)
        error_of(server.post(SPEECH, content='{"zebra', headers={"Content-Type": "application/json"}), 400)
    assert "zebra" not in log.read_text().lower() and "/inference_sft" in log.read_text()
    assert f"{cut.headers['x-request-id']} had a segment cut at the length limit" in log.read_text()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_nor_does_a_traceback(tts, monkeypatch, caplog, capfd, is_wrapped):
    def look_up(*arguments, **_):
        try:
            return {}[text]
        except KeyError as error:
            if is_wrapped:
                raise EngineError(f"It failed: {error}") from error
            raise

    text = "zebra"
    monkeypatch.setattr(tts, "astream", look_up)
    monkeypatch.setattr(tts.voices, "list", look_up)  # whose route foresees no failure
    with serving(tts) as server, server.session() as session:
        error_of(server.speak(text), 500)
        error_of(server.get(VOICES), 500)
        session.say(text)
        assert session.receive()["error"]["code"] == "internal_error"
    logged = caplog.text + capfd.readouterr().err
    assert text not in logged and logged.count("KeyError") == 3 and "in look_up" in logged


def test_a_port_in_use_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Cannot listen"):
        serve(lambda: pytest.fail("The model was loaded."), Settings(), *taken.getsockname(), verbose=False)


@pytest.mark.parametrize(
    "settings",
    [{"api_key": ""}, {"allow_origins": ["https://a.example/"]}, {"max_connections": 0}, {"drain_seconds": -1}],
)
def test_bad_settings(settings):
    with pytest.raises(InputError):
        Settings(**settings)
