"""`CosyVoice2`, at the path and with the calls that programs written for FunAudioLLM/CosyVoice use."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from cosyvoice._assets import open_model
from cosyvoice.api.synthesizer import Synthesizer, check_speed, choose_seed
from cosyvoice.api.voices import Voices
from cosyvoice.audio.decode import AudioSource, read_audio
from cosyvoice.backends.device import choose_device, choose_lm_dtype
from cosyvoice.engine.engine import Engine
from cosyvoice.engine.options import Options
from cosyvoice.engine.request import Request
from cosyvoice.engine.script import Reading, conversion_script
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.models.common.flow import DEFAULT_STEPS
from cosyvoice.voices.model_inputs import ModelInputs
from cosyvoice.voices.spk2info import SpeakerInfo, info_from_voice, voice_from_info, write_spk2info
from cosyvoice.voices.store import VoiceStore
from cosyvoice.voices.voice import Voice, VoicePrint

__all__ = ["AutoModel", "CosyVoice2"]

_Text = str | Iterable[str]
_Outputs = Generator[dict[str, torch.Tensor], None, None]
_Method = TypeVar("_Method", bound=Callable[..., Any])

_OLDER_NAMES = {"prompt_speech_16k": "prompt_wav", "source_speech_16k": "source_wav"}
_SHORTEST_SOURCE_SECONDS = 0.08


def _older_calls_too(spk_id_position: int | None = None) -> Callable[[_Method], _Method]:
    """Accept the earlier keyword names, and `stream` in the position that `zero_shot_spk_id` later took."""

    def decorate(method: _Method) -> _Method:
        @wraps(method)
        def adapted(self: Any, *args: Any, **kwargs: Any) -> Any:
            if spk_id_position is not None and spk_id_position < len(args) and isinstance(args[spk_id_position], bool):
                args = (*args[:spk_id_position], "", *args[spk_id_position:])
            return method(self, *args, **{_OLDER_NAMES.get(name, name): value for name, value in kwargs.items()})

        return cast(_Method, adapted)

    return decorate


class CosyVoice2(Synthesizer):
    """The CosyVoice2 model, ready to speak. One instance serves any number of threads and tasks.

    `model_dir` is a folder, a hub id, or "demo"; by default the published model, fetched once.
    docs/api.md describes the other arguments.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        load_jit: bool = False,
        load_trt: bool = False,
        fp16: bool = False,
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
        flow_steps: int = DEFAULT_STEPS,
        torch_compile: bool = False,
        quantize: str | None = None,
        first_chunk_ms: float = 200,
        state_memory_mb: float | None = None,
        compact_state: bool | None = None,
        max_requests: int = 128,
        stall_timeout_s: float = 300,
        pronunciations: Mapping[str, str] | None = None,
        voices_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        chosen = choose_device(device)
        on_gpu = chosen.type == "cuda"
        needing_gpu = [name for name, on in {"load_jit": load_jit, "load_trt": load_trt, "fp16": fp16}.items() if on]
        if needing_gpu and not on_gpu:
            warnings.warn(f"Ignoring {', '.join(needing_gpu)}: no CUDA GPU is in use.", CosyVoiceWarning, stacklevel=2)
        options = Options(
            device=chosen,
            lm_dtype=choose_lm_dtype(lm_dtype, chosen),
            fp16=fp16 and on_gpu,
            use_vllm=use_vllm or load_vllm,
            vllm_options=dict(vllm_options or {}),
            gpu_memory_utilization=gpu_memory_utilization,
            flow_backend=flow_backend,
            prefer_tensorrt=load_trt and on_gpu,
            torch_compile=torch_compile,
            quantize=quantize,
            flow_steps=flow_steps,
            workers=trt_concurrent,
            first_chunk_ms=first_chunk_ms,
            state_memory_mb=state_memory_mb,
            compact_state=on_gpu if compact_state is None else compact_state,
            max_requests=max_requests,
            stall_timeout_s=stall_timeout_s,
        )
        inputs = ModelInputs(open_model(model_dir), chosen, pronunciations)
        super().__init__(inputs, VoiceStore(voices_dir), options)
        self.model_dir = str(inputs.folder.path)
        self.frontend = _Frontend(inputs, self.voices, self._engine)

    @_older_calls_too(spk_id_position=3)
    def inference_zero_shot(
        self,
        tts_text: _Text,
        prompt_text: str,
        prompt_wav: AudioSource,
        zero_shot_spk_id: str = "",
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> _Outputs:
        voice = self.voices.get(zero_shot_spk_id) if zero_shot_spk_id else self.clone(prompt_wav, prompt_text)
        yield from self._infer(tts_text, voice, None, stream, speed, text_frontend)

    @_older_calls_too(spk_id_position=2)
    def inference_cross_lingual(
        self,
        tts_text: _Text,
        prompt_wav: AudioSource,
        zero_shot_spk_id: str = "",
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> _Outputs:
        yield from self.inference_instruct2(tts_text, "", prompt_wav, zero_shot_spk_id, stream, speed, text_frontend)

    @_older_calls_too(spk_id_position=3)
    def inference_instruct2(
        self,
        tts_text: _Text,
        instruct_text: str,
        prompt_wav: AudioSource,
        zero_shot_spk_id: str = "",
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> _Outputs:
        voice = self.voices.get(zero_shot_spk_id) if zero_shot_spk_id else self.clone(prompt_wav)
        yield from self._infer(tts_text, replace(voice, transcript=None), instruct_text, stream, speed, text_frontend)

    def inference_sft(
        self, tts_text: _Text, spk_id: str, stream: bool = False, speed: float = 1.0, text_frontend: bool = True
    ) -> _Outputs:
        """Speak from the speaker vector alone, as a model fine-tuned on that speaker expects."""
        voice = Voice(VoicePrint(self.voices.get(spk_id)._print.speaker))
        yield from self._infer(tts_text, voice, None, stream, speed, text_frontend)

    def inference_zero_shot_by_spk_id(
        self, tts_text: _Text, spk_id: str, stream: bool = False, speed: float = 1.0, text_frontend: bool = True
    ) -> _Outputs:
        yield from self._infer(tts_text, self.voices.get(spk_id), None, stream, speed, text_frontend)

    def inference_instruct2_by_spk_id(
        self,
        tts_text: _Text,
        instruct_text: str,
        spk_id: str,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> _Outputs:
        voice = replace(self.voices.get(spk_id), transcript=None)
        yield from self._infer(tts_text, voice, instruct_text, stream, speed, text_frontend)

    @_older_calls_too()
    def inference_vc(
        self, source_wav: AudioSource, prompt_wav: AudioSource, stream: bool = False, speed: float = 1.0
    ) -> _Outputs:
        voice, source = self.clone(prompt_wav), read_audio(source_wav)
        if source.seconds < _SHORTEST_SOURCE_SECONDS:
            raise InputError(f"The audio to convert lasts {source.seconds:.3f} s, which is too short to hold speech.")
        script = conversion_script(self._inputs, source)
        yield from self._outputs(Request(script, voice._print, choose_seed(None), check_speed(speed), bool(stream)))

    @_older_calls_too()
    def add_zero_shot_spk(self, prompt_text: str, prompt_wav: AudioSource, zero_shot_spk_id: str) -> bool:
        """Name a voice for this instance's life; `save_spkinfo` or `voices.add` keeps it longer."""
        if zero_shot_spk_id == "":
            raise InputError("zero_shot_spk_id must not be empty: the empty string means no saved voice.")
        voice = self.clone(prompt_wav, prompt_text)
        self.frontend.spk2info[zero_shot_spk_id] = info_from_voice(voice, self._inputs.tokenizer)
        return True

    def add_spk_info(self, spk_id: str, info: SpeakerInfo) -> None:
        tokenizer = self._inputs.tokenizer
        voice = self.voices._usable(voice_from_info(spk_id, info, tokenizer), spk_id)
        self.frontend.spk2info[spk_id] = info_from_voice(voice, tokenizer)

    def list_available_spks(self) -> list[str]:
        return self.voices.list()

    def save_spkinfo(self, path: str | os.PathLike[str] | None = None) -> None:
        """Write `frontend.spk2info`, by default into the model folder, in a form that FunAudioLLM/CosyVoice reads."""
        tokenizer, speakers = self._inputs.tokenizer, dict(self.frontend.spk2info)
        for name, info in speakers.items():
            if isinstance(info.get("prompt_text"), str):  # the one form that it cannot read
                speakers[name] = info_from_voice(voice_from_info(name, info, tokenizer), tokenizer)
        write_spk2info(self._inputs.folder.speakers if path is None else Path(path), speakers)

    def _infer(
        self, text: _Text, voice: Voice, instruction: str | None, stream: bool, speed: float, text_frontend: bool
    ) -> _Outputs:
        reading = Reading(instruction, text_frontend=text_frontend, interleave=True)
        return self._outputs(self._request(text, voice, reading, speed, None, streaming=bool(stream)))

    def _outputs(self, request: Request) -> _Outputs:
        with closing(self._read(request)) as chunks:
            for chunk in chunks:
                if len(chunk.samples):
                    yield {"tts_speech": torch.from_numpy(chunk.samples)[None]}


def AutoModel(model_dir: str | os.PathLike[str] | None = None, **options: Any) -> CosyVoice2:
    """Load a CosyVoice2 folder; one of another CosyVoice generation is refused by name."""
    return CosyVoice2(model_dir, **options)


class _Frontend:
    """`CosyVoice2.frontend`."""

    def __init__(self, inputs: ModelInputs, voices: Voices, engine: Engine) -> None:
        self._inputs, self._voices, self._pace = inputs, voices, engine.making_way

    @property
    def spk2info(self) -> dict[str, SpeakerInfo]:
        return self._voices._in_memory

    @spk2info.setter
    def spk2info(self, speakers: dict[str, SpeakerInfo]) -> None:
        self._voices._in_memory = speakers

    def text_normalize(
        self, text: _Text, split: bool = True, text_frontend: bool = True, language: str | None = None
    ) -> Any:
        """The segments that would be spoken or, without `split`, one string. An iterator is passed through."""
        if not isinstance(text, str) or not text_frontend:
            return [text] if split else text
        if not split:
            return self._inputs.text.normalize(text, language, self._pace)
        return [segment.text for segment in self._inputs.text.segments(text, language, self._pace)]
