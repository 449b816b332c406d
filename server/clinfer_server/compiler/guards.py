"""Nodes around those that some inputs make ONNX Runtime crash on, or leave their results unwritten.

An unwritten result holds whatever an earlier request left in that memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from clinfer.tensor_info import Array
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import names_in_use, with_subgraphs

NEVER_EMPTY: Mapping[str, Sequence[int]] = {
    **dict.fromkeys(("Attention", "GRU", "LSTM", "RNN"), (0, 1, 2)),
    **dict.fromkeys(("InstanceNormalization", "Unique"), (0,)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (1,)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (3,)),
    "ConvTranspose": (0,),
    "STFT": (2,),
    "Scan": (-1,),
}
"""For each operator, the inputs that need elements."""

_TAKE_AN_EMPTY_BATCH = ("ConvTranspose", "InstanceNormalization")


class Alarm(NamedTuple):
    node: Node
    is_empty: bool
    """Otherwise the node was to join tensors whose shapes do not match."""


class Guarded:
    """`graph` gives the same results, or fails at a node whose name is in `alarms`."""

    def __init__(self, graph: Graph, never_empty: Mapping[str, Sequence[int]]) -> None:
        self.names = names_in_use(graph)
        self.never_empty = never_empty
        self.alarms: dict[str, Alarm] = {}
        self.graph = self.rewrite(graph)

    def rewrite(self, graph: Graph) -> Graph:
        scope = _Scope(graph, self)
        for node in graph.nodes:
            scope.add(with_subgraphs(node, self.rewrite))
        return replace(graph, nodes=tuple(scope.nodes), constants=scope.constants)


class _Scope:
    """One graph or subgraph, as it is written out again."""

    def __init__(self, graph: Graph, whole: Guarded) -> None:
        self._graph, self._whole = graph, whole
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)

    def add(self, node: Node) -> None:
        if node.domain:
            self.nodes.append(node)
        elif node.op == "Div" and self._may_be_minus_one(node.inputs[1]):
            self._divide(node)
        else:
            fragile = set(self._fragile_inputs(node))
            inputs = tuple(self._not_empty(node, name) if name in fragile else name for name in node.inputs)
            self.nodes.append(replace(node, inputs=inputs))
            for joined, parts in self._joins(node):
                sizes = reduce(partial(self._emit, "Add"), [self._emit("Size", part) for part in parts])
                self._one_if_zero(self._emit("Sub", self._emit("Size", joined), sizes), Alarm(node, False))

    def _may_be_minus_one(self, name: str) -> bool:
        info, value = self._graph.tensors.get(name), self._graph.constants.get(name)
        return info is not None and info.dtype in (np.int32, np.int64) and (value is None or -1 in value)

    def _divide(self, node: Node) -> None:
        """The smallest integer over -1 is a SIGFPE on x86, so the sign of a -1 moves to the quotient."""
        dividend, divisor = node.inputs
        dtype = self._graph.tensors[divisor].dtype
        is_minus_one = self._emit("Equal", divisor, self._constant(np.array(-1, dtype)))
        flag = self._emit("Cast", is_minus_one, to=helper.np_dtype_to_tensor_dtype(dtype))
        sign = self._emit("Sub", self._emit("Sub", self._constant(np.array(1, dtype)), flag), flag)
        quotient = self._whole.names.fresh("guard")
        inputs = (dividend, self._emit("Mul", divisor, sign))
        self.nodes.append(replace(node, inputs=inputs, outputs=(quotient,)))
        self.nodes.append(Node(quotient, "Mul", (quotient, sign), node.outputs))

    def _fragile_inputs(self, node: Node) -> Iterator[str]:
        if node.op == "Unique" and "axis" not in node.attributes:
            return
        for place in self._whole.never_empty.get(node.op, ()):
            if place < len(node.inputs) and node.inputs[place] and self._may_be_empty(node.inputs[place]):
                yield node.inputs[place]

    def _joins(self, node: Node) -> Iterator[tuple[str, Sequence[str]]]:
        """Outputs that are made of some inputs. An empty one's other sizes are not checked, but do count."""
        if node.op == "Concat" and any(self._may_be_empty(n, node.attributes["axis"]) for n in node.inputs):
            yield node.outputs[0], node.inputs
        if node.op == "Attention":
            for present, new, past in zip(node.outputs[1:3], node.inputs[1:], node.inputs[4:], strict=False):
                if present and past:
                    yield present, (new, past)

    def _may_be_empty(self, name: str, but_for_axis: int | None = None) -> bool:
        info = self._graph.tensors.get(name)
        if info is None or info.shape is None:
            return True
        sizes = list(info.shape)
        if but_for_axis is not None:
            del sizes[but_for_axis]
        return not all(isinstance(size, int) and size for size in sizes)

    def _not_empty(self, node: Node, name: str) -> str:
        """The same tensor, by way of its check, so that the node cannot run first."""
        shape, zero = self._emit("Shape", name), self._constant(np.array(0, np.int64))
        fault = self._emit("Cast", self._emit("Equal", self._emit("Size", name), zero), to=TensorProto.INT64)
        if node.op in _TAKE_AN_EMPTY_BATCH:
            fault = self._emit("Mul", fault, self._emit("Gather", shape, zero))
        one = self._one_if_zero(fault, Alarm(node, True))
        return self._emit("Reshape", name, self._emit("Mul", shape, one))

    def _one_if_zero(self, count: str, alarm: Alarm) -> str:
        """ONNX has no assertion, but any other count is an index out of range."""
        name = self._emit("Gather", self._constant(np.ones(1, np.int64)), count)
        self._whole.alarms[name] = alarm
        return name

    def _constant(self, value: Array) -> str:
        self.constants[name := self._whole.names.fresh("guard")] = value
        return name

    def _emit(self, op: str, *inputs: str, **attributes: int) -> str:
        name = self._whole.names.fresh("guard")
        self.nodes.append(Node(name, op, inputs, (name,), attributes))
        return name
