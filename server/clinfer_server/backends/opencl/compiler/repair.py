"""Other sizes for inputs that an operator rejected, found by solving the comparisons that it made."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Guards, Index, Symbol
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor

_LAST_GUARDS = 4
"""Broadcasting compares the two sizes, and then each with 1."""
_LARGEST_SIZE = 1 << 16


def repair(inputs: Mapping[str, Tensor], guards: Guards) -> dict[tuple[str, int], int]:
    """A change to one open size, by which two sizes that were last found to differ are equal."""
    symbols = {
        (name, axis): symbol
        for name, x in inputs.items()
        for axis, size in enumerate(x.shape)
        if isinstance(size, Index)
        for symbol in size.symbols
    }
    last = [size for size, is_negative in list(guards.items())[-_LAST_GUARDS:] if not is_negative]
    solutions = (each for size in last for each in _solutions(size, set(symbols.values())))
    # A size of 1 broadcasts, which is seldom what was meant.
    changed, value = min(solutions, key=lambda solution: solution[1] == 1, default=(None, 0))
    return {place: value for place, symbol in symbols.items() if symbol is changed}


def _solutions(size: Index, symbols: set[Symbol]) -> Iterator[tuple[Symbol, int]]:
    """`ix.same` guards `difference**2 - 1`, whose least value is -1. Later inputs and axes give way first."""
    every: Any = np.arange(1, _LARGEST_SIZE + 1, dtype=np.float64)
    for symbol in sorted(size.symbols & symbols, reverse=True):
        with suppress(TypeError, ValueError), np.errstate(all="ignore"):  # an atom that takes no array
            values = np.asarray(ix.evaluate(size, {symbol: every}))
            if values.min() == -1:
                yield symbol, int(np.flatnonzero(values == -1)[-1]) + 1
