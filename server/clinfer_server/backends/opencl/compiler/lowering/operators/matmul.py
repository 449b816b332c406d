"""MatMul and Gemm."""

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal, Tensor, compute
from clinfer_server.backends.opencl.compiler.lowering.contraction import contract
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.target import Target


def matmul(a: Tensor, b: Tensor, target: Target) -> Tensor:
    """`numpy.matmul`, with its broadcasting and its rules for vectors."""
    if min(a.rank, b.rank) == 0 or not ix.same(a.shape[-1], b.shape[max(b.rank - 2, 0)]):
        raise ValueError(f"cannot multiply {views.describe(a.shape)} by {views.describe(b.shape)}")
    batch = views.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    split = len(batch) + len(rows)

    def left(i: Shape, k: Shape) -> Expr:
        return views.broadcast_at(a, (*i[:split], *k), (*batch, *rows, a.shape[-1]))

    def right(i: Shape, k: Shape) -> Expr:
        return views.broadcast_at(b, (*i[: len(batch)], *k, *i[split:]), (*batch, *b.shape[-2:]))

    return contract((*batch, *rows, *columns), a.shape[-1:], left, right, a.dtype, target)


def flipped(x: Tensor, flag: int) -> Tensor:
    return views.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if flag and x.rank > 1 else x


@operator("MatMul")
def matmul_operator(a: Tensor, b: Tensor, *, context: NodeContext) -> Tensor:
    return matmul(a, b, context.target)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    context: NodeContext,
) -> Tensor:
    if a.dtype.kind != "f" and any(factor % 1 or factor < 0 for factor in (alpha, beta)):
        raise Refusal(f"Gemm of {a.dtype} has a kernel for factors that are whole and not negative")
    result = matmul(flipped(a, transA), flipped(b, transB), context.target)

    def element(i: Shape) -> Expr:
        scaled = result[i] * alpha
        return scaled + views.broadcast_at(c, i, result.shape) * beta if c and beta else scaled

    return compute(result.shape, element, a.dtype)
