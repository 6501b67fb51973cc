"""The three spectral views of a prompt. Each takes mono samples and returns float32."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.models.base import MelConfig

ENCODER_RATE = 16000  # of both prompt models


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
