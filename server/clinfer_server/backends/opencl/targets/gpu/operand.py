"""An operand of the register-tiled GEMM, and the axis along which it can be loaded in vectors."""

from dataclasses import dataclass
from functools import cached_property

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Axes, Constant, Matmul
from clinfer_server.backends.opencl.targets.gpu.register_tilings import SIZES, OperandLayout, largest_divisor

_LONG_AXIS = 4


@dataclass(frozen=True)
class Operand:
    """A line is a row of the left operand, or a column of the right. A step is a place on `inner_k`."""

    expr: Expr
    axes: Axes
    """Those that its lines count."""
    inner_k: Variable
    is_half: bool

    @cached_property
    def lines(self) -> Size:
        return ix.count(self.axes)

    def at(self, line: Size, step: Size) -> Expr:
        return ex.substitute(self.expr, ix.unflatten_loops(line, self.axes) | {self.inner_k: step})

    @cached_property
    def layout(self) -> OperandLayout:
        loads = [load for load in ex.loads_in(self.expr) if self.inner_k in load.variables]
        return OperandLayout(
            loads=max(1, len(loads)),
            is_masked=any(load.mask is not ex.TRUE for load in loads),
            adjacent_steps=min(map(self._adjacent_steps, loads), default=1),
            adjacent_lines=max(width for width in SIZES if width == 1 or self._has_adjacent(width)),
            even_lines=largest_divisor(self.lines),
        )

    def _adjacent_steps(self, load: Expr) -> int:
        """Compilers load an unaligned vector whole only if its elements are 32 bits wide."""
        if not self._is_contiguous(load, self.inner_k):
            return 1
        start = load.address - self.inner_k.index
        return max(width for width in SIZES if not self.is_half or ix.is_multiple(start, width))

    def _has_adjacent(self, width: int) -> bool:
        """Whether so many lines of a tile can be loaded as one vector."""
        tile, lane = Variable(ix.extent(ix.ceil_div(self.lines, width))), Variable(width)
        element = self.at(tile.index * width + lane.index, self.inner_k.index)
        loads = [load for load in ex.loads_in(element) if lane in load.variables]
        is_whole = ix.is_multiple(self.lines, width)
        return bool(loads) and all(
            self._is_contiguous(load, lane) and (is_whole or self._is_padded(load, lane, width))
            for load in loads
        )

    @staticmethod
    def _is_contiguous(load: Expr, axis: Variable) -> bool:
        return ix.stride_of(load.address, axis) == 1 and axis not in load.mask.variables

    @staticmethod
    def _is_padded(load: Expr, lane: Variable, width: int) -> bool:
        """Whether a vector that hangs over the last line stays inside its weights, as in a packed panel."""
        tensor, start = load.tensor, load.address - lane.index
        return (
            isinstance(tensor, Constant)
            and ix.is_multiple(tensor.size, width)
            and ix.is_multiple(start, width)
        )


def operands_of(matmul: Matmul, is_half: bool) -> tuple[Operand, Operand]:
    """The innermost loop walks the last axis of K, unless that is short or runs into padding."""
    padded = frozenset[Variable]().union(*(load.mask.variables for load in ex.loads_in(matmul.a)))
    axes = [axis for axis in matmul.k if axis not in padded] or matmul.k or [Variable(1)]
    inner_k = max(reversed(axes), key=lambda axis: min(ix.evaluate(axis.extent), _LONG_AXIS))
    return Operand(matmul.a, matmul.rows, inner_k, is_half), Operand(
        matmul.b, matmul.columns, inner_k, is_half
    )
