"""Fusion by hand: one kernel from operators that are offered one at a time. See docs/fusion.md.

The compiler's own `fuse` decides what fits, so a sketch takes just what a network's kernel would.
Unlike the rest of the runtime, it works on the OpenCL backend's own parts.
"""

import mmap
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import numpy as np

from clinfer.descriptions import Precision
from clinfer.errors import InvalidArgumentError, UnsupportedError
from clinfer.graph import Graph as Builder
from clinfer.graph import Tensor
from clinfer.shapes import guess_shape
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.compiler.schedule import Schedule
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.tuning_cache import best_known
from clinfer_server.backends.protocol import CompileOptions, HostTensor
from clinfer_server.formats import read_model
from clinfer_server.graph import Graph
from clinfer_server.graph.structure import prune
from clinfer_server.passes import expand, simplify
from clinfer_server.runtime.loading.dummy_inputs import sample_inputs
from clinfer_server.runtime.signature import Ports


@dataclass(frozen=True)
class AuxiliaryTensor:
    """Working memory, such as an operand in the order that the kernel reads it. Sizes are in bytes."""

    name: str
    size: int
    alignment: int


class Sketch:
    """Takes the layers of a `clinfer.Graph` for as long as they fit in one kernel."""

    def __init__(
        self,
        graph: Builder,
        *,
        device: str | None = None,
        precision: Precision = "fp32",
        portable: bool = False,
        cache_dir: Path | str | None = None,
    ) -> None:
        self._builder = graph
        self._backend = OpenCLBackend(device, Path(cache_dir) if cache_dir else None, portable=portable)
        # Winograd takes three kernels, tile fusion would hide a second anchor, and overlap repeats the first.
        self._options = CompileOptions(precision, winograd=False, tile_fusion=False, overlapped_upload=False)
        self._added: list[Tensor] = []

    def check(self, tensor: Tensor) -> str | None:
        """Why the operator that makes the tensor cannot be added, or None if it can. Nothing changes."""
        graph = self._read({f"sketch:{i}": each for i, each in enumerate([*self._added, tensor])})
        # An output is an Identity. What another operator reads need not be stored.
        ends = (name for name in graph.outputs if _is_only_read_by_output(graph, name))
        try:
            self._schedule(prune(replace(graph, outputs=tuple(ends))))
        except UnsupportedError as refusal:
            return str(refusal)
        return None

    def add(self, tensor: Tensor) -> Tensor:
        """Add the operator that makes the tensor, and those before it that are not in the sketch yet."""
        if reason := self.check(tensor):
            raise UnsupportedError(f"cannot add {tensor.name!r} to this sketch: {reason}. Start another one")
        if tensor not in self._added:
            self._added.append(tensor)
        return tensor

    def configure(self, outputs: Mapping[str, Tensor]) -> "FusedKernel":
        """Compile the kernel, storing these of the added tensors under these names."""
        if strangers := [name for name, tensor in outputs.items() if tensor not in self._added]:
            raise InvalidArgumentError(f"output {strangers[0]!r} is not in the sketch; add it first")
        return FusedKernel(self._backend, self._options, self._schedule(self._read(outputs)))

    def _read(self, outputs: Mapping[str, Tensor]) -> Graph:
        return read_model(self._builder.to_onnx(outputs))

    def _schedule(self, graph: Graph) -> Schedule:
        if open_inputs := [name for name in graph.inputs if not graph.tensors[name].is_fixed]:
            raise UnsupportedError(f"input {open_inputs[0]!r} has an open size, and a sketch has one shape")
        executable = self._backend.prepare(simplify(expand(graph)), self._options)
        scheduled = (
            executable.schedule(_examples(graph), exact=True)
            if isinstance(executable, OpenCLExecutable)
            else None
        )
        if scheduled is None or scheduled.deciding:
            raise UnsupportedError("an input's values decide a shape, and a sketch has one shape")
        main = [spec.sketch for spec in scheduled.specs if not spec.sketch.anchor.is_auxiliary]
        if len(main) > 1:
            raise UnsupportedError(main[1].refusal)
        return scheduled


class FusedKernel:
    """A configured sketch. It runs one request at a time."""

    def __init__(self, backend: OpenCLBackend, options: CompileOptions, scheduled: Schedule) -> None:
        graph = scheduled.graph
        working = [
            store.tensor
            for spec in scheduled.specs
            if spec.sketch.anchor.is_auxiliary
            for store in spec.stores
        ]
        working = [tensor for tensor in working if tensor not in scheduled.outputs]
        self.auxiliary = [
            AuxiliaryTensor(
                f"auxiliary:{i}", int(t.size) * scheduled.stored_as(t).itemsize, backend.device.alignment
            )
            for i, t in enumerate(working)
        ]
        # As further outputs, they sit behind proxies and can be pointed at any memory.
        ported = replace(graph, outputs=(*graph.outputs, *(each.name for each in self.auxiliary)))
        scheduled = replace(scheduled, graph=ported, outputs=[*scheduled.outputs, *working])
        self._backend, self._outputs = backend, graph.outputs
        self._inputs = Ports("sketch", "input", (graph.tensors[name] for name in graph.inputs), sys.maxsize)
        self._executable = cast(OpenCLExecutable, backend.prepare(ported, options))
        compiled = self._executable.build(scheduled, best_known(backend.context.tunings, scheduled.specs))
        self._plan = self._executable.instantiate(compiled, _examples(graph))
        assert self._plan is not None
        self.workloads = list(self._plan.info.workloads)
        self._memory: dict[str, HostTensor] = {}

    def import_auxiliary(self, name: str, memory: Array) -> None:
        """Use the array's memory for that auxiliary tensor, which the runtime would otherwise allocate."""
        sizes = {each.name: each.size for each in self.auxiliary}
        if name not in sizes:
            raise InvalidArgumentError(
                f"there is no auxiliary tensor {name!r}; expected one of {list(sizes)}"
            )
        if memory.nbytes < sizes[name] or not (memory.flags.c_contiguous and memory.flags.writeable):
            raise InvalidArgumentError(
                f"{name!r} needs {sizes[name]} contiguous writable bytes, got an array of {memory.nbytes}"
            )
        used = memory.reshape(-1).view(np.uint8)[: sizes[name]]
        if isinstance(imported := self._backend.importer.working_memory(used), str):
            raise InvalidArgumentError(f"cannot import {name!r}: {imported}")
        self._memory[name] = HostTensor(np.empty(0), imported)  # nothing of it is moved to the host

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if self._plan is None:
            raise InvalidArgumentError("the kernel is closed")
        self._inputs.require_all(inputs)
        for name, array in inputs.items():
            self._inputs[name].check(array.dtype, array.shape)
        for each in self.auxiliary:
            if each.name not in self._memory:
                self.import_auxiliary(each.name, np.frombuffer(mmap.mmap(-1, each.size), np.uint8))
        result = self._plan.run(
            [HostTensor(np.asarray(inputs[name], order="C")) for name in self._inputs],
            [*[None] * len(self._outputs), *(self._memory[each.name] for each in self.auxiliary)],
        )
        return dict(zip(self._outputs, result.outputs, strict=False))

    def close(self) -> None:
        self._plan, self._memory = None, {}
        self._executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_only_read_by_output(graph: Graph, output: str) -> bool:
    (source,) = graph.producers[output].inputs
    return all(node.outputs[0] in graph.outputs for node in graph.consumers[source])


def _examples(graph: Graph) -> list[Array]:
    return list(
        sample_inputs(graph, {name: guess_shape(graph.tensors[name]) for name in graph.inputs}).values()
    )
