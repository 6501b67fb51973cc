"""CosyVoice text-to-speech. The public names are these and the ones in docs/api.md; all else is private."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cosyvoice.errors import BusyError, CosyVoiceError, CosyVoiceWarning, EngineError, InputError, ModelError

if TYPE_CHECKING:
    from cosyvoice.api import (
        FLUSH,
        AsyncCosyVoice2,
        Audio,
        AutoModel,
        Chunk,
        CosyVoice2,
        CosyVoice3,
        Difference,
        Sentence,
        Status,
        TimedSegment,
        TimedWord,
        Voice,
        Voices,
        VoiceStore,
        check_installation,
        download,
    )

    __version__: str

__all__ = [
    "FLUSH",
    "AsyncCosyVoice2",
    "Audio",
    "AutoModel",
    "BusyError",
    "Chunk",
    "CosyVoice2",
    "CosyVoice3",
    "CosyVoiceError",
    "CosyVoiceWarning",
    "Difference",
    "EngineError",
    "InputError",
    "ModelError",
    "Sentence",
    "Status",
    "TimedSegment",
    "TimedWord",
    "Voice",
    "VoiceStore",
    "Voices",
    "check_installation",
    "download",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
# By name, like the API below: every layer imports this module, so it may depend on none.
import_module(f"{__name__}.utils._lacking").explain_lacking_modules()


def __getattr__(name: str) -> Any:
    """Loaded on first use: each vLLM process imports this package for its plugin, and `--help` needs no torch."""
    if name == "__version__":
        return import_module("importlib.metadata").version("cosyvoice-engine")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.api"), name)


def __dir__() -> list[str]:
    return __all__
