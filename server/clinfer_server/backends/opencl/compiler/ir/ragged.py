"""Ragged loops: the number of terms or steps is data, and differs from one result to the next."""

from collections.abc import Callable, Iterable

from numpy.typing import DTypeLike

from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Assignment,
    Axes,
    Combiner,
    Tensor,
    Update,
    index_of,
)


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


class RaggedUpdate(Update):
    """Each parallel position takes its own `int32` count of steps, up to `most`. The rest is not written."""

    def __init__(
        self,
        shape: Iterable[Size],
        dtype: DTypeLike,
        *,
        parallel: Iterable[Size],
        most: Size,
        count: Callable[[Shape], Expr],
        step: Callable[[Tensor, Shape, Shape], Assignment],
    ) -> None:
        super().__init__(shape, dtype, start=None, parallel=parallel, serial=[most], step=step)
        self.count = count(index_of(self.parallel))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *super().expressions, self.count
