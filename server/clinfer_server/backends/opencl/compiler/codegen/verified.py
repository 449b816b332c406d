"""Sums from a fast algorithm, checked tile by tile for cancellation, and summed directly where they fail.

In Winograd's method a result's rounding error is about float32's epsilon times the magnitudes that the output
transform adds up. Those come from the tile's whole input patch, while the result comes only from its own
window. So a tile is kept only if its results are not far below the magnitudes. A NaN, an infinity and an
overflow all fail that test.

One result may be near zero by chance, so results are tested in two kinds of group. At each place in the tile,
some lane (filter) must be large. And in each lane, few places may be tiny. A place whose window is all zeros
is left out of both, and set to zero. The lanes are a vector's components, or neighbouring work-items.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.verified import VerifiedMap

_MAX_CANCELLATION = 2.0**10
"""For a place's best lane. In trained networks a 4x4 tile cancels by 2**6, and seldom by 2**9."""
_MAX_LANE_CANCELLATION = 2.0**12
"""For most of the places of any one lane, against that lane's own magnitude."""


class Failure(NamedTuple):
    """Conditions in C, that a tile fails the check."""

    is_possible: str
    """Quick to compute, and true for any tile that fails."""
    among: Callable[[Sequence[Expr]], str]
    """Given which places are tested."""


class Verifier(ABC):
    """Writes the check of one tile. A subclass says how lanes learn of each other's results."""

    _unlikely = "{}"
    """Marks a condition as seldom true."""

    def __init__(self, writer: KernelWriter) -> None:
        anchor = writer.spec.sketch.anchor
        assert isinstance(anchor, VerifiedMap)
        self.writer, self.anchor = writer, anchor

    @abstractmethod
    def _greatest_lane(self, magnitude: Expr) -> Expr:
        """The same in every lane. A NaN counts as the greatest."""

    @abstractmethod
    def _compare(self, sizes: Sequence[Expr], least: Expr, tiny: Expr) -> Failure:
        """A place is large where its size is over `least`, and tiny where it is under `tiny`."""

    def _hoist(self, load: Expr, step: Variable) -> None:  # noqa: B027
        """Prepare a load that the direct sum's innermost loop will make."""

    def verify(self, places: Sequence[ex.Substituter]) -> None:
        """From here on, the anchor's values at these places are those that have passed, or direct sums."""
        # The magnitude goes first, since the results would otherwise wait for it in registers.
        writer, anchor, check, first = self.writer, self.anchor, self.anchor.check, places[0]
        peak = self._greatest_lane(first(check.magnitude * check.inverse_unit))
        results = [at(writer.spec.sketch.values[anchor]) for at in places]
        names = [writer.let(c_type(each.dtype, writer.width), writer.vector(each), "sum") for each in results]
        tiny = first(check.magnitude) * (1 / _MAX_LANE_CANCELLATION)
        sizes = [ex.apply("fabs", result) for result in results]
        is_possible, fails = self._compare(sizes, peak * (1 / _MAX_CANCELLATION) * first(check.unit), tiny)
        is_suspect = self._unlikely.format(f"({is_possible}) && {writer.value(peak)} != 0")
        with ExitStack() as stack:
            stack.enter_context(writer.block(f"if ({is_suspect})"))
            tested = [_is_inside(anchor, at) for at in places]
            stack.enter_context(writer.block(f"if ({fails(tested)})"))
            if anchor.patch_axes:
                are_nonzero = _nonzero_windows(writer, anchor, places)
                for name, is_nonzero in zip(names, are_nonzero, strict=True):
                    writer.line(f"if (!{writer.value(is_nonzero)}) {name} = 0;")
                tested = list(map(Expr.__and__, tested, are_nonzero))
                stack.enter_context(writer.block(f"if ({fails(tested)})"))
            self._sum_directly(places, names)
        for result, name in zip(results, names, strict=True):
            writer.assume(result, name)

    def _sum_directly(self, places: Sequence[ex.Substituter], sums: Sequence[str]) -> None:
        """A tile that hangs over an edge repeats the last place."""
        writer, anchor = self.writer, self.anchor
        *outer, inner = anchor.summed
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
                self._hoist(load, step)
            with writer.loop(step, unroll=1):
                for name, term in zip(sums, terms, strict=True):
                    writer.line(f"{name} = {writer.vector(writer.named(name, term.dtype) + term)};")


def are_many(tiny: Expr, tested: Expr) -> Expr:
    """Whether so many tiny places are over a third of so many tested ones, and more than one."""
    return tiny * 3 > ex.maximum(tested, ex.literal(3, ex.INT32))


def _is_inside(anchor: VerifiedMap, at: ex.Substituter) -> Expr:
    inside = (ex.within(at.size(axis.index), axis.extent) for axis in anchor.tiled_axes)
    return reduce(Expr.__and__, inside, ex.TRUE)


def _nonzero_windows(
    writer: KernelWriter, anchor: VerifiedMap, places: Sequence[ex.Substituter]
) -> list[Expr]:
    """Whether each place's window holds anything but zeros. The patch is read once, into a bit mask."""
    *pixel, channel = anchor.patch_axes
    element, shape = places[0](anchor.check.patch), [axis.extent for axis in pixel]
    is_contiguous = all(ix.stride_of(load.address, channel) in (0, 1) for load in ex.loads_in(element))
    width = math.gcd(int(channel.extent), writer.width) if is_contiguous else 1
    nonzero = writer.let("ulong", "0", "nonzero")
    with ExitStack() as stack:
        for loop in pixel:
            stack.enter_context(writer.loop(loop, unroll=1))
        lane = stack.enter_context(writer.lanes(width))
        stack.enter_context(writer.loop(vector := Variable(channel.extent // width), unroll=4))
        value = writer.vector(ex.substitute(element, {channel: vector.index * width + lane}))
        with writer.block(f"if ({'ANY' * (width > 1)}({value} != 0))"):
            writer.line(f"{nonzero} |= 1ul << {writer.size(ix.position(pixel))}; break;")

    def window(at: ex.Substituter) -> int:
        starts = (int(at.size(axis.index) - places[0].size(axis.index)) for axis in anchor.axes[2:])
        sides = (range(i, i + int(taps.extent)) for i, taps in zip(starts, anchor.summed[:-1], strict=True))
        return sum(1 << int(ix.flatten(tap, shape)) for tap in itertools.product(*sides))

    return [writer.named(f"(({nonzero} & {window(at)}ul) != 0)", ex.BOOL, is_uniform=True) for at in places]
