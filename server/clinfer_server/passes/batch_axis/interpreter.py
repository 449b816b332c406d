"""The abstract interpreter: propagates facts through a graph, node by node."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.functions import function_body
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.passes.batch_axis.facts import Fact, of_constant
from clinfer_server.passes.batch_axis.sizes import UnprovedError
from clinfer_server.passes.batch_axis.transfer import (
    TRANSFER_FUNCTIONS,
    Signature,
    TransferContext,
    evaluate,
    is_non_negative,
    transfer_row_numbers,
)

MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    InvalidModelError,
    LookupError,
    TypeError,
    ValueError,
)
"""Raised by a transfer function on a malformed node. With open shapes, inference lets many through."""


class NodeFacts(NamedTuple):
    inputs: Sequence[Fact | None]
    outputs: Sequence[Fact]
    signature: Signature | None
    is_evaluated: bool
    """Whether the outputs' values were worked out from the inputs'."""


class _NodeUnprovedError(UnprovedError):
    """Its message names the node."""


class AbstractInterpreter:
    def __init__(self, most_steps: int) -> None:
        self.steps_left = most_steps
        self.nodes: dict[Node, NodeFacts] = {}
        self.per_request_nodes: dict[Node, NodeFacts] = {}
        """The nodes that write or read a per-request tensor."""

    def run(self, outer: Mapping[str, Fact], graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        facts = ChainMap({name: of_constant(value) for name, value in graph.constants.items()}, outer)  # type: ignore[arg-type]

        def record(name: str, fact: Fact, *, is_non_negative: bool = False) -> Fact:
            info = graph.tensors.get(name)
            dtype = info.dtype if info else fact.dtype
            facts[name] = replace(fact, is_non_negative=is_non_negative, dtype=dtype).with_symbols()
            return facts[name]

        for name, fact in zip(graph.inputs, inputs, strict=True):
            record(name, fact)
        for node in graph.nodes:
            given = [facts[name] if name else None for name in node.inputs]
            ctx = TransferContext(node, given, graph.opsets, partial(self.run, facts))
            try:
                found = self._outputs(ctx, all(facts[name].is_shared for name in node.reads))
            except _NodeUnprovedError:
                raise
            except UnprovedError as error:
                raise _NodeUnprovedError(f"{node} {error}") from None
            except MALFORMED:
                raise _NodeUnprovedError(f"{node} has a form that no rule covers") from None
            results = [
                record(name, fact, is_non_negative=is_non_negative(ctx))
                for name, fact in zip(node.outputs, found.outputs, strict=False)
            ]
            self.nodes[node] = found._replace(outputs=results)
            if any(fact and fact.per_request for fact in (*given, *results)):
                self.per_request_nodes[node] = self.nodes[node]
        for name in graph.outputs:
            if facts[name].row_numbers:
                raise UnprovedError(f"output {name!r} numbers the rows of the batch")
        return [facts[name] for name in graph.outputs]

    def _outputs(self, ctx: TransferContext, is_shared: bool) -> NodeFacts:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise UnprovedError("is nested too deeply to follow")
        if _is_random(ctx):
            raise UnprovedError("is random, so that a joined run would not draw what a lone one does")
        with suppress(UnprovedError, *MALFORMED):  # then its transfer function decides
            if results := evaluate(ctx):
                return NodeFacts(ctx.inputs, results, None, is_evaluated=True)
        ctx = replace(ctx, accounted=set())
        try:
            results = list(self._transfer(ctx))
            return NodeFacts(ctx.inputs, results, ctx.signature, is_evaluated=False)
        except (UnprovedError, *MALFORMED):
            # A function of shared tensors is shared: a transfer function would only refine its shape.
            if is_shared and not ctx.node.domain and not any(ctx.node.subgraphs):
                return NodeFacts(ctx.inputs, ctx.inferred, None, is_evaluated=False)
            raise

    def _transfer(self, ctx: TransferContext) -> Sequence[Fact]:
        if any(ctx[index].row_numbers for index in ctx.present):
            results = transfer_row_numbers(ctx)
        else:
            results = TRANSFER_FUNCTIONS.get(qualified_op(ctx.node), self._expand)(ctx)
        if any(ctx.node.outputs[len(results) :]):
            raise UnprovedError("has an output that no rule covers")
        for index in ctx.present:
            if index not in ctx.accounted and not ctx[index].is_shared:
                raise ctx.unproved(index)
        return results

    def _expand(self, ctx: TransferContext) -> list[Fact]:
        """Interprets the function that defines the operator in ONNX."""
        for index in ctx.present:
            if ctx[index].per_request:
                raise ctx.unproved(index)
        infos = [
            TensorInfo(name, fact.dtype, tuple(s if isinstance(s, int) else None for s in fact.shape))
            if fact and fact.dtype is not None
            else None
            for name, fact in zip(ctx.node.inputs, ctx.inputs, strict=True)
        ]
        if (body := function_body(ctx.node, infos, ctx.opsets)) is None:
            raise UnprovedError("is not known to keep rows apart")
        try:
            results = iter(self.run({}, infer_tensors(body), list(map(ctx.take, ctx.present))))
        except _NodeUnprovedError as error:
            raise UnprovedError(f"is not proved: in its definition, {error}") from None
        return [next(results) if name else Fact(None) for name in ctx.node.outputs]


def qualified_op(node: Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _is_random(ctx: TransferContext) -> bool:
    if ctx.node.op == "Dropout":
        return (training := ctx.get(2)) is not None and training.values != (0,)
    return ctx.node.may_be_random
