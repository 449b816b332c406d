"""Sizes as products of symbols, which is what it takes to follow an axis through a Reshape."""

import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

_MOST_FACTORS = 32
_serials = itertools.count()


class UnprovedError(Exception):
    """Why rows may not be independent."""


class Symbol(NamedTuple):
    name: str
    is_count: bool
    """Whether it is known to be a whole number, and not negative."""


@dataclass(frozen=True)
class Product:
    coefficient: int
    symbols: tuple[Symbol, ...]
    """Sorted, and never empty."""

    def __mul__(self, other: "Size") -> "Size":
        coefficient, symbols = _factors(other)
        return _product(self.coefficient * coefficient, (*self.symbols, *symbols))

    __rmul__ = __mul__


Size: TypeAlias = int | Product
"""Equal sizes have equal values. Unequal ones may have too."""

_ROWS = Symbol("rows", True)
ROWS = Product(1, (_ROWS,))
"""The number of rows in a run. No other symbol depends on it, or on any row's values."""


def fresh(*, is_count: bool = True) -> Product:
    return Product(1, (Symbol(str(next(_serials)), is_count),))


def derived(*recipe: object, is_count: bool = True) -> Product:
    """A symbol for the result of a calculation. The same recipe gives the same symbol."""
    if any(isinstance(part, Product) and has_rows(part) for part in recipe):
        raise UnprovedError("computes with the size of the batch")
    return Product(1, (Symbol(hashlib.sha256(repr(recipe).encode()).hexdigest(), is_count),))


def has_rows(size: Size) -> bool:
    return isinstance(size, Product) and _ROWS in size.symbols


def is_count(size: Size) -> bool:
    coefficient, symbols = _factors(size)
    return coefficient >= 0 and all(symbol.is_count for symbol in symbols)


def as_count(value: Size) -> Size:
    """A value that an operator takes for a size, so that it fails unless the value is one."""
    return value if is_count(value) else derived("count", value)


def quotient(a: Size, b: Size) -> Size | None:
    """None unless `b` is known to divide `a`."""
    (top, above), (bottom, below) = _factors(a), _factors(b)
    if not bottom or top % bottom or Counter(below) - Counter(above):
        return None
    return _product(top // bottom, tuple((Counter(above) - Counter(below)).elements()))


def plus(a: Size, b: Size) -> Size:
    (first, symbols), (second, others) = _factors(a), _factors(b)
    if symbols == others or not first or not second:
        return _product(first + second, symbols or others)
    return derived("sum", *sorted((a, b), key=repr), is_count=is_count(a) and is_count(b))


def at_most(size: Size, limit: Size) -> Size:
    if isinstance(size, int) and isinstance(limit, int):
        return min(size, limit)
    if size == limit:
        return size
    # With a constant, the symbol's name shows the size that was cut short, for `broadcast` to see.
    cut, bound = (limit, size) if isinstance(size, int) else (size, limit)
    name = f"{_cut_from(cut)}{derived(bound).symbols[0].name}"
    return Product(1, (Symbol(name, True),))


def broadcast(a: Size, b: Size) -> Size:
    """The size that two axes have together, given that they fit."""
    for size, other in ((a, b), (b, a)):
        if other in (1, size) or (isinstance(size, int) and size != 1):
            return size
    for size, other in ((a, b), (b, a)):
        _, symbols = _factors(other)
        if len(symbols) == 1 and other == Product(1, symbols) and symbols[0].name.startswith(_cut_from(size)):
            return size
    return derived("broadcast", *sorted((a, b), key=repr))


def _cut_from(size: Size) -> str:
    return f"{derived(size).symbols[0].name} at most "


def _factors(size: Size) -> tuple[int, tuple[Symbol, ...]]:
    return (size, ()) if isinstance(size, int) else (size.coefficient, size.symbols)


def _product(coefficient: int, symbols: tuple[Symbol, ...]) -> Size:
    if len(symbols) > _MOST_FACTORS or abs(coefficient) >= 2**63:
        raise UnprovedError("has a size that is too large to follow")
    return Product(coefficient, tuple(sorted(symbols))) if coefficient and symbols else coefficient
