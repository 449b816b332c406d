"""The geometry that convolution and pooling share, and reductions over a window."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from numpy.typing import DTypeLike

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Shape, Size
from clinfer_server.backends.opencl.ir.reductions import combiner, reduction
from clinfer_server.backends.opencl.ir.tensor import Map, Reduce, Tensor, axes_of, index_of
from clinfer_server.backends.opencl.ir.views import describe
from clinfer_server.backends.opencl.target import Target

_MAX_UNROLLED_TAPS = 49
_FEWEST_LOOPED_TAPS = 25
_RESULTS_PER_UNIT = 2048
_NEIGHBOURS = 4


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    size: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size
    outputs: Size

    def position(self, output: Size, tap: Size) -> Size:
        return output * self.stride + tap * self.dilation - self.before

    def inside(self, output: Size, tap: Size) -> Expr:
        overhang = self.position(self.outputs - 1, self.taps - 1) - self.size
        if self.before == 0 and overhang < 0:
            return ex.TRUE
        return ex.within(self.position(output, tap), self.size)


def slides(
    sizes: Shape,
    kernel: Sequence[int],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Slide]:
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank} or min(
        *kernel, *strides, *dilations
    ) < 1:
        raise ValueError(f"its window, strides, dilations or pads do not suit {rank} spatial axes")
    result = []
    for axis, (size, taps, stride, dilation) in enumerate(
        zip(sizes, kernel, strides, dilations, strict=True)
    ):
        span = (taps - 1) * dilation + 1
        before: Size = 0 if auto_pad == "VALID" else pads[axis]
        after: Size = 0 if auto_pad == "VALID" else pads[rank + axis]
        if auto_pad.startswith("SAME"):
            outputs = ix.ceil_div(size, stride)
            padding = max((outputs - 1) * stride + span - size, 0)
            before = (padding + (auto_pad == "SAME_LOWER")) // 2
            after = padding - before
        else:
            outputs = (size + before + after - span + (stride - 1 if ceil_mode else 0)) // stride + 1
            if ceil_mode and (outputs - 1) * stride >= size + before:
                outputs -= 1
        if outputs < 1:
            raise ValueError(f"a window of {list(kernel)} does not fit in {describe(sizes)}")
        result.append(Slide(size, taps, stride, dilation, before, after, ix.extent(outputs)))
    return result


def under_window(
    x: Tensor, leading: Shape, window: Sequence[Slide], outputs: Shape, taps: Shape, padding: ex.Operand = 0
) -> Expr:
    """The element of `x` that a tap of the window lies on."""
    steps = list(zip(window, outputs, taps, strict=True))
    inside = reduce(Expr.__and__, (slide.inside(output, tap) for slide, output, tap in steps))
    return ex.guarded(
        inside, x[(*leading, *(slide.position(output, tap) for slide, output, tap in steps))], padding
    )


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def over_window(
    kind: str,
    leading: Shape,
    window: Sequence[Slide],
    term: Callable[[Shape, Shape], Expr],
    dtype: DTypeLike,
    target: Target | None = None,
) -> Tensor:
    """`term(index, taps)` combined over the taps, for a batch and channels and each place of the window.

    With a `target`, the term must make no difference where the window lies on padding.
    """
    shape = (*leading, *(slide.outputs for slide in window))
    kernel = [slide.taps for slide in window]
    overlapping = window[-1].stride < window[-1].taps and ix.evaluate(shape[-1]) >= _NEIGHBOURS
    has_channels = isinstance(shape[1], int) and shape[1] >= _NEIGHBOURS
    if target and overlapping and has_channels and _suits_rows(shape, kernel, target):
        return _row_by_row(kind, shape, window, term, dtype)
    if math.prod(kernel) > _MAX_UNROLLED_TAPS:
        return reduction(kind, shape, kernel, term, dtype)
    axes = axes_of(shape)
    terms = [term(index_of(axes), taps) for taps in itertools.product(*map(range, kernel))]
    expr = reduce(combiner(kind, terms[0].dtype).combine, terms)
    if ix.evaluate(shape[1]) < _NEIGHBOURS:
        return Map(axes, expr, dtype, method="window")
    neighbours = next((n for n in (_NEIGHBOURS, 7, 5, 3) if ix.is_multiple(shape[-1], n)), _NEIGHBOURS)
    tile = {len(shape) - 1: neighbours} if overlapping else None
    return Map(axes, expr, dtype, order=channels_last(len(shape)), tile=tile, method="window")


def _suits_rows(shape: Shape, kernel: Sequence[int], target: Target) -> bool:
    """A GPU runs out of registers on a large unrolled window. With little work, it prefers one anyway."""
    is_plenty = ix.evaluate(ix.product(shape)) >= _RESULTS_PER_UNIT * target.compute_units
    is_large = math.prod(kernel) >= _FEWEST_LOOPED_TAPS
    return kernel[-1] <= _MAX_UNROLLED_TAPS and (target.is_cpu or (is_plenty and is_large))


def _row_by_row(
    kind: str, shape: Shape, window: Sequence[Slide], term: Callable[[Shape, Shape], Expr], dtype: DTypeLike
) -> Tensor:
    """A loop over the rows of the window, which skips those that lie on padding."""
    axes, taps = axes_of(shape), axes_of(slide.taps for slide in window)
    value = term(index_of(axes), index_of(taps))
    how = combiner(kind, value.dtype)
    rows = map(Slide.inside, window[:-1], index_of(axes)[2:], index_of(taps))
    result = Reduce(
        axes, taps, ex.where(reduce(Expr.__and__, rows, ex.TRUE), value, how.identity), how, dtype
    )
    result.order, result.method = channels_last(len(shape)), "window"
    return result
