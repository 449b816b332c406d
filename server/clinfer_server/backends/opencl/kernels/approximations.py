"""float32 functions in plain arithmetic, for CPU drivers whose own versions work one component at a time.

The polynomials are minimax fits. Each function is within a few units in the last place, and keeps NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir.expr import Expr, apply, where

_ROUNDER = 1.5 * 2**23
"""Adding it rounds to an integer, and leaves that integer in the low bits."""
_LN2_HIGH = 0.693359375


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], ex.literal(coefficients[-1], x.dtype))


def _half_exp(x: Expr) -> Expr:
    """exp(x) / 2, for x from -86.9 to 89."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    power = rounded - _ROUNDER
    rest = x - power * _LN2_HIGH - power * (math.log(2) - _LN2_HIGH)
    scale = ex.bits(apply("shift_left", ex.bits(rounded, np.uint32) + 126, 23), ex.FLOAT32)
    return _polynomial(rest, (1, 1, 0.5, 0.16666518, 0.041666206, 0.008368888, 0.0013950486)) * scale


def exp(x: Expr) -> Expr:
    """Results under 2e-38 are 0, since subnormal numbers slow a CPU down."""
    return where(x < -86.9, 0, _half_exp(ex.clamp(x, -86.9, 89)) * 2)


def _odd_ratio(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd function that has reached 1 at `limit`, as a ratio of polynomials."""
    x = ex.clamp(x, -limit, limit)
    return ex.clamp(x * _polynomial(x * x, above) / _polynomial(x * x, below), -1, 1)


def erf(x: Expr) -> Expr:
    above = (1.1283791, 0.19040729, 0.052748837, 0.003765654, 0.0002848838, 2.050084e-06)
    return _odd_ratio(x, 3.92, above, (1, 0.5020768, 0.11410946, 0.01496929, 0.0011625449, 3.809174e-05))


def tanh(x: Expr) -> Expr:
    above = (1, 0.13381025, 0.0034955875, 2.0609074e-05, 1.3354651e-08)
    return _odd_ratio(x, 9, above, (1, 0.46714342, 0.02587698, 0.0003285634, 7.776554e-07))


APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {f.__name__: f for f in (exp, erf, tanh)}
