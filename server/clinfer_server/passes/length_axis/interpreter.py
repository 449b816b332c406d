"""Applies the rules to a graph, node by node."""

from collections.abc import Iterator
from contextlib import contextmanager

from clinfer_server.graph import Node
from clinfer_server.passes.batch_axis.interpreter import MALFORMED, qualified_op
from clinfer_server.passes.batch_axis.proof import GraphFacts
from clinfer_server.passes.batch_axis.sizes import UnprovedError
from clinfer_server.passes.length_axis.formulas import Formulas
from clinfer_server.passes.length_axis.masks import Masker
from clinfer_server.passes.length_axis.rules import (
    RULES,
    RuleContext,
    follow_position,
    follow_row_numbers,
    follow_values,
)
from clinfer_server.passes.length_axis.rules.context import tensor_of
from clinfer_server.passes.length_axis.tensors import Tensor

_KEEP_ZEROS = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def interpret(facts: GraphFacts, formulas: Formulas, masker: Masker) -> dict[str, Tensor]:
    """Every tensor but the constants. The masker is left with the nodes of the rewritten graph."""
    graph, tensors = facts.graph, dict[str, Tensor]()

    def add(tensor: Tensor) -> None:
        tensors[tensor.name] = tensor
        masker.add(tensor)

    def step(node: Node) -> None:
        known = facts.nodes[node]
        inputs = [
            (tensors.get(name) or tensor_of(name, fact, formulas)) if fact else None
            for name, fact in zip(node.inputs, known.inputs, strict=True)
        ]
        ctx = RuleContext(node, inputs, graph, known, formulas, masker)
        masker.prefix = node.name
        if not follow_values(ctx) and any(_needs_rule(node, tensors.get(name)) for name in node.reads):
            _apply_rule(ctx)
        else:
            ctx.outputs += (
                tensor_of(*each, formulas) for each in zip(node.outputs, known.outputs, strict=False)
            )
        if not ctx.is_replaced:
            ctx.keep()
        for output in ctx.outputs:
            if output.name:
                add(output)

    for name, fact in facts.inputs.items():
        add(tensor_of(name, fact, formulas))
    for node in graph.nodes:
        with _blaming(node):
            step(node)
    with _blaming("a mask"):
        masker.finish()
    for node, known in facts.nodes.items():
        if masker.varies_equal_rows and node.op == "Tile" and known.outputs[0].outer is None:
            raise UnprovedError(f"{node} repeats rows that may differ only by their lengths")
    return tensors


@contextmanager
def _blaming(subject: object) -> Iterator[None]:
    try:
        yield
    except UnprovedError as error:
        raise UnprovedError(f"{subject} {error}") from None
    except MALFORMED:
        raise UnprovedError(f"{subject} has a form that no rule covers") from None


def _needs_rule(node: Node, x: Tensor | None) -> bool:
    """An index into the length keeps its bound through the operators that pair it with row numbers."""
    return x is not None and (
        x.varies or (x.bound is not None and node.op in ("Concat", "Expand", "Unsqueeze"))
    )


def _apply_rule(ctx: RuleContext) -> None:
    if any(ctx[index].fact.row_numbers for index in ctx.present):
        follow_row_numbers(ctx)
    elif follow_position(ctx):
        pass
    elif rule := RULES.get(qualified_op(ctx.node)):
        rule(ctx)
        if ctx.node.op in _KEEP_ZEROS and len(ctx.outputs[0].padded) == len(ctx[0].padded):
            ctx.outputs[0].is_zero_padded = ctx[0].is_zero_padded
    else:
        raise UnprovedError("is not known to keep padding out of its result")
    if any(ctx.node.outputs[len(ctx.outputs) :]):
        raise UnprovedError("has an output that no rule covers")
    for index in ctx.present:
        if index not in ctx.accounted and ctx[index].varies:
            raise ctx.unproved(index)
