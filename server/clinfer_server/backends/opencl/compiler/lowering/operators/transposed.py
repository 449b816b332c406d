"""ConvTranspose and Col2Im. Overlap-add is done as a gather: each output sums the windows that cover it."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.reductions import reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor, view
from clinfer_server.backends.opencl.compiler.lowering.contraction import contract
from clinfer_server.backends.opencl.compiler.lowering.operators.convolution import with_bias
from clinfer_server.backends.opencl.compiler.lowering.operators.reductions import for_type
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    WindowDimension,
    check_auto_pad,
    kernel_of,
    window_dimensions,
)
from clinfer_server.backends.opencl.compiler.target import Target


def overlap_count(dim: WindowDimension) -> int:
    """How many windows may cover one position."""
    return -(-dim.taps // dim.stride) if dim.dilation == 1 else dim.taps


def covering(dim: WindowDimension, position: Size, nth: Size) -> tuple[Size, Size, Expr]:
    """The index of the nth window that may cover a position, its tap there, and whether it exists."""
    position += dim.before
    tap = position % dim.stride + nth * dim.stride if dim.dilation == 1 else nth
    start = position - tap * dim.dilation
    place = start // dim.stride
    if dim.stride == dim.taps and dim.dilation == 1 and dim.before >= 0 and dim.after >= 0:
        return place, tap, ex.within(position, dim.outputs * dim.stride)
    exists = ex.within(place, dim.outputs) & ex.within(start % dim.stride, 1)
    return place, tap, exists if dim.taps % dim.stride == 0 else exists & ex.within(tap, dim.taps)


def overlap_add(
    leading: Shape,
    window: Sequence[WindowDimension],
    value: Callable[[Shape, Shape, Shape], Expr],
    like: Tensor,
) -> Tensor:
    """For each position under the windows, the sum of `value(leading index, places, taps)` that lie on it."""

    def term(i: Shape, nth: Shape) -> Expr:
        places, taps, exists = zip(*map(covering, window, i[2:], nth), strict=True)
        return ex.masked(reduce(Expr.__and__, exists), value(i[:2], places, taps))

    shape, overlaps = (*leading, *(dim.size for dim in window)), list(map(overlap_count, window))
    if max(overlaps) == 1:
        return view(shape, lambda i: term(i, (0,) * len(window)), like.dtype)
    return reduction(for_type("sum", like.dtype), shape, overlaps, term, like.dtype)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    context: NodeContext,
) -> Tensor:
    if (
        x.rank < 3
        or x.rank != w.rank
        or not ix.same(x.shape[1], w.shape[0])
        or group < 1
        or int(w.shape[0]) % group
    ):
        raise ValueError(
            f"{views.describe(x.shape)} does not suit weights of {views.describe(w.shape)} in {group} groups"
        )
    rank = x.rank - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads, extra = pads or [0] * 2 * rank, output_padding or [0] * rank
    if (
        {len(strides), len(dilations), len(pads) / 2, len(extra)} != {rank}
        or min(*strides, *dilations) < 1
        or 0 < len(output_shape) < rank
    ):
        raise ValueError(f"its strides, dilations, pads or output shape do not suit {rank} spatial axes")
    check_auto_pad(auto_pad)
    window = []
    for axis, (places, taps) in enumerate(zip(x.shape[2:], kernel_of(w, kernel_shape), strict=True)):
        whole = (places - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 + extra[axis]
        before: Size = 0 if auto_pad == "VALID" else pads[axis]
        size = whole if auto_pad == "VALID" else whole - before - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else min(places * strides[axis], whole)
            before = (max(whole - size, 0) + (auto_pad != "SAME_UPPER")) // 2
        if size < 1:
            raise ValueError(f"its pads leave nothing of axis {axis + 2}")
        after = whole - extra[axis] - before - size
        window.append(
            WindowDimension(ix.extent(size), taps, strides[axis], dilations[axis], before, after, places)
        )
    result = context.target.lower_transposed_convolution(x, w, window, group)
    return with_bias(result or _matmul_and_col2im(x, w, window, group, context.target), bias)


def _matmul_and_col2im(
    x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int, target: Target
) -> Tensor:
    """A matmul for every tap at every input position, then col2im, so no inserted zero is multiplied."""
    rank, channels, filters = len(window), w.shape[0] // group, w.shape[1]
    # With taps and positions interleaved, col2im without overlap is a reshape, which can be fused.
    order = list(range(2 * rank + 3))
    if target.heuristics.interleaves_taps:
        order = [
            0,
            *(1 + axis + shift for axis in range(rank) for shift in (0, rank + 1)),
            rank + 1,
            order[-1],
        ]
    shape, back = (
        (x.shape[0], *x.shape[2:], group, *w.shape[2:], filters),
        list(map(order.index, sorted(order))),
    )

    def left(index: Shape, k: Shape) -> Expr:
        i = [index[axis] for axis in back]
        return x[(i[0], i[rank + 1] * channels + k[0], *i[1 : rank + 1])]

    def right(index: Shape, k: Shape) -> Expr:
        i = [index[axis] for axis in back]
        return w[(i[rank + 1] * channels + k[0], i[-1], *i[rank + 2 : -1])]

    sums = contract(
        [shape[axis] for axis in order], [channels], left, right, ex.working_type(x.dtype), target
    )
    columns = views.transpose(sums, back)

    def value(i: Shape, places: Shape, taps: Shape) -> Expr:
        return columns[(i[0], *places, i[1] // filters, *taps, i[1] % filters)]

    return overlap_add((x.shape[0], group * filters), window, value, x)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    block = host.ints(block_shape)
    image = tuple(map(ix.extent, host.sizes(image_shape)))
    window = window_dimensions(image, block, strides=strides, dilations=dilations, pads=pads)
    batch, rows, _ = x.shape
    leading = (batch, rows // math.prod(block))
    blocks = views.reshape(x, (*leading, *block, *(dim.outputs for dim in window)))
    return overlap_add(leading, window, lambda i, places, taps: blocks[(*i, *taps, *places)], x)
