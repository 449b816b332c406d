"""Building reductions. A long one with few results is split into two kernels, to saturate the device."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Combiner, Map, Reduce, Tensor, axes_of, index_of
from clinfer_server.backends.opencl.compiler.ir.views import full

_MIN_SPLIT_LENGTH = 4096
_MAX_SPLIT_RESULTS = 2048
_BLOCK = 2048


def combiner(kind: str, dtype: DTypeLike) -> Combiner:
    """`kind` is sum, product, max, min, or fast_max, which ignores NaN."""
    dtype = ex.working_type(dtype)
    if dtype.kind == "f":
        least, most = -np.inf, np.inf
    else:
        least, most = (0, 1) if dtype == ex.BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    combine, identity = {
        "sum": (Expr.__add__, 0),
        "product": (Expr.__mul__, 1),
        "max": (ex.maximum, least),
        "fast_max": (_greater, least),
        "min": (ex.minimum, most),
    }[kind]
    return Combiner(combine, ex.literal(identity, dtype))


def _greater(a: Expr, b: Expr) -> Expr:
    return ex.where(a < b, b, a)


def reduction(
    kind: str,
    shape: Iterable[Size],
    over: Iterable[Size],
    term: Callable[[Shape, Shape], Expr],
    dtype: DTypeLike | None = None,
) -> Tensor:
    """For each index of `shape`, `term(index, step)` combined over each step of `over`."""
    axes, reduced = axes_of(shape), axes_of(over)
    expr = term(index_of(axes), index_of(reduced))
    dtype = expr.dtype if dtype is None else dtype
    how = combiner(kind, expr.dtype)
    reduced = tuple(axis for axis in reduced if axis.extent != 1)
    if not reduced:
        return Map(axes, expr, dtype)
    if any(axis.extent == 0 for axis in reduced):
        return full([axis.extent for axis in axes], how.identity.value, dtype)
    return Reduce(axes, reduced, expr, how, dtype)


def reduce_axes(kind: str, x: Tensor, axes: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """`x` reduced over some of its axes, which are kept with a size of one."""
    axes = sorted(axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    results, length = ix.evaluate(ix.product(shape)), ix.evaluate(ix.product(x.shape[a] for a in axes))
    long_axes = [axis for axis in x.order if axis in axes and x.shape[axis] != 1]
    if length > _MIN_SPLIT_LENGTH and 0 < results < _MAX_SPLIT_RESULTS:
        if len(long_axes) > 1 and ix.evaluate(x.shape[long_axes[0]]) < length:
            partial = _reduce_once(kind, x, long_axes[1:], None)
            return _reduce_once(kind, partial, long_axes[:1], dtype or x.dtype)
        if length * 4 > _BLOCK * results * 16:
            return _reduce_in_blocks(kind, x, long_axes, dtype or x.dtype)
    return _reduce_once(kind, x, axes, dtype or x.dtype)


def _reduce_once(kind: str, x: Tensor, axes: Sequence[int], dtype: DTypeLike | None) -> Tensor:
    def term(index: Shape, step: Shape) -> Expr:
        return x[[step[axes.index(axis)] if axis in axes else i for axis, i in enumerate(index)]]

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return reduction(kind, shape, [x.shape[axis] for axis in axes], term, dtype)


def _reduce_in_blocks(kind: str, x: Tensor, axes: Sequence[int], dtype: DTypeLike) -> Tensor:
    """The first axis is cut into blocks. The others have a size of 1 in the example, but may be open."""
    axis = axes[0]

    def term(index: Shape, step: Shape) -> Expr:
        position = index[axis] * _BLOCK + step[0]
        element = x[(*index[:axis], position, *index[axis + 1 :])]
        return ex.masked(ex.within(position, x.shape[axis]), element, combiner(kind, x.dtype).identity)

    blocks = (*x.shape[:axis], ix.ceil_div(x.shape[axis], _BLOCK), *x.shape[axis + 1 :])
    return _reduce_once(kind, reduction(kind, blocks, [_BLOCK], term), sorted(axes), dtype)
