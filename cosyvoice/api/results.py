"""What callers get back."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cosyvoice.audio.encode import audio_file, file_bytes, format_for
from cosyvoice.engine.request import TimedSegment
from cosyvoice.errors import InputError
from cosyvoice.listener.compare import Difference
from cosyvoice.listener.listener import TimedWord
from cosyvoice.llm.generation import FinishReason
from cosyvoice.text import Segment


@dataclass(frozen=True, eq=False)
class Audio:
    """Speech.

    Attributes:
        samples: Mono float32 between -1 and 1, as a NumPy array.
        sample_rate: In Hz.
        finish_reason: "stop", or "length" if the model ran to its limit on any of the text, which usually means babble.
        segments: A `TimedSegment` for each stretch of the text that was spoken in one go.
    """

    samples: np.ndarray = field(repr=False)
    sample_rate: int
    finish_reason: FinishReason | None = None
    segments: tuple[TimedSegment, ...] = field(default=(), repr=False, kw_only=True)

    @property
    def words(self) -> tuple[TimedWord, ...]:
        """Each `TimedWord` of its segments. There are none without `timestamps=True`."""
        return tuple(word for segment in self.segments for word in segment.words or ())

    @property
    def differences(self) -> tuple[Difference, ...]:
        """Each `Difference` that `verify=True` could not mend."""
        return tuple(one for segment in self.segments for one in segment.differences or ())

    @property
    def duration(self) -> float:
        """In seconds."""
        return len(self.samples) / self.sample_rate

    def save(
        self, path: str | os.PathLike[str] | BinaryIO, *, format: str | None = None, sample_rate: int | None = None
    ) -> None:
        """Write a file, which appears only once it is complete.

        Args:
            path: Where. A file that is there is replaced. An open binary file is written to, and left open.
            format: wav, flac, mp3, opus, aac, pcm, mulaw or alaw. By default, what the suffix of its name says.
            sample_rate: Resample to this, in Hz. By default its own, or 8000 for mulaw and alaw.

        Raises:
            InputError: The format or rate is not possible, or the path cannot be written.
        """
        if isinstance(path, str | os.PathLike):
            with audio_file(path, self.sample_rate, format=format, sample_rate=sample_rate) as file:
                file.write(self.samples)
            return
        if isinstance(path, io.TextIOBase) or not hasattr(path, "write"):
            raise InputError(f"Audio is saved to a path or a file opened with 'wb', not to a {type(path).__name__}.")
        name = getattr(path, "name", None)
        if format is None and not (isinstance(name, str) and Path(name).suffix):
            raise InputError('This file has no suffix to tell a format from. Give one, such as format="wav".')
        path.write(file_bytes(self.samples, format or format_for(str(name)), self.sample_rate, sample_rate))


@dataclass(frozen=True, eq=False, kw_only=True)
class Chunk(Audio):
    """A piece of a stream: an `Audio` whose `finish_reason` is None but on a segment's last chunk.

    That chunk alone has the segment in `segments`, and its `words`. A pause is a last chunk of its own, with no text.

    Attributes:
        start: Seconds from the start of the stream.
        text: Its segment as the model was given it; in an interleaved stream, so far.
        source_text: The same, as the caller wrote it, less its markup.
        data: If the stream has a `format`, its next bytes, which may be none. What the codec holds at the end comes in
            one more chunk, with no samples.
    """

    start: float
    text: str
    source_text: str
    data: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Sentence:
    """What `sentences` gives, and `speak_sentence` takes.

    Attributes:
        text: As the model will be given it. It is empty for a pause.
        source_text: As the caller wrote it, less its markup.
        pause: The seconds that the text asks for at this place, or None for words.
        preamble: CosyVoice3's, from the head of the text.
    """

    text: str
    source_text: str
    pause: float | None
    preamble: str
    _segment: Segment = field(repr=False, compare=False)
