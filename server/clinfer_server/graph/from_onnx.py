"""ONNX protobuf -> Graph. Names become unique across all subgraphs, and function calls are inlined."""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from clinfer.errors import InvalidModelError, UnsupportedError
from clinfer.tensor_info import Array, Dimension, DType, TensorInfo
from clinfer_server.graph import limits
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.onnx_proto import graphs_in
from clinfer_server.graph.structure import Names, topologically_sorted

TensorReader = Callable[[onnx.TensorProto], Array]

_DTYPES = {code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()}
_MOST_MERGED_BYTES = 128
_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": np.object_}


def from_model(model: onnx.ModelProto, read_tensor: TensorReader) -> Graph:
    """The model's graph, with `tensors` as the file declares them."""
    opsets = _opsets(entry for function in model.functions for entry in function.opset_import)
    opsets |= _opsets(model.opset_import)
    nodes = (node for graph in graphs_in(model.graph) for node in graph.node)
    if "com.microsoft" not in opsets and any(node.domain == "com.microsoft" for node in nodes):
        opsets["com.microsoft"] = 1  # its only version, which ONNX Runtime's older tools did not name
    converter = _Converter(opsets, read_tensor, model.functions, model.graph.node)
    return converter.graph(model.graph, _NameScope())


def from_function(
    function: onnx.FunctionProto, call: onnx.NodeProto, defaults: Iterable[AttributeProto]
) -> Graph:
    """The function's body for one call, over the inputs and outputs that the call does not leave out."""
    converter = _Converter(_opsets(function.opset_import), numpy_helper.to_array, (), ())
    scope = _NameScope()
    inputs = [
        converter.define(formal, scope) if actual else ""
        for formal, actual in zip(function.input, call.input, strict=False)
    ]
    outputs = converter.call(function, inputs, call.output, [*defaults, *call.attribute], scope)
    return converter.finish(scope, filter(None, inputs), outputs)


def element_type(name: str, code: int) -> DType:
    if code not in _DTYPES:
        raise InvalidModelError(f"tensor {name!r} has the unknown element type {code}")
    return _DTYPES[code]


def tensor_info(name: str, proto: onnx.TypeProto) -> TensorInfo | None:
    """None for what is not a tensor, or has no known element type."""
    tensor = proto.tensor_type
    if not tensor.elem_type:
        return None
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorInfo(name, element_type(name, tensor.elem_type), shape)


def _dimension(proto: onnx.TensorShapeProto.Dimension) -> Dimension:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    name = _text(proto.dim_param)
    return None if name in ("", "?", "-1", "None") else name


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not UTF-8."""
    if isinstance(name, bytes):
        raise InvalidModelError(f"the model is damaged: the name {name[:80]!r} is not UTF-8")
    return name


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in entries}


@dataclass
class _NameScope:
    """A graph under construction, as seen from its own nodes or from a function inlined into it."""

    names: ChainMap[str, str] = field(default_factory=lambda: ChainMap({"": ""}))
    arguments: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 0
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    tensors: dict[str, TensorInfo] = field(default_factory=dict)

    def __post_init__(self) -> None:
        limits.check_nesting(self.depth)

    def resolve(self, name: str, reader: str) -> str:
        if name not in self.names:
            raise InvalidModelError(f"{reader} needs tensor {name!r}, which nothing in the model produces")
        return self.names[name]


class _Converter:
    def __init__(
        self,
        opsets: Mapping[str, int],
        read_tensor: TensorReader,
        functions: Iterable[onnx.FunctionProto],
        top_nodes: Iterable[onnx.NodeProto],
    ) -> None:
        self._opsets = opsets
        self._read_tensor = read_tensor
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._tensor_names = Names()
        # Hints address nodes by name, so no made-up name may take one of the user's.
        self._reserved = {node.name for node in top_nodes if node.name}
        self._node_names = Names(self._reserved)
        self._node_count = 0
        self._sparse_elements = 0

    def graph(self, proto: onnx.GraphProto, scope: _NameScope) -> Graph:
        for tensor in proto.initializer:
            scope.constants[self.define(tensor.name, scope)] = self._read_tensor(tensor)
        for sparse in proto.sparse_initializer:
            scope.constants[self.define(sparse.values.name, scope)] = self._dense(sparse)
        stored = set(scope.names.maps[0])
        inputs = [self.define(value.name, scope) for value in proto.input if value.name not in stored]
        self._add_nodes(proto.node, scope, {value.name for value in proto.output})
        for value in (*proto.value_info, *proto.output, *proto.input):
            name = scope.names.maps[0].get(value.name)
            if name and (info := tensor_info(name, value.type)):
                scope.tensors[name] = info
        outputs = [scope.resolve(value.name, "an output of the graph") for value in proto.output]
        ports = {value.name for value in (*proto.input, *proto.output)}
        renamed = {
            name: given for given, name in scope.names.maps[0].items() if given in ports and name != given
        }
        return replace(self.finish(scope, inputs, outputs), file_names=renamed)

    def finish(self, scope: _NameScope, inputs: Iterable[str], outputs: Iterable[str]) -> Graph:
        tensors = scope.tensors | {
            name: TensorInfo(name, value.dtype, value.shape) for name, value in scope.constants.items()
        }
        nodes = topologically_sorted(scope.nodes)
        return Graph(nodes, tuple(inputs), tuple(outputs), scope.constants, tensors, self._opsets)

    def define(self, name: str, scope: _NameScope) -> str:
        if name in scope.names.maps[0]:
            raise InvalidModelError(f"tensor {name!r} is defined twice; each needs a name of its own")
        scope.names[name] = self._tensor_names.fresh(_text(name))
        return scope.names[name]

    def call(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Iterable[AttributeProto],
        scope: _NameScope,
    ) -> list[str]:
        """Add the function's nodes to the scope's graph, and name the results that are not left out."""
        names = dict.fromkeys(("", *function.input), "") | dict(zip(function.input, inputs, strict=False))
        arguments = self._attributes([*function.attribute_proto, *attributes], scope)
        inner = replace(scope, names=ChainMap(names), arguments=arguments, depth=scope.depth + 1)
        self._add_nodes(function.node, inner)
        wanted = (formal for formal, actual in zip(function.output, outputs, strict=False) if actual)
        return [inner.resolve(name, f"function {function.name!r}") for name in wanted]

    def _add_nodes(
        self, protos: Sequence[onnx.NodeProto], scope: _NameScope, graph_outputs: Collection[str] = ()
    ) -> None:
        self._node_count += len(protos)
        limits.check_node_count(self._node_count)
        protos, aliases = _merge_constants(_without_repeated_constants(protos), graph_outputs)
        # Files need not list nodes in topological order, so every result is named before any is read.
        results = [tuple(name and self.define(name, scope) for name in proto.output) for proto in protos]
        for alias, first in aliases:
            self.define(alias, scope)
            scope.names[alias] = scope.names[first]
        for proto, outputs in zip(protos, results, strict=True):
            op, domain = _text(proto.op_type), _domain(proto.domain)
            name = self._node_name(_text(proto.name), op, scope)
            inputs = tuple(scope.resolve(each, f"node {name!r} ({op})") for each in proto.input)
            if function := self._functions.get((proto.domain, op, proto.overload)):
                returned = self.call(function, inputs, outputs, proto.attribute, scope)
                for source, output in zip(returned, filter(None, outputs), strict=False):
                    scope.nodes.append(Node(self._node_names.fresh(name), "Identity", (source,), (output,)))
                continue
            node = Node(name, op, inputs, outputs, self._attributes(proto.attribute, scope), domain)
            if (domain, op) == ("", "Constant"):
                value = _constant_value(node)
                scope.constants[outputs[0]] = value
            else:
                scope.nodes.append(node)

    def _node_name(self, preferred: str, op: str, scope: _NameScope) -> str:
        if scope.depth == 0 and preferred in self._reserved:
            self._reserved.remove(preferred)
            return preferred
        return self._node_names.fresh(preferred or op)

    def _attributes(self, protos: Iterable[AttributeProto], scope: _NameScope) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            if not proto.ref_attr_name:
                attributes[_text(proto.name)] = self._value(proto, scope)
            elif proto.ref_attr_name in scope.arguments:
                attributes[_text(proto.name)] = scope.arguments[proto.ref_attr_name]
        return attributes

    def _value(self, proto: AttributeProto, scope: _NameScope) -> Any:
        match proto.type:
            case AttributeProto.INT | AttributeProto.FLOAT:
                return helper.get_attribute_value(proto)
            case AttributeProto.INTS | AttributeProto.FLOATS:
                return tuple(helper.get_attribute_value(proto))
            case AttributeProto.STRING:
                return proto.s.decode(errors="surrogateescape")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="surrogateescape") for text in proto.strings)
            case AttributeProto.TENSOR:
                return self._read_tensor(proto.t)
            case AttributeProto.TENSORS:
                return tuple(map(self._read_tensor, proto.tensors))
            case AttributeProto.SPARSE_TENSOR:
                return self._dense(proto.sparse_tensor)
            case AttributeProto.GRAPH:
                return self.graph(
                    proto.g, _NameScope(scope.names.new_child(), scope.arguments, scope.depth + 1)
                )
        kind = AttributeProto.AttributeType.Name(proto.type)
        raise UnsupportedError(f"attribute {proto.name!r} has the type {kind}, which no backend takes")

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        name, shape = sparse.values.name, tuple(sparse.dims)
        limits.check_shape(name, shape)
        self._sparse_elements += math.prod(shape)
        limits.check_expansion(self._sparse_elements)
        values, indices = self._read_tensor(sparse.values), self._read_tensor(sparse.indices)
        dense = np.zeros(shape, values.dtype)
        try:
            dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape), values)
        except (IndexError, TypeError, ValueError):
            raise InvalidModelError(f"sparse tensor {name!r} has indices outside its shape {shape}") from None
        return dense


def _without_repeated_constants(protos: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Some exporters write a Constant once for each use. Two values under one name are still an error."""
    first: dict[str, onnx.NodeProto] = {}

    def is_repeat(proto: onnx.NodeProto) -> bool:
        if proto.op_type != "Constant" or len(proto.output) != 1:
            return False
        earlier = first.setdefault(proto.output[0], proto)
        return earlier is not proto and list(earlier.attribute) == list(proto.attribute)

    return [proto for proto in protos if not is_repeat(proto)]


def _merge_constants(
    protos: Sequence[onnx.NodeProto], outputs: Collection[str]
) -> tuple[list[onnx.NodeProto], list[tuple[str, str]]]:
    """The nodes less each small Constant that equals an earlier one, and the pairs of those two's names.

    A third of the nodes that PyTorch exports are such copies, and every later step would pay for them.
    """
    first: dict[bytes, str] = {}
    kept, aliases = [], []
    for proto in protos:
        is_constant = proto.op_type == "Constant" and not proto.domain
        if is_constant and len(proto.attribute) == len(proto.output) == 1:
            (value,), (name,) = proto.attribute, proto.output
            may_merge = name and name not in outputs and value.ByteSize() <= _MOST_MERGED_BYTES
            if may_merge and (earlier := first.setdefault(value.SerializeToString(), name)) != name:
                aliases.append((name, earlier))
                continue
        kept.append(proto)
    return kept, aliases


def _constant_value(node: Node) -> Array:
    if len(node.attributes) == len(node.outputs) == 1:
        [(key, value)] = node.attributes.items()
        if isinstance(value, np.ndarray):
            return value
        dtype = _CONSTANT_TYPES.get(key.removeprefix("value_").removesuffix("s"))
        if dtype:
            return np.array(value, dtype)
    raise InvalidModelError(f"{node} must have one value and one output")
