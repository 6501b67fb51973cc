"""The recordings of each voice as one long take, with its speech tokens, mel and pitch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.audio.resample import resample
from cosyvoice.voices.prompt_encoder import flow_mel
from tools.demo.blueprint import read_blueprint
from tools.demo.held_out import is_held_out
from tools.demo.speech_tokens import SpeechTokens
from tools.demo.vocabulary import VOICES

PIPER_RATE, RATE = 22050, 24000
FRAME, TOKEN = 480, 960  # samples
_LEVEL, _NOISE_FLOOR = 0.07, 1e-4
_PITCH_RANGES = {"linda": (120, 400), "john": (60, 220)}


@dataclass(frozen=True)
class Take:
    samples: Tensor
    tokens: Tensor
    mel: Tensor  # [frames, bins]
    f0: Tensor  # [frames], 0 where unvoiced
    starts: Tensor  # the token at which each sentence's lead-in begins


def load_takes(work: Path) -> list[Take]:
    return [Take(**torch.load(work / f"take-{voice}.pt", mmap=True)) for voice in VOICES]


def at_level(samples: np.ndarray) -> np.ndarray:
    """Piper's output at the model's rate and a fixed loudness."""
    return resample(samples * (_LEVEL / samples.std()), PIPER_RATE, RATE).clip(-0.99, 0.99)


def write_takes(work: Path) -> None:
    torch.manual_seed(0)
    table, mel_config = SpeechTokens(work), read_blueprint(work).mel
    for voice in VOICES:
        tokens: list[int] = []
        clips, starts = [], []
        for path in sorted(work.glob(f"recording-*-{voice}.npz")):
            recording = np.load(path)
            for index, line in enumerate(recording["script"]):
                if is_held_out(line):
                    continue
                silence = (table.rest * 2)[: 1 if index % 3 else 4]
                said = [*table.rest[1:], *table.saying(line.split()), *silence]
                clip = torch.from_numpy(at_level(recording[f"arr_{index}"]))
                clip = F.pad(clip, (0, len(said) * TOKEN - len(clip)))
                clips.append(clip + _NOISE_FLOOR * torch.randn_like(clip))
                starts.append(len(tokens))
                tokens += said
        take = {
            "samples": torch.cat(clips),
            "tokens": torch.tensor(tokens),
            "mel": torch.cat([flow_mel(clip, mel_config) for clip in clips]),
            "f0": torch.cat([track_pitch(clip, *_PITCH_RANGES[voice]) for clip in clips]),
            "starts": torch.tensor(starts),
        }
        torch.save(take, work / f"take-{voice}.pt")


def track_pitch(samples: Tensor, low_hz: int, high_hz: int) -> Tensor:
    """Per frame, the peak of the low band's autocorrelation, corrected for the window's own."""
    size = 2 * FRAME
    window = torch.hann_window(size)
    frames = F.pad(samples, (FRAME // 2, FRAME // 2)).unfold(0, size, FRAME) * window
    power = torch.fft.rfft(frames, 2 * size).abs().square()
    hz = torch.fft.rfftfreq(2 * size, 1 / RATE)
    band = power * ((hz > 50) & (hz < 1500))
    correlation = torch.fft.irfft(band)[:, : RATE // low_hz]
    taper = torch.fft.irfft(torch.fft.rfft(window, 2 * size).abs().square())[: RATE // low_hz]
    score = correlation / correlation[:, :1] / (taper / taper[0])
    lags = torch.arange(RATE // high_hz, RATE // low_hz)
    strength, best = (score[:, lags] - 0.08 * (lags / lags[0]).log2()).max(dim=1)  # the shorter of two equal periods
    audible = (band.sum(1) > 0.1 * power.sum(1)) & (frames.std(1) > 0.002)
    f0 = torch.where((strength > 0.4) & audible, RATE / lags[best], 0)
    return F.pad(f0, (1, 1)).unfold(0, 3, 1).median(dim=1).values
