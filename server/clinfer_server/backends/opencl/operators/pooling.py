"""Pooling."""

from collections.abc import Sequence
from functools import reduce

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Shape, Size
from clinfer_server.backends.opencl.ir.reductions import combiner, reduce_axes
from clinfer_server.backends.opencl.ir.tensor import Tensor, compute
from clinfer_server.backends.opencl.operators.reductions import mean
from clinfer_server.backends.opencl.operators.table import operator
from clinfer_server.backends.opencl.operators.windows import Slide, over_window, slides, under_window


def pool(kind: str, x: Tensor, window: Sequence[Slide]) -> Tensor:
    padding = combiner(kind, x.dtype).identity

    def term(i: Shape, taps: Shape) -> Expr:
        return under_window(x, i[:2], window, i[2:], taps, padding)

    return over_window(
        kind, x.shape[:2], window, term, ex.working_type(x.dtype) if kind == "sum" else x.dtype
    )


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor:
    window = slides(
        x.shape[2:],
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )
    return pool("max", x, window)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    window = slides(
        x.shape[2:],
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )
    sums = pool("sum", x, window)

    def counted(slide: Slide, output: Size) -> Expr:
        before, after = (slide.before, slide.after) if count_include_pad else (0, 0)
        if (
            slide.position(0, 0) >= -before
            and slide.position(slide.outputs - 1, slide.taps - 1) < slide.size + after
        ):
            return ex.literal(slide.taps, sums.dtype)
        inside = (
            ex.within(slide.position(output, t) + before, before + slide.size + after)
            for t in range(slide.taps)
        )
        return reduce(Expr.__add__, (ex.cast(tap, sums.dtype) for tap in inside))

    return compute(sums.shape, lambda i: sums[i] / reduce(Expr.__mul__, map(counted, window, i[2:])), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes("max", x, range(2, x.rank))
