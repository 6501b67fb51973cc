"""The helpers that programs written for FunAudioLLM/CosyVoice import."""
