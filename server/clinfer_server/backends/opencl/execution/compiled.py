"""A template on its way to a run: compiled, then sized for some shapes, then bound to a lane's memory."""

from dataclasses import dataclass

from clinfer_server.backends.opencl.compiler.template import Dispatch, Dispatches, Template
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.execution.weights import WeightSet
from clinfer_server.backends.opencl.launch.launcher import Launcher, Launchers
from clinfer_server.backends.protocol import PlanInfo


@dataclass(frozen=True, eq=False)
class Compiled:
    template: Template
    weights: WeightSet
    context: DeviceContext
    launchers: Launchers


@dataclass(frozen=True, eq=False)
class Sized:
    """A compiled template, for one set of shapes."""

    compiled: Compiled
    info: PlanInfo
    dispatches: Dispatches


class Binding:
    """One lane's launcher for a template. It sets only the arguments that change."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self._dispatches: Dispatches | None = None
        self._pointed: dict[int, Memory] = {}

    def resize(self, sized: Sized) -> None:
        if self._dispatches is not sized.dispatches:
            self._dispatches = None
            self.launcher.bind([Dispatch(*fields) for fields in sized.dispatches], sized.info.workloads)
            for slot, slab in sized.compiled.weights.slabs.items():
                self.point(slot, slab)
            self._dispatches = sized.dispatches

    def point(self, slot: int, memory: Memory) -> None:
        if self._pointed.get(slot) is not memory:
            with driver.reporting("give a kernel its memory"):
                self.launcher.point(slot, memory.buffer)
            self._pointed[slot] = memory
