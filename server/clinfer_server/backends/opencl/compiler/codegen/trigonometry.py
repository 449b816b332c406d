"""float32 sine, cosine and tangent, by Payne and Hanek's range reduction and Taylor polynomials.

Drivers' own cannot be trusted: on PoCL one large component of a vector spoils the small ones, and some builds
of rusticl do not link them. These have no branch, and are right to a few units in the last place everywhere.
"""

import math

import numpy as np

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr, apply, where

_TWO_OVER_PI = 0xA2_F9836E4E_441529FC_2757D1F5_34DDC0DB_6295993C_439041FE
"""2 / pi, times 2 ** 200."""
_WORDS = [_TWO_OVER_PI >> 32 * place & 0xFFFFFFFF for place in range(8)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(6)]


def sin(x: Expr) -> Expr:
    quadrant, angle = _reduced(x)
    return _sine(quadrant, angle)


def cos(x: Expr) -> Expr:
    quadrant, angle = _reduced(x)
    return _sine(quadrant + 1, angle)


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def _sine(quadrant: Expr, angle: Expr) -> Expr:
    square = angle * angle
    value = where(
        ex.equal(quadrant & 1, 0), angle * ex.polynomial(square, _SINE), ex.polynomial(square, _COSINE)
    )
    return where(ex.equal(quadrant & 2, 0), value, -value)


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """`n` and an angle of at most pi / 4, such that `x` is `n * pi / 2 + angle`, less whole turns."""
    bits = ex.bits(x, np.uint32)
    significand = ex.cast(bits & 0x7FFFFF | 0x800000, np.uint64)
    low, middle, high = (significand * ex.cast(word, np.uint64) for word in _relevant_bits(bits >> 23 & 0xFF))
    quarters = (high << 32) + middle + (low >> 32)  # with 62 bits after the point
    quadrant = ex.cast(quarters + (1 << 61) >> 62, np.uint32)
    angle = ex.cast(ex.bits(quarters << 2, np.int64), ex.FLOAT32) * (math.pi / 2**65)
    size = apply("fabs", x)
    is_small, angle = size < math.pi / 4, where(size < math.inf, angle, math.nan)
    return (
        where(is_small, 0, where(x < 0, -quadrant, quadrant)),
        where(is_small, x, where(x < 0, -angle, angle)),
    )


def _relevant_bits(exponent: Expr) -> list[Expr]:
    """The 96 bits of 2 / pi that matter at this exponent, as words from the lowest up.

    Higher bits only add whole turns, and lower ones are beyond the result's precision.
    """
    start = 256 - exponent
    words = [ex.literal(word, np.uint32) for word in _WORDS[:4]]
    for place in range(1, 5):
        words = [where(start < 32 * place, word, _WORDS[place + i]) for i, word in enumerate(words)]
    shift = start & 31
    return [words[i] >> shift | words[i + 1] << 1 << 31 - shift for i in range(3)]
