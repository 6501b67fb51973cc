"""The path from which programs written for FunAudioLLM/CosyVoice import the models."""

from cosyvoice.api.compat import AutoModel, CosyVoice, CosyVoice2, CosyVoice3

__all__ = ["AutoModel", "CosyVoice", "CosyVoice2", "CosyVoice3"]
