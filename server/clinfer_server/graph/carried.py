"""The shapes that a Loop's carried values have in every turn, which ONNX's inference does not look for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from clinfer.tensor_info import TensorInfo
from clinfer_server.graph.graph import Graph
from clinfer_server.graph.structure import all_nodes


class _Value(NamedTuple):
    """The names of one carried value."""

    initial: str
    before_turn: str
    after_turn: str
    final: str


class CarriedShapes:
    """A proof by induction: assume the initial shapes, and open each size that a turn changes."""

    def __init__(self, graph: Graph) -> None:
        self._values = [
            _Value(*names)
            for node in all_nodes(graph)
            if (node.domain, node.op) == ("", "Loop")
            for body in node.subgraphs
            for names in zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs, strict=False)
        ]
        self._initial: dict[_Value, TensorInfo] = {}
        self._assumed: dict[_Value, TensorInfo] = {}

    @property
    def assumptions(self) -> dict[str, TensorInfo]:
        return {
            name: replace(info, name=name)
            for value, info in self._assumed.items()
            for name in (value.before_turn, value.final)
            if name and info.shape is not None
        }

    def revise(self, found: Mapping[str, TensorInfo]) -> bool:
        """Take in what was inferred from the assumptions. False if that bears them all out."""
        initial = {value: found[value.initial] for value in self._values if value.initial in found}
        before = self._assumed
        if initial != self._initial:
            # These come from another Loop, and have to settle before a turn's results mean anything.
            self._assumed = {
                value: before[value] if self._initial.get(value) == info else info
                for value, info in initial.items()
            }
            self._initial = initial
            return True
        self._assumed = {value: _common(info, found.get(value.after_turn)) for value, info in before.items()}
        return self._assumed != before


def _common(info: TensorInfo, other: TensorInfo | None) -> TensorInfo:
    if info.shape is None or other is None or other.shape is None or len(info.shape) != len(other.shape):
        return replace(info, shape=None)
    sizes = zip(info.shape, other.shape, strict=True)
    return replace(info, shape=tuple(size if size == again else None for size, again in sizes))
