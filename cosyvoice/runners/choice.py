"""Choosing what runs a model's graphs, checking it against float32 PyTorch, and falling back."""

import importlib.metadata
import importlib.util
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from cosyvoice._concurrency import run_in_thread
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.errors import CosyVoiceWarning, EngineError
from cosyvoice.models.base import Executor, Family, Graph, Runtime, Token2Wav
from cosyvoice.models.common.onnx_writer import Session
from cosyvoice.models.common.ops import Ops
from cosyvoice.models.common.paged_cache import PagedCache
from cosyvoice.models.layers import cast_matmuls
from cosyvoice.runners import tensorrt
from cosyvoice.runners.cuda_graphs import CudaGraphs
from cosyvoice.runners.device import card_batch, finish_work, trim_heap
from cosyvoice.runners.onnx_session import OnnxExecutor, export, onnxruntime_setup, open_program
from cosyvoice.runners.parity import probe, require_parity
from cosyvoice.runners.precision import has_bfloat16, pack_matmuls, quantize_matmuls

T = TypeVar("T")
OpenRuntime = Callable[[], Runtime]  # called on each worker's own thread and stream
_OpenExecutor = Callable[[], Executor]

_CPU = Runtime(torch.device("cpu"))

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackendOptions:
    device: torch.device
    fp16: bool | None
    flow_backend: str | None
    prefer_tensorrt: bool
    quantize: str | None
    flow_steps: int
    compact_state: bool | None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def max_chunks(self) -> int:
        """In a padded batch; 0 where shapes cost nothing, so that none is padded or captured."""
        return card_batch(self.device) if self.on_gpu else 0

    @property
    def is_plain_cpu(self) -> bool:
        return self.device.type == "cpu" and not self.max_chunks

    @property
    def flow_dtype(self) -> torch.dtype:
        return torch.float16 if self.fp16 else torch.float32

    @property
    def least_parity_db(self) -> float:
        """How closely a back end must agree with float32 PyTorch. GPUs round float32 convolutions to TF32."""
        return 15 if self.quantize else 25 if self.fp16 or self.device.type != "cpu" else 60


class _Mode(NamedTuple):
    triton: bool = False
    captured: bool = False


class _Candidate(NamedTuple):
    name: str
    prepare: Callable[[Graph], _OpenExecutor | None]
    modes: Sequence[_Mode]  # the fastest first


class Backend:
    """A model's flow and vocoder on their device, and what runs their graphs there."""

    def __init__(self, family: Family, options: BackendOptions, derived: DerivedFiles) -> None:
        self._family, self._options, self._derived = family, options, derived
        self.name = "not started"
        self._reason = "asked for"
        if not (options.flow_backend or options.prefer_tensorrt):
            self._reason = f"the default on {options.device.type}"
        self._parity_db: list[float] = []
        self._checked_db: list[float] = []  # of the programs, which all workers share
        self._runtimes: list[Runtime] = []
        self.token2wav = run_in_thread(self._read)
        self._sessions: dict[str, Session] = {}
        is_changed = options.prefer_tensorrt or options.fp16
        is_plain = options.is_plain_cpu and options.flow_backend in (None, "torch", "eager") and not is_changed
        if is_plain and not options.flow_backend:
            self._try_programs()
        is_checked = self._sessions or (is_plain and not options.quantize)
        self._expected = None if is_checked else run_in_thread(partial(probe, self.token2wav, _CPU))
        run_in_thread(self._place)
        trim_heap()  # before the LM is read

    def describe(self) -> str:
        parity = f"passed at {min(self._parity_db):.0f} dB" if self._parity_db else "it is the standard"
        return f"{self.name} ({self._reason}), {self._options.flow_dtype}; parity: {parity}"

    def start(self, start_workers: Callable[[OpenRuntime], T]) -> T:
        """Call `start_workers` for each candidate in turn, until one passes its checks."""
        attempts = [partial(self._start, candidate, start_workers) for candidate in self._candidates()]
        with self._on_device():
            return self._first_that_works(attempts, "PyTorch")

    def warm_up(self, cache: PagedCache) -> None:
        """Before any request. It comes after the checks, whose largest batch has shown how much is left for `cache`."""

        def run_all() -> None:
            with torch.inference_mode(), self._on_device():
                for runtime in self._runtimes:
                    self.token2wav.warm_up(runtime, cache)
                finish_work(self._options.device)

        if self._options.on_gpu:
            try:
                run_in_thread(run_all)
            except RuntimeError as error:
                warnings.warn(
                    f"The warm-up failed ({error}). Try a lower state_memory_mb.", CosyVoiceWarning, stacklevel=2
                )

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._options.device) if self._options.on_gpu else nullcontext()

    def _first_that_works(self, attempts: Sequence[Callable[[], T]], fallback: str) -> T:
        for attempt in attempts[:-1]:
            try:
                return attempt()
            except EngineError as error:
                self._reason = str(error)
                warnings.warn(f"{error} Falling back to {fallback}.", CosyVoiceWarning, stacklevel=3)
        return attempts[-1]()

    def _read(self) -> Token2Wav:
        family, options = self._family, self._options
        compact = options.on_gpu and family.compact_on_gpu if options.compact_state is None else options.compact_state
        return family.token2wav(options.flow_steps, compact)

    def _try_programs(self) -> None:
        try:
            self._sessions = run_in_thread(self._open_programs)
        except Exception as error:
            self._reason = str(_unusable("onnxruntime", error))
            warnings.warn(f"{self._reason} Falling back to PyTorch.", CosyVoiceWarning, stacklevel=3)
            self._checked_db, self.token2wav = [], run_in_thread(self._read)

    def _open_programs(self) -> dict[str, Session]:
        """Each takes any sizes, so PyTorch's copy of its weights is dropped."""
        sessions, int8 = {}, bool(self._options.quantize)
        for graph in self.token2wav.graphs:
            if program := graph.program(int8):
                graph.network.to("meta")
                sessions[graph.name] = session = open_program(program)
                key = [*graph.key, int8, self._options.flow_steps, *onnxruntime_setup()]
                verdict = self._derived.get("program-check", key, partial(self._judge_program, graph, session))
                self._checked_db.append(float(verdict.read_text()))
        return sessions

    @torch.inference_mode()
    def _judge_program(self, graph: Graph, session: Session, verdict: Path) -> None:
        trim_heap()
        expected = self._fresh(graph).probe(_CPU)
        if self._options.quantize:  # whose rounding alone could fail them
            expected = expected._replace(effects={})
        actual = graph.probe(replace(_CPU, sessions={graph.name: session}))
        verdict.write_text(str(require_parity(actual, expected, self._options.least_parity_db)))

    def _fresh(self, graph: Graph) -> Graph:
        """The same in float32 on the CPU, and not repacked."""
        return next(one for one in self._read().graphs if one.name == graph.name)

    def _place(self) -> None:
        """Cast, move to the device and, on a CPU, repack."""
        options, token2wav = self._options, self.token2wav
        for graph in (graph for graph in token2wav.graphs if graph.name not in self._sessions):
            graph.cast(options.flow_dtype)
            for part in graph.int8_parts() if options.quantize else ():
                quantize_matmuls(part)
            for part in graph.bfloat16_parts() if options.quantize and has_bfloat16() else ():
                cast_matmuls(part, torch.bfloat16)
        if options.device.type == "cpu":
            is_traced = options.flow_backend == "onnx"
            elsewhere = [graph.network for graph in token2wav.graphs if is_traced or graph.name in self._sessions]
            pack_matmuls(token2wav.network, elsewhere)
        else:
            token2wav.network.to(options.device)
            finish_work(options.device)  # workers read these on other streams

    def _candidates(self) -> list[_Candidate]:
        """In order of preference. A back end that was named has no other behind it."""
        options, named = self._options, self._options.flow_backend
        modes = [_Mode(captured=True), _Mode()] if options.max_chunks and named != "eager" else [_Mode()]
        found = []
        if named == "onnx":
            found.append(_Candidate("onnx", self._onnx, [_Mode()]))
        if named == "tensorrt" or (options.prefer_tensorrt and not named):
            found.append(_Candidate("tensorrt", self._tensorrt, modes))
        fused = [_Mode(triton=True, captured=True)] if modes[0].captured and importlib.util.find_spec("triton") else []
        found.append(
            _Candidate("torch and onnxruntime" if self._sessions else "torch", lambda graph: None, fused + modes)
        )
        return found[:1] if named else found

    def _start(self, candidate: _Candidate, start_workers: Callable[[OpenRuntime], T]) -> T:
        def attempt(mode: _Mode) -> T:
            name = ", ".join([candidate.name, *["Triton"] * mode.triton, *["CUDA graphs"] * mode.captured])
            self._parity_db, self._runtimes = [*self._checked_db], []
            try:
                workers = start_workers(partial(self._open_checked, openers, mode))
            except Exception as error:
                raise _unusable(name, error) from error
            self.name = name
            logger.info("The flow and vocoder run on %s (%s).", name, self._reason)
            return workers

        try:
            openers = {graph.name: opener for graph in self.token2wav.graphs if (opener := candidate.prepare(graph))}
        except Exception as error:
            raise _unusable(candidate.name, error) from error
        return self._first_that_works([partial(attempt, mode) for mode in candidate.modes], "a plainer form of it")

    def _open_checked(self, openers: dict[str, _OpenExecutor], mode: _Mode) -> Runtime:
        options, ops = self._options, Ops()
        if mode.triton:
            from cosyvoice.runners.triton import TritonOps

            ops = TritonOps()
        executors = {name: open_executor() for name, open_executor in openers.items()}
        limits = [graph.profile_chunks for graph in self.token2wav.graphs if graph.name in executors]
        graphs = CudaGraphs(options.device) if mode.captured else None
        runtime = Runtime(options.device, executors, ops, min([options.max_chunks, *limits]), graphs, self._sessions)
        if self._expected is not None:
            # Plain PyTorch is the code that the expected effects came from, so there only rounding could fail them.
            expected = self._expected if executors or any(mode) else self._expected._replace(effects={})
            self._parity_db.append(require_parity(probe(self.token2wav, runtime), expected, options.least_parity_db))
        if graphs:
            graphs.is_trusted = True
        self._runtimes.append(runtime)
        return runtime

    def _onnx(self, graph: Graph) -> _OpenExecutor:
        return partial(OnnxExecutor, self._exported(graph), graph, self._options.device)

    def _tensorrt(self, graph: Graph) -> _OpenExecutor:
        device = self._options.device
        is_named = self._options.flow_backend is not None
        trt = tensorrt.load_tensorrt(device)
        engine = tensorrt.TensorRtEngine(trt, self._exported(graph), graph, device, self._derived, retry=is_named)
        return partial(tensorrt.TensorRtExecutor, engine)

    def _exported(self, graph: Graph) -> Path:
        dtype = self._options.flow_dtype

        def write(path: Path) -> None:
            logger.info("Exporting the %s to ONNX, once.", graph.name)
            fresh = self._fresh(graph)
            fresh.cast(dtype)
            export(fresh, path)

        key = [*graph.key, dtype, *map(importlib.metadata.version, ("onnx", "onnxscript"))]
        return run_in_thread(partial(self._derived.get, graph.name, key, write))


def _unusable(name: str, error: Exception) -> EngineError:
    return EngineError(f"The {name} back end cannot be used: {str(error).rstrip('.')}.")
