"""The key, origins, limits, and what a request can make the server touch or reveal."""

import asyncio
import re
import select
import socket
from contextlib import ExitStack, closing
from dataclasses import replace
from http.client import HTTPConnection

import pytest
from websockets.exceptions import InvalidStatus

from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from cosyvoice.server import gate
from tests.server.support import (
    DATA_URL,
    PATIENCE,
    RECORDING,
    SPEECH,
    VOICES,
    Client,
    error_of,
    serving,
    without_sockets,
)

FOREIGN = "https://elsewhere.example"


def refusal_of_session(client, **options):
    with pytest.raises(InvalidStatus) as caught, client.session(**options):
        pass
    return caught.value.response


def unfinished_post(server, headers):
    connection = HTTPConnection("127.0.0.1", server.base_url.port, timeout=PATIENCE)
    connection.putrequest("POST", SPEECH)
    for name, value in {"Content-Type": "application/json", **headers}.items():
        connection.putheader(name, value)
    connection.endheaders()
    return closing(connection)


def test_the_key_covers_every_route_but_health_and_the_page(tts):
    with serving(tts, api_key="sesame") as server, Client(server.url) as stranger, Client(server.url, "ses") as wrong:
        paths = server.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path]]
        routes += [("get", path) for path in ("/", "/static/page.js", "/v1", "/openapi.json", "/inference_sft")]
        for client in (stranger, wrong):
            let_in = {path for method, path in routes if client.request(method, path).status_code != 401}
            assert let_in == {"/health", "/ready", "/", "/static/page.js"}
            assert refusal_of_session(client).status_code == 401
        assert error_of(stranger.speak(), 401)["code"] == "invalid_api_key"
        assert stranger.get("/v1/models", headers={"Authorization": b"Bearer \xe9"}).status_code == 401
        assert server.speak("A").content
        with server.session() as session:
            session.send("input.cancel")
            assert session.receive()["type"] == "input.cancelled"


def test_whatever_runs_it_a_server_with_no_key_serves_only_its_own_machine(tts):
    def get(host, path=VOICES, **settings):
        headers = {"Authorization": "Bearer sesame"}
        return asyncio.run(without_sockets(tts, **settings).get(f"http://{host}{path}", headers=headers))

    public = "192.0.2.1"  # the address that the request came to, as the application is told it
    assert error_of(get(public), 403)["code"] == "local_only"
    let_in = get("127.0.0.1"), get(public, "/health"), get(public, api_key="sesame"), get(public, allow_open=True)
    assert [reply.status_code for reply in let_in] == [200] * 4


def test_open_listings_open_nothing_else(tts):
    with serving(tts, api_key="sesame", open_listings=True) as server, Client(server.url) as stranger:
        assert stranger.get(VOICES).status_code == stranger.get("/v1/audio/models").status_code == 200
        for reply in (stranger.upload("me"), stranger.delete(f"{VOICES}/me"), stranger.get("/v1/models")):
            error_of(reply, 401)


@pytest.mark.parametrize("origin", [FOREIGN, "null", "http://127.0.0.1:1", "http://["])
def test_other_origins_are_refused(server, origin):
    reply = server.post("/inference_sft", data={"tts_text": "A", "spk_id": "preset"}, headers={"Origin": origin})
    error_of(reply, 403)
    assert "access-control-allow-origin" not in reply.headers
    assert refusal_of_session(server, origin=origin).status_code == 403


def test_the_own_origin_is_let_in_but_not_a_name_rebound_to_loopback(server):
    assert server.get(VOICES, headers={"Origin": server.url}).status_code == 200
    assert server.get(VOICES, headers={"Origin": "http://localhost:9", "Host": "localhost:9"}).status_code == 200
    error_of(server.get(VOICES, headers={"Origin": FOREIGN, "Host": "elsewhere.example"}), 403)


@pytest.mark.parametrize(
    "sign", [{"User-Agent": "Mozilla/5.0 (X11)"}, {"Referer": "http://rebound.example/"}, {"Sec-Fetch-Site": "none"}]
)
def test_a_rebound_page_cannot_read_without_naming_its_origin(server, tts, sign):
    rebound = {"Host": "rebound.example"}
    error_of(server.get(VOICES, headers=rebound | sign), 403)
    assert server.get(VOICES, headers=sign).status_code == server.get(VOICES, headers=rebound).status_code == 200
    for settings in ({"allow_origins": ["https://rebound.example"]}, {"api_key": "sesame"}):
        with serving(tts, **settings) as other:
            assert other.get(VOICES, headers=rebound | sign).status_code == 200


def test_an_allowed_origin(tts):
    with serving(tts, api_key="sesame", allow_origins=[FOREIGN]) as server, Client(server.url) as browser:
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        assert browser.options(SPEECH, headers={"Origin": FOREIGN, **asked}).status_code == 200
        reply = server.get(VOICES, headers={"Origin": FOREIGN})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, FOREIGN)
        with server.session(origin=FOREIGN):
            assert refusal_of_session(server, origin=FOREIGN + ".org").status_code == 403


def test_limits_on_text_and_recordings(tts):
    with serving(tts, max_text_chars=3, max_upload_mb=(len(RECORDING) - 1) / 2**20) as server:
        assert server.speak("Hi.").status_code == 200
        for reply, param in [
            (server.speak("Hi!!"), "input"),
            (server.speak(instructions="Slow"), "instructions"),
            (server.speak(ref_audio=DATA_URL), "ref_audio"),
            (server.upload("me"), "audio_sample"),
            (server.upload("me", ref_text="Good"), "ref_text"),
            (server.post("/inference_sft", data={"tts_text": "Hi!!", "spk_id": "preset"}), "tts_text"),
        ]:
            assert error_of(reply, 413)["param"] == param


def test_a_large_body_is_refused_before_it_ends(tts):
    with serving(tts, max_text_chars=10, max_upload_mb=0.01) as server:
        with unfinished_post(server, {"Content-Length": 1 << 20}) as connection:
            assert connection.getresponse().status == 413
        with unfinished_post(server, {"Transfer-Encoding": "chunked"}) as connection:
            connection.send(b"20000\r\n" + b" " * 0x20000 + b"\r\n")
            assert connection.getresponse().status == 413


@pytest.mark.parametrize("limit", ["_STALLED_BODY_SECONDS", "_WHOLE_BODY_SECONDS"])
def test_a_body_that_stalls_is_given_up(server, monkeypatch, limit):
    monkeypatch.setattr(gate, "_STALLED_BODY_SECONDS", 1e6)
    monkeypatch.setattr(gate, limit, 0.05)
    with unfinished_post(server, {"Content-Length": 10}) as connection:
        assert connection.getresponse().status == 408


def test_too_many_connections(tts):
    with serving(tts, max_connections=1) as server:
        with server.session():
            assert error_of(reply := server.speak(), 429)["code"] == "too_many_connections"
            assert reply.headers["retry-after"] == refusal_of_session(server).headers["retry-after"] == "1"
            assert server.get("/ready").status_code == 200
        server.wait_until_idle()
        assert server.speak("A").status_code == 200


def test_a_full_queue(server, tts, held_workers):
    with ExitStack() as held:
        for _ in range(room := tts.max_requests):
            held.enter_context(server.session()).say("Hi.")
        server.wait_for_requests(room)
        assert error_of(reply := server.speak(), 429)["code"] == "queue_full"
        assert reply.headers["retry-after"] == "1"
    held_workers.set()
    server.wait_until_idle()
    assert server.speak("A").status_code == 200


def test_no_url_or_path_is_opened(server):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        for name in (f"http://127.0.0.1:{trap.getsockname()[1]}/a.wav", str(DEFAULT_VOICE_AUDIO)):
            error_of(server.speak(ref_audio=name), 400)
            error_of(server.speak(voice=name), 400)
            error_of(server.post(VOICES, data={"name": "me", "audio_sample": name}), 400)
            error_of(server.post("/inference_cross_lingual", data={"tts_text": "A", "prompt_wav": name}), 400)
        assert not select.select([trap], [], [], 0)[0]
    error_of(server.get("/static/..%2Fapp.py"), 404)


def test_replies_name_no_folder_of_the_server(server, tts, tmp_path, monkeypatch):
    voice, store = tts.clone(RECORDING), tts.voices.saved
    tts.voices.add("foreign", replace(voice, _prompt=replace(voice._prompt, prompt_models="others")))
    store.path("damaged").write_bytes(b"?")
    messages = [error_of(server.speak(voice=name), 400)["message"] for name in ("foreign", "damaged")]
    with monkeypatch.context() as patch:
        (tmp_path / "file").touch()
        patch.setattr(store, "folder", tmp_path / "file" / "voices")
        messages.append(error_of(server.upload("me"), 500)["message"])
    assert not any(str(tmp_path.parent) in message for message in messages)


def test_the_page_needs_no_other_host(server):
    page = server.get("/")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assets = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', page.text)
    assert assets and all(asset.startswith("static/") and server.get(asset).status_code == 200 for asset in assets)
