"""The speech tokens of one segment, from whole or streamed text, on either engine."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from cosyvoice.errors import EngineError, InputError
from cosyvoice.llm.base import LanguageModel, LmRequest, Urgency
from cosyvoice.models.base import CONTEXT_LENGTH, LmPrompt
from cosyvoice.models.sampling import SamplingParams, failure_id

MIN_SPEECH_PER_TEXT = 2
MAX_SPEECH_PER_TEXT = 20
_TOKENS_PER_SECOND = 25
FinishReason = Literal["stop", "length"]


class SpeechTokens:
    """A growing list that the LM writes and the flow awaits."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.wanted: float = 0  # how many the flow needs for its next audio
        self._awaited: float = 0
        self._changed = asyncio.Event()

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        if len(self.tokens) >= self._awaited:
            self._changed.set()

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._changed.set()

    async def wait_for(self, count: float) -> None:
        """Return when there are `count` tokens, or no more will come."""
        self._awaited, self.wanted = count, max(self.wanted, count)
        while len(self.tokens) < count and self.finish_reason is None:
            self._changed.clear()
            await self._changed.wait()


def text_limit(prompt: LmPrompt, flow_room: int) -> int:
    """The most text tokens whose longest allowed speech fits both the LM's context and `flow_room` speech tokens."""
    lead = len(prompt.preamble) + len(prompt.transcript)
    room = CONTEXT_LENGTH - lead - len(prompt.speech) - 2
    limit = min(room // (MAX_SPEECH_PER_TEXT + 1), flow_room // MAX_SPEECH_PER_TEXT)
    if limit < 1:
        raise InputError(f"The transcript or instruction ({lead} tokens) leaves no room for text.")
    return limit


@dataclass(frozen=True)
class Generation:
    lm: LanguageModel
    prompt: LmPrompt
    seed: int
    urgency: Callable[[], Urgency]
    output: SpeechTokens
    drawn: list[int] = field(default_factory=list)  # the output, and any tokens that the model leaves unspoken

    async def from_text(self, text: Sequence[int]) -> None:
        ids = self.lm.spec.whole_layout(self.prompt, text)
        stopped = await self._draw(ids, MAX_SPEECH_PER_TEXT * len(text), MIN_SPEECH_PER_TEXT * len(text))
        self.output.finish("stop" if stopped else "length")

    async def from_pieces(self, pieces: AsyncIterator[Sequence[int]]) -> None:
        """The interleaved layout. The result does not depend on how the text is cut, or when it comes."""
        text: list[int] = []
        while True:
            ids, slots = self.lm.spec.interleaved_layout(self.prompt, text, self.drawn)
            allowed = MAX_SPEECH_PER_TEXT * len(text) - len(self.drawn)
            if count := min(slots, allowed):
                await self._draw(ids, count, min_tokens=count, continued=True)
            elif (piece := await anext(pieces, None)) is not None:
                text += piece
            else:
                stopped = allowed > 0 and await self._draw(ids, allowed, min_tokens=0)
                self.output.finish("stop" if stopped else "length")
                return

    def _urgency(self) -> Urgency:
        """Tokens that no stream waits for yet are due later, by as long as those in hand will play."""
        urgency, spare = self.urgency(), len(self.output.tokens) - self.output.wanted
        return Urgency(urgency.due + 1 + spare / _TOKENS_PER_SECOND) if spare >= 0 and urgency.is_stream else urgency

    async def _draw(self, ids: list[int], count: int, min_tokens: int, continued: bool = False) -> bool:
        """Draw up to `count` more tokens. True if the model ended the speech itself."""
        spec, drawn = self.lm.spec, self.drawn
        end, goal = spec.speech_vocab, len(drawn) + count
        sampling = SamplingParams(self.seed, count, min_tokens, len(drawn), drawn[-spec.sampling.window :])
        async with aclosing(self.lm.generate(LmRequest(ids, sampling, self._urgency, continued))) as batches:
            async for tokens in batches:
                for token in tokens:
                    if token == failure_id(end):
                        raise EngineError("The LM's output is not finite. Check llm.pt, or try lm_dtype='float32'.")
                    if token == end:
                        return True
                    drawn.append(token)
                    if spec.is_spoken(drawn):
                        self.output.extend([token])
        if len(drawn) != goal:
            raise EngineError(f"The LM engine stopped {goal - len(drawn)} tokens early, with no reason.")
        return False
