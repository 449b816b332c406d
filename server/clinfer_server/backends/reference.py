"""The `reference` backend: ONNX's own NumPy evaluator. The last resort, and an oracle for tests."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from clinfer.errors import Error, InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.cancellation import LoopClock, loop_limit
from clinfer_server.backends.host import HostExecutable, alone, import_host_memory
from clinfer_server.backends.protocol import CompileOptions, NodeRefusedError
from clinfer_server.compiler.loops import explicit_loops
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.onnx_proto import schema_of, to_model

_clock: ContextVar[LoopClock | None] = ContextVar("clock", default=None)


class ReferenceBackend:
    name = "reference"
    import_memory = staticmethod(import_host_memory)

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if schema_of(node, graph.opsets) is None:
            return f"ONNX defines no operator {node.op} in domain {node.domain or 'ai.onnx'}"
        if node.op == "Scan" and graph.opsets[""] < 9:
            return "ONNX's evaluator has Scan from opset 9 on"
        if ignored := _ignored_option(node):
            return f"ONNX's evaluator ignores {node.op}'s {ignored}"
        try:
            _evaluator_type()(to_model(alone(node, graph)))
        except Exception as error:
            return _first_line(error)
        return None

    def prepare(self, graph: Graph, options: CompileOptions) -> HostExecutable:
        return HostExecutable(self.name, "NumPy", graph, _Evaluation)


def _ignored_option(node: Node) -> str | None:
    if node.op not in ("GRU", "LSTM", "RNN"):
        return None
    if any(node.inputs[4:5]):
        return "sequence_lens"
    return next(filter(node.attributes.get, ("activations", "clip", "input_forget")), None)


@cache
def _evaluator_type() -> Any:
    from clinfer_server.compiler.evaluator import Evaluator  # slow to import, and seldom needed

    class Timed(Evaluator):
        """Subgraphs get an evaluator of the same class, so each turn of a Loop looks at the clock."""

        def run(self, *args: Any, **keywords: Any) -> Any:
            if clock := _clock.get():
                clock.check()
            return super().run(*args, **keywords)

    return Timed


def _first_line(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0][:300] or type(error).__name__


class _Evaluation:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._evaluator = _evaluator_type()(to_model(explicit_loops(graph)))
        self._types = [graph.tensors[name].dtype if name in graph.tensors else None for name in graph.outputs]

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> Sequence[Array]:
        limit = loop_limit.get()
        _clock.set(LoopClock(limit) if limit else None)
        feeds = {name: array.copy() for name, array in zip(self._graph.inputs, inputs, strict=True)}
        try:
            with np.errstate(all="ignore"):
                values = self._evaluator.run(None, feeds)
            results = [np.array(*typed, order="C") for typed in zip(values, self._types, strict=True)]
        except Error:
            raise
        except NotImplementedError as error:
            raise NodeRefusedError(self._graph.nodes[0].name, _first_line(error)) from None
        except MemoryError as error:
            raise ResourceExhaustedError(f"the host is out of memory: {error}") from None
        except Exception as error:
            raise InvalidArgumentError(
                f"the network cannot take these inputs: {_first_line(error)}"
            ) from None
        return results
