"""The speech tokens of one utterance, from whole or streamed text, on either engine."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from cosyvoice.engine.scheduler import Urgency
from cosyvoice.errors import EngineError, InputError
from cosyvoice.llm.base import CONTEXT_LENGTH, LanguageModel, LmRequest
from cosyvoice.llm.layout import MAX_SPEECH_PER_TEXT, MIN_SPEECH_PER_TEXT, interleaved_prompt, whole_prompt
from cosyvoice.llm.sampling import Draws, failure_id
from cosyvoice.models.common.flow import MAX_FRAMES
from cosyvoice.models.cosyvoice2.config import FRAMES_PER_TOKEN

FinishReason = Literal["stop", "length"]


class SpeechTokens:
    """A growing list that the LM writes and the flow awaits."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._changed = asyncio.Event()

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self._changed.set()

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._changed.set()

    async def wait_for(self, count: float) -> None:
        """Return when there are `count` tokens, or no more will come."""
        while len(self.tokens) < count and self.finish_reason is None:
            self._changed.clear()
            await self._changed.wait()


@dataclass(frozen=True)
class Prompt:
    lead: Sequence[int] = ()  # text ids of the transcript or the instruction
    speech: Sequence[int] = ()


def text_limit(prompt: Prompt, flow_prompt_tokens: int) -> int:
    """The most text tokens whose longest allowed speech fits both the LM's context and the flow's noise."""
    room = CONTEXT_LENGTH - len(prompt.lead) - len(prompt.speech) - 2
    renderable = MAX_FRAMES // FRAMES_PER_TOKEN - flow_prompt_tokens
    limit = min(room // (MAX_SPEECH_PER_TEXT + 1), renderable // MAX_SPEECH_PER_TEXT)
    if limit < 1:
        raise InputError(f"The transcript or instruction ({len(prompt.lead)} tokens) leaves no room for text.")
    return limit


@dataclass(frozen=True)
class Generation:
    lm: LanguageModel
    prompt: Prompt
    seed: int
    urgency: Urgency
    output: SpeechTokens

    async def from_text(self, text: Sequence[int]) -> None:
        prompt = whole_prompt(self.lm.config, self.prompt.lead, text, self.prompt.speech)
        stopped = await self._draw(prompt, MAX_SPEECH_PER_TEXT * len(text), MIN_SPEECH_PER_TEXT * len(text))
        self.output.finish("stop" if stopped else "length")

    async def from_pieces(self, pieces: AsyncIterator[Sequence[int]]) -> None:
        """The interleaved layout. The result does not depend on how the text is cut, or when it comes."""
        text: list[int] = []
        while True:
            speech = [*self.prompt.speech, *self.output.tokens]
            prompt, slots = interleaved_prompt(self.lm.config, [*self.prompt.lead, *text], speech)
            allowed = MAX_SPEECH_PER_TEXT * len(text) - len(self.output.tokens)
            if count := min(slots, allowed):
                await self._draw(prompt, count, barred=count, continued=True)
            elif (piece := await anext(pieces, None)) is not None:
                text += piece
            else:
                stopped = allowed > 0 and await self._draw(prompt, allowed, barred=0)
                self.output.finish("stop" if stopped else "length")
                return

    async def _draw(self, prompt: list[int], count: int, barred: int, continued: bool = False) -> bool:
        """Add up to `count` tokens to the output. True if the model ended the speech itself."""
        config, before = self.lm.config, self.output.tokens
        end, goal = config.speech_vocab, len(before) + count
        draws = Draws(self.seed, count, barred, len(before), before[-config.sampling.window :])
        async with aclosing(self.lm.generate(LmRequest(prompt, draws, self.urgency, continued))) as batches:
            async for tokens in batches:
                self.output.extend([token for token in tokens if token < end])
                if failure_id(end) in tokens:
                    raise EngineError("The LM's output is not finite. Check llm.pt, or try lm_dtype='float32'.")
                if end in tokens:
                    return True
        if len(self.output.tokens) != goal:
            raise EngineError(f"The LM engine stopped {goal - len(self.output.tokens)} tokens early, with no reason.")
        return False
