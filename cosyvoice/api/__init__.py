"""The classes that users hold, their results, and FunAudioLLM/CosyVoice's calls. Import them from `cosyvoice`."""

from cosyvoice.api.installation import check_installation, download
from cosyvoice.api.reference import AutoModel, CosyVoice2, CosyVoice3
from cosyvoice.api.results import Audio, Chunk
from cosyvoice.api.voices import Voices
from cosyvoice.engine.status import Status
from cosyvoice.voices.store import VoiceStore
from cosyvoice.voices.voice import Voice

__all__ = [
    "Audio",
    "AutoModel",
    "Chunk",
    "CosyVoice2",
    "CosyVoice3",
    "Status",
    "Voice",
    "VoiceStore",
    "Voices",
    "check_installation",
    "download",
]
