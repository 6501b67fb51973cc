"""Opening onnxruntime's sessions: silent, with telemetry off, and on the device that was asked for."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cosyvoice._environment import environment_defaults
from cosyvoice.errors import EngineError
from cosyvoice.runners.device import trim_heap
from cosyvoice.runners.onnx_writer import Program, Session

# Before 1.29, this one makes AveragePool count the padding in a last, short window, as CAM++ has.
_WRONG_OPTIMIZERS = ["Pad_Fusion"]
_CUDA = "CUDAExecutionProvider"


def open_session(path: Path, device: torch.device, *, stream: int = 0) -> Any:
    """Raises EngineError if a CUDA device cannot be used. By itself, onnxruntime would print and take the CPU."""
    with _onnxruntime() as (onnxruntime, options):
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda":
            if _CUDA not in onnxruntime.get_available_providers():
                raise EngineError("this build of onnxruntime has no CUDA provider")
            # An exhaustive search would run again for every new length.
            cuda = {"device_id": str(device.index), "cudnn_conv_algo_search": "HEURISTIC"}
            if stream:
                cuda["user_compute_stream"] = str(stream)
            providers.insert(0, (_CUDA, cuda))
        session = onnxruntime.InferenceSession(
            str(path), options, providers=providers, disabled_optimizers=_WRONG_OPTIMIZERS, enable_fallback=False
        )
    if device.type == "cuda" and _CUDA not in session.get_providers():
        raise EngineError(f"onnxruntime cannot start its CUDA provider on {device}")
    return session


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
