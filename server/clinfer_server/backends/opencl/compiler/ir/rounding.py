"""Keeping fused multiply-adds out of the operands of discontinuous operators, such as Floor and Less.

A fused multiply-add does not round its product. That last bit can move such an operator's result by a whole
step, which would then depend on fusion and differ from the host's.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size


def discontinuous(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """The function, with `rounds_products` set on all that feeds it, back to the nearest anchors."""

    @wraps(function)
    def strict(*operands: Expr, **attributes: Any) -> Expr:
        pending = [load.tensor for load in ex.loads_in(*(x for x in operands if x.dtype.kind == "f"))]
        while pending:
            tensor = pending.pop()
            if not (tensor.rounds_products or tensor.is_anchor):
                tensor.rounds_products = True
                pending += tensor.sources
        return function(*map(with_rounded_products, operands), **attributes)

    return strict


def with_rounded_products(expr: Expr, kept: Iterable[Expr] = ()) -> Expr:
    """The expression with a fence on each product that is added, other than inside those in `kept`."""
    return _ProductRounder(kept)(expr)


class _ProductRounder(ex.Rewriter):
    def __init__(self, kept: Iterable[Expr]) -> None:
        super().__init__()
        self._kept = set(kept)

    def skips(self, expr: Expr) -> bool:
        return expr.op == "load" or expr in self._kept

    def size(self, size: Size) -> Size:
        return size

    def replace(self, expr: Expr) -> Expr:
        if expr.op not in ("add", "sub") or expr.dtype.kind != "f":
            return expr
        return ex.apply(expr.op, *(ex.apply("fence", x) if _is_product(x) else x for x in expr.args))


def _is_product(x: Expr) -> bool:
    return x.op == "mul" or (x.op == "neg" and _is_product(x.args[0]))
