"""What runs the networks: PyTorch with Triton and CUDA graphs, onnxruntime on a CPU, or TensorRT.

This module chooses at load. It tries the fastest runner first, checks it, and falls back with a warning.
"""

import importlib.metadata
import importlib.util
import logging
import math
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from cosyvoice._concurrency import run_in_thread
from cosyvoice.checkpoint.derived import DerivedFiles, file_identity
from cosyvoice.errors import CosyVoiceError, CosyVoiceWarning, EngineError
from cosyvoice.models.base import Family, Token2Wav
from cosyvoice.models.cache import PagedCache
from cosyvoice.models.hift import ResBlock
from cosyvoice.models.layers import cast_matmuls
from cosyvoice.models.ops import Ops
from cosyvoice.runners import check, export, tensorrt
from cosyvoice.runners.check import Probe
from cosyvoice.runners.cuda_graphs import CudaGraphs
from cosyvoice.runners.device import card_batch, finish_work, trim_heap
from cosyvoice.runners.onnx_cpu import OnnxLm, OnnxRunner, quantize_cache, write_estimator
from cosyvoice.runners.onnx_session import kept_program, onnxruntime_setup
from cosyvoice.runners.precision import has_bfloat16, pack_matmuls
from cosyvoice.runners.torch_lm import LmRunner
from cosyvoice.runners.torch_runner import Runner

T = TypeVar("T")
OpenRunner = Callable[[], Runner]  # called on each worker's own thread and stream
_QUIET_SECONDS = 3  # of a step of the load, before a terminal is told of it

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunnerOptions:
    device: torch.device
    fp16: bool | None  # None takes it if it passes the check
    lm_dtype: torch.dtype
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
    def lm_slots(self) -> int:
        """The requests that the LM runs at once."""
        return max(self.max_chunks, 16)

    def least_db(self, dtype: torch.dtype) -> float:
        """How closely a runner must agree with float32 PyTorch. GPUs round float32 convolutions to TF32."""
        if self.quantize or dtype == torch.bfloat16:
            return 15
        return 25 if dtype == torch.float16 or self.device.type != "cpu" else 60


class _Form(NamedTuple):
    """How PyTorch's share of the work is run."""

    triton: bool = False
    captured: bool = False

    def describe(self, runner: str) -> str:
        return ", ".join([runner, *["Triton"] * self.triton, *["CUDA graphs"] * self.captured])

    def ops(self, device: torch.device, *, for_lm: bool = False) -> Ops:
        if not self.triton:
            return Ops()
        from cosyvoice.runners.triton import Card, TritonOps

        return TritonOps(Card.of(device), for_lm=for_lm)


def _forms(options: RunnerOptions) -> list[_Form]:
    """The fastest first."""
    if not options.max_chunks or options.flow_backend == "eager":
        return [_Form()]
    return [*[_Form(triton=True, captured=True)] * has_triton(), _Form(captured=True), _Form()]


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@contextmanager
def announced(work: str) -> Iterator[None]:
    """Log a step of the load, and if it takes long, say on a terminal what is going on."""
    logger.info("%s.", work)
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(f"cosyvoice: {work}...", file=sys.stderr, flush=True))
    if sys.stderr is not None and sys.stderr.isatty() and not logger.isEnabledFor(logging.INFO):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _first_that_works(attempts: Sequence[tuple[str, Callable[[], T]]], reasons: list[str]) -> T:
    """Each has a name for the warning. `reasons` gains those for which the earlier ones were passed over."""
    for (_, attempt), (fallback, _) in zip(attempts, attempts[1:], strict=False):  # noqa: RUF007
        try:
            return attempt()
        except EngineError as error:
            reasons.append(str(error))
            warnings.warn(f"{error} Falling back to {fallback}.", CosyVoiceWarning, stacklevel=2)
    return attempts[-1][1]()


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, CosyVoiceError) and not isinstance(error, EngineError):  # the model's own fault
            raise
        raise EngineError(f"{name} cannot be used: {str(error).rstrip('.')}.") from error


def _on_device(options: RunnerOptions) -> AbstractContextManager[object]:
    return torch.cuda.device(options.device) if options.on_gpu else nullcontext()


def _expected(derived: DerivedFiles, kind: str, key: Sequence[object], compute: Callable[[], Probe]) -> Probe:
    """What float32 PyTorch gives, which is kept from the first load."""

    def write(path: Path) -> None:
        with announced("Computing what the check at load expects, once for this model"):
            torch.save(tuple(compute()), path)
        trim_heap()

    return Probe(*torch.load(run_in_thread(partial(derived.get, kind, key, write)), weights_only=True))


def _remembered(derived: DerivedFiles, key: Sequence[object], judge: Callable[[], float]) -> float:
    """A CPU's kernels give the same at every load, so a check that they have passed is not run again."""

    def write(path: Path) -> None:
        path.write_text(str(judge()))
        trim_heap()

    return float(derived.get("check", key, write).read_text())


class FlowLoader:
    """A model's flow and vocoder on their device, and the runners that the workers got for them."""

    model: Token2Wav
    dtype: torch.dtype
    name: str

    def __init__(self, family: Family, options: RunnerOptions, derived: DerivedFiles) -> None:
        self._family, self._options, self._derived = family, options, derived
        compact = options.on_gpu and family.compact_is_cheap if options.compact_state is None else options.compact_state
        self._compact, folder = compact, family.folder
        self._key = [*map(file_identity, (folder.flow, folder.vocoder, folder.yaml.file)), compact]
        is_asked_for = options.flow_backend or options.prefer_tensorrt
        self._reasons = ["asked for" if is_asked_for else f"the default on {options.device.type}"]
        self.runners: list[Runner] = []
        self._parity_db: list[float] = []
        self._is_placed = False

    def describe(self) -> str:
        parity = f"passed at {min(self._parity_db):.0f} dB" if self._parity_db else "it is the standard"
        return f"{self.name} ({self._reasons[-1]}), {self.dtype}; parity: {parity}"

    def start(self, start_workers: Callable[[OpenRunner], T]) -> T:
        """Call `start_workers` for each candidate in turn, until one passes its checks."""
        half, single = (("float16", torch.float16), ("float32", torch.float32))
        dtypes = {None: [half, single], True: [half], False: [single]}[self._options.fp16]
        with _on_device(self._options):
            workers = _first_that_works(
                [(name, partial(self._start_in, dtype, start_workers)) for name, dtype in dtypes], self._reasons
            )
        logger.info("The flow and vocoder run on %s.", self.describe())
        return workers

    def warm_up(self, cache: PagedCache) -> float:
        """Before any request. Returns the chunks a second that a card can do, or infinity where that is not known.

        It comes after the checks, whose largest batch has shown how much is left for `cache`.
        """

        def run_all() -> float:
            with torch.inference_mode(), _on_device(self._options):
                for runner in self.runners:
                    runner.warm_up(cache)
                rate = self.runners[0].chunks_per_second(cache)
                finish_work(self._options.device)
            return rate

        if self._options.on_gpu:
            try:
                with announced("Compiling and capturing the flow's usual shapes"):
                    return run_in_thread(run_all)
            except RuntimeError as error:
                warnings.warn(
                    f"The warm-up failed ({error}). Try a lower state_memory_mb.", CosyVoiceWarning, stacklevel=2
                )
        return math.inf

    def _start_in(self, dtype: torch.dtype, start_workers: Callable[[OpenRunner], T]) -> T:
        options, named, self.dtype, self._is_placed = self._options, self._options.flow_backend, dtype, False
        candidates: list[tuple[str, Callable[[Callable[[OpenRunner], T]], T]]] = []
        if named == "onnx":
            candidates.append(("onnxruntime", partial(self._start_exported, "onnx")))
        if named == "tensorrt" or (options.prefer_tensorrt and not named):
            candidates.append(("TensorRT", partial(self._start_exported, "tensorrt")))
        if options.is_plain_cpu and dtype == torch.float32 and not self._compact and not named:
            candidates.append(("onnxruntime", self._start_on_cpu))
        candidates.append(("PyTorch", self._start_torch))
        # What was named has no other behind it.
        attempts = [(name, partial(start, start_workers)) for name, start in candidates]
        return _first_that_works(attempts[:1] if named else attempts, self._reasons)

    def _read(self, *, borrowed: bool = False) -> Token2Wav:
        """In float32, on the CPU."""
        with announced("Reading the flow and the vocoder"):
            return run_in_thread(
                partial(self._family.token2wav, self._options.flow_steps, self._compact, borrowed=borrowed)
            )

    def _standard(self, model: Token2Wav | None = None) -> Probe:
        key = [*self._key, self._options.flow_steps]
        return _expected(self._derived, "probe", key, lambda: check.probe(Runner(model or self._read())))

    def _place(self, *, is_checked: bool = True) -> None:
        """Read the model, cast it and move it, unless an earlier candidate has."""
        if not self._is_placed:
            self.model = model = self._read()
            if is_checked:
                self._standard(model)  # while it is as it was read
            run_in_thread(partial(self._convert, model))
            self._is_placed = True

    def _convert(self, model: Token2Wav) -> None:
        _ = model.vocoder.body.state_size  # found by a plain pass, which is cheapest here
        model.cast(self.dtype)
        if self._options.quantize and has_bfloat16():  # only branches, so that the sum keeps its precision
            for block in (part for part in model.vocoder.modules() if isinstance(part, ResBlock)):
                cast_matmuls(block, torch.bfloat16)
        if self._options.is_plain_cpu:
            # The pitch is cheap, and the phases add up its rounding, so it keeps the standard's kernels.
            given_up = [model.flow.estimator] if model.flow.estimator.output.weight.is_meta else []
            pack_matmuls(model, [model.vocoder.pitch, *given_up])
        elif self._options.device.type != "cpu":
            model.to(self._options.device)
            finish_work(self._options.device)  # workers read these on other streams
        trim_heap()  # before the LM is read

    def _start_on_cpu(self, start_workers: Callable[[OpenRunner], T]) -> T:
        int8, model, self._is_placed = bool(self._options.quantize), self._read(borrowed=True), False
        expected = self._standard(model)

        def open_runner() -> Runner:
            estimator, key = model.flow.estimator, [*self._key, int8, *onnxruntime_setup()]
            if int8:
                quantize_cache(estimator)
            write = partial(write_estimator, model.flow, int8)
            runner = OnnxRunner(model, kept_program(self._derived, key, estimator, write))
            estimator.to("meta")  # the session takes any sizes, and has a copy of the weights
            self._convert(model)
            model.flow._apply(torch.clone)  # the few that were not repacked
            standard = expected._replace(effects={}) if int8 else expected  # whose rounding alone could fail them

            def judge() -> float:
                return check.require_parity(check.probe(runner), standard, self._options.least_db(self.dtype))

            self._parity_db = [_remembered(self._derived, [*key, self._options.flow_steps, has_bfloat16()], judge)]
            return runner

        with _blaming("onnxruntime"):
            runner = run_in_thread(open_runner)  # it has no state, so all workers share it
        self.model, self.name, self.runners = model, "torch and onnxruntime", [runner]
        return start_workers(lambda: runner)

    def _start_torch(self, start_workers: Callable[[OpenRunner], T]) -> T:
        options = self._options
        is_standard = options.is_plain_cpu and self.dtype == torch.float32 and not options.quantize
        self._place(is_checked=not is_standard)
        runner = partial(Runner, self.model)
        return self._start_forms("torch", _forms(options), runner, options.max_chunks, start_workers, is_standard)

    def _start_exported(self, name: str, start_workers: Callable[[OpenRunner], T]) -> T:
        device, openers = self._options.device, dict[str, Callable[[], export.Executor]]()
        with _blaming(f"The {name} runner"):
            trt = tensorrt.load_tensorrt(device) if name == "tensorrt" else None
            self._place()
            graphs = run_in_thread(lambda: [kind(self.model) for kind in export.GRAPHS])
            for kind, graph in zip(export.GRAPHS, graphs, strict=True):
                file = self._exported(kind, graph.name)
                openers[graph.name] = partial(export.OnnxExecutor, file, graph, device)
                if trt is not None:
                    retry = self._options.flow_backend is not None
                    with announced(f"Building the {graph.name} with TensorRT, which takes minutes the first time"):
                        engine = tensorrt.TensorRtEngine(trt, file, graph, device, self._derived, retry=retry)
                    openers[graph.name] = partial(tensorrt.TensorRtExecutor, engine)

        def runner(ops: Ops, max_chunks: int, captured: CudaGraphs | None) -> Runner:
            executors = {name: open_executor() for name, open_executor in openers.items()}
            return export.ExportedRunner(self.model, executors, ops, max_chunks, captured)

        max_chunks = min(self._options.max_chunks, *(graph.profile_chunks for graph in graphs))
        return self._start_forms(
            name, [_Form()] if trt is None else _forms(self._options), runner, max_chunks, start_workers
        )

    def _exported(self, kind: Callable[[Token2Wav], export.Graph], name: str) -> Path:
        def write(path: Path) -> None:
            with announced(f"Exporting the {name} to ONNX, once"):
                (model := self._read()).cast(self.dtype)
                export.export(kind(model), path)

        key = [*self._key, self.dtype, *map(importlib.metadata.version, ("onnx", "onnxscript"))]
        return run_in_thread(partial(self._derived.get, name, key, write))

    def _start_forms(
        self,
        name: str,
        forms: Sequence[_Form],
        make: Callable[[Ops, int, CudaGraphs | None], Runner],
        max_chunks: int,
        start_workers: Callable[[OpenRunner], T],
        is_standard: bool = False,
    ) -> T:
        device, expected = self._options.device, None if is_standard else self._standard()

        def open_checked(form: _Form) -> Runner:
            runner = make(form.ops(device), max_chunks, CudaGraphs(device) if form.captured else None)
            if expected is not None:
                # Plain PyTorch is the code that the expected effects came from, so there only rounding could fail them.
                standard = expected if any(form) or name != "torch" else expected._replace(effects={})
                least_db = self._options.least_db(self.dtype)
                self._parity_db.append(check.require_parity(check.probe(runner), standard, least_db))
            if runner.graphs:
                runner.graphs.is_trusted = True
            self.runners.append(runner)
            return runner

        def attempt(form: _Form) -> T:
            self.name, self._parity_db, self.runners = form.describe(name), [], []
            with _blaming(f"The runner ({self.name})"), announced("Compiling and checking the flow's kernels"):
                return start_workers(partial(open_checked, form))

        return _first_that_works([(form.describe(name), partial(attempt, form)) for form in forms], self._reasons)


def load_lm(family: Family, options: RunnerOptions, derived: DerivedFiles) -> LmRunner:
    """The LM in this process, checked and warmed up. Call it on a thread that ends."""
    device, key = options.device, [file_identity(family.folder.lm), family.lm]

    def judge(runner: LmRunner) -> float:
        expected = _expected(derived, "lm-probe", key, partial(check.expected_of_lm, family))
        if not all(result.isfinite().all() for result in expected.results.values()):
            return 0  # such weights are reported by each request
        return check.require_parity(check.probe_lm(runner), expected, options.least_db(runner.dtype))

    def on_onnxruntime() -> LmRunner:
        with _blaming("The LM on onnxruntime"):
            own_key = [*key, options.quantize, *onnxruntime_setup()]
            with announced("Reading the LM"):
                runner = OnnxLm(
                    family, bool(options.quantize), options.lm_slots, partial(kept_program, derived, own_key)
                )
            _remembered(derived, own_key, partial(judge, runner))
        return runner

    def in_form(runner: LmRunner, form: _Form) -> LmRunner:
        runner.use(form.ops(device, for_lm=True), CudaGraphs(device) if form.captured else None)
        if runner.graphs:
            with (
                _blaming(f"The LM ({form.describe(runner.name)})"),
                announced("Compiling and checking the LM's kernels"),
            ):
                parity = judge(runner)
                runner.graphs.is_trusted = True
                if options.on_gpu:
                    runner.warm_up()
                finish_work(device)
            runner.name = f"{form.describe(runner.name)}; parity: passed at {parity:.0f} dB"
        return runner

    def on_torch() -> LmRunner:
        with announced("Reading the LM"):
            runner = LmRunner(family, device, options.lm_dtype, options.lm_slots)
        if options.is_plain_cpu:
            runner.pack()
        return _first_that_works(
            [(form.describe("PyTorch"), partial(in_form, runner, form)) for form in _forms(options)], []
        )

    attempts = [("onnxruntime", on_onnxruntime), ("PyTorch", on_torch)]
    is_plain = options.is_plain_cpu and options.lm_dtype == torch.float32 and options.flow_backend != "eager"
    with torch.inference_mode(), _on_device(options):
        return _first_that_works(attempts[:1] if options.quantize else attempts[not is_plain :], [])
