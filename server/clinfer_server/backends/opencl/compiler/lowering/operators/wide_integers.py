"""Interpolating 64-bit integers, which float64 cannot hold.

A value is kept as a base, which is an exact element of the input, and a float64 excess over it.
"""

import numpy as np

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import absolute, saturated

_UINT64 = np.dtype(np.uint64)


def excess_over(base: Tensor, old_base: Tensor, old_excess: Tensor, index: Shape, source: Shape) -> Expr:
    """How far the value at `source` is above the base at `index`."""
    a, b = old_base[source], base[index]
    distance = ex.cast(ex.bits(ex.maximum(a, b), _UINT64) - ex.bits(ex.minimum(a, b), _UINT64), ex.FLOAT64)
    return ex.where(a < b, -distance, distance) + old_excess[source]


def moved(base: Expr, excess: Expr) -> Expr:
    """The 64-bit integer that is nearest to their sum, with ties to even."""
    limits, odd = np.iinfo(base.dtype.name), ex.cast(base & 1, ex.FLOAT64)
    change = ex.apply("rint", excess + odd) - odd
    step, start = saturated(absolute(change), _UINT64), ex.bits(base, _UINT64)
    lowest, highest = (ex.bits(ex.literal(end, base.dtype), _UINT64) for end in (limits.min, limits.max))
    down, up = start - ex.minimum(step, start - lowest), start + ex.minimum(step, highest - start)
    return ex.bits(ex.where(change < 0, down, up), base.dtype)
