"""Loading audio, at the path from which code written for FunAudioLLM/CosyVoice imports it."""

import logging  # programs import it from here; configuring it is left to them

import torch

from cosyvoice.audio.decode import AudioSource, read_audio, with_rate
from cosyvoice.audio.resample import resample
from cosyvoice.errors import InputError
from cosyvoice.utils._lacking import lacking_names

__all__ = ["load_wav", "logging"]
__getattr__ = lacking_names(__name__, "convert_onnx_to_trt export_cosyvoice2_vllm read_json_lists read_lists")


def load_wav(wav: AudioSource, target_sr: int, min_sr: int = 0) -> torch.Tensor:
    """Read any supported audio as mono float32 [1, n] at `target_sr`.

    Raises InputError if it cannot be read, or would have to be resampled from a rate below `min_sr`.
    """
    if target_sr <= 0 or target_sr != int(target_sr):
        raise InputError(f"target_sr must be a positive whole number of Hz, not {target_sr}.")
    clip = read_audio(with_rate(wav))
    if target_sr != clip.rate < min_sr:
        raise InputError(f"The audio's sample rate is {clip.rate} Hz, below min_sr={min_sr}.")
    return torch.from_numpy(resample(clip.samples, clip.rate, int(target_sr)))[None]
