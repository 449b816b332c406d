"""Reductions along axes, and softmax. Those over the same rows end up in one kernel."""

from collections.abc import Callable, Sequence
from functools import partial

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.host import InputOrAttribute
from clinfer_server.backends.opencl.compiler.ir.reductions import reduce_axes
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal, Tensor, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, elementwise, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import (
    absolute,
    convert,
    divide,
    power,
)
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator

Reduction = Callable[[Tensor, Sequence[int]], Tensor]

total = partial(reduce_axes, "sum")


def for_type(kind: str, dtype: DType) -> str:
    """The sum of booleans is whether any holds, and their product whether all do."""
    return {"sum": "max", "product": "min"}.get(kind, kind) if dtype == ex.BOOL else kind


def with_headroom(x: Tensor) -> Tensor:
    """`x` in a type that its sums overflow less easily."""
    wide = ex.working_type(x.dtype) if x.dtype.kind == "f" or x.dtype.itemsize == 8 else ex.INT64
    return x if x.dtype == wide else view(x.shape, lambda i: ex.cast(x[i], wide))


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    sums = total(x, axes, ex.working_type(x.dtype)) if x.dtype.kind == "f" else total(with_headroom(x), axes)
    count = ex.number(ix.product(x.shape[axis] for axis in axes), sums.dtype)
    return elementwise(
        lambda value: ex.cast(divide(value, count), ex.working_type(x.dtype)), sums, dtype=x.dtype
    )


def _floats(x: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        raise Refusal(f"there is no OpenCL kernel for this reduction of {x.dtype}")
    return x


def _of_floats(op: str, x: Tensor) -> Tensor:
    return elementwise(partial(ex.apply, op), _floats(x))


def sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(elementwise(lambda value: value * value, x, dtype=ex.working_type(x.dtype)), axes, x.dtype)


def lp_norm(x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    """In the working type, since the powers would overflow float16."""
    wide = ex.working_type(_floats(x).dtype)
    sums = add_up(elementwise(lambda value: power(absolute(value), ex.literal(p, wide)), x, dtype=wide))
    return elementwise(lambda value: power(value, ex.literal(1 / p, wide)), sums)


def _euclidean_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return convert(lp_norm(x, 2, partial(total, axes=axes)), x.dtype)


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    greatest = reduce_axes("max", x, axes)
    shift = elementwise(lambda value: ex.where(absolute(value) < float("inf"), value, 0), greatest)
    shifted = _of_floats("exp", elementwise(Expr.__sub__, x, shift))
    return elementwise(Expr.__add__, _of_floats("log", total(shifted, axes)), shift)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": mean,
    "ReduceProd": partial(reduce_axes, "product"),
    "ReduceMax": partial(reduce_axes, "max"),
    "ReduceMin": partial(reduce_axes, "min"),
    "ReduceSumSquare": sum_of_squares,
    "ReduceL1": lambda x, axes: total(elementwise(absolute, x), axes),
    "ReduceL2": _euclidean_norm,
    "ReduceLogSum": lambda x, axes: _of_floats("log", total(x, axes)),
    "ReduceLogSumExp": log_sum_exp,
}


def without(x: Tensor, axes: Sequence[int]) -> Tensor:
    return views.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _register(op: str, reduction: Reduction) -> None:
    @operator(op)
    def lower(
        x: Tensor, axes: InputOrAttribute | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = sorted({axis_of(axis, x.rank) for axis in host.ints(() if axes is None else axes)})
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        result = reduction(x, chosen)
        return result if keepdims else without(result, chosen)


for _op, _reduction in _REDUCTIONS.items():
    _register(_op, _reduction)


def softmax(x: Tensor, axis: int, *, logarithm: bool = False, defers_scale: bool = False) -> Tensor:
    shifted = elementwise(Expr.__sub__, x, reduce_axes("fast_max" if defers_scale else "max", x, [axis]))
    powers = _of_floats("exp", shifted)
    sums = total(powers, [axis])
    if logarithm:
        return elementwise(Expr.__sub__, shifted, _of_floats("log", sums))
    inverse = elementwise(lambda value: 1 / value, sums)
    if defers_scale:  # a matmul that reads it scales its results instead, which saves a pass over each row
        return view(x.shape, lambda i: powers[i] * inverse[replaced(i, axis, 0)], x.dtype)
    return elementwise(Expr.__mul__, powers, inverse)


def along_rows(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    """Before opset 13, a row is everything from `axis` on."""
    if opset >= 13:
        return function(x, axis_of(-1 if axis is None else axis, x.rank))
    axis = axis_of(1 if axis is None else axis, x.rank)
    rows = views.reshape(x, (*x.shape[:axis], ix.product(x.shape[axis:])))
    return views.reshape(function(rows, axis), x.shape)


@operator("Softmax", "LogSoftmax")
def softmax_operator(x: Tensor, *, axis: int | None = None, context: NodeContext) -> Tensor:
    function = partial(
        softmax,
        logarithm=context.node.op == "LogSoftmax",
        defers_scale=context.target.heuristics.defers_softmax_scale,
    )
    return along_rows(function, x, axis, context.opset)
