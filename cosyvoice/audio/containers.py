"""Decoding an audio file that nobody vouches for, with FFmpeg confined to the bytes of that file."""

import re
import warnings
from collections.abc import Generator, Iterator
from typing import IO, TYPE_CHECKING

import numpy as np

from cosyvoice.errors import CosyVoiceWarning, InputError

if TYPE_CHECKING:
    from av import AudioFrame, Packet
    from av.container import InputContainer

# Self-contained formats only: a playlist or a concat script would name other things to open.
_CONTAINERS = ("wav", "w64", "aiff", "caf", "au", "flac", "mp3", "aac", "mov", "ogg", "matroska", "amr")
_PCM = ("u8", "s8", "alaw", "mulaw", *(s + e for s in ("s16", "s24", "s32", "f32", "f64") for e in ("le", "be")))
_DECODERS = (
    *("flac", "alac", "mp3float", "mp3", "mp2float", "mp2", "aac", "vorbis", "libvorbis", "opus", "libopus"),
    *("amrnb", "amrwb", "gsm_ms", "adpcm_ms", "adpcm_ima_wav", "adpcm_ima_qt"),
    *(f"pcm_{name}" for name in _PCM),
)
_OPTIONS = {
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
_REMEDY = "Use a wav, flac, mp3, m4a, ogg, opus or webm recording."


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


class _Heard:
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


def decoded_frames(file: IO[bytes]) -> Generator[tuple[np.ndarray, int, bool], None, None]:
    """Yield the first audio track piece by piece: float32 [channels, n], its rate, and whether its codec pads it."""
    import av

    start = file.read(16)
    file.seek(0)
    for signature, name in _OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise InputError(f"The file is {name}, which is not supported. {_REMEDY}")
    try:
        with av.open(_Nameless(file), "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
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
        raise InputError(f"The file is not audio, or is damaged. {_REMEDY}") from error


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    if not container.streams.audio:
        raise InputError(f"The file has no audio track. {_REMEDY}")
    track = container.streams.audio[0]
    if track.codec_context is None or track.codec_context.name not in _DECODERS:
        name = f" ({track.codec_context.name})" if track.codec_context else ""
        raise InputError(f"The audio's codec{name} is not supported. {_REMEDY}")
    bad_packets, heard = 0, _Heard(container)
    for packet in container.demux(track):
        try:
            frames = [frame for frame in track.decode(packet) if frame.samples]
        except av.InvalidDataError:
            frames, bad_packets = [], bad_packets + 1
            if bad_packets > _MAX_BAD_PACKETS:
                raise
        yield from frames
        heard.add(packet, frames)
        if packet.size == 0:  # the decoder is flushed; PyAV stumbles if it goes on to tracks that appeared midway
            break
    if (lost := heard.lost_seconds()) > max(0.25, heard.seconds / 50):
        message = f"The recording is damaged: about {lost:.1f} s of it cannot be read. Export or copy it again."
        warnings.warn(message, CosyVoiceWarning, stacklevel=2)
