"""Rewrites dynamic quantisation so that each request of a batch gets the scale that it would get alone.

A per-request tensor, such as a scale, gains a first axis that repeats its value for each of a request's rows.
Only standard operators are used, so every backend can run the result.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, DType, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import constants_by_name, names_in_use, prune, with_subgraphs
from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.interpreter import NodeFacts
from clinfer_server.passes.batch_axis.sizes import ROWS, UnprovedError, quotient

_ZERO, _ONE, _STEPS = np.float32(0), np.float32(1), np.float32(255)


def with_scale_for_each_request(
    graph: Graph, facts: Mapping[Node, NodeFacts], preferred_name: str = "membership"
) -> tuple[Graph, str | None]:
    """The new graph, and the name of its extra input if it needs one: booleans [requests, rows]."""
    if not facts:
        return graph, None
    rewriter = _Rewriter(graph, facts, preferred_name)
    name = rewriter.membership
    changed = replace(
        rewriter.rewritten(graph),
        inputs=(*graph.inputs, name),
        tensors={**graph.tensors, name: TensorInfo(name, np.dtype(bool), (None, None))},
    )
    try:
        return infer_tensors(prune(changed)), name
    except InvalidModelError as error:
        raise UnprovedError(f"with a dynamic scale for each request, {error}") from None


class _Operand(NamedTuple):
    name: str
    fact: Fact

    @property
    def dtype(self) -> DType:
        if self.fact.dtype is None:
            raise UnprovedError(f"reads {self.name!r}, whose type is unknown")
        return self.fact.dtype


class _Rewriter(Emitter):
    def __init__(self, graph: Graph, facts: Mapping[Node, NodeFacts], membership: str) -> None:
        super().__init__(names_in_use(graph))
        self._facts, self._opset = facts, graph.opsets[""]
        self.membership = self.names.fresh(membership)
        self._weights = constants_by_name(graph)

    def rewritten(self, graph: Graph) -> Graph:
        nodes = [with_subgraphs(node, self.rewritten) for node in graph.nodes]
        self.nodes, self.constants = [], dict(graph.constants)
        for node in nodes:
            if facts := self._facts.get(node):
                self.prefix = node.name
                try:
                    self._rewrite(node, facts)
                except UnprovedError as error:
                    raise UnprovedError(f"{node} {error}") from None
            else:
                self.nodes.append(node)
        return replace(graph, nodes=tuple(self.nodes), constants=self.constants)

    def _rewrite(self, node: Node, facts: NodeFacts) -> None:
        operands = [
            _Operand(name, fact) for name, fact in zip(node.inputs, facts.inputs, strict=True) if fact
        ]
        by_name = {operand.name: operand for operand in operands}
        x, *others = (by_name.get(name) for name in (*node.inputs, "", "", ""))
        assert x
        result = facts.outputs[0]
        if node.op == "DynamicQuantizeLinear":
            self._quantise(x, [name or self.names.fresh(node.name) for name in node.outputs])
        elif node.op == "DequantizeLinear":
            self._dequantise(node, x, *others[:2])
        elif node.op in ("MatMulInteger", "ConvInteger"):
            self._integer_matmul_or_conv(node, result, x, *others[:3])
        else:
            batched = next((each for each in operands if each.fact.axis is not None), None)
            inputs = tuple(self._broadcastable(each, result, batched) for each in operands)
            self.nodes.append(replace(node, inputs=inputs))

    def _quantise(self, x: _Operand, outputs: Sequence[str]) -> None:
        low, high = (self._extreme(kind, x) for kind in ("Min", "Max"))
        span = self.emit("Sub", high, low)
        step = self.emit("Div", span, _STEPS)
        scale = self.emit("Where", self.emit("Greater", span, _ZERO), step, _ONE, output=outputs[1])
        self.emit("QuantizeLinear", self.emit("Div", self.emit("Neg", low), scale), _ONE, output=outputs[2])
        scales, zeros = (
            self._broadcastable(_Operand(name, Fact((), per_request=True)), x.fact, x) for name in outputs[1:]
        )
        steps = self.emit("Round", self.emit("Div", x.name, scales))
        codes = self.emit("Add", steps, self.emit("Cast", zeros, to=TensorProto.FLOAT))
        self.emit("QuantizeLinear", codes, _ONE, output=outputs[0])

    def _extreme(self, kind: str, x: _Operand) -> str:
        """For each row, the least or the greatest of 0 and all its request's elements."""
        others = [axis for axis in range(x.fact.rank) if axis != x.fact.axis]
        of_rows = self._reduce(kind, x.name, others) if others else x.name
        if ROWS not in x.fact.shape:
            of_rows = self._reduce(kind, self.emit("Reshape", of_rows, self._layout(x)), [0, 2])
        of_requests = self._reduce(kind, self.emit("Where", self.membership, of_rows, _ZERO), [1], keepdims=1)
        of_rows = self._reduce(kind, self.emit("Where", self.membership, of_requests, _ZERO), [0])
        return self.emit(kind, of_rows, _ZERO)

    def _dequantise(self, node: Node, q: _Operand, scale: _Operand | None, zero: _Operand | None) -> None:
        assert scale
        if any(each.fact.size != 1 for each in (scale, zero) if each) or node.attributes.get("output_dtype"):
            raise UnprovedError("cannot take a dynamic scale for each request")
        steps = self.emit("Cast", self._centred(q, zero), to=np_dtype_to_tensor_dtype(scale.dtype))
        self.emit("Mul", steps, self._broadcastable(scale, q.fact, q), output=node.outputs[0])

    def _integer_matmul_or_conv(
        self, node: Node, result: Fact, a: _Operand, *others: _Operand | None
    ) -> None:
        """Backends take one zero point for all of `a`. The operator is linear: f(a - z) = f(a) - z f(1)."""
        b, a_zero, b_zero = others
        assert b
        b_zero_name = b_zero.name if b_zero else ""
        is_constant = b.name in self._weights and (not b_zero or b_zero.name in self._weights)
        if node.op == "ConvInteger":
            shape = self.emit("Gather", self.emit("Shape", a.name), np.arange(1, a.fact.rank))
            one_row = self.emit("Concat", np.ones(1, np.int64), shape, axis=0)
            ones = self.emit("Expand", np.ones((), a.dtype), one_row)
            of_ones: str | Array = self.emit(node.op, ones, b.name, "", b_zero_name, **node.attributes)
        elif is_constant and b.fact.rank == 2:
            weights, zeros = self._weights[b.name], self._weights.get(b_zero_name, np.zeros(1)).ravel()
            of_ones = weights.sum(0, np.int32) - len(weights) * zeros.astype(np.int32)
        else:
            self.emit("MatMul", self._centred(a, a_zero), self._centred(b, b_zero), output=node.outputs[0])
            return
        assert a_zero
        sums = self.names.fresh(f"{node.name}/sums")
        inputs = (a.name, b.name, "", b_zero_name) if b_zero else (a.name, b.name)
        self.nodes.append(replace(node, inputs=inputs, outputs=(sums,)))
        zero = self.emit("Cast", self._broadcastable(a_zero, result, a), to=TensorProto.INT32)
        self.emit("Sub", sums, self.emit("Mul", zero, of_ones), output=node.outputs[0])

    def _centred(self, q: _Operand, zero: _Operand | None) -> str:
        wide = self.emit("Cast", q.name, to=TensorProto.INT32)
        if zero is None:
            return wide
        return self.emit(
            "Sub", wide, self.emit("Cast", self._broadcastable(zero, q.fact, q), to=TensorProto.INT32)
        )

    def _broadcastable(self, operand: _Operand, result: Fact, batched: _Operand | None) -> str:
        """The operand, such that it broadcasts to the result. `batched` has the result's batch axis."""
        if not operand.fact.per_request:
            return operand.name
        if (own := operand.fact.fixed_shape) is None or len(own) > result.rank:
            raise UnprovedError("cannot take a dynamic scale of that shape for each request")
        shape = [*[1] * (result.rank - len(own)), *own]
        if result.axis is None:
            return self.emit("Reshape", operand.name, np.array([-1, *shape]))
        assert batched
        if math.prod(shape[: result.axis + 1]) != 1:
            raise UnprovedError("cannot take a dynamic scale of that shape for each request")
        name = operand.name
        if ROWS not in result.shape:
            repeats = self.emit("Concat", self._layout(batched), np.array([1]), axis=0)
            name = self.emit("Expand", self.emit("Reshape", name, np.array([-1, 1, math.prod(own)])), repeats)
        shape[result.axis] = -1
        return self.emit("Reshape", name, np.array(shape))

    def _layout(self, x: _Operand) -> str:
        """The batch axis as three sizes: outer, rows and inner."""
        assert x.fact.axis is not None
        outer = x.fact.outer or 1
        inner = quotient(x.fact.shape[x.fact.axis], ROWS * outer)
        if not isinstance(known := outer if isinstance(outer, int) else inner, int):
            raise UnprovedError("needs a scale for each request where their rows lie between open sizes")
        rows, fixed = self.size(self.membership, 1), np.array([known])
        other = self.emit("Div", self.size(x.name, x.fact.axis), self.emit("Mul", rows, fixed))
        return self.emit(
            "Concat", *((fixed, rows, other) if known == outer else (other, rows, fixed)), axis=0
        )

    def _reduce(self, kind: str, name: str, axes: Sequence[int], keepdims: int = 0) -> str:
        if self._opset >= 18:
            return self.emit(f"Reduce{kind}", name, np.array(axes), keepdims=keepdims)
        return self.emit(f"Reduce{kind}", name, axes=tuple(axes), keepdims=keepdims)
