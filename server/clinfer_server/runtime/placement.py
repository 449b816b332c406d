"""A graph split into stages, each on its backend."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace

from clinfer.descriptions import Workload
from clinfer_server.backends.names import COPY
from clinfer_server.backends.protocol import Backend, CompileOptions, NodeRefusedError
from clinfer_server.backends.worker.compile_pool import CompilePool
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.caches import find_caches
from clinfer_server.graph.structure import names_in
from clinfer_server.passes.borders import BorderModel
from clinfer_server.passes.partition import Partition, partition
from clinfer_server.runtime.profiling.counters import Counters
from clinfer_server.runtime.stage import Stage


@dataclass(frozen=True)
class PipelineSpec:
    """All that a pipeline is made from."""

    graph: Graph
    backends: Mapping[str, Backend]
    hints: Mapping[str, str]
    options: CompileOptions
    counters: Counters
    background: Executor
    compile_pool: CompilePool
    max_tensor_bytes: int
    loop_seconds: float
    refused: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """For a backend and a node's name, the refusal that only planning found."""
    border_model: BorderModel | None = None
    shapes: Sequence[Mapping[str, Sequence[int]]] = ()
    """Those that the load names. Borders are weighed for the smallest."""
    moved: Mapping[str, str] = field(default_factory=dict)
    """By name, the nodes that go to `cpu` if it takes them, and why `opencl` would not gain."""

    def refusal(self, backend: str, node: Node) -> str | None:
        return self.refused.get((backend, node.name)) or self.backends[backend].refusal(node, self.graph)

    def partition(self, graph: Graph) -> Partition:
        """`graph` is the spec's, or a part of it."""
        hints = {**dict.fromkeys(self.moved, "cpu"), **self.hints}
        parts, fallbacks = partition(graph, list(self.backends), hints, self.refusal)
        on_cpu = (node.name for part in parts if part.backend == "cpu" for node in part.graph.nodes)
        moved = {name: f"opencl: {self.moved[name]}" for name in on_cpu if name in self.moved}
        return Partition(parts, {**moved, **fallbacks})


class Placement:
    def __init__(self, spec: PipelineSpec, graph: Graph, made_on: Mapping[str, str]) -> None:
        """`graph` is the spec's, or a part of it. `made_on` has the backend of each tensor made before."""
        self.spec = spec
        split = spec.partition(graph)
        self.fallbacks = split.fallbacks
        self.made_on = {name: made_on[name] for name in graph.inputs if name in made_on}
        self.stages: list[Stage] = []
        for part in split.parts:
            self.stages.append(self._stage(spec.backends[part.backend], part.graph))
            self.made_on.update(dict.fromkeys(part.graph.outputs, part.backend))

    def avoiding(self, refusal: NodeRefusedError) -> PipelineSpec:
        """The spec by which the refused node goes to its next backend."""
        for stage in self.stages:
            for node in stage.graph.nodes:
                if refusal.node in names_in(node):
                    refused = {**self.spec.refused, (stage.backend.name, node.name): refusal.reason}
                    return replace(self.spec, refused=refused)
        raise refusal

    def preferring_cpu(self, stage: Stage) -> PipelineSpec:
        """The spec by which `cpu` takes what it can of the stage. The rest stays where it is."""
        hints = {**self.spec.hints, **{node.name: "cpu" for node in stage.graph.nodes}}
        return replace(self.spec, hints=hints, options=replace(self.spec.options, may_refuse_part=False))

    def close(self) -> None:
        for stage in self.stages:
            stage.close()

    def _stage(self, backend: Backend, graph: Graph) -> Stage:
        spec = self.spec
        boundaries = {
            name: Workload(
                COPY,
                backend.name,
                (f"{spec.graph.producers[name].name} -> {graph.consumers[name][0].name}",),
                f"{self.made_on[name]} -> {backend.name}",
            )
            for name in graph.inputs
            if name in self.made_on
        }
        return Stage(
            backend,
            backend.prepare(graph, spec.options),
            graph,
            boundaries,
            spec.graph.outputs,
            spec.counters,
            spec.background,
            spec.max_tensor_bytes,
            has_caches=bool(find_caches(spec.graph).by_input),
        )
