"""Running an exported graph on onnxruntime, in PyTorch's own memory."""

from pathlib import Path

import numpy as np
import torch

from cosyvoice.backends.device import stream_handle
from cosyvoice.backends.onnx_session import open_session, runs_on_cuda
from cosyvoice.errors import EngineError
from cosyvoice.models.common.graphs import Call, Signature, Sizes

_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.int64: np.int64}


class OnnxExecutor:
    def __init__(self, graph: Path, signature: Signature, device: torch.device) -> None:
        self._signature, self._device = signature, device
        self._session = open_session(graph, device, stream=stream_handle(device))
        if device.type != "cpu" and not runs_on_cuda(self._session):
            raise EngineError(f"onnxruntime cannot use {device}; `cosyvoice doctor` may tell why")

    def bind(self, sizes: Sizes) -> Call:
        tensors, binding = self._signature.allocate(sizes, self._device), self._session.io_binding()
        for name, tensor in tensors.items():
            attach = binding.bind_output if name in self._signature.outputs else binding.bind_input
            place = self._device.type, self._device.index or 0
            attach(name, *place, _NUMPY_TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())
        return Call(sizes, tensors, lambda: self._session.run_with_iobinding(binding))
