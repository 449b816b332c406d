"""The geometry of sliding windows, which convolution and pooling share: strides, dilations and padding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import depends_on_request
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Map, Order, Tensor, auxiliary, axes_of, index_of
from clinfer_server.backends.opencl.compiler.ir.views import describe
from clinfer_server.backends.opencl.compiler.lowering.operators.table import chosen

FEW_CHANNELS = 8


@dataclass(frozen=True)
class WindowDimension:
    """A window along one axis: the input's size, the taps, the padding at each end, and the output's size."""

    size: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size
    outputs: Size

    @property
    def padded_size(self) -> Size:
        """It covers the last window, which `ceil_mode` may take past the padding."""
        size, needed = self.before + self.size + self.after, self.position(self.outputs - 1, self.taps - 1)
        return max(size, self.before + needed + 1)

    def position(self, output: Size, tap: Size) -> Size:
        return output * self.stride + tap * self.dilation - self.before

    def inside(self, output: Size, tap: Size) -> Expr:
        overhang = self.position(self.outputs - 1, self.taps - 1) - self.size
        # With a stride the overhang depends on the size's remainder, and a guard would compile for each.
        may_guard = self.stride == 1 or not depends_on_request(self.size)
        if self.before == 0 and may_guard and overhang < 0:
            return ex.TRUE
        return ex.within(self.position(output, tap), self.size)


WindowedInput = tuple[Tensor, Sequence[WindowDimension]]


def kernel_of(w: Tensor, kernel_shape: Sequence[int]) -> list[int]:
    kernel = [int(size) for size in w.shape[2:]]
    if kernel_shape and list(kernel_shape) != kernel:
        raise ValueError(f"its kernel_shape is {list(kernel_shape)}, but its weights' is {kernel}")
    return kernel


def check_auto_pad(auto_pad: str) -> None:
    """Some exporters write an empty text for NOTSET."""
    chosen("auto_pad", auto_pad or "NOTSET", dict.fromkeys(("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")))


def window_dimensions(
    sizes: Shape,
    kernel: Sequence[int],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[Size] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[WindowDimension]:
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank} or min(
        *kernel, *strides, *dilations
    ) < 1:
        raise ValueError(f"its window, strides, dilations or pads do not suit {rank} spatial axes")
    check_auto_pad(auto_pad)
    result = []
    for axis, (size, taps, stride, dilation) in enumerate(
        zip(sizes, kernel, strides, dilations, strict=True)
    ):
        span = (taps - 1) * dilation + 1
        before: Size = 0 if auto_pad == "VALID" else pads[axis]
        after: Size = 0 if auto_pad == "VALID" else pads[rank + axis]
        if auto_pad.startswith("SAME"):
            outputs = ix.ceil_div(size, stride)
            padding = max((outputs - 1) * stride + span - size, 0)
            before = (padding + (auto_pad == "SAME_LOWER")) // 2
            after = padding - before
        else:
            outputs = (size + before + after - span + (stride - 1 if ceil_mode else 0)) // stride + 1
            if ceil_mode and (outputs - 1) * stride >= size + before:
                outputs -= 1
        if outputs < 1:
            raise ValueError(f"a window of {list(kernel)} does not fit in {describe(sizes)}")
        result.append(WindowDimension(size, taps, stride, dilation, before, after, ix.extent(outputs)))
    return result


def under_window(
    x: Tensor,
    leading: Shape,
    window: Sequence[WindowDimension],
    outputs: Shape,
    taps: Shape,
    padding: ex.Operand = 0,
) -> Expr:
    """The element of `x` that a tap of the window lies on."""
    steps = list(zip(window, outputs, taps, strict=True))
    inside = reduce(Expr.__and__, (dim.inside(output, tap) for dim, output, tap in steps))
    return ex.masked(
        inside, x[(*leading, *(dim.position(output, tap) for dim, output, tap in steps))], padding
    )


def is_padded(window: Sequence[WindowDimension]) -> bool:
    return any(dim.before != 0 or dim.after != 0 for dim in window)


def runs_along(x: Tensor, axis: int) -> bool:
    """Whether neighbours on that axis are neighbours in memory."""
    axes = axes_of(x.shape)
    element = x[index_of(axes)]
    return element.op == "load" and ix.stride_of(element.address, axes[axis]) in (0, 1)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def with_padding(
    x: Tensor, window: Sequence[WindowDimension], order: Order, padding: ex.Operand = 0
) -> WindowedInput:
    """A copy of `x` that includes the padding, and the window over it."""
    axes = axes_of((*x.shape[:2], *(dim.padded_size for dim in window)))
    n, c, *places = index_of(axes)
    places = [place - dim.before for place, dim in zip(places, window, strict=True)]
    ranges = [(place, dim.size) for place, dim in zip(places, window, strict=True)]
    if order[-1] == 1 and ix.evaluate(x.shape[1]) < FEW_CHANNELS:  # so that a row of pixels is one loop
        ranges[-1] = (places[-1] * x.shape[1] + c, window[-1].size * x.shape[1])
    inside = reduce(Expr.__and__, itertools.starmap(ex.within, ranges))
    copy = Map(
        axes, ex.masked(inside, x[(n, c, *places)], padding), order=order, is_anchor=True, method="pack"
    )
    sizes = zip(window, copy.shape[2:], strict=True)
    return auxiliary(copy), [replace(dim, size=size, before=0, after=0) for dim, size in sizes]
