"""A template's forms: compiled, instantiated for some shapes, and bound to an execution context."""

from dataclasses import dataclass

from clinfer_server.backends.opencl.compiler.template import Dispatch, Dispatches, Template
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.execution.weights import WeightSet
from clinfer_server.backends.opencl.launch.launcher import Launcher, LauncherFactory
from clinfer_server.backends.protocol import PlanInfo


@dataclass(frozen=True, eq=False)
class CompiledTemplate:
    template: Template
    weights: WeightSet
    context: DeviceContext
    launchers: LauncherFactory


@dataclass(frozen=True, eq=False)
class TemplateInstance:
    """A compiled template, for one set of shapes."""

    compiled: CompiledTemplate
    info: PlanInfo
    dispatches: Dispatches


class BoundLauncher:
    """An execution context's launcher for a template. It sets only the arguments that change."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self._dispatches: Dispatches | None = None
        self._buffers: dict[int, Memory] = {}

    def set_instance(self, instance: TemplateInstance) -> None:
        if self._dispatches is not instance.dispatches:
            self._dispatches = None
            self.launcher.set_shape(
                [Dispatch(*fields) for fields in instance.dispatches], instance.info.workloads
            )
            for index, memory in instance.compiled.weights.buffers.items():
                self.set_buffer(index, memory)
            self._dispatches = instance.dispatches

    def set_buffer(self, index: int, memory: Memory) -> None:
        if self._buffers.get(index) is not memory:
            with driver.reporting("give a kernel its memory"):
                self.launcher.set_buffer(index, memory.buffer)
            self._buffers[index] = memory
