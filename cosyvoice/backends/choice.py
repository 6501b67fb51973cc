"""Choosing what runs the flow and the vocoder, checking it, and falling back."""

import logging
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cosyvoice._threads import aside
from cosyvoice.backends import tensorrt_executor
from cosyvoice.backends.export import export
from cosyvoice.backends.kernels import Kernels, Networks, make_kernels
from cosyvoice.backends.onnx_executor import OnnxExecutor
from cosyvoice.backends.parity import probe, require_parity
from cosyvoice.backends.tensorrt_executor import TensorRtEngine, TensorRtExecutor
from cosyvoice.backends.torch_executor import BucketExecutor, DirectExecutor, Function
from cosyvoice.checkpoint.derived import DerivedFiles, file_identity
from cosyvoice.checkpoint.folder import ModelFolder
from cosyvoice.engine.loading import cast_networks, place_networks, read_networks
from cosyvoice.engine.options import Options
from cosyvoice.engine.stages import StageClock
from cosyvoice.engine.workers import Pool
from cosyvoice.errors import CosyVoiceWarning, EngineError
from cosyvoice.models.common.graphs import Signature, Step, body_signature, step_signature
from cosyvoice.models.common.token2wav import warm_up

OpenKernels = Callable[[], Kernels]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str
    parity_db: float | None  # None when it is float32 PyTorch itself
    networks: Networks
    pool: Pool


def start_backend(folder: ModelFolder, options: Options, cache: DerivedFiles, clock: StageClock) -> Backend:
    networks = aside(lambda: read_networks(folder, options))
    plain = options.device.type == "cpu" and options.flow_backend in (None, "torch")
    exact = plain and not (options.quantize or options.torch_compile or options.prefer_tensorrt or options.fp16)
    expected = None if exact else aside(lambda: probe(make_kernels(networks)))
    builder = _Builder(folder, options, cache, clock, aside(lambda: place_networks(networks, options)))
    reason = "asked for" if options.flow_backend or options.prefer_tensorrt else f"the default on {options.device.type}"
    *preferred, last = builder.candidates()
    for name, prepare in preferred:
        try:
            return builder.start(name, prepare, reason, expected)
        except EngineError as error:
            reason = str(error)
            warnings.warn(f"{error} Falling back to PyTorch.", CosyVoiceWarning, stacklevel=2)
    return builder.start(*last, reason, expected)


@dataclass(frozen=True)
class _Builder:
    folder: ModelFolder
    options: Options
    cache: DerivedFiles
    clock: StageClock
    networks: Networks

    def candidates(self) -> list[tuple[str, Callable[[], OpenKernels]]]:
        """In order of preference. A back end that was named has no fall-back."""
        options, named = self.options, self.options.flow_backend
        found: list[tuple[str, Callable[[], OpenKernels]]] = []
        if named == "onnx":
            found.append(("onnx", self._onnx))
        if named == "tensorrt" or (options.prefer_tensorrt and not named):
            found.append(("tensorrt", self._tensorrt))
        if options.torch_compile:
            found.append(("torch, compiled", partial(self._torch_step, compiled=True)))
        if options.on_gpu:
            found.append(("torch, CUDA graphs", partial(self._torch_step, compiled=False)))
        found.append(("torch", lambda: partial(make_kernels, self.networks)))
        return found[:1] if named else found

    def start(
        self, name: str, prepare: Callable[[], OpenKernels], reason: str, expected: dict[str, Tensor] | None
    ) -> Backend:
        options, ratios = self.options, []

        def open_checked(open_kernels: OpenKernels) -> Kernels:
            kernels = open_kernels()
            if expected is not None:
                ratios.append(require_parity(probe(kernels), expected, options.least_parity_db))
            if options.on_gpu:
                warm_up(kernels)
            return kernels

        try:
            with torch.cuda.device(options.device) if options.on_gpu else nullcontext():
                pool = Pool(
                    partial(open_checked, prepare()),
                    options.device,
                    options.workers,
                    options.max_batch_frames,
                    options.stall_timeout_s,
                    self.clock,
                )
        except Exception as error:
            raise EngineError(f"The {name} back end cannot be used: {str(error).rstrip('.')}.") from error
        logger.info("The flow and vocoder run on %s (%s).", name, reason)
        return Backend(name, reason, min(ratios, default=None), self.networks, pool)

    def _torch_step(self, compiled: bool) -> OpenKernels:
        networks, device = self.networks, self.options.device
        signature = step_signature(networks.flow, networks.layout)
        step: Function = Step(networks.flow.estimator, networks.layout.compact, portable=False)
        if compiled:
            step = torch.compile(step, dynamic=True)
        if self.options.on_gpu:
            chunk_frames = networks.flow.config.chunk_frames
            return lambda: make_kernels(networks, BucketExecutor(step, signature, device, chunk_frames))
        return lambda: make_kernels(networks, DirectExecutor(step, signature, device))

    def _onnx(self) -> OpenKernels:
        graphs, device = self._graphs(), self.options.device
        return lambda: make_kernels(self.networks, *(OnnxExecutor(*graph, device) for graph in graphs))

    def _tensorrt(self) -> OpenKernels:
        device = self.options.device
        trt = tensorrt_executor.load_tensorrt(device)
        engines = [TensorRtEngine(trt, *graph, device, self.cache) for graph in self._graphs()]
        return lambda: make_kernels(self.networks, *map(TensorRtExecutor, engines))

    def _graphs(self) -> list[tuple[Path, Signature]]:
        folder, options = self.folder, self.options
        step, body = step_signature(self.networks.flow, self.networks.layout), body_signature(folder.config.vocoder)

        def write(signature: Signature, path: Path) -> None:
            logger.info("Exporting the %s to ONNX, once.", signature.name)
            fresh = cast_networks(read_networks(folder, options), options)  # on the CPU, and not repacked
            estimator = Step(fresh.flow.estimator, options.compact_state, portable=True)
            export(estimator if signature is step else fresh.vocoder.body, signature, path)

        keys = [
            (step, [file_identity(folder.flow), folder.config.flow, options.compact_state]),
            (body, [file_identity(folder.vocoder), folder.config.vocoder]),
        ]
        return [
            (
                aside(partial(self.cache.get, signature.name, [*key, options.flow_dtype], partial(write, signature))),
                signature,
            )
            for signature, key in keys
        ]
