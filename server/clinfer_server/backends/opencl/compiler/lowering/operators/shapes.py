"""Operators that only rearrange elements, or make them from sizes. Nearly all are views."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import depends_on_request, derive
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.host import InputOrAttribute
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal, Tensor, compute, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, describe, expect
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert, element_type
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, chosen, operator


@operator("Identity", "OptionalGetElement")
def identity(x: Tensor) -> Tensor:
    return x


@operator("OptionalHasElement")
def is_present(x: Tensor | None = None) -> Tensor:
    return views.full([], x is not None, ex.BOOL)


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: InputOrAttribute | None = None,
    training: Tensor | None = None,
    *,
    seed: int = 0,
    context: NodeContext,
) -> list[Tensor]:
    drops = convert(ratio, ex.BOOL) if isinstance(ratio, Tensor) else ratio != 0
    if training and any(host.ints(training)) and any(host.ints(drops)):
        raise Refusal("Dropout has no kernel for training")
    return [x, views.full(x.shape, 1, ex.BOOL if context.opset >= 10 else x.dtype)]


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = [ex.number(size, ex.INT64) for size in x.shape[start:end]]
    return view([len(sizes)], lambda i: ex.choose(i[0], sizes or [ex.literal(0, ex.INT64)]))


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return view([], lambda _: ex.number(x.size, ex.INT64))


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    element = np.float32(0) if value is None else value.reshape(())[()]
    return views.full(host.shape(shape), element, element.dtype)  # type: ignore[arg-type]


@operator("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    numbers = [host.scalar(x) for x in (start, limit, delta)]
    if depends_on_request(*numbers):
        count = derive(_count_of_range, *numbers)
    else:
        wholes = list(map(host.as_size, numbers))
        count = _count_of_range(*(map(host.specialised, numbers) if None in wholes else wholes))
    origin, spacing = start[(0,) * start.rank], delta[(0,) * delta.rank]
    return view([count], lambda i: origin + ex.number(i[0], start.dtype) * spacing, start.dtype)


def _count_of_range(first: Any, limit: Any, step: Any) -> Any:
    """From three sizes, or three floats."""
    if not (step > 0 or step < 0):
        raise ValueError(f"the step is {step if isinstance(step, float) else 0:g}")
    if not isinstance(step, float):
        return max(ix.ceil_div(limit - first, step) if step > 0 else ix.ceil_div(first - limit, -step), 0)
    if not math.isfinite(count := (limit - first) / step):
        raise ValueError(f"there is no range from {first} to {limit}")
    return max(math.ceil(count), 0)


@operator("Reshape")
def reshape(x: Tensor, shape: InputOrAttribute, *, allowzero: int = 0) -> Tensor:
    given = host.sizes(shape)
    resolve = partial(_reshaped, x.rank, allowzero)
    if not depends_on_request(*given):
        return views.reshape(x, resolve(*x.shape, *given))
    pairs = zip(given, host.derive_each(resolve, *x.shape, *given), strict=True)
    return views.reshape(x, [new if depends_on_request(own) or own < 1 else own for own, new in pairs])


def _reshaped(rank: int, allowzero: int, *both: Size) -> list[Size]:
    """From the old shape followed by the wanted one, the new shape: with no -1, and no 0 that copies."""
    old, sizes = both[:rank], [ix.extent(size) for size in both[rank:]]
    if sizes.count(-1) > 1 or any(size < -1 for size in sizes) or (0 in sizes[rank:] and not allowzero):
        raise ValueError(f"cannot reshape {describe(old)} to {describe(sizes)}")
    copied = {axis: old[axis] for axis, size in enumerate(sizes) if size == 0 and not allowzero}
    # The copied sizes cancel out, so an empty batch leaves -1 the size that it has for any other.
    whole = ix.product(size for axis, size in enumerate(old) if axis not in copied)
    known = ix.product(size for axis, size in enumerate(sizes) if axis not in copied and size != -1)
    if allowzero and 0 in sizes and -1 in sizes:
        # ONNX forbids this. TFLite leaves the zeros out on both sides.
        whole, known = (ix.product(size for size in each if size > 0) for each in (old, sizes))
    sizes = [copied.get(axis, size) for axis, size in enumerate(sizes)]
    return [(known and whole // known) if size == -1 else size for size in sizes]


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return views.reshape(x, (ix.product(x.shape[:axis]), ix.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: InputOrAttribute | None = None) -> Tensor:
    dropped = {axis_of(axis, x.rank) for axis in host.ints(() if axes is None else axes)}
    dropped = dropped or {axis for axis, size in enumerate(x.shape) if ix.same(size, 1)}
    for axis in dropped:
        if ix.same(x.shape[axis], 1):  # as a literal, it puts no division in the indices
            x = views.narrow(x, axis, 0, 1)
    return views.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: InputOrAttribute) -> Tensor:
    given = host.ints(axes)
    added = {axis_of(axis, x.rank + len(given)) for axis in given}
    if len(added) < len(given):
        raise ValueError(f"its axes {given} name an axis twice")
    shape = list(x.shape)
    for axis in sorted(added):
        shape.insert(axis, 1)
    return views.reshape(x, shape)


@operator("Transpose")
def transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return views.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    expanded = views.broadcast_shapes(x.shape, tuple(map(ix.extent, host.shape(shape))))
    return view(expanded, lambda i: views.broadcast_at(x, i, expanded), x.dtype)


@operator("Slice")
def slice_(
    x: Tensor,
    starts: InputOrAttribute,
    ends: InputOrAttribute,
    axes: InputOrAttribute | None = None,
    steps: InputOrAttribute | None = None,
) -> Tensor:
    firsts, lasts = host.sizes(starts), host.sizes(ends)
    positions = range(len(firsts)) if axes is None else host.ints(axes)
    strides = [1] * len(firsts) if steps is None else host.sizes(steps)
    for axis, first, last, step in zip(positions, firsts, lasts, strides, strict=True):
        axis, step = axis_of(axis, x.rank), step if depends_on_request(step) else int(step)
        start, length = host.derive_each(_span, x.shape[axis], first, last, step)
        x = views.narrow(x, axis, start, length, step)
    return x


def _span(size: Size, first: Size, last: Size, step: Size) -> tuple[Size, Size]:
    """Where a slice starts, and how many elements it has."""
    if step == 0:
        raise ValueError("a step is 0")
    first, last = (end + size if end < 0 else end for end in (first, last))
    if step > 0:
        first, last = min(max(first, 0), size), min(max(last, 0), size)
    else:
        first, last = min(max(first, 0), size - 1), min(max(last, -1), size - 1)
    return first, max(ix.ceil_div(last - first, step) if step > 0 else ix.ceil_div(first - last, -step), 0)


@operator("Split")
def split(
    x: Tensor,
    split: InputOrAttribute | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    context: NodeContext,
) -> list[Tensor]:
    axis, count = axis_of(axis, x.rank), len(context.node.outputs)
    size = x.shape[axis]
    lengths = [] if split is None else list(host.shape(split))
    if not lengths:
        even = ix.ceil_div(size, count)
        lengths = [max(min(even, size - part * even), 0) for part in range(count)]
    if len(lengths) != count or not ix.same(sum(lengths), size):
        raise ValueError(
            f"cannot split a size of {ix.evaluate(size)} into {count} parts of {describe(lengths)}"
        )
    starts = itertools.accumulate(lengths[:-1], initial=0)
    return [views.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=True)]


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return views.concatenate(parts, axis_of(axis, parts[0].rank))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    expect("repeats", repeats, [x.rank])
    shape = [size * ix.extent(count) for size, count in zip(x.shape, host.shape(repeats), strict=True)]
    return view(
        shape, lambda i: x[[size and own % size for own, size in zip(i, x.shape, strict=True)]], x.dtype
    )


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    layouts = {
        "DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3)),
    }
    parts, order = chosen("mode", mode, layouts)
    blocks = views.transpose(views.reshape(x, (batch, *parts, height, width)), order)
    return views.reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = views.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    return views.reshape(views.transpose(blocks, order), (batch, channels * blocksize**2, rows, columns))


@operator("EyeLike")
def eye_like(x: Tensor, *, k: int = 0, dtype: int = 0) -> Tensor:
    kind = element_type(dtype) if dtype else x.dtype
    rows, columns = x.shape
    return view((rows, columns), lambda i: ex.cast(ex.equal(ex.number(i[1] - i[0], ex.INT64), k), kind), kind)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    def element(i: Shape) -> Expr:
        diagonal, limit = ex.number(i[-1] - i[-2], ex.INT64), views.scalar(k) if k else 0
        return ex.where(diagonal >= limit if upper else diagonal <= limit, x[i], 0)

    return compute(x.shape, element, x.dtype)
