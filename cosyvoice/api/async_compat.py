"""The calls of qi-hua/async_cosyvoice, as adapters over our own."""

import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from cosyvoice._concurrency import off_loop
from cosyvoice.api.compat import Frontend
from cosyvoice.api.tts import SpeechOptions, TextToSpeech, choose_seed
from cosyvoice.audio.decode import AudioSource, with_rate
from cosyvoice.checkpoint.weights import load_tensors
from cosyvoice.engine.request import Request
from cosyvoice.runners.device import choose_device
from cosyvoice.voices.store import SpeakerInfo
from cosyvoice.voices.voice import Voice

Text = str | Iterable[str] | AsyncIterable[str]
Outputs = AsyncGenerator[dict[str, Tensor], None]


class AsyncFrontend(Frontend):
    """`AsyncCosyVoice2.frontend`. The voices that it adds are saved, as they are in that project."""

    def generate_spk_info(
        self,
        spk_id: str,
        prompt_text: str,
        prompt_speech_16k: AudioSource,
        resample_rate: int | None = None,
        name: str | None = None,
    ) -> None:
        """Clone a recording that says `prompt_text`, and save it as `spk_id`. The last two arguments change nothing."""
        self._keep(spk_id, self._voices.clone(with_rate(prompt_speech_16k), prompt_text))

    def add_spk_info(self, spk_id: str, spk_info: SpeakerInfo) -> None:
        """Save an entry of a `spk2info.pt` as `spk_id`. Raises InputError if it does not fit this model."""
        self._keep(spk_id, self._voices._usable(self._voices._from_info(spk_id, dict(spk_info)), spk_id))

    def _keep(self, name: str, voice: Voice) -> None:
        voices = self._voices
        voices._require_usable_transcript(voice, name)
        stamped = replace(voice, _prompt=replace(voice._prompt, generation=voices._generation))
        voices.saved._save({name: stamped}, overwrite=True)  # `add` refuses the name of a voice in memory
        self.spk2info[name] = voices._to_info(voice)

    def _named(self, name: str) -> Voice:
        """That project keeps each added voice in a file of its own, in the model's folder."""
        voices, file = self._voices, self._family.folder.path / "spk2info" / f"{name}.pt"
        is_known = name in self.spk2info or name in voices.saved
        if not is_known and Path(str(name)).name == name and os.path.isfile(file):
            self.spk2info[name] = load_tensors(file, mapped=False)
        return voices.get(name)


class AsyncCosyVoice2(TextToSpeech):
    """The CosyVoice2 model, for programs written for qi-hua/async_cosyvoice. It has our own calls too.

    Each `inference_*` call is an async generator of what `CosyVoice2`'s call of that name gives, with the same errors.
    It never blocks the loop, and its text may be an async generator too.
    """

    _generation = "CosyVoice2"
    instruct = False

    def __init__(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        load_jit: bool = False,
        load_trt: bool = False,
        fp16: bool | Literal["auto"] = "auto",
        **options: Any,
    ) -> None:
        """Load a model, as `CosyVoice2.__init__` does. On CUDA, `use_vllm` is on by default if vLLM is installed."""
        on_gpu = choose_device(options.get("device")).type == "cuda"
        options.setdefault("use_vllm", on_gpu and find_spec("vllm") is not None)
        super().__init__(model_dir, load_jit, load_trt, fp16, **options)

    @cached_property
    def frontend(self) -> AsyncFrontend:
        """What `CosyVoice2.frontend` holds, and `generate_spk_info` and `add_spk_info`."""
        return AsyncFrontend(self._family, self._text, self.voices, self._engine.yield_gil)

    def list_available_spks(self) -> list[str]:
        """Return the names that this model can speak in, as `voices.list` does."""
        return self.voices.list()

    async def add_spk_info(self, spk_id: str, spk_info: SpeakerInfo) -> None:
        """Do what `frontend.add_spk_info` does, off the loop."""
        await off_loop(partial(self.frontend.add_spk_info, spk_id, spk_info))

    def inference_sft(
        self, tts_text: Text, spk_id: str, stream: bool = False, speed: float = 1.0, text_frontend: bool = True
    ) -> Outputs:
        """Speak from the speaker vector of the voice `spk_id` alone."""
        return self._infer(
            tts_text, lambda: self.frontend._named(spk_id).speaker_only(), None, stream, speed, text_frontend
        )

    def inference_zero_shot(
        self,
        tts_text: Text,
        prompt_text: str,
        prompt_speech_16k: AudioSource,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """Speak in the voice and manner of a recording that says `prompt_text`."""
        return self._infer(
            tts_text, lambda: self.clone(with_rate(prompt_speech_16k), prompt_text), None, stream, speed, text_frontend
        )

    def inference_cross_lingual(
        self,
        tts_text: Text,
        prompt_speech_16k: AudioSource,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """Speak in the voice of a recording, with no need of its transcript."""
        return self.inference_instruct2(tts_text, "", prompt_speech_16k, stream, speed, text_frontend)

    def inference_instruct2(
        self,
        tts_text: Text,
        instruct_text: str,
        prompt_speech_16k: AudioSource,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """Speak in the voice of a recording, in the manner that `instruct_text` asks for."""
        return self._infer(
            tts_text, lambda: self.clone(with_rate(prompt_speech_16k)), instruct_text, stream, speed, text_frontend
        )

    def inference_zero_shot_by_spk_id(
        self, tts_text: Text, spk_id: str, stream: bool = False, speed: float = 1.0, text_frontend: bool = True
    ) -> Outputs:
        """Speak in the voice named `spk_id`."""
        return self._infer(tts_text, partial(self.frontend._named, spk_id), None, stream, speed, text_frontend)

    def inference_instruct2_by_spk_id(
        self,
        tts_text: Text,
        instruct_text: str,
        spk_id: str,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
    ) -> Outputs:
        """Speak in the voice named `spk_id`, in the manner that `instruct_text` asks for."""

        def find_voice() -> Voice:
            return replace(self.frontend._named(spk_id), transcript=None)

        return self._infer(tts_text, find_voice, instruct_text, stream, speed, text_frontend)

    async def _infer(
        self,
        text: Text,
        find_voice: Callable[[], Voice],
        instruction: str | None,
        stream: bool,
        speed: float,
        text_frontend: bool,
    ) -> Outputs:
        seed = choose_seed(None)  # now, so that calls draw theirs in the order in which they start
        options = SpeechOptions(instruction, text_frontend=text_frontend, interleave=True, speed=speed, seed=seed)

        def prepare(text: str | Iterable[str]) -> Request:
            return replace(self._request(text, find_voice(), options, streaming=bool(stream)), is_patient=True)

        async with aclosing(self._aread(text, prepare)) as chunks:
            async for chunk in chunks:
                if len(chunk.samples):
                    yield {"tts_speech": torch.from_numpy(chunk.samples)[None]}
