"""Running the estimator step on PyTorch as a whole: compiled, or replayed from CUDA graphs."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from cosyvoice.models.common.graphs import Call, Signature, Sizes, fits

Function = Callable[..., Sequence[Tensor]]

_ROW_BUCKETS = (2, 4, 8, 16, 32)
_CHUNK_BUCKETS = (1, 2, 4)
_PAST_BUCKETS = (256, 512, 1024, 2048)
_MAX_CHUNK_ROWS = 32  # larger calls keep the GPU busy without a graph
_MAX_PAST_BYTES = 512 << 20


class DirectExecutor:
    def __init__(self, function: Function, signature: Signature, device: torch.device) -> None:
        self._function, self._signature, self._device = function, signature, device

    def bind(self, sizes: Sizes) -> Call:
        tensors = self._signature.allocate(sizes, self._device)
        return Call(sizes, tensors, partial(_run_into, self._function, self._signature, tensors))


class BucketExecutor:
    """A graph fixes shapes and addresses, so calls are padded to a few sizes that share one set of buffers.

    All are captured here, before any request, on the worker's own stream.
    """

    def __init__(self, function: Function, signature: Signature, device: torch.device, chunk_frames: int) -> None:
        buckets = _buckets(signature, chunk_frames)
        all_ports = [signature.ports(*sizes) for sizes in buckets]
        buffers = {
            name: torch.zeros(max(math.prod(ports[name].shape) for ports in all_ports), dtype=port.dtype, device=device)
            for name, port in signature.ports(*signature.smallest).items()
        }
        capture = _capturer(device)
        self._calls: list[Call] = []
        # Largest first, so that the others fit into the scratch memory that it leaves.
        for sizes, ports in zip(reversed(buckets), reversed(all_ports), strict=True):
            tensors = {name: buffers[name][: math.prod(port.shape)].view(port.shape) for name, port in ports.items()}
            self._calls.insert(0, Call(sizes, tensors, capture(partial(_run_into, function, signature, tensors))))

    def bind(self, sizes: Sizes) -> Call | None:
        return next((call for call in self._calls if fits(sizes, call.sizes)), None)


def _buckets(signature: Signature, chunk_frames: int) -> list[Sizes]:
    buckets: list[Sizes] = []
    for rows, chunks, past in itertools.product(_ROW_BUCKETS, _CHUNK_BUCKETS, _PAST_BUCKETS):
        saved = signature.ports(rows, chunks * chunk_frames, past)["past"]
        if rows * chunks <= _MAX_CHUNK_ROWS and math.prod(saved.shape) * saved.dtype.itemsize <= _MAX_PAST_BYTES:
            buckets.append((rows, chunks * chunk_frames, past))
    return buckets


def _run_into(function: Function, signature: Signature, tensors: dict[str, Tensor]) -> None:
    results = function(*(tensor for name, tensor in tensors.items() if name not in signature.outputs))
    for name, result in zip(signature.outputs, results, strict=True):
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
