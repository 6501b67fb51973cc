"""Writing a graph as ONNX, for onnxruntime and TensorRT alike."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from cosyvoice._environment import environment_defaults
from cosyvoice.models.common.graphs import Signature

OPSET = 20
_EXAMPLE_SIZES = (6, 14, 22)  # unequal, so that the tracer ties none to another


def export(module: nn.Module, signature: Signature, path: Path) -> None:
    """`module` is on the CPU. Its types decide the file's, and with that a TensorRT engine's precision."""
    sizes = _EXAMPLE_SIZES[: len(signature.typical)]
    ports, others = signature.inputs(sizes), signature.inputs(tuple(size + 2 for size in sizes))
    varying = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(port.shape) if size != others[name].shape[axis]}
        for name, port in ports.items()
    ]
    with _quiet(), environment_defaults({}):
        program = torch.onnx.export(
            module.eval(),
            tuple(torch.ones(port.shape, dtype=port.dtype) for port in ports.values()),
            input_names=list(ports),
            output_names=list(signature.outputs),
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
