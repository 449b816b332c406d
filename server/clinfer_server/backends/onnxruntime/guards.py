"""Nodes that keep ONNX Runtime from giving a wrong result.

An operator with an empty input may write nothing. Where that is wrong, a check fails the run. Only tensors
that may be empty are checked, so most graphs get no check at all.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from clinfer.errors import Error, InvalidArgumentError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.host import InputsRefusedError
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import all_nodes, names_in_use, with_subgraphs

_INT64 = np.dtype(np.int64)


class Guarded:
    """`graph` gives the same results, or fails at a node for whose name `failures` makes the error."""

    def __init__(self, graph: Graph, may_be_empty: Set[str], *, starts_as_zeros: bool) -> None:
        self.names = names_in_use(graph)
        self.may_be_empty = may_be_empty
        self.starts_as_zeros = starts_as_zeros
        self.is_quantised = any(node.op == "DequantizeLinear" for node in all_nodes(graph))
        self.failures: dict[str, Callable[[], Error]] = {}
        self.graph = self._rewrite(graph)

    def _rewrite(self, graph: Graph) -> Graph:
        scope = _Scope(graph, self)
        for node in graph.nodes:
            scope.add(with_subgraphs(node, self._rewrite))
        return replace(graph, nodes=tuple(scope.nodes), constants=scope.constants)


class _Scope:
    """One graph or subgraph, as it is written out again. A fault is a count that must be zero."""

    def __init__(self, graph: Graph, whole: Guarded) -> None:
        self._graph, self._whole = graph, whole
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)

    def add(self, node: Node) -> None:
        if not node.domain and node.op in ("Div", "Mod") and self._may_be_minus_one(node.inputs[1]):
            self._divide(node)
            return
        self.nodes.append(node)
        for fault in self._unwritten(node):
            reason = f"ONNX Runtime leaves the result of {node.op} unwritten, for an empty input"
            self._check(fault, partial(InputsRefusedError, node.name, reason))
        for joined, sizes in self._joins(node):
            complaint = f"{node} cannot join an empty part whose other sizes differ from the rest"
            fault = self._emit("Sub", self._emit("Size", joined), self._sum(sizes))
            self._check(fault, partial(InvalidArgumentError, complaint))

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

    def _unwritten(self, node: Node) -> Iterator[str]:
        for name in filter(self._whole.may_be_empty.__contains__, self._needed(node)):
            count = self._size_along(name, 1) if node.op == "Scan" else self._emit("Size", name)
            elements = self._sum([self._emit("Size", result) for result in node.outputs if result])
            yield self._emit("Mul", self._is_zero(count), elements)

    def _needed(self, node: Node) -> Sequence[str]:
        """The inputs without which it writes nothing, not even a zero point, a bias or a state."""
        if node.domain == "com.microsoft":  # an attention's cache starts empty
            return node.inputs[:1] if "Attention" in node.op else node.inputs
        match node.op:
            case "QLinearConv" | "QLinearMatMul":
                return node.inputs[3:4]
            case "Conv" | "Gemm" | "MatMul" if self._whole.is_quantised:  # it may be fused into one of those
                return node.inputs[1:2]
            case "ConvInteger" | "MatMulInteger":  # zeros are right, unless it is fused with what follows
                is_right = self._whole.starts_as_zeros and node.outputs[0] not in self._graph.consumers
                return () if is_right else node.inputs[1:2]
            case "Attention":
                return node.inputs[:3]
            case "Scan" if self._graph.opsets[""] < 9:
                return node.inputs[-1:]
        return ()

    def _joins(self, node: Node) -> Iterator[tuple[str, list[str]]]:
        """Outputs, and the sizes of their parts. An empty part's other sizes are not checked, but count."""
        if node.domain or self._whole.may_be_empty.isdisjoint(node.inputs):
            return
        if node.op == "Concat":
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

    def _size_along(self, name: str, axis: int) -> str:
        return self._emit("Gather", self._emit("Shape", name), self._constant(np.array(axis, _INT64)))

    def _is_zero(self, count: str) -> str:
        is_zero = self._emit("Equal", count, self._constant(np.array(0, _INT64)))
        return self._emit("Cast", is_zero, to=TensorProto.INT64)

    def _check(self, fault: str, failure: Callable[[], Error]) -> None:
        """ONNX has no assertion, but a fault is an index out of range. An unread node runs too."""
        index = self._emit("Abs", fault)
        self._whole.failures[self._emit("Gather", self._constant(np.ones(1, _INT64)), index)] = failure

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
