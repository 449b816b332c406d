"""Range analysis: a bound on an index's absolute value, in terms of the open sizes.

Sums and products may wrap in a kernel, since their low bits stay right. A position that is divided,
compared or converted must be held whole, and `fits` proves that for every shape that passes the guards.
"""

from clinfer_server.backends.opencl.compiler.ir.index.algebra import (
    Atom,
    Index,
    Quotient,
    Size,
    Values,
    Variable,
    evaluate,
    factors,
    is_within,
    product,
    terms,
)
from clinfer_server.backends.opencl.compiler.ir.interning import Interned, cached_property

_MAX_NESTED_DIVISIONS = 2
_CONSTANT_STEP = 1 << 16


class Absolute(Atom, metaclass=Interned):
    """The absolute value of a size whose sign depends on the shapes."""

    def __init__(self, size: Index) -> None:
        self.key = f"|{size}|"
        self.symbols = size.symbols
        self.size = size

    @cached_property
    def bounds(self) -> tuple[Size, Size]:
        return self.index, self.index

    def evaluate(self, values: Values) -> int:
        return abs(evaluate(self.size, values))


class Opaque(Atom):
    """A position that a kernel computes outside the algebra."""

    @cached_property
    def magnitude(self) -> Size:
        raise NotImplementedError


def fits(size: Size, bits: int = 32) -> bool:
    """Whether a signed integer of that width holds the size. If it does, that is guarded."""
    bound = magnitude(size)
    # Rounded up, the positions of a window's taps share one guard.
    bound += -terms(bound).get((), 0) % _CONSTANT_STEP
    return evaluate(bound) < 1 << bits - 1 and bound < 1 << bits - 1


def is_cheap(size: Size) -> bool:
    """Whether a position needs few nested divisions, and only ones of 32 bits for the example's shapes."""
    return _is_cheap(size, _MAX_NESTED_DIVISIONS)


def _is_cheap(size: Size, depth: int) -> bool:
    return all(
        depth and evaluate(magnitude(each.numerator)) < 1 << 31 and _is_cheap(each.numerator, depth - 1)
        for each in _quotients(size)
    )


def magnitude(size: Size) -> Size:
    """An upper bound on the absolute value, whatever the variables are."""
    if isinstance(size, int):
        return abs(size)
    if size.magnitude is None:
        size.magnitude = _by_remainders(size)
    return size.magnitude


def _by_remainders(size: Size) -> Size:
    """The two terms of `x - d * (x // d)` are large and their sum is small, so remainders come out first."""
    taken: Size = 0
    best = _by_terms(size)
    quotients = sorted(_quotients(size), key=lambda each: (evaluate(each.divisor), each))
    for place, quotient in enumerate(quotients):
        dividend, modulus = _last_division(quotient, quotients[:place])
        unit = next((atoms for atoms, factor in factors(dividend).items() if atoms and factor == 1), None)
        if unit and (times := factors(size).get(unit)):
            size -= times * (dividend - modulus * quotient.index)
            taken += _absolute(times) * modulus
            best = min(best, taken + _by_terms(size), key=evaluate)
    return best


def _last_division(quotient: Quotient, finer: list[Quotient]) -> tuple[Size, Size]:
    """The algebra writes `x // a // b` as `x // (a * b)`; this finds `x // a` and `b` again."""
    for other in reversed(finer):
        ratio = quotient.divisor // other.divisor
        if other.numerator == quotient.numerator and ratio * other.divisor == quotient.divisor:
            return other.index, ratio
    return quotient.numerator, quotient.divisor


def _by_terms(size: Size) -> Size:
    return sum(_absolute(factor) * product(map(_of_atom, atoms)) for atoms, factor in factors(size).items())


def _of_atom(atom: Atom) -> Size:
    if isinstance(atom, Variable):
        return atom.extent
    if isinstance(atom, Quotient):
        return magnitude(atom.numerator) // atom.divisor + 1
    assert isinstance(atom, Opaque)
    return atom.magnitude


def _absolute(size: Size) -> Size:
    if isinstance(size, int):
        return abs(size)
    return size if is_within(size) else -size if is_within(-size) else Absolute(size).index


def _quotients(size: Size) -> list[Quotient]:
    atoms = size.atoms if isinstance(size, Index) else ()
    return [atom for atom in atoms if isinstance(atom, Quotient) and not atom.on_host]
