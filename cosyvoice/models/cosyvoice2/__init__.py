"""CosyVoice2."""
