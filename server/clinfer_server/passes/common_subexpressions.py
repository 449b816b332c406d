"""Common-subexpression elimination by value numbering. Equal small constants are merged first."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from clinfer_server.graph import Node
from clinfer_server.passes.editor import Editor

_MOST_COMPARED_ELEMENTS = 64


def eliminate_common_subexpressions(editor: Editor) -> None:
    constants: dict[Hashable, str] = {}
    for name, value in list(editor.own_constants.items()):
        if value.size <= _MOST_COMPARED_ELEMENTS and editor.is_used(name):
            first = constants.setdefault(_key(value), name)
            if first != name:
                editor.redirect(name, first)

    nodes: dict[Hashable, Node] = {}
    for node in editor.nodes():
        if node.may_be_random or any(node.subgraphs):
            continue
        attributes = frozenset((key, _key(value)) for key, value in node.attributes.items())
        original = nodes.setdefault((node.op, node.inputs, tuple(map(bool, node.outputs)), attributes), node)
        if original is not node and editor.outputs.isdisjoint(node.outputs):
            for name, source in zip(node.outputs, original.outputs, strict=True):
                editor.redirect(name, source)
            editor.replace(node)


def _key(value: Any) -> Hashable:
    """A hashable form that is stricter than ==: 0.0 and -0.0 differ."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return tuple(map(_key, value)) if isinstance(value, tuple) else repr(value)
