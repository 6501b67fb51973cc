"""Written text to the words that the model is given, in stretches that it can manage."""

from cosyvoice.text.frontend import TextFrontend, is_speakable
from cosyvoice.text.language import check_language
from cosyvoice.text.segments import MAX_TOKENS, Segment
from cosyvoice.text.streams import SentenceStream, WordStream
from cosyvoice.text.tags import CONTROL_TAGS

__all__ = [
    "CONTROL_TAGS",
    "MAX_TOKENS",
    "Segment",
    "SentenceStream",
    "TextFrontend",
    "WordStream",
    "check_language",
    "is_speakable",
]
