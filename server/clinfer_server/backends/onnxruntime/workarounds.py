"""Graph rewrites that keep ONNX Runtime from giving a wrong result or crashing.

Some of its operators leave their output unwritten when an input is empty. Run-time assertions fail such a
run. Only tensors that may be empty get one, so most graphs have none.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from onnx import TensorProto, helper

from clinfer.errors import Error, InvalidArgumentError
from clinfer.tensor_info import TensorInfo
from clinfer_server.backends.host import InputsRefusedError
from clinfer_server.backends.onnxruntime.unsigned_weights import with_unsigned_weights
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.structure import all_nodes, names_in_use, with_subgraphs

_INT64 = np.dtype(np.int64)
_ENGLISH_LOCALES = ("", "en_US", "en_US.UTF-8")
"""ONNX Runtime's default is one, which most containers lack. C.UTF-8 changes case in the same way."""


def with_installed_locale(node: Node) -> Node:
    if node.op == "StringNormalizer" and node.attributes.get("locale", "") in _ENGLISH_LOCALES:
        return replace(node, attributes={**node.attributes, "locale": "C.UTF-8"})
    return node


class Workarounds:
    """`graph` is the rewritten graph. `failures` makes the error for each assertion, by its node's name."""

    def __init__(
        self, graph: Graph, may_be_empty: Set[str], *, starts_as_zeros: bool, saturates: bool
    ) -> None:
        self.saturates = saturates
        self.names = names_in_use(graph)
        self.may_be_empty = may_be_empty
        self.starts_as_zeros = starts_as_zeros
        self.is_quantised = any(node.op == "DequantizeLinear" for node in all_nodes(graph))
        self.failures: dict[str, Callable[[], Error]] = {}
        self.graph = self._rewrite(graph)

    def _rewrite(self, graph: Graph) -> Graph:
        rewriter = _GraphRewriter(graph, self)
        for node in graph.nodes:
            rewriter.add(with_subgraphs(node, self._rewrite))
        read = {*graph.outputs, *(name for node in rewriter.nodes for name in node.reads)}
        constants = {name: x for name, x in {**graph.constants, **rewriter.constants}.items() if name in read}
        return replace(graph, nodes=tuple(rewriter.nodes), constants=constants)


class _GraphRewriter(Emitter):
    """Writes one graph or subgraph out again, node by node."""

    def __init__(self, graph: Graph, whole: Workarounds) -> None:
        super().__init__(whole.names, "workaround")
        self._graph, self._whole = graph, whole

    def add(self, node: Node) -> None:
        if not node.domain and node.op in ("Div", "Mod") and self._may_be_minus_one(node.inputs[1]):
            self._divide(node)
            return
        safe = with_unsigned_weights(node, self._graph, self) if self._whole.saturates else node
        self.nodes.append(with_installed_locale(safe))
        for unwritten in self._unwritten(node):
            reason = f"ONNX Runtime leaves the result of {node.op} unwritten, for an empty input"
            self._assert_zero(unwritten, partial(InputsRefusedError, node.name, reason))
        for joined, sizes in self._concatenations(node):
            complaint = f"{node} cannot join an empty part whose other sizes differ from the rest"
            excess = self.emit("Sub", self.emit("Size", joined), self._sum(sizes))
            self._assert_zero(excess, partial(InvalidArgumentError, complaint))

    def _may_be_minus_one(self, name: str) -> bool:
        info, value = self._graph.tensors.get(name), self._graph.constants.get(name)
        return info is not None and info.dtype in (np.int32, np.int64) and (value is None or -1 in value)

    def _divide(self, node: Node) -> None:
        """The smallest integer over -1 is a SIGFPE on x86, so a -1 becomes 1 and the result changes sign.

        A remainder is 0 either way. ONNX Runtime 1.30 needs this for Mod too.
        """
        dividend, divisor = node.inputs
        dtype = self._graph.tensors[divisor].dtype
        is_minus_one = self.emit("Equal", divisor, np.array(-1, dtype))
        flag = self.emit("Cast", is_minus_one, to=helper.np_dtype_to_tensor_dtype(dtype))
        sign = self.emit("Sub", self.emit("Sub", np.array(1, dtype), flag), flag)
        quotient = self.names.fresh(f"{node.name}/quotient")
        inputs = (dividend, self.emit("Mul", divisor, sign))
        self.nodes.append(replace(node, inputs=inputs, outputs=(quotient,)))
        self.nodes.append(Node(quotient, "Mul", (quotient, sign), node.outputs))

    def _unwritten(self, node: Node) -> Iterator[str]:
        """For each input that may be empty, the number of output elements that it leaves unwritten."""
        for name in filter(self._whole.may_be_empty.__contains__, self._needed(node)):
            count = self.size(name, 1) if node.op == "Scan" else self.emit("Size", name)
            elements = self._sum([self.emit("Size", result) for result in node.outputs if result])
            yield self.emit("Mul", self._is_zero(count), elements)

    def _needed(self, node: Node) -> Sequence[str]:
        """The inputs that, if empty, make it write nothing: not even a zero point, a bias or a state."""
        if node.domain == "com.microsoft":  # an attention's cache starts empty
            return node.inputs[:1] if "Attention" in node.op else node.inputs
        match node.op:
            case "QLinearConv" | "QLinearMatMul":
                return node.inputs[3:4]
            case "Conv" | "Gemm" | "MatMul" if self._whole.is_quantised:  # it may be fused into one of those
                return node.inputs[1:2]
            case "ConvInteger" | "MatMulInteger":  # zeros are right, unless it is fused with what follows
                is_right = self._whole.starts_as_zeros and node.outputs[0] not in self._graph.consumers
                return () if is_right else node.inputs[1:2]
            case "Attention":
                return node.inputs[:3]
            case "Scan" if self._graph.opsets[""] < 9:
                return node.inputs[-1:]
        return ()

    def _concatenations(self, node: Node) -> Iterator[tuple[str, list[str]]]:
        """Each output with its parts' element counts. ONNX Runtime does not check an empty part's shape."""
        if node.domain or self._whole.may_be_empty.isdisjoint(node.inputs):
            return
        if node.op == "Concat":
            yield node.outputs[0], [self.emit("Size", part) for part in node.inputs]
        if node.op == "ConcatFromSequence":
            yield node.outputs[0], [self._elements_of_sequence(node.inputs[0])]
        if node.op == "Attention":
            for present, new, past in zip(node.outputs[1:3], node.inputs[1:], node.inputs[4:], strict=False):
                if present and past:
                    yield present, [self.emit("Size", new), self.emit("Size", past)]

    def _elements_of_sequence(self, sequence: str) -> str:
        body = Emitter(self.names, self.prefix)
        iteration, condition, before = map(self.names.fresh, ("iteration", "condition", "elements"))
        after = body.emit("Add", before, body.emit("Size", body.emit("SequenceAt", sequence, iteration)))
        next_condition = body.emit("Identity", condition)
        types = dict.fromkeys((iteration, before, after), _INT64) | dict.fromkeys(
            (condition, next_condition), np.dtype(bool)
        )
        scalars = {name: TensorInfo(name, dtype, ()) for name, dtype in types.items()}
        graph = Graph(
            tuple(body.nodes),
            (iteration, condition, before),
            (next_condition, after),
            {},
            scalars,
            self._graph.opsets,
        )
        start = np.array(True), np.array(0, _INT64)
        return self.emit("Loop", self.emit("SequenceLength", sequence), *start, body=graph)

    def _is_zero(self, count: str) -> str:
        is_zero = self.emit("Equal", count, np.array(0, _INT64))
        return self.emit("Cast", is_zero, to=TensorProto.INT64)

    def _assert_zero(self, count: str, failure: Callable[[], Error]) -> None:
        """ONNX has no assertion, so index a one-element vector. ONNX Runtime runs unused nodes too."""
        index = self.emit("Abs", count)
        self._whole.failures[self.emit("Gather", np.ones(1, _INT64), index)] = failure

    def _sum(self, counts: Sequence[str]) -> str:
        return reduce(partial(self.emit, "Add"), counts)
