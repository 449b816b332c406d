"""Follows small tensors that hold sizes, so that the host can work out each request's own."""

import math
from dataclasses import dataclass

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.passes.batch_axis.sizes import Size, UnprovedError
from clinfer_server.passes.length_axis.arithmetic import FUNCTIONS, Operation
from clinfer_server.passes.length_axis.formulas import Number
from clinfer_server.passes.length_axis.rules.context import RuleContext


@dataclass(frozen=True)
class _Constant:
    value: Number

    def __call__(self) -> Number:
        return self.value


def follow_values(ctx: RuleContext) -> bool:
    """Define the values of a node that computes only with tracked values. False for any other node."""
    node, inputs, results = ctx.node, [ctx[index] for index in ctx.present], ctx.facts.outputs
    if node.domain or not results or results[0].values is None:
        return False
    if node.op in ("Shape", "Size") and ctx[0].padded:
        sizes = [axis.size for axis in ctx[0].axes][ctx.attribute("start") : ctx.attribute("end")]
        for result, size in zip(
            results[0].values, sizes if node.op == "Shape" else [math.prod(sizes)], strict=True
        ):
            ctx.formulas.define(result, size)
        return True
    if node.op not in FUNCTIONS:  # The batch proof evaluates those that only move values about.
        return ctx.facts.is_evaluated or node.op in ("Shape", "Size")
    if ctx.attribute("fmod") or any(x.values is None for x in inputs):
        return False
    if (dtype := results[0].dtype) is None:
        raise UnprovedError("has a result whose type is unknown")
    operation = Operation(node.op, tuple(x.dtype for x in inputs), dtype)
    if any(each.kind not in "biuf" for each in (*operation.operands, dtype)):
        return False
    operands = np.broadcast_arrays(*(_values(ctx, index) for index in ctx.present))
    for result, *values in zip(results[0].values, *(each.flat for each in operands), strict=True):
        if ctx.formulas.is_undefined(result):
            ctx.formulas.define(result, ctx.formulas.apply(operation, *values))
    return True


def _values(ctx: RuleContext, index: int) -> Array:
    x = ctx[index]
    values: list[Size] = list(x.values or ())
    if (constant := ctx.graph.constants.get(x.name)) is not None:
        values = [ctx.formulas.apply(_Constant(value)) for value in constant.ravel().tolist()]
    return np.array(values, object).reshape(x.fact.array.shape)
