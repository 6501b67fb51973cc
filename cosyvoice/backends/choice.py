"""Choosing what runs a model's graphs, checking it against float32 PyTorch, and falling back."""

import importlib.metadata
import logging
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from cosyvoice._concurrency import run_in_thread
from cosyvoice.backends import tensorrt
from cosyvoice.backends.device import finish_work
from cosyvoice.backends.onnx import OnnxExecutor, export
from cosyvoice.backends.precision import pack_matmuls, quantize_matmuls
from cosyvoice.backends.pytorch import BucketExecutor, DirectExecutor, Function
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.errors import CosyVoiceWarning, EngineError
from cosyvoice.models.base import ChunkTask, Executor, Executors, Family, Graph, Token2Wav

T = TypeVar("T")
OpenExecutors = Callable[[], Executors]  # called on each worker's own thread and stream
_OpenExecutor = Callable[[], Executor]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackendOptions:
    device: torch.device
    fp16: bool
    flow_backend: str | None
    prefer_tensorrt: bool
    torch_compile: bool
    quantize: str | None
    flow_steps: int
    compact_state: bool | None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def flow_dtype(self) -> torch.dtype:
        return torch.float16 if self.fp16 else torch.float32

    @property
    def least_parity_db(self) -> float:
        """How closely a back end must agree with float32 PyTorch. GPUs round float32 matmuls to TF32."""
        return 15 if self.quantize else 25 if self.fp16 or self.device.type != "cpu" else 60


class Backend:
    """A model's flow and vocoder on their device, and what runs their graphs there."""

    def __init__(self, family: Family, options: BackendOptions, derived: DerivedFiles) -> None:
        self._family, self._options, self._derived = family, options, derived
        self.name = "not started"
        self._reason = "asked for"
        if not (options.flow_backend or options.prefer_tensorrt):
            self._reason = f"the default on {options.device.type}"
        self._parity_db: list[float] = []
        self.token2wav = run_in_thread(self._read)
        is_plain = options.device.type == "cpu" and options.flow_backend in (None, "torch")
        is_exact = is_plain and not (
            options.quantize or options.torch_compile or options.prefer_tensorrt or options.fp16
        )
        self._expected = None if is_exact else run_in_thread(lambda: probe(self.token2wav, {}))
        run_in_thread(self._place)

    def describe(self) -> str:
        parity = f"passed at {min(self._parity_db):.0f} dB" if self._parity_db else "it is the standard"
        return f"{self.name} ({self._reason}), {self._options.flow_dtype}; parity: {parity}"

    def start(self, start_workers: Callable[[OpenExecutors], T]) -> T:
        """Call `start_workers` for each candidate in turn, until one passes its checks."""
        *preferred, last = self._candidates()
        for name, prepare in preferred:
            try:
                return self._start(name, prepare, start_workers)
            except EngineError as error:
                self._reason = str(error)
                warnings.warn(f"{error} Falling back to PyTorch.", CosyVoiceWarning, stacklevel=2)
        return self._start(*last, start_workers)

    def _read(self) -> Token2Wav:
        family, options = self._family, self._options
        compact = options.on_gpu and family.compact_on_gpu if options.compact_state is None else options.compact_state
        return family.token2wav(options.flow_steps, compact)

    def _place(self) -> None:
        """Cast, move to the device and, on a CPU, repack."""
        options, token2wav = self._options, self.token2wav
        for graph in token2wav.graphs:
            graph.cast(options.flow_dtype)
            for part in graph.int8_parts() if options.quantize else ():
                quantize_matmuls(part)
        token2wav.network.to(options.device)
        finish_work(options.device)  # workers read these on other streams
        if options.device.type == "cpu":
            is_traced = options.flow_backend == "onnx" or options.torch_compile
            pack_matmuls(token2wav.network, [graph.network for graph in token2wav.graphs if is_traced])

    def _candidates(self) -> list[tuple[str, Callable[[Graph], _OpenExecutor | None]]]:
        """In order of preference. A back end that was named has no fall-back."""
        options, named = self._options, self._options.flow_backend
        found: list[tuple[str, Callable[[Graph], _OpenExecutor | None]]] = []
        if named == "onnx":
            found.append(("onnx", self._onnx))
        if named == "tensorrt" or (options.prefer_tensorrt and not named):
            found.append(("tensorrt", self._tensorrt))
        if options.torch_compile:
            found.append(("torch, compiled", partial(self._pytorch, compiled=True)))
        if options.on_gpu:
            found.append(("torch, CUDA graphs", partial(self._pytorch, compiled=False)))
        found.append(("torch", lambda graph: None))
        return found[:1] if named else found

    def _start(
        self, name: str, prepare: Callable[[Graph], _OpenExecutor | None], start_workers: Callable[[OpenExecutors], T]
    ) -> T:
        options = self._options
        self._parity_db.clear()
        try:
            with torch.cuda.device(options.device) if options.on_gpu else nullcontext():
                openers = {graph.name: opener for graph in self.token2wav.graphs if (opener := prepare(graph))}
                workers = start_workers(partial(self._open_checked, openers))
        except Exception as error:
            raise EngineError(f"The {name} back end cannot be used: {str(error).rstrip('.')}.") from error
        self.name = name
        logger.info("The flow and vocoder run on %s (%s).", name, self._reason)
        return workers

    def _open_checked(self, openers: dict[str, _OpenExecutor]) -> Executors:
        executors = {name: open_executor() for name, open_executor in openers.items()}
        if self._expected is not None:
            actual = probe(self.token2wav, executors)
            self._parity_db.append(require_parity(actual, self._expected, self._options.least_parity_db))
        if self._options.on_gpu:
            self._warm_up(executors)
        return executors

    def _warm_up(self, executors: Executors) -> None:
        """One chunk, so that the first request does not pay for loading kernels."""
        token2wav, features, chunk = self.token2wav, self._family.prompt_features, self._family.geometry.chunk
        prompt, speaker = torch.zeros(0, features.mel.bins), torch.ones(features.speaker_size)
        task = ChunkTask([0] * chunk, prompt, speaker, token2wav.blank_state(0, 1), 0, chunk, last=True)
        for _ in token2wav.step(executors, [task], cache=token2wav.new_cache(0), chunked=True):
            pass

    def _pytorch(self, graph: Graph, compiled: bool) -> _OpenExecutor | None:
        if not graph.buckets():  # its sizes are too many to capture or compile
            return None
        function: Function = graph.function(portable=False)
        kind = BucketExecutor if self._options.on_gpu else DirectExecutor
        return partial(
            kind, torch.compile(function, dynamic=True) if compiled else function, graph, self._options.device
        )

    def _onnx(self, graph: Graph) -> _OpenExecutor:
        return partial(OnnxExecutor, self._exported(graph), graph, self._options.device)

    def _tensorrt(self, graph: Graph) -> _OpenExecutor:
        device = self._options.device
        trt = tensorrt.load_tensorrt(device)
        engine = tensorrt.TensorRtEngine(trt, self._exported(graph), graph, device, self._derived)
        return partial(tensorrt.TensorRtExecutor, engine)

    def _exported(self, graph: Graph) -> Path:
        dtype = self._options.flow_dtype

        def write(path: Path) -> None:
            logger.info("Exporting the %s to ONNX, once.", graph.name)
            fresh = next(one for one in self._read().graphs if one.name == graph.name)  # on the CPU, and not repacked
            fresh.cast(dtype)
            export(fresh, path)

        key = [*graph.key, dtype, *map(importlib.metadata.version, ("onnx", "onnxscript"))]
        return run_in_thread(partial(self._derived.get, graph.name, key, write))


def probe(token2wav: Token2Wav, executors: Executors) -> dict[str, Tensor]:
    return {
        part: result for graph in token2wav.graphs for part, result in graph.probe(executors.get(graph.name)).items()
    }


def require_parity(actual: dict[str, Tensor], expected: dict[str, Tensor], least_db: float) -> float:
    """Return the worst signal-to-error ratio, in dB."""
    ratios = []
    for part, wanted in expected.items():
        ratios.append(float(20 * torch.log10(wanted.norm() / ((actual[part] - wanted).norm() + 1e-12))))
        if not ratios[-1] >= least_db:
            raise EngineError(
                f"its {part} agrees with float32 PyTorch to {ratios[-1]:.1f} dB, not the {least_db:g} required"
            )
    return min(ratios)
