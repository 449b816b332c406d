"""Collects the ONNX nodes of a translation. Constants stay arrays until a node reads them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from clinfer.tensor_info import Array, Quantization, TensorInfo
from clinfer_server.formats.tflite.variables import Variables
from clinfer_server.graph import Graph, Node, limits
from clinfer_server.graph.structure import Names

_OPSET = 21
_END = int(np.iinfo(np.int32).max)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Stored integers that stand for real numbers. They are dequantised where a node reads them."""

    stored: "str | Array"
    dtype: np.dtype[Any]
    quantization: Quantization


Value: TypeAlias = str | Array | Quantized
"""A tensor's name, a constant, or either of them quantised."""


class Complex(NamedTuple):
    real: Value
    imaginary: Value


# Arithmetic on sizes and axes is done at once, so that ONNX's inference sees constants.
_ON_SMALL_INTEGERS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Equal": np.equal,
    "Less": np.less,
    "And": np.logical_and,
    "ReduceSum": lambda x, axes=(), keepdims=1: x.sum(tuple(axes) or None, x.dtype, keepdims=keepdims),
    "Where": np.where,
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
}


def int64(values: ArrayLike) -> Array:
    return np.array(values, np.int64)


def float32(values: ArrayLike) -> Array:
    return np.array(values, np.float32)


@dataclass
class ModelTotals:
    """The names in use, the opsets, the resources, and the counts for limits, across a model's graphs."""

    file_size: int
    names: Names = field(default_factory=Names)
    opsets: dict[str, int] = field(default_factory=lambda: {"": _OPSET})
    resources: dict[Hashable, Sequence[Array]] = field(default_factory=dict)
    """A variable's value, or a hash table's keys and values."""
    is_initialising: bool = False
    """Whether the subgraph that sets the resources is being translated."""
    variables: Variables = field(init=False)
    nodes: int = 0
    constant_elements: int = 0

    def count_node(self) -> None:
        self.nodes += 1
        limits.check_node_count(self.nodes)

    def count_constant(self, elements: int) -> None:
        self.constant_elements += elements
        limits.check_expansion(self.constant_elements - 2 * self.file_size)


class Builder:
    """New nodes and tensors are named after `prefix`."""

    def __init__(self, totals: ModelTotals) -> None:
        self.totals = totals
        self.prefix = ""
        self._nodes: list[Node] = []
        self._constants: dict[str, Array] = {}
        self._named: dict[int, tuple[Value, str]] = {}

    def op(self, op: str, *inputs: Value | None, **attributes: Any) -> Value:
        small = all(
            isinstance(x, np.ndarray) and x.dtype.kind in "ib" and x.size <= limits.MAX_RANK for x in inputs
        )
        if small and op in _ON_SMALL_INTEGERS and "noop_with_empty_axes" not in attributes:
            return np.asarray(_ON_SMALL_INTEGERS[op](*inputs, **attributes))
        return self.multi_op(op, *inputs, outputs=1, **attributes)[0]

    def multi_op(
        self, op: str, *inputs: Value | None, outputs: int, domain: str = "", **attributes: Any
    ) -> list[Value]:
        names = tuple("" if value is None else self.name(value) for value in inputs)
        node = self.totals.names.fresh(f"{self.prefix}/{op}")
        results = tuple(self.totals.names.fresh(f"{node}:{index}") for index in range(outputs))
        attributes = {
            key: tuple(value) if isinstance(value, list) else value for key, value in attributes.items()
        }
        self.add(Node(node, op, names, results, attributes, domain))
        return list(results)

    def add(self, node: Node) -> None:
        self.totals.count_node()
        self._nodes.append(node)

    def name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self._named:
            if isinstance(value, Quantized):
                name = self.name(
                    self._convert("DequantizeLinear", value.stored, value.dtype, value.quantization)
                )
            else:
                self.totals.count_constant(value.size)
                name = self.totals.names.fresh(f"{self.prefix}/constant")
                self._constants[name] = np.asarray(value, order="C")
            # The value is kept so that its id stays its own.
            self._named[id(value)] = value, name
        return self._named[id(value)][1]

    def quantize(self, value: Value, dtype: np.dtype[Any], quantization: Quantization) -> Quantized:
        stored = self.name(self._convert("QuantizeLinear", value, dtype, quantization))
        return Quantized(stored, dtype, quantization)

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        if isinstance(value, np.ndarray) and np.can_cast(value.dtype, dtype):
            self.totals.count_constant(value.size)
            return value.astype(dtype)
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, value: Value, perm: Sequence[int]) -> Value:
        """Constant weights are rearranged as they are stored, so 8-bit ones stay 8-bit."""
        if isinstance(value, np.ndarray):
            return value.transpose(perm)
        if isinstance(value, Quantized) and isinstance(value.stored, np.ndarray):
            axis = value.quantization.axis
            quantization = replace(value.quantization, axis=None if axis is None else perm.index(axis))
            return Quantized(value.stored.transpose(perm), value.dtype, quantization)
        return self.op("Transpose", value, perm=list(perm))

    def reshape(self, value: Value, shape: Value | list[int]) -> Value:
        target = int64(shape) if isinstance(shape, list) else shape
        if isinstance(value, np.ndarray) and isinstance(target, np.ndarray):
            return value.reshape(target)
        # In TFLite a 0 is a size, where ONNX would by default copy the input's.
        has_no_zero = isinstance(target, np.ndarray) and target.all()
        return self.op("Reshape", value, target, **({} if has_no_zero else {"allowzero": 1}))

    def vector(self, parts: Iterable[Value | int]) -> Value:
        """Sizes, given as numbers and as one-element tensors, in one tensor."""
        return self.op("Concat", *(int64([x]) if isinstance(x, int) else x for x in parts), axis=0)

    def slice(self, value: Value, axis: int, start: int, end: int = _END, step: int = 1) -> Value:
        return self.op("Slice", value, *(int64([each]) for each in (start, end, axis, step)))

    def positions(self, size: Value | int, step: int = 1) -> Value:
        """From 0 to below the size, which is a number or a one-element tensor."""
        return self.op("Range", int64(0), self.reshape(self.vector([size]), []), int64(step))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """The vector, shaped so that it broadcasts along that axis of a tensor."""
        return self.reshape(vector, [-1] + [1] * (rank - 1 - axis))

    def nested(
        self,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        build: Callable[["Builder", list[Value]], Sequence[Value]],
    ) -> Graph:
        """A subgraph with these inputs and outputs, under fresh names."""
        inputs, outputs = (
            [replace(info, name=self.totals.names.fresh(info.name)) for info in each]
            for each in (inputs, outputs)
        )
        inner = Builder(self.totals)
        inner.prefix = self.prefix
        results = build(inner, [info.name for info in inputs])
        return inner.finish(inputs, list(zip(outputs, results, strict=True)))

    def finish(self, inputs: Sequence[TensorInfo], outputs: Sequence[tuple[TensorInfo, Value]]) -> Graph:
        for info, value in outputs:
            if info.name != self.name(value):
                node = self.totals.names.fresh(f"{info.name}/Identity")
                self.add(Node(node, "Identity", (self.name(value),), (info.name,)))
        infos = [*inputs, *(info for info, _ in outputs)]
        return Graph(
            tuple(self._nodes),
            tuple(info.name for info in inputs),
            tuple(info.name for info, _ in outputs),
            self._constants,
            {info.name: info for info in infos},
            self.totals.opsets,
        )

    def _convert(self, op: str, value: Value, dtype: np.dtype[Any], quantization: Quantization) -> Value:
        scale, zero_point = np.array(quantization.scale, np.float32), np.array(quantization.zero_point, dtype)
        if quantization.axis is None:
            return self.op(op, value, scale.reshape(()), zero_point.reshape(()))
        return self.op(op, value, scale, zero_point, axis=quantization.axis)
