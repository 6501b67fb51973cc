"""The tensors that a graph is called with."""

import math

import numpy as np
import torch
from torch import Tensor

from cosyvoice.models.base import Graph, Port, Sizes

_ALIGNMENT = 256  # as TensorRT requires; CUDA's allocator gives it by itself


def input_ports(graph: Graph, sizes: Sizes) -> dict[str, Port]:
    return {name: port for name, port in graph.ports(sizes).items() if name not in graph.outputs}


def fits(sizes: Sizes, bound: Sizes) -> bool:
    return all(size <= limit for size, limit in zip(sizes, bound, strict=True))


def allocate(graph: Graph, sizes: Sizes, device: torch.device) -> dict[str, Tensor]:
    """Uninitialised."""
    return {name: _empty(port, device) for name, port in graph.ports(sizes).items()}


def _empty(port: Port, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(port.shape, dtype=port.dtype, device=device)
    # NumPy asks for huge pages, which makes the first write to a large array several times as fast.
    size = math.prod(port.shape) * port.dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size]).view(port.dtype).view(port.shape)
