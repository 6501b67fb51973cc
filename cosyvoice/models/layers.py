"""Layers that the networks share. Each takes its tensors from `Weights` and holds them as buffers.

A matmul runs in its weights' type and everything else in float32, so casting only
`Linear` and `Conv` to 16 bits leaves norms and residual sums at full precision.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.common.attention import LayerCache
from cosyvoice.models.common.ops import side_by_side


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight: Tensor
        self.bias: Tensor | None
        self.register_buffer("weight", weight)  # [out, in]
        self.register_buffer("bias", bias)

    @classmethod
    def load(cls, weights: Weights, inputs: int, outputs: int, *, bias: bool = True) -> "Linear":
        return cls(weights.take("weight", outputs, inputs), weights.take("bias", outputs) if bias else None)

    @classmethod
    def fuse(cls, weights: Weights, inputs: int, parts: dict[str, int], *, bias: bool = True) -> "Linear":
        """Several layers on one input as a single matmul; `parts` gives each one's name and width."""
        weight = torch.cat([(weights / name).take("weight", width, inputs) for name, width in parts.items()])
        if not bias:
            return cls(weight, None)
        return cls(weight, torch.cat([(weights / name).take("bias", width) for name, width in parts.items()]))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class FrameConv(nn.Module):
    """An unpadded convolution over [batch, time, channels], as one matmul, so no transposes surround it."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        weight = weights.take("weight", outputs, inputs, kernel).transpose(1, 2).reshape(outputs, kernel * inputs)
        self.matmul = Linear(weight, weights.take("bias", outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(side_by_side(x, self.kernel))


class CausalConv(nn.Module):
    """A `FrameConv` over each position and those before it."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.kernel, self.conv = kernel, FrameConv(weights, inputs, outputs, kernel)

    def forward(self, x: Tensor, cache: LayerCache) -> Tensor:
        return self.conv.matmul(cache.taps(x, self.kernel))


class Conv(nn.Module):
    """A convolution over [batch, channels, time]. If `padded`, zeros on both sides keep its length."""

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: int,
        kernel: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        transposed: bool = False,
        padded: bool = True,
    ) -> None:
        super().__init__()
        self.weight: Tensor
        self.bias: Tensor
        shape = (inputs, outputs) if transposed else (outputs, inputs // groups)
        self.register_buffer("weight", weights.take("weight", *shape, kernel))
        self.register_buffer("bias", weights.take("bias", outputs))
        self.stride, self.dilation, self.groups, self.transposed = stride, dilation, groups, transposed
        self.padding = (kernel - stride) * dilation // 2 if padded else 0
        self.inputs, self.reach = inputs, (kernel - 1) * dilation

    def forward(self, x: Tensor, padding: int | None = None) -> Tensor:
        convolve = F.conv_transpose1d if self.transposed else F.conv1d
        return convolve(
            x.to(self.weight.dtype),
            self.weight,
            self.bias,
            self.stride,
            self.padding if padding is None else padding,
            dilation=self.dilation,
            groups=self.groups,
        )


class LayerNorm(nn.Module):
    def __init__(self, weights: Weights, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight: Tensor
        self.bias: Tensor
        self.register_buffer("weight", weights.take("weight", width))
        self.register_buffer("bias", weights.take("bias", width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps)


def cast_matmuls(network: nn.Module, dtype: torch.dtype) -> None:
    for module in network.modules():
        if isinstance(module, Linear | Conv):
            module.to(dtype)
