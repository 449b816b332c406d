"""Each kernel as a workload for the profiler: its name, its nodes, its operations and its bytes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clinfer.descriptions import Workload
from clinfer.tensor_info import Array
from clinfer_server.backends.names import workload_name
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import InPlace, Map, Reduce, Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.compiler.schedule import Schedule
from clinfer_server.backends.opencl.compiler.size_function import SizeFunctionWriter, Term
from clinfer_server.graph import Node
from clinfer_server.graph.structure import walk


class Description(NamedTuple):
    workload: Workload
    node: str
    """The one to refuse if the kernel cannot run."""
    flops: Size
    bytes: Size
    checking_nodes: Sequence[str]
    """The nodes to name if the kernel meets an index that is out of range; none if it cannot."""


class Workloads:
    """A template's workloads, and where each one's operations and bytes are among the distinct `amounts`."""

    def __init__(self, descriptions: Sequence[Description], writer: SizeFunctionWriter) -> None:
        self.unsized = [each.workload for each in descriptions]
        self.amounts: dict[Term, int] = {}
        terms = (writer.size(size) for each in descriptions for size in (each.flops, each.bytes))
        places = [self.amounts.setdefault(term, len(self.amounts)) for term in terms]
        self.places = np.array(places, np.intp).reshape(-1, 2)


class SizedWorkloads(Sequence[Workload]):
    """The workloads for one set of shapes. Each is built when it is asked for, which a run does not do."""

    def __init__(self, workloads: Workloads, amounts: Sequence[int]) -> None:
        self._workloads, self._amounts = workloads, amounts

    def __len__(self) -> int:
        return len(self._workloads.unsized)

    def __getitem__(self, step: Any) -> Any:
        if isinstance(step, slice):
            return list(self)[step]
        known = self._workloads.unsized[step]
        flops, moved = (self._amounts[place] for place in self._workloads.places[step].tolist())
        return Workload(known.name, known.backend, known.nodes, known.method, flops, moved)

    def flops_and_bytes(self) -> Array:
        """A row for each step."""
        return np.array(self._amounts, np.float64)[self._workloads.places]


def describe(schedule: Schedule, kernels: Sequence[Kernel]) -> Iterator[Description]:
    own = [list(dict.fromkeys(t.node for t in spec.sketch.values if t.node)) for spec in schedule.specs]
    listed = {node for nodes in own for node in nodes}
    order = {node: position for position, node in enumerate(schedule.graph.nodes)}
    producers = {name: node for graph in walk(schedule.graph) for name, node in graph.producers.items()}
    results = dict(zip(schedule.outputs, schedule.graph.outputs, strict=True))
    for spec, kernel, nodes in zip(schedule.specs, kernels, own, strict=True):
        name = workload_name(nodes[0].op if nodes else "Identity")
        names = [name for node in nodes for name in node.reads]
        names += (results[tensor] for tensor in kernel.tensors if tensor in results)
        groups = (nodes, list(_views(names, producers, listed)))
        every = [node for group in groups for node in sorted(group, key=lambda node: order.get(node, -1))]
        workload = Workload(
            name, "opencl", tuple(dict.fromkeys(node.name for node in every)), kernel.grid.method
        )
        read = _read_in_part(spec)
        for whole in (t for t in kernel.tensors if isinstance(t, InPlace)):
            read[whole] = whole.read if whole in spec.sketch.inputs else whole.parts[0].size
        moved = sum(read.get(t, t.size) * schedule.stored_as(t).itemsize for t in kernel.tensors)
        yield Description(
            workload,
            spec.node_name,
            sum(tensor.flops for tensor in spec.sketch.values),
            moved,
            _checking_nodes(spec, workload) if kernel.fault else (),
        )


def _checking_nodes(spec: KernelSpec, workload: Workload) -> Sequence[str]:
    """The fused nodes that contain a bounds check."""
    checking = (
        t for t in spec.sketch.values if any(part.op == "checked" for part in ex.walk(*t.expressions))
    )
    return (
        list(dict.fromkeys(t.node.name for t in checking if t.node))
        or list(workload.nodes)
        or [workload.name]
    )


def _views(names: list[str], producers: Mapping[str, Node], listed: set[Node]) -> Iterator[Node]:
    """A node that needs no kernel of its own is listed with the first kernel that reads through it."""
    while names:
        if (producer := producers.get(names.pop())) and producer not in listed:
            listed.add(producer)
            names += producer.reads
            yield producer


def _read_in_part(spec: KernelSpec) -> dict[Tensor, Size]:
    """The number of elements read from each tensor that the kernel reads only in part, as Gather does."""
    if spec.tile_fusion or not isinstance(spec.sketch.anchor, Map | Reduce):
        return {}
    counts: dict[Tensor, Size] = defaultdict(int)
    for load in ex.loads_in(*spec.sketch.values.values(), *(each.term for each in spec.sketch.accumulations)):
        counts[load.tensor] += ix.count(load.variables)
    return {tensor: n for tensor, n in counts.items() if ix.evaluate(n) < ix.evaluate(tensor.size)}
