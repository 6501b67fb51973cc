"""Building an exported graph with TensorRT 10 or 11, and running it.

TensorRT reports most failures by returning False or None, so every result is checked.
"""

import logging
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from cosyvoice.backends.device import describe, stream_handle
from cosyvoice.backends.tensors import allocate, fits, input_ports
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.errors import EngineError
from cosyvoice.models.base import Call, Graph, Sizes

T = TypeVar("T")
_WORKSPACE_BYTES = 1 << 30  # the default is the whole card

logger = logging.getLogger(__name__)


def load_tensorrt(device: torch.device) -> Any:
    if device.type != "cuda":
        raise EngineError("it needs a CUDA GPU, and none is in use")
    try:
        import tensorrt
    except ImportError as error:
        raise EngineError(f"it cannot be imported ({error}); install this package's gpu extra") from error
    return tensorrt


class TensorRtEngine:
    """Shared by all workers; each has a context of its own."""

    def __init__(self, trt: Any, file: Path, graph: Graph, device: torch.device, cache: DerivedFiles) -> None:
        self.graph, self.device = graph, device
        self._runtime = trt.Runtime(_trt_logger(trt))
        key = [file.name, trt.__version__, describe(device)]  # the file's name is the digest of its own key
        for _ in range(2):  # a stored plan can be refused, after a driver upgrade for one
            plan = cache.get(f"{graph.name}-plan", key, lambda path: _build(trt, file, graph, path))
            self.engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
            if self.engine is not None:
                return
            plan.unlink(missing_ok=True)
        raise EngineError(f"TensorRT could not load the {graph.name} plan that it had just built")


class TensorRtExecutor:
    """Made and used on one worker's thread. It shares that worker's CUDA stream with PyTorch, which orders the two."""

    def __init__(self, shared: TensorRtEngine) -> None:
        self._shared = shared
        self._context = _checked(shared.engine.create_execution_context(), "create an execution context")
        self._stream = stream_handle(shared.device)
        self._profile = 0

    def bind(self, sizes: Sizes) -> Call | None:
        graph = self._shared.graph
        profiles = [index for index, bound in enumerate(graph.largest) if fits(sizes, bound)]
        if not profiles:
            return None
        profile = self._profile if self._profile in profiles else profiles[0]  # a switch slows the next call
        tensors = allocate(graph, sizes, self._shared.device)
        return Call(sizes, tensors, lambda: self._run(profile, tensors))

    def _run(self, profile: int, tensors: dict[str, torch.Tensor]) -> None:
        context, outputs = self._context, self._shared.graph.outputs
        if profile != self._profile:
            _checked(context.set_optimization_profile_async(profile, self._stream), f"select profile {profile}")
            self._profile = profile
        for name, tensor in tensors.items():  # inputs come first, so the outputs' shapes are known by their turn
            shape = tuple(tensor.shape)
            if name not in outputs:
                _checked(context.set_input_shape(name, shape), f"give {name} the shape {shape}")
            else:
                _checked(tuple(context.get_tensor_shape(name)) == shape, f"agree that {name} has the shape {shape}")
            _checked(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        _checked(context.execute_async_v3(self._stream), "execute")


def _build(trt: Any, file: Path, graph: Graph, path: Path) -> None:
    logger.info("Building the %s with TensorRT %s. This takes minutes, once.", graph.name, trt.__version__)
    builder = trt.Builder(_trt_logger(trt))
    # The only way to choose precision that 10 and 11 share. The flag's value differs between them.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = _checked(builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, _trt_logger(trt))
    if not parser.parse(file.read_bytes()):
        problems = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EngineError(f"TensorRT could not parse the {graph.name}: {problems}")
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    config.max_aux_streams = 0  # each would take scratch memory of its own
    for largest in graph.largest:
        profile = builder.create_optimization_profile()
        bounds = [input_ports(graph, sizes) for sizes in (graph.smallest, graph.typical, largest)]
        for name in bounds[0]:
            profile.set_shape(name, *(ports[name].shape for ports in bounds))
        _checked(config.add_optimization_profile(profile) >= 0, "accept an optimisation profile")
    plan = _checked(builder.build_serialized_network(network, config), f"build the {graph.name}")
    path.write_bytes(bytes(plan))


@cache
def _trt_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return trt.Logger(trt.Logger.Severity.ERROR)


def _checked(result: T | None, action: str) -> T:
    if result is None or result is False:
        raise EngineError(f"TensorRT could not {action}; its log is on stderr")
    return result
