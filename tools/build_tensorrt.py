"""Build a model's graphs with tensorrt-rtx, which has TensorRT's parser and builder and needs no GPU.

    python -m tools.build_tensorrt [--model full full3] [--dtype float16 float32]

It prints each engine's size, and its activation memory as the builder reports it. It runs no engine, and is not plain
TensorRT. The exit status is 1 if a build fails.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorrt_rtx as trt
import torch

from cosyvoice.models.base import Family
from cosyvoice.models.registry import open_folder
from cosyvoice.runners import tensorrt
from cosyvoice.runners.export import GRAPHS, export
from tools.seeded.make_checkpoint import SIZES, make


class _Log(trt.ILogger):
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.activations: list[int] = []

    def log(self, severity: Any, message: str) -> None:
        self.activations += map(int, re.findall(r"Total Activation Memory: (\d+)", message))
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            print(message, file=sys.stderr)


_LOG = _Log()
tensorrt._trt_logger = lambda _: _LOG


def _for_one_card(config: Any) -> None:
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)


def build_all(family: Family, dtype: torch.dtype, compact: bool | None = None) -> Iterator[dict[str, Any]]:
    (model := family.token2wav(10, family.compact_is_cheap if compact is None else compact)).cast(dtype)
    for graph in (kind(model) for kind in GRAPHS):
        _LOG.activations.clear()
        with tempfile.TemporaryDirectory() as scratch:
            export(graph, file := Path(scratch, "graph.onnx"))
            start = time.process_time()
            plan = tensorrt.build(trt, file, graph, _for_one_card)
        sizes = {"plan_mb": round(len(plan) / 1e6, 1), "activations_mb": round(max(_LOG.activations) / 1e6, 1)}
        yield {"graph": graph.name, **sizes, "cpu_seconds": round(time.process_time() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", default=["full", "full3"], help="a seeded size, or a folder")
    parser.add_argument("--dtype", nargs="+", default=["float16", "float32"], choices=["float16", "float32"])
    args = parser.parse_args()
    for model in args.model:
        with tempfile.TemporaryDirectory() as scratch:
            if model in SIZES:
                make(model, Path(scratch))
            for dtype in args.dtype:
                for result in build_all(open_folder(Path(scratch if model in SIZES else model)), getattr(torch, dtype)):
                    print(json.dumps({"model": model, "dtype": dtype, **result}), flush=True)


if __name__ == "__main__":
    main()
