"""ONNX: writing a graph for onnxruntime and TensorRT alike, and running files silently, with telemetry off."""

import logging
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cosyvoice._environment import environment_defaults
from cosyvoice.errors import EngineError
from cosyvoice.models.base import Call, Graph, Sizes
from cosyvoice.models.common.onnx_writer import Program, Session
from cosyvoice.runners.device import stream_handle, trim_heap
from cosyvoice.runners.tensors import allocate, input_ports

OPSET = 20
_EXAMPLE_SIZES = (6, 14, 22)  # unequal, so that the tracer ties none to another
_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.int64: np.int64}


def open_session(path: Path, device: torch.device, *, stream: int = 0) -> Any:
    """onnxruntime falls back to the CPU without a word."""
    with _onnxruntime() as (onnxruntime, options):
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            # An exhaustive search would run again for every new length.
            cuda = {"device_id": str(device.index), "cudnn_conv_algo_search": "HEURISTIC"}
            if stream:
                cuda["user_compute_stream"] = str(stream)
            providers.insert(0, ("CUDAExecutionProvider", cuda))
        return onnxruntime.InferenceSession(str(path), options, providers=providers)


def open_program(program: Program) -> Session:
    """It keeps a repacked copy of the weights, and any number of threads may call it."""
    trim_heap()  # the copy is the peak of a load, so what earlier steps left goes first
    with _onnxruntime() as (onnxruntime, options):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # it comes fused
        options.intra_op_num_threads = max(options.intra_op_num_threads + 1 - program.callers, 1)
        options.enable_mem_pattern = False  # which would keep a plan for every new length
        weights = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, program.weights.values())]
        options.add_external_initializers([*program.weights], weights)
        session = onnxruntime.InferenceSession(program.model, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None)


def onnxruntime_setup() -> tuple[str, ...]:
    """What decides which kernels a program runs on."""
    with _onnxruntime() as (onnxruntime, _):
        return (
            onnxruntime.__version__,
            platform.machine(),
            torch.backends.cpu.get_cpu_capability(),
            str(torch.cpu._is_vnni_supported()),
        )


@contextmanager
def _onnxruntime() -> Iterator[tuple[Any, Any]]:
    """The module, and a session's options."""
    # The variable is read on import, and the switch below comes too late for the first event.
    with environment_defaults({"ORT_DISABLE_TELEMETRY": "1"}):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads fight PyTorch's
        yield onnxruntime, options


class OnnxExecutor:
    """Runs an exported graph in PyTorch's own memory."""

    def __init__(self, file: Path, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._session = open_session(file, device, stream=stream_handle(device))
        if device.type != "cpu" and "CUDAExecutionProvider" not in self._session.get_providers():
            raise EngineError(f"onnxruntime cannot use {device}; `cosyvoice doctor` may tell why")

    def bind(self, sizes: Sizes) -> Call:
        tensors, binding = allocate(self._graph, sizes, self._device), self._session.io_binding()
        for name, tensor in tensors.items():
            attach = binding.bind_output if name in self._graph.outputs else binding.bind_input
            place = self._device.type, self._device.index or 0
            attach(name, *place, _NUMPY_TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())
        return Call(tensors, lambda: self._session.run_with_iobinding(binding))


def export(graph: Graph, path: Path) -> None:
    """`graph` is on the CPU. Its types decide the file's, and with that a TensorRT engine's precision."""
    sizes = _EXAMPLE_SIZES[: len(graph.smallest)]
    ports, others = input_ports(graph, sizes), input_ports(graph, tuple(size + 2 for size in sizes))
    varying = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(port.shape) if size != others[name].shape[axis]}
        for name, port in ports.items()
    ]
    with _quiet(), environment_defaults({"TORCHINDUCTOR_CACHE_DIR": None}):
        program = torch.onnx.export(
            graph.function(portable=True).eval(),
            tuple(torch.ones(port.shape, dtype=port.dtype) for port in ports.values()),
            input_names=list(ports),
            output_names=list(graph.outputs),
            dynamic_shapes=varying,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    path.write_bytes(program.model_proto.SerializeToString())


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of optional packages and of its own deprecations, none of which a user can act on."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ["torch.onnx", "onnxscript"])}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
