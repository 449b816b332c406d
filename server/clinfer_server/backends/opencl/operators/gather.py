"""Reading at positions that are data. Every such position is checked on the device."""

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Shape, Size
from clinfer_server.backends.opencl.ir.tensor import Tensor, compute, view
from clinfer_server.backends.opencl.ir.views import axis_of, replaced
from clinfer_server.backends.opencl.operators.table import operator


def position(index: Expr, size: Size) -> Size:
    """An index from the data as a safe position; a negative one counts from the end."""
    if index.op == "literal" and size > int(index.value) >= -size:
        return int(index.value) + (size if index.value < 0 else 0)
    index = ex.cast(index, ex.INT64)
    return ex.as_index(ex.checked(ex.where(index < 0, index + ex.number(size, ex.INT64), index), size))


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    end = axis + indices.rank

    def element(i: Shape) -> Expr:
        return x[(*i[:axis], position(indices[i[axis:end]], x.shape[axis]), *i[end:])]

    is_slice = indices.size == 1 and indices[(0,) * indices.rank].op == "literal"
    return (view if is_slice else compute)(replaced(x.shape, axis, *indices.shape), element, x.dtype)
