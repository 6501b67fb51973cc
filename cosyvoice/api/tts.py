"""The class behind `CosyVoice2` and `CosyVoice3`: it loads a model, and speaks."""

import asyncio
import hashlib
import os
import warnings
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sized
from contextlib import ExitStack, aclosing, closing
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch

from cosyvoice._assets import DEFAULT_WHISPER
from cosyvoice._concurrency import off_loop
from cosyvoice.api.results import Audio, Chunk, Sentence
from cosyvoice.api.voices import Voices
from cosyvoice.audio.decode import AudioSource
from cosyvoice.audio.encode import StreamEncoder
from cosyvoice.checkpoint.derived import file_identity
from cosyvoice.engine.delivery import Channel, Output
from cosyvoice.engine.engine import Engine
from cosyvoice.engine.options import Options, require_number
from cosyvoice.engine.request import SPEEDS, Request
from cosyvoice.engine.status import Status
from cosyvoice.engine.text_feed import AsyncText, Segmenter, TextOptions
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.llm.generation import MAX_SPEECH_PER_TEXT
from cosyvoice.models.registry import open_model
from cosyvoice.runners.device import choose_device, choose_lm_dtype
from cosyvoice.text import TextFrontend, check_language
from cosyvoice.text.sentences import MAX_PAUSE_SECONDS
from cosyvoice.voices.store import VoiceStore
from cosyvoice.voices.voice import Voice

Chunks = Generator[Chunk, None, None]
_MAX_VOLUME = 2
_LEXICONS_KEPT = 32


@dataclass(frozen=True)
class SpeechOptions(TextOptions):
    speed: float = 1.0
    seed: int | None = None
    duration: float | None = None
    verify: bool = False
    timestamps: bool = False
    pronunciations: Mapping[str, str] | None = field(default=None, kw_only=True)
    volume: float = field(default=1.0, kw_only=True)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """From a call's `locals()`, since each that speaks has these as its keywords."""
        return cls(**{name: arguments[name] for name in cls.__dataclass_fields__ if name in arguments})

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str | None):
            raise InputError(f"The instruction must be a string, not {type(self.instruction).__name__}.")
        check_language(self.language)
        check_speed(self.speed)
        require_number("volume", self.volume, 0, _MAX_VOLUME)
        _check_pronunciations(self.pronunciations)
        if self.pronunciations and not self.text_frontend:
            raise InputError("pronunciations are applied by the text frontend. Leave text_frontend on.")
        if self.max_buffer_delay_ms is not None:
            require_number("max_buffer_delay_ms", self.max_buffer_delay_ms, 0, 1e6)
        if self.paragraph_pause is not None:
            require_number("paragraph_pause", self.paragraph_pause, 0, MAX_PAUSE_SECONDS)
        if self.duration is not None:
            require_number("duration", self.duration, 0.02, 1e6)
            if self.speed != 1:
                raise InputError("duration sets the speed. Give one of the two.")


class TextToSpeech:
    """Our own calls. `CosyVoice2` adds those of other projects."""

    _generation: ClassVar[str]  # the name of the model family that it loads

    def __init__(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        load_jit: bool = False,
        load_trt: bool = False,
        fp16: bool | Literal["auto"] = "auto",
        use_vllm: bool = False,
        trt_concurrent: int = 1,
        *,
        load_vllm: bool = False,
        load_onnx: bool = False,
        use_flow_cache: bool = False,
        gpu_memory_utilization: float | None = None,
        vllm_options: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        lm_dtype: str | torch.dtype | None = None,
        flow_backend: str | None = None,
        flow_steps: int = 10,
        quantize: str | None = None,
        first_chunk_ms: float = 200,
        state_memory_mb: float | None = None,
        compact_state: bool | None = None,
        max_requests: int | None = None,
        stall_timeout_s: float = 300,
        pronunciations: Mapping[str, str] | None = None,
        voices_dir: str | os.PathLike[str] | None = None,
        lm_file: str | None = None,
        trim_prompt: bool = False,
        whisper: str | os.PathLike[str] = DEFAULT_WHISPER,
    ) -> None:
        """Load a model. `close()`, or the end of a `with` block, frees it.

        Args:
            model_dir: A folder, a hub id, or "demo". By default the published model, fetched once.
            load_jit, load_onnx, use_flow_cache: Accepted, and change nothing.
            load_trt: On a GPU, use TensorRT, or warn and use PyTorch if it fails.
            fp16: On a GPU, whether the flow and vocoder run in float16. By default they do, if that passes its check.
            use_vllm, load_vllm: Run the LM on vLLM.
            trt_concurrent: Workers for the flow and vocoder, on any back end.
            gpu_memory_utilization: The share of the card that must be free for vLLM. By default, what it needs.
            vllm_options: Engine arguments for vLLM, which override ours.
            device: "cpu", "cuda", "cuda:N" or "mps". By default CUDA, if there is a card.
            lm_dtype: "float32", "float16" or "bfloat16". By default float32 on a CPU, and 16 bits on CUDA.
            flow_backend: "torch", "eager", "onnx" or "tensorrt", and no other. By default chosen by `load_trt`,
                and on a CPU the estimator runs on onnxruntime. "eager" also keeps the LM off it.
            flow_steps: Solver steps. Fewer are faster and less exact.
            quantize: "int8", on a CPU: faster and smaller, and a little less exact.
            first_chunk_ms: The least audio in a stream's first chunk.
            state_memory_mb: The budget of the flow's cache. By default a share of the free memory.
            compact_state: Cache less, for more arithmetic. By default for CosyVoice2 on CUDA.
            max_requests: Calls in progress past this get `BusyError`. A stream that only waits for text is not one.
                By default 128, or on a GPU twice the streams that it can keep live, if that is more.
            stall_timeout_s: How long one LM token or solver step may take.
            pronunciations: What to say in place of certain words.
            voices_dir: Where saved voices live. By default `$COSYVOICE_VOICES`, or else the user's data folder.
            lm_file: The LM's weights in the folder, in place of "llm.pt": CosyVoice3 has "llm.rl.pt" too.
            trim_prompt: Drop under a second from the front of a stream's prompt, for the soonest first audio.
            whisper: Whisper's hub id or folder. It is loaded when `transcribe`, `verify` or `timestamps` is used.

        Raises:
            InputError: An argument cannot be used.
            ModelError: The model cannot be found, fetched or read.
            EngineError: vLLM, or a back end that was named, did not start or failed its check.
        """
        chosen = choose_device(device)
        on_gpu, precision = chosen.type == "cuda", None if fp16 == "auto" else bool(fp16)
        asked = {"load_jit": load_jit, "load_trt": load_trt, "fp16": precision}
        needing_gpu = [name for name, on in asked.items() if on]
        if needing_gpu and not on_gpu:
            warnings.warn(f"Ignoring {', '.join(needing_gpu)}: no CUDA GPU is in use.", CosyVoiceWarning, stacklevel=2)
        options = Options(
            device=chosen,
            lm_dtype=choose_lm_dtype(lm_dtype, chosen),
            fp16=on_gpu and precision,
            trim_prompt=bool(trim_prompt),
            use_vllm=use_vllm or load_vllm,
            vllm_options={} if vllm_options is None else copy(vllm_options),
            gpu_memory_utilization=gpu_memory_utilization,
            flow_backend=flow_backend,
            prefer_tensorrt=load_trt and on_gpu,
            quantize=quantize,
            flow_steps=flow_steps,
            workers=trt_concurrent,
            first_chunk_ms=first_chunk_ms,
            state_memory_mb=state_memory_mb,
            compact_state=compact_state,
            max_requests=max_requests,
            stall_timeout_s=stall_timeout_s,
        )
        _check_pronunciations(pronunciations)
        saved = VoiceStore(voices_dir)
        self._family = family = open_model(model_dir, lm_file, self._generation)
        self.model_dir = str(family.folder.path)
        files = family.folder.lm, family.folder.flow, family.folder.vocoder, family.folder.yaml.file
        # Less the change time, which a backup or a new permission moves too.
        self._weights = [file_identity(file)[:3] for file in files]
        self.sample_rate = family.geometry.sample_rate
        self.voices = Voices._of(saved, family, chosen, whisper)
        self._tokenizer = tokenizer = self.voices._tokenizer
        own, tags = dict(pronunciations or {}), family.tags

        def frontend(*added: tuple[str, str]) -> TextFrontend:
            return TextFrontend(lambda text: len(tokenizer.encode(text)), own | dict(added), tags)

        # Callers send the same few words with every sentence, and a large lexicon is slow to compile.
        self._text, self._text_with = frontend(), lru_cache(_LEXICONS_KEPT)(frontend)
        self.voices._encoder.load()  # a damaged file is reported now, and the first clone is as quick as the others
        self._text.warm_up()
        self._engine = Engine(family, options, self.voices._listener)
        self.voices._listen, self.voices._pace = self._engine.listen, self._engine.yield_gil
        weakref.finalize(self, self._engine.close_when_collected).atexit = False

    @property
    def fp16(self) -> bool:
        """Whether the flow and vocoder run in float16."""
        return self._engine.fp16

    @property
    def fingerprint(self) -> str:
        """Differs with the weights, and with options that change more than rounding. A key for speech that you keep."""
        options = self._engine.options
        return hashlib.sha256(ascii([self._weights, options.flow_steps, options.quantize]).encode()).hexdigest()

    @property
    def max_requests(self) -> int:
        """How many calls may be in progress at once."""
        return self._engine.max_requests

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop every thread and process, and free the model. Open streams raise `EngineError`. It may be repeated."""
        self._engine.close()
        self.voices._encoder.unload()

    def status(self) -> Status:
        """Return a `Status`: the engine's health, load and totals. It is quick, and works after `close` too."""
        return self._engine.status()

    def count_tokens(self, text: str) -> int:
        """Return how many of the LM's tokens `text` is, as it stands. Raises InputError if it is not valid Unicode."""
        return len(self._tokenizer.encode(text))

    def clone(self, audio: AudioSource, transcript: str | None = None, *, transcribe: bool = False) -> Voice:
        """Make a voice from a recording. `voices.add` saves it.

        Args:
            audio: 0.3 to 30 s of speech: a path, bytes, a binary file, or `(samples, rate)`.
            transcript: Exactly what it says, so that the manner of speaking carries too. A wrong one makes words leak.
            transcribe: Have Whisper write the transcript, or warn if the one given does not match. The recording
                may then be of any length: from one over 30 s, a clean stretch and the words heard in it are taken.

        Returns:
            A `Voice`, for any call that speaks.

        Raises:
            InputError: The audio cannot be read, or is silent, too short or too long.
            EngineError: `transcribe` lacks the `listener` extra.
        """
        self._engine.require_open()
        return self.voices.clone(audio, transcript, transcribe=transcribe)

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
        pronunciations: Mapping[str, str] | None = None,
        volume: float = 1.0,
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
            pronunciations: What to say in place of certain words, in this call. They add to the model's, and override.
            volume: From 0 to 2. It scales the samples, and softly limits those that would clip.

        Returns:
            An `Audio`, empty if there is nothing to say. A segment that runs into the length limit is tried once more;
            if it does so again, there is a `CosyVoiceWarning`.

        Raises:
            InputError: An argument cannot be used, or `duration` is beyond what `speed` allows.
            BusyError: `max_requests` are open already.
            EngineError: The engine failed or was closed, or Whisper is not installed.
        """
        options = SpeechOptions.of(locals())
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
        pronunciations: Mapping[str, str] | None = None,
        volume: float = 1.0,
    ) -> Chunks:
        """Give what `speak` does, a segment at a time, so that a book need not fit in memory.

        The arguments and errors are those of `speak`.

        Returns:
            A generator with a `Chunk` for each segment, of a sentence or a few. Closing it stops the work.
        """
        options = SpeechOptions.of(locals())
        return self._read(self._request(text, voice, options, streaming=False, retry=True))

    def sentences(
        self, text: str | Iterable[str], voice: Voice | str | None = None, **options: Any
    ) -> Generator[Sentence, None, None]:
        """Give each `Sentence` and pause of a text, and make no speech. The arguments are those of `speak`."""
        reading, is_whole = SpeechOptions(**options), isinstance(text, str)
        preamble = self._family.lm.split_preamble(text)[0] if isinstance(text, str) else ""
        pieces: Any = [text] if is_whole and reading.text_frontend else text  # a string's sentences would be packed
        for one in self._request(pieces, voice, reading, streaming=False).segments(iter):
            if one.ids or one.pause is not None:
                yield Sentence(one.text, one.source, one.pause, preamble, one)

    def speak_sentence(self, sentence: Sentence, voice: Voice | str | None = None, **options: Any) -> Audio:
        """Speak one that `sentences` gave. The other arguments, and the errors, are those of `speak`."""
        asked = SpeechOptions(**options)
        request = self._request(sentence.preamble, voice, asked, streaming=False, retry=True)
        return self._join(self._read(replace(request, segments=lambda _: iter([sentence._segment]))))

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
        pronunciations: Mapping[str, str] | None = None,
        volume: float = 1.0,
    ) -> list[Audio]:
        """Speak several texts in shared batches. The call counts as one request, and gives way to streams.

        `texts` is a list of strings; the other arguments, and the errors, are those of `speak`.

        Returns:
            What `speak` gives for each text, in order.
        """
        options = SpeechOptions.of(locals())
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
        pronunciations: Mapping[str, str] | None = None,
        volume: float = 1.0,
    ) -> Generator[Audio, None, None]:
        """Give what `speak_many` does, each `Audio` as soon as it and those before it are done.

        The arguments and errors are those of `speak_many`.

        Returns:
            A generator of `Audio`. Closing it stops the work.
        """
        options = SpeechOptions.of(locals())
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
        pronunciations: Mapping[str, str] | None = None,
        volume: float = 1.0,
        interleave: bool = False,
        max_buffer_delay_ms: float | None = 1500,
        format: str | None = None,
        sample_rate: int | None = None,
    ) -> Chunks:
        """Give speech as it is made.

            for chunk in tts.stream(reply_of_a_chat_model, "me"):
                play(chunk.samples)

        Args:
            text: A string, or an iterator of its pieces, which is spoken sentence by sentence as it arrives. If the
                iterator raises, what it gave is spoken, and then its exception comes back unchanged. A piece that is
                `cosyvoice.FLUSH` has all before it spoken at once.
            voice: A `Voice`, a name from `voices.list()`, or None for the default.
            instruction: How to speak, such as "Cheerfully". It takes the place of the voice's transcript.
            speed: From 0.25 to 4.
            seed: Repeats a result. Without one, a seed is drawn from torch's generator.
            language: A code such as "en" that says how numbers are read. By default it is told from each sentence.
            text_frontend: False leaves the text as it is, and refuses one that is too long for a single segment.
            pronunciations, volume: As in `speak`.
            duration, paragraph_pause, verify, timestamps: As in `speak`. With `verify`, a segment comes whole, once it
                has been checked. With `duration`, nothing comes until all is made.
            interleave: Start on an iterator's text before a sentence ends, at some cost in accuracy. A voice with a
                transcript first needs a few dozen words, so this pays only without one.
            max_buffer_delay_ms: If the iterator gives nothing for this long, what it gave is spoken; after a tenth of
                it, if that ends like a sentence. A long first sentence starts at its first clause. With None, only
                whole sentences are spoken, and when the pieces come changes nothing.
            format: Give each chunk `data` too: bytes that join into one stream of pcm, mulaw, alaw, wav, flac, mp3,
                opus or aac.
            sample_rate: Of `data`, in Hz. By default the model's, or 8000 for mulaw and alaw.

        Returns:
            A generator of `Chunk`. The work starts at the first `next`, and stops when it is closed or dropped.

        Raises:
            InputError: An argument cannot be used.
            BusyError: `max_requests` are open already, or the GPU has no room for one more stream.
            EngineError: The engine failed, or was closed.
        """
        options, encoder = SpeechOptions.of(locals()), self._encoder(format, sample_rate)
        chunks = self._read(self._request(text, voice, options, streaming=True))
        return _encoded(chunks, encoder) if encoder else chunks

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
        pronunciations: Mapping[str, str] | None = None,
        volume: float = 1.0,
        interleave: bool = False,
        max_buffer_delay_ms: float | None = 1500,
        format: str | None = None,
        sample_rate: int | None = None,
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio, with the same arguments and errors. `text` may be an async iterator too.

        Returns:
            An async generator of `Chunk` that never blocks the loop. Closing it or cancelling its task stops the work.
        """
        seed = choose_seed(seed)
        options, encoder, chunk = SpeechOptions.of(locals()), None, None

        def prepare(text: str | Iterable[str]) -> Request:
            nonlocal encoder
            encoder = self._encoder(format, sample_rate)
            return self._request(text, voice, options, streaming=True)

        async with aclosing(self._aread(text, prepare)) as chunks:
            async for chunk in chunks:
                if encoder:
                    encode = partial(encoder.encode, chunk.samples)
                    chunk = replace(chunk, data=encode() if encoder.is_quick else await asyncio.to_thread(encode))
                yield chunk
        for last in _last_bytes(encoder, chunk) if encoder else ():
            yield last

    def _encoder(self, format: str | None, sample_rate: int | None) -> StreamEncoder | None:
        if format is None and sample_rate is not None:
            raise InputError('sample_rate is that of each chunk\'s `data`, so give a format too, such as "pcm".')
        return None if format is None else StreamEncoder(format, self.sample_rate, sample_rate)

    async def _aread(
        self, text: str | Iterable[str] | AsyncIterable[str], prepare: Callable[[str | Iterable[str]], Request]
    ) -> AsyncGenerator[Chunk, None]:
        """`prepare` runs off the loop."""
        with ExitStack() as held:
            if isinstance(text, AsyncIterable):
                text = held.enter_context(closing(AsyncText(text)))
            channel = self._engine.open(await off_loop(partial(prepare, text)))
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
        if options.duration is not None:
            reading = replace(reading, max_buffer_delay_ms=None)
        own = self._text_with(*options.pronunciations.items()) if options.pronunciations else None
        cut = Segmenter(self._family, self._tokenizer, self._text, text, found, reading, own)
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
            volume=options.volume,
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
                    if len(started) == self._engine.options.lm_slots:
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
        # Warnings end up in logs, so they tell a segment by its time and never quote it.
        speech = f"Speech for the segment that ends at {(offset + len(samples)) / rate:.1f} s"
        if reason == "length":
            _warn(
                f"{speech} was cut at the length limit of {MAX_SPEECH_PER_TEXT} speech tokens per text token, and may "
                "be wrong. Try another seed, and check the voice's transcript."
            )
        elif timed and timed.differences:
            _warn(
                f"{speech} still differs from its text after {timed.tries} tries, in {len(timed.differences)} "
                "place(s). The segment's `differences` has the words."
            )
        texts: dict[str, Any] = {"text": segment.text, "source_text": segment.source}
        return Chunk(samples, rate, reason, start=offset / rate, segments=(timed,) if timed else (), **texts)


def _encoded(chunks: Chunks, encoder: StreamEncoder) -> Chunks:
    chunk = None
    with closing(chunks):
        for chunk in chunks:
            yield replace(chunk, data=encoder.encode(chunk.samples))
    yield from _last_bytes(encoder, chunk)


def _last_bytes(encoder: StreamEncoder, last: Chunk | None) -> list[Chunk]:
    if not (data := encoder.finish()):
        return []
    start = last.start + last.duration if last else 0.0
    return [Chunk(np.zeros(0, np.float32), encoder.source_rate, start=start, text="", source_text="", data=data)]


def _check_pronunciations(entries: object) -> None:
    if not isinstance(entries, Mapping | None):
        raise InputError(f"pronunciations must map words to words, not be a {type(entries).__name__}.")
    if wrong := [one for pair in (entries or {}).items() for one in pair if not isinstance(one, str)]:
        raise InputError(f"A pronunciation maps some text to other text, but got {wrong[0]!r}.")


def _warn(message: str) -> None:
    """With no registry, which would keep every such message, and show each only once."""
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
