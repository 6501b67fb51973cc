"""A model's `frontend` and `model`: FunAudioLLM/CosyVoice's two halves of a call, with a dict of tensors between."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from cosyvoice.api.synthesizer import SpeechOptions, Synthesizer, check_speed, choose_seed
from cosyvoice.api.voices import Voices
from cosyvoice.audio.decode import MAX_PROMPT_SECONDS, AudioSource, Clip, read_audio
from cosyvoice.audio.resample import resample
from cosyvoice.engine.request import Pace, Request
from cosyvoice.errors import InputError
from cosyvoice.models.base import Family
from cosyvoice.text import Segment, TextFrontend
from cosyvoice.voices.features import flow_mel
from cosyvoice.voices.spk2info import SpeakerInfo
from cosyvoice.voices.voice import Voice

Text = str | Iterable[str]
Outputs = Generator[dict[str, Tensor], None, None]
_Inputs = dict[str, Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])

GUIDE = "See docs/moving.md in the cosyvoice-engine repository."
_OLDER_NAMES = {"prompt_speech_16k": "prompt_wav", "source_speech_16k": "source_wav"}
_SHORTEST_SOURCE_SECONDS = 0.08


def older_calls_too(spk_id_position: int | None = None) -> Callable[[_Method], _Method]:
    """Accept the earlier keyword names, and `stream` in the position that `zero_shot_spk_id` later took."""

    def decorate(method: _Method) -> _Method:
        @wraps(method)
        def adapted(self: Any, *args: Any, **kwargs: Any) -> Any:
            if spk_id_position is not None and spk_id_position < len(args) and isinstance(args[spk_id_position], bool):
                args = (*args[:spk_id_position], "", *args[spk_id_position:])
            return method(self, *args, **{_OLDER_NAMES.get(name, name): value for name, value in kwargs.items()})

        return cast(_Method, adapted)

    return decorate


def lacking_attribute(holder: object, label: str, name: str) -> AttributeError:
    message = f"{label} has no attribute {name!r}. If the program was written for FunAudioLLM/CosyVoice: {GUIDE}"
    return AttributeError(message, name=name, obj=holder)


def read_source(source: AudioSource) -> Clip:
    """Audio that is to be turned into speech tokens."""
    clip = read_audio(source)
    if clip.seconds < _SHORTEST_SOURCE_SECONDS:
        raise InputError(f"The audio lasts {clip.seconds:.3f} s, which is too short to hold speech.")
    return clip


def outputs(tts: Synthesizer, request: Request) -> Outputs:
    with closing(tts._read(request)) as chunks:
        for chunk in chunks:
            if len(chunk.samples):
                yield {"tts_speech": torch.from_numpy(chunk.samples)[None]}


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
        if not split:
            return self._text.normalize(text, language, self._pace)
        return [segment.text for segment in self._text.segments(text, language, self._pace) if segment.text]

    @older_calls_too()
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
        voice = voices.get(zero_shot_spk_id) if zero_shot_spk_id else voices.clone(prompt_wav, prompt_text)
        return self._entries("text", tts_text) | self._voice_entries(voice)

    @older_calls_too()
    def frontend_cross_lingual(
        self, tts_text: Text, prompt_wav: AudioSource, resample_rate: int | None = None, zero_shot_spk_id: str = ""
    ) -> _Inputs:
        """Return the keywords with which `model.tts` speaks `tts_text` as `inference_cross_lingual` does."""
        inputs = self.frontend_zero_shot(tts_text, "", prompt_wav, resample_rate, zero_shot_spk_id)
        return {key: value for key, value in inputs.items() if not key.startswith(("prompt_text", "llm_prompt"))}

    @older_calls_too()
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

    @older_calls_too()
    def frontend_vc(
        self, source_wav: AudioSource, prompt_wav: AudioSource, resample_rate: int | None = None
    ) -> _Inputs:
        """Return the keywords with which `model.tts` converts up to 30 s of `source_wav` as `inference_vc` does."""
        inputs = self._voice_entries(self._voices.clone(prompt_wav))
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
        clip = read_source(prompt_wav)
        if clip.seconds > MAX_PROMPT_SECONDS:
            raise InputError(
                f"The audio lasts {clip.seconds:.1f} s, and speech tokens are taken from {MAX_PROMPT_SECONDS} s at "
                "most. Shorten it; or, to convert it, call inference_vc, which takes any length."
            )
        return _with_length(torch.tensor([self._voices._encoder.speech_tokens(clip)], dtype=torch.int32))

    def _extract_speech_feat(self, prompt_wav: AudioSource) -> tuple[Tensor, Tensor]:
        """Mel frames `[1, n, bins]` and their count. Programs resample bare samples to the model's rate for this."""
        mel = self._family.prompt_features.mel
        clip = read_source((prompt_wav, mel.sample_rate) if isinstance(prompt_wav, Tensor | np.ndarray) else prompt_wav)
        return _with_length(flow_mel(torch.tensor(resample(clip.samples, clip.rate, mel.sample_rate)), mel)[None])

    def _extract_spk_embedding(self, prompt_wav: AudioSource) -> Tensor:
        """The speaker vector, `[1, size]`."""
        return self._voices.clone(prompt_wav)._prompt.speaker[None].clone()

    def _entries(self, key: str, text: Text) -> _Inputs:
        return dict(zip((key, f"{key}_len"), self._extract_text_token(text), strict=True))

    def _voice_entries(self, voice: Voice) -> _Inputs:
        info = self._voices._to_info(voice)
        return dict.fromkeys(("llm_embedding", "flow_embedding"), info["embedding"]) if "embedding" in info else info

    if not TYPE_CHECKING:  # a type checker would take every name for valid

        def __getattr__(self, name: str) -> Any:
            raise lacking_attribute(self, "frontend", name)


class Model:
    """`CosyVoice2.model`, which has only `tts`."""

    _tts: Synthesizer

    def __init__(self, tts: Synthesizer) -> None:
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
        yield from outputs(tts, request)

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
        raise AttributeError(f"Setting model.{name} would change nothing here. {GUIDE}")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise lacking_attribute(self, "model", name)


def _with_length(values: Tensor) -> tuple[Tensor, Tensor]:
    return values, torch.tensor([values.shape[1]], dtype=torch.int32)


def _ids(key: str, values: Any) -> list[int]:
    try:
        return [] if values is None else torch.as_tensor(values).long().flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        message = f"{key} must be a tensor of ids, as the frontend.frontend_* calls give, not {type(values).__name__}."
        raise InputError(message) from None
