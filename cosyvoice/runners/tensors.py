"""The tensors that a graph is called with."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cosyvoice.models.base import Call, Graph, Port, Sizes

_ALIGNMENT = 256  # as TensorRT requires; CUDA's allocator gives it by itself


def input_ports(graph: Graph, sizes: Sizes) -> dict[str, Port]:
    return {name: port for name, port in graph.ports(sizes).items() if name not in graph.outputs}


def fits(sizes: Sizes, bound: Sizes) -> bool:
    return all(size <= limit for size, limit in zip(sizes, bound, strict=True))


def allocate(graph: Graph, sizes: Sizes, device: torch.device) -> dict[str, Tensor]:
    """Uninitialised."""
    return {name: empty(port, device) for name, port in graph.ports(sizes).items()}


def empty(port: Port, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(port.shape, dtype=port.dtype, device=device)
    # NumPy asks for huge pages, which makes the first write to a large array several times as fast.
    size = math.prod(port.shape) * port.dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size]).view(port.dtype).view(port.shape)


class FunctionExecutor:
    """Runs a graph's function on PyTorch as a whole, which is how torch.compile takes it."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], graph: Graph, device: torch.device) -> None:
        self._function, self._graph, self._device = function, graph, device

    def bind(self, sizes: Sizes) -> Call:
        tensors, outputs = allocate(self._graph, sizes, self._device), self._graph.outputs

        def run() -> None:
            results = self._function(*(tensor for name, tensor in tensors.items() if name not in outputs))
            tensors.update(zip(outputs, results, strict=True))

        return Call(tensors, run)
