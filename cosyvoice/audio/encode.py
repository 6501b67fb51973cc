"""Encoding mono samples as they are made, into a stream of bytes or a file."""

import io
import numbers
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import numpy as np

from cosyvoice._files import atomic_path, check_destination, is_stream
from cosyvoice.audio import signals_deferred
from cosyvoice.errors import InputError

_MIN_RATE, _MAX_RATE = 8_000, 96_000
_MPEG_RATES = (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)


@dataclass(frozen=True)
class _Format:
    media_type: str
    suffixes: tuple[str, ...]
    muxer: str
    codec: str
    sample_type: str = "s16"
    rates: tuple[int, ...] = ()  # empty: any
    max_bit_rate: int = 0  # zero: the codec has no choice
    stream_options: Mapping[str, str] = field(default_factory=dict)
    file_options: Mapping[str, str] = field(default_factory=dict)
    default_rate: int = 0  # zero: the source's
    # The codec's options in a stream. At its default effort, the streams of one card would take a core or more.
    stream_effort: Mapping[str, str] = field(default_factory=dict)


_FORMATS = {
    "wav": _Format("audio/wav", (".wav",), "wav", "pcm_s16le", file_options={"rf64": "auto"}),
    "flac": _Format("audio/flac", (".flac",), "flac", "flac", stream_options={"metadata_header_padding": "0"}),
    "mp3": _Format(
        "audio/mpeg",
        (".mp3",),
        "mp3",
        "libmp3lame",
        "fltp",
        _MPEG_RATES,
        128_000,
        {"id3v2_version": "0"},
        stream_effort={"compression_level": "7", "reservoir": "0"},  # a reservoir of bits holds frames back
    ),
    "opus": _Format(
        "audio/ogg",
        (".opus", ".ogg"),
        "ogg",
        "libopus",
        "flt",
        (8_000, 12_000, 16_000, 24_000, 48_000),
        64_000,
        {"page_duration": "20000"},  # microseconds; by default a page is held until it has a second
        stream_effort={"compression_level": "5"},
    ),
    "aac": _Format(
        "audio/aac",
        (".aac",),
        "adts",
        "aac",
        "fltp",
        (*_MPEG_RATES, 64_000, 88_200, 96_000),
        96_000,
        stream_effort={"aac_coder": "fast"},
    ),
    "pcm": _Format("audio/pcm", (".pcm", ".raw"), "s16le", "pcm_s16le"),
    # These have no header, and telephones and players take them for 8 kHz.
    "mulaw": _Format("audio/x-mulaw", (".mulaw", ".ulaw"), "mulaw", "pcm_mulaw", default_rate=8_000),
    "alaw": _Format("audio/x-alaw", (".alaw",), "alaw", "pcm_alaw", default_rate=8_000),
}
FORMATS = tuple(_FORMATS)


def media_type(format: str) -> str:
    """The Content-Type of a stream in `format`."""
    return _format(format).media_type


def format_for(path: str | os.PathLike[str]) -> str:
    """The format that the suffix of `path` stands for."""
    by_suffix = {suffix: name for name, spec in _FORMATS.items() for suffix in spec.suffixes}
    try:
        return by_suffix[Path(path).suffix.lower()]
    except KeyError:
        raise InputError(f"Cannot tell an audio format from {path}. End it in one of {', '.join(by_suffix)}.") from None


class StreamEncoder:
    """One continuous stream, for a pipe or a response: send what `encode` returns, and last what `finish` does."""

    def __init__(self, format: str, source_rate: int, sample_rate: int | None = None) -> None:
        self.source_rate, self.sample_rate = source_rate, _output_rate(format, source_rate, sample_rate)
        spec = _format(format)
        self.is_quick = spec.codec.startswith("pcm_")  # quicker than a hop to another thread would be
        self._bytes = _Outbox()
        options = {"flush_packets": "1", **spec.stream_options}
        # The commonest stream needs no FFmpeg, which takes longer to open than all its chunks take to convert.
        is_bare = format == "pcm" and self.sample_rate == source_rate
        self._muxer = (
            None if is_bare else _Muxer(self._bytes, spec, source_rate, self.sample_rate, options, spec.stream_effort)
        )

    def encode(self, samples: np.ndarray) -> bytes:
        """Take the next float samples, and return the bytes that are ready, which may be none."""
        if self._muxer is None:
            return np.minimum(np.rint(_in_range(samples) * 32768), 32767).astype("<i2").tobytes()
        self._muxer.write(samples)
        return self._bytes.take()

    def finish(self) -> bytes:
        """Return what the resampler and the codec still held."""
        if self._muxer:
            self._muxer.finish()
        return self._bytes.take()


class FileEncoder:
    """A whole file with true headers, kept in a nameless temporary one: `encode` all, `finish`, `read`, `close`."""

    def __init__(self, format: str, source_rate: int, sample_rate: int | None = None) -> None:
        spec, rate = _format(format), _output_rate(format, source_rate, sample_rate)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._muxer = _Muxer(self._file, spec, source_rate, rate, spec.file_options)
        self._lock = threading.Lock()  # a caller that gives up closes it while another thread may still encode

    def encode(self, samples: np.ndarray) -> None:
        with self._lock:
            self._muxer.write(samples)

    def finish(self) -> int:
        """Return the file's size in bytes."""
        with self._lock:
            self._muxer.finish()
            size = self._file.seek(0, os.SEEK_END)
            self._file.seek(0)
            return size

    def read(self, size: int) -> bytes:
        return self._file.read(size)

    def close(self) -> None:
        with self._lock, suppress(OSError):  # a full disk has been reported already
            self._muxer.abandon()
            self._file.close()


def file_bytes(samples: np.ndarray, format: str, source_rate: int, sample_rate: int | None = None) -> bytes:
    """A whole file, with true headers."""
    spec, rate = _format(format), _output_rate(format, source_rate, sample_rate)
    muxer = _Muxer(file := io.BytesIO(), spec, source_rate, rate, spec.file_options)
    muxer.write(samples)
    muxer.finish()
    return file.getvalue()


@dataclass(frozen=True)
class AudioWriter:
    """An open audio file: `write` appends float samples."""

    write: Callable[[np.ndarray], None]


@contextmanager
def audio_file(
    path: str | os.PathLike[str], source_rate: int, *, format: str | None = None, sample_rate: int | None = None
) -> Iterator[AudioWriter]:
    """Write audio to `path`, which appears only if the block succeeds. A device or pipe gets a stream instead."""
    path = Path(os.path.expanduser(path))
    check_destination(path)
    if format is None:
        format = "wav" if is_stream(path) and not path.suffix else format_for(path)
    if is_stream(path):
        encoder = StreamEncoder(format, source_rate, sample_rate)
        with path.open("ab") as device:

            def send(samples: np.ndarray) -> None:
                device.write(encoder.encode(samples))
                device.flush()

            yield AudioWriter(send)
            device.write(encoder.finish())
        return
    spec, sample_rate = _format(format), _output_rate(format, source_rate, sample_rate)
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        muxer = _Muxer(file, spec, source_rate, sample_rate, spec.file_options)
        try:
            yield AudioWriter(muxer.write)
            muxer.finish()
        finally:
            muxer.abandon()


def _format(name: str) -> _Format:
    if name not in FORMATS:
        raise InputError(f"Unknown audio format {name!r}. Choose one of {', '.join(FORMATS)}.")
    return _FORMATS[name]


def _output_rate(format: str, source_rate: int, sample_rate: int | None) -> int:
    rate = (_format(format).default_rate or source_rate) if sample_rate is None else sample_rate
    rates = _format(format).rates
    if not isinstance(rate, numbers.Integral) or int(rate) not in (rates or range(_MIN_RATE, _MAX_RATE + 1)):
        choice = f"one of {', '.join(map(str, rates))}" if rates else f"a whole number from {_MIN_RATE} to {_MAX_RATE}"
        raise InputError(f"{format} cannot have a sample rate of {rate!r}. Choose {choice}.")
    return int(rate)


def _in_range(samples: np.ndarray) -> np.ndarray:
    return np.clip(np.nan_to_num(np.asarray(samples, np.float32)), -1, 1)


class _Outbox:
    """A file that cannot seek, so that FFmpeg writes headers which need no correcting later."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


class _Muxer:
    """Resamples, encodes and writes into one container, keeping the filters' state between calls."""

    @signals_deferred()
    def __init__(
        self,
        file: Any,
        spec: _Format,
        source_rate: int,
        rate: int,
        options: Mapping[str, str],
        effort: Mapping[str, str] = {},
    ) -> None:
        import av

        # bitexact leaves out the encoder's name, so a WAV stream has the 44-byte header that simple clients skip.
        self._container = av.open(file, "w", spec.muxer, container_options={"fflags": "+bitexact", **options})
        # Some PyAV versions crash if the garbage collector finds a container open, as after a client hangs up.
        self.abandon = weakref.finalize(self, _close_quietly, self._container)
        track = self._container.add_stream(spec.codec, rate, dict(effort), layout="mono", format=spec.sample_type)
        self._track = cast("av.AudioStream", track)
        self._lossy = spec.max_bit_rate > 0
        if self._lossy:
            self._track.bit_rate = min(spec.max_bit_rate, 4 * rate)
        self._container.start_encoding()
        self._source_rate = source_rate
        self._position = 0

    @signals_deferred()
    def write(self, samples: np.ndarray) -> None:
        import av

        if not self.abandon.alive:
            raise ValueError("The audio has been finished.")
        row = _in_range(samples).reshape(1, -1)
        if row.size == 0:
            return
        frame = av.AudioFrame.from_ndarray(row, "flt", "mono")
        frame.sample_rate, frame.time_base = self._source_rate, Fraction(1, self._source_rate)
        frame.pts = self._position
        self._position += row.size
        self._container.mux(self._track.encode(frame))

    @signals_deferred()
    def finish(self) -> None:
        if self.abandon.alive:
            if self._lossy and self._position == 0:  # players reject these formats if they hold no frame
                self.write(np.zeros(self._source_rate // 100))
            self._container.mux(self._track.encode(None))
            self._container.close()
            self.abandon.detach()


@signals_deferred()
def _close_quietly(container: Any) -> None:
    with suppress(Exception):  # it would hide the error for which the audio was abandoned
        container.close()
