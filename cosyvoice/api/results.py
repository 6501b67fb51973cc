"""What callers get back."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cosyvoice.audio.encode import audio_file
from cosyvoice.llm.generation import FinishReason


@dataclass(frozen=True, eq=False)
class Audio:
    """Mono float32 `samples`. `finish_reason` is "length" if any of the text was cut off by the length limit."""

    samples: np.ndarray = field(repr=False)
    sample_rate: int
    finish_reason: FinishReason | None = None

    @property
    def duration(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: str | os.PathLike[str], *, format: str | None = None, sample_rate: int | None = None) -> None:
        """Write a file, in the format that its suffix names unless one is given."""
        with audio_file(Path(path), self.sample_rate, format=format, sample_rate=sample_rate) as file:
            file.write(self.samples)


@dataclass(frozen=True, eq=False, kw_only=True)
class Chunk(Audio):
    """A piece of a stream. `finish_reason` is None but on a segment's last chunk."""

    start: float  # seconds from the start of the stream
    text: str  # the segment as the model was given it; in an interleaved stream, so far
    source_text: str  # the same, as the caller wrote it
