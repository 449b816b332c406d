"""A NumPy interpreter for the IR, which evaluates the small tensors behind a request's derived sizes."""

from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Atom, Size, Values, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Constant,
    Input,
    Join,
    Map,
    Reduce,
    Tensor,
    Update,
)

_Known = dict[Expr | Variable, Any]
"""The value of each loop counter, and of each expression that has been evaluated for them."""


class Interpreter:
    """Each loop counter is an array along an axis of its own, so one pass gives a whole tensor."""

    def __init__(self, read: Callable[[Input], Array], values: Values) -> None:
        self._read, self._values = read, values
        self._tensors: dict[Tensor, Array] = {}

    def scalar(self, expr: Expr) -> Any:
        """The value of an expression that has no variables, as a Python number."""
        with np.errstate(all="ignore"):
            return self._value(expr, {}).item()

    def _value(self, expr: Expr, known: _Known) -> Any:
        if expr.op == "literal":
            return expr.value
        if (value := known.get(expr)) is None:
            value = known[expr] = np.asarray(self._compute(expr, known)).astype(expr.dtype, copy=False)
        return value

    def _compute(self, expr: Expr, known: _Known) -> Any:
        if expr.op == "load":
            source = self._tensor(expr.tensor)
            address = ix.flatten([self._size(i, known) for i in expr.index], source.shape)
            found = source.take(np.asarray(address), mode="clip")
            return found if expr.mask is ex.TRUE else np.where(self._value(expr.mask, known), found, 0)
        args = [self._value(a, known) if isinstance(a, Expr) else self._size(a, known) for a in expr.args]
        if expr.op == "bits":
            return args[0].view(expr.dtype)
        fold = _STRUCTURAL.get(expr.op) or ex.OPERATIONS[expr.op].fold
        return (np.vectorize(fold) if isinstance(fold, BuiltinFunctionType) else fold)(*args)

    def _size(self, size: Size, known: _Known) -> Any:
        if isinstance(size, int) or size.on_host:
            return ix.evaluate(size, self._values)
        return sum(ix.product(self._atom(atom, known) for atom in m) * c for m, c in size.terms.items())

    def _atom(self, atom: Atom, known: _Known) -> Any:
        if atom.on_host:
            return ix.evaluate(atom.index, self._values)
        if isinstance(atom, ix.Quotient):
            return self._size(atom.numerator, known) // self._size(atom.divisor, known)
        if isinstance(atom, ex.Element):
            return self._value(atom.expr, known).astype(np.int64)
        assert isinstance(atom, Variable)
        return known[atom]

    def _shape(self, sizes: Sequence[Size]) -> list[int]:
        return [ix.evaluate(size, self._values) for size in sizes]

    def _counters(self, loops: Axes) -> _Known:
        shape = self._shape([loop.extent for loop in loops])
        return dict(zip(loops, np.indices(shape, sparse=True), strict=True))

    def _over(self, loops: Axes, expr: Expr) -> Array:
        result = np.empty(self._shape([loop.extent for loop in loops]), expr.dtype)
        result[...] = self._value(expr, self._counters(loops))
        return result

    def _tensor(self, tensor: Tensor) -> Array:
        if (array := self._tensors.get(tensor)) is None:
            array = self._tensors[tensor] = self._make(tensor)
        return array

    def _make(self, tensor: Tensor) -> Array:
        if isinstance(tensor, Input):
            return self._read(tensor)
        if isinstance(tensor, Constant):
            return tensor.make()
        if isinstance(tensor, Map):
            return self._over(tensor.axes, tensor.expr)
        if isinstance(tensor, Reduce):
            return self._reduced(tensor)
        result = np.zeros(self._shape(tensor.shape), ex.working_type(tensor.dtype))
        if isinstance(tensor, Join):
            for part in tensor.parts:
                assert part.alias
                ranges = zip(self._shape(part.alias.offsets), self._shape(part.shape), strict=True)
                result[tuple(slice(start, start + size) for start, size in ranges)] = self._tensor(part)
            return result
        assert isinstance(tensor, Update)
        return self._updated(tensor, result)

    def _reduced(self, tensor: Reduce) -> Array:
        terms = self._over((*tensor.reduced, *tensor.axes), tensor.expr)
        terms = terms.reshape(-1, *terms.shape[len(tensor.reduced) :])
        left, right = (Expr("named", terms.dtype, name) for name in ("left", "right"))
        pair = tensor.combiner.combine(left, right)
        if pair.op in ("add", "mul"):
            ufunc: Any = ex.OPERATIONS[pair.op].fold
            return np.asarray(ufunc.reduce(terms, dtype=terms.dtype))
        while (count := len(terms)) > 1:
            pairs = self._value(pair, {left: terms[: count - 1 : 2], right: terms[1::2]})
            terms = np.concatenate([pairs, terms[count - count % 2 :]])
        return terms[0, ...]

    def _updated(self, tensor: Update, result: Array) -> Array:
        if tensor.start:
            result[...] = self._tensor(tensor.start)
        self._tensors[tensor] = result  # a step may read what earlier ones wrote
        step, parallel = tensor.step, self._counters(tensor.parallel)
        for counters in np.ndindex(*self._shape([loop.extent for loop in tensor.steps])):
            known = parallel | dict(zip(tensor.steps, counters, strict=True))
            address = ix.flatten([self._size(i, known) for i in step.index], result.shape)
            parts = np.asarray(address), self._value(step.value, known), self._value(step.condition, known)
            places, new, wanted = np.broadcast_arrays(*parts)
            (np.maximum.at if step.is_atomic_max else np.put)(result.reshape(-1), places[wanted], new[wanted])
        return result


def _checked(index: Array, limit: int) -> Array:
    if (outside := (index < 0) | (index >= limit)).any():
        raise ValueError(f"index {index[outside][0]} is out of range for a size of {limit}")
    return index


def _chosen(position: Any, *options: Any) -> Any:
    return np.select([np.equal(position, number) for number in range(len(options))], options, options[-1])


_STRUCTURAL: Mapping[str, Callable[..., Any]] = {
    "size": lambda size: size,
    "cast": lambda x: x,
    "to_half": lambda x: x.astype(np.float16),
    "within": lambda position, limit: (position >= 0) & (position < limit),
    "where": lambda condition, a, b: np.where(condition, a, b),
    "choose": _chosen,
    "checked": _checked,
}
