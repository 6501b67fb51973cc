"""A recording to speech tokens or a voice: its spectral features, and the folder's two ONNX models."""

import hashlib
import math
import re
import threading
import warnings
from collections import OrderedDict
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice._concurrency import run_in_thread
from cosyvoice.audio.decode import AudioSource, Clip, read_prompt
from cosyvoice.audio.resample import resample
from cosyvoice.checkpoint.derived import file_digest, once_per_content
from cosyvoice.checkpoint.folder import remedy
from cosyvoice.errors import CosyVoiceWarning, ModelError
from cosyvoice.models.base import Family, MelConfig
from cosyvoice.runners.onnx_session import open_session
from cosyvoice.voices.voice import Voice, VoicePrompt

_LONGEST_FRAMES = 3000  # 30 s
_CACHED_PROMPTS = 64  # each at most 0.5 MB
# Letters a second, a syllabic character counting three. People say about 13; these bounds leave room for any of them.
_PLAUSIBLE_PACE = (2.0, 36.0)
_SYLLABIC = re.compile(r"[\d\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
ENCODER_RATE = 16000  # of both prompt models


class PromptEncoder:
    """The models load when first used."""

    def __init__(self, family: Family, device: torch.device) -> None:
        self._folder, self._features, self._device = family.folder, family.prompt_features, device
        self._split_preamble = family.lm.split_preamble
        self._prompts: OrderedDict[tuple[bytes, int], VoicePrompt] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def digest(self) -> str:
        """Voices depend on these two files alone, so they survive a fine-tuned LM or flow."""
        files = self._folder.speech_tokenizer, self._folder.speaker_encoder
        return once_per_content("digest", files, lambda: file_digest(*files))

    @cached_property
    def _sessions(self) -> tuple[Any, Any]:
        folder = self._folder
        return _open_on(self._device, folder.speech_tokenizer), _open(folder.speaker_encoder)

    def load(self) -> None:
        _ = self.digest, self._sessions

    def unload(self) -> None:
        vars(self).pop("_sessions", None)
        self._prompts.clear()

    def fits(self, voice: Voice) -> bool:
        return voice._prompt.fits(self._features, self.digest)

    def clone(self, audio: AudioSource, transcript: str | None) -> Voice:
        clip = read_prompt(audio)
        if not (transcript and transcript.strip()):
            return Voice(self._prompt_of(clip))
        _, said = self._split_preamble(transcript)
        letters = sum(map(str.isalnum, said)) + 2 * len(_SYLLABIC.findall(said))
        slowest, fastest = _PLAUSIBLE_PACE
        if not slowest * (clip.seconds - 1) <= letters <= fastest * clip.seconds:
            warnings.warn(
                f"The transcript is too {'long' if letters > fastest * clip.seconds else 'short'} for "
                f"{clip.seconds:.1f} s of audio, which makes words leak or go missing. Give the exact words, or none.",
                CosyVoiceWarning,
                stacklevel=4,
            )
        return Voice(self._prompt_of(clip), transcript)

    def _prompt_of(self, clip: Clip) -> VoicePrompt:
        key = hashlib.sha256(clip.samples.tobytes()).digest(), clip.rate
        with self._lock:
            found = self._prompts.get(key)
        found = found or run_in_thread(lambda: self._encode(clip))
        with self._lock:
            self._prompts[key] = found
            self._prompts.move_to_end(key)
            if len(self._prompts) > _CACHED_PROMPTS:
                self._prompts.popitem(last=False)
        return found

    def speech_tokens(self, clip: Clip) -> list[int]:
        return run_in_thread(lambda: self._tokens(_at_rate(clip, ENCODER_RATE)))

    def _encode(self, clip: Clip) -> VoicePrompt:
        narrow = _at_rate(clip, ENCODER_RATE)
        fbank = speaker_fbank(narrow)
        speaker = _run(self._sessions[1], (fbank - fbank.mean(dim=0))[None].numpy())
        mel = flow_mel(_at_rate(clip, self._features.mel.sample_rate), self._features.mel)
        generation = self._folder.manifest.name
        return VoicePrompt.aligned(torch.from_numpy(speaker), self._tokens(narrow), mel, self.digest, generation)

    def _tokens(self, samples: torch.Tensor) -> list[int]:
        mel = tokenizer_mel(samples)[None].numpy()
        return _run(self._sessions[0], mel, np.array([mel.shape[2]], np.int32)).tolist()


def _at_rate(clip: Clip, rate: int) -> torch.Tensor:
    return torch.tensor(resample(clip.samples, clip.rate, rate))


def _open_on(device: torch.device, path: Path) -> Any:
    """The speech tokenizer. A GPU runs the longest prompt now, so that its memory is taken before the cache's."""
    if device.type != "cuda":
        return _open(path)
    try:
        session = open_session(path, device)
        _run(session, np.zeros((1, 128, _LONGEST_FRAMES), np.float32), np.array([_LONGEST_FRAMES], np.int32))
    except Exception as error:
        session = _open(path)  # which tells a damaged file from a full card
        warnings.warn(f"Cloning runs on the CPU, since {device} failed: {error}", CosyVoiceWarning, stacklevel=1)
    return session


def _open(path: Path) -> Any:
    try:
        return open_session(path, torch.device("cpu"))
    except ImportError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise ModelError(f"{path} is truncated or damaged ({error}). {remedy(path)}") from error


def _run(session: Any, *inputs: np.ndarray) -> np.ndarray:
    """Inputs are bound by position: their names differ between exports."""
    names = [entry.name for entry in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=False)))[0].reshape(-1)


def tokenizer_mel(samples: Tensor) -> Tensor:
    """Whisper's log-mel, [128, frames], at 100 frames a second."""
    spectrum = torch.stft(samples, 400, 160, window=torch.hann_window(400), return_complex=True)[:, :-1]
    mel = (_mel_filters(ENCODER_RATE, 400, 128, 0, 8000) @ spectrum.abs().square()).clamp(min=1e-10).log10()
    return (mel.clamp(min=mel.max() - 8) + 4) / 4


def speaker_fbank(samples: Tensor) -> Tensor:
    """Kaldi's filter bank, [frames, 80], before its mean is taken out."""
    import kaldi_native_fbank as kaldi

    options = kaldi.FbankOptions()
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = 80
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(ENCODER_RATE, samples.tolist())
    bank.input_finished()
    return torch.from_numpy(np.stack([bank.get_frame(index) for index in range(bank.num_frames_ready)]))


def flow_mel(samples: Tensor, config: MelConfig) -> Tensor:
    """The mel that the flow makes and the vocoder reads: [..., samples] to [..., frames, bins]."""
    margin = (config.fft_size - config.hop) // 2
    padded = F.pad(samples.unsqueeze(-2), (margin, margin), mode="reflect").squeeze(-2)
    window = torch.hann_window(config.fft_size)
    spectrum = torch.stft(padded, config.fft_size, config.hop, window=window, center=False, return_complex=True)
    magnitude = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
    filters = _mel_filters(config.sample_rate, config.fft_size, config.bins, config.low_hz, config.high_hz)
    return (filters @ magnitude).clamp(min=1e-5).log().transpose(-1, -2)


@cache
def _filter_table(rate: int, fft_size: int, bins: int, low_hz: float, high_hz: float) -> np.ndarray:
    # Slaney's scale is linear up to 1 kHz (15 mels) and logarithmic above; each triangle has unit area.
    log_step = math.log(6.4) / 27
    low, high = (hz * 0.015 if hz < 1000 else 15 + math.log(hz / 1000) / log_step for hz in (low_hz, high_hz))
    mels = np.linspace(low, high, bins + 2)
    corners = np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * log_step))
    frequencies = np.fft.rfftfreq(fft_size, 1 / rate)
    triangles = [corners[index : index + 3] for index in range(bins)]
    return np.array([np.interp(frequencies, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in triangles], np.float32)


def _mel_filters(rate: int, fft_size: int, bins: int, low_hz: float, high_hz: float) -> Tensor:
    return torch.from_numpy(_filter_table(rate, fft_size, bins, low_hz, high_hz))
