"""Infers the shapes of loop-carried values by fixed-point iteration, which ONNX's inference does not do."""

from collections.abc import Mapping
from dataclasses import replace

from clinfer.tensor_info import TensorInfo
from clinfer_server.graph.graph import Graph
from clinfer_server.graph.loops import LoopCarried, is_loop, loop_carried
from clinfer_server.graph.structure import all_nodes


class LoopCarriedShapes:
    """Assumes the initial shapes, then opens each size that an iteration changes, until none does."""

    def __init__(self, graph: Graph) -> None:
        self._values = [value for node in filter(is_loop, all_nodes(graph)) for value in loop_carried(node)]
        self._initial: dict[LoopCarried, TensorInfo] = {}
        self._assumed: dict[LoopCarried, TensorInfo] = {}

    @property
    def assumptions(self) -> dict[str, TensorInfo]:
        return {
            name: replace(info, name=name)
            for value, info in self._assumed.items()
            for name in (value.body_input, value.final)
            if name and info.shape is not None
        }

    def revise(self, found: Mapping[str, TensorInfo]) -> bool:
        """Update the assumptions with what was inferred from them. False at the fixed point."""
        initial = {value: found[value.initial] for value in self._values if value.initial in found}
        before = self._assumed
        if initial != self._initial:
            # An earlier Loop's outputs have changed. They must converge before this body's are used.
            self._assumed = {
                value: before[value] if self._initial.get(value) == info else info
                for value, info in initial.items()
            }
            self._initial = initial
            return True
        self._assumed = {value: _join(info, found.get(value.body_output)) for value, info in before.items()}
        return self._assumed != before


def _join(info: TensorInfo, other: TensorInfo | None) -> TensorInfo:
    if info.shape is None or other is None or other.shape is None or len(info.shape) != len(other.shape):
        return replace(info, shape=None)
    sizes = zip(info.shape, other.shape, strict=True)
    return replace(info, shape=tuple(size if size == again else None for size, again in sizes))
