"""Traversal and rewriting of expressions, including those nested inside indices."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr.building import (
    FLOAT16,
    TRUE,
    Expr,
    Operand,
    alike,
    apply,
    bits,
    cast,
    checked,
    choose,
    clamp,
    literal,
    number,
    where,
    within,
)
from clinfer_server.backends.opencl.compiler.ir.index import Atom, Index, Size, Substitution, Symbol, Values
from clinfer_server.backends.opencl.compiler.ir.interning import Interned, cached_property


class Element(ix.Opaque, metaclass=Interned):
    """An integer expression that is used as a position or a size."""

    def __init__(self, expr: Expr) -> None:
        self.key = f"e{expr.serial:012}"
        self.expr = expr
        self.variables = expr.variables
        self.on_host = not expr.variables and not any(part.op == "load" for part in walk(expr))
        sizes = (arg for part in walk(expr) for arg in part.args if isinstance(arg, Index))
        self.symbols = frozenset[Symbol]().union(*(size.symbols for size in sizes))

    @cached_property
    def magnitude(self) -> Size:
        return _magnitude(self.expr)

    def evaluate(self, values: Values) -> int:
        return int(rewrite(self.expr, sizes=lambda size: ix.evaluate(size, values)).value)

    def substitute(self, substitution: Substitution) -> Size:
        return as_index(substitute(self.expr, substitution))


def _magnitude(x: Expr) -> Size:
    """A bound on the absolute value of a position. Only a check or a clamp limits one from data."""
    if x.op == "literal":
        return abs(int(x.value))
    if x.op in ("size", "checked"):
        return ix.magnitude(x.args[-1])
    if x.op == "neg" or (x.op == "cast" and x.args[0].dtype.kind == "i"):
        return _magnitude(x.args[0])
    if x.op in ("add", "sub"):
        return sum(map(_magnitude, x.args))
    if x.op == "where":
        _, high, raised = x.args
        is_clamp = raised.op == "where" and x is clamp(raised.args[2], raised.args[1], high)
        return _magnitude(high) + _magnitude(raised.args[1] if is_clamp else raised)
    return 1 << 31


def as_index(x: Expr) -> Size:
    """An integer value as a position. It must be in range, or pass through `checked` first."""
    if x.op == "literal":
        return int(x.value)
    size: Size = x.args[0] if x.op == "size" else Element(x).index
    return size


def masked(condition: Expr, x: Expr, otherwise: Operand = 0) -> Expr:
    """`x` where the condition holds. Elsewhere its loads are masked off, and its bounds checks pass."""
    if condition.op != "literal":
        x = _Masker(condition)(x)
        if x.op == "load" and alike(x, otherwise)[1] is literal(0, x.dtype):
            return x  # a masked load gives zeros by itself
    return where(condition, x, otherwise)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct part of the expressions, those inside indices included, in a repeatable order."""
    seen = set()
    stack: list[Any] = list(reversed(roots))
    while stack:
        item = stack.pop()
        if isinstance(item, Expr) and item not in seen:
            seen.add(item)
            yield item
            stack.extend(reversed(item.args))
        elif isinstance(item, Index):
            stack.extend(sorted(atom for atom in item.atoms if isinstance(atom, Element | ix.Quotient)))
        elif isinstance(item, Element | ix.Quotient):
            stack.append(item.expr if isinstance(item, Element) else item.numerator)


def loads_in(*roots: Expr) -> list[Expr]:
    return [part for part in walk(*roots) if part.op == "load"]


_BUILDERS: dict[str, Callable[..., Expr]] = {
    "within": within,
    "where": where,
    "checked": checked,
    "to_half": lambda x: cast(x, FLOAT16),
    "choose": lambda position, *options: choose(position, options),
    "load": lambda tensor, mask, *index: tensor.load(index, mask),
}
_TYPED_BUILDERS: dict[str, Callable[..., Expr]] = {"size": number, "cast": cast, "bits": bits}


def rebuild(expr: Expr, args: Sequence[Any]) -> Expr:
    """The same operation on other arguments, folded where that has become possible."""
    if expr.op in _TYPED_BUILDERS:
        return _TYPED_BUILDERS[expr.op](args[0], expr.dtype)
    return _BUILDERS[expr.op](*args) if expr.op in _BUILDERS else apply(expr.op, *args)


class Rewriter:
    """Rebuilds expressions from the leaves up. One instance remembers the parts that it has done."""

    def __init__(self) -> None:
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        if expr.op == "literal" or self.skips(expr):
            return expr
        if (done := self._done.get(expr)) is None:
            done = self._done[expr] = self.replace(self._rebuild(expr))
        return done

    def skips(self, expr: Expr) -> bool:
        return False

    def replace(self, expr: Expr) -> Expr:
        return expr

    def size(self, size: Size) -> Size:
        if isinstance(size, int) or not any(isinstance(a, Element | ix.Quotient) for a in size.atoms):
            return size
        return sum(ix.product(map(self._atom, m)) * c for m, c in size.terms.items())

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, ix.Quotient) and (inner := self.size(atom.numerator)) != atom.numerator:
            return inner // atom.divisor
        return as_index(self(atom.expr)) if isinstance(atom, Element) else atom.index

    def _rebuild(self, expr: Expr) -> Expr:
        if expr.op == "choose" and isinstance(position := self.size(expr.args[0]), int):
            return self(expr.args[1 + position])
        if expr.op == "where" and (condition := self(expr.args[0])).op == "literal":
            return self(expr.args[1 if condition is TRUE else 2])
        args = tuple(
            [self(a) if type(a) is Expr else self.size(a) if type(a) is Index else a for a in expr.args]
        )
        return expr if args == expr.args else rebuild(expr, args)


class Substituter(Rewriter):
    """Replaces variables by indices."""

    def __init__(self, substitution: Substitution) -> None:
        super().__init__()
        self._substitution = substitution
        self._sizes: dict[Size, Size] = {}

    def skips(self, expr: Expr) -> bool:
        return expr.variables.isdisjoint(self._substitution)

    def size(self, size: Size) -> Size:
        if (known := self._sizes.get(size)) is None:
            known = self._sizes[size] = ix.substitute(size, self._substitution)
        return known


def substitute(expr: Expr, substitution: Substitution) -> Expr:
    return Substituter(substitution)(expr)


class _Masker(Rewriter):
    def __init__(self, condition: Expr) -> None:
        super().__init__()
        self._condition = condition

    def replace(self, expr: Expr) -> Expr:
        if expr.op == "checked":
            index, limit = expr.args
            return checked(where(self._condition, index, 0), limit)
        return expr.tensor.load(expr.index, expr.mask & self._condition) if expr.op == "load" else expr


class _CallbackRewriter(Rewriter):
    def __init__(self, loads: Callable[[Expr], Expr] | None, sizes: Callable[[Size], Size] | None) -> None:
        super().__init__()
        self._loads, self._sizes = loads, sizes

    def replace(self, expr: Expr) -> Expr:
        return self._loads(expr) if self._loads and expr.op == "load" else expr

    def size(self, size: Size) -> Size:
        return self._sizes(size) if self._sizes else super().size(size)


def rewrite(
    expr: Expr, *, loads: Callable[[Expr], Expr] | None = None, sizes: Callable[[Size], Size] | None = None
) -> Expr:
    """The expression with each load, or each size, replaced by what the function makes of it."""
    return _CallbackRewriter(loads, sizes)(expr)
