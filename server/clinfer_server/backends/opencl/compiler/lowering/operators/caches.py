"""AppendToCache: new entries are stored straight in the pool, and attention reads the pool through a view."""

import math
from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    InPlace,
    Input,
    Refusal,
    Tensor,
    copy,
    index_of,
    view,
)
from clinfer_server.backends.opencl.compiler.ir.views import expect
from clinfer_server.backends.opencl.compiler.lowering.operators.table import operator
from clinfer_server.graph.append_to_cache import FULL_NAME


@operator(FULL_NAME)
def append_to_cache(
    pool: Tensor,
    new: Tensor,
    starts: Tensor,
    count: Tensor,
    plane: Tensor,
    lengths: Tensor | None = None,
    *,
    axis: int,
    sizes: Sequence[int],
) -> Tensor:
    """Positions come from the runtime, and are clamped so that dummy ones stay inside the pool too."""
    if not isinstance(pool, Input):
        raise Refusal("a cache's pool must be an input")
    before, after = sizes[: axis - 1], sizes[axis - 1 :]
    (rows, total), (added,) = starts.shape, host.sizes(count)
    expect("the new entries of a sequence's cache", new, [rows, *before, added, *after])
    planes, entries, _ = pool.shape
    if total < added or entries < total:
        raise ValueError("the cache has no room for its new entries")
    # It is loaded, not written into the kernel, so that all layers share their kernels.
    first_plane = _clamped(Tensor.load(plane, (0,), ex.TRUE), 0, planes - math.prod(before))

    def length(row: Size) -> Size:
        return _clamped(lengths[(row,)], added, total) if lengths else total

    def place(i: Shape, skipped: Size = 0) -> Shape:
        start = _clamped(starts[(i[0], 0)], 0, entries - length(i[0]))
        own_plane = first_plane + ix.flatten(i[1:axis], before)
        return own_plane, start + skipped + i[axis], ix.flatten(i[axis + 1 :], after)

    part = copy(new, order=tuple(range(new.rank)))
    own = index_of(part.axes)
    stored = InPlace(pool, part, place(own, length(own[0]) - added), rows * total * math.prod(sizes))

    def element(i: Shape) -> Expr:
        return stored.load(place(i), ex.within(i[axis], length(i[0])) if lengths else ex.TRUE)

    return view([rows, *before, total, *after], element, pool.dtype)


def _clamped(x: Expr, low: Size, high: Size) -> Size:
    return ex.as_index(ex.clamp(x, ex.number(low), ex.number(high)))
