"""Turning audio, in whatever form it is given, into checked mono samples.

Nobody vouches for a file, so FFmpeg is confined to its bytes.
"""

import io
import numbers
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import IO, TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from cosyvoice.audio import signals_deferred
from cosyvoice.audio.silence import levels as frame_levels
from cosyvoice.errors import CosyVoiceWarning, InputError

if TYPE_CHECKING:
    import torch
    from av import AudioFrame, Packet
    from av.container import InputContainer

Samples: TypeAlias = "np.ndarray | torch.Tensor"
AudioSource: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | Samples | tuple[Samples, int] | Clip"

MIN_PROMPT_SECONDS = 0.3
MAX_PROMPT_SECONDS = 30.0

_MIN_RATE, _MAX_RATE = 4_000, 192_000
_MAX_CHANNELS = 64
_SILENT_PEAK = 1e-3  # -60 dB
_UNSCALED_PEAK = 100.0  # float recordings may overshoot 1, but not by this much
_PIPE_BYTES_PER_SECOND = 48_000 * 2 * 4  # stereo float32
_MAX_SECONDS_WITH_SILENCE = 120.0
_FRAME_SECONDS = 0.02
_MARGIN_SECONDS = 0.25  # of silence, kept at each end of a prompt that has to be trimmed
_MAX_PADDING = 4096  # samples: an encoder's delay and its last frame
_MIN_SPEECH_SECONDS = 0.5
# Self-contained formats only: a playlist or a concat script would name other things to open.
_CONTAINERS = ("wav", "w64", "aiff", "caf", "au", "flac", "mp3", "aac", "mov", "ogg", "matroska", "amr")
_PCM = ("u8", "s8", "alaw", "mulaw", *(s + e for s in ("s16", "s24", "s32", "f32", "f64") for e in ("le", "be")))
_DECODERS = (
    *("flac", "alac", "mp3float", "mp3", "mp2float", "mp2", "aac", "vorbis", "libvorbis", "opus", "libopus"),
    *("amrnb", "amrwb", "gsm_ms", "adpcm_ms", "adpcm_ima_wav", "adpcm_ima_qt"),
    *(f"pcm_{name}" for name in _PCM),
)
_FFMPEG_OPTIONS = {
    "format_whitelist": ",".join(_CONTAINERS),
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_DECODERS),  # probing would otherwise decode video and cover art
    "max_streams": "32",
}
# A tag between frames, or a cut-off last frame, is ordinary; more than a few mean that sound was lost.
_MAX_BAD_PACKETS = 4
_MAX_FRAME_BYTES = 8192  # of mp3 and ADTS, whose parsers put whatever they cannot read into a packet
_PADDED = ("mp3float", "mp3", "mp2float", "mp2", "aac", "opus", "libopus", "vorbis", "libvorbis", "amrnb", "amrwb")
# Recordings that are not read, by how they start.
_OTHER_FORMATS = {
    rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11": "WMA or WMV",
    rb"RIFF....AVI ": "AVI",
    rb"FLV\x01": "FLV",
    rb"MAC \x96\x0f": "Monkey's Audio",
    rb"wvpk": "WavPack",
    rb"\.RMF|\.ra\xfd": "RealAudio",
    rb"\x02?#!SILK": "SILK, as WeChat saves voice messages",
    rb"MThd": "MIDI",
}
_FORMAT_REMEDY = "Use a wav, flac, mp3, m4a, ogg, opus or webm recording."
_Pace = Callable[[Iterator[Any]], Iterator[Any]]


class MissingAudioError(InputError, FileNotFoundError):
    """There is no file at the path given."""


@dataclass(frozen=True)
class Clip:
    """Mono float32 samples and their rate."""

    samples: np.ndarray
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples.size / self.rate


def with_rate(source: AudioSource, rate: int = 16_000) -> AudioSource:
    """For the calls of FunAudioLLM/CosyVoice, in which bare samples have an agreed rate. Other sources pass through."""
    return (cast(Samples, source), rate) if hasattr(source, "__array__") else source


def read_audio(source: AudioSource) -> Clip:
    """Read a path, bytes, a binary file or `(samples, rate)`, and mix the channels."""
    return _read(source, None)[0]


def read_beginning(source: AudioSource, pace: _Pace = iter) -> Clip:
    """Up to the first two minutes. `pace` may rest between a file's frames, which are decoded under the GIL."""
    return _read(source, _MAX_SECONDS_WITH_SILENCE, cut=True, pace=pace)[0]


@contextmanager
def _unreadable_by_default() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.code = error.code or "audio_unreadable"
        raise


@_unreadable_by_default()
def _read(source: AudioSource, max_seconds: float | None, cut: bool = False, pace: _Pace = iter) -> tuple[Clip, bool]:
    """The audio, and whether a codec may have padded it. What is too long is refused, unless it may be `cut`."""
    is_padded = False
    if isinstance(source, Clip):
        clip = _from_samples(source.samples, source.rate, max_seconds, cut)
    elif isinstance(source, tuple) and len(source) == 2:
        # scipy and Gradio put the rate first.
        samples, rate = source[::-1] if isinstance(source[0], numbers.Real) else source
        clip = _from_samples(samples, rate, max_seconds, cut)
    elif hasattr(source, "__array__"):
        raise InputError("Samples alone do not tell their rate. Pass (samples, rate), such as (samples, 16000).")
    else:
        with _seekable_file(source, max_seconds) as file:
            clip, is_padded = _from_file(file, max_seconds, cut, pace)
    if not np.isfinite(clip.samples).all():
        raise InputError("The audio holds samples that are not finite (NaN or infinity). Record or export it again.")
    if (peak := np.abs(clip.samples).max()) > _UNSCALED_PEAK:
        raise InputError(f"The audio's samples reach {peak:g}. Scale them to between -1 and 1, or pass them as int16.")
    return clip, is_padded


def read_prompt(source: AudioSource) -> Clip:
    """Read a recording to take a voice from, refusing one that cannot give a voice."""
    clip, is_padded = _read(source, _MAX_SECONDS_WITH_SILENCE)
    if clip.seconds < MIN_PROMPT_SECONDS:
        raise InputError(
            f"The prompt audio is too short: {clip.seconds:.3g} s, under the minimum of {MIN_PROMPT_SECONDS} s. "
            "Use 3 to 10 s of clear speech.",
            code="audio_too_short",
        )
    if np.abs(clip.samples - clip.samples.mean()).max() < _SILENT_PEAK:
        raise InputError(
            "The prompt audio is silent. Check the microphone, and use 3 to 10 s of clear speech.", code="audio_silent"
        )
    levels = frame_levels(clip.samples, frame := round(clip.rate * _FRAME_SECONDS))
    floor, peak = np.percentile(levels, 10), levels.max()
    sounding = np.flatnonzero(levels >= np.clip(3 * floor, peak / 100, peak / 10))
    if clip.seconds > MAX_PROMPT_SECONDS:
        end = clip.samples.size if sounding[-1] == len(levels) - 1 else (sounding[-1] + 1) * frame
        clip = _trimmed(clip, sounding[0] * frame, end, _MAX_PADDING * is_padded)
    is_steady = peak < 2 * floor and clip.seconds >= 1
    if is_steady or sounding.size * _FRAME_SECONDS < min(_MIN_SPEECH_SECONDS, len(levels) * _FRAME_SECONDS / 2):
        cause = "only steady noise" if is_steady else f"only {sounding.size * _FRAME_SECONDS:.1f} s of sound"
        message = f"The prompt audio holds almost no speech: {cause}. Use 3 to 10 s of clear speech."
        warnings.warn(message, CosyVoiceWarning, stacklevel=2)
    return clip


def _trimmed(clip: Clip, start: int, end: int, padding: int) -> Clip:
    limit = int(MAX_PROMPT_SECONDS * clip.rate)
    if end - start > limit + padding:
        raise _too_long()
    margin = int(np.clip((limit - (end - start)) // 2, 0, _MARGIN_SECONDS * clip.rate))
    return Clip(clip.samples[max(start - margin, 0) : end + margin][:limit].copy(), clip.rate)


def _from_samples(samples: Any, rate: Any, max_seconds: float | None, cut: bool) -> Clip:
    rate = _checked_rate(rate)
    array = _as_array(samples)
    if array.size == 0:
        raise _empty()
    channels = np.atleast_2d(array.squeeze())
    if channels.ndim > 2 or min(channels.shape) > _MAX_CHANNELS:
        raise InputError(f"Samples of shape {array.shape} are not audio. Pass [n], [channels, n] or [n, channels].")
    if channels.shape[0] > channels.shape[1]:
        channels = channels.T
    if max_seconds is not None and _is_past(channels.shape[1], rate, max_seconds, cut):
        channels = channels[:, : int(max_seconds * rate)]
    return Clip(_mono(_full_scale(channels)), rate)


def _as_array(samples: Any) -> np.ndarray:
    if hasattr(samples, "detach"):  # a tensor, perhaps on a GPU or of a type that numpy lacks
        samples = samples.detach().cpu()
        return (samples.float() if samples.is_floating_point() else samples).numpy()
    try:
        return np.asarray(samples)
    except ValueError as error:
        raise InputError("The samples do not form an array. Pass channels of equal length.") from error


def _full_scale(samples: np.ndarray) -> np.ndarray:
    kind, bits = samples.dtype.kind, 8 * samples.dtype.itemsize
    if kind == "f":
        return samples
    if kind == "i" and bits == 64:
        # No recording has 64 bits: these are Python integers, whose scale is only plain if they fit 16.
        if samples.min() >= -(2**15) and samples.max() < 2**15:
            return samples / 2**15
    elif kind in "iu" and bits < 64:
        return samples / 2.0 ** (bits - 1) - (kind == "u")
    raise InputError(f"Samples of type {samples.dtype} cannot be read as audio. Pass float32, int16 or int32.")


def _mono(channels: np.ndarray) -> np.ndarray:
    """The channels' average, or the loudest if they cancel, as when one is wired the wrong way round."""
    with np.errstate(invalid="ignore", over="ignore"):  # non-finite samples are refused later, with a message
        if len(channels) == 1:
            return channels[0].astype(np.float32)
        average, powers = channels.mean(0, np.float64), np.array([channel.var(dtype=float) for channel in channels])
        # Unrelated channels add up to the sum of their powers.
        cancel = average.var() * len(channels) ** 2 < powers.sum() / 4
        return (channels[powers.argmax()] if cancel else average).astype(np.float32)


def _from_file(file: IO[bytes], max_seconds: float | None, cut: bool, pace: _Pace) -> tuple[Clip, bool]:
    pieces: list[np.ndarray] = []
    count = rate = 0
    is_padded = False
    with signals_deferred(), closing(_decoded_frames(file)) as frames:
        for channels, frame_rate, padded in pace(frames):
            rate = rate or _checked_rate(frame_rate)
            if frame_rate != rate:
                raise InputError("The audio changes its sample rate midway. Export it again as one recording.")
            # Counted while decoding, since a header's duration can be missing, estimated or false.
            count += channels.shape[1]
            pieces.append(channels)
            is_padded = padded
            if max_seconds is not None and _is_past(count, rate, max_seconds, cut):
                break
    if count == 0:
        raise _empty()
    parts = (_mono(np.concatenate(list(part), axis=1)) for _, part in groupby(pieces, key=len))
    return Clip(np.concatenate(list(parts)), rate), is_padded


@contextmanager
def _seekable_file(source: Any, max_seconds: float | None) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            file = stack.enter_context(_open(source))
        elif isinstance(source, bytes | bytearray | memoryview):
            file = io.BytesIO(source)
        elif isinstance(source, io.TextIOBase):
            raise InputError("The audio file is open as text. Open it with mode 'rb'.")
        elif hasattr(source, "read"):
            file = source
        else:
            raise InputError(
                f"Audio cannot be read from {type(source).__name__}. "
                "Pass a path, bytes, a binary file or (samples, rate)."
            )
        if getattr(file, "closed", False):
            raise InputError("The audio file is closed. Pass an open file, or its path.")
        if not (hasattr(file, "seekable") and file.seekable()):  # m4a keeps its index at the end
            copy = stack.enter_context(tempfile.TemporaryFile())
            _copy_pipe(file, copy, max_seconds)
            file = copy
        file.seek(0)
        if not file.read(1):
            raise _empty()
        file.seek(0)
        yield file


def _open(path: str | os.PathLike[str]) -> IO[bytes]:
    shown = repr(os.fspath(path)[:300])
    try:
        return open(os.path.expanduser(path), "rb")
    except (FileNotFoundError, NotADirectoryError) as error:
        remedy = "URLs are not fetched: download it first." if "://" in shown else "Check the path."
        raise MissingAudioError(f"There is no audio file at {shown}. {remedy}") from error
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot open {shown}: {reason}. Pass a readable audio file.") from error


def _copy_pipe(pipe: IO[bytes], copy: IO[bytes], max_seconds: float | None) -> None:
    if max_seconds is None:
        shutil.copyfileobj(pipe, copy)
        return
    while block := pipe.read(1 << 16):
        copy.write(block)
        if copy.tell() > (max_seconds + 1) * _PIPE_BYTES_PER_SECOND:
            raise _too_long()


def _checked_rate(rate: Any) -> int:
    if not isinstance(rate, numbers.Real) or not _MIN_RATE <= float(rate) <= _MAX_RATE or float(rate) % 1:
        raise InputError(
            f"A sample rate of {rate!r:.40} cannot be used. Give a whole number from {_MIN_RATE} to {_MAX_RATE} Hz."
        )
    return int(float(rate))


def _is_past(count: int, rate: int, max_seconds: float, cut: bool) -> bool:
    if count > max_seconds * rate and not cut:
        raise _too_long()
    return count > max_seconds * rate


def _too_long() -> InputError:
    limit = f"{MAX_PROMPT_SECONDS:g} s, or {_MAX_SECONDS_WITH_SILENCE:g} s with its silent ends"
    return InputError(
        f"The audio is too long: over the limit of {limit}. Trim it, or let `transcribe` pick a part.",
        code="audio_too_long",
    )


def _empty() -> InputError:
    return InputError("The audio is empty. Check that the recording was saved, and give it again.")


class _Nameless:
    """A file without its name, from which FFmpeg would guess a format."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.read, self.tell = file.read, file.tell

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # an offset from a false header
            return -1
        return self._file.tell()


class _Coverage:
    """FFmpeg skips damage without an error. It shows as a gap: in time, or in bytes where a format keeps no time."""

    def __init__(self, container: "InputContainer") -> None:
        self.seconds = 0.0
        self._by_bytes = container.format.name in ("mp3", "aac")
        self._bytes = 0
        self._start: float | None = None
        self._end = float(container.size or 0) if container.format.name == "aac" else 0.0
        if container.format.name in ("flac", "matroska,webm") and len(container.streams) == 1:
            self._end = (container.duration or 0) / 1e6  # elsewhere it is a guess, or that of a video

    def add(self, packet: "Packet", frames: list["AudioFrame"]) -> None:
        seconds = sum(frame.samples / max(frame.sample_rate, 1) for frame in frames)
        self.seconds += seconds
        if not frames or (self._by_bytes and packet.size > _MAX_FRAME_BYTES):
            return
        self._bytes += packet.size
        start, size = (packet.pos, packet.size) if self._by_bytes else (frames[0].time, seconds)
        if start is not None:
            self._start, self._end = start if self._start is None else self._start, max(self._end, start + size)

    def lost_seconds(self) -> float:
        span = 0 if self._start is None else self._end - self._start
        return (span / max(self._bytes, 1) * self.seconds if self._by_bytes else span) - self.seconds


def _decoded_frames(file: IO[bytes]) -> Generator[tuple[np.ndarray, int, bool], None, None]:
    """Yield the first audio track piece by piece: float32 [channels, n], its rate, and whether its codec pads it."""
    import av

    start = file.read(16)
    file.seek(0)
    for signature, name in _OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise InputError(f"The file is {name}, which is not supported. {_FORMAT_REMEDY}")
    try:
        with av.open(_Nameless(file), "r", container_options=_FFMPEG_OPTIONS, metadata_errors="ignore") as container:
            layout = None
            for frame in _frames(container):
                if layout != (layout := (frame.format.name, frame.layout.name, frame.sample_rate)):
                    to_float = av.AudioResampler("flt")
                    is_padded = container.streams.audio[0].codec_context.name in _PADDED
                for packed in to_float.resample(frame):
                    yield packed.to_ndarray().reshape(packed.samples, -1).T, packed.sample_rate, is_padded
    except InputError:
        raise
    except (av.FFmpegError, ValueError) as error:
        raise InputError(f"The file is not audio, or is damaged. {_FORMAT_REMEDY}") from error


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    if not container.streams.audio:
        raise InputError(f"The file has no audio track. {_FORMAT_REMEDY}")
    track = container.streams.audio[0]
    if track.codec_context is None or track.codec_context.name not in _DECODERS:
        name = f" ({track.codec_context.name})" if track.codec_context else ""
        raise InputError(f"The audio's codec{name} is not supported. {_FORMAT_REMEDY}")
    bad_packets, coverage = 0, _Coverage(container)
    for packet in container.demux(track):
        try:
            frames = [frame for frame in track.decode(packet) if frame.samples]
        except av.InvalidDataError:
            frames, bad_packets = [], bad_packets + 1
            if bad_packets > _MAX_BAD_PACKETS:
                raise
        yield from frames
        coverage.add(packet, frames)
        if packet.size == 0:  # the decoder is flushed; PyAV stumbles if it goes on to tracks that appeared midway
            break
    if (lost := coverage.lost_seconds()) > max(0.25, coverage.seconds / 50):
        message = f"The recording is damaged: about {lost:.1f} s of it cannot be read. Export or copy it again."
        warnings.warn(message, CosyVoiceWarning, stacklevel=2)
