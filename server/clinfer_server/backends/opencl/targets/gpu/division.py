"""Correcting a float32 quotient, on a device whose division is not correctly rounded.

Such a device may give 6.9999995 for 21 / 3, which Floor or a cast would turn into 6.
"""

import numpy as np

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec

_ROUNDINGS = ("floor", "ceil", "rint", "trunc")
_HIGH_BITS = 0xFFFFF000
_MOST_CORRECTION = 2.0**-20
"""As a part of the quotient. A larger one comes of overflow or underflow, not of the division's error."""


def has_discontinuity(spec: KernelSpec) -> bool:
    """Whether a last bit in the kernel can move a result by a whole step."""
    values = spec.sketch.values
    return any(tensor.rounds_products for tensor in values) or any(
        part.op in _ROUNDINGS for part in ex.walk(*values.values())
    )


def corrected(quotient: Expr, a: Expr, b: Expr) -> Expr:
    """One Newton step from an approximate `a / b`. It is exact if float32 can hold the true quotient.

    The remainder is taken from halves of 12 bits, whose products are exact: such devices emulate `fma`.
    """
    remainder = a
    for q_part in _halves(quotient):
        for b_part in _halves(b):
            remainder -= q_part * b_part
    correction = remainder * ex.apply("half_recip", b)
    is_small = ex.apply("fabs", correction) < ex.apply("fabs", quotient) * _MOST_CORRECTION
    return ex.where(is_small, quotient + correction, quotient)


def _halves(x: Expr) -> tuple[Expr, Expr]:
    high = ex.bits(ex.bits(x, np.uint32) & _HIGH_BITS, ex.FLOAT32)
    return high, x - high
