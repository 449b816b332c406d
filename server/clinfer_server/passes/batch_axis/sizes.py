"""Symbolic sizes as monomials, which is enough to follow an axis through a Reshape."""

import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from clinfer.errors import Error

_MOST_FACTORS = 32
_serials = itertools.count()


class UnprovedError(Error):
    """Why rows may not be independent."""


class SizeSymbol(NamedTuple):
    name: str
    is_count: bool
    """Whether it is known to be a whole number, and not negative."""


@dataclass(frozen=True)
class Monomial:
    coefficient: int
    symbols: tuple[SizeSymbol, ...]
    """Sorted, and never empty."""

    def __mul__(self, other: "Size") -> "Size":
        coefficient, symbols = factors(other)
        return _monomial(self.coefficient * coefficient, (*self.symbols, *symbols))

    __rmul__ = __mul__


Size: TypeAlias = int | Monomial
"""Equal sizes have equal values. Unequal ones may or may not."""

_ROWS = SizeSymbol("rows", True)
ROWS = Monomial(1, (_ROWS,))
"""The number of rows in a run. No other symbol depends on it, or on any row's values."""


def fresh(*, is_count: bool = True) -> Monomial:
    return Monomial(1, (SizeSymbol(str(next(_serials)), is_count),))


def derived(*expression: object, is_count: bool = True) -> Monomial:
    """An opaque symbol for an expression's value. Equal expressions give the same symbol."""
    if any(isinstance(part, Monomial) and has_rows(part) for part in expression):
        raise UnprovedError("computes with the size of the batch")
    return Monomial(1, (SizeSymbol(hashlib.sha256(repr(expression).encode()).hexdigest(), is_count),))


def has_rows(size: Size) -> bool:
    return isinstance(size, Monomial) and _ROWS in size.symbols


def has_rows_twice(size: Size) -> bool:
    return factors(size)[1].count(_ROWS) > 1


def is_count(size: Size) -> bool:
    coefficient, symbols = factors(size)
    return coefficient >= 0 and all(symbol.is_count for symbol in symbols)


def as_count(value: Size) -> Size:
    """A value that an operator uses as a size. It is a count, or else the run fails."""
    return value if is_count(value) else derived("count", value)


def quotient(a: Size, b: Size) -> Size | None:
    """None unless `b` is known to divide `a`."""
    (top, above), (bottom, below) = factors(a), factors(b)
    if not bottom or top % bottom or Counter(below) - Counter(above):
        return None
    return _monomial(top // bottom, tuple((Counter(above) - Counter(below)).elements()))


def plus(a: Size, b: Size) -> Size:
    (first, symbols), (second, others) = factors(a), factors(b)
    if symbols == others or not first or not second:
        return _monomial(first + second, symbols or others)
    return derived("sum", *sorted((a, b), key=repr), is_count=is_count(a) and is_count(b))


def at_most(size: Size, limit: Size) -> Size:
    if isinstance(size, int) and isinstance(limit, int):
        return min(size, limit)
    if size == limit:
        return size
    # The name records the open size, so that `broadcast` can reduce (n, min(n, limit)) to n.
    open_size, bound = (limit, size) if isinstance(size, int) else (size, limit)
    name = f"{_at_most_prefix(open_size)}{derived(bound).symbols[0].name}"
    return Monomial(1, (SizeSymbol(name, True),))


def broadcast(a: Size, b: Size) -> Size:
    """The size that two axes broadcast to, given that they are compatible."""
    for size, other in ((a, b), (b, a)):
        if other in (1, size) or (isinstance(size, int) and size != 1):
            return size
    for size, other in ((a, b), (b, a)):
        _, symbols = factors(other)
        if (
            len(symbols) == 1
            and other == Monomial(1, symbols)
            and symbols[0].name.startswith(_at_most_prefix(size))
        ):
            return size
    return derived("broadcast", *sorted((a, b), key=repr))


def _at_most_prefix(size: Size) -> str:
    return f"{derived(size).symbols[0].name} at most "


def factors(size: Size) -> tuple[int, tuple[SizeSymbol, ...]]:
    return (size, ()) if isinstance(size, int) else (size.coefficient, size.symbols)


def _monomial(coefficient: int, symbols: tuple[SizeSymbol, ...]) -> Size:
    if len(symbols) > _MOST_FACTORS or abs(coefficient) >= 2**63:
        raise UnprovedError("has a size that is too large to follow")
    return Monomial(coefficient, tuple(sorted(symbols))) if coefficient and symbols else coefficient
