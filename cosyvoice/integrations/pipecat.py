"""A text-to-speech service for Pipecat. It needs the `pipecat` extra."""

import asyncio
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from pipecat.frames.frames import AggregatedTextFrame, ControlFrame, ErrorFrame, Frame, TextFrame, TTSAudioRawFrame
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.settings import TTSSettings
from pipecat.services.tts_service import TextAggregationMode, TTSService
from pipecat.utils.string import match_endofsentence, parse_start_end_tags
from pipecat.utils.text.skip_tags_aggregator import SkipTagsAggregator

from cosyvoice.errors import CosyVoiceError, InputError
from cosyvoice.integrations._speaker import AnyVoice, Source, Speaker

__all__ = ["CosyVoiceTTSService"]

# Each sentence is a request of its own, so what the text frontend leaves unspoken must not be cut into sentences.
_UNSPOKEN = ("think", "thinking", "reasoning", "style", "script", "title", "template", "svg", "noscript", "rt", "rp")
_WHOLE = [("<!--", "-->"), *((f"<{name}{then}", f"</{name}>") for name in _UNSPOKEN for then in "> ")]
_UNFINISHED_TAG = re.compile(r"<[/!a-z][^<>]*\Z|<\Z")
_ENDING = re.compile(r"(?:(?<!\d)\.|[!?。！？])[\s\"'”’)*_]*\Z")  # "3." may go on
_SENTENCE_DELAY_SHARE = 0.1


@dataclass
class _TextPaused(ControlFrame):
    """A frame, so that it takes its turn among the text, and an interruption stops the speech that it starts."""

    text: str = ""  # that waited then


class CosyVoiceTTSService(TTSService):
    """Speaks each sentence at the pipeline's sample rate, and passes its audio on as it is made.

        Pipeline([transport.input(), stt, llm, CosyVoiceTTSService("http://localhost:8000"), transport.output()])

    An interruption stops the work. A failure goes upstream as an `ErrorFrame` whose `exception` is a `CosyVoiceError`.
    A `TTSUpdateSettingsFrame` changes the voice or the language.

    Args:
        source: A loaded model, which stays yours to close, or the URL of `cosyvoice serve`.
        api_key: That server's key.
        voice: A name, or None for the default. With a loaded model, a `Voice` too.
        instruction, speed, seed, language, verify, pronunciations, volume, max_buffer_delay_ms: As in
            `CosyVoice2.stream`.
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
        pronunciations: Mapping[str, str] | None = None,
        volume: float = 1.0,
        max_buffer_delay_ms: float = 1500,
        **options: Any,
    ) -> None:
        if options.get("text_aggregation_mode") == TextAggregationMode.TOKEN:
            raise InputError("Each token would be spoken as a sentence. Leave text_aggregation_mode at SENTENCE.")
        manner = instruction, speed, seed, language, verify, timestamps, pronunciations, volume
        self._speaker = Speaker(source, api_key, voice, *manner, max_buffer_delay_ms)
        self._spoken: dict[str, float] = {}  # the seconds so far of the latest context, by which words are timed
        self._timer: asyncio.Task[None] | None = None
        options.setdefault("push_text_frames", not timestamps)
        # Each failure is reported. Pipecat would give up for good after three, even if the server was only busy.
        options.setdefault("max_consecutive_zero_audio_contexts", 0)
        settings = TTSSettings(model="cosyvoice", voice=voice, language=language)
        super().__init__(push_start_frame=True, push_stop_frames=True, settings=settings, **options)
        self._text_aggregator = SkipTagsAggregator(_WHOLE, language=self.text_aggregation_language)

    def can_generate_metrics(self) -> bool:
        """Pipecat asks this before it reports the time to first audio."""
        return True

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        """Pipecat holds a sentence until the next begins, which may be after a tool call. Here a pause ends it too."""
        if isinstance(frame, _TextPaused):
            if frame.text != self._text_aggregator.text.text or not (rest := await self._text_aggregator.flush()):
                return
            await self.stop_text_aggregation_metrics()
            frame = AggregatedTextFrame(rest.text, rest.type, raw_text=rest.text)
        before = self._text_aggregator.text.text
        await super().process_frame(frame, direction)
        if isinstance(frame, TextFrame) and (text := self._text_aggregator.text.text) != before:
            self._stop_timer()
            if text.strip() and not (parse_start_end_tags(text, _WHOLE, None, 0)[0] or _UNFINISHED_TAG.search(text)):
                self._timer = asyncio.create_task(self._tell_of_pause(text))

    async def cleanup(self) -> None:
        """Pipecat calls this at the end."""
        self._stop_timer()
        await super().cleanup()

    async def on_audio_context_completed(self, context_id: str) -> None:
        """After a long pause Pipecat opens the same context again, and times its words from then."""
        self._spoken.pop(context_id, None)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def _tell_of_pause(self, text: str) -> None:
        looks_complete = _ENDING.search(text) and 0 < match_endofsentence(f"{text} Smith is") <= len(text) + 1
        await asyncio.sleep(self._speaker.max_buffer_delay_ms / 1000 * (_SENTENCE_DELAY_SHARE if looks_complete else 1))
        await self.queue_frame(_TextPaused(text))

    async def run_tts(self, text: str, context_id: str) -> AsyncGenerator[Frame, None]:
        """Pipecat calls this for each sentence."""
        holding = asyncio.create_task(self._hold_open(context_id))
        try:
            speaker = replace(self._speaker, voice=self._settings.voice, language=self._settings.language)
            await self.start_tts_usage_metrics(text)
            offset = self._spoken.get(context_id, 0.0)
            self._spoken, was_heard = {context_id: offset}, False
            async with aclosing(speaker.speak(text, self.sample_rate)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, bytes):
                        was_heard = True
                        yield self._audio(piece, context_id)
                        continue
                    for word in piece:
                        timed = [(word["text"], offset + word["start"])]
                        await self.add_word_timestamps(timed, context_id, not word["spaced"])
            if not was_heard:  # an emoji, say: Pipecat would wait for audio, and then report a failure
                yield self._audio(bytes(2 * (self.sample_rate // 100)), context_id)
        except CosyVoiceError as error:
            yield ErrorFrame(f"CosyVoice failed: {error}", exception=error)
        finally:
            holding.cancel()

    def _audio(self, pcm: bytes, context_id: str) -> Frame:
        self._spoken[context_id] = self._spoken.get(context_id, 0.0) + len(pcm) / 2 / self.sample_rate
        return TTSAudioRawFrame(pcm, self.sample_rate, 1, context_id=context_id)

    async def _hold_open(self, context_id: str) -> None:
        """Pipecat takes a few seconds without audio for the end, and a busy model may need longer."""
        while True:
            self._refresh_audio_context(context_id)
            await asyncio.sleep(self._stop_frame_timeout_s / 4)
