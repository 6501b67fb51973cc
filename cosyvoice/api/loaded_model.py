"""Loading and closing a model, and the calls that make no speech."""

import os
import warnings
import weakref
from collections.abc import Mapping
from copy import copy
from typing import Any, ClassVar, Literal, Self

import torch

from cosyvoice._assets import DEFAULT_WHISPER
from cosyvoice.api.voices import Voices
from cosyvoice.audio.decode import AudioSource
from cosyvoice.engine.engine import Engine
from cosyvoice.engine.options import Options
from cosyvoice.engine.status import Status
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.models.registry import open_model
from cosyvoice.runners.device import choose_device, choose_lm_dtype
from cosyvoice.text import TextFrontend
from cosyvoice.voices.store import VoiceStore
from cosyvoice.voices.voice import Voice


class LoadedModel:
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
        max_requests: int = 128,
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
            stall_timeout_s: How long one LM token or solver step may take.
            pronunciations: What to say in place of certain words.
            voices_dir: Where saved voices live. By default `$COSYVOICE_VOICES`, or else the user's data folder.
            lm_file: The LM's weights in the folder, in place of "llm.pt": CosyVoice3 has "llm.rl.pt" too.
            trim_prompt: Drop under a second from the front of a stream's prompt, for the soonest first audio.
            whisper: The listener's hub id or folder. It is loaded when `transcribe`, `verify` or `timestamps` is used.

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
        if not isinstance(pronunciations, Mapping | None):
            raise InputError(f"pronunciations must map words to words, not be a {type(pronunciations).__name__}.")
        saved = VoiceStore(voices_dir)
        self._family = family = open_model(model_dir, lm_file, self._generation)
        self.model_dir = str(family.folder.path)
        self.sample_rate = family.geometry.sample_rate
        self.voices = Voices._of(saved, family, chosen, whisper)
        self._tokenizer = tokenizer = self.voices._tokenizer
        self._text = TextFrontend(lambda text: len(tokenizer.encode(text)), pronunciations, family.tags)
        self.voices._encoder.load()  # a damaged file is reported now, and the first clone is as quick as the others
        self._text.warm_up()
        self._engine = Engine(family, options, self.voices._listener)
        self.voices._listen = self._engine.listen
        weakref.finalize(self, self._engine.close_when_collected).atexit = False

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
            audio: 0.3 to 30 s of speech: a path, bytes, a binary file, samples at 16 kHz, or `(samples, rate)`.
            transcript: Exactly what it says, so that the manner of speaking carries too. A wrong one makes words leak.
            transcribe: Have the listener write the transcript, or warn if the one given does not match. The recording
                may then be of any length: from one over 30 s, a clean stretch and the words heard in it are taken.

        Returns:
            A `Voice`, for any call that speaks.

        Raises:
            InputError: The audio cannot be read, or is silent, too short or too long.
            EngineError: `transcribe` lacks the `listener` extra.
        """
        self._engine.require_open()
        return self.voices.clone(audio, transcript, transcribe=transcribe)
