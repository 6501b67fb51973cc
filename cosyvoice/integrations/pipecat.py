"""A text-to-speech service for Pipecat. It needs the `pipecat` extra."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pipecat.frames.frames import ErrorFrame, Frame, TTSAudioRawFrame
from pipecat.services.settings import TTSSettings
from pipecat.services.tts_service import TextAggregationMode, TTSService

from cosyvoice.errors import CosyVoiceError, InputError
from cosyvoice.integrations._speaker import AnyVoice, Source, Speaker

__all__ = ["CosyVoiceTTSService"]


class CosyVoiceTTSService(TTSService):
    """Speaks each sentence at the pipeline's sample rate, and passes its audio on as it is made.

        Pipeline([transport.input(), stt, llm, CosyVoiceTTSService("http://localhost:8000"), transport.output()])

    An interruption stops the work. A failure goes upstream as an `ErrorFrame` whose `exception` is a `CosyVoiceError`.
    A `TTSUpdateSettingsFrame` changes the voice or the language.

    Args:
        source: A loaded model, which stays yours to close, or the URL of `cosyvoice serve`.
        api_key: That server's key.
        voice: A name, or None for the default. With a loaded model, a `Voice` too.
        instruction, speed, seed, language, verify: As in `CosyVoice2.stream`.
        timestamps: Give Pipecat each word's time, so that after an interruption its context holds only what was heard.
        options: Those of Pipecat's `TTSService`, such as `sample_rate`.

    Raises:
        InputError: `source` is neither of those, a server is given a `Voice`, or text is to come token by token.
    """

    def __init__(
        self,
        source: Source,
        *,
        api_key: str | None = None,
        voice: AnyVoice = None,
        instruction: str | None = None,
        speed: float = 1.0,
        seed: int | None = None,
        language: str | None = None,
        verify: bool = False,
        timestamps: bool = False,
        **options: Any,
    ) -> None:
        if options.get("text_aggregation_mode") == TextAggregationMode.TOKEN:
            raise InputError("Each token would be spoken as a sentence. Leave text_aggregation_mode at SENTENCE.")
        self._speaker = Speaker(source, api_key, voice, instruction, speed, seed, language, verify, timestamps)
        self._spoken: dict[
            str, float
        ] = {}  # the seconds so far of the latest context, from whose start words are timed
        options.setdefault("push_text_frames", not timestamps)
        settings = TTSSettings(model="cosyvoice", voice=voice, language=language)
        super().__init__(push_start_frame=True, push_stop_frames=True, settings=settings, **options)

    def can_generate_metrics(self) -> bool:
        """Pipecat asks this before it reports the time to first audio."""
        return True

    async def run_tts(self, text: str, context_id: str) -> AsyncGenerator[Frame, None]:
        """Pipecat calls this for each sentence."""
        holding = asyncio.create_task(self._hold_open(context_id))
        try:
            speaker = replace(self._speaker, voice=self._settings.voice, language=self._settings.language)
            await self.start_tts_usage_metrics(text)
            offset = self._spoken.get(context_id, 0.0)
            self._spoken = {context_id: offset}
            async with aclosing(speaker.speak(text, self.sample_rate)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, bytes):
                        self._spoken[context_id] += len(piece) / 2 / self.sample_rate
                        yield TTSAudioRawFrame(piece, self.sample_rate, 1, context_id=context_id)
                        continue
                    for word in piece:
                        timed = [(word["text"], offset + word["start"])]
                        await self.add_word_timestamps(timed, context_id, not word["spaced"])
        except CosyVoiceError as error:
            yield ErrorFrame(f"CosyVoice failed: {error}", exception=error)
        finally:
            holding.cancel()

    async def _hold_open(self, context_id: str) -> None:
        """Pipecat takes a few seconds without audio for the end, and a busy model may need longer."""
        while True:
            self._refresh_audio_context(context_id)
            await asyncio.sleep(self._stop_frame_timeout_s / 4)
