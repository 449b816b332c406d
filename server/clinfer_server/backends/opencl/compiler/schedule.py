"""The compiler's pipeline: lowering, fusion and the target's passes, from a graph to ordered kernel specs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.conditions import Conditions
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import (
    Count,
    RequestInput,
    RequestSymbol,
    depends_on_request,
    snapshot,
)
from clinfer_server.backends.opencl.compiler.ir.index import Guards, Size, Symbol
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Constant,
    InPlace,
    Input,
    Join,
    Map,
    Matmul,
    Tensor,
    Update,
    View,
    computed,
    copy,
)
from clinfer_server.backends.opencl.compiler.lowering.lower import lower
from clinfer_server.backends.opencl.compiler.passes.batch_slicing import SlicedSketches, Slicing
from clinfer_server.backends.opencl.compiler.passes.fusion import KernelSketch, fuse
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec, Store
from clinfer_server.backends.opencl.compiler.repair import repair
from clinfer_server.backends.opencl.compiler.segmenting.split import SegmentGraph
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.protocol import NodeRefusedError, ShapesRejectedError
from clinfer_server.graph import Graph
from clinfer_server.graph.append_to_cache import is_append

MAX_TENSOR_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Schedule:
    """A graph's kernels in running order, valid for every request that satisfies `guards`."""

    graph: Graph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    specs: Sequence[KernelSpec]
    guards: Guards
    stored_as: Callable[[Tensor], DType]
    input_slices: Sequence[Tensor] = ()
    """The batch slices that kernels read in place of the input that `slicing` cuts."""
    slicing: Slicing | None = None
    request: RequestSymbol | None = None
    named: Mapping[str, Tensor] = field(default_factory=dict)
    """What each of the graph's tensors was lowered to."""

    def conditions(self) -> Conditions:
        """What a request must satisfy. Generating kernels adds guards, so this is taken after."""
        return Conditions(self.inputs, list(map(self.stored_as, self.inputs)), self.guards, self.request)

    @property
    def deciding(self) -> set[int]:
        """The positions of the inputs whose values decide a shape or a branch."""
        return self.request.deciding if self.request else set()


class LoweringRefusedError(NodeRefusedError):
    """A refused node, with the conditions under which other inputs of the same shapes are refused too."""

    conditions: Conditions

    @classmethod
    def under(cls, conditions: Conditions, node: str, reason: str) -> Self:
        refusal = cls(node, reason)
        refusal.conditions = conditions
        return refusal


def check_elements(count: int) -> None:
    if count > MAX_TENSOR_ELEMENTS:
        raise ResourceExhaustedError(
            f"the network needs a tensor of {count:,} elements for these inputs;"
            f" the limit is {MAX_TENSOR_ELEMENTS:,}"
        )


def schedule(
    graph: Graph,
    examples: Sequence[Array],
    target: Target,
    *,
    exact: bool,
    pinned: bool = False,
) -> Schedule:
    """Open sizes become kernel arguments, and example values are used to record guards.

    `exact` specialises on the inputs' shapes, and `pinned` on the sizes that are derived from their values.
    """
    return schedule_rewritten(target.rewrite_graph(graph), examples, target, {}, exact=exact, pinned=pinned)


def schedule_rewritten(
    graph: Graph,
    examples: Sequence[Array],
    target: Target,
    weights: Mapping[str, Constant],
    *,
    exact: bool,
    pinned: bool,
) -> Schedule:
    """For a graph that the target has rewritten. `weights` stand in for the constants of those names."""
    guards: Guards = {}
    request = RequestSymbol(guards, is_pinned=pinned)
    inputs = _inputs(graph, examples, request, exact)
    try:
        results, named = lower(graph, inputs, target, weights)
        outputs = _outputs(results)
    except NodeRefusedError as error:
        on_values = {size: is_negative for size, is_negative in guards.items() if depends_on_request(size)}
        conditions = Conditions(inputs, [x.dtype for x in inputs], on_values, request)
        raise LoweringRefusedError.under(conditions, error.node, error.reason) from error
    except ShapesRejectedError as error:
        error.repair = repair(dict(zip(graph.inputs, inputs, strict=True)), guards)
        raise
    # A cache is appended to even if this branch of the graph does not read it.
    viewed = (source for x in named.values() if isinstance(x, View) for source in x.sources)
    in_place = [x for x in viewed if isinstance(x, InPlace)] if any(map(is_append, graph.nodes)) else []
    sketches = fuse([*outputs, *in_place], enabled=target.options.fusion)
    for tensor in (tensor for sketch in sketches for tensor in sketch.values):
        check_elements(ix.evaluate(tensor.size))
    is_fixed = target.options.fusion and not request.open and all(isinstance(x.size, int) for x in inputs)
    sketches, input_slices, slicing = (
        is_fixed and target.slice_batch(sketches, inputs, outputs)
    ) or SlicedSketches(sketches)
    needed = {*outputs, *(tensor for sketch in sketches for tensor in sketch.inputs)}
    ports = {*inputs, *input_slices, *outputs, *in_place}
    as_float16 = _operands(sketches) - ports if target.half_precision else set()

    def stored_as(tensor: Tensor) -> DType:
        if target.widens_float16 and tensor not in ports and not isinstance(tensor, Constant):
            return ex.working_type(tensor.dtype)
        return ex.FLOAT16 if tensor in as_float16 else tensor.dtype

    specs = [KernelSpec(sketch, _stores(sketch, needed), stored_as, target) for sketch in sketches]
    if is_fixed:
        specs = target.fuse_tiles(specs, outputs)
    return Schedule(graph, inputs, outputs, specs, guards, stored_as, input_slices, slicing, request, named)


def _inputs(graph: Graph, examples: Sequence[Array], request: RequestSymbol, exact: bool) -> list[Input]:
    symbols: dict[object, Size] = {}
    inputs: list[Input] = []
    counted = graph.counted if isinstance(graph, SegmentGraph) else ()
    request.may_be_zero = isinstance(graph, SegmentGraph) and bool(graph.read_back)
    for name, example in zip(graph.inputs, examples, strict=True):
        info = graph.tensors.get(name)
        declared = (
            info.shape if info and info.shape and len(info.shape) == example.ndim else (None,) * example.ndim
        )
        shape: list[Size] = list(example.shape)
        for axis, (size, dimension) in enumerate(zip(example.shape, declared, strict=True)):
            if (name in counted or not exact) and size and not isinstance(dimension, int):
                symbol = Count(size, request) if name in counted else Symbol(size, request.guards)
                key = dimension or (name, axis), size, name in counted
                shape[axis] = symbols.setdefault(key, symbol.index)
        inputs.append(RequestInput(shape, snapshot(example), request, len(inputs)))
    return inputs


def _outputs(results: Sequence[Tensor]) -> list[Tensor]:
    """Tensors in row-major order that no kernel reads again, since a client may be writing to them.

    A copy is scheduled straight after its original, which is then in the cache, and need not be kept.
    """
    read = {source for tensor in computed(results) for source in tensor.sources}

    def output(position: int, tensor: Tensor) -> Tensor:
        row_major = tuple(range(tensor.rank))
        is_whole = isinstance(tensor, Join | Update) and tensor.order == row_major
        if is_whole and tensor not in read and results.count(tensor) == 1:
            return tensor
        result = copy(tensor, order=row_major)
        result.node, result.serial = tensor.node, tensor.serial + (position + 1) / (len(results) + 1)
        return result

    return [output(position, tensor) for position, tensor in enumerate(results)]


def _operands(sketches: Sequence[KernelSketch]) -> set[Tensor]:
    """The operands of matmuls and window reductions. With `fp16`, only these are stored as float16.

    Sums along a residual path, scores before a softmax and the like keep their range and precision.
    """
    anchors = (s.anchor for s in sketches if s.anchor.is_anchor)
    reads = (anchor.factors if isinstance(anchor, Matmul) else anchor.expressions for anchor in anchors)
    sources = (load.tensor for expressions in reads for load in ex.loads_in(*expressions))
    return {s for s in sources if s.dtype == ex.FLOAT32 and not isinstance(s, Constant | Update)}


def _stores(sketch: KernelSketch, needed: set[Tensor]) -> list[Store]:
    stores = []
    for tensor, value in sketch.values.items():
        if isinstance(tensor, Map) and tensor.alias and isinstance(whole := tensor.alias.tensor, InPlace):
            at = ex.Substituter(dict(zip(tensor.axes, sketch.places[tensor], strict=True)))
            stores.append(Store(whole, tuple(map(at.size, whole.index)), value))
        elif isinstance(tensor, Map) and tensor.alias:
            place = zip(sketch.places[tensor], tensor.alias.offsets, strict=True)
            stores.append(Store(tensor.alias.tensor, tuple(i + offset for i, offset in place), value))
        elif tensor in needed and tensor in sketch.places:
            stores.append(Store(tensor, sketch.places[tensor], value))
    return stores
