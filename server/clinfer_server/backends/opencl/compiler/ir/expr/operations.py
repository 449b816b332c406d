"""The table of scalar operations: each as OpenCL C, and as NumPy for constant folding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    source: str
    """OpenCL C that works for scalars and for vectors."""
    fold: Callable[..., Any]
    compares: bool = False
    scalar_types: tuple[type, ...] = ()
    """Types for which it is called on one component at a time, because a driver's vector form is faulty."""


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
    # A compiler may fuse a product with this addition, but not with the next. Only -0 changes, to 0.
    "fence": Operation("{0} + 0", np.positive),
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
    # On PoCL 3.1, one component of these can spoil its neighbours, or keep `fmod` from ever returning.
    "pow": Operation("pow({0}, {1})", np.power, scalar_types=(np.float64,)),
    "fmod": Operation("fmod({0}, {1})", np.fmod, scalar_types=(np.float32, np.float64)),
    "erf": Operation("erf({0})", math.erf),
    "half_exp2": Operation("half_exp2({0})", np.exp2),
    "fmin": Operation("fmin({0}, {1})", np.fmin),
    "half_recip": Operation("half_recip({0})", np.reciprocal),
    **{name: Operation(name + "({0})", getattr(np, name)) for name in (*_SAME_NAME, *_ANGLES)},
    **{"a" + name: Operation("a" + name + "({0})", getattr(np, "arc" + name)) for name in _ANGLES},
}
