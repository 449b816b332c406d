"""Checks around the nodes that some inputs make ONNX Runtime crash on, or leave their results unwritten.

An unwritten result holds whatever an earlier request left in that memory. It comes from an empty input: an
operator with no data to read writes none, though its result has elements.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import all_nodes, names_in_use, with_subgraphs

_CRASHING = {
    **dict.fromkeys(("GRU", "LSTM", "AttnLSTM", "DynamicQuantizeLSTM"), (0, 1, 2)),
    **dict.fromkeys(("ConvTranspose", "InstanceNormalization", "Unique"), (0,)),
    "STFT": (2,),
    "Scan": (-1,),
}
"""For each operator, the inputs that it cannot be given empty."""

_UNWRITING = {
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (1,)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (3,)),
    "Attention": (0, 1, 2),
}
"""The inputs without which it writes nothing. For Microsoft's own operators, any input is taken to be one."""

_FUSED_IF_QUANTISED = ("Conv", "Gemm", "MatMul")
_SEEN_THROUGH = (
    "Cast",
    "Expand",
    "Identity",
    "MaxPool",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
"""ONNX Runtime makes an 8-bit product of one whose operands are dequantised, also across these."""
_INT64 = np.dtype(np.int64)


class Guarded:
    """`graph` gives the same results, or fails at a node for whose name `complaints` has the reason."""

    def __init__(self, graph: Graph) -> None:
        self.names = names_in_use(graph)
        self.dequantised: set[str] = set()
        for node in all_nodes(graph):
            is_passed_on = node.op in _SEEN_THROUGH and node.inputs[0] in self.dequantised
            if is_passed_on or node.op == "DequantizeLinear":
                self.dequantised.update(node.outputs)
        self.complaints: dict[str, str] = {}
        self.graph = self.rewrite(graph)

    def rewrite(self, graph: Graph, owner: Node | None = None) -> Graph:
        scope = _Scope(graph, self)
        for node in graph.nodes:
            scope.add(with_subgraphs(node, partial(self.rewrite, owner=node)))
        outputs = scope.step_results(owner) if owner and owner.op == "Scan" else graph.outputs
        return replace(graph, nodes=tuple(scope.nodes), outputs=outputs, constants=scope.constants)


class _Scope:
    """One graph or subgraph, as it is written out again. A fault is a count that must be zero."""

    def __init__(self, graph: Graph, whole: Guarded) -> None:
        self._graph, self._whole = graph, whole
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)

    def add(self, node: Node) -> None:
        if not node.domain and node.op in ("Div", "Mod") and self._may_be_minus_one(node.inputs[1]):
            return self._divide(node)
        inputs = {name: self._not_empty(node, name) for name in self._open(node, _crashing(node))}
        results = {name: self._fresh() for name in node.outputs if name}
        place = len(self.nodes)
        faults = list(self._unwritten(node, results))
        given = tuple(inputs.get(name, name) for name in node.inputs)
        made = tuple(results.get(name, name) for name in node.outputs) if faults else node.outputs
        self.nodes.insert(place, replace(node, inputs=given, outputs=made))
        if faults:  # nothing may read a result before its check, since it could write to the caller's memory
            one = self._check(
                self._sum(faults), f"{node} would leave its result unwritten, for an empty input"
            )
            for name, unchecked in results.items():
                self.nodes.append(Node(self._fresh(), "Reshape", self._by_way_of(one, unchecked), (name,)))
        return None

    def step_results(self, scan: Node) -> tuple[str, ...]:
        """The outputs of its body. An empty one can be stacked along the first axis only."""
        names, axes = self._graph.outputs, scan.attributes.get("scan_output_axes", ())
        stacked = {name for name, axis in zip(names[::-1], axes[::-1], strict=False) if axis}
        return tuple(
            self._unless(self._is_empty(name), scan, name)
            if name in stacked and self._may_be_empty(name)
            else name
            for name in names
        )

    def _may_be_minus_one(self, name: str) -> bool:
        info, value = self._graph.tensors.get(name), self._graph.constants.get(name)
        return info is not None and info.dtype in (np.int32, np.int64) and (value is None or -1 in value)

    def _divide(self, node: Node) -> None:
        """The smallest integer over -1 is a SIGFPE on x86, so a -1 becomes 1 and the result changes sign.

        A remainder is 0 either way. ONNX Runtime 1.30 needs this for Mod too.
        """
        dividend, divisor = node.inputs
        dtype = self._graph.tensors[divisor].dtype
        is_minus_one = self._emit("Equal", divisor, self._constant(np.array(-1, dtype)))
        flag = self._emit("Cast", is_minus_one, to=helper.np_dtype_to_tensor_dtype(dtype))
        sign = self._emit("Sub", self._emit("Sub", self._constant(np.array(1, dtype)), flag), flag)
        quotient = self._fresh()
        inputs = (dividend, self._emit("Mul", divisor, sign))
        self.nodes.append(replace(node, inputs=inputs, outputs=(quotient,)))
        self.nodes.append(Node(quotient, "Mul", (quotient, sign), node.outputs))

    def _not_empty(self, node: Node, name: str) -> str:
        """The same tensor. It may be an empty batch of images, or hold no slices to compare."""
        fault = self._has_no_step(node, name) if node.op == "Scan" else self._is_empty(name)
        if node.op in ("ConvTranspose", "InstanceNormalization", "Unique"):
            fault = self._emit("Mul", fault, self._size_along(name, node.attributes.get("axis", 0)))
        return self._unless(fault, node, name)

    def _unless(self, fault: str, node: Node, name: str) -> str:
        one = self._check(fault, f"{node} cannot take an empty tensor")
        return self._emit("Reshape", *self._by_way_of(one, name))

    def _has_no_step(self, scan: Node, last: str) -> str:
        """Its slices may be empty. Before opset 9, a batch comes before the steps, and may not be."""
        axis = (scan.attributes.get("scan_input_axes") or [0])[-1]
        axes = (0, 1) if self._graph.opsets[""] < 9 else (axis,)
        return self._sum([self._is_zero(self._size_along(last, each)) for each in axes])

    def _unwritten(self, node: Node, results: dict[str, str]) -> Iterator[str]:
        for name in self._open(node, self._unwriting(node)):
            elements = self._sum([self._emit("Size", result) for result in results.values()])
            yield self._emit("Mul", self._is_empty(name), elements)
        for joined, sizes in self._joins(node):
            yield self._emit("Sub", self._emit("Size", results[joined]), self._sum(sizes))

    def _unwriting(self, node: Node) -> Sequence[int]:
        if node.domain == "com.microsoft":  # an attention's cache starts empty
            return (0,) if "Attention" in node.op else range(len(node.inputs))
        is_fused = node.op in _FUSED_IF_QUANTISED and node.inputs[1] in self._whole.dequantised
        return (1,) if is_fused else _UNWRITING.get(node.op, ())

    def _joins(self, node: Node) -> Iterator[tuple[str, list[str]]]:
        """Outputs, and the sizes of their parts. An empty part's other sizes are not checked, but count."""
        if node.domain:
            return
        if node.op == "Concat" and any(self._may_be_empty(n, node.attributes["axis"]) for n in node.inputs):
            yield node.outputs[0], [self._emit("Size", part) for part in node.inputs]
        if node.op == "ConcatFromSequence":
            yield node.outputs[0], [self._elements_of_sequence(node.inputs[0])]
        if node.op == "Attention":
            for present, new, past in zip(node.outputs[1:3], node.inputs[1:], node.inputs[4:], strict=False):
                if present and past:
                    yield present, [self._emit("Size", new), self._emit("Size", past)]

    def _elements_of_sequence(self, sequence: str) -> str:
        body, (turn, go_on, before) = _Scope(self._graph, self._whole), (self._fresh() for _ in range(3))
        after = body._emit("Add", before, body._emit("Size", body._emit("SequenceAt", sequence, turn)))
        still = body._emit("Identity", go_on)
        types = dict.fromkeys((turn, before, after), _INT64) | dict.fromkeys((go_on, still), np.dtype(bool))
        scalars = {name: TensorInfo(name, dtype, ()) for name, dtype in types.items()}
        graph = Graph(
            tuple(body.nodes), (turn, go_on, before), (still, after), {}, scalars, self._graph.opsets
        )
        start = self._constant(np.array(True)), self._constant(np.array(0, _INT64))
        return self._emit("Loop", self._emit("SequenceLength", sequence), *start, body=graph)

    def _open(self, node: Node, places: Sequence[int]) -> list[str]:
        """Those of the inputs that are empty, or that a request could make empty."""
        names = dict.fromkeys(node.inputs[place] for place in places if place < len(node.inputs))
        filled = {name for name in names if name in self.constants and self.constants[name].size}
        return [name for name in names if name and name not in filled and self._may_be_empty(name)]

    def _may_be_empty(self, name: str, but_for_axis: int | None = None) -> bool:
        info = self._graph.tensors.get(name)
        if info is None or info.shape is None:
            return True
        rank = len(info.shape)
        sizes = (size for axis, size in enumerate(info.shape) if but_for_axis not in (axis, axis - rank))
        return not all(isinstance(size, int) and size for size in sizes)

    def _size_along(self, name: str, axis: int) -> str:
        return self._emit("Gather", self._emit("Shape", name), self._constant(np.array(axis, _INT64)))

    def _is_empty(self, name: str) -> str:
        return self._is_zero(self._emit("Size", name))

    def _is_zero(self, count: str) -> str:
        is_zero = self._emit("Equal", count, self._constant(np.array(0, _INT64)))
        return self._emit("Cast", is_zero, to=TensorProto.INT64)

    def _check(self, fault: str, complaint: str) -> str:
        """A one. ONNX has no assertion, but a fault is an index out of range."""
        one = self._emit("Gather", self._constant(np.ones(1, _INT64)), fault)
        self._whole.complaints[one] = complaint
        return one

    def _by_way_of(self, one: str, name: str) -> tuple[str, str]:
        """The inputs of a Reshape that changes nothing, but has to wait for a check."""
        return name, self._emit("Mul", self._emit("Shape", name), one)

    def _sum(self, counts: Sequence[str]) -> str:
        return reduce(partial(self._emit, "Add"), counts)

    def _fresh(self) -> str:
        return self._whole.names.fresh("guard")

    def _constant(self, value: Array) -> str:
        self.constants[name := self._fresh()] = value
        return name

    def _emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(Node(name := self._fresh(), op, inputs, (name,), attributes))
        return name


def _crashing(node: Node) -> Sequence[int]:
    return () if node.op == "Unique" and "axis" not in node.attributes else _CRASHING.get(node.op, ())
