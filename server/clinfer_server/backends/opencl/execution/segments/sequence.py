"""A graph as a sequence of segments."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.segmenting.split import SegmentGraph, split
from clinfer_server.backends.opencl.execution.segments.branch import Branch
from clinfer_server.backends.opencl.execution.segments.loop import Loop
from clinfer_server.backends.opencl.execution.segments.resident_pool import array_over
from clinfer_server.backends.opencl.execution.segments.runner import Runner, Segment
from clinfer_server.backends.protocol import Executable, HostTensor
from clinfer_server.graph import Graph, Node

Prepare = Callable[[SegmentGraph], Executable]

CONTROL: dict[str, Callable[[Node, SegmentGraph, Callable[[Graph], Segment]], Segment]] = {
    "If": Branch,
    "Loop": Loop,
}
"""The operators that the host runs. Such a segment takes the node's `reads`, and is given a function that
makes a subgraph's segments, which take its inputs and then its captures."""


class SegmentSequence:
    def __init__(self, graph: Graph, prepare: Prepare, counted: Collection[str] = ()) -> None:
        """`counted` are the inputs whose sizes follow from counts."""
        self._inputs, self._outputs = graph.inputs, graph.outputs
        parts = split(graph, counted)
        self._steps: list[tuple[Segment, Sequence[str], Sequence[str], list[str]]] = []
        """Each segment, what it reads and makes, and the tensors that no later one needs."""
        needed = set(graph.outputs)
        for part in reversed(parts):
            reads = part.nodes[0].reads if part.is_on_host else part.inputs
            made = [part.outlines.get(name) or part.conditions.get(name, name) for name in part.outputs]
            done = [name for name in dict.fromkeys((*reads, *made)) if name not in needed]
            needed.update(reads)
            segment = _control(part, prepare) if part.is_on_host else _Kernels(part, prepare(part))
            self._steps.insert(0, (segment, reads, made, done))
        self._constants = {
            name: HostTensor(np.require(array, requirements="C"))
            for name, array in graph.constants.items()
            if name in needed
        }

    def run(self, inputs: Sequence[HostTensor], runner: Runner) -> list[HostTensor]:
        values = self._constants.copy()
        values.update(zip(self._inputs, inputs, strict=True))
        for segment, reads, made, done in self._steps:
            values.update(zip(made, segment.run([values[name] for name in reads], runner), strict=True))
            for name in done:
                del values[name]
        return [values[name] for name in self._outputs]


def _control(part: SegmentGraph, prepare: Prepare) -> Segment:
    def build(body: Graph) -> Segment:
        """Captured constants become the body's own, so that they are packed as weights.

        A size that a Loop changes is like a count: kernels for one value of it would serve one iteration.
        """
        constants = {name: part.constants[name] for name in body.captures if name in part.constants}
        inputs = (*body.inputs, *("" if name in constants else name for name in body.captures))
        tensors = {name: part.tensors[name] for name in body.captures if name in part.tensors}
        whole = replace(
            body,
            inputs=inputs,
            declared=part.declared,
            constants={**body.constants, **constants},
            tensors={**body.tensors, **tensors},
        )
        shapes = (
            (name, body.tensors[name].shape if name in body.tensors else None) for name in body.inputs[2:]
        )
        changing = {name for name, shape in shapes if shape is None or None in shape}
        return SegmentSequence(whole, prepare, changing | part.counted.intersection(inputs))

    (node,) = part.nodes
    return CONTROL[node.op](node, part, build)


class _Kernels:
    """A segment for the device."""

    def __init__(self, graph: SegmentGraph, executable: Executable) -> None:
        self._executable = executable
        place = graph.outputs.index
        self._unread = [position for position, name in enumerate(graph.inputs) if name in graph.unread]
        self._read_back = [position for position, name in enumerate(graph.inputs) if name in graph.read_back]
        self._counts = [
            (place(count), list(map(place, names)), graph.masks[count])
            for count, names in graph.counts.items()
        ]
        self._trimmed = {position for _, positions, _ in self._counts for position in positions}
        self._outlines, self._conditions = (
            list(map(place, graph.outlines)),
            list(map(place, graph.conditions)),
        )

    def run(self, inputs: Sequence[HostTensor], runner: Runner) -> list[HostTensor]:
        inputs = list(inputs)
        for position in self._unread:
            inputs[position] = runner.outline(inputs[position].array.shape)
        for position in self._read_back if runner.is_dry else ():  # unlike 0, 1 is valid in most shapes
            array = inputs[position].array
            inputs[position] = HostTensor(np.broadcast_to(np.ones((), array.dtype), array.shape))
        outputs = runner.call(self._executable, inputs, self._trimmed)
        for counter, positions, mask in self._counts:
            count = runner.count(outputs[counter], len(outputs[positions[0]].array), mask)
            for position in positions:
                array, memory, _ = outputs[position]
                rows = array_over(cast(Array, array.base), (count, *array.shape[1:]))
                outputs[position] = HostTensor(rows, memory)
        for position in self._outlines:
            outputs[position] = runner.outline(outputs[position].array.shape[:-1])
        for position in self._conditions:
            outputs[position] = HostTensor(np.array(len(outputs[position].array) == 2))
        return outputs
