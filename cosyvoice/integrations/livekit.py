"""A text-to-speech plugin for LiveKit Agents. It needs the `livekit` extra."""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, APIConnectOptions, APIError, tts, utils
from livekit.agents.types import TimedString

from cosyvoice.errors import CosyVoiceError, InputError
from cosyvoice.integrations._speaker import AnyVoice, Source, Speaker, Text, Words

__all__ = ["TTS"]

_CHANGEABLE = ("voice", "instruction", "speed", "seed", "language", "interleave", "verify", "pronunciations", "volume")


class TTS(tts.TTS):
    """Speaks a chat model's text while it is being written, and passes the audio on as it is made.

        AgentSession(stt=..., llm=..., tts=TTS("http://localhost:8000", voice="anna"))

    An interruption stops the work. A failure raises LiveKit's `APIError`, caused by a `CosyVoiceError`. LiveKit tries
    again only if nothing was heard yet and the request itself was not at fault.

    Args:
        source: A loaded model, which stays yours to close, or the URL of `cosyvoice serve`.
        api_key: That server's key.
        voice: A name, or None for the default. With a loaded model, a `Voice` too.
        instruction, speed, seed, language, interleave, verify, pronunciations, volume: As in `CosyVoice2.stream`.
        max_buffer_delay_ms: As there, but shorter: LiveKit's Markdown filter holds a sentence's last mark back, so
            that no pause seems to follow a whole sentence. With the session's `tts_text_transforms=None`, raise it.
        timestamps: Give LiveKit each word's times. Set the session's `use_tts_aligned_transcript` too.
        sample_rate: Of the frames, in Hz. Give the room's, and LiveKit need not resample.

    Raises:
        InputError: `source` is neither of those, or a server is given a `Voice`.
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
        interleave: bool = False,
        verify: bool = False,
        timestamps: bool = False,
        pronunciations: Mapping[str, str] | None = None,
        volume: float = 1.0,
        max_buffer_delay_ms: float = 600,
        sample_rate: int = 24000,
    ) -> None:
        capabilities = tts.TTSCapabilities(streaming=True, aligned_transcript=timestamps)
        super().__init__(capabilities=capabilities, sample_rate=sample_rate, num_channels=1)
        manner = instruction, speed, seed, language, verify, timestamps, pronunciations, volume
        self._speaker = Speaker(source, api_key, voice, *manner, max_buffer_delay_ms, interleave)

    @property
    def model(self) -> str:
        """The name in LiveKit's metrics."""
        return "cosyvoice"

    @property
    def provider(self) -> str:
        """The name in LiveKit's metrics."""
        return "cosyvoice-engine"

    def update_options(self, **changes: Any) -> None:
        """Change `voice`, or a keyword from `instruction` to `volume` but `timestamps`, for later utterances."""
        if unknown := changes.keys() - _CHANGEABLE:
            raise InputError(f"{min(unknown)} cannot be changed. These can: {', '.join(_CHANGEABLE)}.")
        self._speaker = replace(self._speaker, **changes)

    def synthesize(
        self, text: str, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS
    ) -> tts.ChunkedStream:
        """Speak a whole text. Read its frames with `async for`."""
        return _WholeText(tts=self, input_text=text, conn_options=conn_options)

    def stream(self, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS) -> tts.SynthesizeStream:
        """Speak one utterance: `push_text` its pieces, `end_input`, and meanwhile read its frames with `async for`."""
        return _StreamedText(tts=self, conn_options=conn_options)

    async def _emit(self, text: Text, emitter: tts.AudioEmitter, connect_seconds: float) -> None:
        request, is_streamed, was_heard = utils.shortuuid(), not isinstance(text, str), False
        emitter.initialize(
            request_id=request, sample_rate=self.sample_rate, num_channels=1, mime_type="audio/pcm", stream=is_streamed
        )
        if is_streamed:
            emitter.start_segment(segment_id=request)
        try:
            async with aclosing(self._speaker.speak(text, self.sample_rate, connect_seconds)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, bytes):
                        emitter.push(piece)
                        was_heard = True
                    else:
                        emitter.push_timed_transcript(_timed(piece))
                        emitter.flush()  # words travel with a frame, and the next sentence may be long in coming
        except CosyVoiceError as error:
            raise APIError(str(error), retryable=not (was_heard or isinstance(error, InputError))) from error
        if not was_heard:  # an emoji, say: LiveKit would take no audio for a failure
            emitter.push(bytes(2 * (self.sample_rate // 100)))
        if is_streamed:
            emitter.end_segment()


def _timed(words: Words) -> list[TimedString]:
    """LiveKit takes a word for complete at the space after it."""
    spaces = [word["spaced"] for word in words[1:]] + [words[-1]["text"][-1:] < "\u2e80"]
    return [
        TimedString(word["text"] + " " * space, start_time=word["start"], end_time=word["end"])
        for word, space in zip(words, spaces, strict=True)
    ]


class _WholeText(tts.ChunkedStream):
    _tts: TTS

    async def _run(self, output_emitter: tts.AudioEmitter) -> None:
        await self._tts._emit(self.input_text, output_emitter, self._conn_options.timeout)


class _StreamedText(tts.SynthesizeStream):
    _tts: TTS

    async def _run(self, output_emitter: tts.AudioEmitter) -> None:
        await self._tts._emit(self._pieces(), output_emitter, self._conn_options.timeout)

    async def _pieces(self) -> AsyncIterator[str]:
        """Up to the first flush after some text, past which LiveKit passes on no more."""
        has_text = False
        async for piece in self._input_ch:
            if isinstance(piece, str):
                has_text = True
                self._mark_started()
                yield piece
            elif has_text:
                return
