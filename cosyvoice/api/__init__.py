"""The classes that users hold, their results, and FunAudioLLM/CosyVoice's calls as adapters."""
