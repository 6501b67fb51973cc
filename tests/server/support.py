"""Real servers on loopback, and small clients for them."""

import base64
import io
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import av
import httpx
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from cosyvoice._assets import DEFAULT_VOICE_AUDIO, DEFAULT_VOICE_TRANSCRIPT
from cosyvoice.server.app import create_app
from cosyvoice.server.process import Server, bind
from cosyvoice.server.service import Service
from cosyvoice.server.settings import Settings

SPEECH = "/v1/audio/speech"
VOICES = "/v1/audio/voices"
RECORDING = DEFAULT_VOICE_AUDIO.read_bytes()
TRANSCRIPT = DEFAULT_VOICE_TRANSCRIPT.read_text().strip()
DATA_URL = "data:audio/flac;base64," + base64.b64encode(RECORDING).decode()
LONG_TEXT = "The next train leaves from platform nine in about twenty minutes. " * 60
PATIENCE = 120


class Client(httpx.Client):
    def __init__(self, url, key=None):
        self.url, self.key = url, key
        self.key_header = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, headers=self.key_header, timeout=PATIENCE, trust_env=False)

    def speak(self, text="Hi.", **fields):
        return self.post(SPEECH, json={"input": text, "response_format": "pcm", "seed": 1, **fields})

    def speaking(self, text=LONG_TEXT, **fields):
        return self.stream("POST", SPEECH, json={"input": text, "response_format": "pcm", "seed": 1, **fields})

    def upload(self, name, recording=RECORDING, **fields):
        return self.post(VOICES, data={"name": name, **fields}, files={"audio_sample": recording})

    def openai(self):
        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, http_client=http)

    @contextmanager
    def session(self, **options):
        url = self.url.replace("http", "ws", 1) + SPEECH + "/stream"
        with connect(
            url, additional_headers=self.key_header, proxy=None, max_size=None, max_queue=None, **options
        ) as ws:
            yield Session(ws)

    def metric(self, name, **labels):
        return metric_in(self.get("/metrics").text, name, **labels)

    def wait_for_requests(self, count):
        wait_for(lambda: self.metric("cosyvoice_open_requests") == count)

    def wait_until_idle(self):
        wait_for(lambda: self.metric("cosyvoice_open_requests") == self.metric("cosyvoice_connections") == 0)


class Session:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def say(self, text):
        self.send("input.text", text=text)
        self.send("input.done")

    def receive(self):
        frame = self.socket.recv(PATIENCE)
        return json.loads(frame) if isinstance(frame, str) else {"type": "audio", "bytes": frame}

    def until(self, kind):
        messages = [self.receive()]
        while messages[-1]["type"] != kind:
            messages.append(self.receive())
        return messages


def metric_in(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def audio_of(messages):
    return b"".join(message.get("bytes", b"") for message in messages)


@contextmanager
def serving(tts, **settings):
    """A server in this process, so that a test can reach its engine."""
    service = Service(tts, Settings(**settings))
    server = Server(service)
    with bind("127.0.0.1", 0) as listener, closing(service.voices):
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        wait_for(lambda: server.started)
        try:
            with Client(f"http://127.0.0.1:{listener.getsockname()[1]}", settings.get("api_key")) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def without_sockets(tts, **settings):
    """A client of the application alone, as Ray Serve runs it. No socket is opened, whatever the URL."""
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(Service(tts, Settings(**settings)))))


@contextmanager
def serve_command(log, *flags, verbose=False, **popen_options):
    """`cosyvoice serve` as a process, and its URL."""
    command = [sys.executable, "-m", "cosyvoice", *["-v"] * verbose, "serve", "--port", "0", *map(str, flags)]
    with log.open("w") as errors, subprocess.Popen(command, stdout=errors, stderr=errors, **popen_options) as process:
        try:
            wait_for(lambda: "Listening" in log.read_text() or process.poll() is not None)
            found = re.search(r"Listening on (\S+)", log.read_text())
            assert found, log.read_text()
            yield process, found[1]
        finally:
            process.kill()


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def error_of(response, status):
    assert response.status_code == status, response.text[:300]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def samples_of(pcm):
    return np.frombuffer(pcm, "<i2") / 32768


def decoded(audio):
    """The samples, rate and codec of a file."""
    with av.open(io.BytesIO(audio)) as file:
        track, to_float = file.streams.audio[0], av.AudioResampler("flt")
        parts = [part.to_ndarray()[0] for frame in file.decode(track) for part in to_float.resample(frame)]
        return np.concatenate(parts), track.rate, track.codec.canonical_name


def streamed(tts, text="Hi.", voice=None, **options):
    return np.concatenate([chunk.samples for chunk in tts.stream(text, voice, **{"seed": 1, **options})])


def assert_same_speech(pcm, expected):
    """To within rounding to 16 bits, and the differences that other chunk boundaries bring."""
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(samples_of(pcm), expected, atol=1e-3)
