"""The calls of FunAudioLLM/CosyVoice and its forks, as adapters over our own, and the classes that users import."""

import os
import warnings
from abc import ABC
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from cosyvoice.api.tts import SpeechOptions, TextToSpeech, check_speed, choose_seed
from cosyvoice.api.voices import Voices
from cosyvoice.audio.decode import MAX_PROMPT_SECONDS, AudioSource, Clip, read_audio, with_rate
from cosyvoice.audio.resample import resample
from cosyvoice.audio.silence import quiet_windows
from cosyvoice.engine.request import Pace, Request
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.models.base import Family
from cosyvoice.models.registry import open_model
from cosyvoice.text import Segment, TextFrontend
from cosyvoice.voices.prompt_encoder import flow_mel
from cosyvoice.voices.store import SpeakerInfo
from cosyvoice.voices.voice import Voice

Text = str | Iterable[str]
Outputs = Generator[dict[str, Tensor], None, None]
_Inputs = dict[str, Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])

_GUIDE = "See docs/moving.md in the cosyvoice-engine repository."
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


def _lacking_attribute(holder: object, label: str, name: str) -> AttributeError:
    message = f"{label} has no attribute {name!r}. If the program was written for FunAudioLLM/CosyVoice: {_GUIDE}"
    return AttributeError(message, name=name, obj=holder)


def _read_source(source: AudioSource) -> Clip:
    """Audio that is to be turned into speech tokens."""
    clip = read_audio(with_rate(source))
    if clip.seconds < _SHORTEST_SOURCE_SECONDS:
        raise InputError(
            f"The audio lasts {clip.seconds:.3f} s, which is too short to hold speech.", code="audio_too_short"
        )
    return clip


def _outputs(tts: TextToSpeech, request: Request) -> Outputs:
    with closing(tts._read(replace(request, is_patient=True))) as chunks:  # their callers expect no BusyError
        for chunk in chunks:
            if len(chunk.samples):
                yield {"tts_speech": torch.from_numpy(chunk.samples)[None]}


class CosyVoice2(TextToSpeech):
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
    def frontend(self) -> "Frontend":
        """Holds `spk2info`, `text_normalize`, and the `frontend_*` calls that make the arguments of `model.tts`."""
        return Frontend(self._family, self._text, self.voices, self._engine.yield_gil)

    @property
    def model(self) -> "Model":
        """Holds `tts`, which speaks from tensors."""
        return Model(self)  # not kept: the cycle would delay freeing a model that is dropped

    @_older_calls_too(spk_id_position=3)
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
            prompt_wav: The recording, in any form that `clone` takes, or as bare samples at 16 kHz.
            zero_shot_spk_id: The name of a voice, to use in place of those two.
            stream: Give audio as it is made. Otherwise each item is a whole segment.
            speed: From 0.25 to 4.
            text_frontend: False leaves the text as it is.

        Returns:
            A generator of `{"tts_speech": tensor}`, float32 `[1, n]` on the CPU. Its errors are those of `speak`.
        """
        voice = (
            self.voices.get(zero_shot_spk_id) if zero_shot_spk_id else self.clone(with_rate(prompt_wav), prompt_text)
        )
        yield from self._infer(tts_text, voice, None, stream, speed, text_frontend)

    @_older_calls_too(spk_id_position=2)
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

    @_older_calls_too(spk_id_position=3)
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
        voice = self.voices.get(zero_shot_spk_id) if zero_shot_spk_id else self.clone(with_rate(prompt_wav))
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
            f"model takes a short order such as 'Speak sadly', not the description of a character. {_GUIDE}",
            CosyVoiceWarning,
            stacklevel=2,
        )
        return self.inference_instruct2_by_spk_id(tts_text, instruct_text, spk_id, stream, speed, text_frontend)

    @_older_calls_too()
    def inference_vc(
        self, source_wav: AudioSource, prompt_wav: AudioSource, stream: bool = False, speed: float = 1.0
    ) -> Outputs:
        """Say what `source_wav` says, in the voice of `prompt_wav`. Over 30 s, it goes in windows cut at quiet points.

        The other arguments, the result and the errors are those of `inference_zero_shot`.
        """
        voice, source = self.clone(with_rate(prompt_wav)), _read_source(source_wav)
        tokenize = self.voices._encoder.speech_tokens

        def segments(pace: Pace) -> Iterator[Segment]:
            return (Segment("", "", ids=tuple(tokenize(window))) for window in pace(quiet_windows(source)))

        request = Request(segments, None, voice._prompt, choose_seed(None), check_speed(speed), bool(stream))
        yield from _outputs(self, request)

    @_older_calls_too()
    def add_zero_shot_spk(self, prompt_text: str, prompt_wav: AudioSource, zero_shot_spk_id: str) -> bool:
        """Clone `prompt_wav`, which says `prompt_text`, and name it `zero_shot_spk_id` for this instance's life.

        It replaces a voice of that name. `save_spkinfo` or `voices.add` keeps it longer. Returns True, and raises
        InputError as `clone` does, or for an empty name.
        """
        if zero_shot_spk_id == "":
            raise InputError(
                "zero_shot_spk_id must not be empty: the empty string means no saved voice.", code="voice_name_invalid"
            )
        voice = self.clone(with_rate(prompt_wav), prompt_text)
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

        Voices that others saved there stay, unless this instance set one of the same name. FunAudioLLM/CosyVoice reads
        the result. Raises InputError if the path cannot be written, or a file there holds something else.
        """
        self.voices._save_in_memory(self._family.folder.speakers if path is None else Path(path))

    def _infer(
        self, text: Text, voice: Voice, instruction: str | None, stream: bool, speed: float, text_frontend: bool
    ) -> Outputs:
        options = SpeechOptions(instruction, text_frontend=text_frontend, interleave=True, speed=speed)
        return _outputs(self, self._request(text, voice, options, streaming=bool(stream)))

    if not TYPE_CHECKING:  # a type checker would take every name for valid

        def __getattr__(self, name: str) -> Any:
            raise _lacking_attribute(self, type(self).__name__, name)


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
            raise TypeError(f"{cls.__name__} must derive from CosyVoice2 or CosyVoice3, not CosyVoice. {_GUIDE}")
        return AutoModel(
            model_dir, load_jit=load_jit, load_trt=load_trt, fp16=fp16, trt_concurrent=trt_concurrent, **options
        )


CosyVoice.register(CosyVoice2)


class Frontend:
    """`CosyVoice2.frontend`. Each `frontend_*` call returns the keywords of `model.tts`, in a dict that may be edited.

    They take text as it stands, so give them what `text_normalize` returns. `resample_rate` is always the model's own,
    whatever is passed. The other arguments and the errors are those of the `inference_*` call of the same name.
    """

    device = torch.device("cpu")  # of the tensors that it returns, wherever the model runs
    instruct = False

    def __init__(self, family: Family, text: TextFrontend, voices: Voices, pace: Pace) -> None:
        self._family, self._text, self._voices, self._pace = family, text, voices, pace

    @property
    def spk2info(self) -> dict[str, SpeakerInfo]:
        """The voices in memory by name, as a `spk2info.pt` holds them. It may be edited or assigned."""
        return self._voices._in_memory

    @spk2info.setter
    def spk2info(self, speakers: dict[str, SpeakerInfo]) -> None:
        self._voices._in_memory = speakers

    def text_normalize(
        self, text: Text, split: bool = True, text_frontend: bool = True, language: str | None = None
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
        preamble, text = self._family.lm.split_preamble(text)  # each segment is spoken alone, so each needs it
        if not split:
            return preamble + self._text.normalize(text, language, self._pace)
        return [preamble + one.text for one in self._text.segments(text, language, self._pace) if one.text]

    @_older_calls_too()
    def frontend_zero_shot(
        self,
        tts_text: Text,
        prompt_text: str,
        prompt_wav: AudioSource,
        resample_rate: int | None = None,
        zero_shot_spk_id: str = "",
    ) -> _Inputs:
        """Return the keywords with which `model.tts` speaks `tts_text` as `inference_zero_shot` does."""
        voices = self._voices
        voice = voices.get(zero_shot_spk_id) if zero_shot_spk_id else voices.clone(with_rate(prompt_wav), prompt_text)
        return self._entries("text", tts_text) | self._voice_entries(voice)

    @_older_calls_too()
    def frontend_cross_lingual(
        self, tts_text: Text, prompt_wav: AudioSource, resample_rate: int | None = None, zero_shot_spk_id: str = ""
    ) -> _Inputs:
        """Return the keywords with which `model.tts` speaks `tts_text` as `inference_cross_lingual` does."""
        inputs = self.frontend_zero_shot(tts_text, "", prompt_wav, resample_rate, zero_shot_spk_id)
        return {key: value for key, value in inputs.items() if not key.startswith(("prompt_text", "llm_prompt"))}

    @_older_calls_too()
    def frontend_instruct2(
        self,
        tts_text: Text,
        instruct_text: str,
        prompt_wav: AudioSource,
        resample_rate: int | None = None,
        zero_shot_spk_id: str = "",
    ) -> _Inputs:
        """Return the keywords with which `model.tts` speaks `tts_text` as `inference_instruct2` does."""
        inputs = self.frontend_cross_lingual(tts_text, prompt_wav, resample_rate, zero_shot_spk_id)
        return inputs | self._entries("prompt_text", instruct_text)

    def frontend_sft(self, tts_text: Text, spk_id: str) -> _Inputs:
        """Return the keywords with which `model.tts` speaks `tts_text` as `inference_sft` does."""
        return self._entries("text", tts_text) | self._voice_entries(self._voices.get(spk_id).speaker_only())

    @_older_calls_too()
    def frontend_vc(
        self, source_wav: AudioSource, prompt_wav: AudioSource, resample_rate: int | None = None
    ) -> _Inputs:
        """Return the keywords with which `model.tts` converts up to 30 s of `source_wav` as `inference_vc` does."""
        inputs = self._voice_entries(self._voices.clone(with_rate(prompt_wav)))
        tokens, length = self._extract_speech_token(source_wav)
        for_the_flow = {key: value for key, value in inputs.items() if key.startswith(("flow_", "prompt_speech"))}
        return for_the_flow | {"source_speech_token": tokens, "source_speech_token_len": length}

    # Programs call the next four, despite their names, to build entries of `spk2info`.

    def _extract_text_token(self, text: Text) -> tuple[Any, Tensor]:
        """Ids `[1, n]` and their count. An iterator of strings gives a generator of such ids."""
        if isinstance(text, str):
            return _with_length(torch.tensor([self._voices._tokenizer.encode(text)], dtype=torch.int32))
        if isinstance(text, bytes | bytearray) or not isinstance(text, Iterable):
            raise InputError(f"The text must be a string or an iterator of strings, not {type(text).__name__}.")
        return (self._extract_text_token(piece)[0] for piece in text), torch.zeros(1, dtype=torch.int32)

    def _extract_speech_token(self, prompt_wav: AudioSource) -> tuple[Tensor, Tensor]:
        """Speech tokens `[1, n]` and their count."""
        clip = _read_source(prompt_wav)
        if clip.seconds > MAX_PROMPT_SECONDS:
            raise InputError(
                f"The audio lasts {clip.seconds:.1f} s, and speech tokens are taken from {MAX_PROMPT_SECONDS} s at "
                "most. Shorten it; or, to convert it, call inference_vc, which takes any length.",
                code="audio_too_long",
            )
        return _with_length(torch.tensor([self._voices._encoder.speech_tokens(clip)], dtype=torch.int32))

    def _extract_speech_feat(self, prompt_wav: AudioSource) -> tuple[Tensor, Tensor]:
        """Mel frames `[1, n, bins]` and their count. Programs resample bare samples to the model's rate for this."""
        mel = self._family.prompt_features.mel
        clip = _read_source(with_rate(prompt_wav, mel.sample_rate))
        return _with_length(flow_mel(torch.tensor(resample(clip.samples, clip.rate, mel.sample_rate)), mel)[None])

    def _extract_spk_embedding(self, prompt_wav: AudioSource) -> Tensor:
        """The speaker vector, `[1, size]`."""
        return self._voices.clone(with_rate(prompt_wav))._prompt.speaker[None].clone()

    def _entries(self, key: str, text: Text) -> _Inputs:
        return dict(zip((key, f"{key}_len"), self._extract_text_token(text), strict=True))

    def _voice_entries(self, voice: Voice) -> _Inputs:
        info = self._voices._to_info(voice)
        return dict.fromkeys(("llm_embedding", "flow_embedding"), info["embedding"]) if "embedding" in info else info

    if not TYPE_CHECKING:  # a type checker would take every name for valid

        def __getattr__(self, name: str) -> Any:
            raise _lacking_attribute(self, "frontend", name)


class Model:
    """`CosyVoice2.model`, which has only `tts`."""

    _tts: TextToSpeech

    def __init__(self, tts: TextToSpeech) -> None:
        vars(self)["_tts"] = tts

    def tts(
        self,
        text: Tensor | Iterator[Tensor] | None = None,
        flow_embedding: Tensor | None = None,
        llm_embedding: Tensor | None = None,
        prompt_text: Tensor | None = None,
        llm_prompt_speech_token: Tensor | None = None,
        flow_prompt_speech_token: Tensor | None = None,
        prompt_speech_feat: Tensor | None = None,
        source_speech_token: Tensor | None = None,
        stream: bool = False,
        speed: float = 1.0,
        **unused: Any,
    ) -> Outputs:
        """Speak one segment from what a `frontend.frontend_*` call returns, edited or not.

        Args:
            text: Text ids `[1, n]`, or a generator of them.
            flow_embedding: The speaker vector, `[1, size]`.
            llm_embedding, unused: Accepted, as the `*_len` entries are. These models read none of them.
            prompt_text: Text ids of what `llm_prompt_speech_token` says; without that, of an instruction.
            llm_prompt_speech_token: The speech whose manner is carried on.
            flow_prompt_speech_token, prompt_speech_feat: The speech whose sound is carried on.
            source_speech_token: Speech to convert, in place of `text`.
            stream, speed: As in `inference_zero_shot`, whose result and errors this has too.
        """
        tts = self._tts
        if flow_embedding is None:
            raise InputError("model.tts needs flow_embedding. Pass it all that a frontend.frontend_* call returns.")
        if (flow_prompt_speech_token is None) != (prompt_speech_feat is None):
            raise InputError("flow_prompt_speech_token and prompt_speech_feat go together. Pass both, or neither.")
        info = {"flow_embedding": flow_embedding}
        if flow_prompt_speech_token is not None and prompt_speech_feat is not None:
            info |= {"flow_prompt_speech_token": flow_prompt_speech_token, "prompt_speech_feat": prompt_speech_feat}
        voice = tts.voices._usable(tts.voices._from_info("given", info), "given")
        if source := self._speech("source_speech_token", source_speech_token):
            if len(source) > (room := tts._family.geometry.longest - len(voice._prompt.tokens)):
                raise InputError(f"source_speech_token has {len(source)} tokens; the model takes {room} at a time.")
            segments = [Segment("", "", ids=source)]
            request = Request(
                lambda pace: pace(segments), None, voice._prompt, choose_seed(None), check_speed(speed), bool(stream)
            )
        elif text is None:
            raise InputError("model.tts needs text or source_speech_token.")
        else:
            words = self._pieces(text) if isinstance(text, Iterator) else self._words("text", text)
            lead = self._words("prompt_text", prompt_text)
            manner = self._speech("llm_prompt_speech_token", llm_prompt_speech_token)
            request = self._speaking(words, lead, manner, voice, speed, bool(stream))
        yield from _outputs(tts, request)

    def _speaking(
        self, text: Text, lead: str, manner: tuple[int, ...], voice: Voice, speed: float, stream: bool
    ) -> Request:
        """The LM and the flow may be given different speakers. The longer of the two decides how much text fits."""
        tts, sound = self._tts, voice._prompt
        no_frames = torch.zeros(0, tts._family.prompt_features.mel.bins)
        longer = replace(sound, tokens=max(manner, sound.tokens, key=len), mel=no_frames)
        options = SpeechOptions(None if manner else lead, text_frontend=False, interleave=True, speed=speed)
        request = tts._request(text, Voice(longer, lead if manner else None), options, streaming=stream)
        assert request.prompt is not None
        return replace(request, voice=sound, prompt=replace(request.prompt, speech=request.prompt.speech and manner))

    def _speech(self, key: str, values: Any) -> tuple[int, ...]:
        tokens, count = _ids(key, values), self._tts._family.prompt_features.speech_vocab
        if wrong := [token for token in tokens if not 0 <= token < count]:
            raise InputError(f"{key} holds {wrong[0]}; this model's speech tokens run from 0 to {count - 1}.")
        return tuple(tokens)

    def _words(self, key: str, values: Any) -> str:
        return self._tts._tokenizer.decode(_ids(key, values))

    def _pieces(self, pieces: Iterable[Tensor]) -> Iterator[str]:
        held: list[int] = []  # a character may take several ids
        for piece in pieces:
            held += _ids("text", piece)
            if not (words := self._words("text", held)).endswith("\N{REPLACEMENT CHARACTER}"):
                yield words
                held = []
        yield self._words("text", held)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Setting model.{name} would change nothing here. {_GUIDE}")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise _lacking_attribute(self, "model", name)


def _with_length(values: Tensor) -> tuple[Tensor, Tensor]:
    return values, torch.tensor([values.shape[1]], dtype=torch.int32)


def _ids(key: str, values: Any) -> list[int]:
    try:
        return [] if values is None else torch.as_tensor(values).long().flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        message = f"{key} must be a tensor of ids, as the frontend.frontend_* calls give, not {type(values).__name__}."
        raise InputError(message) from None
