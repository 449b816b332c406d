"""The nodes that follow a text model: pooling into `embedding`, or a reranker's `score`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clinfer.errors import InvalidArgumentError, UnsupportedError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.formats.validation import validated
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.declarations import as_declared
from clinfer_server.graph.structure import names_in_use
from clinfer_server.media.preprocessor import EMBEDDING, SCORE
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.known_tensors import KnownTensors

_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
_POOLED = "sentence_embedding"
"""In an export of all of a sentence-transformers model."""
_LOGITS = "logits"
_SMALLEST_NORM = 1e-12


class Dense(NamedTuple):
    weight: Array
    """[out, in]"""
    bias: Array | None
    activation: str


@dataclass(frozen=True)
class Head:
    pooling: tuple[str, ...] | None = None
    """The modes, whose results are joined. None if nothing says, and empty for no pooling."""
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    truncate_dim: int | None = None
    """How many of an embedding's values are kept, once it is normalised."""
    score_activation: str = "Sigmoid"
    overrides_export: bool = False
    """Whether to pool even if the model gives a sentence's embedding itself."""


def with_head(graph: Graph, head: Head, mask: str | None) -> Graph:
    """The graph with one more output, if it is an embedder or a reranker. `mask` is its attention mask."""
    outputs = {name: as_declared(graph.tensors[name], graph) for name in graph.outputs}
    out = Builder(Node("head", "", (), ()), names_in_use(graph), KnownTensors(graph))
    try:
        name, result = _head(out, head, outputs, mask)
    except ValueError as error:
        raise UnsupportedError(f"cannot pool this model's tokens: {error}") from None
    if not result:
        return graph
    if out.names.fresh(name) != name:
        raise UnsupportedError(f'the model has a tensor {name!r} of its own; set `pooling` to "none"')
    out.emit("Identity", result, output=name)
    extended = replace(
        graph,
        nodes=(*graph.nodes, *out.nodes),
        outputs=(*graph.outputs, name),
        constants={**graph.constants, **out.constants},
        tensors={**graph.tensors, **outputs},
    )
    return validated(extended)


def _head(out: Builder, head: Head, outputs: dict[str, TensorInfo], mask: str | None) -> tuple[str, str]:
    """The new output's name, and the tensor that it is. Both are empty if there is none."""
    if head.pooling == ():
        return "", ""
    if _POOLED in outputs and not head.overrides_export:
        return EMBEDDING, _finished(out, out.widened(_POOLED), replace(head, dense=()))
    named = [name for name in _HIDDEN_STATES if name in outputs]
    if head.pooling:
        hidden = named or [name for name, info in outputs.items() if len(info.shape or ()) == 3]
        if not hidden:
            raise ValueError(f"none of its outputs, {list(outputs)}, has a vector for each token")
        return EMBEDDING, _finished(out, _pooled(out, out.widened(hidden[0]), mask, head.pooling), head)
    if _LOGITS in outputs:
        if (outputs[_LOGITS].shape or ())[1:] != (1,):
            return "", ""
        return SCORE, out.emit(head.score_activation, out.emit("Squeeze", out.widened(_LOGITS), axes=[1]))
    if named:
        raise InvalidArgumentError(
            "nothing says how this model's tokens become an embedding: it has no modules.json with a Pooling "
            'module. In the settings file, set `pooling` to "mean", "cls" or "last", as the model\'s card '
            'says, or to "none" for a vector for each token'
        )
    return "", ""


def _pooled(out: Builder, hidden: str, mask: str | None, modes: tuple[str, ...]) -> str:
    """Tokens are chosen by Where, since a padded one may hold NaN."""
    dtype = out.dtype(hidden)
    zero = np.zeros((), dtype)
    if mask:
        ones = out.emit("Unsqueeze", out.cast(mask, dtype), axes=[2])
    else:
        ones = out.emit("Expand", zero + 1, out.emit("Shape", hidden))
    is_token = out.emit("Greater", ones, zero)

    def total(x: str, where: str = is_token) -> str:
        return out.emit("ReduceSum", out.emit("Where", where, x, zero), axes=[1], keepdims=0)

    def pooled(mode: str) -> str:
        if mode == "cls":
            return out.emit("Gather", hidden, np.int64(0), axis=1)
        if mode == "max":
            return out.emit(
                "ReduceMax", out.emit("Where", is_token, hidden, zero - np.inf), axes=[1], keepdims=0
            )
        if mode in ("mean", "mean_sqrt_len"):
            count = total(ones)
            return out.emit("Div", total(hidden), count if mode == "mean" else out.emit("Sqrt", count))
        places = out.emit("CumSum", ones, np.int64(1))
        if mode == "weighted_mean":
            return out.emit("Div", total(out.emit("Mul", hidden, places)), total(places))
        is_last = out.emit("Equal", places, out.emit("Unsqueeze", total(ones), axes=[1]))
        return total(hidden, out.emit("And", is_token, is_last))

    return out.emit("Concat", *map(pooled, modes), axis=1)


def _finished(out: Builder, x: str, head: Head) -> str:
    x = out.cast(x, np.float32)
    for weight, bias, activation in head.dense:
        x = out.emit("MatMul", x, np.ascontiguousarray(weight.T))
        x = out.emit(activation, x if bias is None else out.emit("Add", x, bias))
    if head.normalize:
        norm = out.emit("ReduceL2", x, axes=[1])
        x = out.emit("Div", x, out.emit("Max", norm, np.float32(_SMALLEST_NORM)))
    if head.truncate_dim:
        x = out.emit("Slice", x, *np.array([[0], [head.truncate_dim], [1]], np.int64))
    return x
