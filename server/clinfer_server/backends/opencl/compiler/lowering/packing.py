"""Weight packing: constants are laid out at load in the order that a kernel reads them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Constant,
    Order,
    Tensor,
    View,
    axes_of,
    index_of,
)


def can_pack(expr: Expr) -> bool:
    """Whether the expression reads only weights, each at fixed strides."""
    return all(
        isinstance(load.tensor, Constant)
        and load.mask is ex.TRUE
        and all(isinstance(axis.extent, int) for axis in load.variables)
        and _strides(load, list(load.variables)) is not None
        for load in ex.loads_in(expr)
    )


def pack(expr: Expr, outer: Axes, columns: Axes, inner: Axes, panel: int, dtype: DType | None = None) -> Expr:
    """The same values, with each weight laid out as [outer, panel of columns, inner, column in its panel].

    The last panel is padded with zeros. float32 weights are stored as `dtype`, if one is given.
    """

    def repack(load: Expr) -> Expr:
        source = load.tensor
        assert isinstance(source, Constant)
        before, after = ([axis for axis in axes if axis in load.variables] for axes in (outer, inner))
        across, width = ((), 1) if load.variables.isdisjoint(columns) else (columns, panel)
        axes = (*before, *across, *after)
        extents, layout = [int(axis.extent) for axis in axes], _strides(load, axes)
        assert layout is not None
        slices, count, length = (math.prod(int(a.extent) for a in part) for part in (before, across, after))
        shape = (slices, -(-count // width), length, width)
        stored = dtype if dtype and source.dtype == ex.FLOAT32 and after else source.dtype

        def make() -> Array:
            flat = np.ascontiguousarray(source.make()).reshape(-1)[layout[0] :]
            strided = as_strided(flat, extents, [stride * flat.itemsize for stride in layout[1:]])
            return in_panels(
                strided.reshape(slices, count, *extents[len(axes) - len(after) :]), width, stored
            )

        packed = Constant((source.key, layout, *extents, shape, stored.str), shape, stored, make)
        column = ix.position(across)
        return packed[ix.position(before), column // width, ix.position(after), column % width]

    return ex.rewrite(expr, loads=repack)


def arranged(weights: Tensor, order: Order) -> Tensor:
    """The same tensor; if it is made of weights alone, they now lie in that order."""
    axes = axes_of(weights.shape)
    expr = weights[index_of(axes)]
    if not can_pack(expr):
        return weights
    return View(axes, pack(expr, (), (), tuple(axes[axis] for axis in order), 1), weights.dtype)


def _strides(load: Expr, axes: Sequence[Variable]) -> tuple[int, ...] | None:
    """The load's first address, then its stride along each axis."""
    address = load.address
    found: Shape = (ix.substitute(address, dict.fromkeys(axes, 0)),)
    strides = (*found, *(ix.stride_of(address, axis) for axis in axes))
    fixed = tuple(stride for stride in strides if isinstance(stride, int))
    return fixed if len(fixed) == len(strides) else None


def in_panels(matrices: Array, width: int, dtype: DType) -> Array:
    """From [slice, column, ...] to [slice, panel, the rest, column in its panel]."""
    slices, count, *inner = matrices.shape
    panels = np.zeros((slices, -(-count // width), *inner, width), dtype)
    columns = np.moveaxis(panels, -1, 2)
    whole, rest = divmod(count, width)
    columns[:, :whole] = matrices[:, : whole * width].reshape(slices, whole, width, *inner)
    if rest:
        columns[:, whole, :rest] = matrices[:, whole * width :]
    return panels.reshape(slices, panels.shape[1], -1, width)
