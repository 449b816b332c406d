"""The ONNX model behind a Graph. What ONNX's rules refuse is not added."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, Dimension, DType


class Draft:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._types: dict[str, onnx.TypeProto] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        self._nodes: dict[str, onnx.NodeProto] = {}
        self._inputs: list[str] = []
        self._outputs: list[str] = []

    def describe(self, name: str) -> tuple[DType, tuple[Dimension, ...] | None]:
        tensor = self._types[name].tensor_type
        shape = tuple(
            d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
        )
        return helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape if tensor.HasField("shape") else None

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def input_kinds(self, op: str, count: int) -> list[str]:
        """A label for each input; those with the same label must have the same type."""
        kinds = [formal.type_str for formal in self._schema(op).inputs] or [""]
        return [kinds[min(index, len(kinds) - 1)] for index in range(count)]

    def add_input(self, name: str, dtype: DType, shape: Sequence[Dimension]) -> None:
        sizes = [int(size) if isinstance(size, np.integer) else size for size in shape]
        if not all(
            size is None or isinstance(size, str) or (isinstance(size, int) and size >= 0) for size in sizes
        ):
            raise InvalidModelError(
                f"input {name!r}: expected sizes of 0 or more, or a name or None for an open one; got {shape}"
            )
        self._define(name, helper.make_tensor_type_proto(_element_type(dtype), sizes))
        self._inputs.append(name)

    def add_constant(self, name: str, value: Array) -> None:
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
        self._define(name, helper.make_tensor_type_proto(_element_type(value.dtype), value.shape))
        self._constants[name] = numpy_helper.from_array(value, name)

    def add_output(self, name: str, source: str) -> None:
        self._define(name, self._types[source])
        self._nodes[f"output:{name}"] = helper.make_node("Identity", [source], [name], f"output:{name}")
        self._outputs.append(name)

    def add_node(
        self, name: str, op: str, inputs: Sequence[str], outputs: int, attributes: Mapping[str, Any]
    ) -> list[str]:
        if name in self._nodes:
            raise InvalidModelError(f"there is already a layer named {name!r}")
        schema = self._schema(op)
        results = [f"{name}:{index}" for index in range(outputs)]
        node = helper.make_node(op, inputs, results, name)
        types = {each: self._types[each] for each in inputs if each}
        data = {each: self._constants[each] for each in inputs if each in self._constants}
        try:
            node.attribute.extend(_attribute(schema, key, value) for key, value in attributes.items())
            inferred = shape_inference.infer_node_outputs(schema, node, types, data)
            self._check_results(node, inferred)
        except (onnx.checker.ValidationError, shape_inference.InferenceError, TypeError, ValueError) as error:
            given = ", ".join("{} {}".format(*self.describe(each)) for each in inputs if each)
            raise InvalidModelError(f"cannot add {op} of {given or 'no inputs'}: {error}") from None
        for result in results:
            self._define(result, inferred[result])
        self._nodes[name] = node
        return results

    def nodes(self) -> list[onnx.NodeProto]:
        """The nodes that an output depends on."""
        needed, nodes = set(self._outputs), []
        for node in reversed(self._nodes.values()):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        return nodes[::-1]

    def part(self, outputs: Mapping[str, str]) -> "Draft":
        """A copy with these outputs, by their sources, and without the inputs that they do not need."""
        part = Draft(self._opset)
        part._types = {name: proto for name, proto in self._types.items() if name not in self._outputs}
        part._nodes = {name: node for name, node in self._nodes.items() if node.output[0] in part._types}
        part._constants = self._constants
        for name, source in outputs.items():
            part.add_output(name, source)
        read = {name for node in part.nodes() for name in node.input}
        part._inputs = [name for name in self._inputs if name in read]
        return part

    def serialize(self) -> bytes:
        if not self._outputs:
            raise InvalidModelError("the graph has no outputs; add one with graph.output(name, tensor)")
        nodes = self.nodes()
        read = {name for node in nodes for name in node.input}
        graph = helper.make_graph(
            nodes,
            "graph",
            [helper.make_value_info(name, self._types[name]) for name in self._inputs],
            [helper.make_value_info(name, self._types[name]) for name in self._outputs],
            [tensor for name, tensor in self._constants.items() if name in read],
        )
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", self._opset)])
        return bytes(model.SerializeToString())

    def _schema(self, op: str) -> onnx.defs.OpSchema:
        if onnx.defs.has(op, self._opset):
            return onnx.defs.get_schema(op, self._opset)
        known = [schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain]
        similar = ", ".join(difflib.get_close_matches(op, known)) or "none"
        raise InvalidModelError(f"ONNX opset {self._opset} has no operator {op!r}; similar names: {similar}")

    def _define(self, name: str, proto: onnx.TypeProto) -> None:
        if not name or name in self._types:
            raise InvalidModelError(f"expected a new name for the tensor, got {name!r}")
        self._types[name] = proto

    def _check_results(self, node: onnx.NodeProto, inferred: Mapping[str, onnx.TypeProto]) -> None:
        """The mistakes that ONNX's inference lets through."""
        for name in node.output:
            tensor = inferred.get(name, onnx.TypeProto()).tensor_type
            if not tensor.elem_type:
                raise ValueError("its result is not a tensor of a known type")
            sizes = [d.dim_value for d in tensor.shape.dim if d.HasField("dim_value")]
            if any(size < 0 for size in sizes):
                raise ValueError(f"its result would have the sizes {sizes}")
            if node.op_type == "Reshape" and tensor.HasField("shape") and len(sizes) == len(tensor.shape.dim):
                before = self.describe(node.input[0])[1]
                known = [size for size in before or () if isinstance(size, int)]
                if tuple(known) == before and math.prod(known) != math.prod(sizes):
                    raise ValueError(f"the shape {tuple(sizes)} has a different number of elements")


def _element_type(dtype: DType) -> int:
    try:
        return helper.np_dtype_to_tensor_dtype(dtype)
    except ValueError:
        raise InvalidModelError(f"ONNX has no element type for {dtype}") from None


def _attribute(schema: onnx.defs.OpSchema, key: str, value: Any) -> onnx.AttributeProto:
    if key not in schema.attributes:
        raise ValueError(f"it has no attribute {key!r}, only {sorted(schema.attributes)}")
    kind: Any = schema.attributes[key].type
    match kind.name:
        case "FLOAT":
            value = float(value)
        case "FLOATS":
            value = [float(each) for each in value]
        case "TENSOR":
            value = numpy_helper.from_array(np.asarray(value))
        case "INT" if isinstance(value, np.dtype | type):
            value = _element_type(np.dtype(value))
    return helper.make_attribute(key, value, attr_type=kind.value)
