"""From a model file to a network that has been checked, but not compiled."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

from clinfer.aliases import by_name
from clinfer.descriptions import NetworkInfo, NetworkOptions, Shape
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.shapes import guess_shape, narrowed
from clinfer.tensor_info import TensorInfo
from clinfer_server.formats.metadata import Metadata
from clinfer_server.graph import Graph
from clinfer_server.graph.declarations import as_declared
from clinfer_server.media.processing import Processing
from clinfer_server.passes.state import State
from clinfer_server.runtime.loading.proofs import Proofs, find_proofs
from clinfer_server.runtime.loading.warm_up import WarmUpReport, preview, retry_with_fallback
from clinfer_server.runtime.pipeline import Pipeline, PipelineSpec
from clinfer_server.runtime.signature import Ports, check_size, describe_shapes
from clinfer_server.runtime.state.steps import first_shapes

MAX_WARMED_SHAPES = 64


class ValidatedModel:
    def __init__(
        self,
        name: str,
        spec: PipelineSpec,
        options: NetworkOptions,
        metadata: Metadata,
        state: State | None = None,
    ) -> None:
        self.state, self.sequence_idle_seconds = state, options.sequence_idle_seconds
        self.name = name
        self.spec = spec
        self.max_batch = options.max_batch
        graph, limit = spec.graph, spec.max_tensor_bytes
        self.metadata = metadata
        self.processing: Processing | None = None
        self.resizer: ValidatedModel | None = None
        """These two are set afterwards, for a network that takes text or images."""
        hidden, fed = (state.hidden_inputs, state.hidden_outputs) if state else (set(), frozenset())
        inputs, outputs = _infos(graph, graph.inputs), _infos(graph, graph.outputs)
        self.inputs = [metadata.annotate("input", info) for info in inputs if info.name not in hidden]
        self.outputs = [metadata.annotate("output", info) for info in outputs if info.name not in fed]
        self.ports = (
            Ports(name, "input", self.inputs, limit, state.optional if state else ()),
            Ports(name, "output", self.outputs, limit),
        )
        for info in graph.tensors.values():
            check_size(f"tensor {info.name!r}", info.dtype, info.shape or (), limit)
        may_batch = options.max_batch is None or options.max_batch > 1
        self.proofs = cache(partial(find_proofs, spec.compile_pool, graph) if may_batch else Proofs)
        """Found at the first call, so that a load can compile meanwhile."""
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
        return first_shapes(self.state, self.spec.graph, complete) if self.state else complete

    def validate(self) -> NetworkInfo:
        pipeline, report = retry_with_fallback(self.spec, self.preview)
        pipeline.close()
        return self.describe(pipeline, report)

    def describe(self, pipeline: Pipeline, report: WarmUpReport) -> NetworkInfo:
        rows, lengths, unbatched_reason, unpadded_reason = self.proofs()
        info = NetworkInfo(
            self.name,
            self.inputs,
            [as_declared(info, self.spec.graph) for info in self.outputs],
            report.placement,
            pipeline.placement.fallbacks,
            report.weight_bytes,
            report.arena_bytes,
            self._visible({**rows.inputs, **rows.outputs} if rows else {}),
            unbatched_reason,
            self._visible(lengths.inputs if lengths else {}),
            unpadded_reason,
            self.metadata.properties,
            self.metadata.signature,
            self.metadata.signatures,
            state=dict(self.state.pairs) if self.state else None,
            state_in_place=tuple(self.state.in_place.caches) if self.state and self.state.in_place else (),
        )
        return self.processing.described(info) if self.processing else info

    def preview(self, pipeline: Pipeline) -> WarmUpReport:
        reports = [self._preview_listed(pipeline, shapes) for shapes in self.shapes]
        return reports[0] if reports else preview(pipeline, ())

    def _visible(self, axes: Mapping[str, int]) -> dict[str, int]:
        """Caches that are in place go by the model's own names. Rows are on their first axis."""
        if not (self.state and (in_place := self.state.in_place)) or in_place.starts not in axes:
            return dict(axes)
        own = {name: axis for name, axis in axes.items() if name != in_place.starts}
        return own | {name: axes[in_place.starts] and axis for name, axis in in_place.caches.items()}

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
