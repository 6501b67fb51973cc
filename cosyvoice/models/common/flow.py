"""The flow's weights and fixed tables."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.layers import Linear
from cosyvoice.models.cosyvoice2.config import FlowConfig
from cosyvoice.models.cosyvoice2.encoder import Encoder
from cosyvoice.models.cosyvoice2.estimator import Estimator, time_biases

MAX_FRAMES = 15000  # the length of the fixed noise
DEFAULT_STEPS = 10


class Flow(nn.Module):
    def __init__(self, weights: Weights, config: FlowConfig, steps: int = DEFAULT_STEPS) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(weights, config)
        self.speaker = SpeakerProjection(weights, config)
        self.estimator = Estimator(weights / "decoder.estimator", config)
        times = 1 - torch.cos(torch.linspace(0, math.pi / 2, steps + 1))
        self.step_sizes: list[float] = times.diff().tolist()
        self.time_biases: Tensor
        self.noise: Tensor
        self.register_buffer("time_biases", time_biases(weights / "decoder.estimator", config, times[:-1]))
        noise = torch.randn(config.mel_bins, MAX_FRAMES, generator=torch.Generator().manual_seed(0))
        self.register_buffer("noise", noise.T.contiguous())  # [frames, mel bins]


class SpeakerProjection(nn.Module):
    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        super().__init__()
        self.linear = Linear.load(weights / "spk_embed_affine_layer", config.speaker_size, config.mel_bins)

    def forward(self, speaker: Tensor) -> Tensor:
        return self.linear(F.normalize(speaker, dim=-1))
