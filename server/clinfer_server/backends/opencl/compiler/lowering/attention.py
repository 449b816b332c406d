"""Pattern matching for attention: a matmul whose left operand is the softmax of another matmul's rows."""

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Map, Matmul, Reduce, Tensor

_MAX_DISTANCE = 20
"""How many tensors may lie between the two matmuls."""

_DOT = Expr("named", ex.FLOAT32, "dot")


class Attention(Matmul):
    """`softmax(score(sum of query * key over head)) @ b`, with the scores never stored.

    With `zeroes_nan`, a row whose softmax is NaN, as when all of it is masked, counts as zeros.
    So does a row for which `is_dropped` holds, which is left to `finish`.
    """

    is_dropped = ex.FALSE

    def __init__(
        self, outer: Matmul, head: Variable, query: Expr, key: Expr, score: Expr, *, zeroes_nan: bool
    ) -> None:
        super().__init__(outer.axes, outer.k, outer.columns, query, outer.b, method="attention")
        self.head, self.key, self._score, self.zeroes_nan = head, key, score, zeroes_nan

    @property
    def factors(self) -> tuple[Expr, ...]:
        return self.a, self.key, self.b

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.factors, self._score

    @property
    def flops(self) -> ix.Size:
        scores = ix.count((*self.batch, *self.rows, *self.k))
        return 2 * scores * (self.head.extent + self.columns[0].extent)

    @property
    def may_be_masked(self) -> bool:
        """Whether a key that is masked for a dot product of zero is masked for any ordinary one."""
        return bool(self._score.variables) and _follows_linearly(self._score)

    def finish(self, result: Expr) -> Expr:
        return ex.where(self.is_dropped, 0, result)

    def score(self, at: ex.Rewriter, dot: Expr) -> Expr:
        class WithDot(ex.Rewriter):
            def replace(self, expr: Expr) -> Expr:
                return dot if expr is _DOT else ex.by_reciprocal(expr)

        return WithDot()(at(self._score))


def as_attention(outer: Matmul, max_head_size: int) -> Attention | None:
    """The two matmuls and the softmax as one node, if `outer` ends that pattern."""
    if len(outer.k) != 1 or not _fits(outer.columns, max_head_size):
        return None
    (key,) = outer.k
    found = _path_to_scores(outer.a, ix.evaluate(ix.count((*outer.batch, *outer.rows, key))))
    if found is None or not _fits(found[0].k, max_head_size):
        return None
    inner, between = found

    def inline(expr: Expr) -> Expr:
        def definition(load: Expr) -> Expr:
            tensor = load.tensor
            is_plain = tensor in between and load.mask is ex.TRUE
            return inline(tensor.at(load.index)) if is_plain and isinstance(tensor, Map) else load

        return ex.rewrite(expr, loads=definition)

    def reduces(load: Expr, term: Expr, identity: float) -> bool:
        tensor = load.tensor if load.op == "load" else None
        if not isinstance(tensor, Reduce) or [axis.extent for axis in tensor.reduced] != [key.extent]:
            return False
        own = inline(ex.substitute(tensor.at(load.index), {tensor.reduced[0]: key.index}))
        return own is term and key not in load.variables and tensor.combiner.identity.value == identity

    weights = _unrounded(inline(outer.a))
    is_dropped = ex.FALSE
    if weights.op == "where" and weights.args[1].value == 0 and key not in weights.args[0].variables:
        is_dropped, weights = weights.args[0], _unrounded(weights.args[2])  # ONNX's Attention, with a mask
    is_zeroed = weights.op == "where" and weights is ex.where(ex.is_nan(weights.args[2]), 0, weights.args[2])
    match _unrounded(weights.args[2]) if is_zeroed else weights:
        case Expr(
            op="mul",
            args=(
                Expr(op="exp", args=(Expr(op="sub", args=(score, maximum)),)) as power,
                Expr(op="div", args=(one, total)),
            ),
        ):
            if not (one.value == 1 and reduces(maximum, score, float("-inf")) and reduces(total, power, 0)):
                return None
        case _:
            return None
    dots = [load for load in ex.loads_in(score) if load.tensor is inner or load.tensor in between]
    if len(dots) != 1 or dots[0].tensor is not inner or dots[0].mask is not ex.TRUE:
        return None
    at = ex.Substituter(dict(zip(inner.axes, dots[0].index, strict=True)))
    query, keys = sorted((at(inner.a), at(inner.b)), key=lambda operand: key in operand.variables)
    if key in query.variables or not keys.variables.isdisjoint(outer.rows):
        return None
    score = ex.rewrite(score, loads=lambda load: _DOT if load is dots[0] else load)
    attention = Attention(outer, inner.k[0], query, keys, score, zeroes_nan=is_zeroed)
    attention.is_dropped = is_dropped
    return attention


def _follows_linearly(score: Expr) -> bool:
    """Whether the score moves by no more than a multiple of the dot product."""

    def has_dot(expr: Expr) -> bool:
        return _DOT in ex.walk(expr)

    def is_linear(part: Expr) -> bool:
        if part.op == "mul":
            return not all(map(has_dot, part.args))
        if part.op in ("div", "where"):
            return not has_dot(part.args[part.op == "div"])
        return part is _DOT or part.op in ("add", "sub", "tanh")

    return all(map(is_linear, filter(has_dot, ex.walk(score))))


def _unrounded(weights: Expr) -> Expr:
    """A float16 file rounds the softmax's results, which a kernel that never stores them need not do."""
    return _unrounded(weights.args[0]) if weights.op == "to_half" else weights


def _fits(axes: tuple[Variable, ...], limit: int) -> bool:
    """Whether the head size is whole fragments or vectors, and small enough for local memory."""
    return len(axes) == 1 and isinstance(size := axes[0].extent, int) and size <= limit and size % 8 == 0


def _path_to_scores(weights: Expr, size: int) -> tuple[Matmul, set[Tensor]] | None:
    """The nearest float32 matmul of that size behind the weights, and the tensors made from it.

    The size is the example's, since a mask may give the same length another symbol.
    """
    pending = {load.tensor for load in ex.loads_in(weights)}
    passed: list[Tensor] = []
    while pending and len(passed) < _MAX_DISTANCE:
        pending.remove(newest := max(pending, key=lambda tensor: tensor.serial))
        if (
            type(newest) is Matmul
            and not newest.dot
            and ix.evaluate(newest.size) == size
            and newest.dtype == ex.FLOAT32
        ):
            between: set[Tensor] = set()
            for tensor in reversed(passed):
                if any(source is newest or source in between for source in tensor.sources):
                    between.add(tensor)
            return newest, between
        if isinstance(newest, Map | Reduce):
            passed.append(newest)
            pending.update(newest.sources)
    return None
