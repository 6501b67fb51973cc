"""CosyVoice3 in 16 bits, at the magnitudes that users report of its trained weights.

A CPU's fused kernels work in float32 inside, which hides overflow. So PyTorch runs them here one operation at a time,
and the exported graphs run on onnx.reference, which is plain NumPy.
"""

import os
import shutil
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from cosyvoice.models.ops import Ops
from cosyvoice.models.registry import open_folder
from cosyvoice.runners import export
from tests.support.signals import snr
from tests.support.speech import rewrite

GRAPHS = {"estimator": (2, 20, 10), "vocoder": (1, 4)}
RESIDUAL_GAIN, OUTLIER, SMALLEST_ALPHA = 280, 180, 1.6e-6


def scaled_flow(weights):
    for name, tensor in weights.items():
        if any(part in name for part in ("input_embed.proj", "to_out.0", "ff.ff.2")):
            tensor *= RESIDUAL_GAIN
        elif "to_q." in name or "to_k." in name:  # an outlying channel, which adds the same to all of a head's scores
            tensor[-1] = OUTLIER if name.endswith("bias") else 0
    return weights


def scaled_vocoder(weights):
    weights["resblocks.0.activations1.0.alpha"][:4] = SMALLEST_ALPHA
    return weights


@pytest.fixture(scope="module")
def scaled(small3_model, tmp_path_factory):
    folder = shutil.copytree(small3_model, tmp_path_factory.mktemp("scaled") / "model", copy_function=os.symlink)
    rewrite(folder / "flow.pt", scaled_flow)
    rewrite(folder / "hift.pt", scaled_vocoder)
    return open_folder(folder)


def load(family, name, dtype):
    """A graph, and the same inputs whatever its type."""
    model, sizes, generator = family.token2wav(10, False), GRAPHS[name], torch.Generator().manual_seed(0)
    model.cast(dtype)
    graph = next(kind for kind in export.GRAPHS if kind.name == name)(model)
    inputs = {}
    for key, port in graph.inputs(sizes).items():
        whole = torch.full(port.shape, sizes[-1] if key == "past_lengths" else sizes[1])
        inputs[key] = (
            whole if port.dtype == torch.int64 else torch.randn(port.shape, generator=generator).to(port.dtype)
        )
    if name == "estimator":
        inputs["time"] = model.flow.time_table[[1] * sizes[0]]
        inputs["past_kv"][..., inputs["past_kv"].shape[-1] // 2 - 1] = OUTLIER
    else:
        inputs["counts"] = torch.tensor([[sizes[1], 9, 99]])
    return graph, inputs


class OneAtATime(TorchFunctionMode):
    """Rounds each result to its own type, or with `plain` to float16, as a cast of the whole model would."""

    def __init__(self, plain=False):
        super().__init__()
        self.plain, self.largest = plain, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.layer_norm:
            with self:
                return self.layer_norm(*args, **(kwargs or {}))
        if function is torch.Tensor.softmax:
            self.note("score", args[0].clamp(min=0))
        result = function(*args, **(kwargs or {}))
        return tree_map_only(torch.Tensor, self.rounded, result) if self.plain else result

    def rounded(self, tensor):
        return tensor.half().float() if tensor.dtype == torch.float32 else tensor

    def layer_norm(self, h, shape, weight, bias, eps):
        self.note("residual", h)
        centred = h - h.mean(-1, keepdim=True)
        normed = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
        return normed if weight is None else normed * weight + bias

    def note(self, name, tensor):
        self.largest[name] = max(self.largest.get(name, 0), float(tensor.abs().max()))


def on_pytorch(family, name, dtype, mode, portable=True):
    graph, inputs = load(family, name, dtype)
    with torch.inference_mode():
        if mode.plain:
            for tensor in graph.buffers():
                tensor.copy_(mode.rounded(tensor))
        with mode, mock.patch.object(export, "PortableOps", export.PortableOps if portable else Ops):
            return graph(*inputs.values())[0].float().numpy()


def all_in_float16(model):
    def convert(tensor):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))

    for tensor in model.graph.initializer:
        convert(tensor)
    for node in model.graph.node:
        for attribute in node.attribute:
            convert(attribute.t)
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.FLOAT16
    return model


def is_close(found, expected):
    return np.isfinite(found).all() and snr(found.ravel(), expected.ravel()) > 40


def is_ruined(found, expected):
    return not np.isfinite(found).all() or snr(found.ravel(), expected.ravel()) < 20


def test_the_scaled_weights_reach_the_reported_magnitudes(scaled):
    on_pytorch(scaled, "estimator", torch.float32, mode := OneAtATime())
    assert mode.largest["residual"] > 1400
    assert mode.largest["score"] > 8000


@pytest.mark.parametrize("name", GRAPHS)
def test_on_pytorch(scaled, name):
    expected = on_pytorch(scaled, name, torch.float32, OneAtATime())
    for portable in (False, True):
        assert is_close(on_pytorch(scaled, name, torch.float16, OneAtATime(), portable), expected)
    assert is_ruined(on_pytorch(scaled, name, torch.float32, OneAtATime(plain=True)), expected)


@pytest.mark.parametrize(
    "name", [pytest.param("estimator", marks=pytest.mark.slow), pytest.param("vocoder", marks=pytest.mark.exhaustive)]
)
def test_in_the_exported_graph(scaled, tmp_path, name):
    expected = on_pytorch(scaled, name, torch.float32, OneAtATime())
    graph, inputs = load(scaled, name, torch.float16)
    export.export(graph, tmp_path / "graph.onnx")
    model, feed = onnx.load(tmp_path / "graph.onnx"), {key: tensor.numpy() for key, tensor in inputs.items()}
    with np.errstate(all="ignore"):
        assert is_close(ReferenceEvaluator(model).run(None, feed)[0], expected)
        halved = {key: array.astype(np.float16) if array.dtype == np.float32 else array for key, array in feed.items()}
        assert is_ruined(ReferenceEvaluator(all_in_float16(model)).run(None, halved)[0].astype(np.float32), expected)
