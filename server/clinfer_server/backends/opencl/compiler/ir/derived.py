"""Derived sizes: open sizes that the host computes from a request's values, such as a crop's offset.

Like any open size, one reaches kernels as an argument, and a comparison with it records a guard. It is
computed from a copy of the request's memory, so a client that rewrites that cannot move an access.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Atom, Guards, Index, Size, Symbol, Values
from clinfer_server.backends.opencl.compiler.ir.interpreter import Interpreter
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Constant,
    Input,
    Join,
    Map,
    Reduce,
    Refusal,
    Tensor,
    Update,
)

MAX_HOST_ELEMENTS = 256
"""The most that an input can have, if the host is to read it."""
_MAX_TERMS = MAX_HOST_ELEMENTS**2

Argument: TypeAlias = Size | Expr


class RequestSymbol(Symbol):
    """Stands for the values of a graph's inputs. Every size derived from them has it among its symbols."""

    def __init__(self, guards: Guards, *, is_pinned: bool) -> None:
        super().__init__(1, guards)
        self.is_pinned = is_pinned
        """Whether derived sizes are literals, so that the kernels are valid only for the example's."""
        self.deciding: set[int] = set()
        """The positions of the inputs that the host reads."""
        self.open: dict[Atom, None] = {}
        """The derived sizes that kernels may take as arguments."""
        self.derived: dict[Hashable, Derived] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(RequestSymbol, is_pinned=self.is_pinned), ({},)


class Count(Symbol):
    """An open size that follows from a request's values in an earlier segment. It may be 0."""

    def __init__(self, example: int, request: RequestSymbol) -> None:
        super().__init__(example, request.guards)
        self.symbols |= {request}
        self._request, request.may_be_zero = request, True

    def __reduce__(self) -> tuple[Any, ...]:
        return Count, (self.example, self._request)


class RequestInput(Input):
    def __init__(self, shape: Iterable[Size], example: Array, request: RequestSymbol, position: int) -> None:
        super().__init__(shape, example)
        self.request, self.position = request, position
        self.is_unused = True
        """Until a node is given it. One that only another branch needs may have any sizes."""


class RequestValues(dict[Atom, int]):
    """The open sizes' values for one request. With a plain dictionary, a derived size has its example's."""

    def __init__(self, inputs: Sequence[Array]) -> None:
        self.inputs = inputs


class Derived(Atom):
    """A function of sizes and of scalar expressions. It may be zero or negative."""

    def __init__(
        self, request: RequestSymbol, function: Callable[..., int], arguments: Sequence[Argument]
    ) -> None:
        self.key = f"d{next(ix.serials):012}"
        self.symbols = frozenset({request})
        self._request, self._function, self._arguments = request, function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, (self._request, self._function, self._arguments)

    @cached_property
    def _example(self) -> int:
        return self._apply(lambda x: x.example, {})

    def evaluate(self, values: Values) -> int:
        if not isinstance(values, RequestValues):
            return self._example
        return self._apply(lambda x: values.inputs[x.position], values)

    def _apply(self, read: Callable[[Any], Array], values: Values) -> int:
        scalar = Interpreter(read, values).scalar
        numbers = (scalar(a) if isinstance(a, Expr) else ix.evaluate(a, values) for a in self._arguments)
        return int(self._function(*numbers))


def derive(function: Callable[..., int], *arguments: Argument, is_open: bool = True) -> Size:
    """`function(*arguments)` as a size, where some argument `depends_on_request`.

    Unless `is_open`, only guards will use it.
    """
    request = next(filter(None, map(_request_of, arguments)))
    key = (function, *arguments)
    if (atom := request.derived.get(key)) is None:
        for tensor in _sources(a for a in arguments if isinstance(a, Expr)):
            _require_on_host(tensor)
        atom = request.derived[key] = Derived(request, function, arguments)
        ix.evaluate(atom.index)  # so that bad values are reported for the node that reads them
    if request.is_pinned:
        return int(atom.index)
    if is_open:
        request.open[atom] = None
    return atom.index


def depends_on_request(*arguments: Argument) -> bool:
    return any(map(_request_of, arguments))


def _request_of(argument: Argument) -> RequestSymbol | None:
    if isinstance(argument, int):
        return None
    if isinstance(argument, Index):
        return next((symbol for symbol in argument.symbols if isinstance(symbol, RequestSymbol)), None)
    tensors = _sources([argument])
    if inputs := [tensor for tensor in tensors if isinstance(tensor, RequestInput)]:
        return inputs[0].request
    parts = ex.walk(argument, *(expr for tensor in tensors for expr in tensor.expressions))
    sizes = [*(a for part in parts for a in part.args if isinstance(a, Index)), *map(_terms, tensors)]
    return next(filter(None, map(_request_of, sizes)), None)


def _sources(expressions: Iterable[Expr]) -> list[Tensor]:
    """Every tensor that the expressions read, directly or through others."""
    found = list(dict.fromkeys(load.tensor for load in ex.loads_in(*expressions)))
    seen = set(found)
    for tensor in found:
        found += (source for source in tensor.sources if source not in seen)
        seen.update(tensor.sources)
    return found


def _terms(tensor: Tensor) -> Size:
    """How many values the interpreter computes for it."""
    if isinstance(tensor, Update):
        return tensor.size + ix.count((*tensor.parallel, *tensor.steps))
    return tensor.size * ix.count(tensor.reduced) if isinstance(tensor, Reduce) else tensor.size


def _require_on_host(tensor: Tensor) -> None:
    """Guard that the tensor is cheap to evaluate for each request."""
    if isinstance(tensor, Constant):
        return
    if not isinstance(tensor, RequestInput | Map | Reduce | Join | Update):
        raise Refusal("a shape or a branch depends on values that are computed on the device")
    is_long = isinstance(tensor, Update) and ix.count(tensor.steps) > MAX_HOST_ELEMENTS
    if is_long or _terms(tensor) > (MAX_HOST_ELEMENTS if isinstance(tensor, Input) else _MAX_TERMS):
        raise Refusal(f"a shape or a branch depends on the values of more than {MAX_HOST_ELEMENTS} elements")
    if isinstance(tensor, RequestInput):
        tensor.decides_plan = True
        tensor.request.deciding.add(tensor.position)


def snapshot(array: Array) -> Array:
    """A copy of an input that is small enough for the host to read; of a larger one, only its shape.

    A client's memory can change at any time, and must not be kept.
    """
    return (
        array.copy()
        if array.size <= MAX_HOST_ELEMENTS
        else np.broadcast_to(np.zeros((), array.dtype), array.shape)
    )
