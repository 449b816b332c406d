"""Convolution: an implicit matrix product over channels-last tensors, or a window if it is depthwise."""

from collections.abc import Sequence
from dataclasses import replace

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir import views
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Shape
from clinfer_server.backends.opencl.ir.packing import arranged
from clinfer_server.backends.opencl.ir.products import auxiliary, contract
from clinfer_server.backends.opencl.ir.tensor import Map, Tensor, axes_of, index_of, view
from clinfer_server.backends.opencl.operators import winograd
from clinfer_server.backends.opencl.operators.table import Call, operator
from clinfer_server.backends.opencl.operators.windows import (
    Slide,
    channels_last,
    over_window,
    slides,
    under_window,
)
from clinfer_server.backends.opencl.target import Target

_FEW_CHANNELS = 8


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    call: Call,
) -> Tensor:
    if (
        x.rank < 3
        or x.rank != w.rank
        or not ix.same(x.shape[1], w.shape[1] * group)
        or int(w.shape[0]) % group
    ):
        raise ValueError(
            f"an input of {views.describe(x.shape)} does not suit weights of {views.describe(w.shape)}"
            f" in {group} group(s)"
        )
    kernel = [int(size) for size in w.shape[2:]]
    window = slides(x.shape[2:], kernel, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad)
    if w.shape[1] == 1 and group > 1:
        result = _depthwise(x, w, window, group)
    elif group == 1 and (tile := winograd.best_tile(w, window, call.target)):
        result = winograd.convolve(x, w, window, tile, call.target)
    else:
        result = _dense(x, w, window, group, call.target)
    return with_bias(result, bias)


def with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    return views.elementwise(Expr.__add__, result, views.along(bias, 1, result.rank)) if bias else result


def _depthwise(x: Tensor, w: Tensor, window: Sequence[Slide], group: int) -> Tensor:
    filters = arranged(w, (*range(1, w.rank), 0))
    multiplier = w.shape[0] // group

    def term(i: Shape, taps: Shape) -> Expr:
        return under_window(x, (i[0], i[1] // multiplier), window, i[2:], taps) * filters[(i[1], 0, *taps)]

    return over_window("sum", (x.shape[0], w.shape[0]), window, term, x.dtype)


def _dense(x: Tensor, w: Tensor, window: Sequence[Slide], group: int, target: Target) -> Tensor:
    filters, channels = w.shape[0] // group, w.shape[1]
    if target.is_cpu:
        x, window = _streamable(x, window)

    def left(i: Shape, k: Shape) -> Expr:
        return under_window(x, (i[0], i[-2] * channels + k[-1]), window, i[1:-2], k[:-1])

    def right(i: Shape, k: Shape) -> Expr:
        return w[(i[-2] * filters + i[-1], k[-1], *k[:-1])]

    places = [slide.outputs for slide in window]
    grouped = contract(
        (x.shape[0], *places, group, filters), (*w.shape[2:], channels), left, right, w.dtype, target
    )
    return view(
        (x.shape[0], w.shape[0], *places),
        lambda i: grouped[(i[0], *i[2:], i[1] // filters, i[1] % filters)],
        w.dtype,
    )


def _streamable(x: Tensor, window: Sequence[Slide]) -> tuple[Tensor, Sequence[Slide]]:
    """A CPU kernel streams each pixel's channels. With few of them, padding lets it stream whole rows."""
    axes = axes_of(x.shape)
    element = x[index_of(axes)]
    is_plain = element.op == "load" and element.args[0].dtype == element.dtype
    is_streamed = is_plain and ix.stride_of(element.args[0].address(element.args[2:]), axes[1]) in (0, 1)
    is_padded = any(slide.before != 0 or slide.after != 0 for slide in window)
    if is_streamed and not (is_padded and ix.evaluate(x.shape[1]) < _FEW_CHANNELS):
        return x, window
    axes = axes_of((*x.shape[:2], *(slide.before + slide.size + slide.after for slide in window)))
    shifts = [
        replace(slide, taps=1, stride=1, outputs=a.extent) for slide, a in zip(window, axes[2:], strict=True)
    ]
    index = index_of(axes)
    padded = under_window(x, index[:2], shifts, index[2:], (0,) * len(window))
    copy = Map(axes, padded, ex.working_type(x.dtype), order=channels_last(x.rank), method="pack")
    return auxiliary(copy), [
        replace(s, size=size, before=0, after=0) for s, size in zip(window, copy.shape[2:], strict=True)
    ]
