"""Whisper: transcripts, word times, checking speech against its text, and error rates."""
