"""Einsum, as pairwise contractions from left to right."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.reductions import reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor
from clinfer_server.backends.opencl.compiler.ir.views import describe
from clinfer_server.backends.opencl.compiler.lowering.contraction import contract
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.target import Target

_Label = str | int
"""A letter, or one of an ellipsis's axes counted from its end."""


class _Term(NamedTuple):
    tensor: Tensor
    labels: Sequence[_Label]

    def at(self, place: dict[_Label, Size]) -> Expr:
        axes = zip(self.labels, self.tensor.shape, strict=True)
        return self.tensor[[0 if ix.same(size, 1) else place[label] for label, size in axes]]


def _labels(term: str, ellipsis: int) -> list[_Label]:
    before, dots, after = term.partition("...")
    return [*before, *range(-ellipsis if dots else 0, 0), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], list[_Label]]:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    texts = inputs.split(",")
    terms = [
        _Term(x, _labels(text, x.rank + 3 - len(text))) for x, text in zip(operands, texts, strict=False)
    ]
    if not arrow:
        output = "..." + "".join(
            sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        )
    known = {label for term in terms for label in term.labels}
    result = _labels(output, sum(isinstance(label, int) for label in known))
    fits = len(texts) == len(operands) and all(len(term.labels) == term.tensor.rank for term in terms)
    if not fits or len(known.intersection(result)) != len(result):
        raise ValueError(f"{equation!r} does not suit {', '.join(describe(x.shape) for x in operands)}")
    return terms, result


def _summed(terms: Sequence[_Term], kept: Sequence[_Label], dtype: DType, target: Target) -> _Term:
    """The product of one or two terms, summed over every label that is not `kept`."""
    sizes: dict[_Label, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            (sizes[label],) = views.broadcast_shapes((sizes.get(label, 1),), (size,))
    outer, inner = (
        [label for label in kept if label in sizes],
        [label for label in sizes if label not in kept],
    )

    def read(term: _Term, index: Shape, step: Shape) -> Expr:
        return term.at(dict(zip((*outer, *inner), (*index, *step), strict=True)))

    shape, k_shape = ([sizes[label] for label in labels] for labels in (outer, inner))
    first, last = partial(read, terms[0]), partial(read, terms[-1])
    if len(terms) == 1:
        return _Term(reduction("sum", shape, k_shape, first, dtype), outer)
    return _Term(contract(shape, k_shape, first, last, dtype, target), outer)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str, context: NodeContext) -> Tensor:
    terms, output = _parse(equation, operands)
    while True:
        pair, rest = terms[:2], terms[2:]
        needed = dict.fromkeys([*output, *(label for term in rest for label in term.labels)])
        dtype = ex.working_type(operands[0].dtype) if rest else operands[0].dtype
        terms = [_summed(pair, list(needed), dtype, context.target), *rest]
        if not rest:
            return terms[0].tensor
