"""The models as users import them, with the calls of FunAudioLLM/CosyVoice as adapters over our own."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from cosyvoice.api.synthesizer import Synthesizer, check_speed, choose_seed
from cosyvoice.api.voices import Voices
from cosyvoice.audio.decode import AudioSource, read_audio
from cosyvoice.audio.windows import quiet_windows
from cosyvoice.engine.request import Pace, Request
from cosyvoice.engine.segmenter import TextOptions
from cosyvoice.errors import InputError
from cosyvoice.models.registry import open_model
from cosyvoice.text import Segment, TextFrontend
from cosyvoice.voices.spk2info import SpeakerInfo, info_from_voice, voice_from_info, write_spk2info
from cosyvoice.voices.voice import Voice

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


class CosyVoiceModel(Synthesizer):
    """What `CosyVoice2` and `CosyVoice3` share, which is all of their calls."""

    @cached_property
    def frontend(self) -> "_Frontend":
        """Holds `spk2info` and `text_normalize`."""
        return _Frontend(self._text, self.voices, self._engine.making_way)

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
        """Speak in the voice of `prompt_wav`, in any language, with no need of its transcript.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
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
        """Speak in the voice of `prompt_wav`, in the manner that `instruct_text` asks for, such as "Sadly".

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice = self.voices.get(zero_shot_spk_id) if zero_shot_spk_id else self.clone(prompt_wav)
        yield from self._infer(tts_text, replace(voice, transcript=None), instruct_text, stream, speed, text_frontend)

    def inference_sft(
        self, tts_text: _Text, spk_id: str, stream: bool = False, speed: float = 1.0, text_frontend: bool = True
    ) -> _Outputs:
        """Speak from the speaker vector of the voice `spk_id` alone, as a model fine-tuned on that speaker expects.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice = self.voices.get(spk_id).speaker_only()
        yield from self._infer(tts_text, voice, None, stream, speed, text_frontend)

    def inference_zero_shot_by_spk_id(
        self, tts_text: _Text, spk_id: str, stream: bool = False, speed: float = 1.0, text_frontend: bool = True
    ) -> _Outputs:
        """Speak in the voice named `spk_id`.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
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
        """Speak in the voice named `spk_id`, in the manner that `instruct_text` asks for.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice = replace(self.voices.get(spk_id), transcript=None)
        yield from self._infer(tts_text, voice, instruct_text, stream, speed, text_frontend)

    @_older_calls_too()
    def inference_vc(
        self, source_wav: AudioSource, prompt_wav: AudioSource, stream: bool = False, speed: float = 1.0
    ) -> _Outputs:
        """Say what `source_wav` says, in the voice of `prompt_wav`. Over 30 s, it goes in windows cut at quiet points.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice, source = self.clone(prompt_wav), read_audio(source_wav)
        if source.seconds < _SHORTEST_SOURCE_SECONDS:
            raise InputError(f"The audio to convert lasts {source.seconds:.3f} s, which is too short to hold speech.")
        tokenize = self.voices._encoder.speech_tokens

        def segments(pace: Pace) -> Iterator[Segment]:
            return (Segment("", "", ids=tuple(tokenize(window))) for window in pace(quiet_windows(source)))

        request = Request(segments, None, voice._prompt, choose_seed(None), check_speed(speed), bool(stream))
        yield from self._outputs(request)

    @_older_calls_too()
    def add_zero_shot_spk(self, prompt_text: str, prompt_wav: AudioSource, zero_shot_spk_id: str) -> bool:
        """Clone `prompt_wav`, which says `prompt_text`, and name it `zero_shot_spk_id` for this instance's life.

        It replaces a voice of that name. `save_spkinfo` or `voices.add` keeps it longer. Returns True, and raises
        InputError as `clone` does, or for an empty name.
        """
        if zero_shot_spk_id == "":
            raise InputError("zero_shot_spk_id must not be empty: the empty string means no saved voice.")
        voice = self.clone(prompt_wav, prompt_text)
        self.frontend.spk2info[zero_shot_spk_id] = info_from_voice(voice, self._tokenizer)
        return True

    def add_spk_info(self, spk_id: str, info: SpeakerInfo) -> None:
        """Name a voice `spk_id` for this instance's life. `info` is an entry of a `spk2info.pt`, in any of its forms.

        Raises InputError if it does not fit this model.
        """
        tokenizer = self._tokenizer
        voice = self.voices._usable(voice_from_info(spk_id, info, tokenizer), spk_id)
        self.frontend.spk2info[spk_id] = info_from_voice(voice, tokenizer)

    def list_available_spks(self) -> list[str]:
        """Return the names that this model can speak in, as `voices.list` does."""
        return self.voices.list()

    def save_spkinfo(self, path: str | os.PathLike[str] | None = None) -> None:
        """Write `frontend.spk2info` to `path`, by default the model folder's `spk2info.pt`.

        FunAudioLLM/CosyVoice reads the result. Raises InputError if the path cannot be written.
        """
        tokenizer, speakers = self._tokenizer, dict(self.frontend.spk2info)
        for name, info in speakers.items():
            if isinstance(info.get("prompt_text"), str):  # the one form that it cannot read
                speakers[name] = info_from_voice(voice_from_info(name, info, tokenizer), tokenizer)
        write_spk2info(self._family.folder.speakers if path is None else Path(path), speakers)

    def _infer(
        self, text: _Text, voice: Voice, instruction: str | None, stream: bool, speed: float, text_frontend: bool
    ) -> _Outputs:
        options = TextOptions(instruction, text_frontend=text_frontend, interleave=True)
        return self._outputs(self._request(text, voice, options, speed, None, streaming=bool(stream)))

    def _outputs(self, request: Request) -> _Outputs:
        with closing(self._read(request)) as chunks:
            for chunk in chunks:
                if len(chunk.samples):
                    yield {"tts_speech": torch.from_numpy(chunk.samples)[None]}


class CosyVoice2(CosyVoiceModel):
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


class CosyVoice3(CosyVoiceModel):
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
        fp16: bool = False,
        trt_concurrent: int = 1,
        **options: Any,
    ) -> None:
        """Load a model: by default the published CosyVoice3, fetched once.

        Every argument and error of `CosyVoice2.__init__` applies; only the positional order differs.
        """
        super().__init__(
            model_dir, load_trt=load_trt, load_vllm=load_vllm, fp16=fp16, trt_concurrent=trt_concurrent, **options
        )


def AutoModel(model_dir: str | os.PathLike[str] | None = None, **options: Any) -> CosyVoiceModel:
    """Load whichever generation `model_dir` holds, as a `CosyVoice2` or a `CosyVoice3`.

    `model_dir` is a folder, a hub id, "demo", "cosyvoice2" (the default) or "cosyvoice3". The keywords and errors are
    those of `CosyVoice2.__init__`.
    """
    if model_dir is None:
        return CosyVoice2(**options)
    folder = open_model(model_dir, options.get("lm_file")).folder
    return {kind._generation: kind for kind in (CosyVoice2, CosyVoice3)}[folder.manifest.name](folder.path, **options)


class _Frontend:
    """`CosyVoice2.frontend`."""

    def __init__(self, text: TextFrontend, voices: Voices, pace: Pace) -> None:
        self._text, self._voices, self._pace = text, voices, pace

    @property
    def spk2info(self) -> dict[str, SpeakerInfo]:
        """The voices in memory by name, as a `spk2info.pt` holds them. It may be edited or assigned."""
        return self._voices._in_memory

    @spk2info.setter
    def spk2info(self, speakers: dict[str, SpeakerInfo]) -> None:
        self._voices._in_memory = speakers

    def text_normalize(
        self, text: _Text, split: bool = True, text_frontend: bool = True, language: str | None = None
    ) -> Any:
        """Show what would be spoken.

        Args:
            text: A string. An iterator is passed through.
            split: Return a list of segments. Otherwise, one string.
            text_frontend: False leaves the text as it is.
            language: A code such as "en" that says how numbers are read. One that is no code raises InputError.
        """
        if not isinstance(text, str) or not text_frontend:
            return [text] if split else text
        if not split:
            return self._text.normalize(text, language, self._pace)
        return [segment.text for segment in self._text.segments(text, language, self._pace)]
