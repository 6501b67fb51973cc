"""Fitting PyTorch's matmuls to a CPU: oneDNN's layout, and bfloat16."""

import logging
from collections.abc import Collection
from functools import cache

import torch
from torch import Tensor, nn

from cosyvoice.models.layers import Linear

_TYPICAL_ROWS = 100  # a chunk's frames in both guidance branches; other sizes work too
_SMALLEST_WORTH_PACKING = 1 << 16  # weights; below this a call to oneDNN costs more than it saves

logger = logging.getLogger(__name__)


def pack_matmuls(network: nn.Module, skipped: Collection[nn.Module] = ()) -> None:
    """Hand float32 matmuls to oneDNN. PyTorch's default, MKL, takes twice as long on AMD processors."""
    if not (torch.backends.cpu.get_cpu_capability().startswith("AVX") and _packing_works()):
        return
    untouched = {module for part in skipped for module in part.modules()}
    for parent in [
        module for module in network.modules() if module not in untouched and not isinstance(module, Linear)
    ]:
        for name in [name for name, child in parent.named_children() if type(child) is Linear]:
            linear = getattr(parent, name)
            if linear.dtype == torch.float32 and linear.weight.numel() >= _SMALLEST_WORTH_PACKING:
                setattr(parent, name, _PackedLinear(linear))


def has_bfloat16() -> bool:
    """In hardware. Emulated, it is slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


@cache
def _packing_works() -> bool:
    """These operators are not part of PyTorch's stable interface, so they are tried before they are trusted."""
    values = torch.randn(136, 256, generator=torch.Generator().manual_seed(0))
    linear, x = Linear(values[:128], values[128, :128]), values[128:].view(2, 4, 256)
    try:
        return bool((_PackedLinear(linear)(x) - linear(x)).norm() <= 1e-4 * linear(x).norm())
    except (AttributeError, RuntimeError, TypeError) as error:
        logger.info("oneDNN is not used: %s", error)
        return False


class _PackedLinear(nn.Module):
    dtype = torch.float32

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _TYPICAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.clone()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
