"""The lowering driver: for each node of a graph, it calls the operator or expands the ONNX function."""

from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence

from clinfer.tensor_info import DType, TensorInfo
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.derived import RequestInput
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Refusal, Tensor, materialised, view
from clinfer_server.backends.opencl.compiler.ir.views import describe
from clinfer_server.backends.opencl.compiler.lowering.operators import OPERATORS
from clinfer_server.backends.opencl.compiler.lowering.operators.block_quantisation import SUB_BYTE_BITS
from clinfer_server.backends.opencl.compiler.lowering.operators.control import evaluated_on_host
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, OperatorLowering
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.protocol import NodeRefusedError, ShapesRejectedError
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.functions import function_body
from clinfer_server.graph.loops import fits_its_body, is_loop
from clinfer_server.graph.onnx_proto import schema_of

_TAKE_BFLOAT16 = ("BitCast", "Cast", "CastLike", "DequantizeLinear", "GatherBlockQuantized", "MatMulNBits")


def refusal(node: Node, graph: Graph, target: Target) -> str | None:
    """Why there is no kernel for the node, as far as can be told without shapes."""
    known = (
        (name, graph.constants.get(name, graph.tensors.get(name))) for name in (*node.inputs, *node.outputs)
    )
    dtypes = (
        tensor.dtype
        for name, tensor in known
        if tensor is not None
        and not (_packs(node, tensor.dtype) and name not in graph.producers and name not in graph.inputs)
    )
    if reason := _type_refusal(dtypes, target):
        return reason
    if is_loop(node):  # a segment of its own
        return (
            _inner_refusal(node, target)
            if fits_its_body(node)
            else "its values are not as many as its body's"
        )
    if operator := OPERATORS.get(_full_name(node)):
        if unknown := node.attributes.keys() - operator.parameters:
            return f"the OpenCL kernel for {node.op} does not take the attribute {min(unknown)!r}"
        return _inner_refusal(node, target)
    schema = schema_of(node, graph.opsets)
    if schema and (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        return None
    return f"there is no OpenCL kernel for {_full_name(node)}"


def _inner_refusal(node: Node, target: Target) -> str | None:
    inner = ((each, refusal(each, body, target)) for body in node.subgraphs for each in body.nodes)
    return next((f"{each}: {reason}" for each, reason in inner if reason), None)


def _full_name(node: Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _packs(node: Node, dtype: DType) -> bool:
    """Whether the node takes constants of a type that is narrower than a byte, and that no kernel has."""
    return node.op in ("DequantizeLinear", "GatherBlockQuantized") and dtype.name in SUB_BYTE_BITS


def _in_float32(node: Node, inputs: list[Tensor | None]) -> list[Tensor | None]:
    """bfloat16 is read as float32. Only a cast to it rounds, and a store in an output."""
    if node.op in _TAKE_BFLOAT16 or any(node.subgraphs):
        return inputs
    return [view(x.shape, x.__getitem__) if x and x.dtype == ex.BFLOAT16 else x for x in inputs]


def _type_refusal(dtypes: Iterable[DType], target: Target) -> str | None:
    for dtype in dtypes:
        if dtype.char not in "?bBhHiIlLqQefd" and dtype != ex.BFLOAT16:
            return f"there are no OpenCL kernels for {dtype} tensors"
        if dtype == ex.FLOAT64 and not target.hardware.has_float64:
            return "the device has no float64 arithmetic (cl_khr_fp64)"
    return None


def lower(
    graph: Graph, inputs: Sequence[Tensor], target: Target, weights: Mapping[str, Constant]
) -> tuple[list[Tensor], Mapping[str, Tensor]]:
    """The graph's outputs, and all its tensors by name. Each knows the node that it was made for.

    `weights` stand in for the constants of those names.
    """
    scope = _Scope(graph, inputs, target, {})
    scope.tensors.update(weights)
    for node in graph.nodes:
        try:
            scope.add(node)
        except Refusal as error:
            raise NodeRefusedError(node.name, str(error)) from error
        except RecursionError:
            raise NodeRefusedError(node.name, "it depends on too long a chain of other nodes") from None
        except ValueError as error:
            raise ShapesRejectedError(f"{node} cannot take these inputs: {error}") from error
    return scope.outputs(), scope.tensors


class _Scope:
    """The tensors of one graph. `owner` is the node whose function body the graph is."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        target: Target,
        outer: Mapping[str, Tensor],
        owner: Node | None = None,
    ) -> None:
        self._graph, self._target, self._owner = graph, target, owner
        # The names in a function body are not unique in the model, so there the contents are the key.
        own: dict[str, Tensor] = {
            name: Constant.of(array) if owner else Constant.borrowed(array, name)
            for name, array in graph.constants.items()
        }
        self.tensors = ChainMap(own, dict(outer))
        self._results: dict[Hashable, Sequence[Tensor | None]] = {}
        self._conditions = {node.inputs[0] for node in graph.nodes if node.op == "If" and node.inputs}
        for name, tensor in zip(graph.inputs, inputs, strict=True):
            self._define(name, tensor)

    def outputs(self) -> list[Tensor]:
        return [self._read(name) for name in self._graph.outputs]

    def add(self, node: Node) -> None:
        inputs = [self._read(name) if name else None for name in node.inputs]
        present = [x for x in inputs if x and not _packs(node, x.dtype)]
        reason = refusal(node, self._graph, self._target)
        if reason := reason or _type_refusal((x.dtype for x in present), self._target):
            raise Refusal(reason)
        if (results := self._results.get(key := _value_number(node, inputs))) is None:
            operator, inputs = OPERATORS.get(_full_name(node)), _in_float32(node, inputs)
            results = self._call(operator, node, inputs) if operator else self._expand(node, inputs)
            self._results[key] = results
        for position, name in enumerate(node.outputs):
            if not name:
                continue
            if position >= len(results) or (result := results[position]) is None:
                raise Refusal(f"the OpenCL kernel for {node.op} does not make output {position}")
            if reason := _type_refusal([result.dtype], self._target):
                raise Refusal(reason)
            if (declared := self._graph.tensors.get(name)) and declared.dtype == ex.BFLOAT16:
                result = view(result.shape, result.__getitem__, ex.BFLOAT16)
            _assign_node(result, self._owner or node)
            _assign_node(self._define(name, result), self._owner or node)

    def _read(self, name: str) -> Tensor:
        if isinstance(tensor := self.tensors[name], RequestInput):
            tensor.is_unused = False
        return tensor

    def _define(self, name: str, tensor: Tensor) -> Tensor:
        self.tensors[name] = evaluated_on_host(tensor) if name in self._conditions else materialised(tensor)
        return self.tensors[name]

    def _call(
        self, operator: OperatorLowering, node: Node, inputs: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        attributes = dict(node.attributes)
        if "context" in operator.parameters:
            attributes["context"] = NodeContext(
                node, self._graph.opsets.get("", 0), self._target, self._run_subgraph
            )
        try:
            results = operator.lower(*inputs, **attributes)
        except (ArithmeticError, IndexError, TypeError) as error:
            # Nothing has checked the ranks and attributes of a model whose shapes were open.
            shapes = ", ".join(describe(x.shape) for x in inputs if x)
            raise Refusal(
                f"the OpenCL kernel for {node.op} does not take inputs of {shapes} ({error})"
            ) from error
        return [results] if isinstance(results, Tensor) else results

    def _expand(self, node: Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """A float16 node is worked out in float32 and rounded once, as a kernel of its own would do."""
        is_half = {x.dtype for x in inputs if x and x.dtype.kind == "f"} == {ex.FLOAT16}
        inputs = [x and view(x.shape, x.__getitem__) if is_half else x for x in inputs]
        infos = [
            TensorInfo(name, x.dtype, tuple(s if isinstance(s, int) else None for s in x.shape))
            if x
            else None
            for name, x in zip(node.inputs, inputs, strict=True)
        ]
        if (body := function_body(node, infos, self._graph.opsets)) is None:
            raise Refusal(f"there is no OpenCL kernel for this form of {node.op}")
        scope = _Scope(body, [x for x in inputs if x], self._target, {}, self._owner or node)
        results = (convert(y, ex.FLOAT16) if is_half and y.dtype == ex.FLOAT32 else y for y in scope._run())
        return [next(results) if name else None for name in node.outputs]

    def _run_subgraph(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        return _Scope(graph, inputs, self._target, self.tensors, self._owner)._run()

    def _run(self) -> list[Tensor]:
        for node in self._graph.nodes:
            self.add(node)
        return self.outputs()


def _value_number(node: Node, inputs: Sequence[Tensor | None]) -> Hashable:
    """Equal for nodes that give the same results.

    Unlike the graph's own pass, it sees that two shapes are equal, so layers share what they make from sizes.
    """
    if not all(isinstance(value, int | float | str | tuple) for value in node.attributes.values()):
        return node
    operands = (x and x.shape for x in inputs) if node.op == "Shape" else inputs
    return _full_name(node), repr(node.attributes), tuple(map(bool, node.outputs)), *operands


def _assign_node(result: Tensor, node: Node) -> None:
    pending = [result]
    while pending:
        tensor = pending.pop()
        if tensor.node is None:
            tensor.node = node
            pending.extend(tensor.sources)
