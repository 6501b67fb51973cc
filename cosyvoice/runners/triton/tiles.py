"""The tile that each kernel takes at each size. `python -m tools.sweep_tiles` times them again and prints `TILES`.

These were the fastest on an H200, in a CUDA graph over more weights than its L2 holds. Another size takes the tile of
the nearest, cut down to the card's shared memory.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple


class Tile(NamedTuple):
    rows: int  # for attention, queries
    columns: int
    depth: int  # for attention, keys
    warps: int
    stages: int
    splits: int = 1  # of a matmul's depth, between programs


# By kernel; then by the layer's sizes, with the rows or positions of the call last.
TILES: dict[str, dict[tuple[int, ...], Tile]] = {
    "lm matmul": {  # inputs, outputs
        (896, 1152, 16): Tile(16, 16, 128, 4, 7),
        (896, 1152, 64): Tile(64, 16, 128, 4, 5),
        (896, 896, 16): Tile(16, 16, 128, 4, 7),
        (896, 896, 64): Tile(64, 16, 128, 4, 5),
        (896, 4864, 16): Tile(16, 64, 128, 4, 4),
        (896, 4864, 64): Tile(64, 16, 128, 4, 3),
        (4864, 896, 16): Tile(16, 32, 128, 4, 4, 8),
        (4864, 896, 64): Tile(64, 32, 128, 4, 5, 4),
    },
    "lm attention": {  # head size
        (64, 16): Tile(16, 1, 256, 4, 3),
        (64, 64): Tile(16, 1, 128, 4, 3),
    },
    "matmul": {  # inputs, outputs. A tile as deep as the inputs does the norm too.
        (256, 512, 100): Tile(16, 32, 256, 4, 1),
        (256, 512, 400): Tile(64, 64, 128, 4, 4),
        (256, 512, 1600): Tile(64, 128, 64, 4, 4),
        (256, 512, 6400): Tile(128, 128, 64, 8, 3),
        (512, 256, 100): Tile(16, 16, 128, 4, 4),
        (512, 256, 400): Tile(64, 16, 128, 4, 4),
        (512, 256, 1600): Tile(64, 64, 64, 4, 4),
        (512, 256, 6400): Tile(64, 128, 64, 4, 4),
        (256, 1024, 100): Tile(64, 32, 128, 4, 4),
        (256, 1024, 400): Tile(64, 64, 128, 4, 4),
        (256, 1024, 1600): Tile(64, 128, 64, 4, 4),
        (256, 1024, 6400): Tile(128, 64, 64, 8, 3),
        (1024, 256, 100): Tile(16, 16, 128, 4, 4),
        (1024, 256, 400): Tile(64, 16, 128, 4, 4),
        (1024, 256, 1600): Tile(64, 64, 64, 4, 4),
        (1024, 256, 6400): Tile(64, 128, 64, 4, 4),
    },
    "factored attention": {  # width
        (256, 100): Tile(16, 1, 64, 4, 2),
        (256, 400): Tile(64, 1, 32, 4, 2),
        (256, 1600): Tile(64, 1, 32, 4, 2),
        (256, 6400): Tile(64, 1, 32, 4, 2),
    },
    "paged attention": {  # head size
        (64, 100): Tile(16, 1, 128, 4, 2),
        (64, 400): Tile(64, 1, 128, 4, 2),
        (64, 1600): Tile(64, 1, 128, 4, 2),
        (64, 6400): Tile(64, 1, 64, 4, 3),
    },
    "conv": {  # outputs
        (256, 704): Tile(64, 32, 64, 4, 4),
        (256, 11264): Tile(64, 128, 64, 4, 4),
        (128, 3520): Tile(64, 64, 64, 4, 4),
        (128, 56320): Tile(64, 64, 64, 4, 4),
        (64, 10560): Tile(64, 32, 64, 4, 4),
        (64, 168960): Tile(64, 64, 64, 4, 4),
    },
    "grouped conv": {  # outputs
        (1024, 100): Tile(64, 32, 64, 4, 4),
        (1024, 1600): Tile(64, 64, 64, 4, 4),
    },
}
# For a layer that is near one whose tile does the norm, but has no norm or another width.
WITHOUT_NORM = Tile(16, 16, 128, 4, 4)
# Float32 attention has not been swept. These are as large as fit the registers of every card since Ampere.
FLOAT32_ATTENTION, WIDE_FLOAT32_ATTENTION = Tile(16, 1, 16, 4, 2), Tile(16, 1, 16, 8, 2)


@cache
def nearest(kernel: str, *sizes: int) -> Tile:
    """First by the layer, then by the call. Halfway between two, the larger is taken: it was the faster there."""

    def distance(swept: tuple[int, ...]) -> tuple[float, ...]:
        *layer, call = (round(abs(math.log(one / other)), 6) for one, other in zip(swept, sizes, strict=True))
        return sum(layer), call, -swept[-1]

    return TILES[kernel][min(TILES[kernel], key=distance)]


def fitted(tile: Tile, shared_bytes: int, needs: Callable[[Tile], int]) -> Tile:
    """With fewer stages, and then less depth, until what it `needs` of shared memory is there."""
    while needs(tile) > shared_bytes and (tile.stages > 2 or tile.depth > 16):
        tile = (
            tile._replace(stages=tile.stages - 1)
            if tile.stages > 3 or tile.depth == 16
            else tile._replace(depth=tile.depth // 2)
        )
    return tile
