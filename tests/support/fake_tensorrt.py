"""A stand-in for `tensorrt` that runs the ONNX graph on onnxruntime and enforces TensorRT's documented rules.

Rules that TensorRT reports through False or None are reported that way; breaking one that it leaves undefined is an
assertion. Every use is noted in `uses`, to be compared with the real bindings.
"""

import ctypes
import enum
import math
import pickle
import threading
from collections import Counter

import numpy as np
import onnx


class FakeTensorRt:
    def __init__(self, version):
        self.__version__ = version
        self.uses = set()  # (class, attribute, the arguments' type names, or "set")
        self.counts = Counter()
        self.failures = Counter()  # how many of a method's next calls fail
        self.distort = lambda outputs: outputs
        self.contexts = []
        typed = {"STRONGLY_TYPED": 1, "EXPLICIT_BATCH": 0} if version.startswith("10.") else {"STRONGLY_TYPED": 0}
        self.NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", typed)
        self.MemoryPoolType = enum.Enum("MemoryPoolType", ["WORKSPACE"])
        self.ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", ["USER_MANAGED"])
        for kind in (Logger, Builder, OnnxParser, Runtime):
            setattr(self, kind.__name__, type(kind.__name__, (kind,), {"trt": self}))

    def fails(self, method):
        self.failures[method] -= (failing := self.failures[method] > 0)
        return failing


def api(method):
    def noted(self, *arguments):
        types = tuple(type(argument).__name__ for argument in arguments)
        self.trt.uses.add((type(self).__name__, method.__name__, types))
        self.trt.counts[method.__name__] += 1
        return method(self, *arguments)

    return noted


class Part:
    def __init__(self, trt):
        self.trt = trt


class Logger:
    Severity = enum.Enum("Severity", ["ERROR"])

    @api
    def __init__(self, severity):
        pass


class INetworkDefinition(Part):
    model = None


class Builder:
    @api
    def __init__(self, logger):
        pass

    @api
    def create_network(self, flags):
        assert flags == 1 << self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition(self.trt)

    @api
    def create_builder_config(self):
        return IBuilderConfig(self.trt)

    @api
    def create_optimization_profile(self):
        return IOptimizationProfile(self.trt)

    @api
    def build_serialized_network(self, network, config):
        inputs = onnx.load_from_string(network.model).graph.input
        for profile in config.profiles:
            named = {}  # axes of one name must have the same bounds
            for port in inputs:
                for axis, bounds in zip(
                    port.type.tensor_type.shape.dim, zip(*profile[port.name], strict=True), strict=True
                ):
                    fixed = (axis.dim_value,) * 3
                    if bounds != (named.setdefault(axis.dim_param, bounds) if axis.dim_param else fixed):
                        return None
        return (
            None
            if self.trt.fails("build_serialized_network")
            else memoryview(pickle.dumps((network.model, config.profiles)))
        )


class IBuilderConfig(Part):
    def __init__(self, trt):
        vars(self).update(trt=trt, profiles=[])

    def __setattr__(self, name, value):
        self.trt.uses.add((type(self).__name__, name, "set"))

    @api
    def set_memory_pool_limit(self, pool, size):
        pass

    @api
    def add_optimization_profile(self, profile):
        self.profiles.append(profile.shapes)
        return len(self.profiles) - 1


class IOptimizationProfile(Part):
    def __init__(self, trt):
        self.trt, self.shapes = trt, {}

    @api
    def set_shape(self, name, smallest, typical, largest):
        assert all(0 <= low <= middle <= high for low, middle, high in zip(smallest, typical, largest, strict=True))
        self.shapes[name] = smallest, typical, largest


class OnnxParser:
    num_errors = 1

    @api
    def __init__(self, network, logger):
        self.network = network

    @api
    def parse(self, model):
        self.network.model = model
        return not self.trt.fails("parse")

    @api
    def get_error(self, index):
        return "an operator is not supported"


class Runtime:
    @api
    def __init__(self, logger):
        pass

    @api
    def deserialize_cuda_engine(self, plan):
        return None if self.trt.fails("deserialize_cuda_engine") else ICudaEngine(self.trt, *pickle.loads(plan))


class ICudaEngine(Part):
    device_memory_size_v2 = 1024

    def __init__(self, trt, model, profiles):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.trt, self.profiles = trt, profiles
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    @api
    def create_execution_context(self, strategy):
        return None if self.trt.fails("create_execution_context") else IExecutionContext(self)


class IExecutionContext(Part):
    def __init__(self, engine):
        self.trt, self.engine, self.profile = engine.trt, engine, engine.profiles[0]
        self.shapes, self.addresses, self.threads, self.has_memory = {}, {}, set(), False
        self.types = {port.name: port.type for port in [*engine.session.get_inputs(), *engine.session.get_outputs()]}
        self.trt.contexts.append(self)

    @api
    def set_optimization_profile_async(self, index, stream):
        self.profile, self.shapes = self.engine.profiles[index], {}
        return True

    @api
    def set_device_memory(self, address, size):
        self.has_memory = address % 256 == 0 and size >= self.engine.device_memory_size_v2

    @api
    def set_input_shape(self, name, shape):
        assert not self.threads, "a context that a CUDA graph may hold must not change"
        smallest, _, largest = self.profile[name]
        self.shapes[name] = shape
        return all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True))

    @api
    def get_tensor_shape(self, name):
        if self.shapes.keys() != self.profile.keys():
            return (-1,)
        sizes = {}
        for port in self.engine.session.get_inputs():
            sizes.update(zip(port.shape, self.shapes[port.name], strict=True))
        [port] = [port for port in self.engine.session.get_outputs() if port.name == name]
        return tuple(eval(axis, {}, sizes) if isinstance(axis, str) else axis for axis in port.shape)

    @api
    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return name in self.types and address > 0 and address % 256 == 0

    @api
    def execute_async_v3(self, stream):
        self.threads.add(threading.get_ident())
        assert len(self.threads) == 1, "a context belongs to one thread"
        assert len(set(self.addresses.values())) == len(self.addresses), "tensors may not share memory"
        if not self.has_memory or self.addresses.keys() != self.types.keys() or self.trt.fails("execute_async_v3"):
            return False
        session = self.engine.session
        outputs = session.run(None, {name: self._memory(name, shape) for name, shape in self.shapes.items()})
        for port, output in zip(session.get_outputs(), self.trt.distort(outputs), strict=True):
            self._memory(port.name, output.shape)[...] = output
        return True

    def _memory(self, name, shape):
        dtype = np.dtype({"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(int64)": "i8"}[self.types[name]])
        raw = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(self.addresses[name])
        return np.frombuffer(raw, dtype).reshape(shape)
