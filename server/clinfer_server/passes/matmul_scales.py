"""Moves a scalar factor from the operands of a matmul of two activations to its result.

Exporters scale attention's queries and keys, which costs a kernel for each. After the matmul, the factor
is fused into its epilogue. A float16 result might overflow without it, so there the keys' factor goes to the
queries instead: a decoder's step has one query, and a whole cache of keys.
"""

from dataclasses import replace

import numpy as np

from clinfer_server.graph import Node
from clinfer_server.passes.editor import Editor

_VIEWS = ("Transpose", "Reshape", "Squeeze", "Unsqueeze")
_LARGEST_FACTOR = 2.0**12
"""A factor further from 1 than this may be what keeps the matmul in range."""

_LONGEST_FORMULA = 12


def move_matmul_scales(editor: Editor) -> None:
    for node in editor.nodes("MatMul"):
        info = editor.tensors.get(node.outputs[0])
        if (
            info is None
            or info.dtype.char not in "ef"
            or any(name in editor.constants for name in node.inputs)
        ):
            continue
        if node.inputs[0] == node.inputs[1]:
            continue
        if info.dtype == np.float16:
            _move_to_left(editor, node)
            continue
        matmul = node
        for side in (0, 1):
            if found := _scaling(editor, matmul.inputs[side], editor.rank(node.outputs[0]) or 0):
                matmul = _moved(editor, matmul, *found)


def _move_to_left(editor: Editor, matmul: Node) -> None:
    """Only if both operands are scaled, and the right one down, so that no value grows."""
    left, right = (_scaling(editor, name, editor.rank(matmul.inputs[0]) or 0) for name in matmul.inputs)
    if not (left and right):
        return
    scaling, source, factor = right
    if factor in editor.constants and (abs(editor.constants[factor].item()) <= 1) == (scaling.op == "Mul"):
        scaled = editor.fresh(f"{matmul.inputs[0]}/scaled")
        moved = replace(scaling, inputs=(matmul.inputs[0], factor), outputs=(scaled,))
        editor.replace(matmul, moved, replace(matmul, inputs=(scaled, matmul.inputs[1])))
        editor.redirect(scaling.outputs[0], source)
        editor.replace(scaling)


def _scaling(editor: Editor, name: str, result_rank: int) -> tuple[Node, str, str] | None:
    """The Mul or Div behind an operand whose values nothing else sees, with its tensor and its factor."""
    while name not in editor.outputs and sum(each.op != "Shape" for each in editor.readers(name)) == 1:
        node = editor.producer(name, "Mul", "Div", *_VIEWS)
        if node is None:
            break
        if node.op in _VIEWS:
            name = node.inputs[0]
            continue
        for source, factor in (node.inputs, node.inputs[::-1])[: 2 if node.op == "Mul" else 1]:
            info = editor.tensors.get(factor)
            shape = info.shape if info else None
            if shape is None or set(shape) - {1} or len(shape) > min(editor.rank(source) or 0, result_rank):
                continue
            if _is_moderate(editor, factor):
                return node, source, factor
        break
    return None


def _is_moderate(editor: Editor, factor: str) -> bool:
    """Whether the factor is a constant near 1, or a short formula of sizes."""
    if factor in editor.constants:
        return bool(1 / _LARGEST_FACTOR <= abs(editor.constants[factor].item()) <= _LARGEST_FACTOR)
    pending = [factor]
    for _ in range(_LONGEST_FORMULA):
        node = editor.producer(pending.pop())
        if node is None or any(node.subgraphs):
            return False
        if node.op != "Shape":
            pending += (name for name in node.reads if name not in editor.constants)
        if not pending:
            return True
    return False


def _moved(editor: Editor, matmul: Node, scaling: Node, source: str, factor: str) -> Node:
    result = matmul.outputs[0]
    unscaled = editor.fresh(f"{result}/unscaled")
    inputs = tuple(source if name == scaling.outputs[0] else name for name in matmul.inputs)
    moved = replace(matmul, inputs=inputs, outputs=(unscaled,))
    editor.replace(matmul, moved, replace(scaling, inputs=(unscaled, factor), outputs=(result,)))
    editor.redirect(scaling.outputs[0], source)
    editor.replace(scaling)
    return moved
