"""The server's side of the `cpu` backend: which nodes ONNX Runtime takes, and its sessions' options."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, cast

from clinfer.descriptions import Shape
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.host import HostBackend, HostExecutable, Run, alone, is_empty
from clinfer_server.backends.onnxruntime import session
from clinfer_server.backends.onnxruntime.session import SessionConfig, is_extension, with_supported_opset
from clinfer_server.backends.onnxruntime.workarounds import with_installed_locale
from clinfer_server.backends.protocol import CompileOptions, HostTensor
from clinfer_server.backends.worker.handle import CrashError, Library, Worker
from clinfer_server.backends.worker.launcher import WorkerLauncher
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.onnx_proto import schema_of, to_model
from clinfer_server.graph.structure import all_nodes, walk

_CORES = usable_cores()
_BYTES_WORTH_THREADS = 64 << 10
"""A session whose weights and inputs are smaller gets one thread: waking a pool would cost more."""
_KEPT_TRIALS = 256


class CpuBackend(HostBackend):
    name = "cpu"
    library = Library("ONNX Runtime", session.preload)

    def __init__(self, launcher: WorkerLauncher) -> None:
        super().__init__(launcher)
        self._trials = Worker(launcher, self.library)
        self._cached_trial = lru_cache(_KEPT_TRIALS)(self._trial)

    def refusal(self, node: Node, graph: Graph) -> str | None:
        only = replace(graph, nodes=(node,))
        if reason := self._too_new(only) or _unsupported_type(node, graph) or _known_bug(node):
            return reason
        probe = alone(with_installed_locale(node), graph)
        if probe.tensors.keys() != set(probe.inputs):
            return None  # It cannot be tried without its neighbours.
        model = to_model(with_supported_opset(probe, self._newest_opset))
        model.graph.node[0].name = ""
        try:
            if any(node.subgraphs):  # they may hold a whole model's weights, which the cache would keep
                return self._trial(model.SerializeToString())
            _anonymise(model)
            return self._cached_trial(model.SerializeToString())
        except CrashError as crash:
            return str(crash)

    def prepare(self, graph: Graph, options: CompileOptions) -> HostExecutable:
        return _Executable(self, graph, options)

    def _trial(self, model: bytes) -> str | None:
        return self._trials.call(partial(session.trial, model))

    @cached_property
    def _newest_opset(self) -> int:
        return self._trials.call(session.newest_opset)

    def _too_new(self, graph: Graph) -> str | None:
        newest = self._newest_opset
        for node in (node for node in all_nodes(graph) if not node.domain):
            schema = schema_of(node, graph.opsets)
            if schema and schema.since_version > newest:
                return f"{node.op} changed in opset {schema.since_version}; ONNX Runtime has {newest}"
        return None


class _Executable(HostExecutable):
    """Has one session, so the weights are held once. A run that needs other options reopens it."""

    _config: SessionConfig | None = None
    """The union of the options that successful runs have needed."""

    def _prepare(self, inferred: Graph) -> Run:
        inputs = (inferred.tensors[name] for name in inferred.inputs)
        size = sum(math.prod(cast(Shape, info.shape)) * info.dtype.itemsize for info in inputs)
        threads = _CORES if self._weight_bytes + size >= _BYTES_WORTH_THREADS else 1
        read = _tensors_read(inferred)
        may_be_empty = frozenset(name for name, info in read.items() if not _has_elements(info))
        needed = SessionConfig(threads, may_be_empty, any(info and is_empty(info) for info in read.values()))
        self._load(self._config or needed)
        return partial(self._run, needed)

    def _run(
        self, needed: SessionConfig, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None]
    ) -> list[Array]:
        config = self._config or needed
        if not (is_safe := config.is_safe_for(needed)) or config.threads < needed.threads:
            if not is_safe:
                # Invalid shapes also look possibly empty. Fail on those before moving to slower options.
                self._worker.run(self._graph, config, inputs, [None] * len(outputs))
            self._load(config := config | needed)
            self._config = config
        results = self._worker.run(self._graph, config, inputs, outputs)
        self._config = self._config or config
        return results


def _tensors_read(graph: Graph) -> dict[str, TensorInfo | None]:
    """Every node input but empty constant vectors, which stand for unused options."""
    unused = {name for each in walk(graph) for name, value in each.constants.items() if value.shape == (0,)}
    names = ((each, name) for each in walk(graph) for node in each.nodes for name in node.inputs)
    return {name: each.tensors.get(name) for each, name in names if name and name not in unused}


def _has_elements(info: TensorInfo | None) -> bool:
    return info is not None and info.is_fixed and not is_empty(info)


def _unsupported_type(node: Node, graph: Graph) -> str | None:
    for name in (*node.reads, *node.outputs):
        if name in graph.tensors and name not in graph.constants and is_extension(graph.tensors[name].dtype):
            return f"ONNX Runtime cannot exchange {graph.tensors[name].dtype} with NumPy"
    return None


def _known_bug(node: Node) -> str | None:
    """Where ONNX Runtime gives an answer that differs from the specification's."""
    dilated = max(node.attributes.get("dilations", ()), default=1) > 1
    if dilated and node.op.endswith("Pool") and node.attributes.get("auto_pad", "").startswith("SAME"):
        return "ONNX Runtime leaves the dilation out of automatic padding"
    if dilated and node.attributes.get("ceil_mode") and node.attributes.get("count_include_pad"):
        return "ONNX Runtime miscounts the last dilated window"
    return None


def _anonymise(model: Any) -> None:
    """Number the tensors of a one-node model, so that equal nodes share one trial load."""
    values = (*model.graph.input, *model.graph.output)
    numbers = {"": ""} | {value.name: str(index) for index, value in enumerate(values)}
    for value in values:
        value.name = numbers[value.name]
    for names in (model.graph.node[0].input, model.graph.node[0].output):
        names[:] = [numbers[name] for name in names]
