"""From a model file to a network that has been checked, but not compiled."""

from collections.abc import Mapping, Sequence

from clinfer.aliases import by_name
from clinfer.descriptions import NetworkInfo, NetworkOptions, Shape
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.shapes import guess_shape, narrowed
from clinfer.tensor_info import TensorInfo
from clinfer_server.formats.metadata import Metadata
from clinfer_server.graph import Graph
from clinfer_server.graph.declarations import as_declared
from clinfer_server.runtime.loading.proofs import Proofs, find_proofs
from clinfer_server.runtime.loading.warm_up import WarmUpReport, preview, retry_with_fallback
from clinfer_server.runtime.pipeline import Pipeline, PipelineSpec
from clinfer_server.runtime.signature import Ports, check_size, describe_shapes

MAX_WARMED_SHAPES = 64


class ValidatedModel:
    def __init__(self, name: str, spec: PipelineSpec, options: NetworkOptions, metadata: Metadata) -> None:
        self.name = name
        self.spec = spec
        self.max_batch = options.max_batch
        graph, limit = spec.graph, spec.max_tensor_bytes
        self.metadata = metadata
        self.inputs = [metadata.annotate("input", info) for info in _infos(graph, graph.inputs)]
        self.outputs = [metadata.annotate("output", info) for info in _infos(graph, graph.outputs)]
        self.ports = (Ports(name, "input", self.inputs, limit), Ports(name, "output", self.outputs, limit))
        for info in graph.tensors.values():
            check_size(f"tensor {info.name!r}", info.dtype, info.shape or (), limit)
        may_batch = options.max_batch is None or options.max_batch > 1
        proofs = find_proofs(spec.compile_pool, graph) if may_batch else Proofs()
        self.proof, self.length_proof, self.unbatched_reason, self.unpadded_reason = proofs
        if len(options.shapes) > MAX_WARMED_SHAPES:
            raise ResourceExhaustedError(
                f"a load compiles for at most {MAX_WARMED_SHAPES} sets of shapes, got {len(options.shapes)}; "
                "other shapes run without being listed"
            )
        self.shapes = [self.complete(shapes) for shapes in options.shapes]

    def complete(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        """Checked shapes for every input. One that follows from the model or the rest need not be given."""
        given = {name: tuple(shape) for name, shape in by_name(shapes, self.ports[0].aliases).items()}
        for name, shape in given.items():
            port = self.ports[0][name]
            port.check(port.dtype, shape)
        infos = (narrowed(info, self.inputs, given) for info in self.inputs)
        complete = {info.name: guess_shape(info) for info in infos if info.is_fixed}
        self.ports[0].require_all(complete)
        return complete

    def validate(self) -> NetworkInfo:
        pipeline, report = retry_with_fallback(self.spec, self.preview)
        pipeline.close()
        return self.describe(pipeline, report)

    def describe(self, pipeline: Pipeline, report: WarmUpReport) -> NetworkInfo:
        return NetworkInfo(
            self.name,
            self.inputs,
            [as_declared(info, self.spec.graph) for info in self.outputs],
            report.placement,
            pipeline.placement.fallbacks,
            report.weight_bytes,
            report.arena_bytes,
            {**self.proof.inputs, **self.proof.outputs} if self.proof else {},
            self.unbatched_reason,
            dict(self.length_proof.inputs) if self.length_proof else {},
            self.unpadded_reason,
            self.metadata.properties,
            self.metadata.signature,
            self.metadata.signatures,
        )

    def preview(self, pipeline: Pipeline) -> WarmUpReport:
        reports = [self._preview_listed(pipeline, shapes) for shapes in self.shapes]
        return reports[0] if reports else preview(pipeline, ())

    def _preview_listed(self, pipeline: Pipeline, shapes: Mapping[str, Shape]) -> WarmUpReport:
        try:
            return preview(pipeline, [shapes], strict=True)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"the network cannot take {describe_shapes(shapes)}: {error}"
            ) from None


def _infos(graph: Graph, names: Sequence[str]) -> list[TensorInfo]:
    if untyped := [name for name in names if name not in graph.tensors]:
        raise InvalidArgumentError(f"{untyped[0]!r} is not a tensor of a known type, so it cannot be sent")
    return [graph.tensors[name] for name in names]
