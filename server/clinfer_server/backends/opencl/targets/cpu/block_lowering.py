"""Lowering a matmul by block weights for a CPU, with the activations in float32 or rounded to 8 bits."""

import math
from typing import NamedTuple

import numpy as np

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Map,
    Matmul,
    PackedDot,
    Reduce,
    Tensor,
    auxiliary,
    index_of,
)
from clinfer_server.backends.opencl.compiler.lowering.block_weights import BlockWeights, block_weights_in
from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import saturated
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import SIGNED, UNSIGNED_BY_SIGNED, PackedDots

_MAX_RUN = 32
"""The products of so many 4-bit codes and 8-bit activations add up within 16 bits, two to a sum."""
_LEAST_MAGNITUDE = 1e-30


class BlockMatmul(Matmul):
    """A matmul whose `b` is an element of `weights`."""

    def __init__(self, contraction: Contraction, a: Expr, weights: BlockWeights, method: str) -> None:
        axes, k, columns = contraction.axes, contraction.steps, contraction.columns
        super().__init__(axes, k, columns, a, contraction.b, method=method)
        self.weights = weights


class Int8Activations(NamedTuple):
    """The left operand at the matmul's row and step, rounded symmetrically in runs along K."""

    run: int
    code: Expr
    scale: Expr
    offset: Expr
    """The run's sum, negated, for the weights' zero point. If they have only one, this includes it."""


class Int8BlockMatmul(BlockMatmul):
    """It sums each run by packed dot products, and scales that sum."""

    def __init__(
        self, contraction: Contraction, left: Int8Activations, weights: BlockWeights, dot: PackedDot
    ) -> None:
        a = ex.cast(left.code, ex.FLOAT32) * left.scale
        super().__init__(contraction, a, weights, f"{weights.form.bits}-bit blocks, int8")
        self.left, self.run_dot = left, dot

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.factors, self.left.offset


def lower_block_matmul(contraction: Contraction, dots: PackedDots) -> Tensor | None:
    """None unless the right operand is a whole matrix of block weights, with its blocks along K."""
    weights, steps, columns = block_weights_in(contraction.b), contraction.steps, contraction.columns
    if weights is None or len(steps) != 1 or contraction.batch:
        return None
    form, (k,) = weights.form, steps
    is_whole = (k.extent, ix.count(columns)) == (form.length, form.columns)
    if not is_whole or contraction.b is not weights.element(ix.position(columns), k.index):
        return None
    run = math.gcd(form.length, form.block, _MAX_RUN)
    # Codes of 8 bits are unsigned. Narrower ones pass for signed too.
    usable = (UNSIGNED_BY_SIGNED,) if form.bits == 8 else (SIGNED, UNSIGNED_BY_SIGNED)
    dot = next((dot for dot in usable if dot in dots.int8), None)
    if weights.allows_int8 and dot and run >= form.codes_per_word:
        left = _in_int8(contraction, run, weights.common_zero)
        return contraction.result(Int8BlockMatmul(contraction, left, weights, dot))
    return contraction.result(BlockMatmul(contraction, contraction.a, weights, f"{form.bits}-bit blocks"))


def _in_int8(contraction: Contraction, run: int, common_zero: int | None) -> Int8Activations:
    """Its tensors fuse into one kernel."""
    (k,) = contraction.steps
    runs, step = (*contraction.rows, Variable(k.extent // run)), Variable(run)
    x = ex.substitute(contraction.a, {k: runs[-1].index * run + step.index})

    def reduced(kind: str, term: Expr) -> Expr:
        result = Reduce(runs, (step,), term, combiner(kind, term.dtype), term.dtype)
        return auxiliary(result)[index_of(runs)]

    def stored(element: Expr, *inner: Variable) -> Tensor:
        return auxiliary(Map((*runs, *inner), element, order=tuple(range(len(runs) + len(inner)))))

    greatest = ex.maximum(reduced("max", ex.apply("fabs", x)), _LEAST_MAGNITUDE)
    codes = stored(saturated(x * (127 / greatest), np.int8), step)
    total = reduced("sum", ex.cast(codes[index_of((*runs, step))], ex.INT32))
    scale = greatest * (1 / 127)
    offset = ex.cast(total, ex.FLOAT32) * scale * -(1 if common_zero is None else common_zero)
    place = (*index_of(contraction.rows), k.index // run)
    return Int8Activations(run, codes[(*place, k.index % run)], stored(scale)[place], stored(offset)[place])
