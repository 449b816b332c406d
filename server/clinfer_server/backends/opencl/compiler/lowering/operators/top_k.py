"""ArgMax, ArgMin, Hardmax, and TopK by a tournament of rank sorts. Ties are stable; NaN is greatest."""

import numpy as np

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.host import InputOrAttribute
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner, reduce_axes, reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import Assignment, Tensor, Update, compute, copy, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, elementwise, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert
from clinfer_server.backends.opencl.compiler.lowering.operators.padding import padded
from clinfer_server.backends.opencl.compiler.lowering.operators.reductions import along_rows, without
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator

_MIN_BLOCK = 64
_BLOCK_PER_WINNER = 4


def position_of(kind: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Where the "max" or "min" is; as in NumPy, a NaN is both. Its two passes share a kernel."""
    if x.shape[axis] == 0:
        raise ValueError(f"axis {axis} is empty")
    pick = "max" if last else "min"

    def candidate(value: Expr, best: Expr, own: Expr) -> Expr:
        return ex.where(ex.equal(value, best) | ex.is_nan(value), own, combiner(pick, ex.INT32).identity)

    # Rounding to float16 for one pass and not for the other would leave no element equal to the best.
    best = reduce_axes(kind, x, [axis], ex.working_type(x.dtype))
    return reduce_axes(pick, elementwise(candidate, x, best, views.positions(x.shape, axis)), [axis])


@operator("ArgMax", "ArgMin")
def arg_extreme(
    x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, context: NodeContext
) -> Tensor:
    axis, kind = axis_of(axis, x.rank), "max" if context.node.op == "ArgMax" else "min"
    found = convert(position_of(kind, x, axis, last=bool(select_last_index)), ex.INT64)
    return found if keepdims else without(found, [axis])


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, context: NodeContext) -> Tensor:
    def mark(rows: Tensor, axis: int) -> Tensor:
        is_best = elementwise(ex.equal, position_of("max", rows, axis), views.positions(rows.shape, axis))
        return convert(is_best, x.dtype)

    return x if x.size == 0 else along_rows(mark, x, axis, context.opset)


def ordering_key(value: Expr, largest: int) -> Expr:
    """A signed integer that is greater for a better value. Unlike floats, any two of them are in order."""
    if value.dtype.kind == "f":
        dtype = np.dtype(f"i{value.dtype.itemsize}")
        bits, most = ex.bits(value, dtype), np.iinfo(dtype).max
        value = ex.where(ex.is_nan(value), most, ex.where(bits < 0, -(bits & most), bits))
    elif value.dtype.kind == "u":
        dtype = np.dtype(f"i{value.dtype.itemsize}")
        value = ex.bits(value, dtype) ^ np.iinfo(dtype).min
    return value if largest else ~value


def _winners(keys: Tensor, origins: Tensor, count: Size) -> Tensor:
    """A rank sort: the `origins` of each row's `count` best `keys`. A key's rank is how many beat it."""

    def beats(i: Shape, other: Shape) -> Expr:
        own, rival = keys[i], keys[(*i[:-1], *other)]
        return ex.cast(
            (rival > own) | (ex.equal(rival, own) & (ex.number(other[0]) < ex.number(i[-1]))), ex.INT32
        )

    ranks = reduction("sum", keys.shape, keys.shape[-1:], beats)

    def step(_: Tensor, i: Shape, __: Shape) -> Assignment:
        return Assignment((*i[:-1], ex.as_index(ranks[i])), origins[i], ranks[i] < ex.number(count))

    return Update((*keys.shape[:-1], count), ex.INT32, start=None, parallel=keys.shape, serial=(), step=step)


def _tournament(rows: Tensor, count: Size, largest: int) -> Tensor:
    """Each block of a long row sends its `count` best on to the next round."""
    *outer, length = rows.shape

    def keys_at(origins: Tensor) -> Tensor:
        def element(i: Shape) -> Expr:
            origin = ex.as_index(origins[i])
            key = ordering_key(rows[(*i[: len(outer)], origin)], largest)
            return ex.masked(ex.within(origin, length), key, combiner("max", key.dtype).identity)

        return copy(view(origins.shape, element), order=tuple(range(origins.rank)))

    origins = views.positions(rows.shape, len(outer))
    block = _BLOCK_PER_WINNER * count
    # A comparison would be a guard, and a count on the other side of it would cost a compile.
    block = ix.extent(block + _MIN_BLOCK) if ix.may_be_zero(block) else max(block, _MIN_BLOCK)
    # Spare rounds do no harm, so the kernels hold for all shorter rows, and for somewhat longer ones.
    while ix.evaluate(left := origins.shape[-1]) > ix.evaluate(2 * block) or left > 16 * block:
        blocks = ix.extent(ix.ceil_div(left, block))
        whole = padded(origins, len(outer), 0, blocks * block - left, "constant", ex.number(length))
        origins = views.reshape(whole, (*outer, blocks, block))
        origins = views.reshape(_winners(keys_at(origins), origins, count), (*outer, blocks * count))
    return _winners(keys_at(origins), origins, count)


@operator("TopK")
def top_k(
    x: Tensor, k: InputOrAttribute, *, axis: int = -1, largest: int = 1, sorted: int = 1, context: NodeContext
) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    (count,) = map(ix.extent, host.sizes(k))
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(
            f"k is {ix.evaluate(count)}, but axis {axis} has {ix.evaluate(x.shape[axis])} elements"
        )
    rows = views.transpose(x, [*range(axis), *range(axis + 1, x.rank), axis])
    keys = view(rows.shape, lambda i: ordering_key(rows[i], largest))
    # A small tensor may decide a shape, and the host can evaluate only the shared method.
    best = (not host.can_fold(x) and context.target.lower_top_k(keys, count)) or _tournament(
        rows, count, largest
    )
    indices = view(replaced(x.shape, axis, count), lambda i: best[(*replaced(i, axis), i[axis])])
    values = compute(indices.shape, lambda i: x[replaced(i, axis, ex.as_index(indices[i]))], x.dtype)
    return [values, convert(indices, ex.INT64)]
