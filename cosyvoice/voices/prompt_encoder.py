"""Audio to speech tokens and voice prints, through the folder's two ONNX models."""

import hashlib
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cosyvoice._threads import aside
from cosyvoice.audio.decode import Clip
from cosyvoice.audio.resample import resample
from cosyvoice.backends.onnx_session import open_session
from cosyvoice.checkpoint.folder import ModelFolder
from cosyvoice.errors import ModelError
from cosyvoice.voices.features import ENCODER_RATE, flow_mel, speaker_fbank, tokenizer_mel
from cosyvoice.voices.voice import VoicePrint

_CACHED_PRINTS = 64  # each at most 0.5 MB


class PromptEncoder:
    def __init__(self, folder: ModelFolder, digest: str, device: torch.device) -> None:
        self._mel_config, self._digest = folder.config.mel, digest
        self._tokenizer = _open(folder.speech_tokenizer, device)
        self._speaker_encoder = _open(folder.speaker_encoder, torch.device("cpu"))
        self._prints: OrderedDict[tuple[bytes, int], VoicePrint] = OrderedDict()
        self._lock = threading.Lock()

    def voice_print(self, clip: Clip) -> VoicePrint:
        key = hashlib.sha256(clip.samples.tobytes()).digest(), clip.rate
        with self._lock:
            found = self._prints.get(key)
        found = found or aside(lambda: self._encode(clip))
        with self._lock:
            self._prints[key] = found
            self._prints.move_to_end(key)
            if len(self._prints) > _CACHED_PRINTS:
                self._prints.popitem(last=False)
        return found

    def speech_tokens(self, clip: Clip) -> list[int]:
        return aside(lambda: self._tokens(_at_rate(clip, ENCODER_RATE)))

    def _encode(self, clip: Clip) -> VoicePrint:
        narrow = _at_rate(clip, ENCODER_RATE)
        fbank = speaker_fbank(narrow)
        speaker = _run(self._speaker_encoder, (fbank - fbank.mean(dim=0))[None].numpy())
        mel = flow_mel(_at_rate(clip, self._mel_config.sample_rate), self._mel_config)
        return VoicePrint.aligned(torch.from_numpy(speaker), self._tokens(narrow), mel, self._digest)

    def _tokens(self, samples: torch.Tensor) -> list[int]:
        mel = tokenizer_mel(samples)[None].numpy()
        return _run(self._tokenizer, mel, np.array([mel.shape[2]], np.int32)).tolist()


def _at_rate(clip: Clip, rate: int) -> torch.Tensor:
    return torch.tensor(resample(clip.samples, clip.rate, rate))


def _open(path: Path, device: torch.device) -> Any:
    try:
        return open_session(path, device)
    except ImportError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise ModelError(
            f"{path} is truncated or damaged ({error}). Delete it and run `cosyvoice download`."
        ) from error


def _run(session: Any, *inputs: np.ndarray) -> np.ndarray:
    """Inputs are bound by position: their names differ between exports."""
    names = [entry.name for entry in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=False)))[0].reshape(-1)
