"""Greedy non-maximum suppression, as one anchor for all the images and classes."""

from collections.abc import Callable, Sequence

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size, Variable
from clinfer_server.backends.opencl.compiler.ir.rounding import with_rounded_products
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor, axes_of, index_of

Box = Sequence[Expr]
"""The least coordinate on each of the two axes, then the greatest."""

_ALIGNMENT = 16
"""The widest vector. Each field of a row starts on a multiple of it, and has room for a whole last one."""
_OPERATIONS_OF_A_TEST = 20
_TYPICAL_TESTS = 8
"""For each box. How many there are depends on the data."""


class Suppression(Tensor):
    """For each row, which is one class of one image, the boxes that are kept and the memory to find them.

    A row holds the number that are kept; their positions, best first; each of their four coordinates; and
    then a 64-bit entry for each candidate, which is greater for one that comes earlier.
    """

    rounds_products = True

    def __init__(
        self,
        rows: Shape,
        boxes: Size,
        capacity: Size,
        candidate: Callable[[Shape, Size], tuple[Expr, Expr, Box]],
        limit: Expr,
        threshold: Expr,
    ) -> None:
        """`candidate` gives, for a row and a position, whether it takes part, its int32 key and its box.

        At most `limit` are kept, which is no more than `capacity`.
        """
        self._field = ix.ceil_div(capacity, _ALIGNMENT) * _ALIGNMENT
        self.entries = _ALIGNMENT + 5 * self._field
        """Where they start in a row."""
        super().__init__((*rows, self.entries + 2 * boxes), ex.INT32)
        self.rows, self.position = axes_of(rows), Variable(boxes)
        self.takes_part, self.key, self._box = candidate(index_of(self.rows), self.position.index)
        self.capacity, self.limit, self._threshold = capacity, limit, threshold

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.takes_part, self.key, *self._box, self.limit, self._threshold

    @property
    def flops(self) -> Size:
        return ix.count((*self.rows, self.position)) * _TYPICAL_TESTS * _OPERATIONS_OF_A_TEST

    def kept_count(self, row: Shape) -> Expr:
        return self[(*row, 0)]

    def kept_position(self, row: Shape, slot: Size) -> Expr:
        return self[(*row, self.place(0, slot))]

    def place(self, field: int, slot: Size) -> Size:
        """In a row. Field 0 has the kept boxes' positions, and the next four their coordinates."""
        return _ALIGNMENT + field * self._field + slot

    def in_row(self, place: Size) -> Size:
        """The address of a place in the row that the kernel is at."""
        return self.address((*index_of(self.rows), place))

    def box(self, position: Size) -> Box:
        return [ex.substitute(each, {self.position: position}) for each in self._box]

    def kept_box(self, slot: Size) -> Box:
        row = index_of(self.rows)
        return [ex.bits(self[(*row, self.place(field, slot))], ex.FLOAT32) for field in range(1, 5)]

    def overlap(self, a: Box, b: Box) -> tuple[Expr, Expr]:
        """Whether the boxes meet; and if they do, whether one suppresses the other. NaN suppresses nothing.

        Each step is rounded as in ONNX Runtime, since a ratio is often exactly the threshold.
        """
        low = [ex.where(a[axis] < b[axis], b[axis], a[axis]) for axis in (0, 1)]
        high = [ex.where(b[axis] < a[axis], b[axis], a[axis]) for axis in (2, 3)]
        own, other, shared = map(_area, (a, b, [*low, *high]))
        union = with_rounded_products(own + other - shared)
        is_too_much = (union > 0) & (shared / union > self._threshold)
        return (high[0] > low[0]) & (high[1] > low[1]), is_too_much


def _area(box: Box) -> Expr:
    return (box[2] - box[0]) * (box[3] - box[1])
