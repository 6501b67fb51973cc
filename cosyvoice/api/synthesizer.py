"""`speak`, `stream` and their kin: the calls that everything else is built on."""

import warnings
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from cosyvoice._concurrency import off_loop
from cosyvoice.api.loaded_model import LoadedModel
from cosyvoice.api.results import Audio, Chunk
from cosyvoice.engine.delivery import Channel, Output
from cosyvoice.engine.options import require_number
from cosyvoice.engine.request import SPEEDS, Request
from cosyvoice.engine.text_feed import AsyncText, Segmenter, TextOptions
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.llm.generation import MAX_SPEECH_PER_TEXT
from cosyvoice.text import check_language
from cosyvoice.text.breaks import MAX_PAUSE_SECONDS
from cosyvoice.voices.voice import Voice

Chunks = Generator[Chunk, None, None]


@dataclass(frozen=True)
class SpeechOptions(TextOptions):
    speed: float = 1.0
    seed: int | None = None
    duration: float | None = None
    verify: bool = False
    timestamps: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str | None):
            raise InputError(f"The instruction must be a string, not {type(self.instruction).__name__}.")
        check_language(self.language)
        check_speed(self.speed)
        if self.paragraph_pause is not None:
            require_number("paragraph_pause", self.paragraph_pause, 0, MAX_PAUSE_SECONDS)
        if self.duration is not None:
            require_number("duration", self.duration, 0.02, 1e6)
            if self.speed != 1:
                raise InputError("duration sets the speed. Give one of the two.")


class Synthesizer(LoadedModel):
    def speak(
        self,
        text: str | Iterable[str],
        voice: Voice | str | None = None,
        *,
        instruction: str | None = None,
        speed: float = 1.0,
        seed: int | None = None,
        language: str | None = None,
        text_frontend: bool = True,
        duration: float | None = None,
        paragraph_pause: float | None = None,
        verify: bool = False,
        timestamps: bool = False,
    ) -> Audio:
        """Speak a text of any length, and return all of it at once.

            tts.speak("Hello.", seed=1).save("hello.mp3")

        Args:
            text: A string, or an iterator of its pieces. What the iterator raises comes back unchanged.
            voice: A `Voice`, a name from `voices.list()`, or None for the default.
            instruction: How to speak, such as "Cheerfully". It takes the place of the voice's transcript.
            speed: From 0.25 to 4.
            seed: Repeats a result. Without one, a seed is drawn from torch's generator.
            language: A code such as "en" that says how numbers are read. By default it is told from each sentence.
            text_frontend: False leaves the text as it is, and refuses one that is too long for a single segment.
            duration: Fit the speech to so many seconds, in place of a `speed`.
            paragraph_pause: The seconds between paragraphs, and around headings. `<break time="1s"/>` makes any other.
            verify: Listen to each segment, and try up to twice more if words are missing, added or repeated. What
                still differs is in `differences`, and gives a `CosyVoiceWarning`. It needs the `listener` extra.
            timestamps: Give the time of each word, in `words`. It needs the `listener` extra.

        Returns:
            An `Audio`, empty if there is nothing to say. A segment that runs into the length limit is tried once more;
            if it does so again, there is a `CosyVoiceWarning`.

        Raises:
            InputError: An argument cannot be used, or `duration` is beyond what `speed` allows.
            BusyError: `max_requests` are open already.
            EngineError: The engine failed or was closed, or the listener is not installed.
        """
        options = SpeechOptions(
            instruction, language, text_frontend, False, paragraph_pause, speed, seed, duration, verify, timestamps
        )
        return self._join(self._read(self._request(text, voice, options, streaming=False, retry=True)))

    def speak_segments(
        self,
        text: str | Iterable[str],
        voice: Voice | str | None = None,
        *,
        instruction: str | None = None,
        speed: float = 1.0,
        seed: int | None = None,
        language: str | None = None,
        text_frontend: bool = True,
        duration: float | None = None,
        paragraph_pause: float | None = None,
        verify: bool = False,
        timestamps: bool = False,
    ) -> Chunks:
        """Give what `speak` does, a segment at a time, so that a book need not fit in memory.

        The arguments and errors are those of `speak`.

        Returns:
            A generator with a `Chunk` for each segment, of a sentence or a few. Closing it stops the work.
        """
        options = SpeechOptions(
            instruction, language, text_frontend, False, paragraph_pause, speed, seed, duration, verify, timestamps
        )
        return self._read(self._request(text, voice, options, streaming=False, retry=True))

    def speak_many(
        self,
        texts: Iterable[str],
        voice: Voice | str | None = None,
        *,
        instruction: str | None = None,
        speed: float = 1.0,
        seed: int | None = None,
        language: str | None = None,
        text_frontend: bool = True,
        duration: float | None = None,
        paragraph_pause: float | None = None,
        verify: bool = False,
        timestamps: bool = False,
    ) -> list[Audio]:
        """Speak several texts in shared batches. The call counts as one request, and gives way to streams.

        `texts` is a list of strings; the other arguments, and the errors, are those of `speak`.

        Returns:
            What `speak` gives for each text, in order.
        """
        options = SpeechOptions(
            instruction, language, text_frontend, False, paragraph_pause, speed, seed, duration, verify, timestamps
        )
        return list(self._speak_each(texts, voice, options))

    def speak_each(
        self,
        texts: Iterable[str],
        voice: Voice | str | None = None,
        *,
        instruction: str | None = None,
        speed: float = 1.0,
        seed: int | None = None,
        language: str | None = None,
        text_frontend: bool = True,
        duration: float | None = None,
        paragraph_pause: float | None = None,
        verify: bool = False,
        timestamps: bool = False,
    ) -> Generator[Audio, None, None]:
        """Give what `speak_many` does, each `Audio` as soon as it and those before it are done.

        The arguments and errors are those of `speak_many`.

        Returns:
            A generator of `Audio`. Closing it stops the work.
        """
        options = SpeechOptions(
            instruction, language, text_frontend, False, paragraph_pause, speed, seed, duration, verify, timestamps
        )
        return self._speak_each(texts, voice, options)

    def stream(
        self,
        text: str | Iterable[str],
        voice: Voice | str | None = None,
        *,
        instruction: str | None = None,
        speed: float = 1.0,
        seed: int | None = None,
        language: str | None = None,
        text_frontend: bool = True,
        duration: float | None = None,
        paragraph_pause: float | None = None,
        verify: bool = False,
        timestamps: bool = False,
        interleave: bool = False,
    ) -> Chunks:
        """Give speech as it is made.

            for chunk in tts.stream(reply_of_a_chat_model, "me"):
                play(chunk.samples)

        Args:
            text: A string, or an iterator of its pieces, which is spoken sentence by sentence as it arrives. If the
                iterator raises, what it gave is spoken, and then its exception comes back unchanged.
            voice: A `Voice`, a name from `voices.list()`, or None for the default.
            instruction: How to speak, such as "Cheerfully". It takes the place of the voice's transcript.
            speed: From 0.25 to 4.
            seed: Repeats a result. Without one, a seed is drawn from torch's generator.
            language: A code such as "en" that says how numbers are read. By default it is told from each sentence.
            text_frontend: False leaves the text as it is, and refuses one that is too long for a single segment.
            duration, paragraph_pause, verify, timestamps: As in `speak`. With `verify`, a segment comes whole, once it
                has been checked. With `duration`, nothing comes until all is made.
            interleave: Start on an iterator's text within a few words, at some cost in accuracy.

        Returns:
            A generator of `Chunk`. The work starts at the first `next`, and stops when it is closed or dropped.

        Raises:
            InputError: An argument cannot be used.
            BusyError: `max_requests` are open already.
            EngineError: The engine failed, or was closed.
        """
        options = SpeechOptions(
            instruction, language, text_frontend, interleave, paragraph_pause, speed, seed, duration, verify, timestamps
        )
        return self._read(self._request(text, voice, options, streaming=True))

    async def astream(
        self,
        text: str | Iterable[str] | AsyncIterable[str],
        voice: Voice | str | None = None,
        *,
        instruction: str | None = None,
        speed: float = 1.0,
        seed: int | None = None,
        language: str | None = None,
        text_frontend: bool = True,
        duration: float | None = None,
        paragraph_pause: float | None = None,
        verify: bool = False,
        timestamps: bool = False,
        interleave: bool = False,
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio, with the same arguments and errors. `text` may be an async iterator too.

        Returns:
            An async generator of `Chunk` that never blocks the loop. Closing it or cancelling its task stops the work.
        """
        seed = choose_seed(seed)
        options = SpeechOptions(
            instruction, language, text_frontend, interleave, paragraph_pause, speed, seed, duration, verify, timestamps
        )
        with ExitStack() as held:
            if isinstance(text, AsyncIterable):
                text = held.enter_context(closing(AsyncText(text)))
            request = await off_loop(partial(self._request, text, voice, options, streaming=True))
            channel = self._engine.open(request)
            held.callback(channel.abort)
            while (output := await channel.aget()) is not None:
                yield self._chunk(output)

    def _request(
        self,
        text: str | Iterable[str],
        voice: Voice | str | None,
        options: SpeechOptions,
        *,
        streaming: bool,
        retry: bool = False,
    ) -> Request:
        self._engine.require_open()
        if isinstance(text, bytes | bytearray) or not isinstance(text, Iterable):
            raise InputError(f"The text must be a string or an iterator of strings, not {type(text).__name__}.")
        found = self.voices._resolve(voice)
        is_whole = options.verify or options.duration is not None  # which cannot be sent as it is made
        reading = replace(options, interleave=False) if is_whole else options
        cut = Segmenter(self._family, self._tokenizer, self._text, text, found, reading)
        if options.verify or options.timestamps:
            self._engine.listener.load()
        return Request(
            cut.segments,
            cut.prompt,
            found._prompt,
            choose_seed(options.seed),
            float(options.speed),
            streaming=streaming and not is_whole,
            interleaved=cut.interleaved,
            retry_runaways=retry or is_whole,
            text_arrives=not isinstance(text, Sized),
            duration=options.duration,
            verify=options.verify,
            timestamps=options.timestamps,
            language=options.language,
        )

    def _read(self, request: Request) -> Chunks:
        """The request starts at the first `next`, so a generator that is never read costs nothing."""
        yield from self._drain(self._engine.open(request))

    def _speak_each(
        self, texts: Iterable[str], voice: Voice | str | None, options: SpeechOptions
    ) -> Generator[Audio, None, None]:
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError(f"Give a list of texts, not {type(texts).__name__}. For one text, use speak.")
        found = self.voices._resolve(voice)
        requests = [self._request(text, found, options, streaming=False, retry=True) for text in texts]
        started: deque[Channel] = deque()
        with self._engine.admitted_call():
            try:
                for request in requests:
                    if len(started) == self._engine.options.max_lm_batch:
                        yield self._join(self._drain(started.popleft()))
                    started.append(self._engine.open(request, is_admitted=True))
                while started:
                    yield self._join(self._drain(started.popleft()))
            finally:
                for channel in started:
                    channel.abort()

    def _join(self, chunks: Chunks) -> Audio:
        with closing(chunks):
            parts = list(chunks)
        samples = np.concatenate([np.zeros(0, np.float32), *(part.samples for part in parts)])
        segments = tuple(segment for part in parts for segment in part.segments)
        cut = any(part.finish_reason == "length" for part in parts)
        return Audio(samples, self.sample_rate, "length" if cut else "stop", segments=segments)

    def _drain(self, channel: Channel) -> Chunks:
        try:
            while (output := channel.get()) is not None:
                yield self._chunk(output)
        finally:
            channel.abort()

    def _chunk(self, output: Output) -> Chunk:
        (samples, offset, segment, reason, timed), rate = output, self.sample_rate
        if reason == "length":
            _warn(
                f"Speech for {segment.text!r} was cut at the length limit of {MAX_SPEECH_PER_TEXT} speech tokens per "
                "text token, and may be wrong. Try another seed, and check the voice's transcript."
            )
        elif timed and timed.differences:
            found = ", ".join(map(str, timed.differences))
            _warn(
                f"Speech for {segment.text!r} still differs after {timed.tries} tries, to the listener's ear: {found}."
            )
        texts = {"text": segment.text, "source_text": segment.source}
        return Chunk(samples, rate, reason, start=offset / rate, segments=(timed,) if timed else (), **texts)


def _warn(message: str) -> None:
    """With no registry, which would keep every such text for the life of the program."""
    warnings.warn_explicit(message, CosyVoiceWarning, filename="cosyvoice", lineno=0)


def check_speed(speed: float) -> float:
    require_number("speed", speed, *SPEEDS)
    return float(speed)


def choose_seed(seed: int | None) -> int:
    """An unseeded request draws from torch's generator, so `set_all_random_seed` makes it repeatable."""
    if seed is None:
        return int(torch.randint(1 << 62, (), device="cpu"))
    require_number("seed", seed, -(1 << 63), (1 << 64) - 1, whole=True)
    return int(seed) % (1 << 64)
