"""Sizes as formulas of a request's shapes, and the guards on them. The host evaluates both for each shape."""

import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from clinfer_server.passes.batch_axis.sizes import (
    ROWS,
    Monomial,
    Size,
    SizeSymbol,
    UnprovedError,
    derived,
    factors,
    has_rows,
    quotient,
)

Number = int | float


class _Formula(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Size, ...]


class Formulas:
    """Translates the batch proof's symbols into symbols that have a formula.

    A size varies if it may differ between the requests of a batch. A symbol that is used before it is
    defined does not, so a rule must define each size that does.
    """

    def __init__(self, given: Iterable[Size], lengths: Collection[Size]) -> None:
        """`given` has the inputs' open sizes. Those in `lengths` all stand for the first of them."""
        length = next(iter(lengths))
        self._known = {_symbol(size) for size in (*given, ROWS)}
        """The symbols that the host can work out from a request's shapes."""
        self._meanings: dict[SizeSymbol, Size] = {symbol: Monomial(1, (symbol,)) for symbol in self._known}
        self._meanings.update((_symbol(size), length) for size in lengths)
        self._resolved: dict[Size, Size] = {}
        self._formulas: dict[SizeSymbol, _Formula] = {}
        self._varying = {_symbol(length)}
        self._required: dict[Hashable, Size] = {}
        """The guards: comparisons that must hold for each request."""
        self.uniform: dict[Size, None] = {}
        """Sizes that the requests of a batch must agree on."""

    def resolve(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._resolved:
            parts = (self._meanings.setdefault(symbol, Monomial(1, (symbol,))) for symbol in size.symbols)
            self._resolved[size] = size.coefficient * math.prod(parts)
        return self._resolved[size]

    def is_undefined(self, size: Size) -> bool:
        coefficient, symbols = factors(size)
        return coefficient == len(symbols) == 1 and symbols[0] not in self._meanings

    def define(self, size: Size, meaning: Size) -> None:
        """Say what a size of the batch proof is. If it has a meaning already, the two must agree."""
        if self.is_undefined(size):
            self._meanings[_symbol(size)] = meaning
        elif self.varies(known := self.resolve(size)) or self.varies(meaning):
            self.require(operator.eq, known, meaning)

    def varies(self, size: Size) -> bool:
        return not self._varying.isdisjoint(factors(size)[1])

    def varying_part(self, size: Size) -> Size:
        symbols = tuple(symbol for symbol in factors(size)[1] if symbol in self._varying)
        return Monomial(1, symbols) if symbols else 1

    def apply(self, function: Callable[..., Any], *operands: Size) -> Size:
        """A size for the function's result. Equal calls give equal sizes. The rows count as one."""
        operands = tuple(quotient(size, ROWS) or size for size in operands)
        if all(isinstance(size, int) for size in operands):
            with np.errstate(all="ignore"):
                if isinstance(result := function(*operands), int):
                    return int(result)
        size = derived(function, *operands)
        if all(map(self.is_known, operands)):
            self._formulas[_symbol(size)] = _Formula(function, operands)
            self._known.add(_symbol(size))
        if any(map(self.varies, operands)):
            self._varying.add(_symbol(size))
        return size

    def plus(self, size: Size, more: Size) -> Size:
        return size if more == 0 else more if size == 0 else self.apply(operator.add, size, more)

    def divided(self, size: Size, divisor: Size) -> Size:
        """Rounded down."""
        return quotient(size, divisor) or self.apply(operator.floordiv, size, divisor)

    def require(self, comparison: Callable[[Any, Any], Any], a: Size, b: Size) -> None:
        if (comparison, a, b) in self._required or (a == b and comparison(0, 0)):
            return
        depends_on_rows = has_rows(a) != has_rows(b) and b != 0
        if depends_on_rows or (guard := self.apply(comparison, a, b)) == 0:
            raise UnprovedError("has sizes that do not fit each other")
        self.check_known(guard)
        self._required[comparison, a, b] = guard

    def made_uniform(self, size: Size) -> Size:
        """The same size, which no longer varies: only requests that agree on it may share a batch."""
        if not self.varies(size):
            return size
        self.check_known(size)
        self.uniform[size] = None
        same = self.apply(int, size)
        self._varying.remove(_symbol(same))
        return same

    def check_known(self, size: Size) -> None:
        if not self.is_known(size):
            raise UnprovedError("depends on a size that does not follow from the inputs' shapes")

    def evaluate(self, sizes: Iterable[Size], given: Mapping[Size, int]) -> dict[Size, Number] | None:
        """The values of `sizes`, for these values of the inputs' open sizes. None if a guard fails."""
        numbers: dict[SizeSymbol, Number] = {_symbol(size): n for size, n in {**given, ROWS: 1}.items()}

        def value(size: Size) -> Number:
            coefficient, symbols = factors(size)
            if coefficient == len(symbols) == 1:  # A product would drop a rounded float's error.
                return numbers[symbols[0]]
            return coefficient * math.prod(numbers[symbol] for symbol in symbols)

        try:
            with np.errstate(all="raise"):
                for symbol, (function, operands) in self._formulas.items():
                    numbers[symbol] = function(*map(value, operands))
        except (ArithmeticError, TypeError, ValueError):
            return None
        return {size: value(size) for size in sizes} if all(map(value, self._required.values())) else None

    def is_known(self, size: Size) -> bool:
        return self._known.issuperset(factors(size)[1])


def _symbol(size: Size) -> SizeSymbol:
    (symbol,) = factors(size)[1]
    return symbol
