"""The writer of expressions as scalar or vector OpenCL C, with common subexpression elimination.

Positions are `uint`: they may wrap on the way, and a negative one fails `< size` by itself. One that is
divided or compared is a `ulong` instead, unless range analysis shows that it fits.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Atom, Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal

UINT32, UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_WRAPPING = ("add", "sub", "mul", "neg", "shift_left")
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


def type_holding(*sizes: Size) -> DType:
    """The narrower unsigned type in which the sizes keep their sign and all their bits."""
    for dtype in (UINT32, UINT64):
        if all(ix.fits(size, 8 * dtype.itemsize) for size in sizes):
            return dtype
    raise Refusal("its index arithmetic needs more than 64 bits")


def check_count(count: Size) -> None:
    """Loops and grids count in `uint`, and may step a tile past their end."""
    if count >= 1 << 31:
        raise Refusal(f"a kernel would have {ix.evaluate(count):,} steps, and counts them in 32 bits")


class Writer:
    """Each expression is written once, and its name is reused until its block ends."""

    def __init__(self, approximate: Callable[[Expr], Expr | None]) -> None:
        self.lines: list[str] = []
        self.sizes: dict[Size, str] = {}
        self.lane: Variable | None = None
        """The variable that runs along a vector's components; None while writing scalars."""
        self._approximate = approximate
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
        self, variable: Variable, start: str = "0", stop: str = "", step: int | str = 1, *, unroll: int = 0
    ) -> Iterator[None]:
        check_count(variable.extent)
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
        check_count(variable.extent)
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
        self, start: Size, limit: Size, width: int, body: Callable[[Size], None], tail_width: int = 1
    ) -> None:
        """`body(offset)` for the `width` positions from `start`: one vector, or a tail loop near `limit`."""
        check_count(limit)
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
        offset, rest = Variable(width // tail_width), (limit - start) // tail_width
        with (
            self.block("else" if has_whole else ""),
            self.loop(offset, stop=self.size(rest), unroll=1),
            self.lanes(tail_width) as lane,
        ):
            return body(offset.index * tail_width + lane)

    def varies(self, item: Expr | Size | Atom) -> bool:
        return not isinstance(item, int) and self.lane in item.variables

    def width_of(self, item: Expr | Size | Atom) -> int:
        return self.width if self.varies(item) else 1

    def size(self, size: Size, dtype: DType = UINT32) -> str:
        """The size's low bits, as many as the unsigned type has."""
        if isinstance(size, int):
            return f"{size % 2**32}u" if dtype == UINT32 else f"{size % 2**64}ul"
        if size.on_host and dtype == UINT32:
            return self.as_argument(size)
        if size.on_host:
            return f"((ulong){self.size(size // 2**32)} << 32 | {self.size(size)})"
        if (size, dtype) not in self._names:
            text = "".join(self._term(*term, dtype) for term in ix.factors(size).items())
            text = text.removeprefix(" + ").strip()
            self._names[size, dtype] = text if text.isalnum() else self._position(size, dtype, text)
        return self._names[size, dtype]

    def as_argument(self, size: Size) -> str:
        """A size that the host passes in. As a loop's bound, it stops even Mesa from unrolling the loop."""
        return self.sizes.setdefault(size, f"n{len(self.sizes)}")

    def _position(self, item: Size | Atom, dtype: DType, text: str) -> str:
        return self.let(f"const {c_type(dtype, self.width_of(item))}", text, "i")

    def _term(self, atoms: ix.Monomial, factor: Size, dtype: DType) -> str:
        negative = isinstance(factor, int) and factor < 0
        factor = -factor if negative else factor
        parts = [self._atom(atom, dtype) for atom in atoms]
        parts += [self.size(factor, dtype)] if factor != 1 or not atoms else []
        return (" - " if negative else " + ") + " * ".join(parts)

    def _atom(self, atom: Atom, dtype: DType) -> str:
        type_name = c_type(dtype, self.width_of(atom))
        if atom is self.lane:
            return f"({type_name})({', '.join(map(str, range(self.width)))})"
        if isinstance(atom, Variable):
            assert atom in self._names, f"{atom.key} is used outside its loop"
            return self._names[atom] if dtype == UINT32 else f"(ulong){self._names[atom]}"
        if (atom, dtype) not in self._names:
            if isinstance(atom, ex.Element):
                text = f"convert_{type_name}({self.value(atom.expr)})"
            else:
                assert isinstance(atom, ix.Quotient)
                text = self._quotient(atom, dtype)
            self._names[atom, dtype] = self._position(atom, dtype, text)
        return self._names[atom, dtype]

    def _quotient(self, atom: ix.Quotient, dtype: DType) -> str:
        own, width = type_holding(atom.numerator, atom.divisor), self.width_of(atom)
        as_signed = f"as_{c_type(own, width)[1:]}"
        if own != dtype:
            return f"convert_{c_type(dtype, width)}({as_signed}({self._atom(atom, own)}))"
        a, b = self.size(atom.numerator, own), self.size(atom.divisor, own)
        return f"{a} / {b}" if atom.bounds else f"{as_signed}({a}) < 0 ? ~(~{a} / {b}) : {a} / {b}"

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

    def _expansion(self, expr: Expr) -> Expr | None:
        if expr.op == "choose":
            position, *options = expr.args
            value: Expr = options[-1]
            for choice in reversed(range(len(options) - 1)):
                value = ex.where(ex.within(position, choice + 1), options[choice], value)
            return value
        return self._approximate(expr) if expr.dtype == ex.FLOAT32 else None

    def _text(self, expr: Expr) -> str:
        width = self.width_of(expr)
        type_name = c_type(expr.dtype, width)
        if expr.op == "size":
            return f"as_{type_name}({self.size(expr.args[0], _unsigned(expr.dtype))})"
        if expr.op == "within":
            dtype = type_holding(*expr.args)
            return _as_boolean(" < ".join(self.size(size, dtype) for size in expr.args), dtype, width)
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
        operation = ex.OPERATIONS[expr.op]
        if expr.op in _WRAPPING and expr.dtype.kind != "f":
            return _wrapping(operation.source, args, expr.dtype, width)
        if width > 1 and expr.dtype in operation.scalar_types:
            names = [self.let(f"const {type_name}", arg) for arg in args]
            calls = (operation.source.format(*(f"{name}.s{i:x}" for name in names)) for i in range(width))
            return f"({type_name})({', '.join(calls)})"
        text = operation.source.format(*args)
        return _as_boolean(text, expr.args[0].dtype, width) if operation.compares else text

    def _addend(self, expr: Expr, width: int) -> str:
        if expr.op == "mul" and self.width_of(expr) == width and expr not in self._names:
            return " * ".join(self.vector(arg, width) for arg in expr.args)
        return self.vector(expr, width)


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _as_boolean(comparison: str, compared: DType, width: int) -> str:
    """Comparing vectors gives a mask as wide as their components."""
    return f"convert_int{width}({comparison})" if width > 1 and compared.itemsize != 4 else comparison


def _wrapping(source: str, args: Sequence[str], dtype: DType, width: int) -> str:
    """Integer arithmetic that wraps. C leaves signed overflow undefined, and makes narrow scalars signed."""
    unsigned = c_type(_unsigned(dtype), width)
    if width == 1 and dtype.itemsize < 4:
        return f"as_{c_type(dtype)}(({unsigned})({source.format(*(f'(uint){arg}' for arg in args))}))"
    if dtype.kind == "u":
        return source.format(*args)
    return f"as_{c_type(dtype, width)}({source.format(*(f'as_{unsigned}({arg})' for arg in args))})"
