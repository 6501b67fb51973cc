"""Fitting a network's matrix products to the device: 16-bit weights, oneDNN's layout, or int8."""

import logging
from collections.abc import Callable, Collection
from functools import cache

import torch
from torch import Tensor, nn

from cosyvoice.errors import EngineError
from cosyvoice.models.common.layers import Conv, Linear

_TYPICAL_ROWS = 100  # a chunk's frames in both guidance branches; other sizes work too
_SMALLEST_WORTH_PACKING = 1 << 16  # weights; below this a call to oneDNN costs more than it saves

logger = logging.getLogger(__name__)


def cast_products(network: nn.Module, dtype: torch.dtype) -> None:
    for module in network.modules():
        if isinstance(module, Linear | Conv):
            module.to(dtype)


def pack_products(network: nn.Module, spare: Collection[str] = ()) -> None:
    """Hand float32 products to oneDNN. PyTorch's default, MKL, takes twice as long on AMD processors."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and _works(_PackedLinear, 1e-4):
        _replace_products(network, _PackedLinear, spare, _SMALLEST_WORTH_PACKING)
        _release_mapping(network)


def _release_mapping(network: nn.Module) -> None:
    """Copy what still points into the checkpoint: one tensor keeps every page that was read from it resident."""
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.clone())


def quantize_products(network: nn.Module, spare: Collection[str] = ()) -> None:
    if not _works(_Int8Linear, 0.05):
        raise EngineError(f"quantize='int8' needs oneDNN's int8 kernels, which torch {torch.__version__} lacks here.")
    _replace_products(network, _Int8Linear, spare, 0)


def _replace_products(
    network: nn.Module, kind: Callable[[Linear], nn.Module], spare: Collection[str], smallest: int
) -> None:
    for parent in [module for module in network.modules() if not isinstance(module, Linear)]:
        for name in [name for name, child in parent.named_children() if isinstance(child, Linear)]:
            linear = getattr(parent, name)
            if name not in spare and linear.weight.dtype == torch.float32 and linear.weight.numel() >= smallest:
                setattr(parent, name, kind(linear))


@cache
def _works(kind: Callable[[Linear], nn.Module], tolerance: float) -> bool:
    """These operators are not part of PyTorch's stable interface, so each is tried before it is trusted."""
    values = torch.randn(136, 256, generator=torch.Generator().manual_seed(0))
    linear, x = Linear(values[:128], values[128, :128]), values[128:].view(2, 4, 256)
    try:
        return bool((kind(linear)(x) - linear(x)).norm() <= tolerance * linear(x).norm())
    except (AttributeError, RuntimeError, TypeError) as error:
        logger.info("oneDNN is not used: %s", error)
        return False


class _PackedLinear(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _TYPICAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.clone()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")


class _Int8Linear(nn.Module):
    """Weights have a scale per output and inputs a scale per row, so a result does not depend on its batch."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        # Without VNNI, pairs of products are summed in 16 bits, which full-range weights would overflow.
        levels = 127 if torch.cpu._is_vnni_supported() else 63
        self._scales = linear.weight.abs().amax(dim=1).clamp(min=1e-20) / levels
        steps = (linear.weight / self._scales[:, None]).round().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(steps, [_TYPICAL_ROWS, steps.shape[1]])
        self._zeros = torch.zeros(len(steps), dtype=torch.long)
        self._bias = None if linear.bias is None else linear.bias.clone()
        self._middle = torch.tensor(128.5)  # the zero point, and a half so that truncating rounds

    def forward(self, x: Tensor) -> Tensor:
        scale = x.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-20).div_(127)
        steps = torch.addcdiv(self._middle, x, scale).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise.default(
            steps, 1.0, 128, self._weight, self._scales, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product.mul_(scale) if self._bias is None else torch.addcmul(self._bias, product, scale, out=product)
