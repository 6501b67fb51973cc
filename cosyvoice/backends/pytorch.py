"""Running a graph on PyTorch as a whole: compiled, or replayed from CUDA graphs."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from cosyvoice.backends.tensors import allocate, fits
from cosyvoice.models.base import Call, Graph, Sizes

Function = Callable[..., Sequence[Tensor]]


class DirectExecutor:
    def __init__(self, function: Function, graph: Graph, device: torch.device) -> None:
        self._function, self._graph, self._device = function, graph, device

    def bind(self, sizes: Sizes) -> Call:
        tensors = allocate(self._graph, sizes, self._device)
        return Call(sizes, tensors, partial(_run_into, self._function, self._graph, tensors))


class BucketExecutor:
    """A CUDA graph fixes shapes and addresses, so calls are padded to a few sizes that share one set of buffers.

    All are captured here, before any request, on the worker's own stream.
    """

    def __init__(self, function: Function, graph: Graph, device: torch.device) -> None:
        buckets = graph.buckets()
        all_ports = [graph.ports(sizes) for sizes in buckets]
        buffers = {
            name: torch.zeros(max(math.prod(ports[name].shape) for ports in all_ports), dtype=port.dtype, device=device)
            for name, port in graph.ports(graph.smallest).items()
        }
        capture = _capturer(device)
        self._calls: list[Call] = []
        # Largest first, so that the others fit into the scratch memory that it leaves.
        for sizes, ports in zip(reversed(buckets), reversed(all_ports), strict=True):
            tensors = {name: buffers[name][: math.prod(port.shape)].view(port.shape) for name, port in ports.items()}
            self._calls.insert(0, Call(sizes, tensors, capture(partial(_run_into, function, graph, tensors))))

    def bind(self, sizes: Sizes) -> Call | None:
        return next((call for call in self._calls if fits(sizes, call.sizes)), None)


def _run_into(function: Function, graph: Graph, tensors: dict[str, Tensor]) -> None:
    results = function(*(tensor for name, tensor in tensors.items() if name not in graph.outputs))
    for name, result in zip(graph.outputs, results, strict=True):
        tensors[name].copy_(result)


def _capturer(device: torch.device) -> Callable[[Callable[[], None]], Callable[[], None]]:
    if device.type != "cuda":
        return lambda run: run
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.current_stream(device)

    def capture(run: Callable[[], None]) -> Callable[[], None]:
        run()  # libraries choose kernels and allocate on a first call, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        # In the default mode, an allocation on any other thread would break the capture.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            run()
        return graph.replay

    return capture
