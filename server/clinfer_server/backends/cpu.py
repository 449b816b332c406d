"""The `cpu` backend: ONNX Runtime, so that a rare operator never stops a model from loading."""

import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from clinfer.errors import Error, InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.cancellation import LoopClock, loop_limit
from clinfer_server.backends.host import HostExecutable, alone, import_host_memory
from clinfer_server.backends.protocol import CompileOptions, NodeRefusedError
from clinfer_server.compiler.guards import Guarded
from clinfer_server.compiler.loops import explicit_loops
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.onnx_proto import schema_of, to_model, to_tensor
from clinfer_server.graph.structure import all_constants, all_nodes, walk

_FATAL_ONLY = 4
_OLDEST_OPSET = 7
_CORES = len(os.sched_getaffinity(0))
_LARGE_WEIGHT = 16 << 10
_BYTES_WORTH_THREADS = 64 << 10
"""Of weights and inputs. Each threaded session has a pool of its own: a shared one would have to serve every
session in the process, a host program's too."""
_LACKING = re.compile("NOT_IMPLEMENTED|not supported|Unsupported|is not defined for")
_NODE_NAME = re.compile(r"Name:'(.*?)'")
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h|cpp):\d+ (.*?\)( const)?( \[.*?\])? (?=\w)|\w+ )?"
)


class CpuBackend:
    name = "cpu"
    import_memory = staticmethod(import_host_memory)

    def refusal(self, node: Node, graph: Graph) -> str | None:
        only = replace(graph, nodes=(node,))
        if reason := _too_new(only) or _foreign_type(node, graph) or _departure(node) or _may_crash(only):
            return reason
        probe = alone(node, graph)
        if probe.tensors.keys() != set(probe.inputs):
            return None  # It cannot be tried without its neighbours.
        model = to_model(_relabelled(probe))
        model.graph.node[0].name = ""
        if not any(node.subgraphs):
            _anonymise(model)
        return _trial(model.SerializeToString())

    def prepare(self, graph: Graph, options: CompileOptions) -> HostExecutable:
        return HostExecutable(self.name, "ONNX Runtime", graph, _Session)


@cache
def _ort() -> ModuleType:
    """Imported late: it takes time and memory that a network wholly on OpenCL never needs."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    module: ModuleType = onnxruntime
    return module


@cache
def _newest_opset() -> int:
    kernels = _ort().capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    return max(int(kernel.version_range[0]) for kernel in kernels if not kernel.domain)


def _too_new(graph: Graph) -> str | None:
    for node in (node for node in all_nodes(graph) if not node.domain):
        schema = schema_of(node, graph.opsets)
        if schema and schema.since_version > _newest_opset():
            return f"{node.op} changed in opset {schema.since_version}; ONNX Runtime has {_newest_opset()}"
    return None


def _foreign_type(node: Node, graph: Graph) -> str | None:
    for name in (*node.reads, *node.outputs):
        if name in graph.tensors and name not in graph.constants and _is_extension(graph.tensors[name].dtype):
            return f"ONNX Runtime cannot exchange {graph.tensors[name].dtype} with NumPy"
    return None


def _is_extension(dtype: DType) -> bool:
    """Whether it is a type that NumPy itself lacks, such as bfloat16."""
    return dtype.isbuiltin == 2


def _departure(node: Node) -> str | None:
    """Where ONNX Runtime gives an answer that differs from the specification's."""
    dilated = max(node.attributes.get("dilations", ()), default=1) > 1
    if dilated and node.op.endswith("Pool") and node.attributes.get("auto_pad", "").startswith("SAME"):
        return "ONNX Runtime leaves the dilation out of automatic padding"
    if dilated and node.attributes.get("ceil_mode") and node.attributes.get("count_include_pad"):
        return "ONNX Runtime miscounts the last dilated window"
    return None


def _may_crash(graph: Graph) -> str | None:
    """Before 1.32, a TopK of an empty tensor kills the process."""
    if tuple(map(int, _ort().__version__.split(".")[:2])) >= (1, 32):
        return None
    for each in walk(graph):
        for name in (node.inputs[0] for node in each.nodes if node.op == "TopK"):
            info = each.tensors.get(name)
            if not (info and info.is_fixed and all(info.shape or ())):
                return "this ONNX Runtime cannot take the top of a tensor that may be empty; 1.32 can"
    return None


def _relabelled(graph: Graph) -> Graph:
    """The graph with an opset that ONNX Runtime knows; the reader and `_too_new` made that safe."""
    opset = max(graph.opsets.get("", 1), _OLDEST_OPSET)
    return replace(graph, opsets={**graph.opsets, "": min(opset, _newest_opset())})


def _anonymise(model: Any) -> None:
    """Number the tensors of a one-node model, so that like nodes share one trial."""
    values = (*model.graph.input, *model.graph.output)
    numbers = {"": ""} | {value.name: str(index) for index, value in enumerate(values)}
    for value in values:
        value.name = numbers[value.name]
    for names in (model.graph.node[0].input, model.graph.node[0].output):
        names[:] = [numbers[name] for name in names]


@lru_cache(maxsize=256)
def _trial(model: bytes) -> str | None:
    try:
        _open(model, threads=1, weights={})
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        return _message(error)
    return None


def _open(model: bytes, threads: int, weights: Mapping[str, Any]) -> Any:
    options = _ort().SessionOptions()
    if weights:
        options.add_external_initializers(list(weights), list(weights.values()))
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return _ort().InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _serialised(graph: Graph) -> tuple[bytes, dict[str, Any]]:
    """The model, and its large weights apart: protobuf would copy them twice with every thread stopped."""
    large = {
        name: value
        for name, value in graph.constants.items()
        if value.nbytes >= _LARGE_WEIGHT and value.dtype.kind in "fiu" and not _is_extension(value.dtype)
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


class _Session:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weight_bytes = sum(value.nbytes for value in all_constants(graph))
        guarded = Guarded(graph)
        self._complaints = guarded.complaints
        try:
            model, weights = _serialised(_relabelled(explicit_loops(guarded.graph)))
            self._with_threads = cache(partial(_open, model, weights=weights))
            self._session_for(())
        except Exception as error:
            raise self._refusal(error) from None

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> Sequence[Array]:
        limit = loop_limit.get()
        if limit is None:
            return self._run(inputs, outputs, None)
        options, clock, done = _ort().RunOptions(), LoopClock(limit), threading.Event()
        verdicts: list[Error] = []

        def watch() -> None:
            try:
                while not done.wait(clock.patience):
                    clock.check()
            except Error as verdict:
                verdicts.append(verdict.with_traceback(None))
                options.terminate = True

        (watchdog := threading.Thread(target=watch, name="clinfer-loop")).start()
        try:
            return self._run(inputs, outputs, options)
        except Error:
            if verdicts:
                raise verdicts.pop() from None
            raise
        finally:
            done.set()
            watchdog.join()

    def _session_for(self, inputs: Sequence[Array]) -> Any:
        is_large = self._weight_bytes + sum(array.nbytes for array in inputs) >= _BYTES_WORTH_THREADS
        return self._with_threads(_CORES if is_large else 1)

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array | None], options: Any) -> Sequence[Array]:
        feeds = dict(zip(self._graph.inputs, inputs, strict=True))
        try:
            session = self._session_for(inputs)
            if all(output is None for output in outputs):
                return list(session.run(self._graph.outputs, feeds, options))
            return self._run_in_place(session, feeds, outputs, options)
        except Exception as error:
            if complaint := self._complaint(error):
                raise complaint from None
            if _LACKING.search(str(error)):
                raise self._refusal(error) from None
            if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", str(error)):
                raise ResourceExhaustedError(f"the host is out of memory: {_message(error)}") from None
            raise InvalidArgumentError(f"the network cannot take these inputs: {_message(error)}") from None

    def _run_in_place(
        self, session: Any, feeds: dict[str, Array], outputs: Sequence[Array | None], options: Any
    ) -> list[Array]:
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name, given in zip(self._graph.outputs, outputs, strict=True):
            if given is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, given.dtype.type, given.shape, given.ctypes.data)
        session.run_with_iobinding(binding, options)
        made = zip(binding.get_outputs(), outputs, strict=True)
        return [np.array(value.numpy()) if given is None else given for value, given in made]

    def _complaint(self, error: Exception) -> InvalidArgumentError | None:
        """What the error means, if a guard raised it."""
        complaints = filter(None, map(self._complaints.get, _NODE_NAME.findall(str(error))))
        return next(map(InvalidArgumentError, complaints), None)

    def _refusal(self, error: Exception) -> NodeRefusedError:
        """Blames the node that the error names, or else the first."""
        text = _message(error)
        named = (node for node in self._graph.nodes if f"'{node.name}'" in text or f"({node.name})" in text)
        return NodeRefusedError(next(named, self._graph.nodes[0]).name, text)
