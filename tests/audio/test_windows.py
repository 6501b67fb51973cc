import numpy as np
import pytest

from cosyvoice.audio.decode import Clip
from cosyvoice.audio.silence import quiet_windows
from cosyvoice.errors import InputError


def noise(seconds, rate):
    return np.random.default_rng(0).uniform(-0.5, 0.5, round(seconds * rate)).astype(np.float32)


@pytest.mark.parametrize("seconds", [0.2, 29.99, 30])
def test_a_clip_that_fits_is_not_cut(seconds):
    clip = Clip(noise(seconds, 8000), 8000)
    (window,) = quiet_windows(clip)
    assert window is clip


def test_cuts_fall_in_pauses_and_not_in_brief_gaps():
    samples = noise(70, 8000)
    for start, stop, gain in [(21.0, 21.4, 0.01), (27.0, 27.08, 0), (46.5, 46.9, 0.01)]:
        samples[int(start * 8000) : int(stop * 8000)] *= gain
    first, second, _ = np.cumsum([window.seconds for window in quiet_windows(Clip(samples, 8000))])
    assert 21.1 < first < 21.3
    assert 46.6 < second < 46.8


@pytest.mark.parametrize("rate", [8000, 11025, 22051])
@pytest.mark.parametrize(("seconds", "limit"), [(30.001, 30), (60.5, 30), (95, 30), (20, 3)])
@pytest.mark.parametrize("gain", [(1, 0), (0, 1), (0, 0)], ids=["fading", "swelling", "silent"])
def test_windows_are_bounded_aligned_and_complete(rate, seconds, limit, gain):
    samples = noise(seconds, rate)
    samples *= np.linspace(*gain, samples.size)
    windows = quiet_windows(Clip(samples, rate), limit)
    np.testing.assert_array_equal(np.concatenate([window.samples for window in windows]), samples)
    assert all(1 <= window.seconds <= limit and window.rate == rate for window in windows)
    steps = np.cumsum([window.samples.size for window in windows[:-1]]) / (rate * 0.04)
    assert np.abs(steps - steps.round()).max() * rate * 0.04 <= 0.501


def test_a_limit_that_allows_no_cut_is_refused():
    with pytest.raises(InputError, match="no room"):
        quiet_windows(Clip(noise(1.8, 8000), 8000), 1.5)
