"""The soak's own checks can fail."""

import numpy as np

from tools.soak import ALLOWED_RISE, is_same_audio, rise_over_second_half

REQUESTS = np.arange(250, 10_001, 250)
NOISE = np.random.default_rng(0).normal(0, 2e6, len(REQUESTS))


def rise(added):
    return rise_over_second_half(list(zip(REQUESTS, 600e6 + NOISE + added, strict=True)))


def test_a_steady_rise_fails_and_a_warm_up_or_one_peak_does_not():
    assert rise(2000 * REQUESTS) > ALLOWED_RISE  # 3% in all
    assert rise(40_000 * np.minimum(REQUESTS, 4000)) < ALLOWED_RISE
    assert rise(50e6 * (REQUESTS == 10_000)) < ALLOWED_RISE


def test_only_the_same_audio_passes():
    one, other = np.random.default_rng(0).uniform(-0.1, 0.1, (2, 4800))
    assert is_same_audio(np.round(one * 32768) / 32768, one)
    for wrong in (other, one[:-1], 0 * one, one + other / 10):
        assert not is_same_audio(wrong, one)
    assert not is_same_audio(one[:0], one[:0])
