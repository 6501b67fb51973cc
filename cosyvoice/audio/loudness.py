"""Making speech louder or softer: by a factor, or to a loudness as ITU-R BS.1770 measures it."""

from contextlib import suppress
from fractions import Fraction

import numpy as np

from cosyvoice.audio import signals_deferred

_K_WEIGHTING = (("highshelf", "f=1500:g=4:t=q:w=0.7071"), ("highpass", "f=38:t=q:w=0.5"))
_LIMITER = ("alimiter", "limit=0.84:level=false:latency=true")  # -1.5 dBFS, which leaves a lossy codec room
_LEAST_POWER, _MOST_GAIN_DB = 1e-7, 30  # silence and faint noise are not turned up to the level of speech
_LIMITER_KNEE = 0.9  # a louder sample is bent towards 1, which distorts less than cutting it off


def with_volume(samples: np.ndarray, volume: float) -> np.ndarray:
    """Sample by sample, so the chunks of a stream need no state between them."""
    if volume == 1:
        return samples
    samples, room = samples * np.float32(volume), 1 - _LIMITER_KNEE
    if volume > 1:
        loud = samples[is_loud := np.abs(samples) > _LIMITER_KNEE]
        samples[is_loud] = np.sign(loud) * (_LIMITER_KNEE + room * np.tanh((np.abs(loud) - _LIMITER_KNEE) / room))
    return samples


def with_loudness(samples: np.ndarray, rate: int, lufs: float) -> np.ndarray:
    """As long as before. The limiter takes some loudness away, which further passes make up for."""
    result, gain = samples, 0.0
    for _ in range(4):
        if (found := _loudness(result, rate)) is None or abs(lufs - found) < 0.1:
            break
        gain = min(gain + lufs - found, _MOST_GAIN_DB)
        result = _filtered(samples * 10 ** (gain / 20), rate, _LIMITER)
    return result


def _loudness(samples: np.ndarray, rate: int) -> float | None:
    """Over blocks of 0.4 s, less those 10 dB under the mean. PyAV gives ebur128's figure only from release 18."""
    step = rate // 10
    weighted = _filtered(np.pad(samples, (0, step * 4 - len(samples) % step)), rate, *_K_WEIGHTING)
    tenths = np.square(weighted).reshape(-1, step).mean(axis=1)[: max(len(samples) // step, 4)]
    blocks = np.convolve(tenths, np.full(4, 0.25), "valid")
    if not len(blocks := blocks[blocks > _LEAST_POWER]):
        return None
    return float(10 * np.log10(blocks[blocks > blocks.mean() / 10].mean()) - 0.691)


@signals_deferred()
def _filtered(samples: np.ndarray, rate: int, *filters: tuple[str, str]) -> np.ndarray:
    import av.filter

    graph, pieces = av.filter.Graph(), []
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))
    nodes = [graph.add(*one) for one in (*filters, ("aformat", "flt"), ("abuffersink", None))]
    graph.link_nodes(source, *nodes).configure()
    frame = av.AudioFrame.from_ndarray(np.array(samples, np.float32)[None], "flt", "mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
    graph.push(frame)
    graph.push(None)
    with suppress(EOFError):
        while True:
            pieces.append(graph.pull().to_ndarray()[0])
    return np.concatenate(pieces)
