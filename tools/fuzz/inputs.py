"""Fuzz the reading of a model's yaml, of voice files, or of a WebSocket's messages. Needs atheris.

python -m tools.fuzz.inputs yaml|voices|messages CORPUS_FOLDER -max_total_time=600 -rss_limit_mb=2048 -timeout=20
"""

import asyncio
import base64
import json
import os
import random
import re
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import atheris
import numpy as np

with atheris.instrument_imports(
    include=[f"cosyvoice.{part}" for part in ("api.voices", "checkpoint", "models", "server", "voices")]
):
    from cosyvoice import Chunk, CosyVoice2, InputError, ModelError, Voices
    from cosyvoice._assets import DEMO_MODEL
    from cosyvoice.audio.encode import StreamEncoder
    from cosyvoice.models.registry import open_folder
    from cosyvoice.server.app import create_app
    from cosyvoice.server.service import Service
    from cosyvoice.server.settings import Settings

Target = tuple[Callable[[bytes], None], list[bytes]]  # what is tried on each input, and the first inputs

# Changes of single bytes seldom keep a document well-formed, so half of the inputs get one of these as a value.
VALUES = [
    *("0", "-1", "1", "1.5", "1e999", "NaN", ".inf", ".nan", "9" * 30, "9" * 5000, "true", "null", '""', '"x"', "[]"),
    *("{}", "[0]", "[[]]", "[[0]]", '["x"]', "[1, 2, 3]", '{"id": 1}', '"\\ud800"', '"\\u0000"', "[" * 3000),
    *("!ref <flow>", "!ref <chunk_size> * <llm>", "!ref <x> * ²", "!ref [1]", "!new:x {}", "&a [*a]", "2024-13-45"),
]
_VALUE = re.compile(rb'(?<=: )[^\n,}]+|(?<=":)[^\n,}]+')


def yaml(folder: Path) -> Target:
    model = Path(shutil.copytree(DEMO_MODEL, folder / "model", copy_function=os.symlink))
    first = (path := model / "cosyvoice2.yaml").read_bytes()
    path.unlink()

    def attempt(data: bytes) -> None:
        path.write_bytes(data)
        with suppress(ModelError):
            geometry = open_folder(model).geometry
            assert min(geometry.chunk, geometry.sample_rate, geometry.token_samples) > 0

    return attempt, [first]


def voices(folder: Path) -> Target:
    known = Voices("demo", folder / "voices")
    voice = known.clone((np.random.default_rng(0).uniform(-0.3, 0.3, 5000), 16000), "Hi.")
    known.add("first", voice)
    for name in ("first.voice", "first.pt"):
        known.export_file("first", folder / name)
    with zipfile.ZipFile(folder / "first.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = next(name for name in members if name.endswith("data.pkl"))

    def attempt(data: bytes) -> None:
        path = folder / ("in.pt" if data.startswith((b"PK", b"\x80\x02")) else "in.voice")
        path.write_bytes(data)
        if data.startswith(b"\x80\x02"):  # a pickle, which goes behind a right checksum
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in (members | {index: data}).items():
                    archive.writestr(name, content)
        names = []
        with suppress(InputError):
            names = known.import_file(path, overwrite=True)
        for name in names:
            saved = known.saved.get(name)
            if b"checksum" in data:
                assert (saved._prompt.key, saved.transcript) == (voice._prompt.key, voice.transcript)
            with suppress(InputError):
                known.get(name)
            known.remove(name)

    files = [folder / "first.voice", folder / "first.pt", Path(__file__).parents[2] / "tests/data/format-1.voice"]
    return attempt, [*(path.read_bytes() for path in files), members[index]]


class _Mute(CosyVoice2):
    """Checks a request as ever, but answers each piece of text with silence, at once."""

    async def astream(self, text: AsyncIterable[str], voice: Any, **options: Any) -> AsyncIterator[Chunk]:
        self.stream([], voice, **options)
        async for piece in text:
            yield Chunk(np.zeros(480, np.float32), self.sample_rate, "stop", start=0, text=piece, source_text=piece)


def messages(folder: Path) -> Target:
    tts, loop = _Mute("demo", voices_dir=folder), asyncio.new_event_loop()
    app = create_app(Service(tts, Settings()))
    scope = {"type": "websocket", "path": "/v1/audio/speech/stream", "headers": [], "query_string": b""}

    async def converse(frames: list[str]) -> list[dict[str, Any]]:
        incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        incoming.put_nowait({"type": "websocket.connect"})
        for frame in [*frames, '{"type": "session.close"}']:
            incoming.put_nowait({"type": "websocket.receive", "text": frame})
        sent = []

        async def send(message: dict[str, Any]) -> None:
            sent.append(message)

        await app(dict(scope), incoming.get, send)
        return sent

    def attempt(data: bytes) -> None:
        sent = loop.run_until_complete(converse(data.decode(errors="replace").split("\n")))
        assert (sent[-1]["type"], sent[-1]["code"]) == ("websocket.close", 1000)
        for told in (json.loads(message["text"]) for message in sent if "text" in message):
            assert told["type"] != "error" or told["error"]["type"] != "server_error", told

    wav = StreamEncoder("wav", 8000)
    recording = wav.encode(np.random.default_rng(0).uniform(-0.3, 0.3, 2600)) + wav.finish()
    configs = [
        {"voice": {"id": "alloy"}, "speed": 1.5, "seed": 1, "language": "English", "instructions": "Sadly"},
        {"voice": "default", "response_format": "opus", "sample_rate": 48000},
        {"ref_audio": "data:audio/wav;base64," + base64.b64encode(recording).decode(), "ref_text": "Hi."},
    ]
    rest = [{"type": "input.text", "text": "Hi. Go"}, {"type": "input.done"}, {"type": "input.cancel"}]
    sessions = [[{"type": "session.config", **config}, *rest, rest[0]] for config in configs]
    return attempt, ["\n".join(map(json.dumps, session)).encode() for session in sessions]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    choose = random.Random(seed)
    if choose.random() < 0.5 or not (values := list(_VALUE.finditer(data))):
        return atheris.Mutate(data, max_size)
    old = choose.choice(values)
    return (data[: old.start()] + choose.choice(VALUES).encode() + data[old.end() :])[:max_size]


def main() -> None:
    prepare, corpus = {"yaml": yaml, "voices": voices, "messages": messages}[sys.argv.pop(1)], Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        attempt, seeds = prepare(Path(folder))
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        atheris.Setup([*sys.argv, "-max_len=16384"], attempt, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
