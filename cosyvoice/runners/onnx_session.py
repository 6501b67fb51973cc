"""Opening onnxruntime's sessions: silent, with telemetry off, and on the device that was asked for."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cosyvoice._environment import environment_defaults
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.errors import EngineError
from cosyvoice.runners.device import keep_freed_buffers, trim_heap
from cosyvoice.runners.onnx_writer import Program, Session

# Before 1.29, this one makes AveragePool count the padding in a last, short window, as CAM++ has.
_WRONG_OPTIMIZERS = ["Pad_Fusion"]
_CUDA = "CUDAExecutionProvider"
KeptProgram = Callable[[nn.Module, Callable[[], Program]], Program]  # `kept_program`, with its key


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


def open_program(program: Program, callers: int = 1) -> Session:
    """It keeps a repacked copy of the weights. Any thread may call it, and `callers` will do so at once."""
    trim_heap()  # the copy is the peak of a load, so what earlier steps left goes first
    with _onnxruntime() as (onnxruntime, options):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # it comes fused
        options.intra_op_num_threads = max(options.intra_op_num_threads + 1 - callers, 1)
        options.enable_mem_pattern = False  # which would keep a plan for every new length
        if callers > 1:  # an arena would hand each the buffers that another has just freed, in that one's core's cache
            options.enable_cpu_mem_arena = False
            keep_freed_buffers()
        weights = [weight.numpy() for weight in program.weights.values()]
        options.add_external_initializers_from_files_in_memory([*program.weights], weights, [w.nbytes for w in weights])
        # Float32 is repacked on every processor, so it needs no copy before that. Other types may be used as they are.
        if all(weight.dtype == np.float32 for weight in weights):
            options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
        session = onnxruntime.InferenceSession(program.model, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None)


def kept_program(
    derived: DerivedFiles, key: Sequence[object], network: nn.Module, write: Callable[[], Program]
) -> Program:
    """What `write` makes of `network`, from the cache after the first load. Unchanged weights are stored by name."""
    unchanged, write = dict(network.named_buffers()), cache(write)

    def save(path: Path) -> None:
        names, program = {id(tensor): name for name, tensor in unchanged.items()}, write()
        weights = {name: names.get(id(weight), weight) for name, weight in program.weights.items()}
        with path.open("wb") as file:  # given a path, torch reports a full disk as a RuntimeError
            torch.save((torch.frombuffer(bytearray(program.model), dtype=torch.uint8), weights), file)

    try:
        model, weights = torch.load(derived.get("program", key, save), weights_only=True, mmap=True)
    except OSError:  # a full cache costs only the reuse
        return write()
    return Program(model.numpy().tobytes(), {name: unchanged.get(one, one) for name, one in weights.items()})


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
