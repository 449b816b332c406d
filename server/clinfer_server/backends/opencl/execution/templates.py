"""A template's forms: compiled, laid out for some shapes, and bound to an execution context."""

from dataclasses import dataclass
from typing import NamedTuple

import pyopencl as cl

from clinfer_server.backends.opencl.compiler.template import PlanLayout, Template
from clinfer_server.backends.opencl.device.buffers import Memory
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.execution.weights import WeightSet
from clinfer_server.backends.opencl.launch.launcher import LauncherFactory


@dataclass(frozen=True, eq=False)
class CompiledTemplate:
    template: Template
    weights: WeightSet
    context: DeviceContext
    launchers: LauncherFactory


class TemplateInstance(NamedTuple):
    """A compiled template, for one set of shapes."""

    compiled: CompiledTemplate
    layout: PlanLayout


class BoundLauncher:
    """An execution context's launcher for a template. It sets only the arguments that change."""

    def __init__(self, compiled: CompiledTemplate, queue: cl.CommandQueue) -> None:
        self.launcher = compiled.launchers(queue, compiled.template.dispatches(compiled.weights.locations))
        self._layout: PlanLayout | None = None
        self._buffers: dict[int, Memory] = {}
        for index, memory in compiled.weights.buffers.items():
            self.set_buffer(index, memory)

    def set_layout(self, layout: PlanLayout) -> None:
        if self._layout is not layout:
            self._layout = None
            self.launcher.set_shape(layout)
            self._layout = layout

    def set_buffer(self, index: int, memory: Memory) -> None:
        if self._buffers.get(index) is not memory:
            self.launcher.set_buffer(index, memory.buffer)
            self._buffers[index] = memory
