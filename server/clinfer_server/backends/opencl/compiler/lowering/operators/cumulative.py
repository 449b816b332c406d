"""Running sums and products."""

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner, reduce_axes
from clinfer_server.backends.opencl.compiler.ir.tensor import Step, Tensor, Update, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert
from clinfer_server.backends.opencl.compiler.lowering.operators.table import Call, operator
from clinfer_server.backends.opencl.compiler.target import Target

_BLOCK = 32
_LONG = 4 * _BLOCK


def _in_turn(
    kind: str, x: Tensor, axis: int, exclusive: int, reverse: int, start: Tensor | None = None
) -> Tensor:
    """One work-item goes along each row. `start` has what comes before the row, on an axis of one."""
    (combine, identity), length = combiner(kind, x.dtype), x.shape[axis]

    def step(totals: Tensor, row: Shape, time: Shape) -> Step:
        here, before = (
            (*row[:axis], length - 1 - t if reverse else t, *row[axis:]) for t in (time[0], time[0] - 1)
        )
        first = start[replaced(here, axis, 0)] if start else identity
        total = combine(totals[before], x[before if exclusive else here])
        first = first if exclusive else combine(first, x[here])
        return Step(here, ex.guarded(ex.within(time[0] - 1, length), total, first))

    rows = replaced(x.shape, axis)
    return Update(x.shape, identity.dtype, start=None, parallel=rows, serial=[length], step=step)


def _running(kind: str, x: Tensor, axis: int, exclusive: int, reverse: int, target: Target) -> Tensor:
    """A GPU cuts a few long rows into blocks, each of which starts from the sum of those before it.

    Products are not cut, since a block's could overflow where the running one does not.
    """
    length, rows = x.shape[axis], ix.evaluate(ix.product(replaced(x.shape, axis)))
    if (
        not target.heuristics.splits_serial_loops
        or kind != "sum"
        or ix.evaluate(length) < _LONG
        or not 0 < rows < target.busy_items
    ):
        return _in_turn(kind, x, axis, exclusive, reverse)
    count = ix.extent(ix.ceil_div(length, _BLOCK))
    whole = view(
        replaced(x.shape, axis, count * _BLOCK), lambda i: x.load(i, ex.within(i[axis], length)), x.dtype
    )
    blocks = views.reshape(whole, replaced(x.shape, axis, count, _BLOCK))
    sums = reduce_axes(kind, blocks, [axis + 1], ex.working_type(x.dtype))
    totals = _in_turn(
        kind, blocks, axis + 1, exclusive, reverse, _running(kind, sums, axis, 1, reverse, target)
    )
    return views.narrow(views.reshape(totals, replaced(x.shape, axis, count * _BLOCK)), axis, 0, length)


@operator("CumSum", "CumProd")
def running_total(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0, call: Call) -> Tensor:
    (along,) = (axis_of(each, x.rank) for each in host.ints(axis))
    kind = "sum" if call.node.op == "CumSum" else "product"
    return convert(_running(kind, x, along, exclusive, reverse, call.target), x.dtype)
