"""The `opencl` backend for a device that is not present: it generates kernels, and never calls a driver."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn, cast

from clinfer.errors import UnsupportedError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.lowering import lower
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.compiler.schedule import schedule
from clinfer_server.backends.opencl.compiler.segmenting.on_host import needs_segments
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.compiler.template import Template
from clinfer_server.backends.opencl.execution.segments import rehearsal
from clinfer_server.backends.opencl.execution.segments.sequence import SegmentSequence
from clinfer_server.backends.opencl.launch.program import source_of
from clinfer_server.backends.protocol import CompileOptions, Executable, PlanInfo, Progress
from clinfer_server.graph import Graph, Node

_ABSENT = "the device is not present, so nothing can run on it"


class GeneratedKernel(NamedTuple):
    spec: KernelSpec
    kernel: Kernel

    @property
    def source(self) -> str:
        """A whole program, after a comment that names its method."""
        return f"// {self.kernel.grid.method}\n{source_of(self.kernel.as_text())}"


class OfflineBackend:
    name = "opencl"

    def __init__(self, target: Target) -> None:
        self._target = target

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return lower.refusal(node, graph, self._target)

    def prepare(self, graph: Graph, options: CompileOptions) -> "OfflineExecutable":
        kind = _SegmentedOfflineExecutable if needs_segments(graph) else OfflineExecutable
        return kind(graph, self._target.for_network(graph, options))

    def import_memory(self, memory: object) -> str:
        return _ABSENT


class OfflineExecutable:
    concurrency = 1
    device_bytes = 0

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._kernels: dict[tuple[tuple[int, ...], ...], list[GeneratedKernel]] = {}

    def describe(self, inputs: Sequence[Array]) -> PlanInfo:
        """Generates what a load would: kernels for these shapes, and general ones if any size is open."""
        template, kernels = self._generate(inputs, exact=True)
        if not template.may_skip and not all(
            info and info.is_fixed for info in map(self._graph.tensors.get, self._graph.inputs)
        ):
            kernels += self._generate(inputs, exact=False)[1]
        self._kernels[tuple(array.shape for array in inputs)] = kernels
        return template.lay_out({}).info

    def kernels(self, inputs: Sequence[Array]) -> list[GeneratedKernel]:
        """Those that `describe` generated for these shapes. There are none if it rejected them."""
        return self._kernels.get(tuple(array.shape for array in inputs), [])

    def plan(
        self, inputs: Sequence[Array], *, specialise: bool = False, progress: Progress | None = None
    ) -> NoReturn:
        raise UnsupportedError(_ABSENT)

    def tile_for(self, inputs: Sequence[Array]) -> NoReturn:
        raise UnsupportedError(_ABSENT)

    def close(self) -> None:
        self._kernels.clear()

    def _generate(self, inputs: Sequence[Array], *, exact: bool) -> tuple[Template, list[GeneratedKernel]]:
        scheduled = schedule(self._graph, inputs, self._target, exact=exact)
        kernels = [generate(spec) for spec in scheduled.specs]
        return Template(scheduled, kernels), list(map(GeneratedKernel, scheduled.specs, kernels))


class _SegmentedOfflineExecutable(OfflineExecutable):
    def describe(self, inputs: Sequence[Array]) -> PlanInfo:
        """Generates each segment's kernels, for typical counts."""

        def generate_segment(segment: Executable, arrays: Sequence[Array]) -> PlanInfo:
            info = segment.describe(arrays)
            kernels.extend(cast(OfflineExecutable, segment).kernels(arrays))
            return info

        kernels: list[GeneratedKernel] = []
        segments = SegmentSequence(self._graph, lambda part: OfflineExecutable(part, self._target))
        run = rehearsal.typical_run(segments, inputs, generate_segment)
        self._kernels[tuple(array.shape for array in inputs)] = kernels
        return rehearsal.summary(run.infos, segments)
