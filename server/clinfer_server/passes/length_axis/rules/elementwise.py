"""Rules of elementwise operators. They read no padding, but may use the length as a number."""

from collections.abc import Sequence

from clinfer_server.passes.batch_axis.transfer.compute import ELEMENTWISE, microsoft
from clinfer_server.passes.length_axis.rules.context import RuleContext, rule
from clinfer_server.passes.length_axis.tensors import Axis, Tensor


def broadcast_with_numbers(ctx: RuleContext, indices: Sequence[int], *more: Sequence[Axis]) -> Tensor:
    """The result of broadcasting these inputs. One that holds the length gives way to each row's own."""
    numbers = [index for index in indices if ctx[index].holds_length and ctx[index].fact.size == 1]
    data = [index for index in indices if index not in numbers]
    [y] = ctx.define(ctx.broadcast(data, *(ctx[index].axes for index in numbers), *more))
    for index in numbers:
        ctx.new_inputs[index] = ctx.masker.per_row(ctx.values(index)[0], y, ctx[index].dtype)
    return y


@rule(*ELEMENTWISE)
def _elementwise(ctx: RuleContext) -> None:
    y, x, op = broadcast_with_numbers(ctx, ctx.present), ctx[0], ctx.node.op
    if op in ("Div", "Mod") and y.dtype.kind in "iu" and ctx[1].padded and ctx[1].fact.axis is not None:
        ctx.mask(1, ctx[1].padded, 1)  # Division by zero would fail the run.
    elif op == "Identity" or (op == "Cast" and x.dtype.kind == y.dtype.kind == "f"):
        y.softmax_axis = x.softmax_axis
    elif op == "Where" and _zeroes_nan(ctx) and ctx.masker.reserve(ctx[0]):
        y.softmax_axis = ctx[2].softmax_axis
    elif op == "Add":
        y.bound = next((ctx[i].bound for i in (0, 1) if ctx[1 - i].values == [0]), None)


def _zeroes_nan(ctx: RuleContext) -> bool:
    """Whether the node is `Where(IsNaN(x), 0, x)`, which PyTorch puts after attention's softmax."""
    test = ctx.graph.producers.get(ctx[0].name)
    is_test = test is not None and (test.op, test.inputs) == ("IsNaN", (ctx[2].name,))
    return is_test and ctx[1].values == [0] and ctx[1].rank <= ctx[2].rank


@rule("Clip")
def _with_scalars(ctx: RuleContext) -> None:
    ctx.unmixed(())


@rule("CastLike")
def _cast_like(ctx: RuleContext) -> None:
    ctx.accounted.add(1)
    ctx.unmixed(())


@rule("Dropout")
def _dropout(ctx: RuleContext) -> None:
    ctx.define(ctx.take(0).axes, ctx[0].axes)


@rule("QuantizeLinear DequantizeLinear", microsoft("QuantizeLinear DequantizeLinear"))
def _quantisation(ctx: RuleContext) -> None:
    scale = ctx[1]
    ctx.unmixed(() if scale.fact.size == 1 else [ctx.axis(1)] if scale.rank == 1 else range(scale.rank))


@rule("DynamicQuantizeLinear")
def _dynamic_quantisation(ctx: RuleContext) -> None:
    """Its range takes in zero, so zeros do not change it."""
    ctx.mask(0, ctx[0].padded, 0)
    ctx.define(ctx[0].axes, (), ())
