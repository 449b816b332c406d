"""Faster forms of float32 functions, for targets to choose from: minimax fits that all propagate NaN."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from clinfer_server.backends.opencl.compiler.codegen.trigonometry import cos, sin, tan
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr, apply, by_reciprocal, where

_ROUNDER = 1.5 * 2**23
"""Adding it rounds to an integer, and leaves that integer in the low bits."""
_LN2_HIGH = 0.693359375
_LOG2_E = 1 / math.log(2)
_ERF_AS_LOGISTIC = (2.2562868, 0.20816237, -0.00357295)
"""The odd polynomial whose sigmoid is (1 + erf) / 2, to 4e-5."""


def _scaled_exp(x: Expr, exponent: int) -> Expr:
    """exp(x) * 2**exponent, where the nearest power of two is a normal number."""
    rounded = x * _LOG2_E + _ROUNDER
    power = rounded - _ROUNDER
    rest = x - power * _LN2_HIGH - power * (math.log(2) - _LN2_HIGH)
    scale = ex.bits(ex.bits(rounded, np.uint32) + (127 + exponent) << 23, ex.FLOAT32)
    return ex.polynomial(rest, (1, 1, 0.5, 0.16666518, 0.041666206, 0.008368888, 0.0013950486)) * scale


def exp(x: Expr) -> Expr:
    """Results under 2e-38 are flushed to 0, since subnormal numbers can be very slow."""
    return where(x < -86.9, 0, _scaled_exp(ex.clamp(x, -86.9, 89), -1) * 2)


def exp_of_nonpositive(x: Expr) -> Expr:
    """As `exp`, for a softmax, in which nothing can overflow."""
    return where(x < -86.9, 0, _scaled_exp(x, 0))


def _odd_ratio(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd function that has reached 1 at `limit`, as a ratio of polynomials."""
    x = ex.clamp(x, -limit, limit)
    return ex.clamp(x * ex.polynomial(x * x, above) / ex.polynomial(x * x, below), -1, 1)


def erf(x: Expr) -> Expr:
    above = (1.1283791, 0.19040729, 0.052748837, 0.003765654, 0.0002848838, 2.050084e-06)
    return _odd_ratio(x, 3.92, above, (1, 0.5020768, 0.11410946, 0.01496929, 0.0011625449, 3.809174e-05))


def tanh(x: Expr) -> Expr:
    above = (1, 0.13381025, 0.0034955875, 2.0609074e-05, 1.3354651e-08)
    return _odd_ratio(x, 9, above, (1, 0.46714342, 0.02587698, 0.0003285634, 7.776554e-07))


_EVERYWHERE: dict[str, Callable[[Expr], Expr]] = {f.__name__: f for f in (sin, cos, tan)}
_PLAIN = _EVERYWHERE | {f.__name__: f for f in (exp, erf, tanh)}


def in_plain_arithmetic(expr: Expr) -> Expr | None:
    """For drivers whose built-in functions are not vectorised. Accurate to a few units in the last place."""
    return _PLAIN[expr.op](*expr.args) if expr.op in _PLAIN else None


def to_full_precision(expr: Expr) -> Expr | None:
    """Keeps most built-in functions, but avoids GELU's slow division and a tanh that may never reach -1."""
    if expr.op == "erf" and (scaled := by_reciprocal(expr.args[0])) is not expr.args[0]:
        return apply("erf", scaled)
    if (x := _one_plus("tanh", expr)) is not None:
        return 2 / (1 + apply("exp", x * -2))
    return _EVERYWHERE[expr.op](*expr.args) if expr.op in _EVERYWHERE else None


def to_half_precision(expr: Expr) -> Expr | None:
    """Sigmoid and both kinds of GELU, each from one exponential and one reciprocal of at least 10 bits."""
    if expr.op == "div" and expr.args[0].value == 1 and (x := _one_plus("exp", expr.args[1])) is not None:
        return _logistic(x * _LOG2_E, 1)
    if (x := _one_plus("tanh", expr)) is not None:
        return _logistic(x * (-2 * _LOG2_E), 2)
    if (x := _one_plus("erf", expr)) is not None:
        x, scale = _unscaled(by_reciprocal(x))
        odd = [-_LOG2_E * c * scale ** (2 * i + 1) for i, c in enumerate(_ERF_AS_LOGISTIC)]
        return _logistic(x * ex.polynomial(apply("fmin", x * x, 16 / scale**2), odd), 2)
    return to_full_precision(expr)


def _one_plus(function: str, expr: Expr) -> Expr | None:
    """`x`, if the expression is `1 + function(x)`."""
    pairs = (expr.args, expr.args[::-1]) if expr.op == "add" else ()
    return next((call.args[0] for one, call in pairs if one.value == 1 and call.op == function), None)


def _unscaled(x: Expr) -> tuple[Expr, float]:
    """A modest constant factor, taken out to go into a polynomial's coefficients."""
    pairs = (x.args, x.args[::-1]) if x.op == "mul" else ()
    return next(((a, float(c.value)) for a, c in pairs if c.op == "literal" and 0.1 < c.value < 10), (x, 1))


def _logistic(exponent: Expr, height: float) -> Expr:
    """`height / (1 + 2**exponent)`."""
    return apply("half_recip", apply("half_exp2", exponent) * (1 / height) + 1 / height)
