"""The ONNX model behind a Graph. What is known to be wrong is not added."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from clinfer.building import messages, spec
from clinfer.building.calls import CALL, DOMAIN, Callee
from clinfer.building.onnx_file import serialize
from clinfer.building.onnx_pb2 import GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto
from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, Dimension, DType, TensorInfo

T = TypeVar("T")

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_DEFAULT_TYPES = {"ConstantOfShape": "float32", "QuantizeLinear": "uint8"}
_TYPE_SOURCES = {"DequantizeLinear": 1}
"""The input whose type the result has by default, where the signature does not say so."""


class Draft:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._signatures = spec.signatures(opset)
        self._tensors: dict[str, TensorInfo] = {}
        self._constants: dict[str, TensorProto] = {}
        self._nodes: dict[str, NodeProto] = {}
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        self._infer = None
        if find_spec("onnx"):
            from clinfer.building import inference

            self._infer = inference.infer_results if inference.knows(opset) else None

    def describe(self, name: str) -> TensorInfo:
        return self._tensors[name]

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def input_kinds(self, op: str, count: int) -> list[str]:
        """A label for each input; those with the same label must have the same type."""
        return _repeating_last(self._signature(op).inputs or [""], count)

    def add_input(self, name: str, dtype: DType, shape: Sequence[Dimension]) -> None:
        sizes = [int(size) if isinstance(size, np.integer) else size for size in shape]
        if not all(
            size is None or isinstance(size, str) or (isinstance(size, int) and size >= 0) for size in sizes
        ):
            raise InvalidModelError(
                f"input {name!r}: expected sizes of 0 or more, or a name or None for an open one; got {shape}"
            )
        self._define(TensorInfo(name, spec.element_type(spec.element_code(dtype)), tuple(sizes)))
        self._inputs.append(name)

    def add_constant(self, name: str, value: Array) -> None:
        tensor = messages.to_tensor(name, value)
        self._define(TensorInfo(name, spec.element_type(tensor.data_type), value.shape))
        self._constants[name] = tensor

    def add_output(self, name: str, source: str) -> None:
        self._define(replace(self._tensors[source], name=name))
        node = NodeProto(op_type="Identity", input=[source], output=[name], name=f"output:{name}")
        self._nodes[node.name] = node
        self._outputs.append(name)

    def add_node(
        self, name: str, op: str, inputs: Sequence[str], outputs: int, attributes: Mapping[str, Any]
    ) -> list[str]:
        node, kinds = self._new_node(name, op, inputs, outputs), self._signature(op).attributes
        given = {each: self._tensors[each] for each in inputs if each}
        try:
            for key, value in attributes.items():
                if key not in kinds:
                    raise ValueError(f"it has no attribute {key!r}, only {sorted(kinds)}")
                node.attribute.append(messages.to_attribute(key, kinds[key], value))
            infer = self._infer
            results = infer(node, self._opset, given, self._constants) if infer else self._typed_results(node)
        except (TypeError, ValueError) as error:
            types = ", ".join(f"{given[each].dtype} {given[each].shape}" for each in inputs if each)
            raise InvalidModelError(f"cannot add {op} of {types or 'no inputs'}: {error}") from None
        return self._add(node, results)

    def add_call(self, name: str, callee: Callee, arguments: Mapping[str, str]) -> list[str]:
        """`arguments` has a tensor for each of the callee's inputs. A file is held once for all its calls."""
        results = callee.results({own: self._tensors[each] for own, each in arguments.items()})
        file = f"model:{hashlib.sha256(callee.contents).hexdigest()}"
        node = self._new_node(name, CALL, [file, *arguments.values()], len(results))
        node.domain = DOMAIN
        node.attribute.append(messages.to_attribute("inputs", messages.STRINGS, list(arguments)))
        node.attribute.append(messages.to_attribute("outputs", messages.STRINGS, [r.name for r in results]))
        node.attribute.append(messages.to_attribute("signature", messages.STRING, callee.signature))
        if file not in self._constants:
            self.add_constant(file, np.frombuffer(callee.contents, np.uint8))
        return self._add(node, [replace(r, name=each) for r, each in zip(results, node.output, strict=True)])

    def nodes(self) -> list[NodeProto]:
        """The nodes that an output depends on."""
        needed, nodes = set(self._outputs), []
        for node in reversed(self._nodes.values()):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        return nodes[::-1]

    def part(self, outputs: Mapping[str, str]) -> "Draft":
        """A copy with these outputs, by their sources, and without the inputs that they do not need."""
        part = copy.copy(self)
        part._tensors = {name: info for name, info in self._tensors.items() if name not in self._outputs}
        part._nodes = {name: node for name, node in self._nodes.items() if node.output[0] in part._tensors}
        part._outputs = []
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
        opsets = {"": self._opset} | {node.domain: 1 for node in nodes if node.domain}
        model = ModelProto(
            ir_version=spec.ir_version(self._opset),
            opset_import=[OperatorSetIdProto(domain=each, version=opsets[each]) for each in opsets],
            graph=GraphProto(
                name="graph",
                node=nodes,
                input=[messages.to_value_info(self._tensors[name]) for name in self._inputs],
                output=[messages.to_value_info(self._tensors[name]) for name in self._outputs],
            ),
        )
        for name, tensor in self._constants.items():
            if name in read:
                model.graph.initializer.add().CopyFrom(tensor)
        return serialize(model)

    def _signature(self, op: str) -> spec.Signature:
        if op not in self._signatures:
            similar = ", ".join(spec.similar_operators(op)) or "none"
            raise InvalidModelError(
                f"ONNX opset {self._opset} has no operator {op!r}; similar names: {similar}"
            )
        return self._signatures[op]

    def _new_node(self, name: str, op: str, inputs: Sequence[str], outputs: int) -> NodeProto:
        if name in self._nodes:
            raise InvalidModelError(f"there is already a layer named {name!r}")
        return NodeProto(name=name, op_type=op, input=inputs, output=[f"{name}:{i}" for i in range(outputs)])

    def _add(self, node: NodeProto, results: Sequence[TensorInfo]) -> list[str]:
        for result in results:
            self._define(result)
        self._nodes[node.name] = node
        return list(node.output)

    def _define(self, info: TensorInfo) -> None:
        if not info.name or info.name in self._tensors:
            raise InvalidModelError(f"expected a new name for the tensor, got {info.name!r}")
        self._tensors[info.name] = info

    def _typed_results(self, node: NodeProto) -> list[TensorInfo]:
        """What follows from the operator's signature alone: the results' types, and no shapes."""
        op, given = node.op_type, [self._tensors[each].dtype if each else None for each in node.input]
        known: dict[str | int, DType] = {}
        for kind, dtype in zip(self.input_kinds(op, len(given)), given, strict=True):
            if dtype is not None:
                known.setdefault(kind, dtype)
        default = given[_TYPE_SOURCES[op]] if op in _TYPE_SOURCES else _DEFAULT_TYPES.get(op)
        for each in node.attribute:
            if code := each.t.data_type or (each.i if each.name in _TYPE_ATTRIBUTES else 0):
                default = spec.element_type(code)
        kinds = _repeating_last(self._signature(op).outputs, len(node.output))
        dtypes = [
            spec.element_type(each) if isinstance(each, int) else known.get(each, default) for each in kinds
        ]
        if any(dtype is None for dtype in dtypes):
            raise ValueError("it takes the onnx package to tell its result's type; install that")
        return [
            TensorInfo(name, np.dtype(each), None) for name, each in zip(node.output, dtypes, strict=True)
        ]


def _repeating_last(formals: Sequence[T], count: int) -> list[T]:
    """An operator's last input or output may stand for a list."""
    return [formals[min(index, len(formals) - 1)] for index in range(count)]
