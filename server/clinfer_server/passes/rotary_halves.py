"""Rewrites rotary embedding as transformers spells it, `x * cos + rotate_half(x) * sin`, so that it fuses.

`rotate_half` concatenates the negated second half of each head with the first, which takes kernels of its
own. With each head seen as [2, half], that is a view which swaps the rows, and a sign on the sines.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph import Node
from clinfer_server.passes.editor import Editor

_OLDEST_OPSET = 10
"""The first in which Slice has steps."""
_LONGEST_FORMULA = 3
_END = np.iinfo(np.int64).max


def fuse_rotary_halves(editor: Editor) -> None:
    for node in editor.nodes("Add") if editor.opsets.get("", 0) >= _OLDEST_OPSET else ():
        if found := next(_matches(editor, node), None):
            _rewrite(editor, node, *found)


def _matches(editor: Editor, add: Node) -> Iterator[tuple[str, str, str]]:
    """`x`, and the cosines and sines, which have its rank and its last size."""
    for first, second in (add.inputs, add.inputs[::-1]):
        for x, cos in _factors(editor, first):
            for rotated, sin in _factors(editor, second):
                forms = {(editor.rank(name), _size(editor, name, -1)) for name in (x, cos, sin)}
                if len(forms) == 1 and _is_rotated(editor, rotated, x):
                    yield x, cos, sin


def _factors(editor: Editor, name: str) -> list[tuple[str, ...]]:
    node = editor.producer(name, "Mul")
    return [node.inputs, node.inputs[::-1]] if node and editor.has_one_reader(name) else []


def _is_rotated(editor: Editor, name: str, x: str) -> bool:
    concat, rank, size = editor.producer(name, "Concat"), editor.rank(x), _size(editor, x, -1)
    if not (concat and rank and size and size % 2 == 0 and len(concat.inputs) == 2):
        return False

    def bounds(part: str) -> tuple[int, int] | None:
        """Of a slice of `x` along its last axis."""
        node = editor.producer(part, "Slice")
        if not node or node.inputs[0] != x or len(node.inputs) < 4:
            return None
        start, end, axis, step, *_ = (*(_number(editor, each) for each in node.inputs[1:] if each), 1, 1)
        is_plain = node.inputs[3] and axis in (-1, rank - 1) and step == 1
        return (start, min(end, size)) if is_plain and start is not None and end is not None else None

    negated = editor.producer(concat.inputs[0], "Neg")
    halves = negated and (bounds(concat.inputs[1]), bounds(negated.inputs[0]))
    return concat.attributes["axis"] in (-1, rank - 1) and halves == ((0, size // 2), (size // 2, size))


def _size(editor: Editor, name: str, axis: int) -> int | None:
    shape = (info.shape or ()) if (info := editor.tensors.get(name)) else ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None


def _number(editor: Editor, name: str, depth: int = _LONGEST_FORMULA) -> int | None:
    """A constant, or a fixed size over a constant, which PyTorch's tracer leaves to be computed."""
    if (value := editor.constants.get(name)) is not None:
        return int(value.item()) if value.size == 1 and value.dtype.kind == "i" else None
    node = editor.producer(name, "Div", "Gather", "Unsqueeze") if depth else None
    if node is None:
        return None
    if node.op == "Unsqueeze":
        return _number(editor, node.inputs[0], depth - 1)
    if (second := _number(editor, node.inputs[1], 0)) is None:
        return None
    if node.op == "Div":
        first = _number(editor, node.inputs[0], depth - 1)
        return first // second if first is not None and first >= 0 and second > 0 else None
    shape = editor.producer(node.inputs[0], "Shape")
    is_whole = shape and not shape.attributes.get("start") and "end" not in shape.attributes
    return _size(editor, shape.inputs[0], second) if shape and is_whole else None


def _rewrite(editor: Editor, add: Node, x: str, cos: str, sin: str) -> None:
    rank, size, nodes = editor.rank(x) or 0, _size(editor, x, -1) or 0, list[Node]()

    def emit(op: str, *inputs: str | list[int] | Array, **attributes: Any) -> str:
        names = [
            y if isinstance(y, str) else editor.add_constant(f"{add.name}/{op}", np.array(y)) for y in inputs
        ]
        nodes.append(editor.new_node(add, op, names, **attributes))
        return nodes[-1].outputs[0]

    leading, signs = [0] * (rank - 1), np.array([[-1], [1]], editor.tensors[x].dtype)
    pairs, cos, sin = (emit("Reshape", each, [*leading, 2, size // 2]) for each in (x, cos, sin))
    swapped, sin = emit("Slice", pairs, [-1], [-_END], [rank - 1], [-1]), emit("Mul", sin, signs)
    turned = emit("Add", emit("Mul", pairs, cos), emit("Mul", swapped, sin))
    emit("Reshape", turned, [*leading, size], output=add.outputs[0])
    editor.replace(add, *nodes)
