"""Fitting a network's matmuls to a CPU: oneDNN's layout, int8 or bfloat16."""

import logging
from collections.abc import Callable, Collection
from functools import cache

import torch
from torch import Tensor, nn

from cosyvoice.errors import EngineError
from cosyvoice.models.common.onnx_writer import int8_rows
from cosyvoice.models.layers import Linear

_TYPICAL_ROWS = 100  # a chunk's frames in both guidance branches; other sizes work too
_SMALLEST_WORTH_PACKING = 1 << 16  # weights; below this a call to oneDNN costs more than it saves

logger = logging.getLogger(__name__)


def pack_matmuls(network: nn.Module, skipped: Collection[nn.Module] = ()) -> None:
    """Hand float32 matmuls to oneDNN. PyTorch's default, MKL, takes twice as long on AMD processors."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and _works(_PackedLinear, 1e-4):
        untouched = {module for part in skipped for module in part.modules()}
        modules = [module for module in network.modules() if module not in untouched and not isinstance(module, Linear)]
        _replace_matmuls(modules, _PackedLinear, _SMALLEST_WORTH_PACKING)


def quantize_matmuls(network: nn.Module) -> None:
    if not _works(_Int8Linear, 0.05):
        raise EngineError(f"quantize='int8' needs oneDNN's int8 kernels, which torch {torch.__version__} lacks here.")
    _replace_matmuls([module for module in network.modules() if not isinstance(module, Linear)], _Int8Linear, 0)


def has_bfloat16() -> bool:
    """In hardware. Emulated, it is slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def _replace_matmuls(parents: list[nn.Module], kind: Callable[[Linear], nn.Module], smallest: int) -> None:
    for parent in parents:
        for name in [name for name, child in parent.named_children() if isinstance(child, Linear)]:
            linear = getattr(parent, name)
            if linear.weight.dtype == torch.float32 and linear.weight.numel() >= smallest:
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
        steps, self._scales = int8_rows(linear.weight)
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
