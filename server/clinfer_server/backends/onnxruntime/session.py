"""An ONNX Runtime session for one subgraph. Code that calls `_ort` runs only in a child process."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from clinfer.errors import Error, InvalidArgumentError
from clinfer.tensor_info import Array, DType, TensorInfo
from clinfer_server.backends.loop_workarounds import LoopWorkarounds
from clinfer_server.backends.onnxruntime.workarounds import Workarounds
from clinfer_server.backends.protocol import NodeRefusedError
from clinfer_server.backends.worker.memory import allow_threads
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.limits import OLDEST_OPSET
from clinfer_server.graph.onnx_proto import to_model, to_tensor

_FATAL_ONLY = 4
_LARGE_WEIGHT = 16 << 10
_OUT_OF_MEMORY = re.compile("bad_alloc|Failed to allocate|Cannot allocate memory")
_LACKING = re.compile("NOT_IMPLEMENTED|not supported|Unsupported|is not defined for")
_NODE_NAME = re.compile(r"Name:'(.*?)'")
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h|cpp):\d+ (.*?\)( const)?( \[.*?\])? (?=\w)|\w+ )?"
)


@cache
def _ort() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    module: ModuleType = onnxruntime
    return module


@cache
def newest_opset() -> int:
    kernels = _ort().capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    return max(int(kernel.version_range[0]) for kernel in kernels if not kernel.domain)


@cache
def preload() -> None:
    """ONNX and ONNX Runtime build their tables of operators on first use. Workers inherit them from this."""
    tensors = {name: TensorInfo(name, np.dtype(np.float32), ()) for name in "xy"}
    graph = Graph(
        (Node("copy", "Identity", ("x",), ("y",)),), ("x",), ("y",), {}, tensors, {"": OLDEST_OPSET}
    )
    OnnxRuntimeSession(graph, SessionConfig(1, frozenset(), has_empty=False)).run([np.zeros((), np.float32)])


@cache
def _saturates() -> bool:
    """Whether a sum of uint8 by int8 products is wrong on this processor."""
    a, b = np.full((4, 4), 255, np.uint8), np.full((4, 4), 127, np.int8)
    tensors = {"a": TensorInfo("a", a.dtype, a.shape), "y": TensorInfo("y", np.dtype(np.int32), a.shape)}
    product = Node("product", "MatMulInteger", ("a", "b"), ("y",))
    model, _ = _serialised(Graph((product,), ("a",), ("y",), {"b": b}, tensors, {"": 10}))
    (sums,) = _open(model, {}, threads=1, reuses_memory=True).run(None, {"a": a})
    return not np.array_equal(sums, a.astype(np.int32) @ b)


def trial(model: bytes) -> str | None:
    """Why ONNX Runtime cannot load the model."""
    try:
        _open(model, {}, threads=1, reuses_memory=True)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        return _message(error)
    return None


def is_extension(dtype: DType) -> bool:
    """Whether it is a type that NumPy itself lacks, such as bfloat16."""
    return dtype.isbuiltin == 2


def with_supported_opset(graph: Graph, newest: int) -> Graph:
    """The graph with an opset that ONNX Runtime knows; a node whose meaning would change was refused."""
    opset = max(graph.opsets.get("", 1), OLDEST_OPSET)
    return replace(graph, opsets={**graph.opsets, "": min(opset, newest)})


@dataclass(frozen=True)
class SessionConfig:
    """The options that a session is opened with. Calling it opens one, so it is a worker's `Loader`."""

    threads: int
    may_be_empty: frozenset[str]
    has_empty: bool
    """Whether a tensor is empty. Its reader may then write nothing, so memory reuse is turned off."""

    def __call__(self, graph: Graph) -> "OnnxRuntimeSession":
        return OnnxRuntimeSession(graph, self)

    def __or__(self, other: "SessionConfig") -> "SessionConfig":
        threads = max(self.threads, other.threads)
        return SessionConfig(
            threads, self.may_be_empty | other.may_be_empty, self.has_empty or other.has_empty
        )

    def is_safe_for(self, other: "SessionConfig") -> bool:
        return other.has_empty <= self.has_empty and other.may_be_empty <= self.may_be_empty


class OnnxRuntimeSession:
    def __init__(self, graph: Graph, config: SessionConfig) -> None:
        self._graph = graph
        self._run_options = _ort().RunOptions()
        self._loops = LoopWorkarounds(graph)
        rewritten = Workarounds(
            self._loops.graph, config.may_be_empty, starts_as_zeros=config.has_empty, saturates=_saturates()
        )
        self._failures = rewritten.failures
        if config.threads > 1:
            allow_threads(config.threads - 1)
        try:
            model, self._weights = _serialised(with_supported_opset(rewritten.graph, newest_opset()))
            self._session = _open(
                model, self._weights, threads=config.threads, reuses_memory=not config.has_empty
            )
        except Exception as error:
            _check_memory(error)
            raise self._refusal(error) from None

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        feeds = self._loops.feeds(inputs)
        self._run_options.terminate = False
        try:
            return list(self._session.run(self._graph.outputs, feeds, self._run_options))
        except Exception as error:
            _check_memory(error)
            raise self._failure(error) from None

    def stop(self) -> None:
        self._run_options.terminate = True

    def _failure(self, error: Exception) -> Error:
        for name in _NODE_NAME.findall(str(error)):
            if name in self._failures:
                return self._failures[name]()
        if _LACKING.search(str(error)):
            return self._refusal(error)
        return InvalidArgumentError(f"the network cannot take these inputs: {_message(error)}")

    def _refusal(self, error: Exception) -> NodeRefusedError:
        """Blames the node that the error names, or else the first."""
        text = _message(error)
        named = (node for node in self._graph.nodes if f"'{node.name}'" in text or f"({node.name})" in text)
        return NodeRefusedError(next(named, self._graph.nodes[0]).name, text)


def _open(model: bytes, weights: Mapping[str, Any], *, threads: int, reuses_memory: bool) -> Any:
    """With no arena, each run takes its memory from the worker's heap, which clears it.

    `reuses_memory` lets tensors of one run share memory, with no clearing between them.
    """
    options = _ort().SessionOptions()
    if weights:
        options.add_external_initializers(list(weights), list(weights.values()))
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = options.enable_mem_reuse = reuses_memory
    options.add_session_config_entry("session.force_spinning_stop", "1")
    start = partial(_ort().InferenceSession, model, options, ["CPUExecutionProvider"], enable_fallback=False)
    try:
        return start()
    except Exception as error:
        if "output_dtype INT8 does not match" not in str(error):
            raise
    # ONNX Runtime rewrites int8 as uint8 for x86. From opset 21 it can miss a node, so turn that off.
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    return start()


def _serialised(graph: Graph) -> tuple[bytes, dict[str, Any]]:
    """The model, and its large weights apart: protobuf would copy them twice."""
    large = {
        name: value
        for name, value in graph.constants.items()
        if value.nbytes >= _LARGE_WEIGHT and value.dtype.kind in "fiu" and not is_extension(value.dtype)
    }
    model = to_model(replace(graph, constants={n: v for n, v in graph.constants.items() if n not in large}))
    for name, value in large.items():
        stub = model.graph.initializer.add()
        stub.CopyFrom(to_tensor(name, value, weights=False))
        stub.data_location = stub.EXTERNAL
        stub.external_data.add(key="location", value="memory")
    weights = {name: _ort().OrtValue.ortvalue_from_numpy(value) for name, value in large.items()}
    return model.SerializeToString(), weights


def _message(error: Exception) -> str:
    """The error's text without ONNX Runtime's source lines and C++ signatures."""
    return _NOISE.sub("", str(error)).strip()


def _check_memory(error: Exception) -> None:
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise MemoryError
