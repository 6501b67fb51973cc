"""The layers that the networks share. They hold weights, and `Ops` computes with them.

A matmul runs in its weights' type and everything else in float32, so casting the `Linear`s to 16 bits leaves norms
and residual sums at full precision.
"""

from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights

Padding = Literal["causal", "centred", "none"]


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight: Tensor
        self.bias: Tensor | None
        self.register_buffer("weight", weight)  # [outputs, inputs]
        self.register_buffer("bias", bias)

    @classmethod
    def load(cls, weights: Weights, inputs: int, outputs: int, *, bias: bool = True) -> Self:
        return cls(weights.take("weight", outputs, inputs), weights.take("bias", outputs) if bias else None)

    @classmethod
    def fuse(cls, weights: Weights, inputs: int, parts: dict[str, int], *, bias: bool = True) -> Self:
        """Several layers on one input as a single matmul; `parts` gives each one's name and width."""
        weight = torch.cat([(weights / name).take("weight", width, inputs) for name, width in parts.items()])
        if not bias:
            return cls(weight, None)
        return cls(weight, torch.cat([(weights / name).take("bias", width) for name, width in parts.items()]))

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.dtype), self.weight, self.bias)


class RawLinear(Linear):
    """One whose weight is also read directly, and so must never be repacked."""


class Conv(nn.Module):
    """A convolution over [rows, time, channels].

    Unless its padding is "none", it continues from the last `reach` inputs of the call before, and gives one output
    for each new input. A centred one cannot see ahead, so its outputs come `delay` positions late.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        padding: Padding,
        *,
        dilation: int = 1,
        groups: int = 1,
        im2col: bool = False,
    ) -> None:
        """`weight` is [outputs, taps, inputs of a group]. With `im2col`, PyTorch runs it as one matmul."""
        super().__init__()
        self.outputs, self.taps, depth = weight.shape
        self.inputs, self.dilation, self.groups, self.im2col = depth * groups, dilation, groups, im2col
        self.reach = (self.taps - 1) * dilation
        self.carried = 0 if padding == "none" else self.reach
        self.delay = self.reach // 2 if padding == "centred" else 0
        self.matmul = (Linear if im2col else RawLinear)(weight.flatten(1).contiguous(), bias)

    @classmethod
    def load(
        cls,
        weights: Weights,
        inputs: int,
        outputs: int,
        taps: int,
        padding: Padding,
        *,
        dilation: int = 1,
        groups: int = 1,
        im2col: bool = False,
    ) -> Self:
        weight, bias = weights.take("weight", outputs, inputs // groups, taps).mT, weights.take("bias", outputs)
        return cls(weight, bias, padding, dilation=dilation, groups=groups, im2col=im2col)


class Norm(nn.Module):
    """A layer norm, or without `bias` an RMS norm."""

    def __init__(self, weights: Weights, width: int, eps: float = 1e-5, *, bias: bool = True) -> None:
        super().__init__()
        self.weight: Tensor
        self.bias: Tensor | None
        self.register_buffer("weight", weights.take("weight", width))
        self.register_buffer("bias", weights.take("bias", width) if bias else None)
        self.eps = eps


class Modulation(NamedTuple):
    """A layer norm whose weight and bias change from call to call, and from row to row."""

    weight: Tensor  # [rows or 1, 1, width]
    bias: Tensor
    eps: float


class Snake(nn.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        """Trained alphas are as small as 1e-6, so their reciprocals need float32."""
        super().__init__()
        self.alpha: Tensor
        self.reciprocal: Tensor
        self.register_buffer("alpha", weights.take("alpha", width))
        self.register_buffer("reciprocal", 1 / (self.alpha + 1e-9))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(x, (x * self.alpha).sin().square(), self.reciprocal)


def cast_matmuls(network: nn.Module, dtype: torch.dtype) -> None:
    for module in network.modules():
        if isinstance(module, Linear):
            module.to(dtype)
