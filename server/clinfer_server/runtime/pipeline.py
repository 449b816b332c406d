"""A network as stages that run one after another."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from time import perf_counter_ns

from clinfer.descriptions import Workload
from clinfer.tensor_info import Array
from clinfer_server.backends.names import COPY
from clinfer_server.backends.protocol import Backend, CompileOptions, NodeRefusedError
from clinfer_server.compiler.partition import partition
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import all_nodes
from clinfer_server.runtime.counters import Counters
from clinfer_server.runtime.profiler import Trace
from clinfer_server.runtime.request import Request, Value, array_of
from clinfer_server.runtime.stage import Stage
from clinfer_server.runtime.windows import Attachment, Scratch


@dataclass(frozen=True)
class Recipe:
    """All that a pipeline is made from."""

    graph: Graph
    backends: Mapping[str, Backend]
    hints: Mapping[str, str]
    options: CompileOptions
    counters: Counters
    worker: Executor
    max_tensor_bytes: int
    refused: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """For a backend and a node's name, the refusal that only planning found."""

    def refusal(self, backend: str, node: Node) -> str | None:
        return self.refused.get((backend, node.name)) or self.backends[backend].refusal(node, self.graph)


class Pipeline:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        graph = recipe.graph
        split = partition(graph, list(recipe.backends), recipe.hints, recipe.refusal)
        self.fallbacks = split.fallbacks
        self.stages: list[Stage] = []
        made_on: dict[str, str] = {}
        for part in split.parts:
            backend = recipe.backends[part.backend]
            borders = {
                name: Workload(
                    COPY,
                    part.backend,
                    (f"{graph.producers[name].name} -> {part.graph.consumers[name][0].name}",),
                    f"{made_on[name]} -> {part.backend}",
                )
                for name in part.graph.inputs
                if name in made_on
            }
            made_on.update(dict.fromkeys(part.graph.outputs, part.backend))
            executable = backend.prepare(part.graph, recipe.options)
            self.stages.append(
                Stage(
                    backend,
                    executable,
                    part.graph,
                    borders,
                    graph.outputs,
                    recipe.counters,
                    recipe.worker,
                    recipe.max_tensor_bytes,
                )
            )
        self._unmade = [name for name in graph.outputs if name not in made_on]
        self._spare: list[Scratch] = []

    @property
    def concurrency(self) -> int:
        return min((stage.executable.concurrency for stage in self.stages), default=1)

    @property
    def device_bytes(self) -> int:
        return sum(stage.executable.device_bytes for stage in self.stages)

    def run(self, request: Request, trace: Trace | None) -> dict[str, Array]:
        overlaps = request.overlaps()
        values = request.values.copy()
        passed = self._pass_through(request, trace) if self._unmade else None
        if len(self.stages) == 1:
            plan = (stage := self.stages[0]).run(request, values, overlaps, None, trace)
            request.ran_as = None if passed else (stage, plan)
        else:
            self._run_stages(request, values, overlaps, trace)
        if passed:
            values.update(passed)
        results = {}
        for name in self.recipe.graph.outputs:
            value = values[name]
            array = array_of(value)
            results[name] = array if isinstance(value, Attachment) else request.deliver(name, array)
        return results

    def avoiding(self, refusal: NodeRefusedError) -> "Pipeline":
        """A pipeline in which the refused node is on its next backend."""
        for stage in self.stages:
            for node in stage.graph.nodes:
                if refusal.node in _names_in(node):
                    refused = {**self.recipe.refused, (stage.backend.name, node.name): refusal.reason}
                    return Pipeline(replace(self.recipe, refused=refused))
        raise refusal

    def close(self) -> None:
        for stage in self.stages:
            stage.close()

    def _run_stages(
        self,
        request: Request,
        values: dict[str, Value],
        overlaps: Mapping[str, list[str]],
        trace: Trace | None,
    ) -> None:
        try:
            scratch = self._spare.pop()
        except IndexError:
            scratch = Scratch()
        try:
            for stage in self.stages:
                stage.run(request, values, overlaps, scratch, trace)
        finally:
            self._spare.append(scratch)

    def _pass_through(self, request: Request, trace: Trace | None) -> dict[str, Array]:
        """Copies of the outputs that are inputs or constants, taken before anything can overwrite them."""
        inputs, constants = request.arrays(), self.recipe.graph.constants
        copies = {}
        for name in self._unmade:
            start = perf_counter_ns()
            copies[name] = (inputs[name] if name in inputs else constants[name]).copy()
            if request.counted:
                self.note_copy(name, "output", copies[name].nbytes, start, trace)
        return copies

    def note_copy(self, tensor: str, method: str, size: int, start: int, trace: Trace | None) -> None:
        """Account for a copy that the runtime itself began at `start`."""
        backend = next(iter(self.recipe.backends))
        traffic = self.recipe.counters.traffic[backend]
        traffic.copies += 1
        traffic.copied_bytes += size
        if trace is not None:
            trace.append((Workload(COPY, backend, (tensor,), method, bytes=size), start, perf_counter_ns()))


def _names_in(node: Node) -> set[str]:
    return {node.name, *(inner.name for graph in node.subgraphs for inner in all_nodes(graph))}
