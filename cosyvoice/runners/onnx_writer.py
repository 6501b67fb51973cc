"""Writing a network as one onnxruntime graph for a CPU, by calling it on `Value`s in place of tensors.

That takes a fraction of a second, where PyTorch's exporter takes minutes, and the network is still defined only once.
"""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.models.layers import Conv, Linear, Modulation
from cosyvoice.models.ops import Ops

_CONTRIB = "com.microsoft"
_CONTRIB_PRODUCTS = {"FusedMatMul", "DynamicQuantizeMatMul", "MatMulNBits"}
_CONTRIB_OPS = {*_CONTRIB_PRODUCTS, "QuickGelu", "MultiHeadAttention"}
_END = np.iinfo(np.int64).max
_INT8_GROUP = 128  # inputs that share a scale
_HADAMARD_SIZE = 64


@dataclass(frozen=True)
class Program:
    model: bytes
    weights: dict[str, Tensor]  # the matrices, which the model names but does not hold


Session = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]  # runs a `Program`
Product = Callable[["Value", Tensor, Tensor | None], "Value"]  # of an input and a weight [outputs, inputs], plus a bias


class Writer:
    def __init__(self) -> None:
        import onnx  # not before, since a GPU may never need it

        self._onnx = onnx
        self._graph, self._numbers = onnx.GraphProto(name="main"), itertools.count()
        self._weights: dict[str, Tensor] = {}
        self._written: dict[Hashable, list[str]] = {}  # the names of constants and results, by what they are

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def type_code(self, dtype: DTypeLike) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def input(self, name: str, dtype: DTypeLike, rank: int, width: int = 0) -> "Value":
        self._graph.input.append(self._onnx.helper.make_tensor_value_info(name, self.type_code(dtype), [None] * rank))
        return Value(self, name, rank, width)

    def weight(self, tensor: Tensor) -> "Value":
        """For an operator that repacks it."""
        self._weights[name := self._name()] = tensor = tensor.contiguous()
        array = tensor.numpy()
        declared = self._graph.initializer.add(
            name=name, dims=array.shape, data_location=self._onnx.TensorProto.EXTERNAL
        )
        declared.data_type = self.type_code(array.dtype)
        declared.external_data.add(key="location", value=name)
        return Value(self, name, array.ndim, array.shape[-1])

    def _operand(self, operand: Any) -> str:
        if operand is None:
            return ""
        if isinstance(operand, Value):
            return operand.name
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._written:
            self._written[key] = [name := self._name()]
            self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return self._written[key][0]

    def emit(self, kind: str, operands: Sequence[Any], outputs: int, **attributes: Any) -> list[str]:
        """Operands that are not `Value`s become constants. What has been computed already is used again."""
        inputs, domain = [*map(self._operand, operands)], _CONTRIB if kind in _CONTRIB_OPS else ""
        if (key := (kind, *inputs, repr(attributes))) not in self._written:
            self._written[key] = names = [self._name() for _ in range(outputs)]
            self._graph.node.append(self._onnx.helper.make_node(kind, inputs, names, domain=domain, **attributes))
        return self._written[key]

    def joined_loop(self, count: "Value", body: Callable[["Value"], "Value"], last: "Value", axis: int) -> "Value":
        """`body` of each index below `count`, and then `last`, end to end."""
        with self._subgraph() as graph:
            index, goes_on = self.input(self._name(), np.int64, 0), self.input(self._name(), np.bool_, 0)
            graph.input.append(
                self._onnx.helper.make_tensor_sequence_value_info(self._name(), self._onnx.TensorProto.FLOAT, None)
            )
            part = body(index)
            self._declare([goes_on.op("Identity"), Value(self, graph.input[2].name, 0, 0).op("SequenceInsert", part)])
        nothing = replace(part, name=self.emit("SequenceEmpty", [], 1)[0])
        parts = replace(part, name=self.emit("Loop", [count, None, nothing], 1, body=graph)[0])
        return parts.op("SequenceInsert", last).op("ConcatFromSequence", axis=axis)

    @contextmanager
    def _subgraph(self) -> Iterator[Any]:
        outer = self._graph, self._written
        self._graph, self._written = self._onnx.GraphProto(name=self._name()), {}
        yield self._graph
        self._graph, self._written = outer

    def _declare(self, outputs: Sequence["Value"]) -> None:
        self._graph.output.extend(
            [self._onnx.helper.make_empty_tensor_value_info(self._operand(value)) for value in outputs]
        )

    def finish(self, outputs: Sequence["Value"]) -> Program:
        self._declare(outputs)
        opsets = [self._onnx.helper.make_opsetid("", 20), self._onnx.helper.make_opsetid(_CONTRIB, 1)]
        model = self._onnx.helper.make_model(self._graph, opset_imports=opsets, ir_version=9)
        return Program(model.SerializeToString(), self._weights)


@dataclass(frozen=True, eq=False)
class Value:
    """It has as much of a tensor's interface as the networks use. Whatever they compute is float32."""

    writer: Writer = field(repr=False)
    name: str
    rank: int
    width: int  # the size of its last axis, where that is fixed
    has_peaks: bool = False  # as inside a trained MLP, where a few rows are hundreds of times the others
    dtype = torch.float32

    def op(
        self, kind: str, *others: Any, rank: int | None = None, width: int | None = None, **attributes: Any
    ) -> "Value":
        [name] = self.writer.emit(kind, [self, *others], 1, **attributes)
        return Value(self.writer, name, self.rank if rank is None else rank, self.width if width is None else width)

    def shaped(self, *shape: int) -> "Value":
        """A size of 0 stays as it is."""
        return self.op("Reshape", shape, rank=len(shape), width=max(shape[-1], 0))

    def cast(self, dtype: DTypeLike) -> "Value":
        return self.op("Cast", to=self.writer.type_code(dtype))

    def pick(self, index: "Value | int", axis: int = 0) -> "Value":
        return self.op("Gather", index, axis=axis, rank=self.rank - 1 + getattr(index, "rank", 0))

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other, width=self.width or (other.shape[-1] if isinstance(other, Tensor) else 0))

    def __getitem__(self, keys: Any) -> "Value":
        if isinstance(keys, Value):
            return self.pick(keys)
        result = self
        for axis, key in enumerate(keys if isinstance(keys, tuple) else [keys]):
            if key is None:
                result = result.op("Unsqueeze", [axis], rank=result.rank + 1)
            elif isinstance(key, int):
                return result.pick(key, axis)
            elif key != slice(None):
                width = len(range(self.width)[key]) if axis == result.rank - 1 else None
                result = result.op("Slice", [key.start or 0], [key.stop or _END], [axis], width=width)
        return result

    def to(self, dtype: torch.dtype) -> "Value":
        return self

    def float(self) -> "Value":
        return self

    def cos(self) -> "Value":
        return self.op("Cos")

    def sin(self) -> "Value":
        return self.op("Sin")

    @property
    def mT(self) -> "Value":
        """Around a convolution, which keeps the number of channels."""
        return self.op("Transpose", perm=[0, 2, 1])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Value":
        """Of the last axis."""
        return self.shaped(
            *[0] * (self.rank - 1), *(size if size > 0 else self.width // -math.prod(sizes) for size in sizes)
        )

    def flatten(self, start: int, end: int = -1) -> "Value":
        if (start, end) == (0, 1):
            return self.shaped(-1, self.width)
        return self.shaped(*[0] * (start % self.rank), -1)

    def split(self, sizes: Sequence[int], dim: int) -> list["Value"]:
        names = self.writer.emit("Split", [self, sizes], len(sizes), axis=dim)
        is_last = dim % self.rank == self.rank - 1
        return [
            Value(self.writer, name, self.rank, size if is_last else self.width)
            for name, size in zip(names, sizes, strict=True)
        ]

    def narrow(self, dim: int, start: int, length: int) -> "Value":
        return self.op("Slice", [start], [start + length], [dim])

    def roll(self, shift: int, dims: int) -> "Value":
        """Of the last axis."""
        return cat(self.split([self.width - shift, shift], dims)[::-1], dims)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Value":
        return _FUNCTIONS[function](*args, **kwargs or {})


def float_product(x: Value, weight: Tensor, bias: Tensor | None) -> Value:
    product = x.op("FusedMatMul", x.writer.weight(weight), transB=1, width=len(weight))
    return product if bias is None else product + bias


def int8_by_groups(x: Value, weight: Tensor, bias: Tensor | None) -> Value:
    """Weights and inputs have a scale for each group, so an outlier coarsens only its own. It is quick on few rows.

    Both are first turned by a Hadamard matrix, which spreads outliers, so that groups can be larger and faster.
    """
    turn = _hadamard(math.gcd(weight.shape[1], _HADAMARD_SIZE))
    weight = (weight.unflatten(1, (-1, len(turn))) @ turn).flatten(1)
    groups = F.pad(weight, (0, -weight.shape[1] % _INT8_GROUP)).unflatten(1, (-1, _INT8_GROUP))
    scales = groups.abs().amax(dim=2).clamp_(min=1e-20).div_(127)
    steps = groups.div_(scales[:, :, None]).add_(128.5).to(torch.uint8)
    sizes = {"N": len(weight), "K": weight.shape[1], "bits": 8, "block_size": _INT8_GROUP}
    turned = x.unflatten(-1, (weight.shape[1] // len(turn), len(turn))).op("MatMul", turn).flatten(-2)
    return turned.op(
        "MatMulNBits", x.writer.weight(steps), scales, None, None, bias, accuracy_level=4, width=len(weight), **sizes
    )


def _hadamard(size: int) -> Tensor:
    """Sylvester's, scaled to keep lengths. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


def largest_int8() -> int:
    """Without VNNI, pairs of products are summed in 16 bits, which all 8 would overflow."""
    return 127 if torch.cpu._is_vnni_supported() else 63


def int8_by_tensor(x: Value, weight: Tensor, bias: Tensor | None) -> Value:
    """Weights have a scale for each output, and inputs one in all. On many rows, it is twice as fast as by groups."""
    if x.has_peaks:  # so each row gets a scale of its own
        peaks = x.op("Abs").op("ReduceMax", [-1]) + 1e-20
        product = int8_by_tensor(x.op("Div", peaks), weight, None) * peaks
        return product if bias is None else product + bias
    scales = weight.abs().amax(dim=1).clamp(min=1e-20) / largest_int8()
    steps = (weight / scales[:, None]).round().to(torch.int8)
    return x.op("DynamicQuantizeMatMul", x.writer.weight(steps.T), scales, None, bias, width=len(weight))


class OnnxOps(Ops):
    """`Ops` on `Value`s. The layers in `int8` are multiplied by `product`, and all others in float32."""

    def __init__(self, int8: Collection[Linear], product: Product) -> None:
        self._int8, self._product = set(int8), product

    def matmul(self, x: Any, layer: Linear) -> Any:
        return (self._product if layer in self._int8 else float_product)(x, layer.weight, layer.bias)

    def norm(self, h: Any, layer: Any, dtype: torch.dtype, *, mish_plus: Any = None) -> Any:
        kind = "SimplifiedLayerNormalization" if layer.bias is None else "LayerNormalization"
        affine = [part for part in (layer.weight, layer.bias) if part is not None]
        if isinstance(layer, Modulation):  # a call has one request, and so one time
            affine = [part.shaped(-1) for part in affine]
        normed = h.op(kind, *affine, epsilon=layer.eps)  # quicker than the operator that adds too
        return normed if mish_plus is None else mish(normed) + mish_plus

    def convolve(self, x: Any, layer: Conv) -> Any:
        if layer.im2col:
            return super().convolve(x, layer)
        weight = layer.matmul.weight.view(layer.outputs, layer.taps, -1).mT.contiguous()
        sizes = {"dilations": [layer.dilation], "group": layer.groups, "width": layer.outputs}
        return x.mT.op("Conv", weight, layer.matmul.bias, **sizes).mT

    def rotate(self, parts: Sequence[Any], rotation: Any) -> list[Any]:
        size, turned = 2 * rotation[0].width, []
        cos, sin = (part[:, :, :, None] for part in rotation)
        for x in parts:
            head, rest = x.split([size, x.width - size], dim=2)
            even, odd = head.unflatten(2, (-1, 2)).split([1, 1], dim=3)
            head = (even * cos).op("Sub", odd * sin).op("Concat", odd * cos + even * sin, axis=3)
            turned.append(head.flatten(2).op("Concat", rest, axis=2, width=x.width))
        return turned

    def attention(self, query: Any, kv: Any, cache: Any, *, large_scores: bool = False) -> Any:
        """The cache is laid out for onnxruntime's kernel, and so does this itself."""
        return cache.attention(query, kv)


def cat(parts: Sequence[Value], dim: int) -> Value:
    is_last = dim % parts[0].rank == parts[0].rank - 1
    return parts[0].op("Concat", *parts[1:], axis=dim, width=sum(part.width for part in parts) if is_last else None)


def mish(x: Value, inplace: bool = False) -> Value:
    """tanh(softplus(x)) is 2 / (1 + sigmoid(-x)²) - 1, and only the sigmoid has a vector kernel."""
    falling = x.op("Neg").op("Sigmoid")
    return x * ((falling * falling + 1.0).op("Reciprocal") * 2.0 + -1.0)


_FUNCTIONS: dict[object, Callable[..., Value]] = {
    F.mish: mish,
    F.gelu: lambda x, approximate="none": replace(x.op("Gelu", approximate=approximate), has_peaks=True),
    F.silu: lambda x, inplace=False: x.op("QuickGelu", alpha=1.0),
    torch.cat: cat,
    torch.zeros_like: lambda x: x * 0.0,
}
