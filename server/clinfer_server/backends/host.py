"""What the backends that compute in host memory have in common. Their libraries run in worker processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from time import perf_counter_ns
from typing import cast
from weakref import WeakValueDictionary

import numpy as np

from clinfer.descriptions import Shape, Workload
from clinfer.errors import InvalidArgumentError, InvalidModelError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.names import workload_name
from clinfer_server.backends.protocol import (
    CompileOptions,
    HostTensor,
    NodeRefusedError,
    PlanInfo,
    Progress,
    Result,
    Span,
)
from clinfer_server.backends.worker.handle import CrashError, Library, Loader, Worker
from clinfer_server.backends.worker.launcher import WorkerLauncher
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import all_constants

_KEPT_PLANS = 256
_HEAVIEST_FIRST = ("Conv", "MatMul", "Gemm", "Attention", "LSTM", "GRU", "Pool", "Normalization", "Softmax")


class HostBackend:
    name: str
    library: Library

    def __init__(self, launcher: WorkerLauncher) -> None:
        self._launcher = launcher
        self._workers: WeakValueDictionary[object, Worker] = WeakValueDictionary()

    def import_memory(self, memory: object) -> str:
        return f"{self.library.name} runs in a worker process, which gets a copy"

    def worker_for(self, network: object) -> Worker:
        return self._workers.setdefault(network, Worker(self._launcher, self.library))


def alone(node: Node, graph: Graph) -> Graph:
    """The node as a graph of its own, with the types but not the shapes of what it reads."""
    tensors = {name: replace(graph.tensors[name], shape=None) for name in node.reads if name in graph.tensors}
    return Graph((node,), node.reads, tuple(filter(None, node.outputs)), {}, tensors, graph.opsets)


class InputsRefusedError(NodeRefusedError, InvalidArgumentError):
    """The node cannot run on these inputs. Unlike other refusals, it does not move the node in warm-up."""


Run = Callable[[Sequence[HostTensor], Sequence[HostTensor | None]], list[Array]]


@dataclass
class HostPlan:
    info: PlanInfo
    compute: Run
    suspect: Node | None
    """A node that reads an empty tensor, which is what a library is least prepared for."""
    refusal: str | None = None
    """Set once the library has crashed on these shapes. The suspect then goes to the next backend."""

    def can_share(self, input_index: int, output_index: int) -> bool:
        return True

    def run(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], *, timed: bool = False
    ) -> Result:
        if self.suspect and self.refusal:
            raise InputsRefusedError(self.suspect.name, self.refusal)
        start = perf_counter_ns()
        try:
            results = self.compute(inputs, outputs)
        except CrashError as crash:
            if not self.suspect:
                raise
            self.refusal = f"{crash} on an empty tensor"
            raise InputsRefusedError(self.suspect.name, self.refusal) from None
        return Result(results, [Span(0, perf_counter_ns() - start)] if timed else ())


class HostExecutable(ABC):
    """A subgraph that a library runs as one workload."""

    concurrency = 1
    device_bytes = 0

    def __init__(self, backend: HostBackend, graph: Graph, options: CompileOptions) -> None:
        self._graph = graph
        self._weight_bytes = sum(value.nbytes for value in all_constants(graph))
        self._worker = backend.worker_for(options.network)
        nodes = tuple(node.name for node in graph.nodes)
        name = workload_name(_heaviest(graph.nodes).op)
        self._workload = Workload(name, backend.name, nodes, backend.library.name)
        self._plans = lru_cache(_KEPT_PLANS)(self._new_plan)

    def describe(self, inputs: Sequence[Array]) -> PlanInfo:
        return self._plan_info(_inferred(self._graph, [array.shape for array in inputs]))

    def plan(
        self, inputs: Sequence[Array], *, specialise: bool = False, progress: Progress | None = None
    ) -> HostPlan:
        return self._plans(*[array.shape for array in inputs])

    def tile_for(self, inputs: Sequence[Array]) -> None:  # noqa: B027
        """A library on the host chooses its kernels for each run."""

    def close(self) -> None:
        del self._plans  # It refers back to this object, which would leave the weights to the collector.
        self._worker.unload(self._graph)

    @abstractmethod
    def _prepare(self, inferred: Graph) -> Run:
        """`inferred` is the graph with one plan's shapes."""

    def _load(self, make: Loader) -> None:
        try:
            self._worker.load(self._graph, make)
        except CrashError as crash:
            raise NodeRefusedError(_heaviest(self._graph.nodes).name, f"{crash} at load") from None

    def _new_plan(self, *shapes: Shape) -> HostPlan:
        inferred = _inferred(self._graph, shapes)
        plan_info = self._plan_info(inferred)
        if plan_info.outputs and not all(map(all, shapes)) and all(map(is_empty, plan_info.outputs)):
            return HostPlan(plan_info, partial(_empty_results, plan_info.outputs), None)
        empty = {
            name for name, info in inferred.tensors.items() if is_empty(info)
        } - inferred.constants.keys()
        readers = [node for node in inferred.nodes if not empty.isdisjoint(node.reads)]
        return HostPlan(plan_info, self._prepare(inferred), _heaviest(readers) if readers else None)

    def _plan_info(self, inferred: Graph) -> PlanInfo:
        return PlanInfo([self._workload], _exact_outputs(inferred), self._weight_bytes, 0)


def is_empty(info: TensorInfo) -> bool:
    return 0 in (info.shape or ())


def _empty_results(
    infos: Sequence[TensorInfo], inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None]
) -> list[Array]:
    """For an empty batch there is nothing to compute."""
    return [np.empty(cast(Shape, info.shape), info.dtype) for info in infos]


def _heaviest(nodes: Sequence[Node]) -> Node:
    heavy = (node for kind in _HEAVIEST_FIRST for node in nodes if kind in node.op)
    return next(heavy, nodes[-1])


def _inferred(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    given = zip(graph.inputs, shapes, strict=True)
    exact = {name: replace(graph.tensors[name], shape=shape) for name, shape in given}
    try:
        return infer_tensors(replace(graph, tensors={**graph.tensors, **exact}))
    except InvalidModelError:
        return replace(graph, tensors=exact)  # Running it gives the better message.


def _exact_outputs(inferred: Graph) -> list[TensorInfo] | None:
    tensors, names = inferred.tensors, inferred.outputs
    outputs = [tensors[name] for name in names if name in tensors and tensors[name].is_fixed]
    are_possible = all(size >= 0 for info in outputs for size in cast(Shape, info.shape))
    return outputs if are_possible and len(outputs) == len(names) else None
