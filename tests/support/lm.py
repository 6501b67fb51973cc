"""Driving a loaded model's LM alone, and the checks that both engines must pass."""

import asyncio

from cosyvoice.llm.base import Urgency
from cosyvoice.llm.generation import Generation, SpeechTokens
from cosyvoice.models.base import LmPrompt
from tests.support.speech import PROMPT_TEXT, TEXT

NO_PROMPT = LmPrompt()


async def _pieces(pieces):
    for piece in pieces:
        yield list(piece.encode())


async def _generate(lm, text, prompt, seed):
    generation = Generation(lm, prompt, seed, lambda: Urgency(0), SpeechTokens())
    await (generation.from_text(text.encode()) if isinstance(text, str) else generation.from_pieces(_pieces(text)))
    return generation.output


def generate_all(tts, jobs):
    """Run (text or list of pieces, prompt, seed) jobs at once. The seeded models' text ids are bytes."""

    async def run():
        return await asyncio.gather(*(_generate(tts._engine.parts.lm, *job) for job in jobs), return_exceptions=True)

    return tts._engine._loop.submit(run()).result()


def generate(tts, text, prompt=NO_PROMPT, seed=0):
    [result] = generate_all(tts, [(text, prompt, seed)])
    if isinstance(result, BaseException):
        raise result
    return result


def check_expected_tokens(tts, stages):
    prompt = LmPrompt((), PROMPT_TEXT.encode(), stages["prompt_tokens"].tolist())
    whole = generate(tts, TEXT, prompt)
    assert (whole.tokens, whole.finish_reason) == (stages["speech_tokens"].tolist(), "stop")
    for pieces in ([TEXT], list(TEXT)):
        assert generate(tts, pieces, prompt).tokens == stages["interleaved_tokens"].tolist()
