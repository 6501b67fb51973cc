"""The rows through `cosyvoice`. Each is a whole process, so its floor includes a load."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from tools.breadth import floors, library
from tools.breadth.bench import VOICE, Bench, new_name, wav_seconds
from tools.breadth.inputs import SEED
from tools.breadth.timing import Gap, NotOfferedError, Run, median, python

_COMMAND = ("-m", "cosyvoice")


def _say(bench: Bench, *arguments: object) -> list[str]:
    assert bench.tts  # which saves the voice
    return [*_COMMAND, "say", *bench.flags, "--voice", VOICE, "--seed", str(SEED), *map(str, arguments)]


def _say_text(bench: Bench, size: str, *arguments: object) -> list[str]:
    return _say(bench, bench.texts.plain(size), "--paragraph-pause", 0, *arguments)


def _second_load(bench: Bench) -> float:
    return library.loads(bench)[1]


def _import(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    run, bare = median(partial(python, *_COMMAND, "--help")), median(partial(python, "-c", "import argparse"))
    yield Gap(run.seconds, bare.seconds, "import argparse", "--help")


def _clone(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    """`voices add` loads only the prompt models."""
    floor, beside = library.cloned(bench, feature, size).seconds + floors.import_torch(), "Python + import torch"
    recording, flags = bench.recordings(size), ["--model", bench.model]
    if feature == "transcribe":
        floor, beside = floor + floors.load_whisper(bench.whisper), "Python + loading Whisper"
        flags += ["--transcribe", "--whisper", bench.whisper]
    yield Gap(
        median(lambda: python(*_COMMAND, "voices", "add", new_name(), recording(), *flags)).seconds, floor, beside
    )


def _speak(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    keywords, output = library.SPEAKING[feature], bench.scratch / "out.wav"
    peer, load = library.spoken(bench, bench.texts.plain(size), **keywords), _second_load(bench)
    flags = [f"--{name}" for name in keywords]
    if keywords:
        load += floors.load_whisper(bench.whisper)
        flags += ["--subtitles", str(bench.scratch / "out.json")]
    run = median(partial(python, *_say_text(bench, size, "-o", output, *flags)))
    yield Gap(
        run.seconds, peer.seconds + load, "Python + load" + "s" * bool(keywords), "", wav_seconds(output), peer.audio
    )


def _stream(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    peer, load = library.spoken(bench, bench.texts.plain(size), streamed=True), _second_load(bench)
    command = [sys.executable, *_say_text(bench, size, "--stream", "-o", "-", "--format", "pcm")]

    def read() -> Run:
        began = time.perf_counter()
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log) as process,
        ):
            assert process.stdout
            data, first = process.stdout.read(2), time.perf_counter() - began
            data += process.stdout.read()
            if process.wait():
                log.seek(0)
                raise RuntimeError(f"{command} ended with status {process.returncode}:\n{log.read().decode()}")
        return Run(audio=len(data) / 2 / floors.RATE, first=first)

    run = median(read)
    yield Gap(run.first, peer.first + load, "Python + load", "first audio")
    yield Gap(run.seconds, peer.seconds + load, "Python + load", "", run.audio, peer.audio)


def _narrate(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    try:
        peer, beside = library.narrated(bench, feature, size), "Python + load"
    except NotOfferedError:
        peer, beside = Run(library.script_spoken(bench, size).seconds), "speak + load"
    floor, output = peer.seconds + _second_load(bench), bench.scratch / "out.wav"
    run = median(partial(python, *_say(bench, "-f", bench.script(feature, size), "-o", output)))
    yield Gap(run.seconds, floor, beside, "", wav_seconds(output), peer.audio)


def _formats(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    for name, codec in floors.CODECS.items():
        floor = library.in_format(bench, size, name, streamed=False) + _second_load(bench)
        command = _say_text(bench, size, "-o", bench.scratch / f"out.{name}", "--sample-rate", codec.rate)
        yield Gap(median(partial(python, *command)).seconds, floor, "Python + load + PyAV", name)


ROWS = {
    "import": _import,
    "clone": _clone,
    "transcribe": _clone,
    **dict.fromkeys(library.SPEAKING, _speak),
    "stream": _stream,
    "book": _narrate,
    "dub": _narrate,
    "formats": _formats,
}
