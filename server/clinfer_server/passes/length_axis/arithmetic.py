"""Elementwise operators on single numbers, as the host evaluates them for a request.

Backends round floats differently: they keep float16 wider, fuse operators, and have their own Log. So a
rounded result carries a bound on its error, and a step such as Floor must not depend on that error.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.passes.length_axis.formulas import Number

_MOST_ULPS = 16
"""What OpenCL allows its least accurate function here, `pow`."""


def _divide(a: Array, b: Array) -> Array:
    """Integers are rounded towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


FUNCTIONS: dict[str, Callable[..., Any]] = {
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


class Rounded(float):
    """A float that a backend may have as any number within `error` of it."""

    error: float


@dataclass(frozen=True)
class Operation:
    """An operator in the types that the graph has. Raises ArithmeticError where backends could disagree."""

    op: str
    operands: tuple[DType, ...]
    result: DType

    def __call__(self, *values: Number) -> Any:
        result = self._compute(values, self.operands).astype(self.result).item()
        if not any(dtype.kind == "f" for dtype in (*self.operands, self.result)):
            return result
        wide = [np.dtype(np.longdouble) if dtype.kind == "f" else dtype for dtype in self.operands]
        extremes = [self._compute(each, wide) for each in itertools.product(*map(_bounds, values))]
        if self.result.kind != "f" or self.op in ("Ceil", "Floor"):
            # Unlike an order, an equality can hold between the bounds and at neither.
            tests_equality = self.result.kind == "b" and self.op in ("Cast", "Equal")
            if (tests_equality and extremes[1:]) or any(x.astype(self.result) != result for x in extremes):
                raise ArithmeticError("the result depends on how floats are rounded")
            return result
        if not (error := max(abs(x.astype(np.longdouble) - result) for x in extremes)):
            return result
        rounded = Rounded(result)
        rounded.error = float(error) + _MOST_ULPS * float(np.finfo(self.result).eps) * abs(result)
        return rounded

    def _compute(self, values: Sequence[Number], dtypes: Sequence[DType]) -> Array:
        return np.asarray(FUNCTIONS[self.op](*map(np.array, values, dtypes)))


def _bounds(value: Number) -> Sequence[Number]:
    return (value - value.error, value + value.error) if isinstance(value, Rounded) else (value,)
