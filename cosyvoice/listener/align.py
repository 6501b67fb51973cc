"""When each word of a known text is said.

Whisper is made to read the text letter by letter, and the monotonic path through its attention gives the times. With
its usual tokens a word's start comes 80 to 200 ms early (Yeh, Meng and Tang, 2025: arXiv 2509.09987).
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cosyvoice.audio.silence import is_sounding, levels
from cosyvoice.listener.whisper import FRAME_SAMPLES, FRAME_SECONDS, MOST_TOKENS, Encoded, Steps, Whisper
from cosyvoice.text.characters import is_unspaced

WINDOW_FRAMES = 1250
_USUAL_TOKENS = 320  # in a window of a longer text, which leaves room for speech that is faster than its mean
_TRUSTED_SHARE = 0.75  # of such a window; the words after it are left to the next
_LEAD_FRAMES = 2  # by which a word starts before its first letter is attended to


class Span(NamedTuple):
    start: float
    end: float
    sound: float  # the seconds of it that are not silent
    letters: int


def align(
    whisper: Whisper, samples: np.ndarray, words: Sequence[str], language: str | None, encoded: Encoded | None = None
) -> Steps[list[Span]]:
    """`samples` are at Whisper's rate. `encoded` is all of them, if that is at hand."""
    sounding = is_sounding(levels(samples, FRAME_SAMPLES))
    if not (words and len(sounding)):
        return [Span(0, 0, 0, 1)] * len(words)
    spelled, starts = [_spelled(whisper, word) for word in words], list[int]()
    begin = 0
    while rest := spelled[len(starts) :]:
        sizes, frames = np.cumsum([len(ids) for ids, _ in rest]), len(sounding) - begin
        is_last = frames <= WINDOW_FRAMES and sizes[-1] <= MOST_TOKENS
        if not is_last:
            frames = max(min(WINDOW_FRAMES, frames * _USUAL_TOKENS // max(sizes[-1], _USUAL_TOKENS)), 1)
            rest = rest[: np.searchsorted(sizes, MOST_TOKENS, "right")]
        if starts or not is_last or encoded is None:
            window = samples[begin * FRAME_SAMPLES : (begin + frames) * FRAME_SAMPLES]
            encoded = yield from whisper.encode(window, language)
        yield
        attention = whisper.attention(encoded, [id for ids, _ in rest for id in ids])[:, :frames]
        similarity = attention / np.maximum(np.linalg.norm(attention, axis=0), 1e-20) * sounding[begin:][:frames]
        found = _word_starts(monotonic_path(similarity, to_end=is_last), rest)
        kept = len(found) if is_last else max(sum(start < _TRUSTED_SHARE * frames for start in found) - 1, 1)
        starts += [begin + start for start in found[:kept]]
        begin = min(begin + found[min(kept, len(found) - 1)], len(sounding) - 1)
    starts[:1] = [0] * bool(starts)
    bounds = zip(starts, [*starts[1:], len(sounding)], spelled, strict=True)
    return [_span(sounding, start, max(start, end), len(ids)) for start, end, (ids, _) in bounds]


def _spelled(whisper: Whisper, word: str) -> tuple[list[int], bool]:
    """Its ids, and whether the first is a space."""
    letters = re.sub(r"[^\w' ]|_", "", word.lower()).strip()[: MOST_TOKENS // 8]
    is_spaced = not is_unspaced(letters[:1])
    by_letter = whisper.tokenizer([*" " * is_spaced, *letters], add_special_tokens=False).input_ids
    return [id for ids in by_letter for id in ids], is_spaced


def monotonic_path(similarity: np.ndarray, *, to_end: bool) -> list[int]:
    """The frame at which each row begins, on the path with the greatest sum. Each frame goes to one row.

    A row may get no frame. Unless `to_end`, those that the path does not reach begin after the last frame.
    """
    rows, frames = similarity.shape
    best, entries = np.full(frames + 1, -np.inf), np.zeros((rows, frames + 1), np.int64)
    best[0], totals = 0, []
    for row in range(rows):  # best[t] is for the rows so far on the first t frames
        sums = np.concatenate([[0], np.cumsum(similarity[row], dtype=np.float64)])
        gains = best - sums
        leading = np.maximum.accumulate(gains)
        entries[row] = np.maximum.accumulate(np.where(gains == leading, np.arange(frames + 1), 0))
        best = leading + sums
        totals.append(best[-1])
    last = rows - 1 if to_end else int(np.argmax(np.array(totals) >= totals[-1] - 1))
    starts, frame = [frames] * rows, frames
    for row in range(last, -1, -1):
        starts[row] = frame = int(entries[row, frame])
    return starts


def _word_starts(path: list[int], spelled: Sequence[tuple[list[int], bool]]) -> list[int]:
    starts, row = [], 0
    for ids, is_spaced in spelled:
        starts.append(max(path[row], path[row + is_spaced] - _LEAD_FRAMES))
        row += len(ids)
    return starts


def _span(sounding: np.ndarray, start: int, end: int, letters: int) -> Span:
    """Without the silence at its ends."""
    found = start + np.flatnonzero(sounding[start:end])
    first, last = (found[0], found[-1] + 1) if len(found) else (start, end)
    return Span(int(first) * FRAME_SECONDS, int(last) * FRAME_SECONDS, len(found) * FRAME_SECONDS, letters)
