"""The few shapes that batches are padded to where each costs a CUDA graph, a cuDNN plan or a TensorRT context."""

import itertools
import math
from collections.abc import Iterator, Sequence

from cosyvoice.models.common.paged_cache import BatchShape, PageSpan

REQUESTS = (1, 2, 4, 8, 16, 24, 32, 48, 64)
CAPTURED_CHUNKS = 4  # of one request; a longer call keeps a GPU busy without a graph
_PAST_PAGES = (8, 16, 24, 40, 64, 128)
_FULL_BATCH_PAGES = 40  # longer pasts go in smaller batches, since one layer's are gathered at a time


def rounded_up(count: int, buckets: Sequence[int]) -> int:
    """Past the last bucket, to a multiple of it."""
    return next((bucket for bucket in buckets if bucket >= count), math.ceil(count / buckets[-1]) * buckets[-1])


def flow_batches(
    spans: Sequence[PageSpan], chunk_tokens: int, chunked: bool, max_chunks: int
) -> Iterator[tuple[list[int], BatchShape]]:
    """Indexes into `spans`, with the shape that each group runs in. A `max_chunks` of 0 asks for no padding."""
    if not max_chunks:
        yield list(range(len(spans))), BatchShape.exact(spans, chunk_tokens, chunked)
        return

    def shape(group: list[int]) -> BatchShape:
        chunks = math.ceil(max(spans[index].tokens for index in group) / chunk_tokens)
        chunks += chunks % 2 * (chunks > CAPTURED_CHUNKS)
        past_pages = rounded_up(spans[group[0]].cached, _PAST_PAGES) if chunked else 0
        return BatchShape(
            rounded_up(len(group), REQUESTS), past_pages, chunks * chunk_tokens, chunked, keeps_any=chunked
        )

    group: list[int] = []
    for index in sorted(range(len(spans)), key=lambda index: -spans[index].cached):
        if group and not _fits(shape([*group, index]), chunk_tokens, max_chunks):
            yield group, shape(group)
            group = []
        group.append(index)
    yield group, shape(group)


def usual_shapes(chunk_tokens: int, max_chunks: int) -> list[BatchShape]:
    """The largest first, so that the others fit into the scratch memory that it leaves."""
    pasts = [pages for pages in _PAST_PAGES if pages <= _FULL_BATCH_PAGES]
    sizes = itertools.product(REQUESTS, pasts, range(chunk_tokens, (CAPTURED_CHUNKS + 1) * chunk_tokens, chunk_tokens))
    shapes = (BatchShape(*size, chunked=True) for size in sizes)
    return [shape for shape in shapes if _fits(shape, chunk_tokens, max_chunks)][::-1]


def _fits(shape: BatchShape, chunk_tokens: int, max_chunks: int) -> bool:
    gathered = shape.requests * shape.past_pages
    return shape.requests * shape.tokens <= max_chunks * chunk_tokens and gathered <= max_chunks * _FULL_BATCH_PAGES
