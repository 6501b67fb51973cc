"""The seconds that the same work takes without this package, on the CPU."""

import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch

from tools.breadth.timing import median, python

RATE = 24_000
_WHISPER_RATE, _WHISPER_SECONDS = 16_000, 30


class Codec(NamedTuple):
    muxer: str
    name: str
    samples: str = "s16"
    bit_rate: int = 0
    rate: int = RATE
    has_header: bool = True


# As docs/audio.md gives them.
CODECS = {
    "wav": Codec("wav", "pcm_s16le"),
    "flac": Codec("flac", "flac"),
    "mp3": Codec("mp3", "libmp3lame", "fltp", 96_000),
    "opus": Codec("ogg", "libopus", "flt", 64_000),
    "aac": Codec("adts", "aac", "fltp", 96_000),
    "pcm": Codec("s16le", "pcm_s16le", has_header=False),
    "mulaw": Codec("mulaw", "pcm_mulaw", rate=8_000, has_header=False),
    "alaw": Codec("alaw", "pcm_alaw", rate=8_000, has_header=False),
}


@cache
def import_torch() -> float:
    return median(lambda: python("-c", "import torch"), 3).seconds


def read_weights(folder: Path) -> float:
    def read() -> None:
        for path in [folder / "llm.pt", folder / "flow.pt", folder / "hift.pt", *_prompt_models(folder)]:
            with path.open("rb", buffering=0) as file:
                while file.readinto(block):
                    pass

    block = bytearray(1 << 22)
    return median(read, 3).seconds


def _prompt_models(folder: Path) -> list[Path]:
    return [next(folder.glob("speech_tokenizer_v?.onnx")), folder / "campplus.onnx"]


def prompt_sessions(folder: Path, seconds: float) -> float:
    """The two models of a clone, on features that are ready."""
    import onnxruntime

    options, frames = onnxruntime.SessionOptions(), round(100 * seconds)
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or one's idle threads slow the other
    sessions = [onnxruntime.InferenceSession(one, options, ["CPUExecutionProvider"]) for one in _prompt_models(folder)]
    noise = np.random.default_rng(0).standard_normal((1, 128, frames), np.float32)
    inputs: list[list[np.ndarray]] = [[noise, np.array([frames], np.int32)], [noise[:, :80].transpose(0, 2, 1).copy()]]

    def run() -> None:
        for session, arrays in zip(sessions, inputs, strict=True):
            session.run(None, {one.name: array for one, array in zip(session.get_inputs(), arrays, strict=True)})

    return median(run, 3).seconds


@cache
def _whisper(name: str) -> tuple[Any, Any]:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32  # as the listener chooses
    processor, model = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
    model.to(dtype).generate(torch.zeros(1, model.config.num_mel_bins, 3000, dtype=dtype), max_new_tokens=2)
    return processor, model


def transcribe(name: str, samples: np.ndarray) -> float:
    """transformers' own `generate`, 30 s at a time. Like the listener, it is stopped at 12 tokens a second."""
    processor, model = _whisper(name)

    def run() -> None:
        narrow = np.concatenate(
            [one.to_ndarray()[0] for one in av.AudioResampler("flt", "mono", _WHISPER_RATE).resample(_frame(samples))]
        )
        for window in np.array_split(narrow, math.ceil(len(samples) / RATE / _WHISPER_SECONDS)):
            mel = processor(window, sampling_rate=_WHISPER_RATE, return_tensors="pt").input_features.to(model.dtype)
            limit = 12 * len(window) // _WHISPER_RATE + 12
            processor.batch_decode(model.generate(mel, max_new_tokens=limit, force_unique_generate_call=True))

    return median(run).seconds


@cache
def load_whisper(name: str) -> float:
    """What it adds to a process that has torch already."""
    _whisper(name)  # so that the files are here
    script = (
        "import sys, transformers as t\n"
        "for kind in t.WhisperProcessor, t.WhisperForConditionalGeneration:\n"
        "    kind.from_pretrained(sys.argv[1], local_files_only=True)"
    )
    return median(lambda: python("-c", script, name)).seconds - import_torch()


def _frame(samples: np.ndarray) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = RATE
    return frame


def encode(samples: np.ndarray, codec: Codec, path: Path) -> float:
    def run() -> None:
        path.unlink(missing_ok=True)  # replacing a file would time the disk
        with av.open(str(path), "w", codec.muxer) as container:
            track: Any = container.add_stream(codec.name, codec.rate, layout="mono", format=codec.samples)
            if codec.bit_rate:
                track.bit_rate = codec.bit_rate
            container.mux(track.encode(_frame(samples)) + track.encode(None))

    return median(run).seconds


def decode(path: Path) -> float:
    def run() -> None:
        with av.open(str(path)) as container:
            np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)

    return median(run).seconds


def parse_and_tokenise(folder: Path, text: str) -> float:
    from markdown_it import MarkdownIt
    from tokenizers import ByteLevelBPETokenizer

    files = (str(folder / "CosyVoice-BlankEN" / name) for name in ("vocab.json", "merges.txt"))
    markdown, tokenizer = MarkdownIt(), ByteLevelBPETokenizer(*files)
    return median(lambda: (markdown.parse(text), tokenizer.encode(text))).seconds
