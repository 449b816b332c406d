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


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return ex.bits(ex.bits(magnitude, np.uint32) | (ex.bits(x, np.uint32) & 0x80000000), ex.FLOAT32)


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


def erf(x: Expr) -> Expr:
    size = ex.minimum(apply("fabs", x), 4)
    near_zero = x * _polynomial(x * x, (1.128379, -0.37610775, 0.11246076, -0.024401195))
    log2_tail = (
        -1.6279086,
        -0.9184164,
        -0.14848162,
        0.02825369,
        -7.746394e-4,
        -1.4894357e-3,
        4.4550584e-4,
        -4.535838e-5,
    )
    tail = _half_exp(size * _polynomial(size, [c * math.log(2) for c in log2_tail]))
    return where(size < 0.5, near_zero, _with_sign_of(x, 1 - tail * 2))


def tanh(x: Expr) -> Expr:
    size = ex.minimum(apply("fabs", x), 10)
    near_zero = x * _polynomial(x * x, (1, -0.33333284, 0.13331501, -0.053744428, 0.0206538, -0.0057208124))
    return where(size < 0.62, near_zero, _with_sign_of(x, 1 - 1 / (_half_exp(size * 2) + 0.5)))


def fabs(x: Expr) -> Expr:
    return ex.bits(ex.bits(x, np.uint32) & 0x7FFFFFFF, ex.FLOAT32)


def rint(x: Expr) -> Expr:
    size = fabs(x)
    return where(size < 2.0**23, _with_sign_of(x, size + 2.0**23 - 2.0**23), x)


APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {f.__name__: f for f in (exp, erf, tanh, fabs, rint)}
