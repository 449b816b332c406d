"""Builds a network in Python, with no model file.

    graph = clinfer.Graph()
    image = graph.input("image", (1, 28, 28, 1))
    graph.output("features", graph.relu(graph.conv(image, filters, padding=1, layout="NHWC")))

With the onnx package, each layer is checked as it is added, so a mistake raises at the line that makes it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clinfer.aliases import aliases_of, by_name
from clinfer.building.calls import Callee
from clinfer.building.draft import Draft
from clinfer.errors import InvalidArgumentError, InvalidModelError
from clinfer.tensor_info import Dimension, DType, Quantization

Operand: TypeAlias = "Tensor | ArrayLike"
Sizes: TypeAlias = int | Sequence[int]
Layout: TypeAlias = Literal["NCHW", "NHWC"]


class Layer(TypedDict, total=False):
    """Every layer takes a `name`, shown in the placement and the profile, and a `backend` hint."""

    name: str
    backend: str


def _operator(op: str, *, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def apply(tensor: Tensor, other: Operand) -> Tensor:
        return tensor.graph.op(op, *((other, tensor) if reflected else (tensor, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a Graph. `shape` is None when even the rank is open."""

    graph: Graph = field(repr=False)
    name: str
    dtype: DType
    shape: tuple[Dimension, ...] | None
    quantization: Quantization | None = field(default=None, repr=False)
    """Of a quantised TFLite model's result."""

    # Makes NumPy leave `array + tensor` to the tensor.
    __array_ufunc__ = None

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)

    def __neg__(self) -> Tensor:
        return self.graph.op("Neg", self)


class _Results(dict[str, Tensor]):
    """A model's outputs by name. An alias also looks one up."""

    aliases: Mapping[str, str]

    def __missing__(self, name: str) -> Tensor:
        if name not in self.aliases:
            raise KeyError(f"the model has no output {name!r}, only {[*self, *self.aliases]}")
        return self[self.aliases[name]]


class Graph:
    """A network in the making. Wherever a layer takes a tensor, an array or a number is a constant."""

    def __init__(self, *, opset: int = 23) -> None:
        self._hints: dict[str, dict[str, str]] = {}
        """For each layer: its own, or those of the Graph that it calls."""
        self._draft = Draft(opset)
        self._serial = count(1)

    @property
    def hints(self) -> dict[str, str]:
        """The backend asked for, by node name."""
        return {
            name: hint
            for node in self._draft.nodes()
            for name, hint in self._hints.get(node.name, {}).items()
        }

    def input(self, name: str, shape: Sequence[Dimension], dtype: DTypeLike = "float32") -> Tensor:
        """A size that is a string or None is open."""
        self._draft.add_input(name, np.dtype(dtype), shape)
        return self._tensor(name)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(value, dtype)
        if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = f"constant:{next(self._serial)}"
        self._draft.add_constant(name, array)
        return self._tensor(name)

    def output(self, name: str, tensor: Operand) -> None:
        self._draft.add_output(name, self._operand(tensor).name)

    def to_onnx(self, outputs: Mapping[str, Tensor] | None = None) -> bytes:
        """The model; or, given `outputs`, only the layers and inputs that those need."""
        if outputs is None:
            return self._draft.serialize()
        return self._draft.part({name: self._operand(x).name for name, x in outputs.items()}).serialize()

    def op(self, op: str, /, *inputs: Operand | None, **keywords: Any) -> Tensor:
        """Any ONNX operator with one output. None leaves an input out; other keywords are attributes."""
        return self.multi_op(op, *inputs, outputs=1, **keywords)[0]

    def multi_op(
        self,
        op: str,
        /,
        *inputs: Operand | None,
        outputs: int,
        name: str = "",
        backend: str = "",
        **attributes: Any,
    ) -> tuple[Tensor, ...]:
        """Any ONNX operator, with its first `outputs` outputs."""
        name = name or f"{op}:{next(self._serial)}"
        # As in NumPy, Python's numbers take the type of the tensor that they must match.
        kinds = self._draft.input_kinds(op, len(inputs))
        dtypes = {kind: x.dtype for kind, x in zip(kinds, inputs, strict=True) if isinstance(x, Tensor)}
        operands = [
            "" if x is None else self._operand(x, dtypes.get(kind)).name
            for kind, x in zip(kinds, inputs, strict=True)
        ]
        results = self._draft.add_node(name, op, operands, outputs, attributes)
        if backend:
            self._hints[name] = {name: backend}
        return tuple(map(self._tensor, results))

    def call(
        self,
        model: str | os.PathLike[str] | bytes | Graph,
        inputs: Mapping[str, Operand],
        *,
        name: str = "",
        signature: str | None = None,
    ) -> dict[str, Tensor]:
        """An ONNX or TFLite model, or another Graph, as a layer. Returns its outputs by name.

        The model is copied into this Graph, and its nodes are named `name/...`.
        """
        if not isinstance(model, str | os.PathLike | bytes | Graph):
            raise InvalidArgumentError(f"a model is a path, bytes or a clinfer.Graph, got {type(model)}")
        if not isinstance(inputs, Mapping):
            raise InvalidArgumentError(f"inputs map the model's names to tensors, got {type(inputs)}")
        source = model.to_onnx() if isinstance(model, Graph) else model
        callee = Callee(source if isinstance(source, bytes) else Path(source), signature or "")
        name = name or f"Call:{next(self._serial)}"
        dtypes = {info.name: info.dtype for info in callee.inputs}
        given = by_name(inputs, aliases_of(callee.inputs))
        arguments = {own: self._operand(value, dtypes.get(own)).name for own, value in given.items()}
        tensors = map(self._tensor, self._draft.add_call(name, callee, arguments))
        if isinstance(model, Graph):
            self._hints[name] = {f"{name}/{node}": hint for node, hint in model.hints.items()}
        results = _Results(zip((info.name for info in callee.outputs), tensors, strict=True))
        results.aliases = aliases_of(callee.outputs)
        return results

    def conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes | Literal["same"] = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: Layout = "NCHW",
        **layer: Unpack[Layer],
    ) -> Tensor:
        """Weights are laid out like the input: [out, in, height, width] or [out, height, width, in]."""
        x = self._operand(x)
        weights = self._operand(weights, x.dtype)
        rank = len(x.shape or weights.shape or layout)
        x, weights = (self._channels_first(each, rank, layout, layer) for each in (x, weights))
        bias = None if bias is None else self._operand(bias, x.dtype)
        _check_channels(x, weights, bias, groups, layout)
        window = _window(rank, padding, strides=stride, dilations=dilation)
        y = self.op("Conv", x, weights, bias, group=groups, **window, **layer)
        return self._restored(y, rank, layout, layer)

    def pool(
        self,
        x: Operand,
        kind: Literal["max", "average"],
        size: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Sizes | Literal["same"] = 0,
        layout: Layout = "NCHW",
        **layer: Unpack[Layer],
    ) -> Tensor:
        """The stride is the window's size unless it is given."""
        if kind not in ("max", "average"):
            raise InvalidModelError(f"expected the pooling 'max' or 'average', got {kind!r}")
        x = self._operand(x)
        rank = len(x.shape or layout) if x.shape or isinstance(size, int) else len(size) + 2
        x = self._channels_first(x, rank, layout, layer)
        window = _window(rank, padding, kernel_shape=size, strides=size if stride is None else stride)
        return self._restored(self.op(f"{kind.title()}Pool", x, **window, **layer), rank, layout, layer)

    def dense(
        self, x: Operand, weights: Operand, bias: Operand | None = None, **layer: Unpack[Layer]
    ) -> Tensor:
        """`x @ weights + bias`, with weights of [in, out]."""
        y = self.op("MatMul", x, weights, **layer)
        return y if bias is None else self.op("Add", y, bias, backend=layer.get("backend", ""))

    def add(self, a: Operand, b: Operand, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Add", a, b, **layer)

    def sub(self, a: Operand, b: Operand, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Sub", a, b, **layer)

    def mul(self, a: Operand, b: Operand, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Mul", a, b, **layer)

    def div(self, a: Operand, b: Operand, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Div", a, b, **layer)

    def relu(self, x: Operand, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Relu", x, **layer)

    def sigmoid(self, x: Operand, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Sigmoid", x, **layer)

    def tanh(self, x: Operand, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Tanh", x, **layer)

    def gelu(self, x: Operand, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Gelu", x, **layer)

    def softmax(self, x: Operand, axis: int = -1, **layer: Unpack[Layer]) -> Tensor:
        return self.op("Softmax", x, axis=axis, **layer)

    def reshape(self, x: Operand, shape: Sequence[int], **layer: Unpack[Layer]) -> Tensor:
        return self.op("Reshape", x, np.array(shape, np.int64), **layer)

    def _tensor(self, name: str) -> Tensor:
        info = self._draft.describe(name)
        return Tensor(self, name, info.dtype, info.shape, info.quantization)

    def _operand(self, value: Operand, dtype: DType | None = None) -> Tensor:
        if isinstance(value, Tensor):
            if value.graph is not self:
                raise InvalidModelError(f"tensor {value.name!r} belongs to another Graph")
            return value
        adapts = dtype is not None and (dtype.kind == "f" or np.asarray(value).dtype.kind != "f")
        return self.constant(value, dtype if adapts else None)

    def _channels_first(self, x: Tensor, rank: int, layout: Layout, layer: Layer) -> Tensor:
        if layout not in ("NCHW", "NHWC"):
            raise InvalidModelError(f"expected the layout 'NCHW' or 'NHWC', got {layout!r}")
        if rank < 3 or (x.shape is not None and len(x.shape) != rank):
            raise InvalidModelError(f"expected a tensor laid out as {layout}, got the shape {x.shape}")
        if layout == "NCHW":
            return x
        last = rank - 1
        # Constant weights are transposed at load, so no backend runs that node.
        backend = "" if self._draft.is_constant(x.name) else layer.get("backend", "")
        return self.op("Transpose", x, perm=[0, last, *range(1, last)], backend=backend)

    def _restored(self, y: Tensor, rank: int, layout: Layout, layer: Layer) -> Tensor:
        if layout == "NCHW":
            return y
        return self.op("Transpose", y, perm=[0, *range(2, rank), 1], backend=layer.get("backend", ""))


def _window(rank: int, padding: Sizes | Literal["same"], **sizes: Sizes) -> dict[str, Any]:
    def per_axis(value: Sizes) -> list[int]:
        return [value] * (rank - 2) if isinstance(value, int) else list(value)

    attributes = {key: per_axis(value) for key, value in sizes.items()}
    if isinstance(padding, str):
        if padding != "same":
            raise InvalidModelError(f"expected sizes or 'same' for the padding, got {padding!r}")
        return {**attributes, "auto_pad": "SAME_UPPER"}
    pads = per_axis(padding)
    return {**attributes, "pads": pads * 2 if len(pads) == len(per_axis(0)) else pads}


def _check_channels(x: Tensor, weights: Tensor, bias: Tensor | None, groups: int, layout: Layout) -> None:
    (_, channels, *_), (filters, per_group, *_) = (each.shape or (None, None) for each in (x, weights))
    if isinstance(channels, int) and isinstance(per_group, int) and channels != per_group * groups:
        raise InvalidModelError(
            f"the weights, read as {layout}, expect {per_group * groups} input channels, got {channels}"
        )
    if isinstance(filters, int) and bias and bias.shape not in (None, (filters,)):
        raise InvalidModelError(
            f"expected a bias of shape {(filters,)}, one for each filter, got {bias.shape}"
        )
