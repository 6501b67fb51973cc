"""SSML's `<break>`."""

import re
import warnings
from collections.abc import Mapping

from cosyvoice.errors import CosyVoiceWarning

MAX_PAUSE_SECONDS = 10.0
_STRENGTHS = {"none": None, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.8, "x-strong": 1.2}
_TIME = re.compile(r"\+?(\d+\.?\d*|\.\d+) ?(m?s)")


def break_seconds(attributes: Mapping[str, str | None]) -> float | None:
    """None if it asks for no pause. A fault only warns, since a chat model may have written it in mid-stream."""
    time, strength = attributes.get("time"), (attributes.get("strength") or "medium").lower()
    if time is None and strength in _STRENGTHS:
        return _STRENGTHS[strength]
    if found := _TIME.fullmatch((time or "").strip().lower()):
        if (seconds := float(found[1]) / (1000 if found[2] == "ms" else 1)) <= MAX_PAUSE_SECONDS:
            return seconds
        message = f"A <break> of {time:.20} is cut to the limit of {MAX_PAUSE_SECONDS:g} s."
        warnings.warn(message, CosyVoiceWarning, stacklevel=2)
        return MAX_PAUSE_SECONDS
    message = f'A <break> of {time or strength!r:.20} is taken for a medium one. Write time="700ms" or time="2s".'
    warnings.warn(message, CosyVoiceWarning, stacklevel=2)
    return _STRENGTHS["medium"]
