"""Pad, in its constant, edge, wrap and reflect modes."""

from collections.abc import Callable
from functools import partial

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.host import InputOrAttribute
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.table import chosen, operator


def pixel(position: Expr, size: Size) -> Size:
    """The nearest position inside `size` to a whole number of any type, and 0 for NaN."""
    if position.dtype.kind == "f":
        position = ex.cast(ex.where(position > 0, ex.minimum(position, 2**30), 0), ex.INT32)
    return ex.as_index(ex.clamp(position, 0, ex.number(size - 1)))


def _reflected(position: Size, size: Size) -> Size:
    if size < 2:
        return 0
    offset = ex.number(position % (2 * size - 2) - (size - 1))
    return size - 1 - ex.as_index(ex.maximum(offset, -offset))


_SOURCES: dict[str, Callable[[Size, Size], Size]] = {
    "constant": lambda position, size: position,
    "edge": lambda position, size: pixel(ex.number(position), size),
    "wrap": lambda position, size: position % size,
    "reflect": _reflected,
}


def _layout(axis: int, mode: str, size: Size, before: Size, after: Size) -> tuple[Size, Size, Size, Size]:
    """The first element that is kept, how many are, where they go, and the new length."""
    length, start = size + before + after, max(0, -before)
    kept = max(size - start - max(0, -after), 0)
    if length < 0 or (kept < 1 and length > 0 and mode != "constant"):
        raise ValueError(f"pads of {views.describe([before, after])} leave nothing of axis {axis}")
    return start, kept, before + start, length


def padded(x: Tensor, axis: int, before: Size, after: Size, mode: str, filling: ex.Operand = 0) -> Tensor:
    """A view with more along one axis. A negative amount crops, which is done first."""
    source = chosen("mode", mode, _SOURCES)
    start, kept, before, length = host.derive_each(partial(_layout, axis, mode), x.shape[axis], before, after)
    x = views.narrow(x, axis, start, kept)
    if length == kept:
        return x

    def element(i: tuple[Size, ...]) -> Expr:
        value = x[replaced(i, axis, source(i[axis] - before, x.shape[axis]))]
        inside = ex.within(i[axis] - before, x.shape[axis]) if mode == "constant" else ex.TRUE
        return ex.masked(inside, value, filling)

    return view(replaced(x.shape, axis, length), element, x.dtype)


@operator("Pad")
def pad(
    x: Tensor,
    pads: InputOrAttribute,
    value: Tensor | float | None = None,
    axes: InputOrAttribute | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    amounts = host.sizes(pads)
    positions = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in host.ints(axes)]
    if len(amounts) != 2 * len(positions):
        raise ValueError(f"{len(positions)} axes need {2 * len(positions)} pads, not {len(amounts)}")
    filling = views.scalar(value) if isinstance(value, Tensor) and value.size != 0 else value
    result = x
    for axis, before, after in zip(positions, amounts, amounts[len(positions) :], strict=False):
        result = padded(
            result, axis, before, after, mode, filling if isinstance(filling, Expr | float) else 0
        )
    # A convolution would work out a reflected position once for each of its taps and filters.
    return result if mode == "constant" else views.stored_like(result, x)
