"""The questions that the listener answers. Each is asked in steps, which a worker or `to_end` runs."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import groupby
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from cosyvoice._concurrency import run_in_thread
from cosyvoice.audio.decode import MAX_PROMPT_SECONDS, Clip
from cosyvoice.audio.resample import resample
from cosyvoice.audio.silence import FRAME_SECONDS, is_sounding, levels, quiet_windows
from cosyvoice.errors import EngineError, InputError
from cosyvoice.listener.compare import Difference, comparable_words, differences
from cosyvoice.listener.whisper import RATE, Encoded, Span, Steps, T, Whisper, align
from cosyvoice.text import Segment
from cosyvoice.text.characters import is_unspaced
from cosyvoice.text.language import OTHER, detect, short_code
from cosyvoice.text.reader import Word
from cosyvoice.text.segments import last_mark
from cosyvoice.text.written import written_words

# After this, Whisper is less inclined to mend the speaker's grammar.
_VERBATIM = {
    "en": "So I I think we could could go there but she said said nothing. "
    "Cat sat mat. Weather cold cold and he not know what do."
}
_SUSPECT_LETTERS = 4.5  # of time that a word has to spare, at its segment's pace
_WINDOW_SECONDS = 24  # of a long recording, in which a prompt is looked for
_SHORTEST_SECONDS, _LONGEST_SECONDS = 5, 15  # of a prompt; a longer one slows every request
_EDGE_SECONDS = 0.2  # the most silence that is kept beside a word
_DOUBT_SECONDS = 0.04  # of a word's time


@dataclass(frozen=True)
class TimedWord:
    """A word of the text, and when it is said.

    Attributes:
        text: As it was written, with its punctuation. "$12" is one word, and so is a Chinese or Japanese character.
        start, end: In seconds, from the start of the audio or the stream.
        spaced: Whether a space comes between it and the word before.
    """

    text: str
    start: float
    end: float
    spaced: bool = True


class Verdict(NamedTuple):
    differences: list[Difference]
    clip: Clip
    encoded: Encoded | None  # of that clip, so that timing its words need not encode it again


class Listener:
    def __init__(self, model: str, device: torch.device) -> None:
        """`model` is Whisper's hub id or folder. Nothing is loaded until `load`."""
        self._model, self._device, self._loading = model, device, threading.Lock()
        self._loaded: Whisper | None = None

    def load(self) -> Whisper:
        """Call it before any question, where a download holds up nobody else."""
        with self._loading:
            if self._loaded is None:
                if not all(map(find_spec, ("transformers", "jiwer"))):
                    raise MissingListenerError("This needs Whisper. Install its extra: pip install '.[listener]'")
                self._loaded = run_in_thread(lambda: Whisper(self._model, self._device))
            return self._loaded

    def unload(self) -> None:
        self._loaded = None

    @property
    def _whisper(self) -> Whisper:
        if (whisper := self._loaded) is None:
            raise EngineError("Whisper has been closed with its model.")
        return whisper

    def transcribe(self, clip: Clip, language: str | None = None) -> Steps[str]:
        return (yield from self._hear(_at_rate(clip), language, padded=True))[0]

    def choose_prompt(self, clip: Clip) -> Steps[tuple[Clip, str]]:
        """The recording, or a clean stretch of a long one, and what that says."""
        if clip.seconds > MAX_PROMPT_SECONDS:
            clip = yield from _cleanest_window(clip)
            heard, encoded = yield from self._hear(samples := _at_rate(clip), None, padded=True)
            if words := [word.text for word in written_words([Word(heard, heard)])]:
                clip = _between_words(clip, words, (yield from align(self._whisper, samples, words, None, encoded)))
        if not any(map(str.isalnum, heard := (yield from self.transcribe(clip)))):
            raise InputError(
                "No words were heard in the recording. Use 3 to 10 s of clear speech.", code="audio_silent"
            )
        return clip, heard

    def check(self, clip: Clip, segment: Segment, language: str | None) -> Steps[Verdict]:
        samples, language = _at_rate(clip), _language_of(segment, language)
        heard, encoded = yield from self._hear(samples, language, example=_VERBATIM.get(language or "", ""))
        if found := differences(segment.text, heard):
            return Verdict(found, clip, encoded)
        # Whisper tidies away a repeat or a false start. It leaves a word with time to spare, which is heard alone.
        words = [word.text for word in written_words([Word(segment.text, segment.text)])]
        spans = yield from align(self._whisper, samples, words, language, encoded)
        if suspect := _most_drawn_out(words, spans):
            text, start, end = suspect
            heard, _ = yield from self._hear(samples[round(start * RATE) : round(end * RATE)], language)
            found = [one for one in differences(text, heard) if len(one.heard.split()) > len(one.expected.split())]
        return Verdict(found, clip, encoded)

    def time_words(
        self, clip: Clip, segment: Segment, language: str | None, offset: float, verdict: Verdict | None = None
    ) -> Steps[list[TimedWord]]:
        words = written_words(segment.words or [Word(segment.text, segment.source)])
        spoken, language = [word.text for word in words], _language_of(segment, language)
        encoded = verdict.encoded if verdict and np.array_equal(verdict.clip.samples, clip.samples) else None
        spans = yield from align(self._whisper, _at_rate(clip), spoken, language, encoded)
        times = [(round(offset + span.start, 3), round(offset + span.end, 3)) for span in spans]
        return [
            TimedWord(" ".join(word.source.split()), start, end, _is_spaced(words, index))
            for index, (word, (start, end)) in enumerate(zip(words, times, strict=True))
        ]

    def _hear(
        self, samples: np.ndarray, language: str | None, *, padded: bool = False, example: str = ""
    ) -> Steps[tuple[str, Encoded | None]]:
        """The words, and the encoding if one held all the samples."""
        whisper, texts, encoded = self._whisper, [], None
        for window in quiet_windows(Clip(samples, RATE)) if len(samples) else []:
            encoded = yield from whisper.encode(window.samples, language, padded=padded)
            texts.append((yield from whisper.transcribe(encoded, example)))
        return " ".join(texts), encoded if len(texts) == 1 else None


class MissingListenerError(EngineError, InputError):
    """The request is at fault too: trying it again cannot help, and a server may say why."""


@torch.inference_mode()
def to_end(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def _most_drawn_out(words: Sequence[str], spans: Sequence[Span]) -> tuple[str, float, float] | None:
    """Its text, start and end. A word that the text itself repeats counts as one, since its copies share their time."""
    pace, found, most = median([span.sound / span.letters for span in spans] or [0]), None, 0.0
    for _, run in groupby(zip(words, spans, strict=True), lambda pair: comparable_words(pair[0])):
        texts, own = zip(*run, strict=True)
        if (spare := sum(span.sound - span.letters * pace for span in own) - _SUSPECT_LETTERS * pace) > most:
            found, most = (" ".join(texts), own[0].start, own[-1].end), spare
    return found


def _at_rate(clip: Clip) -> np.ndarray:
    return resample(clip.samples, clip.rate, RATE) if len(clip.samples) else clip.samples


def _language_of(segment: Segment, asked: str | None) -> str | None:
    language = short_code(asked) or detect(segment.text, None)[0]
    return None if language == OTHER else language


def _is_spaced(words: Sequence[Word], index: int) -> bool:
    first = words[index].source[:1]
    return first.isspace() or not (index or is_unspaced(first))


def _cleanest_window(clip: Clip) -> Steps[Clip]:
    """Well above its noise, mostly speech, and not clipped."""
    size, frame = _WINDOW_SECONDS * clip.rate, round(FRAME_SECONDS * clip.rate)

    def merit(start: int) -> float:
        samples = clip.samples[start : start + size]
        loudness = levels(samples, frame)
        seconds = loudness[: len(loudness) // 200 * 200].reshape(-1, 200)  # two each, which hold a word and a gap
        quiet, loud = np.percentile(seconds + 1e-4, [5, 90], axis=1)
        contrast = np.minimum(20 * np.log10(loud / quiet), 30).mean()
        return contrast + 20 * min(is_sounding(loudness).mean(), 0.6) - 2000 * (np.abs(samples) > 0.99).mean()

    merits = {}
    for start in range(0, len(clip.samples) - size + 1, clip.rate):
        yield
        merits[start] = merit(start)
    start = max(merits, key=merits.__getitem__)
    return Clip(clip.samples[start : start + size], clip.rate)


def _between_words(window: Clip, words: Sequence[str], spans: Sequence[Span]) -> Clip:
    """From one gap to another, the clearest that give a good length. The window's own ends may cut a word."""
    ends, starts = [0, *(span.end for span in spans)], [*(span.start for span in spans), window.seconds]
    marks = [False, *(last_mark(word) in ".!?。！？" for word in words[:-1]), False]
    clarity = [min(start - end, 0.4) + 0.2 * mark for end, start, mark in zip(ends, starts, marks, strict=True)]
    for edge in (0, -1):
        clarity[edge] -= clarity[edge] < _EDGE_SECONDS / 2

    bounds = [*zip(ends, starts, strict=True)]
    openings = [_quietest(window, max(end - _DOUBT_SECONDS, start - _EDGE_SECONDS), start) for end, start in bounds]
    closings = [_quietest(window, end - _DOUBT_SECONDS, min(start, end + _EDGE_SECONDS)) for end, start in bounds]
    peak = max(float(np.abs(window.samples).max()), 1e-9)

    def worth(gap: int, cuts: list[tuple[int, float]]) -> float:
        """Whisper's times can be a tenth of a second off, so the sound at the cut counts too."""
        return clarity[gap] - min(20 * cuts[gap][1] / peak, 0.5)

    def merit(gaps: tuple[int, int]) -> float:
        seconds = ends[gaps[1]] - starts[gaps[0]]
        misfit = max(_SHORTEST_SECONDS - seconds, seconds - _LONGEST_SECONDS, 0)
        # A bad end leaks into all speech.
        return worth(gaps[0], openings) + 2 * worth(gaps[1], closings) - misfit + seconds / 1000

    first, last = max(((first, last) for last in range(len(ends)) for first in range(last)), key=merit)
    return Clip(window.samples[openings[first][0] : closings[last][0]].copy(), window.rate)


def _quietest(clip: Clip, earliest: float, latest: float) -> tuple[int, float]:
    """The sample, and the level there."""
    frame, start = round(FRAME_SECONDS * clip.rate), max(round(earliest * clip.rate), 0)
    loudness = levels(clip.samples[start : round((latest + _DOUBT_SECONDS) * clip.rate)], frame)
    return (start + int(loudness.argmin()) * frame + frame // 2, float(loudness.min())) if len(loudness) else (start, 0)
