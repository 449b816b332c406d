"""The logistic function and tanh of every 16-bit number, as LiteRT's 8-bit LSTM computes them.

Its fixed-point arithmetic (gemmlowp's) is off by a few units. A recurrent layer magnifies that, so the exact
functions would give other results. A number with `n` integer bits is stored as its value times 2^(15 - n).
"""

import math
from functools import cache

import numpy as np

from clinfer.tensor_info import Array

LEAST, MOST = -(1 << 15), (1 << 15) - 1
_ONE = MOST
"""As near as a number with no integer bits gets."""


@cache
def logistic_table(integer_bits: int) -> Array:
    """The results, with no integer bits, for each stored number from LEAST up."""
    x = np.arange(LEAST, MOST + 1)
    above_half = _saturated(_two_over_one_plus(_exp(-abs(x), integer_bits)) << 1)
    return np.select([x > 0, x < 0], [above_half, _ONE - above_half], 1 << 14).astype(np.int16)


@cache
def tanh_table(integer_bits: int) -> Array:
    x = np.arange(LEAST, MOST + 1)
    doubled = _two_over_one_plus(_exp(-abs(x), integer_bits + 1))  # one more integer bit doubles x
    return (np.sign(x) * _saturated((doubled - _stored(1, 2)) << 2)).astype(np.int16)


def _stored(value: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(value, 15 - integer_bits))


def _saturated(x: Array) -> Array:
    return np.clip(x, LEAST, MOST)


def _times(a: Array, b: Array | int) -> Array:
    """The product has as many integer bits as both factors. A tie is rounded up."""
    return np.asarray(np.right_shift(a * b + (1 << 14), 15))


def _halved(x: Array, times: int) -> Array:
    """A tie is rounded away from zero."""
    return np.asarray(np.sign(x) * ((abs(x) + (1 << times - 1)) >> times))


def _exp(x: Array, integer_bits: int) -> Array:
    """For x below 0: a Taylor series about -1/8, times a constant for each bit of the quarters before it."""
    quarter = _stored(1 / 4, integer_bits)
    fraction = x % quarter - quarter
    offset = (fraction << integer_bits) + _stored(1 / 8)
    square = _times(offset, offset)
    higher = _times(_halved(_times(square, square), 2) + _times(square, offset), _stored(1 / 3))
    centre = _stored(math.exp(-1 / 8))
    result = _saturated(centre + _times(offset + _halved(higher + square, 1), centre))
    for bit in range(-2, integer_bits):
        has_bit = (fraction - x) & _stored(2**bit, integer_bits)
        result = np.where(has_bit, _times(result, _stored(math.exp(-(2**bit)))), result)
    return result


def _two_over_one_plus(x: Array) -> Array:
    """With two integer bits, by three steps of Newton's method."""
    half = (x + _ONE + 1) >> 1
    estimate = _stored(48 / 17, 2) + _times(half, _stored(-32 / 17, 2))
    for _ in range(3):
        estimate += _saturated(_times(estimate, _stored(1, 2) - _times(half, estimate)) << 2)
    return estimate
