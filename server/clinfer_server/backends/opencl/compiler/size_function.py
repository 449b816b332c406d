"""Size functions: a template's arithmetic on open sizes, as one generated Python function.

Each distinct subexpression is one statement, so a new shape costs as much for a hundred equal layers as for
one. The source holds only numbers and names that are made here.
"""

import marshal
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Atom, Size, Values
from clinfer_server.backends.opencl.compiler.ir.index.ranges import Absolute

Term: TypeAlias = int | str
"""A constant, or the name of one of the function's variables."""


@dataclass(frozen=True, slots=True)
class Slot:
    """A position among the numbers that are worked out for each shape."""

    position: int


Number: TypeAlias = int | Slot


class SizeFunction:
    def __init__(self, code: bytes, leaves: list[Size]) -> None:
        """`leaves` are the sizes that are not arithmetic on others: symbols, and what the host interprets.

        The code is marshalled, so that the server need not hold the GIL to compile what a worker wrote.
        """
        self._code, self._leaves = code, leaves
        scope: dict[str, Any] = {"evaluate": ix.evaluate, "leaves": leaves}
        exec(marshal.loads(code), scope)
        self._function: Callable[[Values], Any] = scope.pop("function")

    def __call__(self, values: Values) -> Any:
        return self._function(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return SizeFunction, (self._code, self._leaves)


class SizeFunctionWriter:
    """Statements run in the order of writing, so a size may rely on an earlier `line` that returns."""

    def __init__(self) -> None:
        self._lines = ["def function(values):"]
        self._names: dict[str, str] = {}
        self._atoms: dict[Atom, Term] = {}
        self._leaves: list[Size] = []

    def line(self, text: str) -> None:
        self._lines.append(f"    {text}")

    def finish(self, result: str) -> SizeFunction:
        self.line(f"return {result}")
        return SizeFunction(marshal.dumps(compile("\n".join(self._lines), "<sizes>", "exec")), self._leaves)

    def size(self, size: Size) -> Term:
        total: Term = 0
        for monomial, coefficient in sorted(ix.terms(size).items(), reverse=True):
            term: Term = 1
            for factor in (*map(self._atom, monomial), coefficient):
                term = self._multiply(term, factor)
            total = self.add(total, term)
        return total

    def add(self, a: Term, b: Term) -> Term:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return self._let(f"{a} + {b}") if a and b else a or b

    def unless_zero(self, term: Term, condition: Term) -> Term:
        """The term, or 0 if the condition is."""
        return term if isinstance(condition, int) else self._let(f"{condition} and {term}")

    def maximum(self, terms: Iterable[Term]) -> Term:
        """Of terms that are never negative."""
        distinct = set(terms)
        names = sorted(term for term in distinct if isinstance(term, str))
        largest: Term = max((term for term in distinct if isinstance(term, int)), default=0)
        for name in names:
            largest = self._let(f"{name} if {name} > {largest} else {largest}") if largest else name
        return largest

    def _multiply(self, a: Term, b: Term) -> Term:
        return b if a == 1 else a if b == 1 else self._let(f"{a} * {b}")

    def _atom(self, atom: Atom) -> Term:
        if atom not in self._atoms:
            if isinstance(atom, ix.Extent):
                term = self.size(atom.size)
            elif isinstance(atom, ix.Quotient):
                divisor = self.size(atom.divisor)
                divisor = f"({divisor} or 1)" if ix.may_be_zero(atom.divisor) else divisor
                term = self._let(f"{self.size(atom.numerator)} // {divisor}")
            elif isinstance(atom, Absolute):
                term = self._let(f"abs({self.size(atom.size)})")
            else:
                term = self._let(f"evaluate(leaves[{len(self._leaves)}], values)")
                self._leaves.append(atom.index)
            self._atoms[atom] = term
        return self._atoms[atom]

    def _let(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = name = f"n{len(self._names)}"
            self.line(f"{name} = {expression}")
        return self._names[expression]


def tuple_of(items: Iterable[Term]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"
