"""The rows through HTTP and the WebSocket, on a server that the tool starts on loopback."""

import base64
import json
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from websockets.sync.client import ClientConnection, connect

from tools.breadth import floors, library
from tools.breadth.bench import VOICE, Bench, new_name
from tools.breadth.inputs import SEED
from tools.breadth.timing import Gap, Run, median
from tools.loopback import server

_SPEECH = "/v1/audio/speech"
_PATIENCE_SECONDS = 3600


class Client:
    """Of a warm server that knows `VOICE`. Both connections stay open, as an application's would."""

    def __init__(self, bench: Bench) -> None:
        library.loads(bench)  # so that the server's load is a second one
        began = time.perf_counter()
        url = bench.held.enter_context(server(*bench.flags))
        self.start_seconds = time.perf_counter() - began
        self._http = bench.held.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=_PATIENCE_SECONDS))
        self._held, self._url = bench.held, url
        self.post_voice(bench.prompt[0], name=VOICE, ref_text=bench.prompt[1])
        list(self.post_text("Go.", voice=VOICE, seed=0))

    @cached_property
    def _socket(self) -> ClientConnection:
        """Not before the HTTP rows are over: with a second client, the server rests between large uploads."""
        url = f"ws{self._url.removeprefix('http')}{_SPEECH}/stream"
        return self._held.enter_context(connect(url, proxy=None, max_size=None, ping_interval=None))

    def post_voice(self, recording: Path, **fields: Any) -> None:
        files = {"audio_sample": recording.read_bytes()}
        _checked(self._http.post("/v1/audio/voices", data={"name": new_name(), **fields}, files=files))

    def post_text(self, text: str, **fields: Any) -> Iterator[bytes]:
        events = {"stream_format": "sse"} if fields.get("timestamps") else {}  # plain audio has no place for them
        with self._http.stream("POST", _SPEECH, json={"input": text, **fields, **events}) as reply:
            if not events:
                yield from _checked(reply).iter_bytes()
                return
            for line in _checked(reply).iter_lines():
                if line.startswith("data: {") and (audio := _event(line.removeprefix("data: ")).get("audio")):
                    yield base64.b64decode(audio)

    def send_voice(self, recording: Path, **fields: Any) -> None:
        """An empty utterance ends only when its voice is ready."""
        data = base64.b64encode(recording.read_bytes()).decode()
        list(self.send_text("", ref_audio=f"data:audio/wav;base64,{data}", **fields))

    def send_text(self, text: str, **fields: Any) -> Iterator[bytes]:
        for kind, content in {"session.config": fields, "input.text": {"text": text}, "input.done": {}}.items():
            self._socket.send(json.dumps({"type": kind, **content}))
        while True:
            if isinstance(frame := self._socket.recv(_PATIENCE_SECONDS), bytes):
                yield frame
            elif _event(frame)["type"] == "session.done":
                return


def _checked(reply: httpx.Response) -> httpx.Response:
    if reply.is_error:
        raise RuntimeError(f"{reply.url} gave {reply.status_code}: {reply.read().decode()}")
    return reply


def _event(text: str) -> dict[str, Any]:
    if (event := json.loads(text))["type"] == "error":
        raise RuntimeError(text)
    return event


class Route(NamedTuple):
    voice: Callable[..., None]
    text: Callable[..., Iterable[bytes]]


def _client(bench: Bench, listens: bool = False) -> Client:
    client = bench.shared("client", lambda: Client(bench))
    if listens:
        bench.shared("client listens", lambda: client.post_voice(bench.prompt[0], transcribe=True))
    return client


def _timed(route: Route, client: Client, text: str, **fields: Any) -> Run:
    """Its `audio` holds for PCM."""

    def read() -> Run:
        began = time.perf_counter()
        pieces = iter(route.text(client, text, voice=VOICE, seed=SEED, **{"response_format": "pcm", **fields}))
        size, first = len(next(pieces)), time.perf_counter() - began
        return Run(audio=(size + sum(map(len, pieces))) / 2 / floors.RATE, first=first)

    return median(read)


def _load(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    yield Gap(_client(bench).start_seconds, library.loads(bench)[1], "Python", "until it listens")


def _clone(route: Route, bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    client, recording = _client(bench, listens := feature == "transcribe"), bench.recordings(size)
    run = median(lambda: route.voice(client, recording(), transcribe=listens))
    yield Gap(run.seconds, library.cloned(bench, feature, size).seconds, "Python")


def _speak(route: Route, bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    """The server makes even a finished file by streaming. With `verify`, a stream is the same work as `speak`."""
    text, keywords = bench.texts.plain(size), library.SPEAKING[feature]
    peer = library.spoken(bench, text, streamed="verify" not in keywords, **keywords)
    whole = {"stream": False} if feature == "speak" else {}
    run = _timed(route, _client(bench, bool(keywords)), text, **keywords, **whole)
    beside = "Python's stream" if peer.first else "Python"
    if feature == "stream":
        yield Gap(run.first, peer.first, beside, "first audio")
    yield Gap(run.seconds, peer.seconds, beside, "", run.audio, peer.audio)


def _formats(route: Route, bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    for name, codec in floors.CODECS.items():
        run = _timed(route, _client(bench), bench.texts.plain(size), response_format=name, sample_rate=codec.rate)
        yield Gap(run.seconds, library.in_format(bench, size, name, streamed=True), "Python's stream + PyAV", name)


def _rows(route: Route, speaking: Iterable[str]) -> dict[str, Callable[[Bench, str, str], Iterator[Gap]]]:
    rows = {"clone": _clone, "transcribe": _clone, **dict.fromkeys(speaking, _speak), "formats": _formats}
    return {feature: partial(row, route) for feature, row in rows.items()}


HTTP_ROWS = {"load": _load, **_rows(Route(Client.post_voice, Client.post_text), library.SPEAKING)}
WEBSOCKET_ROWS = _rows(Route(Client.send_voice, Client.send_text), library.SPEAKING.keys() - {"speak"})
