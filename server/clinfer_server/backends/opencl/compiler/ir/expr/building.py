"""Expression nodes and their builders, with hash-consing and constant folding."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr.operations import OPERATIONS
from clinfer_server.backends.opencl.compiler.ir.index import Index, Size, Variable
from clinfer_server.backends.opencl.compiler.ir.interning import cached_property, token

if TYPE_CHECKING:
    from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor

Operand: TypeAlias = "Expr | float"

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16 = tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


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

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.dtype, *self.args)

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

    def __lshift__(self, other: Operand) -> "Expr":
        return apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> "Expr":
        return apply("shift_right", self, other)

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


def working_type(dtype: DTypeLike) -> DType:
    """The type that arithmetic on such elements is done in."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else np.dtype(dtype)


def literal(value: Any, dtype: DTypeLike) -> Expr:
    with np.errstate(all="ignore"):
        scalar = np.asarray(value).astype(working_type(dtype))
    return Expr("literal", scalar.dtype, scalar.tobytes())


TRUE, FALSE = literal(True, BOOL), literal(False, BOOL)


def alike(*operands: Operand) -> list[Expr]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise ValueError(f"its operands must have one type, not {' and '.join(sorted(map(str, dtypes)))}")
    (dtype,) = dtypes
    return [operand if isinstance(operand, Expr) else literal(operand, dtype) for operand in operands]


def apply(op: str, *operands: Operand) -> Expr:
    args = alike(*operands)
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
    a, b = alike(if_true, if_false)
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
    """`x` as another type; float16 and bfloat16 are rounded to, then held as float32."""
    if dtype == BFLOAT16:
        x = _rounded_to_odd(x) if x.dtype == FLOAT64 else cast(x, FLOAT32)
        raw = bits(x, np.uint32)
        return bits(where(is_nan(x), 0x7FC00000, raw + 0x7FFF + (raw >> 16 & 1)) & 0xFFFF0000, FLOAT32)
    if dtype == FLOAT16:
        x = _rounded_to_odd(x) if x.dtype == FLOAT64 else cast(x, FLOAT32)
        with np.errstate(all="ignore"):
            return literal(np.float16(x.value), FLOAT32) if x.op == "literal" else Expr("to_half", FLOAT32, x)
    if x.dtype == dtype:
        return x
    if x.op == "literal":
        return literal(x.value, dtype)
    if x.dtype == BOOL:
        return where(x, literal(1, dtype), 0)
    return ~equal(x, 0) if dtype == BOOL else Expr("cast", np.dtype(dtype), x)


def _rounded_to_odd(x: Expr) -> Expr:
    """A float64 rounded to odd as a float32, so that rounding it again gives the correctly rounded `x`."""
    nearest = cast(x, FLOAT32)
    back = cast(nearest, FLOAT64)
    truncated = bits(nearest, np.uint32) - cast(apply("fabs", back) > apply("fabs", x), np.uint32)
    return bits(truncated | cast(~equal(back, x), np.uint32), FLOAT32)


def bits(x: Expr, dtype: DTypeLike) -> Expr:
    """The bits of `x`, read as another type of the same width."""
    return literal(x.value.view(dtype), dtype) if x.op == "literal" else Expr("bits", np.dtype(dtype), x)


def number(size: Size, dtype: DTypeLike = INT32) -> Expr:
    """A size or a position as a value."""
    if isinstance(size, int):
        return literal(size, dtype)
    held_as = INT32 if dtype == INT32 or ix.fits(size) else INT64
    return cast(Expr("size", held_as, size), working_type(dtype))


def within(position: Size, limit: Size) -> Expr:
    """`0 <= position < limit`."""
    if ix.is_within(position, limit):
        return TRUE
    if ix.is_within(-1 - position) or ix.is_within(position - limit):
        return FALSE
    return Expr("within", BOOL, position, limit)


def checked(x: Expr, limit: Size) -> Expr:
    """A bounds-checked index. If it is not in `[0, limit)`, 0 is used and the request fails."""
    if x.op == "literal" and not (x.value >= 0 and limit > int(x.value)):
        raise ValueError(f"index {x.value} is out of range for a size of {ix.evaluate(limit)}")
    if limit == 0:  # nothing would be read, so the check would never run
        raise ValueError("every index is out of range for a size of 0")
    return cast(x, INT32) if x.op == "literal" else Expr("checked", INT32, cast(x, INT64), limit)


def equal(a: Operand, b: Operand) -> Expr:
    return apply("equal", a, b)


def is_nan(x: Expr) -> Expr:
    return apply("is_nan", x) if x.dtype.kind == "f" else FALSE


def maximum(a: Expr, b: Operand) -> Expr:
    """The greater of the two, and NaN if either is."""
    a, b = alike(a, b)
    return a | b if a.dtype == BOOL else where((a < b) | is_nan(b), b, a)


def minimum(a: Expr, b: Operand) -> Expr:
    a, b = alike(a, b)
    return a & b if a.dtype == BOOL else where((a > b) | is_nan(b), b, a)


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Horner's rule. The first coefficient is the constant term."""
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], literal(coefficients[-1], x.dtype))


def by_reciprocal(x: Expr) -> Expr:
    """A division by an ordinary literal as a multiplication, for where the last bit does not matter."""
    divisor = x.args[1].value if x.op == "div" and x.dtype == FLOAT32 else None
    return x.args[0] * (1 / divisor) if divisor is not None and 1e-30 < abs(divisor) < 1e30 else x
