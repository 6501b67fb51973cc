"""Choosing the part of a long recording that makes the best prompt."""

from collections.abc import Sequence

import numpy as np

from cosyvoice.audio.decode import Clip
from cosyvoice.audio.silence import FRAME_SECONDS, is_sounding, levels
from cosyvoice.listener.align import Span
from cosyvoice.listener.whisper import Steps
from cosyvoice.text.segments import last_mark

_WINDOW_SECONDS = 24
_SHORTEST_SECONDS, _LONGEST_SECONDS = 5, 15  # of a prompt; a longer one slows every request
_EDGE_SECONDS = 0.2  # the most silence that is kept beside a word
_DOUBT_SECONDS = 0.04  # of a word's time


def cleanest_window(clip: Clip) -> Steps[Clip]:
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


def between_words(window: Clip, words: Sequence[str], spans: Sequence[Span]) -> Clip:
    """From one gap to another, the clearest that give a good length. The window's own ends may cut a word."""
    ends, starts = [0, *(span.end for span in spans)], [*(span.start for span in spans), window.seconds]
    marks = [False, *(last_mark(word) in ".!?。！？" for word in words[:-1]), False]
    clarity = [min(start - end, 0.4) + 0.2 * mark for end, start, mark in zip(ends, starts, marks, strict=True)]
    for edge in (0, -1):
        clarity[edge] -= clarity[edge] < _EDGE_SECONDS / 2

    def merit(gaps: tuple[int, int]) -> float:
        seconds = ends[gaps[1]] - starts[gaps[0]]
        misfit = max(_SHORTEST_SECONDS - seconds, seconds - _LONGEST_SECONDS, 0)
        return clarity[gaps[0]] + 2 * clarity[gaps[1]] - misfit + seconds / 1000  # a bad end leaks into all speech

    first, last = max(((first, last) for last in range(len(ends)) for first in range(last)), key=merit)
    start = _quietest(window, max(ends[first] - _DOUBT_SECONDS, starts[first] - _EDGE_SECONDS), starts[first])
    end = _quietest(window, ends[last] - _DOUBT_SECONDS, min(starts[last], ends[last] + _EDGE_SECONDS))
    return Clip(window.samples[start:end].copy(), window.rate)


def _quietest(clip: Clip, earliest: float, latest: float) -> int:
    frame, start = round(FRAME_SECONDS * clip.rate), max(round(earliest * clip.rate), 0)
    loudness = levels(clip.samples[start : round((latest + _DOUBT_SECONDS) * clip.rate)], frame)
    return start + (int(loudness.argmin()) * frame + frame // 2 if len(loudness) else 0)
