"""A cost model of the borders between `opencl` and `cpu`: finds the nodes that gain less than they cost."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from clinfer_server.graph import Graph, Node
from clinfer_server.graph.data_dependence import is_counted
from clinfer_server.graph.loops import is_loop
from clinfer_server.passes.host_time import host_seconds, tensor_bytes
from clinfer_server.passes.partition import Part

_ROUND_TRIP_SECONDS = 150e-6
"""To a worker and back."""
_CROSSING_BYTE_SECONDS = 0.2e-9
_LOOP_VALUE_SECONDS = 15e-6
"""To bind the buffers of one carried value or scan output, in each iteration."""
_COUNT_SECONDS = 100e-6
"""To read a count from the device, and launch what follows it."""


class DeviceCosts(NamedTuple):
    saving: float
    """The share of ONNX Runtime's time that the device is counted on to save."""
    part_seconds: float
    """To launch a part, or one iteration of a Loop, and wait for it."""


CPU_DEVICE = DeviceCosts(0.1, 70e-6)
"""It shares ONNX Runtime's cores. If it saves nothing, the borders that are kept cost a tenth of the time."""
GPU = DeviceCosts(0.5, 100e-6)


class BorderModel(NamedTuple):
    device: DeviceCosts
    cores: int

    def unprofitable_loops(self, parts: Sequence[Part], sized: Graph) -> dict[str, str]:
        """By name, the nodes on `opencl` that hold a Loop with too small a body, and the reason.

        `sized` is the parts' whole graph, with the shapes to judge by.
        """
        reasons = {}
        for node in _nodes_of(sized, (part for part in parts if part.backend == "opencl")):
            for loop, graph in _loops_in(node, sized):
                cost = self.device.part_seconds + len(loop.outputs) * _LOOP_VALUE_SECONDS
                if self.device.saving * host_seconds(loop, graph, self.cores) < cost:
                    reasons[node.name] = "too small a body to launch for each iteration"
        return reasons

    def unprofitable_counts(self, parts: Sequence[Part], sized: Graph) -> dict[str, str]:
        """The same for each part on `opencl` that waits longer for its counts than all its work takes.

        Whatever follows a count is taken to have one row, so nothing less is a sure loss.
        """
        reasons: dict[str, str] = {}
        for part in (part for part in parts if part.backend == "opencl"):
            nodes = _nodes_of(sized, [part])
            cost = self.device.part_seconds + _waits(part.graph) * _COUNT_SECONDS - _ROUND_TRIP_SECONDS
            if sum(host_seconds(node, sized, self.cores) for node in nodes) < cost:
                reasons |= {node.name: "too small to launch again after each count" for node in nodes}
        return reasons

    def unprofitable_parts(self, parts: Sequence[Part], sized: Graph) -> dict[str, str]:
        """The same for the nodes of each part on `opencl` that saves less than its borders cost."""
        reasons: dict[str, str] = {}
        made_on_cpu = {name for part in parts if part.backend == "cpu" for name in part.graph.outputs}
        read_on_cpu = {name for part in parts if part.backend == "cpu" for name in part.graph.inputs}
        for index, part in enumerate(parts):
            borders = sum(each.backend == "cpu" for each in parts[max(index - 1, 0) : index + 2])
            if part.backend != "opencl" or not borders:
                continue
            crossing = made_on_cpu.intersection(part.graph.inputs) | read_on_cpu.intersection(
                part.graph.outputs
            )
            # On `cpu`, the network's own inputs and outputs would cross instead.
            spared = {*sized.inputs, *sized.outputs}.intersection((*part.graph.inputs, *part.graph.outputs))
            extra_bytes = _bytes(crossing, sized) - _bytes(spared - made_on_cpu - read_on_cpu, sized)
            cost = self.device.part_seconds + (borders - 1) * _ROUND_TRIP_SECONDS
            cost += extra_bytes * _CROSSING_BYTE_SECONDS
            nodes = _nodes_of(sized, [part])
            saved = self.device.saving * sum(host_seconds(node, sized, self.cores) for node in nodes)
            if saved < cost:
                reasons |= {node.name: "too small for a border with cpu" for node in nodes}
        return reasons


def _nodes_of(sized: Graph, parts: Iterable[Part]) -> list[Node]:
    names = {node.name for part in parts for node in part.graph.nodes}
    return [node for node in sized.nodes if node.name in names]


def _waits(graph: Graph) -> int:
    """The most counts on one path that have kernels after them. Only suppression has none of its own."""
    counts: dict[str, int] = {}
    most = 0
    for node in graph.nodes:
        before = max((counts.get(name, 0) for name in node.reads), default=0)
        counts |= dict.fromkeys(node.outputs, after := before + is_counted(node))
        most = max(most, before if node.op == "NonMaxSuppression" else after)
    return most


def _loops_in(node: Node, graph: Graph) -> Iterator[tuple[Node, Graph]]:
    if is_loop(node):
        yield node, graph
    for body in node.subgraphs:
        for each in body.nodes:
            yield from _loops_in(each, body)


def _bytes(names: Iterable[str], graph: Graph) -> int:
    return sum(tensor_bytes(name, graph) for name in names)
