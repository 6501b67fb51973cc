"""The Triton kernels at work: on a GPU if there is one, and otherwise under Triton's interpreter."""

import importlib.util
import os

import pytest
import torch

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if IS_INTERPRETED else torch.device("cuda", 0)
CAN_RUN = importlib.util.find_spec("triton") and (IS_INTERPRETED or torch.cuda.is_available())
collect_ignore_glob = [] if CAN_RUN else ["test_*.py"]


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """It patches Triton's modules anew for each call inside a kernel, which takes most of its time. Once is enough."""
    if IS_INTERPRETED:
        from triton.runtime.interpreter import InterpretedFunction

        plain, seen = InterpretedFunction.__call__, set()

        def call(function, *arguments, **keywords):
            if function.fn.__module__ in seen:
                return function.rewrite()(*arguments, **keywords)
            seen.add(function.fn.__module__)
            return plain(function, *arguments, **keywords)

        monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture
def large_tiles(monkeypatch):
    """The interpreter takes milliseconds for each program, whatever its size."""
    from cosyvoice.runners import triton
    from cosyvoice.runners.triton.tiles import Tile

    def nearest(kernel, *sizes):
        if "attention" in kernel:
            return Tile(128, 1, 128, 4, 2)
        if "conv" in kernel:
            return Tile(2048, 64, 128, 4, 2) if sizes[-1] > 1000 else Tile(64, 512, 512, 4, 2)
        return Tile(32 if sizes[-1] <= 32 else 128, 1024 if sizes[1] > 256 else 256, 512, 4, 2, 2)

    if IS_INTERPRETED:
        monkeypatch.setattr(triton, "ELEMENTS", 1 << 16)
        monkeypatch.setattr(triton.tiles, "nearest", nearest)
