"""Scatters. Updates to the same element are applied in a fixed order, so results are deterministic."""

from collections.abc import Callable, Sequence
from functools import partial

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner, reduce_axes
from clinfer_server.backends.opencl.compiler.ir.tensor import Assignment, Tensor, Update, compute
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, elementwise, expect, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert, divide, modulo
from clinfer_server.backends.opencl.compiler.lowering.operators.gather import (
    check_elementwise,
    position,
    tuple_at,
)
from clinfer_server.backends.opencl.compiler.lowering.operators.reductions import for_type, with_headroom
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, chosen, operator
from clinfer_server.backends.opencl.compiler.target import Target

_Place = Callable[[Shape], Shape]

_KINDS = {"none": None, "add": "sum", "mul": "product", "max": "max", "min": "min", "mean": "sum"}
_MIN_STEPS_PER_PARTIAL = 32
_MAX_PARTIAL_ELEMENTS = 1 << 23


def _scatter(
    x: Tensor, updates: Tensor, place: _Place, serial: range, reduction: str, target: Target
) -> Tensor:
    """Each update goes to `place(its index)`. Only those that differ on the `serial` axes can collide."""
    kind = chosen("reduction", reduction, _KINDS)
    if updates.size == 0:
        return x
    if reduction == "mean":
        return _mean(
            x, updates, partial(_scatter, place=place, serial=serial, reduction="add", target=target)
        )
    kind = kind and for_type(kind, x.dtype)
    steps = ix.evaluate(ix.product(updates.shape[serial.start : serial.stop]))
    # How many partial results it takes to saturate the device.
    partials = min(
        target.items_to_saturate * steps // ix.evaluate(updates.size), steps // _MIN_STEPS_PER_PARTIAL
    )
    if not target.heuristics.splits_serial_loops or partials < 2 or x.size == 0 or host.can_fold(updates):
        return _sequential(x, updates, place, serial, kind)
    return (
        _privatised(x, updates, place, serial, kind, partials) if kind else _by_atomic_max(x, updates, place)
    )


def _mean(x: Tensor, updates: Tensor, add: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    counts = add(*(views.full(each.shape, 1, ex.INT32) for each in (x, updates)))
    return convert(elementwise(_average, add(with_headroom(x), with_headroom(updates)), counts), x.dtype)


def _sequential(x: Tensor, updates: Tensor, place: _Place, serial: range, kind: str | None) -> Tensor:
    def step(result: Tensor, outer: Shape, inner: Shape) -> Assignment:
        index = (*outer[: serial.start], *inner, *outer[serial.start :])
        value = updates[index]
        return Assignment(
            place(index), combiner(kind, x.dtype).combine(result[place(index)], value) if kind else value
        )

    return Update(
        x.shape,
        x.dtype,
        start=x,
        parallel=(*updates.shape[: serial.start], *updates.shape[serial.stop :]),
        serial=updates.shape[serial.start : serial.stop],
        step=step,
    )


def _by_atomic_max(x: Tensor, updates: Tensor, place: _Place) -> Tensor:
    """A parallel scatter in which the last update wins: an atomic max finds its number for each element."""

    def step(_: Tensor, i: Shape, __: Shape) -> Assignment:
        return Assignment(place(i), ex.number(ix.flatten(i, updates.shape)), is_atomic_max=True)

    untouched = views.full(x.shape, -1, ex.INT32)
    last_update = Update(x.shape, ex.INT32, start=untouched, parallel=updates.shape, serial=(), step=step)
    if ix.may_be_zero(updates.size):  # a gather from no updates would need kernels of its own

        def write(_: Tensor, i: Shape, __: Shape) -> Assignment:
            is_last = ex.equal(last_update[place(i)], ex.number(ix.flatten(i, updates.shape)))
            return Assignment(place(i), updates[i], is_last)

        return Update(x.shape, x.dtype, start=x, parallel=updates.shape, serial=(), step=write)
    flat = views.reshape(updates, [updates.size])
    return compute(
        x.shape, lambda i: ex.masked(last_update[i] >= 0, flat[[ex.as_index(last_update[i])]], x[i]), x.dtype
    )


def _privatised(x: Tensor, updates: Tensor, place: _Place, serial: range, kind: str, partials: int) -> Tensor:
    """Privatisation: subsets of the updates go to copies of the result, which are then reduced in order."""
    partials = min(partials, _MAX_PARTIAL_ELEMENTS // ix.evaluate(x.size))
    if partials < 2 or partials * x.size > 4 * _MAX_PARTIAL_ELEMENTS:  # an open size may grow so far
        return _sequential(x, updates, place, serial, kind)
    (combine, identity), steps = combiner(kind, x.dtype), updates.shape[serial.start : serial.stop]
    total = ix.product(steps)

    def step(copies: Tensor, outer: Shape, inner: Shape) -> Assignment:
        subset, *others = outer
        number = inner[0] * partials + subset
        index = (*others[: serial.start], *ix.unflatten(number, steps), *others[serial.start :])
        at = (subset, *place(index))
        return Assignment(at, combine(copies[at], updates[index]), ex.within(number, total))

    blank = views.full((partials, *x.shape), identity.value, identity.dtype)
    parallel = (partials, *updates.shape[: serial.start], *updates.shape[serial.stop :])
    copies = Update(
        blank.shape,
        blank.dtype,
        start=blank,
        parallel=parallel,
        serial=[ix.ceil_div(total, partials)],
        step=step,
    )
    return elementwise(combine, x, views.reshape(reduce_axes(kind, copies, [0]), x.shape), dtype=x.dtype)


def _average(total: Expr, count: Expr) -> Expr:
    """Integers are rounded down."""
    count = ex.cast(count, total.dtype)
    return divide(total if total.dtype.kind == "f" else total - modulo(total, count), count)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
    context: NodeContext,
) -> Tensor:
    axis = axis_of(axis, x.rank)
    check_elementwise(x, indices, axis)
    expect("updates", updates, indices.shape)

    def place(i: Shape) -> Shape:
        return replaced(i, axis, position(indices[i], x.shape[axis]))

    return _scatter(x, updates, place, range(axis, axis + 1), reduction, context.target)


@operator("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", context: NodeContext
) -> Tensor:
    outer = indices.rank - 1
    expect("updates", updates, (*indices.shape[:-1], *x.shape[int(indices.shape[-1]) :]))
    return _scatter(
        x,
        updates,
        lambda i: (*tuple_at(indices, i[:outer], x.shape), *i[outer:]),
        range(outer),
        reduction,
        context.target,
    )


@operator("TensorScatter")
def update_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis, wraps = axis_of(axis, cache.rank), chosen("mode", mode, {"linear": False, "circular": True})
    size, length = cache.shape[axis], update.shape[axis]
    expect("update", update, replaced(cache.shape, axis, min(length, size)))
    starts = starts or views.full(cache.shape[:1], 0, ex.INT64)
    expect("write_indices", starts, cache.shape[:1])

    def element(i: Shape) -> Expr:
        start = starts[i[:1]]
        if wraps:
            offset = modulo(ex.number(i[axis], ex.INT64) - start, ex.number(size, ex.INT64))
        else:
            offset = ex.number(i[axis]) - ex.checked(start, size - length + 1)
        source = ex.as_index(offset)
        return ex.masked(ex.within(source, length), update[replaced(i, axis, source)], cache[i])

    return compute(cache.shape, element, cache.dtype)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    context: NodeContext,
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    axes = zip(x.shape[2:], kernel_shape, strides, pads[:rank], pads[rank:], strict=True)
    shape = [
        *x.shape[:2],
        *((size - 1) * stride + taps - before - after for size, taps, stride, before, after in axes),
    ]
    shape = host.shape(output_shape) if output_shape else shape
    expect("indices", indices, x.shape)
    zeros = views.full(shape, 0, x.dtype)

    def place(i: Shape) -> Shape:
        """Each index should lie in its own channel's plane, but nothing promises that."""
        return ix.unflatten(ex.as_index(ex.checked(indices[i], zeros.size)), zeros.shape)

    return _scatter(zeros, x, place, range(x.rank), "none", context.target)
