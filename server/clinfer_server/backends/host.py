"""What the backends that compute in host memory have in common."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from time import perf_counter_ns
from typing import cast

import numpy as np

from clinfer.descriptions import Shape, Workload
from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.names import workload_name
from clinfer_server.backends.protocol import HostTensor, ImportedMemory, Outline, Progress, Result, Span
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import all_constants, all_nodes

Compute = Callable[[Sequence[Array], Sequence[Array | None]], Sequence[Array]]
"""Runs a subgraph on inputs, into the outputs that are given, and returns all the outputs."""

_STEERED_BY_VALUES = {
    *("NonMaxSuppression", "TopK", "Unique"),
    *("Compress", "Multinomial", "NonZero", "OneHot", "Range"),
    *("DeformConv", "GridSample", "MaxRoiPool", "Resize", "RoiAlign", "Upsample"),
}
"""They sort, count or address by floats, and could leave their buffers if those changed meanwhile."""

_KEPT_PLANS = 256
_HEAVIEST_FIRST = ("Conv", "MatMul", "Gemm", "Attention", "LSTM", "GRU", "Pool", "Normalization", "Softmax")


class _InPlace:
    def close(self) -> None:
        """Nothing was allocated."""


def import_host_memory(array: Array) -> ImportedMemory | str:
    if not array.flags.aligned:
        return f"the address is not aligned to the element size, {array.itemsize} bytes"
    if array.dtype in (np.int32, np.int64, np.bool_):
        return "it may hold indices, which must not change between being checked and being used"
    return _InPlace()


def alone(node: Node, graph: Graph) -> Graph:
    """The node as a graph of its own, with the types but not the shapes of what it reads."""
    tensors = {name: replace(graph.tensors[name], shape=None) for name in node.reads if name in graph.tensors}
    return Graph((node,), node.reads, tuple(filter(None, node.outputs)), {}, tensors, graph.opsets)


@dataclass(frozen=True)
class HostPlan:
    outline: Outline
    compute: Compute
    in_place: bool
    """Whether the library may work on memory that a client can write to."""

    def can_share(self, input_index: int, output_index: int) -> bool:
        return False

    def run(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], *, timed: bool = False
    ) -> Result:
        direct = self.in_place
        arrays = [self._readable(tensor) for tensor in inputs]
        in_place = [given.array if direct and given and given.imported else None for given in outputs]
        start = perf_counter_ns()
        results = list(self.compute(arrays, in_place))
        spans = [Span(0, perf_counter_ns() - start)] if timed else ()
        for index, given in enumerate(outputs):
            if given and results[index] is not given.array:
                given.array[...] = results[index]
                results[index] = given.array
        return Result(results, spans)

    def _readable(self, tensor: HostTensor) -> Array:
        array, imported, parts = tensor
        if parts:
            array = np.concatenate([part.array for part in parts])
        if array.dtype == np.bool_:  # ONNX Runtime adds the bytes up, and a client can send any
            return np.asarray(array.view(np.uint8) != 0)
        return array if parts or (self.in_place and (imported or _is_plain(array))) else array.copy()


def _is_plain(array: Array) -> bool:
    return not isinstance(import_host_memory(array), str)


class HostExecutable:
    """A subgraph that another library runs as one workload. `start` loads it there, when first needed."""

    concurrency = 1
    device_bytes = 0

    def __init__(self, backend: str, method: str, graph: Graph, start: Callable[[Graph], Compute]) -> None:
        self._graph = graph
        self._start = start
        self._compute: Compute | None = None
        self._starting = threading.Lock()
        nodes = tuple(node.name for node in graph.nodes)
        self._workload = Workload(workload_name(_anchor(graph).op), backend, nodes, method)
        self._weight_bytes = sum(value.nbytes for value in all_constants(graph))
        self._in_place = not any(node.domain or node.op in _STEERED_BY_VALUES for node in all_nodes(graph))
        self._plans = lru_cache(_KEPT_PLANS)(self._new_plan)

    def outline(self, inputs: Sequence[Array]) -> Outline:
        return self._outline([array.shape for array in inputs])

    def plan(
        self, inputs: Sequence[Array], *, specialise: bool = False, progress: Progress | None = None
    ) -> HostPlan:
        return self._plans(*[array.shape for array in inputs])

    def close(self) -> None:
        del self._plans  # It refers back to this object, which would leave the weights to the collector.
        self._compute = None

    def _new_plan(self, *shapes: Shape) -> HostPlan:
        with self._starting:
            self._compute = self._compute or self._start(self._graph)
            return HostPlan(self._outline(shapes), self._compute, self._in_place)

    def _outline(self, shapes: Sequence[Shape]) -> Outline:
        return Outline([self._workload], _exact_outputs(self._graph, shapes), self._weight_bytes, 0)


def _anchor(graph: Graph) -> Node:
    heavy = (node for kind in _HEAVIEST_FIRST for node in graph.nodes if kind in node.op)
    return next(heavy, graph.nodes[-1])


def _exact_outputs(graph: Graph, shapes: Sequence[Shape]) -> list[TensorInfo] | None:
    given = zip(graph.inputs, shapes, strict=True)
    exact = {name: replace(graph.tensors[name], shape=shape) for name, shape in given}
    try:
        tensors = infer_tensors(replace(graph, tensors={**graph.tensors, **exact})).tensors
    except InvalidModelError:
        return None  # Running it gives the better message.
    outputs = [tensors[name] for name in graph.outputs if name in tensors and tensors[name].is_fixed]
    are_possible = all(size >= 0 for info in outputs for size in cast(Shape, info.shape))
    return outputs if are_possible and len(outputs) == len(graph.outputs) else None
