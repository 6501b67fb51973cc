"""A segment on its way through the engine, and what is known of it at the end."""

from dataclasses import dataclass, field

from cosyvoice.listener.compare import Difference
from cosyvoice.listener.listener import TimedWord
from cosyvoice.llm.generation import FinishReason, SpeechTokens
from cosyvoice.models.base import StreamState
from cosyvoice.text import Segment


@dataclass
class Speech:
    """Positions count tokens from the start of the voice's prompt."""

    segment: Segment
    index: int  # among those of its request, which its seeds depend on
    state: StreamState
    spoken: int  # how far it has gone to the vocoder
    computed: int = 0  # how far the flow has been for it
    tokens: SpeechTokens = field(default_factory=SpeechTokens)
    differences: tuple[Difference, ...] | None = None
    tries: int = 1
    has_ended: bool = False  # its last samples have been cut to size


@dataclass(frozen=True)
class TimedSegment:
    """A sentence or a few that were spoken as one utterance.

    Attributes:
        text: As the model was given it.
        source_text: As the caller wrote it, less its markup.
        start, end: In seconds, from the start of the audio or the stream. A pause lies between two segments.
        finish_reason: "stop", or "length" if the model ran to its limit.
        words: Its `TimedWord`s with `timestamps=True`, and otherwise None.
        differences: With `verify=True`, each `Difference` that the best try still has, and otherwise None.
        tries: How many versions of it `verify` listened to.
    """

    text: str
    source_text: str
    start: float
    end: float
    finish_reason: FinishReason
    words: tuple[TimedWord, ...] | None = None
    differences: tuple[Difference, ...] | None = None
    tries: int = 1
