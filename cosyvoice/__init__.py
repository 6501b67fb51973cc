"""CosyVoice2 text-to-speech. The public names are these and the ones in docs/api.md; all else is private."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cosyvoice.errors import BusyError, CosyVoiceError, CosyVoiceWarning, EngineError, InputError, ModelError

if TYPE_CHECKING:
    from cosyvoice.api.results import Audio, Chunk
    from cosyvoice.cli.cosyvoice import CosyVoice2
    from cosyvoice.voices.voice import Voice

__all__ = [
    "Audio",
    "BusyError",
    "Chunk",
    "CosyVoice2",
    "CosyVoiceError",
    "CosyVoiceWarning",
    "EngineError",
    "InputError",
    "ModelError",
    "Voice",
]

# Loaded on first use: every vLLM process imports this package for its plugin, and `cosyvoice --help` needs no torch.
_HOMES = {
    "CosyVoice2": "cli.cosyvoice",
    "Audio": "api.results",
    "Chunk": "api.results",
    "Voice": "voices.voice",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
