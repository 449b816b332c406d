"""Contractions: sums of products over shared axes, which every kind of matmul is lowered through."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from numpy.typing import DTypeLike

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.reductions import reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Map,
    Matmul,
    Tensor,
    axes_of,
    index_of,
    reads_only_weights,
)
from clinfer_server.backends.opencl.compiler.target import Target

Operand = Callable[[Shape, Shape], Expr]


@dataclass(frozen=True)
class Contraction:
    """For each index of `axes`, the sum of `a * b` over the K axes, `steps`. Weights are always `b`."""

    axes: Axes
    steps: Axes
    a: Expr
    b: Expr
    dtype: DTypeLike
    method: str
    scale: Expr | float = 1
    """A factor for each sum."""

    @property
    def batch(self) -> Axes:
        return tuple(axis for axis in self.axes if axis in self.b.variables & self.a.variables)

    @property
    def rows(self) -> Axes:
        return tuple(axis for axis in self.axes if axis not in self.b.variables)

    @property
    def columns(self) -> Axes:
        return tuple(axis for axis in self.axes if axis in self.b.variables - self.a.variables)

    def unscaled(self) -> "Contraction":
        """The same, with the operands' constant factors moved to `scale`."""
        (a, a_factor), (b, b_factor) = factored(self.a, self.steps), factored(self.b, self.steps)
        return replace(self, a=a, b=b, scale=a_factor * b_factor)

    def result(self, matmul: Matmul, finish: Callable[[Expr], Expr] = lambda sums: sums) -> Tensor:
        """The matmul's sums, scaled and in the wanted type."""
        value = finish(matmul[index_of(self.axes)]) * self.scale
        is_plain = value.op == "load" and matmul.dtype == self.dtype
        return matmul if is_plain else Map(self.axes, value, self.dtype)


def contract(
    shape: Iterable[Size],
    k_shape: Iterable[Size],
    left: Operand,
    right: Operand,
    dtype: DTypeLike,
    target: Target,
    method: str = "direct",
) -> Tensor:
    """For each index of `shape`, the sum of `left(index, step) * right(index, step)` over `k_shape`."""
    axes, steps = axes_of(shape), axes_of(k_shape)
    a, b = (operand(index_of(axes), index_of(steps)) for operand in (left, right))
    if a.dtype not in (ex.FLOAT32, ex.INT32) or any(step.extent == 0 for step in steps):
        extents = [[axis.extent for axis in part] for part in (axes, steps)]
        return reduction("sum", *extents, lambda i, k: left(i, k) * right(i, k), dtype)  # type: ignore[call-arg, arg-type]
    steps = tuple(step for step in steps if step.extent != 1)
    if reads_only_weights(a) and not reads_only_weights(b):
        a, b = b, a
    return target.lower_matmul(Contraction(axes, steps, a, b, dtype, method))


def factored(operand: Expr, steps: Axes) -> tuple[Expr, Expr]:
    """Split off a factor that is the same at every step, such as the scale of quantised weights."""
    if operand.op == "mul":
        for varying, factor in (operand.args, operand.args[::-1]):
            if factor.variables.isdisjoint(steps):
                return varying, factor
    return operand, ex.literal(1, operand.dtype)
