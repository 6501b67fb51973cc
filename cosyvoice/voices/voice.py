"""A voice: what the LM and the flow need to know of a speaker."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cosyvoice.errors import InputError
from cosyvoice.models.cosyvoice2.config import FRAMES_PER_TOKEN, FlowConfig


@dataclass(frozen=True, eq=False)
class VoicePrint:
    """The part of a voice that comes from its audio. A preset speaker has only the speaker vector."""

    speaker: Tensor
    tokens: tuple[int, ...] = ()
    mel: Tensor = field(default_factory=lambda: torch.zeros(0, 0))  # [2 * tokens, mel bins]
    prompt_models: str | None = None  # the digest of the two ONNX models that made it, if known

    @classmethod
    def aligned(cls, speaker: Tensor, tokens: Sequence[int], mel: Tensor, prompt_models: str | None) -> "VoicePrint":
        """Cut tokens and mel to the same duration, and copy them away from whatever they came in."""
        count = min(len(tokens), len(mel) // FRAMES_PER_TOKEN)
        # In NumPy, which starts no OpenMP team on the caller's thread.
        arrays = [np.array(part.detach().cpu().float().numpy(), order="C") for part in (speaker, mel)]
        speaker, mel = map(torch.from_numpy, arrays)
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("The voice holds values that are not finite. Make it again from its recording.")
        return cls(speaker, tuple(tokens[:count]), mel[: count * FRAMES_PER_TOKEN], prompt_models)

    @cached_property
    def key(self) -> bytes:
        parts = [self.speaker.numpy().tobytes(), repr(self.tokens).encode(), self.mel.numpy().tobytes()]
        return hashlib.sha256(b"".join(parts)).digest()

    def flow_mel(self, bins: int) -> Tensor:
        return self.mel if self.tokens else torch.zeros(0, bins)

    def fits(self, config: FlowConfig, prompt_models: str) -> bool:
        return (
            self.prompt_models in (None, prompt_models)
            and self.speaker.shape == (config.speaker_size,)
            and self.flow_mel(config.mel_bins).shape[1:] == (config.mel_bins,)
            and all(0 <= token < config.speech_vocab for token in self.tokens)
        )


@dataclass(frozen=True, eq=False)
class Voice:
    """Made by `CosyVoice2.clone` or found in `CosyVoice2.voices`. `transcript` is what its recording says, if known."""

    _print: VoicePrint = field(repr=False)
    transcript: str | None = None
