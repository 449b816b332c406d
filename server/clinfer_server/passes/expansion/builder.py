"""What an expansion writes its nodes with."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx.helper import np_dtype_to_tensor_dtype

from clinfer.tensor_info import Array, Dimension, DType
from clinfer_server.graph import Node
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.structure import Names
from clinfer_server.passes.expansion.known_tensors import KnownTensors
from clinfer_server.passes.expansion.opsets import input_names

Operand: TypeAlias = str | Array | np.generic
"""A tensor's name, or a constant."""


class Builder(Emitter):
    """An emitter for one node, which writes for the file's opset.

    `tensors` describes the graph's tensors and the emitted ones, and `values` has the constants. A method
    that needs what is not known, or what the opset lacks, raises ValueError.
    """

    def __init__(self, node: Node, names: Names, tensors: KnownTensors) -> None:
        super().__init__(names, node.name)
        self.node, self.tensors, self.values, self.opset = (
            node,
            tensors,
            tensors.constants,
            tensors.opsets[""],
        )

    def emit(self, op: str, *inputs: Operand, output: str = "", **attributes: Any) -> str:
        return self.emit_many(op, *inputs, outputs=[output], **attributes)[0]

    def emit_many(
        self, op: str, *inputs: Operand, outputs: int | Sequence[str], **attributes: Any
    ) -> tuple[str, ...]:
        """Append a node with this many outputs, or with these, of which "" gets a new name.

        What is an attribute in some opsets and an input in others, like `axes`, may be given as either.
        An attribute that is None is left out.
        """
        if not self.has(op):
            raise ValueError(f"opset {self.opset} has no {op}")
        given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        attributes = {
            key: tuple(value) if isinstance(value, list | range) else value
            for key, value in attributes.items()
            if value is not None
        }
        self._respell(op, given, attributes)
        while given and not given[-1]:
            given.pop()
        name = self.names.fresh(f"{self.prefix}/{op}")
        first, *others = [""] * outputs if isinstance(outputs, int) else outputs
        results = first or name, *(each or self.names.fresh(name) for each in others)
        self.nodes.append(Node(name, op, tuple(given), results, attributes))
        self.tensors.add_node(self.nodes[-1])
        return results

    def _respell(self, op: str, inputs: list[str], attributes: dict[str, Any]) -> None:
        formal = input_names(op, self.opset)
        for index, key in enumerate(formal):
            if key in attributes:
                value = np.asarray(attributes.pop(key))
                is_real = value.size and value.dtype.kind == "f"
                inputs += [""] * (index + 1 - len(inputs))
                inputs[index] = self.constant(value.astype(self.dtype(inputs[0]) if is_real else np.int64))
        if len(newest := input_names(op)) > len(formal):
            for key, name in zip(newest[len(formal) :], inputs[len(formal) :], strict=False):
                if name:
                    value = self.value(name)
                    attributes[key] = tuple(value.tolist()) if value.ndim else value.item()
            del inputs[len(formal) :]

    def constant(self, value: Array | np.generic) -> str:
        self.tensors.add_constant(name := super().constant(value), self.constants[name])
        return name

    def has(self, op: str) -> bool:
        return onnx.defs.has(op, self.opset)

    def wants(self, index: int) -> bool:
        """Whether the node has this output."""
        return any(self.node.outputs[index : index + 1])

    def value(self, name: str) -> Array:
        if name not in self.values:
            raise ValueError(f"{name!r} is not a constant")
        return self.values[name]

    def dtype(self, name: str) -> DType:
        if (dtype := self.tensors.dtype(name)) is None:
            raise ValueError(f"the type of {name!r} is not known")
        return dtype

    def shape(self, name: str) -> tuple[Dimension, ...]:
        if (info := self.tensors.get(name)) is None or info.shape is None:
            raise ValueError(f"the rank of {name!r} is not known")
        return info.shape

    def rank(self, name: str) -> int:
        return len(self.shape(name))

    def fixed_size(self, name: str, axis: int) -> int:
        if not isinstance(size := self.shape(name)[axis], int):
            raise ValueError(f"axis {axis} of {name!r} has an open size")
        return size

    def cast(self, x: str, dtype: DTypeLike) -> str:
        """A Cast that changes nothing is removed later."""
        return self.emit("Cast", x, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def working_type(self, x: str) -> DType:
        """The type that a fused operator computes in: at least float32."""
        dtype = self.dtype(x)
        return dtype if dtype == np.float64 else np.dtype(np.float32)

    def widened(self, x: str) -> str:
        """The tensor in its `working_type`. One that is left out stays so."""
        return x if not x or self.dtype(x) == self.working_type(x) else self.cast(x, self.working_type(x))

    def narrowed(self, y: str, like: str) -> str:
        """Undoes `widened`: the result in the type of the tensor that it came from."""
        return y if self.dtype(like) == self.working_type(like) else self.cast(y, self.dtype(like))

    def add(self, x: str, *others: str) -> str:
        """The sum, from left to right, of those that are not left out."""
        for other in filter(None, others):
            x = self.emit("Add", x, other)
        return x

    def reshape(self, x: str, *sizes: int | str) -> str:
        """A size is a number, with Reshape's meanings of 0 and -1, or a result of `size`."""
        if all(isinstance(size, int) for size in sizes):
            return self.emit("Reshape", x, np.array(sizes, np.int64))
        vectors = (size if isinstance(size, str) else np.array([size], np.int64) for size in sizes)
        return self.emit("Reshape", x, self.emit("Concat", *vectors, axis=0))

    def transpose(self, x: str, *order: int) -> str:
        return self.emit("Transpose", x, perm=order)

    def split(self, x: str, sizes: Sequence[int], axis: int) -> tuple[str, ...]:
        return self.emit_many("Split", x, outputs=len(sizes), split=tuple(sizes), axis=self.axis(x, axis))

    def axis(self, x: str, axis: int) -> int:
        """The axis as this opset can name it: axes count from the end only since opset 11."""
        return axis if self.opset >= 11 else range(self.rank(x))[axis]
