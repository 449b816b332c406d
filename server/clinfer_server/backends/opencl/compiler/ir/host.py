"""Partial evaluation on the host of the tensors that decide a shape or a branch, which turns them into sizes.

Operators are not implemented a second time for this: their element expressions are folded. What remains of
a request's values becomes a derived size.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS, depends_on_request, derive
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Constant,
    Join,
    Map,
    Reduce,
    Refusal,
    Tensor,
    Update,
)

InputOrAttribute: TypeAlias = Tensor | Sequence[Any] | float
"""An argument that is an attribute in some opsets and an input in others."""

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def sizes(given: InputOrAttribute) -> list[Size]:
    """Integers, which stay open if they come from open sizes or from a request's values."""
    return [size_of(e) if isinstance(e, Expr) else int(e) for e in _elements(given)]


def shape(given: InputOrAttribute) -> list[Size]:
    found = sizes(given)
    if any(size < 0 for size in found):
        raise ValueError(f"{[ix.evaluate(size) for size in found]} is not a shape")
    return found


def ints(given: InputOrAttribute) -> list[int]:
    """Integers that the kernels are specialised on, with a guard for each."""
    return [int(size_of(e, is_open=False) if isinstance(e, Expr) else e) for e in _elements(given)]


def scalar(x: Tensor) -> Expr:
    """A tensor's one value, for `as_size`, `specialised` or `derive`."""
    (value,) = _elements(x)
    return value if isinstance(value, Expr) else ex.literal(value, x.dtype)


def specialised(value: Expr) -> float:
    """The example's value, with a guard on each open size that it comes from."""
    return float(ex.rewrite(value, sizes=int).value)


def as_size(value: Expr) -> Size | None:
    """A number of any type as a size, if it is whole in every request: exporters cast sizes to float."""
    if value.op == "literal":
        return int(value.value) if float(value.value).is_integer() else None
    if value.dtype.kind != "f":
        return size_of(value)
    while value.op == "cast" and value.dtype.itemsize >= 4:
        value = value.args[0]
    return ex.as_index(value) if value.op == "size" else None


def reals(given: InputOrAttribute) -> list[Expr]:
    """Real numbers, which stay open. One from a request's values reaches kernels as a size, by its bits."""
    found = [
        ex.cast(e, ex.FLOAT32) if isinstance(e, Expr) else ex.literal(e, ex.FLOAT32) for e in _elements(given)
    ]
    return [
        ex.bits(ex.number(size_of(ex.bits(x, ex.INT32))), ex.FLOAT32) if depends_on_request(x) else x
        for x in found
    ]


def size_of(value: Expr, *, is_open: bool = True) -> Size:
    """A folded integer as a size."""
    if _is_size(value) or not depends_on_request(value):
        return _unwrap_size(value)
    return derive(int, value, is_open=is_open)


def derive_each(function: Callable[..., Sequence[Size]], *arguments: Size) -> list[Size]:
    """`function(*arguments)` as sizes.

    If an argument depends on a request's values, the function is called again for each request, so its
    branches record no guards.
    """
    if not depends_on_request(*arguments):
        return list(function(*arguments))
    count = len(function(*map(ix.evaluate, arguments)))
    return [derive(partial(_result, function, number), *arguments) for number in range(count)]


def assume(condition: Expr) -> bool:
    """Whether the condition holds for the example. If so it is guarded; if not, kernels must take either."""
    if condition.op == "literal" or not depends_on_request(condition):
        return condition is ex.TRUE
    holds = size_of(condition, is_open=False)
    return ix.evaluate(holds) > 0 and holds > 0


def can_fold(x: Tensor) -> bool:
    """Whether it is small enough, whatever the request, for a shape or a branch to depend on its values."""
    return isinstance(x.size, int) and x.size <= MAX_HOST_ELEMENTS


def _result(function: Callable[..., Sequence[Size]], number: int, *arguments: int) -> int:
    return int(function(*arguments)[number])


def _is_size(expr: Expr) -> bool:
    return expr.op in ("size", "literal") or (expr.op == "cast" and expr.args[0].op == "size")


def _unwrap_size(expr: Expr) -> Size:
    return ex.as_index(expr.args[0] if expr.op == "cast" and _is_size(expr) else expr)


def _elements(given: InputOrAttribute) -> list[Any]:
    if isinstance(given, Constant):
        return list(given.make().reshape(-1))
    if not isinstance(given, Tensor):
        return list(given) if isinstance(given, Sequence) else [given]
    fold = _Folder()
    return [fold(given[index]) for index in _positions(given.shape)]


def _positions(shape: Sequence[Size]) -> list[tuple[int, ...]]:
    if ix.product(shape) > MAX_HOST_ELEMENTS:
        raise Refusal(f"a shape or a branch depends on the values of more than {MAX_HOST_ELEMENTS} elements")
    return list(itertools.product(*(range(int(size)) for size in shape)))


def _has_fixed_parts(tensor: Tensor) -> bool:
    """Whether one element can be followed to its definition, whatever the request's values."""
    if isinstance(tensor, Join):
        return not depends_on_request(*(part.size for part in tensor.parts))
    return isinstance(tensor, Map)


class _Folder(ex.Rewriter):
    """Leaves literals, sizes, loads that depend on a request's values, and expressions of these."""

    def __init__(self, written: dict[Update, dict[tuple[int, ...], Expr]] | None = None) -> None:
        super().__init__()
        self._written = written or {}

    def replace(self, expr: Expr) -> Expr:
        if expr.op == "load":
            has_fixed_index = expr.mask is ex.TRUE and not depends_on_request(*map(ex.number, expr.index))
            is_traced = _has_fixed_parts(expr.tensor) or not depends_on_request(expr)
            if not (has_fixed_index and is_traced):
                return expr
            return self._element(expr.tensor, [int(i) for i in expr.index])
        if expr.op == "literal" or (
            (expr.dtype == ex.BOOL or expr.op == "checked") and depends_on_request(expr)
        ):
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
        parts = [_unwrap_size(arg) for arg in expr.args]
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
                assert part.alias
                own = [i - ix.evaluate(offset) for i, offset in zip(index, part.alias.offsets, strict=True)]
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
