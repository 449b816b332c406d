"""Max, average and Lp pooling, over windows or whole images."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.reductions import reduce_axes, reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal, Tensor, compute, view
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert
from clinfer_server.backends.opencl.compiler.lowering.operators.reductions import lp_norm, mean, total
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    WindowDimension,
    under_window,
    window_dimensions,
)
from clinfer_server.backends.opencl.compiler.lowering.window_reduction import over_window
from clinfer_server.backends.opencl.compiler.target import Target


def pool(kind: str, x: Tensor, window: Sequence[WindowDimension], target: Target) -> Tensor:
    """Large overlapping windows are pooled separably, one axis at a time."""
    dtype = ex.working_type(x.dtype) if kind == "sum" else x.dtype
    sizes, outputs = (
        [ix.evaluate(size) for size in each] for each in (x.shape[2:], [s.outputs for s in window])
    )
    separable_work = sum(s.taps * math.prod(outputs[: i + 1] + sizes[i + 1 :]) for i, s in enumerate(window))
    if (
        math.prod([dim.taps for dim in window] + outputs)
        <= separable_work * target.heuristics.separable_pooling_gain
    ):
        return over_window(kind, x, window, dtype, target)
    for axis, dim in enumerate(window):
        unpooled = [WindowDimension(size, 1, 1, 1, 0, 0, size) for size in x.shape[2:]]
        x = over_window(kind, x, [*unpooled[:axis], dim, *unpooled[axis + 1 :]], dtype, target)
    return x


@operator("MaxPool", attributes_of=window_dimensions)
def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, context: NodeContext, **geometry: Any
) -> list[Tensor]:
    window = window_dimensions(x.shape[2:], kernel_shape, **geometry)
    if not any(context.node.outputs[1:]):
        return [pool("max", x, window, context.target)]
    # A maximum that was rounded to float16 might equal none of the elements.
    maxima = pool("max", view(x.shape, x.__getitem__), window, context.target)
    return [convert(maxima, x.dtype), _max_indices(x, maxima, window, storage_order)]


def _max_indices(x: Tensor, maxima: Tensor, window: Sequence[WindowDimension], column_major: int) -> Tensor:
    """The flat position of the first element under each window that equals its maximum."""

    def candidate(i: Shape, taps: Shape) -> Expr:
        value = under_window(x, i[:2], window, i[2:], taps)
        inside = reduce(Expr.__and__, map(WindowDimension.inside, window, i[2:], taps))
        flat = ex.number(ix.flatten(list(map(WindowDimension.position, window, i[2:], taps)), x.shape[2:]))
        return ex.where(inside & (ex.equal(value, maxima[i]) | ex.is_nan(value)), flat, ex.number(x.size))

    firsts = reduction("min", maxima.shape, [dim.taps for dim in window], candidate)

    def element(i: Shape) -> Expr:
        place, order = ix.unflatten(ex.as_index(firsts[i]), x.shape[2:]), -1 if column_major else 1
        return ex.number(
            ix.flatten((*i[:2], *place[::order]), (*x.shape[:2], *x.shape[2:][::order])), ex.INT64
        )

    return compute(maxima.shape, element)


@operator("AveragePool", attributes_of=window_dimensions)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    context: NodeContext,
    **geometry: Any,
) -> Tensor:
    window = window_dimensions(x.shape[2:], kernel_shape, **geometry)
    sums = pool("sum", x, window, context.target)

    def counted(dim: WindowDimension, output: Size) -> Expr:
        before, after = (dim.before, dim.after) if count_include_pad else (0, 0)
        last = dim.position(dim.outputs - 1, dim.taps - 1)
        if dim.position(0, 0) >= -before and last < dim.size + after:
            return ex.literal(dim.taps, sums.dtype)
        if count_include_pad and dim.dilation > 1:
            raise Refusal("implementations of AveragePool differ on counting a dilated window past its pads")
        inside = (
            ex.within(dim.position(output, t) + before, before + dim.size + after) for t in range(dim.taps)
        )
        return reduce(Expr.__add__, (ex.cast(tap, sums.dtype) for tap in inside))

    return compute(sums.shape, lambda i: sums[i] / reduce(Expr.__mul__, map(counted, window, i[2:])), x.dtype)


@operator("LpPool", attributes_of=window_dimensions)
def lp_pool(
    x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, context: NodeContext, **geometry: Any
) -> Tensor:
    window = window_dimensions(x.shape[2:], kernel_shape, **geometry)
    return convert(lp_norm(x, p, lambda powers: pool("sum", powers, window, context.target)), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes("max", x, range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return convert(lp_norm(x, p, partial(total, axes=range(2, x.rank))), x.dtype)
