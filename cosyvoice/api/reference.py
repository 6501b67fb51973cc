"""The models as users import them, with the calls of FunAudioLLM/CosyVoice as adapters over our own."""

import os
import warnings
from abc import ABC
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cosyvoice.api.reference_parts import (
    GUIDE,
    Frontend,
    Model,
    Outputs,
    Text,
    lacking_attribute,
    older_calls_too,
    outputs,
    read_source,
)
from cosyvoice.api.synthesizer import SpeechOptions, Synthesizer, check_speed, choose_seed
from cosyvoice.audio.decode import AudioSource
from cosyvoice.audio.windows import quiet_windows
from cosyvoice.engine.request import Pace, Request
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.models.registry import open_model
from cosyvoice.text import Segment
from cosyvoice.voices.spk2info import SpeakerInfo, write_spk2info
from cosyvoice.voices.voice import Voice


class CosyVoice2(Synthesizer):
    """The CosyVoice2 model, ready to speak. One instance serves any number of threads and tasks.

        with CosyVoice2() as tts:
            voice = tts.clone("me.flac", "What I say in that recording.")
            tts.speak("Hello.", voice).save("hello.mp3")

    `help(CosyVoice2.__init__)` describes the arguments.

    Attributes:
        voices: Its `Voices`.
        sample_rate: Of its speech, in Hz.
        model_dir: The folder that it was loaded from.
    """

    _generation = "CosyVoice2"
    instruct = False  # programs ask this to tell CosyVoice 1's instruct model from all others

    @cached_property
    def frontend(self) -> Frontend:
        """Holds `spk2info`, `text_normalize`, and the `frontend_*` calls that make the arguments of `model.tts`."""
        return Frontend(self._family, self._text, self.voices, self._engine.yield_gil)

    @property
    def model(self) -> Model:
        """Holds `tts`, which speaks from tensors."""
        return Model(self)  # not kept: the cycle would delay freeing a model that is dropped

    @property
    def fp16(self) -> bool:
        """Whether the flow and vocoder run in float16."""
        return self._engine.fp16

    @older_calls_too(spk_id_position=3)
    def inference_zero_shot(
        self,
        tts_text: Text,
        prompt_text: str,
        prompt_wav: AudioSource,
        zero_shot_spk_id: str = "",
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """Speak in the voice and manner of a recording.

        Args:
            tts_text: A string, or a generator of its pieces, which is interleaved with the speech.
            prompt_text: Exactly what the recording says.
            prompt_wav: The recording, in any form that `clone` takes.
            zero_shot_spk_id: The name of a voice, to use in place of those two.
            stream: Give audio as it is made. Otherwise each item is a whole segment.
            speed: From 0.25 to 4.
            text_frontend: False leaves the text as it is.

        Returns:
            A generator of `{"tts_speech": tensor}`, float32 `[1, n]` on the CPU. Its errors are those of `speak`.
        """
        voice = self.voices.get(zero_shot_spk_id) if zero_shot_spk_id else self.clone(prompt_wav, prompt_text)
        yield from self._infer(tts_text, voice, None, stream, speed, text_frontend)

    @older_calls_too(spk_id_position=2)
    def inference_cross_lingual(
        self,
        tts_text: Text,
        prompt_wav: AudioSource,
        zero_shot_spk_id: str = "",
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """Speak in the voice of `prompt_wav`, in any language, with no need of its transcript.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        yield from self.inference_instruct2(tts_text, "", prompt_wav, zero_shot_spk_id, stream, speed, text_frontend)

    @older_calls_too(spk_id_position=3)
    def inference_instruct2(
        self,
        tts_text: Text,
        instruct_text: str,
        prompt_wav: AudioSource,
        zero_shot_spk_id: str = "",
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """Speak in the voice of `prompt_wav`, in the manner that `instruct_text` asks for, such as "Sadly".

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice = self.voices.get(zero_shot_spk_id) if zero_shot_spk_id else self.clone(prompt_wav)
        yield from self._infer(tts_text, replace(voice, transcript=None), instruct_text, stream, speed, text_frontend)

    def inference_sft(
        self, tts_text: Text, spk_id: str, stream: bool = False, speed: float = 1.0, text_frontend: bool = True
    ) -> Outputs:
        """Speak from the speaker vector of the voice `spk_id` alone, as a model fine-tuned on that speaker expects.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice = self.voices.get(spk_id).speaker_only()
        yield from self._infer(tts_text, voice, None, stream, speed, text_frontend)

    def inference_zero_shot_by_spk_id(
        self, tts_text: Text, spk_id: str, stream: bool = False, speed: float = 1.0, text_frontend: bool = True
    ) -> Outputs:
        """Speak in the voice named `spk_id`.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        yield from self._infer(tts_text, self.voices.get(spk_id), None, stream, speed, text_frontend)

    def inference_instruct2_by_spk_id(
        self,
        tts_text: Text,
        instruct_text: str,
        spk_id: str,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """Speak in the voice named `spk_id`, in the manner that `instruct_text` asks for.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice = replace(self.voices.get(spk_id), transcript=None)
        yield from self._infer(tts_text, voice, instruct_text, stream, speed, text_frontend)

    def inference_instruct(
        self,
        tts_text: Text,
        spk_id: str,
        instruct_text: str,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """CosyVoice 1's call. It does what `inference_instruct2_by_spk_id` does, with a warning that says so."""
        warnings.warn(
            "inference_instruct belongs to CosyVoice 1, so inference_instruct2_by_spk_id speaks in its place. This "
            f"model takes a short order such as 'Speak sadly', not the description of a character. {GUIDE}",
            CosyVoiceWarning,
            stacklevel=2,
        )
        return self.inference_instruct2_by_spk_id(tts_text, instruct_text, spk_id, stream, speed, text_frontend)

    @older_calls_too()
    def inference_vc(
        self, source_wav: AudioSource, prompt_wav: AudioSource, stream: bool = False, speed: float = 1.0
    ) -> Outputs:
        """Say what `source_wav` says, in the voice of `prompt_wav`. Over 30 s, it goes in windows cut at quiet points.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice, source = self.clone(prompt_wav), read_source(source_wav)
        tokenize = self.voices._encoder.speech_tokens

        def segments(pace: Pace) -> Iterator[Segment]:
            return (Segment("", "", ids=tuple(tokenize(window))) for window in pace(quiet_windows(source)))

        request = Request(segments, None, voice._prompt, choose_seed(None), check_speed(speed), bool(stream))
        yield from outputs(self, request)

    @older_calls_too()
    def add_zero_shot_spk(self, prompt_text: str, prompt_wav: AudioSource, zero_shot_spk_id: str) -> bool:
        """Clone `prompt_wav`, which says `prompt_text`, and name it `zero_shot_spk_id` for this instance's life.

        It replaces a voice of that name. `save_spkinfo` or `voices.add` keeps it longer. Returns True, and raises
        InputError as `clone` does, or for an empty name.
        """
        if zero_shot_spk_id == "":
            raise InputError("zero_shot_spk_id must not be empty: the empty string means no saved voice.")
        voice = self.clone(prompt_wav, prompt_text)
        self.frontend.spk2info[zero_shot_spk_id] = self.voices._to_info(voice)
        return True

    def add_spk_info(self, spk_id: str, info: SpeakerInfo) -> None:
        """Name a voice `spk_id` for this instance's life. `info` is an entry of a `spk2info.pt`, in any of its forms.

        Raises InputError if it does not fit this model.
        """
        voice = self.voices._usable(self.voices._from_info(spk_id, info), spk_id)
        self.frontend.spk2info[spk_id] = self.voices._to_info(voice)

    def list_available_spks(self) -> list[str]:
        """Return the names that this model can speak in, as `voices.list` does."""
        return self.voices.list()

    list_avaliable_spks = list_available_spks  # as it was first spelled

    def save_spkinfo(self, path: str | os.PathLike[str] | None = None) -> None:
        """Write `frontend.spk2info` to `path`, by default the model folder's `spk2info.pt`.

        FunAudioLLM/CosyVoice reads the result. Raises InputError if the path cannot be written.
        """
        speakers = dict(self.frontend.spk2info)
        for name, info in speakers.items():
            if isinstance(info.get("prompt_text"), str):  # the one form that it cannot read
                speakers[name] = self.voices._to_info(self.voices._from_info(name, info))
        write_spk2info(self._family.folder.speakers if path is None else Path(path), speakers)

    def _infer(
        self, text: Text, voice: Voice, instruction: str | None, stream: bool, speed: float, text_frontend: bool
    ) -> Outputs:
        options = SpeechOptions(instruction, text_frontend=text_frontend, interleave=True, speed=speed)
        return outputs(self, self._request(text, voice, options, streaming=bool(stream)))

    if not TYPE_CHECKING:  # a type checker would take every name for valid

        def __getattr__(self, name: str) -> Any:
            raise lacking_attribute(self, type(self).__name__, name)


class CosyVoice3(CosyVoice2):
    """The CosyVoice3 model, with the calls and attributes of `CosyVoice2`.

    It needs a preamble before all text, and supplies one. To give your own, end it with `<|endofprompt|>` at the head
    of an instruction, a text or a transcript. Tags such as `[HH][AH0][L][OW1]` or `[h][áng]` fix a pronunciation.
    """

    _generation = "CosyVoice3"

    def __init__(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        load_trt: bool = False,
        load_vllm: bool = False,
        fp16: bool | Literal["auto"] = "auto",
        trt_concurrent: int = 1,
        **options: Any,
    ) -> None:
        """Load a model: by default the published CosyVoice3, fetched once.

        Every argument and error of `CosyVoice2.__init__` applies; only the positional order differs.
        """
        super().__init__(
            model_dir, load_trt=load_trt, load_vllm=load_vllm, fp16=fp16, trt_concurrent=trt_concurrent, **options
        )


def AutoModel(model_dir: str | os.PathLike[str] | None = None, **options: Any) -> CosyVoice2:
    """Load whichever generation `model_dir` holds, as a `CosyVoice2` or a `CosyVoice3`.

    `model_dir` is a folder, a hub id, "demo", "cosyvoice2" (the default) or "cosyvoice3". The keywords and errors are
    those of `CosyVoice2.__init__`.
    """
    if model_dir is None:
        return CosyVoice2(**options)
    folder = open_model(model_dir, options.get("lm_file")).folder
    return {kind._generation: kind for kind in (CosyVoice2, CosyVoice3)}[folder.manifest.name](folder.path, **options)


class CosyVoice(ABC):  # noqa: B024
    """The name under which programs load a first-generation model. Here it loads whichever `AutoModel` can.

    The result is a `CosyVoice2` or a `CosyVoice3`, and both count as instances. The arguments and errors are those of
    `CosyVoice2.__init__`. The weights of CosyVoice 1 itself raise ModelError.
    """

    def __new__(  # type: ignore[misc]
        cls,
        model_dir: str | os.PathLike[str] | None = None,
        load_jit: bool = False,
        load_trt: bool = False,
        fp16: bool | Literal["auto"] = "auto",
        trt_concurrent: int = 1,
        **options: Any,
    ) -> CosyVoice2:
        if cls is not CosyVoice:
            raise TypeError(f"{cls.__name__} must derive from CosyVoice2 or CosyVoice3, not CosyVoice. {GUIDE}")
        return AutoModel(
            model_dir, load_jit=load_jit, load_trt=load_trt, fp16=fp16, trt_concurrent=trt_concurrent, **options
        )


CosyVoice.register(CosyVoice2)
