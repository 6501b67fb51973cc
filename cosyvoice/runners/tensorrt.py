"""Building an exported graph with TensorRT 10 or 11, and running it.

TensorRT reports most failures by returning False or None, so every result is checked.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.errors import EngineError
from cosyvoice.runners.device import describe, stream_handle
from cosyvoice.runners.export import Call, Graph, Port, Sizes

T = TypeVar("T")
_WORKSPACE_BYTES = 4 << 30  # the default is the whole card
_FAILED = b"failed: "


def load_tensorrt(device: torch.device) -> Any:
    if device.type != "cuda":
        raise EngineError("it needs a CUDA GPU, and none is in use")
    try:
        import tensorrt
    except ImportError as error:
        raise EngineError(f"it cannot be imported ({error}); install this package's tensorrt extra") from error
    return tensorrt


class TensorRtEngine:
    """Shared by all workers."""

    def __init__(
        self, trt: Any, file: Path, graph: Graph, device: torch.device, derived: DerivedFiles, *, retry: bool
    ) -> None:
        """A build takes minutes, so one that failed is remembered, and tried again only with `retry`."""
        self.trt, self.graph, self.device = trt, graph, device
        self._runtime = trt.Runtime(_trt_logger(trt))
        key = [file.name, graph.profiles(), trt.__version__, describe(device)]  # that name is the digest of its own key

        def make(path: Path) -> None:
            nonlocal retry
            try:
                path.write_bytes(build(trt, file, graph))
            except EngineError as error:
                path.write_bytes(_FAILED + str(error).encode())
                retry = False

        for _ in range(2):  # a stored plan can be refused, after a driver upgrade for one
            path = derived.get(f"{graph.name}-plan", key, make)
            if not (plan := path.read_bytes()).startswith(_FAILED):
                self.engine = self._runtime.deserialize_cuda_engine(plan)
                if self.engine is not None:
                    return
            elif not retry:
                raise EngineError(f"{plan.removeprefix(_FAILED).decode()} (flow_backend='tensorrt' tries again)")
            path.unlink(missing_ok=True)
        raise EngineError(f"TensorRT could not load the {graph.name} plan that it had just built")


class TensorRtExecutor:
    """For one worker, whose current CUDA stream it shares with PyTorch, which orders the two.

    A CUDA graph needs a context that never changes, so each of the few padded sizes has its own. They share memory.
    """

    def __init__(self, shared: TensorRtEngine) -> None:
        self._shared, graph = shared, shared.graph
        largest = [graph.ports(profile.largest) for profile in graph.profiles()]
        self._buffers = {
            name: Port((max(math.prod(ports[name].shape) for ports in largest),), port.dtype).empty(shared.device)
            for name, port in largest[0].items()
        }
        self._scratch = Port((shared.engine.device_memory_size_v2,), torch.uint8).empty(shared.device)
        self._calls: dict[Sizes, Call | None] = {}

    def bind(self, sizes: Sizes) -> Call | None:
        if sizes not in self._calls:
            profiles = enumerate(self._shared.graph.profiles())
            index = next((index for index, profile in profiles if all(map(operator.le, sizes, profile.largest))), None)
            self._calls[sizes] = None if index is None else self._new_call(sizes, index)
        return self._calls[sizes]

    def _new_call(self, sizes: Sizes, profile: int) -> Call:
        trt, graph, device = self._shared.trt, self._shared.graph, self._shared.device
        context = self._shared.engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        _checked(context, "create an execution context")
        _checked(context.set_optimization_profile_async(profile, stream_handle(device)), f"select profile {profile}")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        tensors = {}
        for name, (shape, _) in graph.ports(sizes).items():  # inputs come first, and decide the outputs' shapes
            tensors[name] = self._buffers[name][: math.prod(shape)].view(shape)
            if name not in graph.outputs:
                _checked(context.set_input_shape(name, shape), f"give {name} the shape {shape}")
            else:
                _checked(tuple(context.get_tensor_shape(name)) == shape, f"agree that {name} has the shape {shape}")
            _checked(context.set_tensor_address(name, tensors[name].data_ptr()), f"bind {name}")
        return Call(tensors, lambda: _checked(context.execute_async_v3(stream_handle(device)), "execute"))


def build(trt: Any, file: Path, graph: Graph, configure: Callable[[Any], None] = lambda config: None) -> bytes:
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
    configure(config)
    for typical, largest in graph.profiles():
        profile = builder.create_optimization_profile()
        bounds = [graph.inputs(sizes) for sizes in (graph.smallest, typical, largest)]
        for name in bounds[0]:
            profile.set_shape(name, *(ports[name].shape for ports in bounds))
        _checked(config.add_optimization_profile(profile) >= 0, "accept an optimisation profile")
    plan = _checked(builder.build_serialized_network(network, config), f"build the {graph.name}")
    return bytes(plan)


@cache
def _trt_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return trt.Logger(trt.Logger.Severity.ERROR)


def _checked(result: T | None, action: str) -> T:
    if result is None or result is False:
        raise EngineError(f"TensorRT could not {action}; its log is on stderr")
    return result
