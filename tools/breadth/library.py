"""The rows through Python. Their runs are also the floors of the other interfaces."""

import json
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tools.breadth import floors, inputs
from tools.breadth.bench import VOICE, Bench, speech, wav_seconds
from tools.breadth.inputs import SEED
from tools.breadth.timing import Gap, NotOfferedError, Run, median, once, python

# The keywords of each feature that speaks a text.
SPEAKING: dict[str, dict[str, bool]] = {
    "speak": {},
    "stream": {},
    "verify": {"verify": True},
    "words": {"timestamps": True},
    "verify+words": {"verify": True, "timestamps": True},
}
_LOAD = "import json, sys, cosyvoice; cosyvoice.AutoModel(sys.argv[1], **json.loads(sys.argv[2])).close()"


def loads(bench: Bench) -> tuple[float, float]:
    """A whole process that loads the model: with an empty cache, and again."""

    def measure() -> tuple[float, float]:
        load = partial(python, "-c", _LOAD, bench.model, json.dumps(bench.options))
        shutil.rmtree(os.environ["COSYVOICE_CACHE"], ignore_errors=True)  # which is in the tool's scratch folder
        return once(load).seconds, median(load, 3).seconds

    return bench.shared("loads", measure)


def cloned(bench: Bench, feature: str, size: str) -> Run:
    def measure() -> Run:
        tts, recording = bench.listening_tts if feature == "transcribe" else bench.tts, bench.recordings(size)
        return median(lambda: tts.clone(recording(), transcribe=feature == "transcribe"))

    return bench.shared((feature, size), measure)


def spoken(bench: Bench, text: str, *, streamed: bool = False, **keywords: Any) -> Run:
    tts = bench.listening_tts if keywords.keys() & {"verify", "timestamps"} else bench.tts

    def speak() -> Run:
        clock, audio = bench.clock(), tts.speak(text, VOICE, seed=SEED, **keywords)
        bench.shared(("samples", text), lambda: audio.samples)
        if keywords.get("timestamps") and not audio.words:
            raise RuntimeError("No word was timed.")
        tried = sum((one.tries or 1) * (one.end - one.start) for one in audio.segments)
        return Run(audio=audio.duration, busy=clock()[1], tries=tried / audio.duration)

    def stream() -> Run:
        clock, chunks = bench.clock(), tts.stream(text, VOICE, seed=SEED, **keywords)
        audio, (first, first_busy) = next(chunks).duration, clock()
        audio += sum(chunk.duration for chunk in chunks)
        return Run(audio=audio, first=first, busy=clock()[1], first_busy=first_busy)

    return bench.shared((text, streamed, *keywords), lambda: median(stream if streamed else speak))


def samples_of(bench: Bench, text: str) -> Any:
    return bench.shared(("samples", text), lambda: bench.tts.speak(text, VOICE, seed=SEED).samples)


def script_spoken(bench: Bench, size: str) -> Run:
    """The words of the book and the dub, through `speak`."""
    return spoken(bench, "\n\n".join(bench.texts.lines[size]))


def narrated(bench: Bench, feature: str, size: str) -> Run:
    # By the folder: an editable install would lend an older tree the modules that it lacks.
    if not (bench.package / "longform").is_dir():
        raise NotOfferedError
    from cosyvoice.longform import Narrator, TakeCache, read_script, write_file

    tts, script, output = bench.tts, bench.script(feature, size), bench.scratch / "out.wav"

    def narrate() -> Run:
        # As the command does: takes are written to the cache, and without `resume` none is read.
        write_file(Narrator(tts, VOICE, cache=TakeCache(), seed=SEED), read_script(script), output)
        return Run(audio=wav_seconds(output))

    return bench.shared((feature, size), lambda: median(narrate))


def _import(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    run = median(lambda: python("-c", "from cosyvoice import AutoModel"), 3)
    yield Gap(run.seconds, floors.import_torch(), "import torch")


def _load(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    floor = floors.import_torch() + floors.read_weights(bench.folder)  # first, so that the files are in memory
    for detail, seconds in zip(("first", "second"), loads(bench), strict=True):
        yield Gap(seconds, floor, "import torch + reading", detail)


def _clone(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    floor = floors.prompt_sessions(bench.folder, inputs.RECORDING_SECONDS[size])
    yield Gap(cloned(bench, feature, size).seconds, floor, "two bare sessions")


def _transcribe(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    floor = floors.transcribe(bench.whisper, speech(size))
    yield Gap(cloned(bench, feature, size).seconds, floor, "Whisper's generate")


def _speak(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    run = spoken(bench, bench.texts.plain(size), streamed=feature == "stream")
    if run.first:
        yield Gap(run.first, run.first_busy, "engine busy", "first audio")
    yield Gap(run.seconds, run.busy, "engine busy", audio=run.audio)


def _convert(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    tts, source, prompt = bench.tts, bench.recordings(size), bench.recordings("small")

    def convert() -> Run:
        torch.manual_seed(SEED)
        clock = bench.clock()
        samples = sum(one["tts_speech"].shape[1] for one in tts.inference_vc(source(), prompt()))
        return Run(audio=samples / tts.sample_rate, busy=clock()[1])

    run = median(convert)
    yield Gap(run.seconds, run.busy, "engine busy", audio=run.audio)


def _listen(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    plain = spoken(bench, text := bench.texts.plain(size))
    hearing = bench.shared(("heard", text), lambda: floors.transcribe(bench.whisper, samples_of(bench, text)))
    run = spoken(bench, text, **SPEAKING[feature])
    beside = "speak + generate" + f", x{run.tries:.1f} tries" * (run.tries > 1.05)
    yield Gap(run.seconds, (plain.seconds + hearing) * run.tries, beside, "", run.audio, plain.audio)
    if feature == "verify+words":  # `verify` has aligned the words already
        alone = spoken(bench, text, **SPEAKING["verify"])
        yield Gap(run.seconds, alone.seconds, "verify alone", "/ verify", run.audio, alone.audio)


def _narrate(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    run = narrated(bench, feature, size)
    yield Gap(run.seconds, script_spoken(bench, size).seconds, "speak", audio=run.audio)


def _frontend(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    for language in inputs.LANGUAGES:
        text = inputs.document(language, size)
        run = median(partial(bench.tts.frontend.text_normalize, text))
        yield Gap(run.seconds, floors.parse_and_tokenise(bench.folder, text), "Markdown + tokens", language)


def _formats(bench: Bench, feature: str, size: str) -> Iterator[Gap]:
    from cosyvoice import Audio
    from cosyvoice.audio.decode import read_audio  # no public call only decodes

    def save(path: Path, rate: int) -> None:
        path.unlink()  # as its floor does
        audio.save(path, sample_rate=rate)

    audio = Audio(speech(size), floors.RATE)
    for name, codec in floors.CODECS.items():
        path = bench.scratch / f"out.{name}"
        floor = floors.encode(audio.samples, codec, path)
        yield Gap(median(partial(save, path, codec.rate)).seconds, floor, "PyAV", f"{name} encode")
        if codec.has_header:  # the others cannot be read
            yield Gap(median(partial(read_audio, path)).seconds, floors.decode(path), "PyAV", f"{name} decode")


def in_format(bench: Bench, size: str, name: str, *, streamed: bool) -> float:
    """The floor of speech in a format, through any other interface."""
    text, codec = bench.texts.plain(size), floors.CODECS[name]
    speaking = spoken(bench, text, streamed=streamed).seconds
    return speaking + floors.encode(samples_of(bench, text), codec, bench.scratch / "bare")


ROWS = {
    "import": _import,
    "load": _load,
    "clone": _clone,
    "speak": _speak,
    "stream": _speak,
    "conversion": _convert,
    "transcribe": _transcribe,
    "verify": _listen,
    "words": _listen,
    "verify+words": _listen,
    "book": _narrate,
    "dub": _narrate,
    "frontend": _frontend,
    "formats": _formats,
}
