"""Files that ship with the package."""

from pathlib import Path

_ASSETS = Path(__file__).parent / "assets"
DEMO_NAME = "demo"
DEMO_MODEL = _ASSETS / DEMO_NAME
DEFAULT_VOICE_AUDIO = _ASSETS / "default_voice.flac"
DEFAULT_VOICE_TRANSCRIPT = _ASSETS / "default_voice.txt"
EVALUATION_SENTENCES = _ASSETS / "evaluation_sentences.txt"
DEFAULT_WHISPER = "openai/whisper-small"  # fetched on first use
