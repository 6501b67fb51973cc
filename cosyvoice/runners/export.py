"""The estimator and the vocoder's convolutions as ONNX graphs of plain tensors, and the runner that calls them.

TensorRT builds these. onnxruntime runs the very same files, which is how they are tested without a GPU.
"""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice._environment import environment_defaults
from cosyvoice.models.base import Token2Wav
from cosyvoice.models.cache import BatchPlace, CacheBatch, History, LayerCache, batch_mask
from cosyvoice.models.flow import BRANCHES, ESTIMATOR
from cosyvoice.models.layers import Conv
from cosyvoice.models.ops import Ops
from cosyvoice.runners.cuda_graphs import CudaGraphs
from cosyvoice.runners.device import stream_handle
from cosyvoice.runners.onnx_session import open_session
from cosyvoice.runners.torch_runner import FULL_BATCH_FRAMES, VOCODER_FRAMES, Runner

OPSET = 20
Sizes = tuple[int, ...]  # those that change from call to call
_MIN_SIZE = 2  # of frames, since the tracer takes a size of 1 for a constant
_EXAMPLE_SIZES = (6, 14, 22)  # unequal, so that the tracer ties none to another
_PROFILE_PAGES, _PROFILE_CHUNKS, _HOP_CHUNKS, _WHOLE_CHUNKS = 24, 16, 4, 40
_MOST_PAST_NUMBERS = 1 << 30  # in the one tensor that holds a batch's past
_ALIGNMENT = 256  # as TensorRT requires; CUDA's allocator gives it by itself
_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.int64: np.int64}


class Port(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def empty(self, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        # NumPy asks for huge pages, which makes the first write to a large array several times as fast.
        size = math.prod(self.shape) * self.dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size]).view(self.dtype).view(self.shape)


class Profile(NamedTuple):
    typical: Sizes
    largest: Sizes


class Graph(nn.Module):
    name: str
    outputs: tuple[str, ...]
    smallest: Sizes
    profile_chunks = _PROFILE_CHUNKS  # the most in a batch that its profiles are made for

    def profiles(self) -> list[Profile]:
        """TensorRT's bounds. A call that fits none of them runs on PyTorch."""
        raise NotImplementedError

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        """The inputs in their order, then the outputs."""
        raise NotImplementedError

    def inputs(self, sizes: Sizes) -> dict[str, Port]:
        return {name: port for name, port in self.ports(sizes).items() if name not in self.outputs}


class EstimatorGraph(Graph):
    """The past comes in as a tensor, and only the new frames' share goes out. Sizes are (rows, new, past)."""

    name, outputs, smallest = ESTIMATOR, ("velocity", "next_history", "new_kv"), (BRANCHES, _MIN_SIZE, _MIN_SIZE)

    def __init__(self, model: Token2Wav) -> None:
        super().__init__()
        flow, self.estimator = model.flow, model.flow.estimator
        self._spec, self._bins = flow.cache_specs()[ESTIMATOR], flow.config.mel_bins
        self._time = flow.time_table.shape[1:]
        numbers = BRANCHES * self._spec.layers * _PROFILE_PAGES * self._spec.positions * self._spec.kv_width
        while self.profile_chunks > _HOP_CHUNKS and self.profile_chunks * numbers > _MOST_PAST_NUMBERS:
            self.profile_chunks //= 2

    def profiles(self) -> list[Profile]:
        """One chunk each of many streams; several each of fewer; and a whole segment, or a voice's prompt."""
        chunk, rows = self._spec.positions, BRANCHES * self.profile_chunks
        past = _PROFILE_PAGES * chunk
        return [
            Profile((rows // 2, chunk, past // 3), (rows, chunk, past)),
            Profile((BRANCHES, 2 * chunk, past // 3), (rows // 2, _HOP_CHUNKS * chunk, past)),
            Profile((BRANCHES, 12 * chunk, _MIN_SIZE), (BRANCHES, _WHOLE_CHUNKS * chunk, past // 3)),
        ]

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        (rows, new, past), spec = sizes, self._spec
        history, by_row = Port((rows, spec.history_size), spec.history_dtype), Port((rows,), torch.int64)
        return {
            "features": Port((rows, new, 4 * self._bins)),
            "time": Port((rows, *self._time)),
            "saved": history,
            "past_kv": Port((spec.layers, rows, past, spec.kv_width), spec.kv_dtype),
            "past_lengths": by_row,
            "lengths": by_row,
            "kept_lengths": by_row,
            "chunk_ends": Port((new,), torch.int64),
            "velocity": Port((rows, new, self._bins)),
            "next_history": history,
            "new_kv": Port((spec.layers, rows, new, spec.kv_width), spec.kv_dtype),
        }

    def forward(
        self,
        features: Tensor,
        time: Tensor,
        saved: Tensor,
        past_kv: Tensor,
        past_lengths: Tensor,
        lengths: Tensor,
        kept_lengths: Tensor,
        chunk_ends: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mask = batch_mask(past_kv.shape[2], past_lengths, lengths, chunk_ends)
        cache = _TensorCache(mask, History(saved, kept_lengths[:, None]), past_kv, past_lengths)
        velocity = self.estimator(features, time, PortableOps(), cache)
        return velocity, cache.history.next_state(), torch.stack(cache.new_kv)


class _TensorCache(LayerCache):
    keeps_nothing = False

    def __init__(self, mask: Tensor, history: History, past_kv: Tensor, past_lengths: Tensor) -> None:
        super().__init__(mask, history)
        self._past_kv, self._past_lengths, self.past = past_kv, past_lengths, past_kv.shape[2]
        self.new_kv: list[Tensor] = []

    def positions(self, x: Tensor) -> Tensor:
        return self._past_lengths[:, None] + super().positions(x)

    def with_past(self, kv: Tensor) -> Tensor:
        self.new_kv.append(kv)
        return torch.cat([self._past_kv[len(self.new_kv) - 1], kv], dim=1)


class PortableOps(Ops):
    def convolve(self, x: Tensor, layer: Conv) -> Tensor:
        """The builder chooses the layout itself, and this form is the quicker to export."""
        if layer.im2col:
            return super().convolve(x, layer)
        weight = layer.matmul.weight.view(layer.outputs, layer.taps, -1).mT
        return F.conv1d(x.mT, weight, layer.matmul.bias, dilation=layer.dilation, groups=layer.groups).mT

    def softmax_sum(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, large_scores: bool
    ) -> Tensor:
        """In the form that TensorRT fuses and float16 survives: the query scaled first, and a finite mask."""
        assert mask is not None
        if large_scores:
            query, key = query.float(), key.float()
        scores = torch.where(mask, (query * scale) @ key.transpose(2, 3), -1e9 if large_scores else -1e4)
        return scores.softmax(dim=3).to(value.dtype) @ value


class VocoderGraph(Graph):
    """Sizes are (rows, frames)."""

    name, outputs, smallest = "vocoder", ("output", "next_state"), (1, _MIN_SIZE)

    def __init__(self, model: Token2Wav) -> None:
        super().__init__()
        self.body, self._state_size = model.vocoder.body, model.vocoder.body.state_size

    def profiles(self) -> list[Profile]:
        """A chunk each of many streams; and the longest pieces."""
        chunk, longest = VOCODER_FRAMES[0], VOCODER_FRAMES[-1]
        return [Profile((8, chunk), (self.profile_chunks, FULL_BATCH_FRAMES)), Profile((1, 4 * chunk), (8, longest))]

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        (rows, frames), config = sizes, self.body.config
        bins, columns, state = config.fft_size + 2, frames * config.frame_columns, (rows, self._state_size)
        return {
            "mel": Port((rows, frames + self.body.lookahead, config.mel_bins)),
            "spectrum": Port((rows, columns + 1, bins)),
            "state": Port(state, self.body.dtype),
            "counts": Port((rows, 3), torch.int64),
            "output": Port((rows, config.overlap + columns, bins)),
            "next_state": Port(state, self.body.dtype),
        }

    def forward(self, mel: Tensor, spectrum: Tensor, state: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        return self.body(mel, spectrum, state, counts, PortableOps())


GRAPHS: Sequence[Callable[[Token2Wav], Graph]] = (EstimatorGraph, VocoderGraph)


def export(graph: Graph, path: Path) -> None:
    """`graph` is on the CPU. Its types decide the file's, and with that a TensorRT engine's precision."""
    sizes = _EXAMPLE_SIZES[: len(graph.smallest)]
    ports, others = graph.inputs(sizes), graph.inputs(tuple(size + 2 for size in sizes))
    varying = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(port.shape) if size != others[name].shape[axis]}
        for name, port in ports.items()
    ]
    with _quiet(), environment_defaults({"TORCHINDUCTOR_CACHE_DIR": None}):
        program = torch.onnx.export(
            graph.eval(),
            tuple(torch.ones(port.shape, dtype=port.dtype) for port in ports.values()),
            input_names=list(ports),
            output_names=list(graph.outputs),
            dynamic_shapes=varying,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    path.write_bytes(program.model_proto.SerializeToString())


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of optional packages and of its own deprecations, none of which a user can act on."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ["torch.onnx", "onnxscript"])}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class Call(NamedTuple):
    """Fill the input tensors, `run`, and read the outputs before the executor's next call."""

    tensors: dict[str, Tensor]
    run: Callable[[], object]


class Executor(Protocol):
    """Runs one graph, for one worker."""

    def bind(self, sizes: Sizes) -> Call | None:
        """None if the sizes are out of its range."""


class OnnxExecutor:
    """Runs an exported graph on onnxruntime, in PyTorch's own memory."""

    def __init__(self, file: Path, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._session = open_session(file, device, stream=stream_handle(device))

    def bind(self, sizes: Sizes) -> Call:
        tensors = {name: port.empty(self._device) for name, port in self._graph.ports(sizes).items()}
        binding = self._session.io_binding()
        for name, tensor in tensors.items():
            attach = binding.bind_output if name in self._graph.outputs else binding.bind_input
            place = self._device.type, self._device.index or 0
            attach(name, *place, _NUMPY_TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())
        return Call(tensors, lambda: self._session.run_with_iobinding(binding))


class ExportedRunner(Runner):
    """The encoder, and whatever an executor does not take, run on `ops`."""

    _reads_pages = False

    def __init__(
        self, model: Token2Wav, executors: Mapping[str, Executor], ops: Ops, max_chunks: int, graphs: CudaGraphs | None
    ) -> None:
        super().__init__(model, ops, max_chunks, graphs)
        self._executors = executors

    def velocity(self, place: BatchPlace, features: Tensor) -> Tensor:
        batch = CacheBatch(place)
        if not (call := self._executors[ESTIMATOR].bind((batch.rows, batch.new, max(batch.past, _MIN_SIZE)))):
            return super().velocity(place, features)
        tensors = call.tensors
        tensors["features"].copy_(features)
        tensors["time"].copy_(self.flow.times(place.table))
        for name in ("saved", "past_lengths", "lengths", "kept_lengths", "chunk_ends"):
            tensors[name].copy_(getattr(batch, name))
        batch.gather(tensors["past_kv"])
        call.run()
        batch.scatter(tensors["new_kv"])
        batch.save_history(tensors["next_history"])
        return tensors["velocity"]

    def body(self, *inputs: Tensor) -> Sequence[Tensor]:
        rows, frames = len(inputs[0]), inputs[0].shape[1] - self.vocoder.body.lookahead
        if not (call := frames >= _MIN_SIZE and self._executors[VocoderGraph.name].bind((rows, frames))):
            return super().body(*inputs)
        tensors = [*call.tensors.values()]
        for tensor, given in zip(tensors, inputs, strict=False):
            tensor.copy_(given)
        call.run()
        return tensors[len(inputs) :]
