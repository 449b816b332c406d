"""Guard checking: whether a compiled schedule is valid for a request's inputs."""

from collections.abc import Sequence
from contextlib import suppress

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import (
    Count,
    RequestInput,
    RequestSymbol,
    RequestValues,
    depends_on_request,
)
from clinfer_server.backends.opencl.compiler.ir.index import Guards, Size, Symbol, Values
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor
from clinfer_server.backends.opencl.compiler.size_function import SizeFunction, SizeFunctionWriter

_INVALID = ValueError, ArithmeticError
"""What a derived size raises for bad values. Lowering the request will tell which node rejects them."""


class Conditions:
    """The inputs' types and shapes, and the guards that lowering recorded."""

    def __init__(
        self, inputs: Sequence[Tensor], dtypes: Sequence[DType], guards: Guards, request: RequestSymbol | None
    ) -> None:
        """Without `request`, derived sizes keep their example's values, as for a kernel that is run alone."""
        self._signature = [(x.rank, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
        self.shapes = tuple(tuple(map(_symbol_or_number, x.shape)) for x in inputs)
        self._failure = _guard_function(guards)
        self._reads_values = bool(request and request.derived)
        self.has_open_shapes = any(isinstance(size, Symbol) for shape in self.shapes for size in shape)
        unused = [self.has_open_shapes and isinstance(x, RequestInput) and x.is_unused for x in inputs]
        self._checked = [() if skips else shape for shape, skips in zip(self.shapes, unused, strict=True)]
        self.deciding = sorted(request.deciding) if request else []
        """The positions of the inputs whose values decide a shape or a branch."""
        self.derived = [atom.index for atom in request.open] if request else []
        """The open sizes that are derived from those values."""

    def match(self, inputs: Sequence[Array]) -> Values | None:
        """The values of the open sizes, if the conditions hold for these inputs."""
        if (values := self._open_sizes(inputs)) is None:
            return None
        with suppress(*_INVALID):
            if self._failure(values) is None:
                for derived in self.derived:
                    ix.evaluate(derived, values)
                return values
        return None

    def fails_on_values(self, inputs: Sequence[Array]) -> bool:
        """Whether the inputs' values are valid but call for other kernels, as another branch does."""
        if (values := self._open_sizes(inputs)) is not None:
            with suppress(*_INVALID):
                return bool(self._failure(values))
        return False

    def _open_sizes(self, inputs: Sequence[Array]) -> Values | None:
        if [(array.ndim, array.dtype) for array in inputs] != self._signature:
            return None
        values: Values = RequestValues(inputs) if self._reads_values else {}
        for shape, array in zip(self._checked, inputs):  # noqa: B905 (strict is slow)
            for size, given in zip(shape, array.shape):  # noqa: B905
                if given != (
                    size if isinstance(size, int) else values.setdefault(size, given or _least(size))
                ):
                    return None
        return values


def _least(size: Symbol) -> int:
    return 0 if isinstance(size, Count) else 1


def _guard_function(guards: Guards) -> SizeFunction:
    """It gives None if the guards hold, or else whether the first that fails is on the inputs' values.

    They keep the order of recording, since a size may be defined only where earlier guards hold.
    """
    writer = SizeFunctionWriter()
    for size, is_negative in guards.items():
        constant = ix.terms(size).get((), 0)
        fails = f"{writer.size(size - constant)} {'>=' if is_negative else '<'} {-constant}"
        writer.line(f"if {fails}: return {depends_on_request(size)}")
    return writer.finish("None")


def _symbol_or_number(size: Size) -> Symbol | int:
    symbols = (atom for monomial in ix.terms(size) for atom in monomial if isinstance(atom, Symbol))
    return next(symbols, None) or ix.evaluate(size)
