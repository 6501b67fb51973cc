"""The classes that users hold, their results, and FunAudioLLM/CosyVoice's calls. Import them from `cosyvoice`."""

from cosyvoice.api.async_compat import AsyncCosyVoice2
from cosyvoice.api.compat import AutoModel, CosyVoice2, CosyVoice3
from cosyvoice.api.installation import check_installation, download
from cosyvoice.api.results import Audio, Chunk, Sentence
from cosyvoice.api.voices import Voices
from cosyvoice.engine.request import TimedSegment
from cosyvoice.engine.status import Status
from cosyvoice.engine.text_feed import FLUSH
from cosyvoice.listener.compare import Difference
from cosyvoice.listener.listener import TimedWord
from cosyvoice.voices.store import VoiceStore
from cosyvoice.voices.voice import Voice

__all__ = [
    "FLUSH",
    "AsyncCosyVoice2",
    "Audio",
    "AutoModel",
    "Chunk",
    "CosyVoice2",
    "CosyVoice3",
    "Difference",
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
