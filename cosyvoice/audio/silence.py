"""Telling speech from silence: to trim it, to make gaps of a given length, and to cut a long recording there."""

from collections import deque
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from cosyvoice.errors import InputError

if TYPE_CHECKING:
    from cosyvoice.audio.decode import Clip

FRAME_SECONDS = 0.01
_MARGIN_SECONDS = 0.02  # of silence, left beside a word so that none of it is cut
_MEMORY_SECONDS = 3
# Sound is three times the noise floor, held between these shares of the peak (-35 and -25 dB), and over -60 dBFS.
_SHARES_OF_PEAK, _LEAST_LEVEL = (1 / 56, 1 / 18), 1e-3
_CUTS_PER_SECOND = 25  # one for each speech token, so that no window ends in part of one
_MIN_SECONDS = 1
_PAUSE_STEPS = 3  # steps weighed on each side of a cut: enough to tell a pause from the gap in a consonant


def levels(samples: np.ndarray, frame: int) -> np.ndarray:
    """The loudness of each whole frame of so many samples."""
    return samples[: len(samples) // frame * frame].reshape(-1, frame).std(axis=1)


def is_sounding(loudness: np.ndarray) -> np.ndarray:
    floor, peak = loudness[loudness > 0].min(initial=1), loudness.max(initial=0)
    return loudness > max(np.clip(3 * floor, *(share * peak for share in _SHARES_OF_PEAK)), _LEAST_LEVEL)


def sounding_span(samples: np.ndarray, rate: int) -> tuple[int, int]:
    """From the first sound to the end of the last, in samples; (0, 0) if there is none."""
    frame = round(rate * FRAME_SECONDS)
    found = np.flatnonzero(is_sounding(levels(samples, frame)))
    return (int(found[0]) * frame, (int(found[-1]) + 1) * frame) if len(found) else (0, 0)


def speech_bounds(samples: np.ndarray, rate: int) -> tuple[int, int]:
    """All but its silent ends. If it seems to hold no sound, all of it."""
    (start, end), margin = sounding_span(samples, rate), round(rate * _MARGIN_SECONDS)
    return max(start - margin, 0), min(end + margin, len(samples)) if end else len(samples)


class Gaps:
    """Speech passes through in pieces, so that a pause is all the time between two words, their own silence too."""

    def __init__(self, rate: int) -> None:
        self._rate, self._margin = rate, round(rate * _MARGIN_SECONDS)
        self._pieces: deque[np.ndarray] = deque()  # the last, which are joined only when there is a pause
        self._follows_pause = False
        self._droppable = 0  # bounded, so that very quiet speech is not taken for silence and lost

    def speech(self, samples: np.ndarray, pause_after: float | None = None) -> np.ndarray:
        """Without its silence after a pause, and with no more at its end than `pause_after` has room for."""
        if self._droppable:
            samples = self._from_first_sound(samples)
        self._follows_pause = self._follows_pause and not len(samples)
        if pause_after is not None:
            spare = self._quiet_end(samples) - max(round(pause_after * self._rate) - self._margin, self._margin)
            samples = samples[: max(len(samples) - max(spare, 0), 0)]
        memory = _MEMORY_SECONDS * self._rate
        self._pieces.append(samples[-memory:].copy())  # the reader may write to its own
        while sum(map(len, self._pieces)) - len(self._pieces[0]) >= memory:
            self._pieces.popleft()
        return samples

    @property
    def _recent(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *self._pieces])[-_MEMORY_SECONDS * self._rate :]

    def pause(self, seconds: float) -> np.ndarray:
        """The silence that is still needed."""
        has_passed = 0 if self._follows_pause else self._quiet_end(self._recent[:0]) + self._margin
        self._follows_pause, self._droppable = True, self._rate
        return np.zeros(max(round(seconds * self._rate) - has_passed, 0), np.float32)

    def _quiet_end(self, samples: np.ndarray) -> int:
        whole = np.concatenate([self._recent, samples])
        end = sounding_span(whole, self._rate)[1]
        return len(whole) - end if end else 0

    def _from_first_sound(self, samples: np.ndarray) -> np.ndarray:
        frame = round(self._rate * FRAME_SECONDS)
        before = levels(self._recent, frame)  # for a scale, since these may be only silence
        found = np.flatnonzero(is_sounding(np.concatenate([before, levels(samples, frame)]))[len(before) :])
        dropped = min(max(int(found[0]) * frame - self._margin, 0) if len(found) else len(samples), self._droppable)
        self._droppable = 0 if len(found) else self._droppable - dropped
        return samples[dropped:]


def quiet_windows(clip: "Clip", max_seconds: float = 30.0) -> list["Clip"]:
    """Split `clip` into consecutive windows of one second to `max_seconds`; one that fits stays whole."""
    if clip.seconds <= max_seconds:
        return [clip]
    size, longest, shortest = clip.samples.size, int(max_seconds * clip.rate), _MIN_SECONDS * clip.rate
    steps = np.arange(size * _CUTS_PER_SECOND // clip.rate + 1)
    points = np.round(steps * clip.rate / _CUTS_PER_SECOND).astype(np.int64)
    loudness = _loudness(clip.samples, points)
    cuts = [0]
    while size - cuts[-1] > longest:
        earliest = cuts[-1] + max(shortest, longest // 3)
        latest = min(cuts[-1] + longest, size - shortest)
        latest_first = np.flatnonzero((points >= earliest) & (points <= latest))[::-1]
        if latest_first.size == 0:
            raise InputError(f"Windows of {max_seconds:g} s leave no room to cut. Allow 3 s or more.")
        cuts.append(int(points[latest_first[loudness[latest_first].argmin()]]))
    return [replace(clip, samples=clip.samples[start:stop]) for start, stop in pairwise([*cuts, size])]


def _loudness(samples: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The energy around each point, the nearest steps counting most."""
    energy = np.array([samples[start:stop].var() for start, stop in pairwise(points)] or [0.0])
    weights = np.hanning(2 * _PAUSE_STEPS + 2)[1:-1]
    return np.convolve(np.pad(energy, _PAUSE_STEPS, mode="edge"), weights, mode="valid")
