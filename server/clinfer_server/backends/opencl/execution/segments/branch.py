"""An If that the host runs, since its branches have segments of their own."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from clinfer.errors import InvalidArgumentError
from clinfer_server.backends.opencl.compiler.segmenting.split import SegmentGraph
from clinfer_server.backends.opencl.execution.segments.runner import Runner, Segment
from clinfer_server.backends.protocol import HostTensor
from clinfer_server.graph import Graph, Node


class Branch:
    def __init__(self, node: Node, graph: SegmentGraph, build: Callable[[Graph], Segment]) -> None:
        self._node = node
        self._branches = [
            (build(body), [node.reads.index(name) for name in body.captures])
            for body in (node.attributes["else_branch"], node.attributes["then_branch"])
        ]

    def run(self, inputs: Sequence[HostTensor], runner: Runner) -> list[HostTensor]:
        condition = inputs[0].array
        if condition.size != 1:
            raise InvalidArgumentError(f"{self._node} needs one condition, not {list(condition.shape)}")
        holds = bool(condition.item())
        if runner.is_dry and condition.base is not None:  # it stands for a value from the device
            with suppress(InvalidArgumentError):
                self._take(not holds, inputs, runner)
        return self._take(holds, inputs, runner)

    def _take(self, holds: bool, inputs: Sequence[HostTensor], runner: Runner) -> list[HostTensor]:
        branch, positions = self._branches[holds]
        return branch.run([inputs[position] for position in positions], runner)
