"""What is CosyVoice3's own in the vocoder: causal convolutions, and a source whose phase is held for each frame."""

import math
import threading

import torch
from torch import Tensor

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.flow import MAX_FRAMES, FlowConfig
from cosyvoice.models.hift import Body, Pitch, Source, Vocoder, VocoderConfig

_PITCH_LOOKAHEAD = 3
_NOISE_BLOCK = 240_000


def build_vocoder(weights: Weights, config: VocoderConfig, lookahead: int, flow: FlowConfig) -> Vocoder:
    pitch = Pitch(weights / "f0_predictor", config, [(0, _PITCH_LOOKAHEAD), *[(2, 0)] * 4])
    source = HeldSource(weights / "m_source", config, _skipped_noise(flow, config))
    # One frame more, for the few samples that overlap the next.
    return Vocoder(config, pitch, source, Body(weights, config, lookahead), max(lookahead, _PITCH_LOOKAHEAD + 1) + 1)


def _skipped_noise(flow: FlowConfig, vocoder: VocoderConfig) -> int:
    """FunAudioLLM/CosyVoice draws the source's noise from the generator that it has just seeded for the flow.

    Before it come the flow's noise, the initial values of the layers built in between, and the starting phases.
    """
    width, layers = vocoder.pitch_width, (flow.speech_vocab + flow.speaker_size + 1) * flow.mel_bins
    pitch = width * ((_PITCH_LOOKAHEAD + 1) * flow.mel_bins + 1) + 4 * width * (3 * width + 1) + width + 1
    return MAX_FRAMES * flow.mel_bins + layers + pitch + vocoder.harmonics


class HeldSource(Source):
    """All utterances share one table of uniform noise, whatever their seed. It is drawn as far as any needs."""

    def __init__(self, weights: Weights, config: VocoderConfig, skipped_noise: int) -> None:
        """The table is what a generator seeded 0 gives after `skipped_noise` values."""
        super().__init__(weights, config)
        self.register_buffer("noise", torch.zeros(MAX_FRAMES * config.frame_samples))
        self._generator, self._drawing, self._drawn = torch.Generator().manual_seed(0), threading.Lock(), 0
        torch.rand(skipped_noise, generator=self._generator)
        self._noise_mix = self.mix.clone()  # not a buffer, so it stays with the generator

    def noise_start(self, seed: int) -> int:
        return 0

    def draw_noise(self, stop: int) -> None:
        with self._drawing:
            while self._drawn < min(stop, len(self.noise)):
                block = self.noise[self._drawn : self._drawn + _NOISE_BLOCK]
                block.copy_(torch.rand(len(block), self.config.harmonics, generator=self._generator) @ self._noise_mix)
                self._drawn += len(block)

    def tone(self, f0: Tensor, turns: Tensor, valid: Tensor) -> Tensor:
        return (torch.sin(2 * math.pi * turns) @ self.mix)[:, :, None]
