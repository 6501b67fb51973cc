"""The sentences to be spoken."""

from pathlib import Path

_BUNDLED = Path(__file__).parent.parent / "assets" / "evaluation_sentences.txt"


def split_sentences(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def bundled_sentences() -> list[str]:
    """Announcements within the demo's vocabulary, and kept out of its training."""
    return split_sentences(_BUNDLED.read_text(encoding="utf-8"))
