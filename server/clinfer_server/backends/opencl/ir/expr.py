"""Expressions for one element of a tensor. Equal expressions are one object, and literals fold."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.index import Atom, Index, Size, Substitution, Symbol, Values, Variable
from clinfer_server.backends.opencl.ir.interning import Interned, cached_property, token

if TYPE_CHECKING:
    from clinfer_server.backends.opencl.ir.tensor import Tensor

Operand: TypeAlias = "Expr | float"

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)


class Operation(NamedTuple):
    source: str
    """OpenCL C that works for scalars and for vectors."""
    fold: Callable[..., Any]
    compares: bool = False


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_SAME_NAME = ("exp", "log", "sqrt", "floor", "ceil", "rint", "trunc", "fabs", "expm1", "log1p")
_ANGLES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
OPERATIONS = {
    "add": Operation("{0} + {1}", np.add),
    "sub": Operation("{0} - {1}", np.subtract),
    "mul": Operation("{0} * {1}", np.multiply),
    "div": Operation("{0} / {1}", _divide),
    "rem": Operation("{0} % {1}", np.fmod),
    "neg": Operation("-{0}", np.negative),
    "and": Operation("{0} & {1}", np.bitwise_and),
    "or": Operation("{0} | {1}", np.bitwise_or),
    "xor": Operation("{0} ^ {1}", np.bitwise_xor),
    "not": Operation("!{0}", np.logical_not),
    "complement": Operation("~{0}", np.invert),
    "shift_left": Operation("{0} << {1}", np.left_shift),
    "shift_right": Operation("{0} >> {1}", np.right_shift),
    "less": Operation("{0} < {1}", np.less, compares=True),
    "at_most": Operation("{0} <= {1}", np.less_equal, compares=True),
    "equal": Operation("{0} == {1}", np.equal, compares=True),
    "is_nan": Operation("{0} != {0}", np.isnan, compares=True),
    "pow": Operation("pow({0}, {1})", np.power),
    "fmod": Operation("fmod({0}, {1})", np.fmod),
    "erf": Operation("erf({0})", math.erf),
    "half_exp2": Operation("half_exp2({0})", np.exp2),
    "half_recip": Operation("half_recip({0})", np.reciprocal),
    **{name: Operation(name + "({0})", getattr(np, name)) for name in (*_SAME_NAME, *_ANGLES)},
    **{"a" + name: Operation("a" + name + "({0})", getattr(np, "arc" + name)) for name in _ANGLES},
}


_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0}


class Expr:
    """`op` is a key of OPERATIONS, or one of these:

    literal(bytes), size(Size), within(Size, limit), load(tensor, mask, *index), cast(x), bits(x),
    to_half(x), where(condition, a, b), choose(Size, *options), checked(x, limit).
    """

    _interned: ClassVar["WeakValueDictionary[tuple[Any, ...], Expr]"] = WeakValueDictionary()
    op: str
    dtype: DType
    args: tuple[Any, ...]
    variables: frozenset[Variable]
    serial: int

    def __new__(cls, op: str, dtype: DType, *args: Any) -> "Expr":
        key = (op, dtype, *map(token, args))
        if (expr := cls._interned.get(key)) is None:
            expr = cls._interned[key] = super().__new__(cls)
            expr.op, expr.dtype, expr.args, expr.serial = op, dtype, args, next(ix.serials)
            expr.variables = frozenset().union(*[a.variables for a in args if type(a) in (Expr, Index)])
        return expr

    @cached_property
    def value(self) -> Any:
        """A literal's NumPy scalar; None for any other expression."""
        return np.frombuffer(self.args[0], self.dtype)[0] if self.op == "literal" else None

    @property
    def tensor(self) -> "Tensor":
        """What a load reads."""
        tensor: Tensor = self.args[0]
        return tensor

    @property
    def mask(self) -> "Expr":
        """Where it does not hold, a load reads nothing and gives zero."""
        mask: Expr = self.args[1]
        return mask

    @property
    def index(self) -> ix.Shape:
        return self.args[2:]

    @property
    def address(self) -> Size:
        return self.tensor.address(self.index)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until its kernel runs; use `where`")

    def __add__(self, other: Operand) -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Expr":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return apply("div", other, self)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __and__(self, other: Operand) -> "Expr":
        return apply("and", self, other)

    def __or__(self, other: Operand) -> "Expr":
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> "Expr":
        return apply("xor", self, other)

    def __invert__(self) -> "Expr":
        return apply("not" if self.dtype == BOOL else "complement", self)

    def __lt__(self, other: Operand) -> "Expr":
        return apply("less", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return apply("less", other, self)

    def __le__(self, other: Operand) -> "Expr":
        return apply("at_most", self, other)

    def __ge__(self, other: Operand) -> "Expr":
        return apply("at_most", other, self)


class Element(Atom, metaclass=Interned):
    """An integer expression that is used as a position or a size."""

    def __init__(self, expr: Expr) -> None:
        self.key = f"e{expr.serial:012}"
        self.expr = expr
        self.variables = expr.variables
        self.on_host = not expr.variables and not any(part.op == "load" for part in walk(expr))
        sizes = (arg for part in walk(expr) for arg in part.args if isinstance(arg, Index))
        self.symbols = frozenset[Symbol]().union(*(size.symbols for size in sizes))

    def evaluate(self, values: Values) -> int:
        return int(rewrite(self.expr, sizes=lambda size: ix.evaluate(size, values)).value)

    def substitute(self, substitution: Substitution) -> Size:
        return as_index(substitute(self.expr, substitution))


def working_type(dtype: DTypeLike) -> DType:
    """The type that arithmetic on such elements is done in."""
    return FLOAT32 if dtype == FLOAT16 else np.dtype(dtype)


def literal(value: Any, dtype: DTypeLike) -> Expr:
    with np.errstate(all="ignore"):
        scalar = np.asarray(value).astype(working_type(dtype))
    return Expr("literal", scalar.dtype, scalar.tobytes())


TRUE, FALSE = literal(True, BOOL), literal(False, BOOL)


def _alike(*operands: Operand) -> list[Expr]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise ValueError(f"its operands must have one type, not {' and '.join(sorted(map(str, dtypes)))}")
    (dtype,) = dtypes
    return [operand if isinstance(operand, Expr) else literal(operand, dtype) for operand in operands]


def apply(op: str, *operands: Operand) -> Expr:
    args = _alike(*operands)
    dtype = BOOL if OPERATIONS[op].compares else args[0].dtype
    if args[0].op == args[-1].op == "literal":
        with np.errstate(all="ignore"):
            return literal(OPERATIONS[op].fold(*(arg.value for arg in args)), dtype)
    if op in ("add", "mul", "and", "or") and args[0].op == "literal":
        args.reverse()
    if args[-1].op == "literal" and args[-1].value == _IDENTITIES.get(op):
        return args[0]
    if dtype == BOOL and op in ("and", "or") and args[1].op == "literal":
        return args[0] if op == "and" and args[1] is TRUE else args[1]
    return Expr(op, dtype, *args)


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    a, b = _alike(if_true, if_false)
    if condition.op == "literal" or a is b:
        return a if condition is TRUE else b
    if a.op == "load" and a.mask is condition and b is literal(0, b.dtype):
        return a
    return Expr("where", a.dtype, condition, a, b)


def choose(position: Size, options: Sequence[Expr]) -> Expr:
    return (
        options[position]
        if isinstance(position, int)
        else Expr("choose", options[0].dtype, position, *options)
    )


def cast(x: Expr, dtype: DTypeLike) -> Expr:
    """`x` as another type; float16 is rounded to, then held as float32."""
    if dtype == FLOAT16:
        x = cast(x, FLOAT32)
        with np.errstate(all="ignore"):
            return literal(np.float16(x.value), FLOAT32) if x.op == "literal" else Expr("to_half", FLOAT32, x)
    if x.dtype == dtype:
        return x
    if x.op == "literal":
        return literal(x.value, dtype)
    if x.dtype == BOOL:
        return where(x, literal(1, dtype), 0)
    return ~equal(x, 0) if dtype == BOOL else Expr("cast", np.dtype(dtype), x)


def bits(x: Expr, dtype: DTypeLike) -> Expr:
    """The bits of `x`, read as another type of the same width."""
    return literal(x.value.view(dtype), dtype) if x.op == "literal" else Expr("bits", np.dtype(dtype), x)


def number(size: Size, dtype: DTypeLike = INT32) -> Expr:
    """A size or a position as a value."""
    if isinstance(size, int):
        return literal(size, dtype)
    return cast(Expr("size", INT32, size), working_type(dtype))


def as_index(x: Expr) -> Size:
    """An integer value as a position. It must be in range, or pass through `checked` first."""
    if x.op == "literal":
        return int(x.value)
    size: Size = x.args[0] if x.op == "size" else Element(x).index
    return size


def within(position: Size, limit: Size) -> Expr:
    """`0 <= position < limit`."""
    if ix.is_within(position, limit):
        return TRUE
    if ix.is_within(-1 - position) or ix.is_within(position - limit):
        return FALSE
    return Expr("within", BOOL, position, limit)


def checked(x: Expr, limit: Size) -> Expr:
    """An index from the data. If it is not in `[0, limit)`, 0 is used and the request fails."""
    if x.op == "literal" and not (x.value >= 0 and limit > int(x.value)):
        raise ValueError(f"index {x.value} is out of range for a size of {ix.evaluate(limit)}")
    return cast(x, INT32) if x.op == "literal" else Expr("checked", INT32, cast(x, INT64), limit)


def equal(a: Operand, b: Operand) -> Expr:
    return apply("equal", a, b)


def is_nan(x: Expr) -> Expr:
    return apply("is_nan", x) if x.dtype.kind == "f" else FALSE


def maximum(a: Expr, b: Operand) -> Expr:
    """The greater of the two, and NaN if either is."""
    a, b = _alike(a, b)
    return a | b if a.dtype == BOOL else where((a < b) | is_nan(b), b, a)


def minimum(a: Expr, b: Operand) -> Expr:
    a, b = _alike(a, b)
    return a & b if a.dtype == BOOL else where((a > b) | is_nan(b), b, a)


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def by_reciprocal(x: Expr) -> Expr:
    """A division by an ordinary literal as a multiplication, for where the last bit does not matter."""
    divisor = x.args[1].value if x.op == "div" and x.dtype == FLOAT32 else None
    return x.args[0] * (1 / divisor) if divisor is not None and 1e-30 < abs(divisor) < 1e30 else x


def guarded(condition: Expr, x: Expr, otherwise: Operand = 0) -> Expr:
    """`x` where the condition holds; elsewhere nothing of `x` is read from memory."""
    if condition.op != "literal":
        x = rewrite(x, loads=lambda load: load.tensor.load(load.index, load.mask & condition))
        if x.op == "load" and _alike(x, otherwise)[1] is literal(0, x.dtype):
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
    "size": number,
    "within": within,
    "where": where,
    "checked": checked,
    "to_half": lambda x: cast(x, FLOAT16),
    "choose": lambda position, *options: choose(position, options),
    "load": lambda tensor, mask, *index: tensor.load(index, mask),
}


def rebuild(expr: Expr, args: Sequence[Any]) -> Expr:
    """The same operation on other arguments, folded where that has become possible."""
    if expr.op in ("cast", "bits"):
        return (cast if expr.op == "cast" else bits)(args[0], expr.dtype)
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
    """Puts positions in the place of variables."""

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


class _Custom(Rewriter):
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
    return _Custom(loads, sizes)(expr)
