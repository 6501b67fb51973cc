"""Capturing a function's launches once, and replaying them as one."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from cosyvoice.errors import CosyVoiceWarning
from cosyvoice.models.base import Function

Run = Callable[[], tuple[Tensor, ...]]
_capturing = threading.Lock()


class CudaGraphs:
    """A `Replay`, for one worker. Off CUDA it keeps the same buffers and captures nothing, which is for tests."""

    def __init__(self, device: torch.device) -> None:
        self.is_trusted = False  # once it has passed its check, a capture that fails is no error
        self._device = device
        self._graphs: dict[Hashable, tuple[list[Tensor], Run]] = {}
        if device.type == "cuda":
            # Graphs keep the cuBLAS workspace of the stream that they were captured on, so workers must not share one.
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        key = key, *(tensor.shape for tensor in inputs)
        if known := self._graphs.get(key):
            buffers, replay = known
        else:
            buffers = [torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device) for tensor in inputs]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor.pin_memory() if tensor.is_cpu and buffer.is_cuda else tensor, non_blocking=True)
        if not known:
            replay = self._captured_or_not(lambda: function(buffers))
            self._graphs[key] = buffers, replay
        return tuple(output.clone() for output in replay())  # the graphs share their memory

    def _captured_or_not(self, run: Run) -> Run:
        try:
            return self.capture(run)
        except Exception as error:
            if not self.is_trusted:
                raise
            warnings.warn(
                f"A CUDA graph was not captured ({error}), so that shape is slower.", CosyVoiceWarning, stacklevel=1
            )
            return run

    def capture(self, run: Run) -> Run:
        """`run` is run for real too, so running it twice must do no harm."""
        if self._device.type != "cuda":
            return run
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        # Not `torch.cuda.graph`, which waits for the whole device, and so for every other worker.
        try:
            with _capturing, torch.cuda.stream(self._stream):
                run()  # libraries choose kernels and allocate on a first call, which a capture forbids
                # In the default mode, an allocation on any other thread would break the capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = run()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._stream)

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay
