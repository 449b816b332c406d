"""Finds the control flow that the host runs: each Loop, and each If that one template cannot resolve."""

import math
from typing import cast

from clinfer.descriptions import Shape
from clinfer.tensor_info import TensorInfo
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.backends.opencl.compiler.segmenting.read_back import values_to_read_back
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.data_dependence import is_counted
from clinfer_server.graph.loops import is_loop

_ONLY_IN_KERNELS = (
    "Attention",
    "Conv",
    "DFT",
    "Einsum",
    "GRU",
    "Gemm",
    "LSTM",
    "MatMul",
    "Pool",
    "RNN",
    "TopK",
)
"""Parts of the names of operators that the host does not evaluate, however small they are."""


def needs_segments(graph: Graph) -> bool:
    """A vector of open length is no reason: it is usually short, and one template is quicker."""
    return _has_cut(graph) or bool(_Values(graph, short_vectors=True).follow(graph))


def nodes_on_host(graph: Graph) -> set[Node]:
    """Each is a segment of its own, which runs the segments of its subgraphs."""
    return _Values(graph, short_vectors=False).follow(graph)


def _has_cut(graph: Graph) -> bool:
    return any(map(is_counted, graph.nodes)) or bool(values_to_read_back(graph))


class _Values:
    """The tensors that depend on a request's values, and those among them that only the device computes."""

    def __init__(self, graph: Graph, *, short_vectors: bool) -> None:
        self._short_vectors = short_vectors
        self._from_request = set(graph.inputs)
        self._from_device: set[str] = set()

    def follow(self, graph: Graph) -> set[Node]:
        on_host = set()
        for node in graph.nodes:
            reads = self._from_request.intersection(node.reads)
            if is_loop(node):
                on_host.add(node)
            elif (node.domain, node.op) == ("", "If"):
                inner = [self.follow(body) or _has_cut(body) for body in node.subgraphs]
                if any(inner) or node.inputs[0] in self._from_device:
                    on_host.add(node)
                results = (name for body in node.subgraphs for name in body.outputs)
                reads = self._from_request.intersection(results)
            if node in on_host:  # the next segment gets its results as inputs
                self._from_request.update(node.outputs)
            elif reads and node.op not in ("Shape", "Size"):
                self._from_request.update(node.outputs)
                if self._needs_kernel(node, reads, graph):
                    self._from_device.update(node.outputs)
        return on_host

    def _needs_kernel(self, node: Node, reads: set[str], graph: Graph) -> bool:
        if any(part in node.op for part in _ONLY_IN_KERNELS) or not self._from_device.isdisjoint(reads):
            return True
        # A branch's results have been followed already, and are not among this graph's tensors.
        return node.op != "If" and not all(self._is_small(graph.tensors.get(name)) for name in reads)

    def _is_small(self, info: TensorInfo | None) -> bool:
        if info is None or info.shape is None:
            return False
        if info.is_fixed:
            return math.prod(cast(Shape, info.shape)) <= MAX_HOST_ELEMENTS
        return self._short_vectors and len(info.shape) == 1
