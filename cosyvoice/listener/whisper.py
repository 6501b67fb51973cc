"""Speech to text, with Whisper."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import torch

from cosyvoice.audio.decode import Clip
from cosyvoice.audio.resample import resample
from cosyvoice.audio.windows import quiet_windows
from cosyvoice.errors import EngineError, InputError, ModelError

_RATE = 16000
# Generous for speech, and it ends Whisper's own loops early.
_TOKENS_PER_SECOND, _SPARE_TOKENS, _MOST_TOKENS = 12, 12, 440


class Listener:
    def __init__(self, model: str, language: str | None = None) -> None:
        """`model` is a hub id or a folder. With no `language`, Whisper tells it from each clip."""
        if not find_spec("transformers"):
            raise EngineError("Evaluation needs Whisper. Install its extra: pip install '.[eval]'")
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        try:
            self._processor = WhisperProcessor.from_pretrained(model)
            self._model = WhisperForConditionalGeneration.from_pretrained(model, dtype=_fast_dtype(self._device))
        except (OSError, ValueError) as error:
            raise ModelError(f"The Whisper model {model!r} cannot be loaded: {error}") from error
        languages = getattr(self._model.generation_config, "lang_to_id", None) or {}
        if language and f"<|{language}|>" not in (languages or ["<|en|>"]):
            raise InputError(f"{model} does not know the language {language!r}. Give a code such as en or zh.")
        self._task = {"language": language, "task": "transcribe"} if languages else {}

    def transcribe(self, samples: np.ndarray, rate: int) -> str:
        if not len(samples):
            return ""
        windows = quiet_windows(Clip(resample(samples, rate, _RATE), _RATE))
        return " ".join(map(self._transcribe_window, windows))

    def _transcribe_window(self, clip: Clip) -> str:
        model = self._model.to(self._device)  # not before: the engine may have needed the GPU's memory
        inputs = self._processor(clip.samples, sampling_rate=_RATE, return_tensors="pt", return_attention_mask=True)
        limit = min(round(clip.seconds * _TOKENS_PER_SECOND) + _SPARE_TOKENS, _MOST_TOKENS)
        with _quiet_transformers():
            ids = model.generate(**inputs.to(self._device, model.dtype), **self._task, max_length=limit)
        return self._processor.decode(ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Whisper's `generate` warns about arguments that it passes to itself."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _fast_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
