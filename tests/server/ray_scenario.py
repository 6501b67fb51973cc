"""Replicas behind Ray Serve's proxy. test_ray.py runs this where loopback is the only network."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from http.client import HTTPResponse

import psutil
import pytest
import ray
from ray import serve
from websockets.exceptions import InvalidStatus

from cosyvoice.server.ray_serve import build_app
from tests.server.support import LONG_TEXT, SPEECH, VOICES, Client, audio_of, error_of, metric_in, wait_for
from tests.support.isolation import blocked_attempts

PORT = 8000  # the namespace has ports of its own
PUBLIC = "192.0.2.1"  # given to its loopback device, to stand for a node's address on a network


def running_replicas():
    return serve.status().applications["default"].deployments["CosyVoice"].replica_states.get("RUNNING", 0)


def completed_by_replica(server):
    """A scrape reaches either replica, so they are told apart by when they started."""
    found = {}

    def has_both():
        text = server.get("/metrics").text
        started = metric_in(text, "process_start_time_seconds")
        found[started] = metric_in(text, "cosyvoice_requests_total", outcome="completed")
        return len(found) == 2

    wait_for(has_both)
    return found


def check_that_no_key_means_this_machine_only():
    subprocess.run(["ip", "address", "add", PUBLIC, "dev", "lo"], check=True)
    with Client(f"http://127.0.0.1:{PORT}") as local, Client(f"http://{PUBLIC}:{PORT}") as remote:
        assert local.get(VOICES).status_code == 200
        assert error_of(remote.delete(f"{VOICES}/me"), 403)["code"] == "local_only"
        with pytest.raises(InvalidStatus), remote.session():
            pass


def check_that_http_1_0_is_told_the_length(server):
    body = json.dumps({"input": "A", "response_format": "pcm"})
    headers = {**server.key_header, "Content-Type": "application/json", "Content-Length": len(body)}
    lines = [f"POST {SPEECH} HTTP/1.0", *(f"{name}: {value}" for name, value in headers.items()), "", body]
    with socket.create_connection(("127.0.0.1", PORT)) as connection, HTTPResponse(connection) as reply:
        connection.sendall("\r\n".join(lines).encode())
        reply.begin()
        assert (reply.status, int(reply.headers["content-length"])) == (200, len(reply.read()))


def check_guards(server):
    with Client(server.url) as stranger:
        error_of(stranger.speak(), 401)
        assert stranger.get("/").status_code == stranger.get("/static/page.js").status_code == 200
        with pytest.raises(InvalidStatus), stranger.session():
            pass
    error_of(server.speak(voice="nobody"), 400)


def check_streaming_and_cancellation(server):
    with server.speaking() as reply:
        pieces = reply.iter_raw()
        assert next(pieces)
        assert server.metric("cosyvoice_open_requests") == 1
    server.wait_until_idle()
    with server.session() as session:
        session.say(LONG_TEXT)
        session.until("audio")
        session.send("input.cancel")
        session.until("input.cancelled")
        session.say("A")
        assert audio_of(session.until("session.done"))
        session.say(LONG_TEXT)
        session.until("audio")
    server.wait_until_idle()
    assert server.metric("cosyvoice_requests_total", outcome="cancelled") == 3


def check_that_load_adds_a_replica(server):
    assert running_replicas() == 1
    with ExitStack() as held:
        for _ in range(6):
            held.enter_context(server.session())
        wait_for(lambda: running_replicas() == 2)


def check_that_both_speak_an_uploaded_voice(server):
    before = completed_by_replica(server)
    assert server.upload("me").status_code == 200

    def both_have_spoken():
        assert server.speak("A", voice="me").status_code == 200
        return all(count > before[replica] for replica, count in completed_by_replica(server).items())

    wait_for(both_have_spoken)


def check_the_loss_of_a_replica(server):
    titles = {each.pid: " ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"])}
    victim, _ = (pid for pid, title in titles.items() if title.startswith("ray::ServeReplica"))
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(victim))
    for _ in range(10):
        reply = server.speak("A", voice="me")
        assert reply.status_code == 200 and reply.content, reply.text


def main(model, voices):
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20)
    serve.start(http_options={"host": "0.0.0.0", "port": PORT})  # as a config file does by default
    options = {"voices_dir": voices, "flow_steps": 1}
    fleet = {"num_gpus": 0, "max_replicas": 2, "target_ongoing_requests": 3}
    serve.run(build_app({"model": model, "options": options, **fleet}))
    check_that_no_key_means_this_machine_only()
    serve.delete("default")
    serve.run(build_app({"model": model, "options": options, "api_key": "sesame", **fleet}))
    with Client(f"http://127.0.0.1:{PORT}", "sesame") as server:
        for check in (
            check_guards,
            check_streaming_and_cancellation,
            check_that_http_1_0_is_told_the_length,
            check_that_load_adds_a_replica,
            check_that_both_speak_an_uploaded_voice,
            check_the_loss_of_a_replica,
        ):
            print(check.__name__, flush=True)
            check(server)
    assert blocked_attempts() == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
