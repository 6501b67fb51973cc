"""Speaking a subtitle file so that each cue starts at its time."""

import argparse
import random
import warnings
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cosyvoice import Audio, CosyVoice2, CosyVoiceWarning, InputError, TimedSegment, Voice
from cosyvoice.audio.silence import speech_bounds
from cosyvoice.cli.model_options import side_by_side
from cosyvoice.cli.subtitles import Cue, clock

_FRAME_SECONDS = 0.02
_MOST_FITS = 3  # a break does not shrink with the speech, so one may not do


def dub(
    tts: CosyVoice2, voice: Voice, cues: list[Cue], keywords: dict[str, Any], args: argparse.Namespace
) -> Generator[Audio, None, None]:
    """The track in pieces. Cues that overlap are mixed, so that none is late."""
    rate, position, ahead = tts.sample_rate, 0, np.zeros(0, np.float32)
    if not 0.25 <= args.max_speed <= 4:
        raise InputError(f"--max-speed must be from 0.25 to 4, not {args.max_speed:g}.")

    def up_to(seconds: float) -> Generator[Audio, None, None]:
        nonlocal position, ahead
        while (count := min(round(seconds * rate) - position, 10 * rate)) > 0:
            yield Audio(_padded(ahead[:count], count), rate)
            position, ahead = position + count, ahead[count:]

    cues = sorted(cues, key=lambda cue: cue.start)
    for cue, audio in zip(
        cues, side_by_side(partial(_fit, tts, voice, keywords, args.max_speed), cues, args), strict=True
    ):
        yield from up_to(cue.start)
        size = max(len(ahead), len(audio.samples))
        ahead = _padded(ahead, size) + _padded(audio.samples, size)
        yield replace(audio, samples=ahead[:0])
        if (excess := cue.start + audio.duration - cue.end) > _FRAME_SECONDS:
            message = f"The cue at {clock(cue.start, ',')} overruns by {excess:.2f} s: {cue.text}"
            warnings.warn(message, CosyVoiceWarning, stacklevel=1)
    yield from up_to(max((position + len(ahead)) / rate, *(cue.end for cue in cues)))


def _padded(samples: np.ndarray, size: int) -> np.ndarray:
    return np.pad(samples, (0, size - len(samples)))


def _fit(tts: CosyVoice2, voice: Voice, keywords: dict[str, Any], max_speed: float, cue: Cue) -> Audio:
    """Without its silent ends, and with times in the track. One seed gives each speed the same speech."""
    keywords, room = dict(keywords), cue.end - cue.start
    if keywords["seed"] is None:
        keywords["seed"] = random.getrandbits(62)
    for _ in range(_MOST_FITS):
        audio = tts.speak(cue.text, voice, **keywords)
        start, end = speech_bounds(audio.samples, rate := audio.sample_rate)
        if (seconds := (end - start) / rate) <= room or keywords["speed"] >= max_speed:
            break
        keywords["speed"] = min(keywords["speed"] * seconds / max(room - _FRAME_SECONDS, _FRAME_SECONDS), max_speed)

    def moved(part: Any) -> Any:
        begins, ends = (cue.start + min(max(time - start / rate, 0), seconds) for time in (part.start, part.end))
        inner = {"words": tuple(map(moved, part.words))} if isinstance(part, TimedSegment) and part.words else {}
        return replace(part, start=begins, end=ends, **inner)

    return replace(audio, samples=audio.samples[start:end], segments=tuple(map(moved, audio.segments)))
