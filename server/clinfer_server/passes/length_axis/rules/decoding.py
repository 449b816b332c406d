"""Rules for a decoder's step: its caches, and the position of its one new token.

That position differs from row to row, but is computed once for all. It may be compared with the positions of
the keys, as a causal mask does, since the newest token sees every key whatever the length.
"""

import operator

from clinfer_server.graph.append_to_cache import FULL_NAME, LENGTHS
from clinfer_server.passes.batch_axis.sizes import Size
from clinfer_server.passes.length_axis.rules.context import RuleContext, rule
from clinfer_server.passes.length_axis.tensors import Axis

_KEYS_OPERAND = {"Greater": 0, "GreaterOrEqual": 1, "Less": 1, "LessOrEqual": 0}
"""The comparisons whose result is the same for every key up to the position."""


@rule(FULL_NAME)
def _append_to_cache(ctx: RuleContext) -> None:
    [y], axis = ctx.follow(), ctx.attribute("axis")
    if axis in y.padded:
        ctx.new_inputs[LENGTHS] = ctx.masker.vector(y.length(axis), y)
        y.is_zero_padded = True


def follow_position(ctx: RuleContext) -> bool:
    """For a node that makes, reshapes or compares the position. False for any other."""
    op, formulas = ctx.node.op, ctx.formulas
    numbers = [i for i in ctx.present if ctx[i].holds_length and len(ctx[i].values or ()) == 1]
    if not numbers or ctx.node.domain or any(ctx[i].fact.axis is not None for i in ctx.present):
        return False
    if op == "Range" and numbers == [0, 1] and ctx[2].values == [1] and ctx[0].dtype.kind == "i":
        (start,), (limit,) = ctx.values(0), ctx.values(1)
        formulas.require(operator.eq, formulas.plus(start, 1), limit)
        _define_position(ctx, start, [Axis(1)])
    elif op in ("Reshape", "Squeeze", "Unsqueeze") and numbers == [0]:
        _define_position(ctx, ctx.values(0)[0], [Axis(1)] * ctx.facts.outputs[0].rank)
    elif op == "Add" and len(numbers) == 1 and _counts_from_zero(ctx, other := 1 - numbers[0]):
        formulas.require(operator.eq, ctx[other].axes[0].size, 1)
        _define_position(ctx, ctx.values(numbers[0])[0], [Axis(1)] * ctx.facts.outputs[0].rank)
    elif op in _KEYS_OPERAND and numbers == [1 - _KEYS_OPERAND[op]]:
        keys = _KEYS_OPERAND[op]
        if (bound := ctx[keys].bound) is None:
            return False
        formulas.require(operator.le, bound, formulas.plus(ctx.values(1 - keys)[0], 1))
        ctx.define(ctx.broadcast([keys], ctx[1 - keys].axes))
    else:
        return False
    return True


def _counts_from_zero(ctx: RuleContext, index: int) -> bool:
    node, constants = ctx.graph.producers.get(ctx[index].name), ctx.graph.constants
    is_range = node is not None and node.op == "Range" and not ctx[index].varies
    return bool(node and is_range and node.inputs[0] in constants and constants[node.inputs[0]].item() == 0)


def _define_position(ctx: RuleContext, value: Size, axes: list[Axis]) -> None:
    [y] = ctx.define(axes)
    y.values, y.holds_length = [value], True
