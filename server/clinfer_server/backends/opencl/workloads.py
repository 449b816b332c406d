"""Describing each kernel to the user: its name, its nodes, and how much it computes and moves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from clinfer.descriptions import Workload
from clinfer_server.backends.names import workload_name
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.index import Size, Values
from clinfer_server.backends.opencl.ir.tensor import Product, Reduce, Tensor
from clinfer_server.backends.opencl.kernels.kernel import Kernel
from clinfer_server.backends.opencl.schedule import Schedule
from clinfer_server.graph import Node


class Description(NamedTuple):
    workload: Workload
    flops: Size
    bytes: Size

    def for_sizes(self, values: Values) -> Workload:
        return replace(
            self.workload, flops=ix.evaluate(self.flops, values), bytes=ix.evaluate(self.bytes, values)
        )


def describe(schedule: Schedule, kernels: Sequence[Kernel]) -> Iterator[Description]:
    own = [list(dict.fromkeys(t.node for t in job.sketch.values if t.node)) for job in schedule.jobs]
    listed = {node for nodes in own for node in nodes}
    order = {node: position for position, node in enumerate(schedule.graph.nodes)}
    for job, kernel, nodes in zip(schedule.jobs, kernels, own, strict=True):
        name = workload_name(nodes[0].op if nodes else "Identity")
        every = sorted(
            [*nodes, *_views_before(nodes, schedule, listed)], key=lambda node: order.get(node, -1)
        )
        workload = Workload(name, "opencl", tuple(node.name for node in every), kernel.grid.method)
        moved = sum(tensor.size * schedule.stored_as(tensor).itemsize for tensor in kernel.tensors)
        yield Description(workload, sum(map(_flops, job.sketch.values)), moved)


def _views_before(nodes: Sequence[Node], schedule: Schedule, listed: set[Node]) -> Iterator[Node]:
    """A node that needs no kernel of its own is listed with the first kernel that reads through it."""
    pending = list(nodes)
    while pending:
        for name in pending.pop().reads:
            if (producer := schedule.graph.producers.get(name)) and producer not in listed:
                listed.add(producer)
                pending.append(producer)
                yield producer


def _flops(tensor: Tensor) -> Size:
    if isinstance(tensor, Product | Reduce):
        loops = tensor.depth if isinstance(tensor, Product) else tensor.reduced
        return tensor.size * ix.product(loop.extent for loop in loops) * (1 + isinstance(tensor, Product))
    return tensor.size * tensor.operations
