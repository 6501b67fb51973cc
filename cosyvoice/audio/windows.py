"""Cutting a long recording where it is quietest."""

from itertools import pairwise

import numpy as np

from cosyvoice.audio.decode import Clip
from cosyvoice.errors import InputError

_CUTS_PER_SECOND = 25  # one for each speech token, so that no window ends in part of one
_MIN_SECONDS = 1
_PAUSE_STEPS = 3  # steps weighed on each side of a cut: enough to tell a pause from the gap in a consonant


def quiet_windows(clip: Clip, max_seconds: float = 30.0) -> list[Clip]:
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
    return [Clip(clip.samples[start:stop], clip.rate) for start, stop in pairwise([*cuts, size])]


def _loudness(samples: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The energy around each point, the nearest steps counting most."""
    energy = np.array([samples[start:stop].var() for start, stop in pairwise(points)] or [0.0])
    weights = np.hanning(2 * _PAUSE_STEPS + 2)[1:-1]
    return np.convolve(np.pad(energy, _PAUSE_STEPS, mode="edge"), weights, mode="valid")
