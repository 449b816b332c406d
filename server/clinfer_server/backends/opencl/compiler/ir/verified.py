"""A map of sums from a fast algorithm, with what a kernel needs to check them and to sum them directly."""

from typing import NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.tensor import Axes, Map, Order


class CancellationCheck(NamedTuple):
    term: Expr
    """Of the direct sum."""
    magnitude: Expr
    """At least the absolute values that the fast algorithm adds up for any one result of the tile."""
    unit: Expr = ex.literal(1, ex.FLOAT32)
    """A positive scale that makes the lanes' results comparable, such as the norm of each one's filter."""
    inverse_unit: Expr = ex.literal(1, ex.FLOAT32)
    patch: Expr = ex.literal(0, ex.FLOAT32)
    """An element of the tile's input patch, at the map's `patch_axes`."""


class VerifiedMap(Map):
    """`expr` where a tile passes the check, and otherwise the sum of the check's term over `summed`.

    A convolution sums over its taps and then its channels, and `patch_axes` are the patch's in the same
    order.
    """

    def __init__(
        self,
        axes: Axes,
        expr: Expr,
        check: CancellationCheck,
        summed: Axes,
        dtype: DType | None = None,
        *,
        order: Order,
        tile: dict[int, int] | None = None,
        patch_axes: Axes = (),
        method: str,
    ) -> None:
        super().__init__(axes, expr, dtype, order=order, tile=tile, is_anchor=True, method=method)
        self.check, self.summed, self.patch_axes = check, summed, patch_axes

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.expr, *self.check

    @property
    def tiled_axes(self) -> Axes:
        return tuple(self.axes[axis] for axis in self.tile)
