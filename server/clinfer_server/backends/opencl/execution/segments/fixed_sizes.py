"""Passing on the sizes that a segment's compile finds to be fixed, so that later ones have them as literals.

Shape inference loses many sizes in a detector, such as the channels after a computed Pad.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl.compiler.segmenting.split import SegmentGraph
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.plan import OpenCLPlan


class FixedSizes:
    """Only a segment's first plan counts. A size that varies after all costs a compile, and nothing else."""

    def __init__(self) -> None:
        self._shapes: dict[str, tuple[int | None, ...]] = {}
        self._met: set[OpenCLExecutable] = set()

    def declare(self, segment: OpenCLExecutable, inputs: Sequence[Array]) -> None:
        if segment not in self._met:
            graph = segment.graph
            known = {
                name: TensorInfo(name, array.dtype, self._shapes[name])
                for name, array in zip(graph.inputs, inputs, strict=True)
                if name in self._shapes
            }
            segment.graph = replace(graph, tensors={**graph.tensors, **known})

    def learn(self, segment: OpenCLExecutable, inputs: Sequence[Array], plan: OpenCLPlan) -> None:
        """An input's size of 0 is always a literal, so a plan for an empty one tells nothing."""
        if segment not in self._met and all(array.size for array in inputs):
            graph = cast(SegmentGraph, segment.graph)
            trimmed = {name for names in graph.counts.values() for name in names}
            for name, shape in zip(graph.outputs, plan.compiled.template.fixed_shapes, strict=True):
                if name in graph.outlines:
                    self._shapes[graph.outlines[name]] = shape[:-1]
                else:
                    self._shapes[name] = (None, *shape[1:]) if name in trimmed else shape
        self._met.add(segment)
