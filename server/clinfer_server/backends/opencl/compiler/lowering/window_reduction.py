"""WindowReduce reductions: pooling, and direct convolution with few filters to a group, such as depthwise."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce

from numpy.typing import DTypeLike

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner, reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Map,
    Order,
    Tensor,
    WindowReduce,
    axes_of,
    index_of,
    memory_order,
)
from clinfer_server.backends.opencl.compiler.lowering.packing import arranged
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    FEW_CHANNELS,
    WindowDimension,
    channels_last,
    under_window,
    with_padding,
)
from clinfer_server.backends.opencl.compiler.target import Target

_MAX_UNROLLED_TAPS = 49
_NEIGHBOURS = 4


def over_window(
    kind: str,
    x: Tensor,
    window: Sequence[WindowDimension],
    dtype: DTypeLike,
    target: Target,
    filters: Tensor | None = None,
) -> Tensor:
    """The reduction of each window's elements; or of their products with `filters`, as in Conv."""
    channels, group_channels = filters.shape[:2] if filters else (x.shape[1], 1)
    per_group = channels * group_channels // x.shape[1] if filters else 1
    shape = (x.shape[0], channels, *(dim.outputs for dim in window))
    kernel = [int(group_channels), *(dim.taps for dim in window)]
    padding = combiner(kind, x.dtype).identity
    planar = is_planar(x, window, target)
    order = tuple(range(x.rank)) if planar else channels_last(x.rank)
    if planar and window[-1].padded_size != window[-1].size:
        x, window = with_padding(x, window, order, padding)
    if filters and not planar:
        filters = arranged(filters, (*range(1, x.rank), 0))

    def term(i: Shape, taps: Shape) -> Expr:
        channel = i[1] // per_group * group_channels + taps[0]
        element = under_window(x, (i[0], channel), window, i[2:], taps[1:], padding)
        return element * filters[(i[1], *taps)] if filters else element

    overlapping = window[-1].stride < window[-1].taps and ix.evaluate(shape[-1]) >= _NEIGHBOURS
    has_channels = isinstance(channels, int) and channels >= _NEIGHBOURS
    is_large = math.prod(kernel) > _MAX_UNROLLED_TAPS
    registers = target.heuristics.registers_per_item
    shares_loads = overlapping and (filters or is_large or registers)
    would_spill = registers and not is_large and math.prod(kernel) * target.hardware.vector_width > registers
    if planar or (has_channels and (shares_loads or would_spill) and _should_loop(shape, kernel, target)):
        return _row_by_row(kind, shape, kernel, window, term, dtype, order)
    if is_large:
        return reduction(kind, shape, kernel, term, dtype)
    axes = axes_of(shape)
    terms = [term(index_of(axes), taps) for taps in itertools.product(*map(range, kernel))]
    expr = reduce(combiner(kind, terms[0].dtype).combine, terms)
    if ix.evaluate(channels) < _NEIGHBOURS:
        return Map(axes, expr, dtype, is_anchor=True, method="window")
    neighbours = next((n for n in (_NEIGHBOURS, 7, 5, 3) if ix.is_multiple(shape[-1], n)), _NEIGHBOURS)
    tile = {len(shape) - 1: neighbours} if overlapping else None
    return Map(axes, expr, dtype, order=order, tile=tile, is_anchor=True, method="window")


def is_planar(x: Tensor, window: Sequence[WindowDimension], target: Target) -> bool:
    """Whether to vectorise along the rows of each channel, and not across the channels."""
    axes, outputs = axes_of(x.shape), ix.evaluate(window[-1].outputs)
    is_long = outputs >= FEW_CHANNELS or outputs > ix.evaluate(x.shape[1])
    return (
        target.heuristics.allows_planar_windows
        and is_long
        and memory_order(axes, x[index_of(axes)])[-1] == x.rank - 1
    )


def _should_loop(shape: Shape, kernel: Sequence[int], target: Target) -> bool:
    """Whether the window is large enough, and has enough results, for a loop to beat unrolling."""
    heuristics, units = target.heuristics, target.hardware.compute_units
    is_plenty = ix.evaluate(ix.product(shape)) >= heuristics.min_looped_window_results * units
    return is_plenty and math.prod(kernel) >= heuristics.min_looped_window_taps


def _row_by_row(
    kind: str,
    shape: Shape,
    kernel: Sequence[int],
    window: Sequence[WindowDimension],
    term: Callable[[Shape, Shape], Expr],
    dtype: DTypeLike,
    order: Order,
) -> Tensor:
    """A loop over the rows of the window, which skips those that lie on padding."""
    axes, taps = axes_of(shape), axes_of(kernel)
    value = term(index_of(axes), index_of(taps))
    how = combiner(kind, value.dtype)
    if order[-1] == 1:
        rows = map(WindowDimension.inside, window[:-1], index_of(axes)[2:], index_of(taps)[1:])
        value = ex.where(reduce(Expr.__and__, rows, ex.TRUE), value, how.identity)
    result = WindowReduce(axes, taps, value, how, dtype)
    result.order = order
    return result
