"""One request on the engine's loop: the LM writes each segment's tokens while the one before is being rendered."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np

from cosyvoice.api.results import Chunk
from cosyvoice.engine.channel import Channel
from cosyvoice.engine.feeder import Feeder
from cosyvoice.engine.loop import together
from cosyvoice.engine.renderer import Renderer
from cosyvoice.engine.request import Line, Request
from cosyvoice.llm.base import LanguageModel
from cosyvoice.llm.generation import Generation, Prompt, SpeechTokens

_FIRST_TRY, _SECOND_TRY, _SOURCE_NOISE = range(3)  # each has a seed of its own


@dataclass
class _Utterance:
    index: int
    text: str
    source: str
    speech: SpeechTokens = field(default_factory=SpeechTokens)


class Pipeline:
    def __init__(
        self, request: Request, feeder: Feeder, lm: LanguageModel, renderer: Renderer, channel: Channel
    ) -> None:
        self._request, self._feeder, self._lm, self._renderer, self._channel = request, feeder, lm, renderer, channel
        self._utterances: asyncio.Queue[_Utterance | None] = asyncio.Queue(maxsize=1)

    async def run(self) -> None:
        await together(self._write(), self._render())

    async def _write(self) -> None:
        script = self._request.script
        for index in count():
            while (line := await self._feeder.next()) is not None and not line.ids:
                pass
            if line is None:
                break
            utterance = _Utterance(index, line.text, line.source)
            await self._utterances.put(utterance)
            if script.prompt is None:
                utterance.speech.extend(line.ids)
                utterance.speech.finish("stop")
            elif script.interleaved:
                generation = self._generation(script.prompt, index, _FIRST_TRY, utterance.speech)
                await generation.from_pieces(self._pieces(line, utterance))
            elif self._request.retry_runaways:
                await self._generate_with_retry(script.prompt, line, utterance)
            else:
                await self._generation(script.prompt, index, _FIRST_TRY, utterance.speech).from_text(line.ids)
        await self._utterances.put(None)

    def _generation(self, prompt: Prompt, index: int, attempt: int, output: SpeechTokens) -> Generation:
        return Generation(self._lm, prompt, self._request.seed_for(index, attempt), self._request.playhead.rank, output)

    async def _generate_with_retry(self, prompt: Prompt, line: Line, utterance: _Utterance) -> None:
        for attempt in (_FIRST_TRY, _SECOND_TRY):
            trial = SpeechTokens()
            await self._generation(prompt, utterance.index, attempt, trial).from_text(line.ids)
            if trial.finish_reason == "stop":
                break
        utterance.speech.extend(trial.tokens)
        utterance.speech.finish(trial.finish_reason or "length")

    async def _pieces(self, line: Line, utterance: _Utterance) -> AsyncIterator[list[int]]:
        yield line.ids
        while not line.ends_segment and (following := await self._feeder.next()) is not None:
            line = following
            utterance.text += line.text
            utterance.source += line.source
            yield line.ids

    async def _render(self) -> None:
        while (utterance := await self._utterances.get()) is not None:
            seed = self._request.seed_for(utterance.index, _SOURCE_NOISE)
            await self._renderer.render(self._request, utterance.speech, seed, partial(self._emit, utterance))

    async def _emit(self, utterance: _Utterance, samples: np.ndarray, last: bool) -> None:
        playhead, rate = self._request.playhead, self._renderer.networks.vocoder.config.sample_rate
        reason = utterance.speech.finish_reason if last else None
        chunk = Chunk(
            samples, rate, reason, start=playhead.samples / rate, text=utterance.text, source_text=utterance.source
        )
        playhead.advance(len(samples), rate)
        await self._channel.put(chunk)
