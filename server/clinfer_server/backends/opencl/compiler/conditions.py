"""Guard checking: whether a compiled schedule is valid for a request's inputs."""

from collections.abc import Sequence
from copy import copy

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import (
    RequestSymbol,
    RequestValues,
    depends_on_request,
)
from clinfer_server.backends.opencl.compiler.ir.index import Guards, Size, Symbol, Values
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor


class Conditions:
    """The inputs' types and shapes, and the guards that lowering recorded."""

    def __init__(
        self, inputs: Sequence[Tensor], dtypes: Sequence[DType], guards: Guards, request: RequestSymbol | None
    ) -> None:
        """Without `request`, derived sizes keep their example's values, as for a kernel that is run alone."""
        self._signature = [(x.rank, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
        self._sizes = [_symbol_or_number(size) for x in inputs for size in x.shape]
        self._guards = dict(guards)
        self._reads_values = bool(request and request.derived)
        self.has_open_shapes = any(isinstance(size, Symbol) for size in self._sizes)
        self.deciding = sorted(request.deciding) if request else []
        """The positions of the inputs whose values decide a shape or a branch."""
        self.derived = [atom.index for atom in request.open] if request else []
        """The open sizes that are derived from those values."""

    def fails_on_values(self, inputs: Sequence[Array]) -> bool:
        """For inputs that do not match: whether their values are at fault, and not their shapes."""
        on_shapes = copy(self)
        on_shapes._guards = {
            size: sign for size, sign in self._guards.items() if not depends_on_request(size)
        }
        on_shapes.derived = []
        return on_shapes.match(inputs) is not None

    def match(self, inputs: Sequence[Array]) -> Values | None:
        """The values of the open sizes, if the conditions hold for these inputs."""
        if [(array.ndim, array.dtype) for array in inputs] != self._signature:
            return None
        values: Values = RequestValues(inputs) if self._reads_values else {}
        for size, given in zip(self._sizes, (n for array in inputs for n in array.shape), strict=True):
            if given != (size if isinstance(size, int) else values.setdefault(size, max(given, 1))):
                return None
        try:
            # In the order of recording, since a size may be defined only where earlier guards hold.
            if any((ix.evaluate(size, values) < 0) != negative for size, negative in self._guards.items()):
                return None
            for derived in self.derived:
                ix.evaluate(derived, values)
        except (ValueError, ArithmeticError):  # lowering the request will tell which node rejects its values
            return None
        return values


def _symbol_or_number(size: Size) -> Symbol | int:
    symbols = (atom for monomial in ix.terms(size) for atom in monomial if isinstance(atom, Symbol))
    return next(symbols, None) or ix.evaluate(size)
