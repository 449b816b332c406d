"""Follows small tensors that hold sizes, so that the host can work out each request's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.passes.batch_axis.sizes import Size, UnprovedError
from clinfer_server.passes.length_axis.formulas import Number
from clinfer_server.passes.length_axis.rules.context import RuleContext


def _divide(a: Array, b: Array) -> Array:
    """Integers are rounded towards zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": np.asarray,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}


@dataclass(frozen=True)
class _Operation:
    """An elementwise operator on numbers, in the types that the graph has."""

    op: str
    operands: tuple[DType, ...]
    result: DType

    def __call__(self, *values: Number) -> Any:
        return (
            np.asarray(_FUNCTIONS[self.op](*map(np.array, values, self.operands))).astype(self.result).item()
        )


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
    if node.op not in _FUNCTIONS:  # The batch proof evaluates those that only move values about.
        return ctx.facts.is_evaluated or node.op in ("Shape", "Size")
    if ctx.attribute("fmod") or any(x.values is None for x in inputs):
        return False
    if (dtype := results[0].dtype) is None:
        raise UnprovedError("has a result whose type is unknown")
    operation = _Operation(node.op, tuple(x.dtype for x in inputs), dtype)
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
