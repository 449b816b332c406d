"""The index algebra: integer polynomials with floor division, for open sizes and for indices in a kernel.

A remainder is kept as `x - d * (x // d)`. Splitting a flat position into coordinates and joining them
again then cancels by plain addition, which is what makes chains of views free.

As in PyTorch's symbolic shapes, comparing open sizes answers for the example shape and records a guard.
Kernels made under those guards serve every shape that gives the same answers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from clinfer_server.backends.opencl.compiler.ir.interning import Interned, cached_property

serials = itertools.count()


class Atom:
    """A factor that is not broken down further. `key` gives atoms a repeatable order."""

    key: str
    variables: frozenset[Variable] = frozenset()
    symbols: frozenset[Symbol] = frozenset()
    on_host = True
    """Whether it is known once the shapes are, so that a kernel takes it as an argument."""

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @cached_property
    def index(self) -> Size:
        return Index({(self,): 1})

    @cached_property
    def bounds(self) -> tuple[Size, Size] | None:
        """The least and greatest value, if the atom is never negative."""
        return None

    def evaluate(self, values: Values) -> int:
        raise NotImplementedError

    def substitute(self, substitution: Substitution) -> Size:
        return self.index


class Positive(Atom):
    """A size of at least one."""

    @cached_property
    def bounds(self) -> tuple[Size, Size]:
        return self.index, self.index


class Symbol(Positive):
    """An open size: one that may differ between requests."""

    may_be_zero = False
    """Whether the sizes that are made from it may be 0 after all: see `empty_sizes`."""

    def __init__(self, example: int, guards: Guards) -> None:
        self.key = f"s{next(serials):012}"
        self.symbols = frozenset({self})
        self.example = example
        self.guards = guards

    def __reduce__(self) -> tuple[Any, ...]:
        """Keys are unique only within a process, so unpickling makes a new atom. Guards stay behind."""
        return Symbol, (self.example, {})

    def evaluate(self, values: Values) -> int:
        return self.example


class Extent(Positive, metaclass=Interned):
    """A sum that is treated as one factor, so that every dimension and stride is a single term."""

    def __init__(self, size: Index) -> None:
        self.key = f"[{size}]"
        self.symbols = size.symbols
        self.size = size

    def evaluate(self, values: Values) -> int:
        return evaluate(self.size, values)


class Variable(Atom):
    """A loop counter that runs from 0 to `extent`."""

    on_host = False

    def __init__(self, extent: Size) -> None:
        self.key = f"v{next(serials):012}"
        self.variables = frozenset({self})
        self.extent = extent

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.extent,)

    @cached_property
    def index(self) -> Size:
        return 0 if self.extent == 1 else Index({(self,): 1})

    @cached_property
    def bounds(self) -> tuple[Size, Size]:
        return 0, self.extent - 1

    def substitute(self, substitution: Substitution) -> Size:
        return substitution.get(self, self.index)


class Quotient(Atom, metaclass=Interned):
    """A division that rounds down, by a positive size."""

    def __init__(self, numerator: Size, divisor: Size) -> None:
        self.key = f"({numerator})/({divisor})"
        parts = [part for part in (numerator, divisor) if isinstance(part, Index)]
        self.variables = frozenset().union(*(part.variables for part in parts))
        self.symbols = frozenset().union(*(part.symbols for part in parts))
        self.on_host = all(part.on_host for part in parts)
        self.numerator = numerator
        self.divisor = divisor
        self._substituted: dict[Size, Size] = {}

    @cached_property
    def bounds(self) -> tuple[Size, Size] | None:
        limits = _bounds(self.numerator)
        if limits is None or not _never_negative(limits[0]):
            return None
        return (self.index, self.index) if self.on_host else (0, limits[1] // self.divisor)

    def evaluate(self, values: Values) -> int:
        return evaluate(self.numerator, values) // (evaluate(self.divisor, values) or 1)

    def substitute(self, substitution: Substitution) -> Size:
        numerator = substitute(self.numerator, substitution)
        if numerator is self.numerator:
            return self.index
        if (known := self._substituted.get(numerator)) is None:
            known = self._substituted[numerator] = numerator // self.divisor
        return known


class Index:
    """A polynomial that is not a plain int. `==` compares its form; `same` compares its value."""

    magnitude: Size | None = None
    """The cached result of `ranges.magnitude`."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_order, (self.terms,)

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        return frozenset(itertools.chain.from_iterable(self.terms))

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*(atom.variables for atom in self.atoms))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in self.atoms))

    @cached_property
    def on_host(self) -> bool:
        return all(atom.on_host for atom in self.atoms)

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.terms == other.terms

    @cached_property
    def text(self) -> str:
        return "+".join(
            ["*".join([str(c), *[atom.key for atom in m]]) for m, c in sorted(self.terms.items())]
        )

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int) and not other:
            return self
        return polynomial(terms(other).items(), self.terms)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else other and Index({m: c * other for m, c in self.terms.items()})
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return polynomial([(tuple(sorted(m + n)) if n else m, c * d) for (m, c), (n, d) in pairs])

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        return _divide(self, extent(divisor))

    def __rfloordiv__(self, numerator: int) -> Size:
        return _divide(numerator, extent(self))

    def __mod__(self, divisor: Size) -> Size:
        return self - self // divisor * divisor

    def __rmod__(self, numerator: int) -> Size:
        return numerator - numerator // self * self

    def __lt__(self, other: Size) -> bool:
        return _is_negative(self - other)

    def __gt__(self, other: Size) -> bool:
        return _is_negative(other - self)

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __int__(self) -> int:
        """The example's value, with a guard that the size has it."""
        value = evaluate(self)
        same(self, value)
        return value


Size: TypeAlias = int | Index
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = tuple[Atom, ...]
Values: TypeAlias = dict[Atom, int]
Substitution: TypeAlias = Mapping[Variable, Size]
Guards: TypeAlias = dict[Index, bool]
"""For each size, whether it is negative."""


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Index) else {(): size}


def polynomial(parts: Iterable[tuple[Monomial, int]], start: dict[Monomial, int] | None = None) -> Size:
    sums = start.copy() if start else {}
    for monomial, coefficient in parts:
        if total := sums.get(monomial, 0) + coefficient:
            sums[monomial] = total
        else:
            sums.pop(monomial, None)
    return Index(sums) if any(sums) else sums.get((), 0)


def _in_order(unsorted: Mapping[Monomial, int]) -> Size:
    return Index({tuple(sorted(monomial)): coefficient for monomial, coefficient in unsorted.items()})


def factors(size: Size) -> dict[Monomial, Size]:
    """The terms grouped by the atoms that a kernel computes, each with its coefficient from the host."""
    parts: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for monomial, coefficient in terms(size).items():
        on_host = tuple(atom for atom in monomial if atom.on_host)
        parts.setdefault(tuple(a for a in monomial if not a.on_host), []).append((on_host, coefficient))
    return {atoms: polynomial(parts[atoms]) for atoms in sorted(parts)}


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


def variables_of(*sizes: Size) -> frozenset[Variable]:
    return frozenset().union(*(size.variables for size in sizes if isinstance(size, Index)))


def evaluate(size: Size, values: Values | None = None) -> int:
    """The size for these values of its symbols, or for the example. `values` is also a memo."""
    if isinstance(size, int):
        return size
    values = {} if values is None else values
    total = 0
    for monomial, term in size.terms.items():
        for atom in monomial:
            if (value := values.get(atom)) is None:
                value = values[atom] = atom.evaluate(values)
            term *= value
        total += term
    return total


def substitute(size: Size, substitution: Substitution) -> Size:
    if isinstance(size, int) or size.variables.isdisjoint(substitution):
        return size
    parts: list[tuple[Monomial, int]] = []
    for monomial, coefficient in size.terms.items():
        part: Size = coefficient
        for atom in monomial:
            part = (atom.index if atom.on_host else atom.substitute(substitution)) * part
        parts += terms(part).items()
    return polynomial(parts)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in the example, guarding the answer."""
    difference = a - b
    if isinstance(difference, int) or evaluate(difference) == 0:
        return not (difference < 0 or difference > 0)
    return difference * difference < 1


def extent(size: Size) -> Size:
    """The size as a single term, which is the form of every dimension."""
    if isinstance(size, int) or (len(size.terms) == 1 and all(isinstance(a, Positive) for a in size.atoms)):
        return size
    least = 0 if may_be_zero(size) and evaluate(size) > 0 else 1
    return Extent(size).index if size >= least else int(size)


def may_be_zero(size: Size) -> bool:
    return isinstance(size, Index) and any(symbol.may_be_zero for symbol in size.symbols)


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def is_multiple(size: Size, factor: int) -> bool:
    """Whether the size divides evenly whatever its variables and symbols are."""
    return all(coefficient % factor == 0 for coefficient in terms(size).values())


def is_within(size: Size, limit: Size | None = None) -> bool:
    """Whether `0 <= size < limit` holds whatever the variables and symbols are."""
    limits = _bounds(size)
    if limits is None or not _never_negative(limits[0]):
        return False
    return limit is None or _never_negative(limit - 1 - limits[1])


def _is_negative(size: Size) -> bool:
    if isinstance(size, int):
        return size < 0
    negative = evaluate(size) < 0
    for symbol in size.symbols:  # the step of an unrolled loop is a symbol with guards of its own
        symbol.guards[size] = negative
    return negative


def _never_negative(size: Size) -> bool:
    least = 0
    for monomial, coefficient in terms(size).items():
        if monomial and (coefficient < 0 or any(atom.bounds is None for atom in monomial)):
            return False
        least += coefficient if all(isinstance(atom, Positive) for atom in monomial) else 0
    return least >= 0


def _bounds(size: Size) -> tuple[Size, Size] | None:
    low: Size = 0
    high: Size = 0
    for monomial, coefficient in terms(size).items():
        least: Size = coefficient
        most: Size = coefficient
        for atom in monomial:
            if (limits := atom.bounds) is None:
                return None
            least, most = least * limits[0], most * limits[1]
        low, high = (low + least, high + most) if coefficient > 0 else (low + most, high + least)
    return low, high


def _split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(whole, rest)` with `size == whole * divisor + rest`, taking out the terms that divide evenly."""
    ((atoms, scale),) = terms(divisor).items()
    whole = []
    for monomial, coefficient in terms(size).items():
        left = list(monomial)
        for factor in atoms:
            if factor in left:
                left.remove(factor)
        if len(left) + len(atoms) == len(monomial) and (coefficient % scale == 0 or not monomial):
            whole.append((tuple(left), coefficient // scale))
    quotient = polynomial(whole)
    return quotient, size - quotient * divisor


def _common_factors(size: Size, divisor: Size) -> Iterator[Size]:
    ((atoms, scale),) = terms(divisor).items()
    yield from sorted({math.gcd(c, scale) for c in terms(size).values()} - {1}, reverse=True)
    yield from (factor.index for factor in atoms)


def _divide(size: Size, divisor: Size) -> Size:
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    if divisor == 1:
        return size
    whole, rest = _split(size, divisor)
    if is_within(rest, divisor):
        return whole
    if is_within(rest + divisor, divisor):
        return whole - 1
    for factor in _common_factors(rest, divisor):
        coarse, fine = _split(rest, factor)
        if factor != divisor and is_within(fine, factor):
            return whole + _divide(coarse, _split(divisor, factor)[0])
    if isinstance(rest, Index) and len(rest.atoms) == 1:
        (atom,) = rest.atoms
        if isinstance(atom, Quotient) and isinstance(offset := rest - atom.index, int):
            return whole + _divide(atom.numerator + offset * atom.divisor, atom.divisor * divisor)
    return whole + Quotient(rest, divisor).index
