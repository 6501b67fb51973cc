"""What an operator is told of each request, and how the server is set up."""

import json
import logging
import os
import time
from datetime import datetime
from importlib.metadata import version

import pytest

import cosyvoice
from cosyvoice.cli.main import main
from cosyvoice.server import process
from tests.server.support import DATA_URL, Client, serve_command, serving, wait_for
from tests.support.speech import before_each_batch

SECRET = "zebra"


@pytest.fixture
def server(tts):
    with serving(tts, request_log="json") as client:
        yield client


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "cosyvoice.requests")

    def read(count):
        def found():
            return [json.loads(one.message) for one in caplog.records if one.name == "cosyvoice.requests"]

        wait_for(lambda: len(found()) >= count)
        assert len(found()) == count and SECRET not in json.dumps(found())
        return found()

    return read


def test_each_request_has_a_line_and_is_counted_by_its_status(server, lines):
    server.get("/health")
    server.headers["x-request-id"] = "call-7"
    audio = server.speak("Z", voice="alloy").content
    del server.headers["x-request-id"]
    [line] = lines(1)
    assert datetime.fromisoformat(line["time"]).tzinfo and 0 < line["first_audio_ms"] <= line["total_ms"]
    assert [line[name] for name in ("id", "voice", "characters", "status")] == ["call-7", "alloy", 1, 200]
    assert line["audio_seconds"] == pytest.approx(len(audio) / 48000, abs=0.01)

    refused = server.speak(SECRET, voice=SECRET)
    assert [lines(2)[1][name] for name in ("id", "status", "voice")] == [refused.headers["x-request-id"], 400, None]
    server.get(f"/{SECRET}")
    assert [lines(3)[2][name] for name in ("route", "status")] == ["other", 404]
    server.delete(f"/v1/audio/voices/{SECRET}")
    assert lines(4)[3]["route"] == "/v1/audio/voices/{name}"
    server.speak(".", ref_audio=DATA_URL, voice=SECRET)
    assert lines(5)[4]["voice"] == "(recording)"
    counts = [server.metric("cosyvoice_responses_total", route="/v1/audio/speech", status=s) for s in ("200", "400")]
    assert counts == [2, 1]


def test_a_stream_that_is_left_or_breaks_is_no_200(server, lines, break_engine):
    with server.speaking() as reply:
        next(reply.iter_raw())
    assert lines(1)[0]["status"] == 499
    break_engine(1)
    with pytest.raises(Exception, match="incomplete"):
        server.speak("Hello there.")
    assert lines(2)[1]["status"] == 500


def test_gaps_are_the_servers_lateness_and_not_the_writers(server, tts, lines, monkeypatch):
    with server.session() as session:
        session.send("input.text", text=(pause := '<break time="40ms"/> '), flush=True)
        session.until("audio.done")
        time.sleep(0.2)
        session.say(pause)
        session.until("session.done")
    [line] = lines(1)
    assert [line[name] for name in ("utterance", "characters", "status", "gaps")] == [0, 2 * len(pause), 200, 0]
    assert line["audio_seconds"] == 0.06  # a pause leaves 20 ms to the lead of the word after it

    before_each_batch(tts, monkeypatch, lambda size: time.sleep(0.3))
    server.speak("Hi.", speed=4)
    line = lines(2)[1]
    assert line["gaps"] == server.metric("cosyvoice_underruns_total") > 0
    assert line["gap_ms"] == pytest.approx(1000 * server.metric("cosyvoice_underrun_seconds_total"), abs=1)


def test_the_version_and_the_runner(server, tts):
    assert cosyvoice.__version__ == version("cosyvoice-engine")
    assert server.metric("cosyvoice_build_info", version=cosyvoice.__version__, runner=tts.status().backend) == 1


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({"api_key": "a"}, [401, 200, 401]),
        ({"api_key": "a", "metrics_key": "m"}, [401, 200, 200]),
        ({"metrics_key": "m"}, [401, 401, 200]),
        ({"api_key": "a", "open_metrics": True}, [200, 200, 200]),
    ],
)
def test_metrics_have_a_key_of_their_own_or_none(tts, settings, statuses):
    with serving(tts, **settings) as server:

        def status(path, key):
            return server.get(path, headers={"Authorization": f"Bearer {key}"}).status_code

        assert [status("/metrics", key) for key in "xam"] == statuses
        assert status("/v1/models", "m") == (401 if server.key else 200)


@pytest.fixture
def started(monkeypatch, capsys):
    """What `serve` would run with."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*flags, **variables):
        given = []
        monkeypatch.setattr(process, "serve", lambda load, *rest, verbose: given.extend([load.args[0], *rest]))
        for name, value in variables.items():
            monkeypatch.setenv(f"COSYVOICE_{name}", value)
        return given if main(["serve", *flags]) == 0 else capsys.readouterr().err

    return run


def test_every_flag_has_a_variable_and_overrides_it(started):
    variables = {"MODEL": "demo", "VLLM": "0", "OPTIONS": '{"flow_steps": 2}', "HOST": "::1", "PORT": "81"}
    variables |= {"ALIAS": "a=b, c=d", "OPEN_METRICS": "true", "MAX_UPLOAD_MB": "1.5", "DRAIN_SECONDS": ""}
    args, settings, *address = started(**variables)
    assert (args.model, args.vllm, args.options, address) == ("demo", False, {"flow_steps": 2}, ["::1", 81])
    assert (settings.aliases, settings.open_metrics) == ({"a": "b", "c": "d"}, True)
    assert (settings.max_upload_mb, settings.drain_seconds) == (1.5, 30)
    args, settings, *address = started("--host", "127.0.0.1", "--alias", "e=f", "--vllm", PORT="tcp://127.0.0.1:80")
    assert (args.vllm, settings.aliases, address) == (True, {"e": "f"}, ["127.0.0.1", 8000])


@pytest.mark.parametrize(
    ("name", "value", "told"),
    [
        ("PORT", "x", "COSYVOICE_PORT"),
        ("ALLOW_OPEN", "maybe", "1 or 0"),
        ("REQUEST_LOG", "xml", "text, json"),
        ("API_KEY", "", "API key"),
        ("METRICS_KEY", "", "metrics key"),
    ],
)
def test_a_variable_that_cannot_be_used(started, name, value, told):
    assert told in started(**{name: value})


@pytest.mark.slow
def test_the_command_logs_each_request_by_default(tmp_path):
    variables = os.environ | {"COSYVOICE_MODEL": "demo", "COSYVOICE_API_KEY": "sesame"}
    with serve_command(log := tmp_path / "log", env=variables) as (_, url):
        with Client(url, "sesame") as server, Client(url) as stranger:
            server.speak(f"Hi, {SECRET}.")
            stranger.speak()
        wait_for(lambda: "status=401" in log.read_text())
    [spoken, refused] = [line for line in log.read_text().splitlines() if "route=/v1/audio/speech " in line]
    assert all(f"{name}=" in spoken for name in ("time", "id", "first_audio_ms", "audio_seconds", "gaps"))
    assert 'voice="default" characters=10' in spoken and "voice" not in refused and SECRET not in log.read_text()
