"""Writes expressions as OpenCL C, for one element or for a vector of neighbours.

Positions are `uint`: they may wrap on the way, and a negative one fails `< size` by itself.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Atom, Size, Variable

UINT32 = np.dtype(np.uint32)
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


def c_type(dtype: DType, width: int = 1) -> str:
    """The type of a value. A boolean is an int: 0 or 1 by itself, 0 or -1 in a vector."""
    if dtype.kind == "f":
        name = "double" if dtype == ex.FLOAT64 else "float"
    else:
        name = "int" if dtype == ex.BOOL else "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    return name + (str(width) if width > 1 else "")


def c_literal(value: Any) -> str:
    if value.dtype.kind != "f":
        plain = value.dtype in (ex.BOOL, ex.INT32) and value >= 0
        return str(int(value)) if plain else f"(({c_type(value.dtype)}){int(value) % 2**64:#x}UL)"
    if np.isfinite(value):
        text = np.format_float_scientific(value, trim="0") + "f" * (value.dtype == ex.FLOAT32)
    else:
        text = f"({c_type(value.dtype)}){'NAN' if np.isnan(value) else '-' * bool(value < 0) + 'INFINITY'}"
    return text if text[0].isdigit() else f"({text})"


class Writer:
    """Each expression is written once, and its name is reused until its block ends."""

    def __init__(self, quicker: Callable[[Expr], Expr | None]) -> None:
        self.lines: list[str] = []
        self.sizes: dict[Size, str] = {}
        self.lane: Variable | None = None
        """The variable that runs along a vector's components; None while writing scalars."""
        self._quicker = quicker
        self._names: ChainMap[Any, str] = ChainMap()
        self._count = 0

    @property
    def width(self) -> int:
        return int(self.lane.extent) if self.lane else 1

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._names.maps) + text)

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def let(self, type_name: str, text: str, stem: str = "t") -> str:
        name = self.fresh(stem)
        self.line(f"{type_name} {name} = {text};")
        return name

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self.line("}")

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition is ex.TRUE:
            yield
        else:
            with self.block(f"if ({self.value(condition)})"):
                yield

    @contextmanager
    def loop(
        self, variable: Variable, start: str = "0", stop: str = "", step: int = 1, *, unroll: int = 0
    ) -> Iterator[None]:
        name = self.fresh("i")
        stop = stop or self.size(variable.extent)
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        with self.block(f"for (uint {name} = {start}; {name} < {stop}; {name} += {step})"):
            self._names[variable] = name
            yield

    def variable(self, extent: Size, text: str) -> Size:
        """A position that C computes, and that the index algebra knows only the range of."""
        variable = Variable(extent)
        self.define(variable, text)
        return variable.index

    def define(self, variable: Variable, text: str) -> None:
        self._names[variable] = self.let("const uint", text, "i")

    def assume(self, expr: Expr, name: str) -> None:
        """From here to the end of the block, the C variable holds the expression's value."""
        self._names[expr] = name

    def named(self, name: str, dtype: DType, *, is_uniform: bool = False) -> Expr:
        """A C variable of the current width, or a scalar if `is_uniform`, as an expression."""
        expr = Expr("named", dtype, self.fresh(name), self.lane.index if self.lane and not is_uniform else 0)
        self.assume(expr, name)
        return expr

    @contextmanager
    def lanes(self, width: int) -> Iterator[Size]:
        """Write vectors; yields the position of a component."""
        outer, lane = self.lane, Variable(width)
        self.lane = lane if width > 1 else None
        yield lane.index
        self.lane = outer

    def each_lane(
        self, start: Size, limit: Size, width: int, body: Callable[[Size], None], piece: int = 1
    ) -> None:
        """`body(offset)` for the `width` positions from `start`: a vector, or in pieces near `limit`."""
        if ix.is_multiple(limit, width):
            with self.lanes(width) as lane:
                return body(lane)
        has_whole = not isinstance(limit, int) or limit > width
        if has_whole:
            with (
                self.block(f"if ({self.size(start + width)} <= {self.size(limit)})"),
                self.lanes(width) as lane,
            ):
                body(lane)
        offset, rest = Variable(width // piece), (limit - start) // piece
        with (
            self.block("else" if has_whole else ""),
            self.loop(offset, stop=self.size(rest), unroll=1),
            self.lanes(piece) as lane,
        ):
            return body(offset.index * piece + lane)

    def varies(self, item: Expr | Size | Atom) -> bool:
        return not isinstance(item, int) and self.lane in item.variables

    def width_of(self, item: Expr | Size | Atom) -> int:
        return self.width if self.varies(item) else 1

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return f"{size % 2**32}u"
        if size.on_host:
            return self.sizes.setdefault(size, f"n{len(self.sizes)}")
        if size not in self._names:
            factors: dict[ix.Monomial, list[tuple[ix.Monomial, int]]] = {}
            for monomial, coefficient in size.terms.items():
                on_host = tuple(atom for atom in monomial if atom.on_host)
                factors.setdefault(tuple(a for a in monomial if not a.on_host), []).append(
                    (on_host, coefficient)
                )
            text = "".join(self._term(atoms, ix.polynomial(factors[atoms])) for atoms in sorted(factors))
            text = text.removeprefix(" + ").strip()
            self._names[size] = text if text.isalnum() else self.let(f"const {self._uint(size)}", text, "i")
        return self._names[size]

    def _uint(self, item: Size | Atom) -> str:
        return c_type(UINT32, self.width_of(item))

    def _term(self, atoms: ix.Monomial, factor: Size) -> str:
        negative = isinstance(factor, int) and factor < 0
        factor = -factor if negative else factor
        parts = [*map(self._atom, atoms), *([self.size(factor)] if factor != 1 or not atoms else [])]
        return (" - " if negative else " + ") + " * ".join(parts)

    def _atom(self, atom: Atom) -> str:
        if atom is self.lane:
            return f"({self._uint(atom)})({', '.join(map(str, range(self.width)))})"
        if atom not in self._names:
            uint = self._uint(atom)
            if isinstance(atom, ex.Element):
                text = f"convert_{uint}({self.value(atom.expr)})"
            else:
                assert isinstance(atom, ix.Quotient), f"{atom.key} is used outside its loop"
                a, b = self.size(atom.numerator), self.size(atom.divisor)
                text = f"{a} / {b}" if atom.bounds else f"as_{uint[1:]}({a}) < 0 ? ~(~{a} / {b}) : {a} / {b}"
            self._names[atom] = self.let(f"const {uint}", text, "i")
        return self._names[atom]

    def value(self, expr: Expr) -> str:
        """The C name of the expression: a vector if it differs between components."""
        if expr.op == "literal":
            return c_literal(expr.value)
        if expr not in self._names:
            if (simpler := self._expansion(expr)) is not None:
                self._names[expr] = self.value(simpler)
            else:
                self._names[expr] = self.let(
                    f"const {c_type(expr.dtype, self.width_of(expr))}", self._text(expr)
                )
        return self._names[expr]

    def vector(self, expr: Expr, width: int | None = None) -> str:
        """The expression at the current width, or the one given, even if it is the same in each component."""
        width, name = width or self.width, self.value(expr)
        if width == 1 or self.varies(expr):
            return name
        return f"({c_type(expr.dtype, width)})({'-' * (expr.dtype == ex.BOOL)}{name})"

    def picked(self, vectors: Sequence[str], picks: Sequence[tuple[int, int]], itemsize: int) -> str:
        """For a CPU: a vector of components, each named by its vector's number and its place there."""
        mask, width = c_type(np.dtype(f"u{itemsize}"), self.width), self.width
        result, places = vectors[0], [place for _, place in picks]
        for number, vector in enumerate(vectors[1:] or vectors, 1):
            places = [width + p if n == number else old for old, (n, p) in zip(places, picks, strict=True)]
            result, places = f"PICK({mask}, {result}, {vector}, {str(places)[1:-1]})", list(range(width))
        return result

    def _expansion(self, expr: Expr) -> Expr | None:
        if expr.op == "choose":
            position, *options = expr.args
            value: Expr = options[-1]
            for choice in reversed(range(len(options) - 1)):
                value = ex.where(ex.within(position, choice + 1), options[choice], value)
            return value
        return self._quicker(expr) if expr.dtype == ex.FLOAT32 else None

    def _text(self, expr: Expr) -> str:
        width = self.width_of(expr)
        type_name = c_type(expr.dtype, width)
        if expr.op in ("size", "within"):
            sizes = [self.size(size) for size in expr.args]
            return f"as_{c_type(ex.INT32, width)}({sizes[0]})" if expr.op == "size" else " < ".join(sizes)
        if expr.op == "where":
            condition, a, b = expr.args
            mask = self.value(condition)
            if self.varies(condition) and expr.dtype != ex.BOOL and expr.dtype.itemsize != 4:
                mask = f"convert_{_INTEGERS[expr.dtype.itemsize]}{width}({mask})"
            return f"{mask} ? {self.vector(a, width)} : {self.vector(b, width)}"
        if expr.op in ("add", "sub") and expr.dtype.kind == "f":
            # C fuses a multiplication with an addition only inside one statement.
            return ex.OPERATIONS[expr.op].source.format(*(self._addend(arg, width) for arg in expr.args))
        args = [self.vector(arg, width) for arg in expr.args]
        if expr.op in ("cast", "bits"):
            return f"{'convert' if expr.op == 'cast' else 'as'}_{type_name}({args[0]})"
        text = ex.OPERATIONS[expr.op].source.format(*args)
        is_other_mask = ex.OPERATIONS[expr.op].compares and width > 1 and expr.args[0].dtype.itemsize != 4
        return f"convert_{type_name}({text})" if is_other_mask else text

    def _addend(self, expr: Expr, width: int) -> str:
        if expr.op == "mul" and self.width_of(expr) == width and expr not in self._names:
            return " * ".join(self.vector(arg, width) for arg in expr.args)
        return self.vector(expr, width)
