"""Sums that a shortcut gives, which are verified tile by tile, and done directly where it may have failed.

In Winograd's method, a result's rounding error is about float32's epsilon times the magnitudes that the
output transform adds up, and those come from the tile's whole patch. The result itself comes from its own
window, and is no more than the magnitudes that a direct sum adds up. So a tile is kept only if none of its
results is far below the transform's magnitudes. A NaN, an infinity and an overflow all fail that test.

One result may be near zero by chance, so the test is on the greatest in a vector, each in its own unit.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.maps import write_map
from clinfer_server.backends.opencl.compiler.codegen.writer import UINT32, c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Axes, Map, Order
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

_MOST_CANCELLATION = 2.0**10
"""That leaves 14 bits at worst. In trained networks a 4x4 tile cancels by 2**6, and seldom by 2**9."""


class Check(NamedTuple):
    term: Expr
    """Of the direct sum."""
    magnitude: Expr
    """At least the absolute values that the shortcut adds up for any one result of the tile."""
    unit: Expr = ex.literal(1, ex.FLOAT32)
    """A positive scale that makes a vector's results comparable, such as the norm of each one's filter."""
    inverse_unit: Expr = ex.literal(1, ex.FLOAT32)


class VerifiedMap(Map):
    """For a CPU: `expr` where a tile passes the check, and otherwise the sum of its term over `depth`."""

    def __init__(
        self,
        axes: Axes,
        expr: Expr,
        check: Check,
        depth: Axes,
        dtype: DType | None = None,
        *,
        order: Order,
        tile: dict[int, int] | None = None,
        method: str,
    ) -> None:
        super().__init__(axes, expr, dtype, order=order, tile=tile, is_anchor=True, method=method)
        self.check, self.depth = check, depth

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.expr, *self.check

    @property
    def tiled_axes(self) -> Axes:
        return tuple(self.axes[axis] for axis in self.tile)


def write_verified(writer: CpuWriter, variant: int) -> Grid:
    anchor = writer.spec.sketch.anchor
    assert isinstance(anchor, VerifiedMap)
    return write_map(writer, variant, partial(_verify, writer, anchor))


def _verify(writer: CpuWriter, anchor: VerifiedMap, places: Sequence[ex.Substituter]) -> None:
    # The magnitude goes first, since the results would otherwise wait for it in registers.
    check, first = anchor.check, places[0]
    peak = _greatest_lane(writer, first(check.magnitude * check.inverse_unit))
    results = [at(writer.spec.sketch.values[anchor]) for at in places]
    names = [writer.let(c_type(each.dtype, writer.width), writer.vector(each), "sum") for each in results]
    least = peak * (1 / _MOST_CANCELLATION) * first(check.unit)
    sizes = [ex.apply("fabs", result) for result in results]

    def is_large(size: Expr) -> str:
        return f"{'ANY' * writer.varies(size > least)}({writer.value(size > least)})"

    def passes(at: ex.Substituter, size: Expr) -> str:
        inside = (ex.within(at.size(axis.index), axis.extent) for axis in anchor.tiled_axes)
        return f"({writer.value(~reduce(Expr.__and__, inside, ex.TRUE))} | {is_large(size)})"

    # Nearly always, one lane has large results all over the tile, and that is quicker to see.
    with (
        writer.block(f"if (UNLIKELY(!{is_large(_least(sizes))} && {writer.value(peak)} != 0))"),
        writer.block(f"if (!({' & '.join(map(passes, places, sizes))}))"),
    ):
        _sum_directly(writer, anchor, places, names)
    for result, name in zip(results, names, strict=True):
        writer.assume(result, name)


def _least(values: Sequence[Expr]) -> Expr:
    if len(values) == 1:
        return values[0]
    a, b = _least(values[::2]), _least(values[1::2])
    return ex.where(b < a, b, a)


def _greatest_lane(writer: CpuWriter, magnitude: Expr) -> Expr:
    """Their bits are in the same order as the numbers, with NaN above them all."""
    name, width = writer.vector(ex.bits(magnitude, UINT32)), writer.width
    while width > 1:
        width //= 2
        with writer.lanes(width):
            name = writer.value(
                ex.maximum(*(writer.named(f"{name}.{half}", UINT32) for half in ("lo", "hi")))
            )
    return ex.bits(writer.named(name, UINT32, is_uniform=True), magnitude.dtype)


def _sum_directly(
    writer: CpuWriter, anchor: VerifiedMap, places: Sequence[ex.Substituter], sums: Sequence[str]
) -> None:
    """A tile that hangs over an edge repeats the last place."""
    *outer, inner = anchor.depth
    step, term, terms = Variable(inner.extent), anchor.check.term, []
    for at in places:
        moves = {axis: at.size(axis.index) for axis in term.variables} | {inner: step.index}
        for axis in anchor.tiled_axes:
            place, last = writer.size(at.size(axis.index)), writer.size(axis.extent - 1)
            moves[axis] = writer.variable(axis.extent, f"min({place}, {last})")
        terms.append(ex.substitute(term, moves))
    writer.line(f"{' = '.join(sums)} = 0;")
    with ExitStack() as stack:
        for loop in outer:
            stack.enter_context(writer.loop(loop, unroll=1))
        for load in ex.loads_in(*terms):
            writer.stream(load, step)
        with writer.loop(step, unroll=1):
            for name, term in zip(sums, terms, strict=True):
                writer.line(f"{name} = {writer.vector(writer.named(name, term.dtype) + term)};")
