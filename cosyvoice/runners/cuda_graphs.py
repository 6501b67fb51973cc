"""Capturing a function's launches once and replaying them as one, and the few shapes that batches are padded to."""

import math
import threading
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from cosyvoice.errors import CosyVoiceWarning
from cosyvoice.models.cache import BatchShape, PageSpan

ROWS = (1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64)
PAST_PAGES = (8, 16, 24, 40, 64, 128)
_CHUNKS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40)
CAPTURED_CHUNKS = _CHUNKS[-1]  # of one request; a longer call keeps a GPU busy without a graph
_FULL_BATCH_PAGES = 40  # longer pasts go in smaller batches, since one layer's may be gathered at a time
_WHOLE_BATCHES = 2

Function = Callable[[Sequence[Tensor]], tuple[Tensor, ...]]
Run = Callable[[], tuple[Tensor, ...]]
_capturing = threading.Lock()


class CudaGraphs:
    """For one worker. Off CUDA it keeps the same buffers and captures nothing, which is for tests."""

    def __init__(self, device: torch.device) -> None:
        self.is_trusted = False  # once it has passed its check, a capture that fails is no error
        self._device = device
        self._graphs: dict[Hashable, tuple[list[Tensor], Run]] = {}
        if device.type == "cuda":
            # Graphs keep the cuBLAS workspace of the stream that they were captured on, so workers must not share one.
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Capture `function` once for each key and shapes. It may do nothing that a replay would miss."""
        key = key, *(tensor.shape for tensor in inputs)
        if known := self._graphs.get(key):
            buffers, replay = known
        else:
            buffers = [torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device) for tensor in inputs]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor.pin_memory() if tensor.is_cpu and buffer.is_cuda else tensor, non_blocking=True)
        if not known:
            replay = self._captured_or_not(lambda: function(buffers))
            self._graphs[key] = buffers, replay
        return tuple(output.clone() for output in replay())  # the graphs share their memory

    def _captured_or_not(self, run: Run) -> Run:
        try:
            return self.capture(run)
        except Exception as error:
            if not self.is_trusted:
                raise
            warnings.warn(
                f"A CUDA graph was not captured ({error}), so that shape is slower.", CosyVoiceWarning, stacklevel=1
            )
            return run

    def capture(self, run: Run) -> Run:
        """`run` is run for real too, so running it twice must do no harm."""
        if self._device.type != "cuda":
            return run
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        # Not `torch.cuda.graph`, which waits for the whole device, and so for every other worker.
        try:
            with _capturing, torch.cuda.stream(self._stream):
                run()  # libraries choose kernels and allocate on a first call, which a capture forbids
                # In the default mode, an allocation on any other thread would break the capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = run()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._stream)

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay


def run(
    graphs: CudaGraphs | None, key: Hashable | None, function: Function, inputs: Sequence[Tensor], device: torch.device
) -> tuple[Tensor, ...]:
    """Call `function` on the device: from a graph, if there are graphs and a key."""
    if graphs is None or key is None:
        return function([tensor.to(device) for tensor in inputs])
    return graphs(key, function, inputs)


def rounded_up(count: int, buckets: Sequence[int]) -> int:
    """Past the last bucket, to a multiple of the last step between them."""
    if count <= buckets[-1]:
        return buckets[bisect_left(buckets, count)]
    step = buckets[-1] - (0, *buckets)[-2]
    return math.ceil(count / step) * step


def most_rows(room: float) -> int:
    """The largest batch within `room` that needs no padding, or else one row."""
    return ROWS[max(bisect_right(ROWS, room) - 1, 0)]


@cache
def padded_chunks(tokens: int, chunk_tokens: int) -> int:
    return rounded_up(math.ceil(tokens / chunk_tokens), _CHUNKS)


def batch_chunks(max_chunks: int, chunked: bool) -> int:
    """Whole mode gathers no past, and nobody waits for one step of it, so its batches are larger."""
    return max_chunks if chunked else _WHOLE_BATCHES * max_chunks


def flow_batches(
    spans: Sequence[PageSpan], chunk_tokens: int, chunked: bool, max_chunks: int
) -> Iterator[tuple[list[int], BatchShape]]:
    """Indexes into `spans`, with the shape that each group runs in. A `max_chunks` of 0 asks for no padding."""
    if not max_chunks:
        yield list(range(len(spans))), BatchShape.exact(spans, chunk_tokens, chunked)
        return
    chunks = [padded_chunks(span.tokens, chunk_tokens) for span in spans]
    order = sorted(range(len(spans)), key=lambda index: (-chunks[index], -spans[index].cached))
    while order:
        longest, past_pages = chunks[order[0]], rounded_up(spans[order[0]].cached, PAST_PAGES) if chunked else 0
        room = min(batch_chunks(max_chunks, chunked) / longest, max_chunks * _FULL_BATCH_PAGES / max(past_pages, 1))
        # Streams' single chunks are not padded to another's two.
        group = [index for index in order[: most_rows(room)] if chunks[index] == longest or not chunked]
        yield (
            group,
            BatchShape(rounded_up(len(group), ROWS), past_pages, longest * chunk_tokens, chunked, keeps_any=chunked),
        )
        order = order[len(group) :]


def usual_shapes(chunk_tokens: int, max_chunks: int) -> list[BatchShape]:
    """The largest come first, so that the others fit in the memory that they leave."""
    sizes = [(rows, past, 1) for rows in ROWS for past in PAST_PAGES[:3]]  # streams under way
    sizes += [(1, PAST_PAGES[0], chunks) for chunks in (2, 3, 4, 6, 8)]  # a voice's prompt
    fitting = [(rows, past, chunks * chunk_tokens) for rows, past, chunks in sizes if rows * chunks <= max_chunks]
    return sorted((BatchShape(*size, chunked=True) for size in fitting), key=lambda one: -one.requests * one.tokens)
