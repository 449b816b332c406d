"""Other sizes for inputs that an operator rejected, found by solving the comparisons that it made."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Guards, Index, Symbol
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor

_LAST_GUARDS = 4
"""Broadcasting compares the two sizes, and then each with 1."""
_LARGEST_SIZE = 1 << 16


def repair(inputs: Mapping[str, Tensor], guards: Guards) -> dict[tuple[str, int], int]:
    """A change to one open size, by which two sizes that were last found to differ are equal.

    Failing that, one by which the size that was last found too small is large enough.
    """
    symbols = {
        (name, axis): symbol
        for name, x in inputs.items()
        for axis, size in enumerate(x.shape)
        if isinstance(size, Index)
        for symbol in size.symbols
    }
    last, own = list(guards.items())[-_LAST_GUARDS:], set(symbols.values())
    equal = (each for size, is_negative in last if not is_negative for each in _solutions(size, own))
    enough = (each for size, is_negative in last[-1:] for each in _reversals(size, is_negative, own))
    # A size of 1 broadcasts, which is seldom what was meant.
    changed, value = min((*equal, *enough), key=lambda solution: solution[1] == 1, default=(None, 0))
    return {place: value for place, symbol in symbols.items() if symbol is changed}


def _solutions(size: Index, symbols: set[Symbol]) -> Iterator[tuple[Symbol, int]]:
    """`ix.same` guards `difference**2 - 1`, whose least value is -1."""
    for symbol, values in _tabulated(size, symbols):
        if values.min() == -1:
            yield symbol, int(np.flatnonzero(values == -1)[-1]) + 1


def _reversals(size: Index, is_negative: bool, symbols: set[Symbol]) -> Iterator[tuple[Symbol, int]]:
    """The least value from which on a symbol gives the size the other sign."""
    for symbol, values in _tabulated(size, symbols):
        if (holds := (values < 0) == is_negative).any() and not holds[-1]:
            yield symbol, int(np.flatnonzero(holds)[-1]) + 2


def _tabulated(size: Index, symbols: set[Symbol]) -> Iterator[tuple[Symbol, Array]]:
    """The size as each of its symbols counts up from 1. Later inputs and axes give way first."""
    every: Any = np.arange(1, _LARGEST_SIZE + 1, dtype=np.float64)
    for symbol in sorted(size.symbols & symbols, reverse=True):
        with suppress(TypeError, ValueError), np.errstate(all="ignore"):  # an atom that takes no array
            yield symbol, np.broadcast_to(ix.evaluate(size, {symbol: every}), every.shape)
