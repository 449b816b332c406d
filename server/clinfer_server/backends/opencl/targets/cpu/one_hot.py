"""A matmul of one-hot rows by weights, rewritten as a gather of the weights' rows (an embedding)."""

import numpy as np

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Map


def as_gather(a: Expr, b: Expr, k: Variable) -> Expr | None:
    """The sum of `a * b` over `k` without a loop, if `a` is 1 where an integer equals `k`, and else 0."""
    if b.op != "load" or not isinstance(b.tensor, Constant):
        return None
    a = _definition(a)
    if a.op != "where" or (a.args[1].value, a.args[2].value) != (1, 0):
        return None
    condition = _definition(a.args[0])
    if condition.op != "equal":
        return None
    index, counter = sorted(condition.args, key=lambda side: k in side.variables)
    if k in index.variables or index.dtype.kind not in "iu" or not _is_iota(counter, k):
        return None
    if not np.isfinite(b.tensor.make()).all():  # 0 times infinity is not 0
        return None
    index = ex.cast(index, ex.INT64)
    is_hot = (index >= 0) & (index < ex.number(k.extent, ex.INT64))
    row = ex.as_index(ex.cast(ex.where(is_hot, index, 0), ex.INT32))
    return ex.where(is_hot, ex.substitute(b, {k: row}), 0)


def _definition(value: Expr) -> Expr:
    if value.op == "load" and value.mask is ex.TRUE and isinstance(value.tensor, Map):
        return value.tensor.at(value.index)
    return value


def _is_iota(value: Expr, k: Variable) -> bool:
    """Whether the value is `k` itself."""
    if value is ex.number(k.index, value.dtype):
        return True
    if value.op != "load" or value.mask is not ex.TRUE or not isinstance(table := value.tensor, Constant):
        return False
    is_whole = value.address == k.index and table.size == k.extent
    return is_whole and np.array_equal(table.make().ravel(), np.arange(int(table.size)))
