"""`clone`, `speak`, `stream` and their kin: the calls that everything else is built on."""

import warnings
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

import numpy as np
import torch

from cosyvoice._threads import off_loop
from cosyvoice.api.results import Audio, Chunk
from cosyvoice.api.voices import Voices
from cosyvoice.audio.decode import AudioSource
from cosyvoice.engine.channel import Channel
from cosyvoice.engine.engine import Engine
from cosyvoice.engine.feeder import AsyncText
from cosyvoice.engine.options import Options, require_number
from cosyvoice.engine.request import Request
from cosyvoice.engine.script import Reading, text_script
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.llm.layout import MAX_SPEECH_PER_TEXT
from cosyvoice.text import check_language
from cosyvoice.voices.model_inputs import ModelInputs
from cosyvoice.voices.store import VoiceStore
from cosyvoice.voices.voice import Voice

SPEEDS = (0.25, 4)
Chunks = Generator[Chunk, None, None]


class Synthesizer:
    def __init__(self, inputs: ModelInputs, store: VoiceStore, options: Options) -> None:
        self.sample_rate = inputs.folder.config.vocoder.sample_rate
        self.voices = Voices(inputs, store)
        self._inputs = inputs
        _ = inputs.prompts  # a damaged file is reported now, and the first clone is as quick as the others
        inputs.text.warm_up()
        self._engine = Engine(inputs.folder, options)
        weakref.finalize(self, self._engine.close_when_collected).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End open streams with an error, stop every thread and process, and free the model. Idempotent."""
        self._engine.close()
        self._inputs.unload()

    def clone(self, audio: AudioSource, transcript: str | None = None) -> Voice:
        """Make a voice from 0.3 to 30 s of speech. With its exact `transcript`, the manner of speaking carries too."""
        self._engine.require_open()
        return self._inputs.clone(audio, transcript)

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
    ) -> Audio:
        """Return all of the speech at once. A segment that runs into the length limit is tried a second time."""
        reading = Reading(instruction, language, text_frontend)
        return self._join(self._read(self._request(text, voice, reading, speed, seed, streaming=False, retry=True)))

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
    ) -> list[Audio]:
        """What `speak` gives for each text, in order, but computed in batches."""
        if isinstance(texts, str):
            raise InputError("speak_many takes a list of texts; for one text, use speak.")
        return list(self._speak_each(texts, voice, Reading(instruction, language, text_frontend), speed, seed))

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
        interleave: bool = False,
    ) -> Chunks:
        """Yield speech as it is made. Leaving the generator stops the work.

        Text from an iterator is spoken sentence by sentence; `interleave=True` starts within a few words, at some cost
        in accuracy.
        """
        reading = Reading(instruction, language, text_frontend, interleave)
        return self._read(self._request(text, voice, reading, speed, seed, streaming=True))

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
        interleave: bool = False,
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio. It never blocks the loop; closing it or cancelling its task stops the work."""
        reading, seed = Reading(instruction, language, text_frontend, interleave), choose_seed(seed)
        with ExitStack() as held:
            if isinstance(text, AsyncIterable):
                text = held.enter_context(closing(AsyncText(text)))
            request = await off_loop(partial(self._request, text, voice, reading, speed, seed, streaming=True))
            channel = self._engine.open(request)
            held.callback(channel.abort)
            while (chunk := await channel.aget()) is not None:
                yield _reported(chunk)

    def _request(
        self,
        text: str | Iterable[str],
        voice: Voice | str | None,
        reading: Reading,
        speed: float,
        seed: int | None,
        *,
        streaming: bool,
        retry: bool = False,
    ) -> Request:
        self._engine.require_open()
        if isinstance(text, bytes | bytearray) or not isinstance(text, Iterable):
            raise InputError(f"The text must be a string or an iterator of strings, not {type(text).__name__}.")
        if not isinstance(reading.instruction, str | None):
            raise InputError(f"The instruction must be a string, not {type(reading.instruction).__name__}.")
        check_language(reading.language)
        found = self.voices._resolve(voice)
        script = text_script(self._inputs, text, found, reading)
        return Request(script, found._print, choose_seed(seed), check_speed(speed), streaming, retry)

    def _read(self, request: Request) -> Chunks:
        """The request starts at the first `next`, so a generator that is never read costs nothing."""
        yield from _drain(self._engine.open(request))

    def _speak_each(
        self, texts: Iterable[str], voice: Voice | str | None, reading: Reading, speed: float, seed: int | None
    ) -> Generator[Audio, None, None]:
        found, options = self.voices._resolve(voice), self._engine.options
        requests = [self._request(text, found, reading, speed, seed, streaming=False, retry=True) for text in texts]
        at_once = max(min(options.max_lm_batch, options.max_requests // 2), 1)
        started: deque[Channel] = deque()
        try:
            for request in requests:
                if len(started) == at_once:
                    yield self._join(_drain(started.popleft()))
                started.append(self._engine.open(request))
            while started:
                yield self._join(_drain(started.popleft()))
        finally:
            for channel in started:
                channel.abort()

    def _join(self, chunks: Chunks) -> Audio:
        with closing(chunks):
            parts = list(chunks)
        samples = np.concatenate([np.zeros(0, np.float32), *(part.samples for part in parts)])
        cut = any(part.finish_reason == "length" for part in parts)
        return Audio(samples, self.sample_rate, "length" if cut else "stop")


def check_speed(speed: float) -> float:
    require_number("speed", speed, *SPEEDS)
    return float(speed)


def choose_seed(seed: int | None) -> int:
    """An unseeded request draws from torch's generator, so `set_all_random_seed` makes it repeatable."""
    if seed is None:
        return int(torch.randint(1 << 62, (), device="cpu"))
    require_number("seed", seed, -(1 << 63), (1 << 64) - 1, whole=True)
    return int(seed) % (1 << 64)


def _drain(channel: Channel) -> Chunks:
    try:
        while (chunk := channel.get()) is not None:
            yield _reported(chunk)
    finally:
        channel.abort()


def _reported(chunk: Chunk) -> Chunk:
    if chunk.finish_reason == "length":
        # With no registry, which would keep every such text for the life of the program.
        warnings.warn_explicit(
            f"Speech for {chunk.text!r} was cut at the length limit of {MAX_SPEECH_PER_TEXT} speech tokens per text "
            "token, and may be wrong. Try another seed, and check the voice's transcript.",
            CosyVoiceWarning,
            filename="cosyvoice",
            lineno=0,
        )
    return chunk
