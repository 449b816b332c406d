"""Gathers and OneHot. Every index that comes from data is bounds-checked on the device."""

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor, compute, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, describe, expect, full, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator


def position(index: Expr, size: Size) -> Size:
    """An index from the data as a safe position; a negative one counts from the end."""
    if index.op == "literal" and size > int(index.value) >= -size:
        return int(index.value) + (size if index.value < 0 else 0)
    index = ex.cast(index, ex.INT64)
    return ex.as_index(ex.checked(ex.where(index < 0, index + ex.number(size, ex.INT64), index), size))


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    end, shape = axis + indices.rank, replaced(x.shape, axis, *indices.shape)
    if indices.size == 0:  # then `x` may be empty too
        return full(shape, 0, x.dtype)

    def element(i: Shape) -> Expr:
        return x[(*i[:axis], position(indices[i[axis:end]], x.shape[axis]), *i[end:])]

    is_slice = indices.size == 1 and indices[(0,) * indices.rank].op == "literal"
    return (view if is_slice else compute)(shape, element, x.dtype)


def check_elementwise(x: Tensor, indices: Tensor, axis: int) -> None:
    others = zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=False)
    if indices.rank != x.rank or any(own > size for own, size in others):
        raise ValueError(f"indices of {describe(indices.shape)} do not fit data of {describe(x.shape)}")


def tuple_at(indices: Tensor, index: Shape, sizes: Shape) -> Shape:
    """The positions that the last axis of `indices` holds, in the first of `sizes`."""
    if (count := int(indices.shape[-1])) > len(sizes):
        raise ValueError(f"tuples of {count} indices do not fit in {len(sizes)} axes")
    return tuple(position(indices[(*index, part)], sizes[part]) for part in range(count))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    check_elementwise(x, indices, axis)
    if indices.size == 0:
        return full(indices.shape, 0, x.dtype)
    return compute(
        indices.shape, lambda i: x[replaced(i, axis, position(indices[i], x.shape[axis]))], x.dtype
    )


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    expect("indices", indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:-1], indices.shape[-1]))
    outer = indices.rank - 1
    shape = (*indices.shape[:-1], *x.shape[batch_dims + int(indices.shape[-1]) :])
    if ix.product(indices.shape[:-1]) == 0:
        return full(shape, 0, x.dtype)

    def element(i: Shape) -> Expr:
        return x[(*i[:batch_dims], *tuple_at(indices, i[:outer], x.shape[batch_dims:]), *i[outer:])]

    return compute(shape, element, x.dtype)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    expect("sequence_lens", lengths, [x.shape[batch_axis]])

    def element(i: Shape) -> Expr:
        length = ex.checked(lengths[(i[batch_axis],)], x.shape[time_axis] + 1)
        time = ex.number(i[time_axis])
        return x[replaced(i, time_axis, ex.as_index(ex.where(time < length, length - 1 - time, time)))]

    return compute(x.shape, element, x.dtype)


@operator("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, context: NodeContext
) -> Tensor:
    axis = axis_of(axis, indices.rank + 1)
    (count,) = host.sizes(convert(depth, ex.INT64))
    expect("values", values, [2])
    if count < 1:
        raise ValueError(f"its depth must be positive, not {ix.evaluate(count)}")

    def element(i: Shape) -> Expr:
        index, own = ex.cast(indices[replaced(i, axis)], ex.INT64), ex.number(i[axis], ex.INT64)
        is_hot = ex.equal(index, own)
        if context.opset >= 11 and indices.dtype.kind != "u":
            is_hot |= ex.equal(index + ex.number(count, ex.INT64), own)
        return ex.where(is_hot, values[(1,)], values[(0,)])

    return compute((*indices.shape[:axis], count, *indices.shape[axis:]), element, values.dtype)
