"""Rules of convolutions, pooling and other sliding windows, whose result has a length of its own."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from clinfer_server.passes.batch_axis.sizes import Size, UnprovedError
from clinfer_server.passes.length_axis.rules.compute import extreme
from clinfer_server.passes.length_axis.rules.context import RuleContext, rule
from clinfer_server.passes.length_axis.tensors import Axis


class _Window(NamedTuple):
    """A window along one axis. With `is_same`, the pads follow from the size."""

    span: int
    stride: int
    before: int = 0
    after: int = 0
    is_same: bool = False
    rounds_up: bool = False
    dilation: int = 1

    def number_in(self, size: int) -> int:
        """How many windows there are. None fits a size below the span."""
        if self.is_same:
            return -(-size // self.stride)
        if (spare := size + self.before + self.after - self.span) < 0:
            return 0
        steps = -(-spare // self.stride) if self.rounds_up else spare // self.stride
        return steps + (not self.rounds_up or steps * self.stride < size + self.before)

    @property
    def keeps_size(self) -> bool:
        return self.stride == 1 and (self.is_same or self.before + self.after == self.span - 1)

    @property
    def passes_end(self) -> bool:
        return self.after > 0 or self.rounds_up or (self.is_same and self.span > 1)


def _windows(ctx: RuleContext) -> dict[int, _Window]:
    """By the input's axis."""
    rank = ctx[0].rank - 2
    kernel: Sequence[Size] = ctx.attribute("kernel_shape") or ctx[1].fact.shape[2:]
    strides, dilations = (ctx.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    auto_pad, rounds_up = ctx.attribute("auto_pad") or "NOTSET", bool(ctx.attribute("ceil_mode"))
    pads = ctx.attribute("pads") or [0] * 2 * rank
    is_same, windows = auto_pad.startswith("SAME"), {}
    is_mixed = auto_pad != "NOTSET" and (rounds_up or any(pads))
    if min(pads) < 0 or is_mixed or (is_same and max(dilations) > 1):
        raise UnprovedError("has pads on which implementations differ")
    for axis, taps in enumerate(kernel):
        if not isinstance(taps, int):
            raise UnprovedError("has a window whose size is not known at load")
        span = (taps - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[rank + axis]
        windows[axis + 2] = _Window(span, strides[axis], before, after, is_same, rounds_up, dilations[axis])
    return windows


def _slide(ctx: RuleContext) -> dict[int, _Window]:
    """Define the output, and give the windows along the padded axes."""
    x, windows, formulas = ctx.take(0), _windows(ctx), ctx.formulas
    if 1 in x.padded:
        raise ctx.unproved(0)
    axes = [x.axes[0], None]
    for axis, window in windows.items():
        size = x.length(axis)
        count = size if window.keeps_size else formulas.apply(window.number_in, size)
        axes.append(Axis(count))
        if formulas.is_known(count):  # Along any axis, backends differ on a size that no window fits.
            formulas.require(operator.gt, count, 0)
        if window.is_same and window.stride > 1 and axis in x.padded:
            # The remainder decides the pad at the start.
            formulas.made_uniform(formulas.apply(operator.mod, size, window.stride))
    ctx.define(axes)
    return {axis: window for axis, window in windows.items() if axis in x.padded}


@rule("Conv")
def _convolution(ctx: RuleContext) -> None:
    """Even a window that stays inside the row needs the mask: Winograd's method mixes neighbouring ones."""
    ctx.mask(0, [axis for axis, window in _slide(ctx).items() if window.span > 1 or window.passes_end], 0)


def _pool(ctx: RuleContext) -> dict[int, _Window]:
    """As `_slide`, but gives only the windows that pass the end.

    Each must read an element of the row, since implementations differ on the result of one that reads none.
    """
    windows = {axis: window for axis, window in _slide(ctx).items() if window.passes_end}
    for axis, window in windows.items():
        if max(window.before, window.after) >= window.span:
            raise UnprovedError("has a window that lies wholly in its pads")
        ctx.formulas.require(operator.ge, ctx[0].length(axis), window.dilation)
    return windows


@rule("MaxPool")
def _max_pool(ctx: RuleContext) -> None:
    ctx.mask(0, _pool(ctx), extreme(ctx[0].dtype, -1))


@rule("LpPool")
def _lp_pool(ctx: RuleContext) -> None:
    ctx.mask(0, _pool(ctx), 0)


@rule("AveragePool")
def _average_pool(ctx: RuleContext) -> None:
    """A window at a row's end counts the padding too, so it is divided by the same mean of the mask."""
    x, windows = ctx[0], _pool(ctx)
    ctx.mask(0, windows, 0)
    if ctx.attribute("count_include_pad") and any(window.rounds_up for window in windows.values()):
        raise UnprovedError("counts its pads in a last window that may be cut short")
    if not windows or ctx.attribute("count_include_pad"):
        return
    others = [axis - 2 for axis in range(2, x.rank) if axis not in windows]
    attributes = dict(ctx.node.attributes)
    for name, plain in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0)):
        if given := attributes.get(name):
            attributes[name] = tuple(plain if i % (x.rank - 2) in others else n for i, n in enumerate(given))
    ones = ctx.emit("Cast", ctx.masker.mask(x, windows), to=np_dtype_to_tensor_dtype(x.dtype))
    ctx.replace("Div", ctx.uncorrected(), ctx.emit("AveragePool", ones, **attributes))


@rule("ConvTranspose")
def _transposed_convolution(ctx: RuleContext) -> None:
    x, windows = ctx[0], _windows(ctx)
    if 1 in x.padded or ctx.attribute("output_shape") or any(each.is_same for each in windows.values()):
        raise ctx.unproved(0)
    axes = [x.axes[0], None]
    for axis, (span, stride, before, after, *_) in windows.items():
        extra = (ctx.attribute("output_padding") or [0] * x.rank)[axis - 2]
        axes.append(Axis(ctx.formulas.plus(x.length(axis) * stride, span - stride - before - after + extra)))
    ctx.mask(0, windows, 0)
    ctx.define(axes)


@rule("STFT")
def _short_time_fourier(ctx: RuleContext) -> None:
    x, (stride,) = ctx.take(0), ctx.integers(1)
    (span,) = ctx.integers(3) or ctx[2].fact.shape
    if x.padded != [1] or not isinstance(span, int):
        raise ctx.unproved(0)
    ctx.define(
        [x.axes[0], Axis(ctx.formulas.apply(_Window(span, stride).number_in, x.length(1))), None, None]
    )


@rule("Resize")
def _resize(ctx: RuleContext) -> None:
    """Only repeating each element a whole number of times is the same whatever the size."""
    x = ctx.take(0)
    modes = ("mode", "nearest"), ("coordinate_transformation_mode", ""), ("nearest_mode", "")
    scales = ctx.graph.constants.get(ctx.node.inputs[2], np.zeros(0)).tolist()
    is_plain = [ctx.attribute(*each) for each in modes] == ["nearest", "asymmetric", "floor"]
    if not is_plain or ctx.attribute("axes") or len(scales) != x.rank:
        raise UnprovedError("may interpolate between a row and its padding")
    if not all(scales[axis].is_integer() for axis in x.padded):
        raise UnprovedError("scales the length by a fraction")
    ctx.define(
        [
            axis if scale == 1 else Axis(x.length(index) * int(scale)) if scale.is_integer() else None
            for index, (axis, scale) in enumerate(zip(x.axes, scales, strict=True))
        ]
    )
