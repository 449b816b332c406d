"""Ragged reductions: the number of terms is data, and differs from one result to the next."""

from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Axes, Combiner, Tensor


class RaggedReduce(Tensor):
    """`term` combined over loops that each stop at their own `int32` count.

    Vectors run along the last axis, on which no count may depend.
    """

    def __init__(self, axes: Axes, counts: dict[Variable, Expr], term: Expr, combiner: Combiner) -> None:
        super().__init__((axis.extent for axis in axes), term.dtype)
        self.axes, self.counts, self.term, self.combiner = axes, counts, term, combiner

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.term, *self.counts.values()
