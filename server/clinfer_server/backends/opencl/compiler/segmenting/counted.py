"""Counted operators: those whose results have a size that depends on the data.

On the device, such an operator makes its rows in a tensor of the greatest size that they can have, and their
count as one more output. The host reads the count, and later segments see only so many rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from clinfer_server.graph import Node
from clinfer_server.graph.emitter import Emitter

_Rewrite = Callable[[Node, Emitter, str], Sequence[str]]
"""Emits a node's bounded form, given its count's name, and returns the outputs that the count trims."""


def _suppression(node: Node, out: Emitter, count: str) -> Sequence[str]:
    out.nodes.append(replace(node, outputs=(*node.outputs, count)))
    return node.outputs


def _non_zero(node: Node, out: Emitter, count: str) -> Sequence[str]:
    rows = out.names.fresh(f"{node.name}/rows")
    out.nodes.append(replace(node, outputs=(rows, count)))
    out.emit("Transpose", rows, output=node.outputs[0])
    return [rows]


def _compress(node: Node, out: Emitter, count: str) -> Sequence[str]:
    positions = out.names.fresh(f"{node.name}/positions")
    out.nodes.append(replace(node, outputs=(positions, count)))
    _take(node, out, positions)
    return [positions]


def _unique(node: Node, out: Emitter, count: str) -> Sequence[str]:
    values, firsts, inverse, occurrences = (*node.outputs, "", "", "")[:4]
    firsts = firsts or out.names.fresh(f"{node.name}/firsts")
    out.nodes.append(replace(node, outputs=("", firsts, inverse, occurrences, count)))
    if values:
        _take(node, out, firsts)
    return [name for name in (firsts, occurrences) if name]


def _take(node: Node, out: Emitter, positions: str) -> None:
    """The first output, as slices of the first input along the node's axis, or else of its elements."""
    x, axis = node.inputs[0], node.attributes.get("axis")
    if axis is None:
        x = out.emit("Reshape", x, np.array([-1], np.int64))
    out.emit("Gather", x, positions, output=node.outputs[0], axis=axis or 0)


COUNTED: dict[str, _Rewrite] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
    "NonZero": _non_zero,
    "Unique": _unique,
}


def mask_of(node: Node) -> str:
    """The tensor whose true elements a counted operator counts, if that is what it does."""
    return node.inputs[-1] if node.op in ("Compress", "NonZero") else ""
