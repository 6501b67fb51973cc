"""How an engine is set up, checked once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from cosyvoice.errors import InputError
from cosyvoice.runners import RunnerOptions

BACKENDS = ("torch", "eager", "onnx", "tensorrt")


@dataclass(frozen=True)
class Options(RunnerOptions):
    """`CosyVoice2`'s constructor documents these."""

    use_vllm: bool
    vllm_options: Mapping[str, Any]
    gpu_memory_utilization: float | None
    workers: int
    first_chunk_ms: float
    trim_prompt: bool
    state_memory_mb: float | None
    max_requests: int | None
    stall_timeout_s: float

    def __post_init__(self) -> None:
        require_number("flow_steps", self.flow_steps, 1, 100, whole=True)
        require_number("trt_concurrent", self.workers, 1, 64, whole=True)
        if self.max_requests is not None:
            require_number("max_requests", self.max_requests, 1, whole=True)
        require_number("first_chunk_ms", self.first_chunk_ms, 0, 10_000)
        require_number("stall_timeout_s", self.stall_timeout_s, 0.01, 1e6)
        if self.state_memory_mb is not None:
            require_number("state_memory_mb", self.state_memory_mb, 0)
        if self.gpu_memory_utilization is not None:
            require_number("gpu_memory_utilization", self.gpu_memory_utilization, 0.001, 1)
        if self.flow_backend not in (None, *BACKENDS):
            raise InputError(f"flow_backend must be one of {', '.join(BACKENDS)}, not {self.flow_backend!r}.")
        if self.quantize not in (None, "int8"):
            raise InputError(f"quantize must be 'int8' or None, not {self.quantize!r}.")
        if self.quantize and self.device.type != "cpu":
            raise InputError("quantize='int8' is for the CPU. A GPU uses 16 bits by default.")
        if self.quantize and (self.flow_backend == "onnx" or self.lm_dtype != torch.float32):
            raise InputError("quantize='int8' goes with neither flow_backend='onnx' nor lm_dtype.")
        if not isinstance(self.vllm_options, Mapping) or not all(isinstance(key, str) for key in self.vllm_options):
            raise InputError(f"vllm_options must map names to values, not be {self.vllm_options!r}.")
        if self.vllm_options and not self.use_vllm:
            raise InputError("vllm_options needs use_vllm=True.")


def require_number(name: str, value: Any, lowest: float, highest: float = math.inf, *, whole: bool = False) -> None:
    kind: Any = Integral if whole else Real
    if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value <= highest or value == math.inf:
        bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}.")
