"""A voice: what the LM and the flow need to know of a speaker."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cosyvoice.errors import InputError
from cosyvoice.models.base import FRAMES_PER_TOKEN, PromptFeatures


@dataclass(frozen=True, eq=False)
class VoicePrompt:
    """The part of a voice that comes from its audio. A preset speaker has only the speaker vector."""

    speaker: Tensor
    tokens: tuple[int, ...] = ()
    mel: Tensor = field(default_factory=lambda: torch.zeros(0, 0))  # [2 * tokens, mel bins]
    prompt_models: str | None = None  # the digest of the two ONNX models that made it, if known
    generation: str | None = None  # the name of their model's family, if known

    @classmethod
    def aligned(
        cls,
        speaker: Tensor,
        tokens: Sequence[int],
        mel: Tensor,
        prompt_models: str | None,
        generation: str | None = None,
    ) -> "VoicePrompt":
        """Cut tokens and mel to the same duration, and copy them away from whatever they came in."""
        count = min(len(tokens), len(mel) // FRAMES_PER_TOKEN)
        # In NumPy, which starts no OpenMP team on the caller's thread.
        arrays = [np.array(part.detach().cpu().float().numpy(), order="C") for part in (speaker, mel)]
        speaker, mel = map(torch.from_numpy, arrays)
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("The voice holds values that are not finite. Make it again from its recording.")
        if not all(0 <= token < 1 << 31 for token in tokens):
            raise InputError("The voice holds speech tokens that no model has. Make it again from its recording.")
        return cls(speaker, tuple(tokens[:count]), mel[: count * FRAMES_PER_TOKEN], prompt_models, generation)

    @cached_property
    def key(self) -> bytes:
        parts = [self.speaker.numpy().tobytes(), repr(self.tokens).encode(), self.mel.numpy().tobytes()]
        return hashlib.sha256(b"".join(parts)).digest()

    def fits(self, features: PromptFeatures, prompt_models: str) -> bool:
        return (
            self.prompt_models in (None, prompt_models)
            and self.speaker.shape == (features.speaker_size,)
            and (not self.tokens or self.mel.shape[1:] == (features.mel.bins,))
            and all(0 <= token < features.speech_vocab for token in self.tokens)
        )


@dataclass(frozen=True, eq=False)
class Voice:
    """Someone's voice, made by `clone` or found in `voices`. It never changes, and serves any number of requests.

    Attributes:
        transcript: What its recording says, or None if that is not known.
    """

    _prompt: VoicePrompt = field(repr=False)
    transcript: str | None = None

    @property
    def fingerprint(self) -> str:
        """Differs whenever the voice does. A key for speech that you keep."""
        return hashlib.sha256(self._prompt.key + ascii(self.transcript).encode()).hexdigest()

    def speaker_only(self) -> "Voice":
        """Return the voice as its speaker vector alone, which is what a model fine-tuned on that speaker expects."""
        return Voice(VoicePrompt(self._prompt.speaker))
