"""CumSum and CumProd: a sequential scan, or a parallel reduce-then-scan over blocks."""

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner, reduce_axes
from clinfer_server.backends.opencl.compiler.ir.tensor import Assignment, Tensor, Update, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.target import Target

_BLOCK = 32
_MIN_SPLIT_LENGTH = 4 * _BLOCK


def _sequential_scan(
    kind: str, x: Tensor, axis: int, exclusive: int, reverse: int, start: Tensor | None = None
) -> Tensor:
    """One work-item scans each row. `start` is each row's initial value, with a size of one on the axis."""
    (combine, identity), length = combiner(kind, x.dtype), x.shape[axis]

    def step(totals: Tensor, row: Shape, time: Shape) -> Assignment:
        here, before = (
            (*row[:axis], length - 1 - t if reverse else t, *row[axis:]) for t in (time[0], time[0] - 1)
        )
        first = start[replaced(here, axis, 0)] if start else identity
        total = combine(totals[before], x[before if exclusive else here])
        first = first if exclusive else combine(first, x[here])
        return Assignment(here, ex.masked(ex.within(time[0] - 1, length), total, first))

    rows = replaced(x.shape, axis)
    return Update(x.shape, identity.dtype, start=None, parallel=rows, serial=[length], step=step)


def running_totals(kind: str, x: Tensor, axis: int, exclusive: int, reverse: int, target: Target) -> Tensor:
    """A scan. With `splits_serial_loops`, a few long rows are cut into blocks that start from a prefix sum.

    Products are not cut, since a block's could overflow where the cumulative one does not.
    """
    length, rows = x.shape[axis], ix.evaluate(ix.product(replaced(x.shape, axis)))
    if (
        not target.heuristics.splits_serial_loops
        or kind != "sum"
        or ix.evaluate(length) < _MIN_SPLIT_LENGTH
        or not 0 < rows < target.items_to_saturate
    ):
        return _sequential_scan(kind, x, axis, exclusive, reverse)
    count = ix.extent(ix.ceil_div(length, _BLOCK))
    whole = view(
        replaced(x.shape, axis, count * _BLOCK), lambda i: x.load(i, ex.within(i[axis], length)), x.dtype
    )
    blocks = views.reshape(whole, replaced(x.shape, axis, count, _BLOCK))
    sums = reduce_axes(kind, blocks, [axis + 1], ex.working_type(x.dtype))
    totals = _sequential_scan(
        kind, blocks, axis + 1, exclusive, reverse, running_totals(kind, sums, axis, 1, reverse, target)
    )
    return views.narrow(views.reshape(totals, replaced(x.shape, axis, count * _BLOCK)), axis, 0, length)


@operator("CumSum", "CumProd")
def cumulative(
    x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0, context: NodeContext
) -> Tensor:
    (along,) = (axis_of(each, x.rank) for each in host.ints(axis))
    kind = "sum" if context.node.op == "CumSum" else "product"
    return convert(running_totals(kind, x, along, exclusive, reverse, context.target), x.dtype)
