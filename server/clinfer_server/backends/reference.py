"""The `reference` backend: ONNX's own NumPy evaluator. The last resort, and an oracle for tests."""

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from clinfer.errors import CancelledError, InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.backends.host import HostBackend, HostExecutable, Run, alone
from clinfer_server.backends.loop_workarounds import LoopWorkarounds
from clinfer_server.backends.protocol import CompileOptions, NodeRefusedError
from clinfer_server.backends.worker.handle import Library
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.onnx_proto import schema_of, to_model

_stopped = threading.Event()
"""A worker has one run at a time."""


@cache
def _evaluator_type() -> Any:
    from clinfer_server.graph.evaluator import Evaluator  # slow to import, and seldom needed

    class Stoppable(Evaluator):
        """Subgraphs get an evaluator of the same class, so a Loop can be stopped at each iteration."""

        def run(self, *args: Any, **keywords: Any) -> Any:
            if _stopped.is_set():
                raise CancelledError("the run was stopped")
            return super().run(*args, **keywords)

    return Stoppable


def _preload() -> None:
    """ONNX builds its table of operators on first use. Workers inherit it from this."""
    _evaluator_type()
    onnx.defs.has("Identity")


class ReferenceBackend(HostBackend):
    name = "reference"
    library = Library("NumPy", _preload)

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
        return _Executable(self, graph, options)


class _Executable(HostExecutable):
    def _prepare(self, inferred: Graph) -> Run:
        self._load(_Evaluation)
        return partial(self._worker.run, self._graph, _Evaluation)


def _ignored_option(node: Node) -> str | None:
    if node.op not in ("GRU", "LSTM", "RNN"):
        return None
    if any(node.inputs[4:5]):
        return "sequence_lens"
    return next(filter(node.attributes.get, ("activations", "clip", "input_forget")), None)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def _first_line(error: BaseException) -> str:
    error = _first_cause(error)
    return str(error).partition("\n")[0][:300] or type(error).__name__


class _Evaluation:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._loops = LoopWorkarounds(graph)
        self._evaluator = _evaluator_type()(to_model(self._loops.graph))
        self._types = [graph.tensors[name].dtype if name in graph.tensors else None for name in graph.outputs]

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        _stopped.clear()
        feeds = self._loops.feeds(inputs)
        try:
            with np.errstate(all="ignore"):
                values = self._evaluator.run(None, feeds)
            return [np.asarray(*typed) for typed in zip(values, self._types, strict=True)]
        except NotImplementedError as error:
            raise NodeRefusedError(self._graph.nodes[0].name, _first_line(error)) from None
        except Exception as error:
            if isinstance(_first_cause(error), MemoryError):
                raise MemoryError from None
            raise InvalidArgumentError(
                f"the network cannot take these inputs: {_first_line(error)}"
            ) from None

    def stop(self) -> None:
        _stopped.set()
