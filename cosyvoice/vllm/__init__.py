"""The path from which programs written for FunAudioLLM/CosyVoice import its vLLM model."""
