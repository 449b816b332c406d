"""A compiler target that can also build its kernels into a launcher."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from clinfer.errors import DeviceError
from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.compiler.template import Template
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.launch.launcher import Built
from clinfer_server.backends.protocol import Progress


class TargetError(DeviceError):
    """The target does not work with this device and driver, and trying again would not help."""


@dataclass(frozen=True)
class DeviceTarget(Target):
    row: str = field(default="portable", kw_only=True)
    """A GPU's row in `targets.choice`, which has its tests. It has no bearing on the kernels."""

    def with_features(self, features: Iterable[str]) -> Self:
        return replace(self, hardware=replace(self.hardware, features=frozenset(features)))

    @abstractmethod
    def build(
        self,
        context: DeviceContext,
        template: Template,
        kernels: Sequence[KernelText],
        buffer_count: int,
        progress: Progress | None,
        *,
        for_timing: bool,
    ) -> Built:
        """Compile the template's kernels. With `for_timing`, they will only be launched one by one."""
