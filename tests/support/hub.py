"""A stand-in for Hugging Face and ModelScope on loopback, and processes that can reach nothing else."""

import hashlib
import json
import os
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

# Put before a child's code: it ends the process ahead of any lookup or connection that is not for the stand-in.
ONLY_THE_STAND_IN = """
import os, sys

def _guard(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments[:2]
        if f"http://{address[0]}:{address[1]}" != os.environ["HF_ENDPOINT"]:
            print("Stopped an attempt to reach", address, file=sys.stderr, flush=True)
            os._exit(70)

sys.addaudithook(_guard)
"""


@dataclass
class Request:
    path: str
    headers: dict
    file: str | None = None
    start: int = 0
    time: float = field(default_factory=time.monotonic)


class StandInHub(ThreadingHTTPServer):
    """Serves `models`, which maps (hub, id) to {file name: bytes}, and records what it is asked."""

    def __init__(self, models):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models = models
        self.requests = []
        self.drop_after = {}  # file name: bytes sent before its next transfer breaks
        self.stall_after = {}  # the same, but the connection then stays open
        self.statuses = {}  # file name, or "listing": an iterator of those of its next replies
        self.sent_instead = {}  # file name: what is sent in place of the bytes that the hub describes
        self.commit = "c0ffee00" * 5
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed on purpose."""

    def environment(self, home):
        """Variables that point both clients here, with their caches and settings under `home`."""
        return {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "HOME": str(home),
            "NO_PROXY": "*",
            "HF_ENDPOINT": self.url,
            "MODELSCOPE_ENDPOINT": self.url,
        }

    def transfers(self):
        """The name and first byte of each file sent, in order."""
        return [(request.file, request.start) for request in self.requests if request.file]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.record = Request(url.path, {name.lower(): value for name, value in self.headers.items()})
        self.server.requests.append(self.record)
        try:
            self.route(unquote(url.path).strip("/").split("/"), query)
        except KeyError:
            self.reply(404, {"Code": 404, "Message": "Not found"}, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def route(self, parts, query):
        models = self.server.models
        match parts:
            case ["api", "models", owner, name] | ["api", "models", owner, name, "revision", _]:
                siblings = [{"rfilename": file} for file in models["huggingface", f"{owner}/{name}"]]
                if not self.refused("listing"):
                    self.reply(200, {"id": f"{owner}/{name}", "sha": self.server.commit, "siblings": siblings})
            case ["api", "models", owner, name, "tree", _]:
                # As some mirrors do, it gives no true sizes or checksums here.
                files = models["huggingface", f"{owner}/{name}"]
                self.reply(200, [{"type": "file", "path": file, "size": 0, "oid": "0" * 40} for file in files])
            case [owner, name, "resolve", _, *file]:
                data = models["huggingface", f"{owner}/{name}"]["/".join(file)]
                headers = {"X-Repo-Commit": self.server.commit, "ETag": f'"{_checksum(file[-1], data)}"'}
                if self.command == "HEAD":
                    self.begin(200, len(data), headers)
                else:
                    self.reply(302, {}, {"Location": "/".join(["/storage", owner, name, *file])})
            case ["storage", owner, name, *file]:
                self.send_file(models["huggingface", f"{owner}/{name}"], "/".join(file))
            case ["api", "v1", "models", owner, name, "repo", "files"]:
                entries = [
                    {"Path": file, "Type": "blob", "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
                    for file, data in models["modelscope", f"{owner}/{name}"].items()
                    if file.startswith(query.get("Root", ""))
                ]
                self.reply(200, {"Code": 200, "Data": {"Files": entries}})
            case ["api", "v1", "models", owner, name, "repo"]:
                self.send_file(models["modelscope", f"{owner}/{name}"], query["FilePath"])
            case _:
                raise KeyError(parts)

    def refused(self, name):
        if status := next(self.server.statuses.get(name, iter([])), None):
            self.reply(status, {"Code": status, "Message": "Refused"}, {"Retry-After": "2"} if status == 429 else {})
        return status

    def reply(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self.begin(status, len(data), {"Content-Type": "application/json", **(headers or {})})
        self.wfile.write(data)

    def begin(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def send_file(self, files, name):
        hub = self.server
        if self.refused(name):
            return
        data, ranged = hub.sent_instead.get(name, files[name]), "Range" in self.headers
        start = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0]) if ranged else 0
        self.record.file, self.record.start = name, start
        headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if ranged else {}
        self.begin(206 if ranged else 200, len(data) - start, headers)
        stall = hub.stall_after.pop(name, None)
        self.wfile.write(data[start:][: stall or hub.drop_after.pop(name, None)])
        if stall:
            hub.closing.wait()


def _checksum(name, data):
    if name.endswith((".pt", ".onnx")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
