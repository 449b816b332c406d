"""Rules for tensors that number the rows, by which Hugging Face's transformers read their attention masks.

They are indices into the padded run, so `row * length` keeps the padded length. Their offsets must be known
to stay inside the row's own.
"""

from clinfer_server.passes.batch_axis.sizes import ROWS, quotient
from clinfer_server.passes.length_axis.rules.context import RULES, RuleContext


def follow_row_numbers(ctx: RuleContext) -> None:
    """For a node that reads row numbers, in one of the ways that the batch proof allows."""
    op = ctx.node.op
    if op in ("Mul", "Add", "Max"):
        ctx.accounted.update(ctx.present)
        [y] = ctx.define(ctx.broadcast((), *(ctx[index].axes for index in ctx.present)))
        if op == "Add":
            y.bound = next(ctx[index].bound for index in ctx.present if not ctx[index].fact.row_numbers)
    elif op == "Concat":
        axes = ctx.broadcast(ctx.present)
        [y] = ctx.define([*axes[:-1], None])
        y.bound = ctx[1].bound if y.axes[-1].size == 2 else None
    elif op == "Gather":
        x, axis = ctx.take(0), ctx.axis()
        if axis in x.padded and x.axes[axis].outer != ROWS:
            raise ctx.unproved(0)
        if axis in x.padded or ctx[1].padded:
            ctx.require_indices_below(quotient(x.axes[axis].size, ROWS) or 0)
        ctx.define([*x.axes[:axis], *ctx.take(1).axes, *x.axes[axis + 1 :]])
    elif op == "GatherND":
        x, (*leading, depth) = ctx.take(0), ctx.take(1).axes
        assert isinstance(depth.size, int)
        if depth.size > 1 and (ctx[1].padded or any(axis < depth.size for axis in x.padded)):
            ctx.require_indices_below(x.length(1))
        ctx.define([*leading, *x.axes[depth.size :]])
    else:
        RULES[op](ctx)
