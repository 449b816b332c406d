"""The values that decide a shape or a branch, worked out while the plan is made.

Operators are not implemented a second time for this: their element expressions are folded.
"""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Size
from clinfer_server.backends.opencl.ir.tensor import (
    Constant,
    Input,
    Join,
    Map,
    Reduce,
    Refusal,
    Tensor,
    Update,
)

MAX_ELEMENTS = 256

Given: TypeAlias = Tensor | Sequence[Any] | float
"""An argument that is an attribute in some opsets and an input in others."""

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def sizes(given: Given) -> list[Size]:
    """Integers, which stay open if they come from open sizes."""
    return [_as_size(e) if isinstance(e, Expr) else int(e) for e in _elements(given)]


def shape(given: Given) -> list[Size]:
    found = sizes(given)
    if any(size < 0 for size in found):
        raise ValueError(f"{[ix.evaluate(size) for size in found]} is not a shape")
    return found


def ints(given: Given) -> list[int]:
    return [int(size) for size in sizes(given)]


def floats(given: Given) -> list[float]:
    """Real numbers. If they come from open sizes, the plan holds for the example's sizes alone."""
    return [float(ex.rewrite(e, sizes=int).value if isinstance(e, Expr) else e) for e in _elements(given)]


def whole(x: Tensor) -> Size | None:
    """A number of any type as a size, if it is whole in every request: exporters cast sizes to float."""
    (value,) = _elements(x)
    if not isinstance(value, Expr) or value.op == "literal":
        number = value.value if isinstance(value, Expr) else value
        return int(number) if float(number).is_integer() else None
    if x.dtype.kind != "f":
        return _as_size(value)
    while value.op == "cast" and value.dtype.itemsize >= 4:
        value = value.args[0]
    return ex.as_index(value) if value.op == "size" else None


def reals(given: Given) -> list[Expr]:
    """Real numbers, which stay open if they come from open sizes."""
    return [
        ex.cast(e, ex.FLOAT32) if isinstance(e, Expr) else ex.literal(e, ex.FLOAT32) for e in _elements(given)
    ]


def can_fold(x: Tensor) -> bool:
    """Whether it is small enough, whatever the request, for a shape or a branch to depend on its values."""
    return isinstance(x.size, int) and x.size <= MAX_ELEMENTS


def _is_size(expr: Expr) -> bool:
    return expr.op in ("size", "literal") or (expr.op == "cast" and expr.args[0].op == "size")


def _as_size(expr: Expr) -> Size:
    return ex.as_index(expr.args[0] if expr.op == "cast" and _is_size(expr) else expr)


def _elements(given: Given) -> list[Any]:
    if isinstance(given, Constant):
        return list(given.make().reshape(-1))
    if not isinstance(given, Tensor):
        return list(given) if isinstance(given, Sequence) else [given]
    fold = _Folder()
    return [fold(given[index]) for index in _positions(given.shape)]


def _positions(shape: Sequence[Size]) -> list[tuple[int, ...]]:
    if ix.evaluate(ix.product(shape)) > MAX_ELEMENTS:
        raise Refusal(f"a shape or a branch depends on the values of more than {MAX_ELEMENTS} elements")
    return list(itertools.product(*(range(int(size)) for size in shape)))


class _Folder(ex.Rewriter):
    """Leaves literals, sizes, and expressions of sizes."""

    def __init__(self, written: dict[Update, dict[tuple[int, ...], Expr]] | None = None) -> None:
        super().__init__()
        self._written = written or {}

    def replace(self, expr: Expr) -> Expr:
        if expr.op == "load":
            return self._element(expr.tensor, [int(i) for i in expr.index])
        if expr.op == "literal":
            return expr
        if expr.dtype == ex.BOOL:
            return ex.literal(ex.as_index(ex.cast(expr, ex.INT32)) > 0, ex.BOOL)
        if expr.op == "checked":
            return ex.checked(ex.rewrite(expr.args[0], sizes=int), expr.args[1])
        return self._as_polynomial(expr) if expr.dtype in (ex.INT32, ex.INT64) else expr

    @staticmethod
    def _as_polynomial(expr: Expr) -> Expr:
        """Integer arithmetic on sizes stays in the index algebra, where equal sizes look equal."""
        if not all(isinstance(a, Expr) and _is_size(a) for a in expr.args):
            return expr
        parts = [_as_size(arg) for arg in expr.args]
        if expr.op == "cast":
            size = parts[0]
        elif expr.op in _ARITHMETIC:
            size = _ARITHMETIC[expr.op](*parts)
        elif expr.op == "div" and parts[0] >= 0 and parts[1] > 0:
            size = parts[0] // parts[1]
        else:
            return expr
        return ex.number(size, expr.dtype)

    def _element(self, tensor: Tensor, index: list[int]) -> Expr:
        if isinstance(tensor, Input):
            _positions(tensor.shape)
            tensor.decides_plan = True
            return ex.literal(np.asarray(tensor.example)[tuple(index)], tensor.dtype)
        if isinstance(tensor, Constant):
            return tensor[index]
        if isinstance(tensor, Map):
            return self(tensor.at(index))
        if isinstance(tensor, Reduce):
            steps = _positions([axis.extent for axis in tensor.reduced])
            terms = (
                ex.substitute(tensor.at(index), dict(zip(tensor.reduced, s, strict=True))) for s in steps
            )
            return self(reduce(tensor.combiner.combine, terms))
        if isinstance(tensor, Join):
            for part in tensor.parts:
                assert part.home
                own = [i - ix.evaluate(offset) for i, offset in zip(index, part.home.offsets, strict=True)]
                if all(0 <= i < int(size) for i, size in zip(own, part.shape, strict=True)):
                    return self(part.at(own))
        if isinstance(tensor, Update):
            if tensor not in self._written:
                self._replay(tensor)
            if tuple(index) in self._written[tensor]:
                return self._written[tensor][tuple(index)]
            return self(tensor.start.at(index)) if tensor.start else ex.literal(0, tensor.dtype)
        raise Refusal("a shape or a branch depends on values that are computed on the device")

    def _replay(self, update: Update) -> None:
        written = self._written[update] = {}
        loops = (*update.parallel, *update.steps)
        for counters in _positions([loop.extent for loop in loops]):
            # What was read from the tensor at one step may have changed by the next.
            fold, at = _Folder(self._written), ex.Substituter(dict(zip(loops, counters, strict=True)))
            if fold(at(update.step.condition)) is ex.TRUE:
                place = tuple(int(fold.size(at.size(i))) for i in update.step.index)
                written[place] = fold(at(update.step.value))
