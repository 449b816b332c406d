"""Surrogates for the operators of classical machine learning, whose rules in ONNX mostly give no shapes."""

from collections.abc import Iterator

from onnx import TensorProto

from clinfer_server.graph.graph import Node
from clinfer_server.graph.limits import MAX_ELEMENTS

DOMAIN = "ai.onnx.ml"

_CLASSIFIERS = ("SVMClassifier", "TreeEnsembleClassifier")
_TARGETS = {"LinearRegressor": "targets", "SVMRegressor": "", "TreeEnsembleRegressor": "n_targets"}
"""By regressor, the attribute that counts its results for each row. Without it there is one."""
_ELEMENTWISE = ("Imputer", "Normalizer", "Scaler")


def has_surrogates(node: Node) -> bool:
    return node.domain == DOMAIN and node.op in (*_CLASSIFIERS, *_TARGETS, *_ELEMENTWISE)


def surrogates(node: Node) -> Iterator[Node]:
    [x], result = node.inputs, node.outputs[-1]
    if node.op in _ELEMENTWISE:
        yield (
            Node("", "Neg", (x,), (result,)) if node.op == "Imputer" else _like(x, result, TensorProto.FLOAT)
        )
        return
    matrix, rows, indices, columns = (f"{__name__}.{part} of {result}" for part in range(4))
    yield Node("", "Flatten", (x,), (matrix,), {"axis": -1})  # a vector is one row
    count = min(max(_column_count(node), 0), MAX_ELEMENTS)
    yield Node("", "RandomUniform", (), (indices,), {"shape": (count,), "dtype": TensorProto.INT64})
    yield Node("", "Gather", (matrix, indices), (columns,), {"axis": 1})
    yield _like(columns, result, TensorProto.FLOAT)
    if node.op in _CLASSIFIERS:
        yield Node("", "ArgMax", (matrix,), (rows,), {"axis": 1, "keepdims": 0})
        is_text = bool(node.attributes.get("classlabels_strings"))
        yield _like(rows, node.outputs[0], TensorProto.STRING if is_text else TensorProto.INT64)


def _column_count(node: Node) -> int:
    if node.op in _TARGETS:
        return int(node.attributes.get(_TARGETS[node.op], 1))
    classes = sum(len(labels) for key, labels in node.attributes.items() if key.startswith("classlabels_"))
    # Without probabilities, a support vector machine scores each pair of classes.
    scores_pairs = any(node.attributes.get("vectors_per_class", ())) and not node.attributes.get("prob_a")
    return classes * (classes - 1) // 2 if scores_pairs and classes > 2 else classes


def _like(tensor: str, result: str, element_type: int) -> Node:
    return Node("", "RandomUniformLike", (tensor,), (result,), {"dtype": element_type})
