"""The kernels that did not fit a device, each with the limits to generate it again with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits, KernelSpec
from clinfer_server.backends.opencl.device.disk_cache import DiskCache


@dataclass(frozen=True)
class LoweredLimits:
    """New ones are saved only once the smaller kernels work, or a passing fault would slow them for good."""

    saved: DiskCache
    new: Mapping[str, KernelLimits] = field(default_factory=dict)
    """By the kernel's name."""

    def adding(self, limits: Mapping[str, KernelLimits]) -> Self:
        return replace(self, new={**self.new, **limits})

    def save(self) -> None:
        for name, limits in self.new.items():
            self.saved.put(_key(name), f"{limits.group_size} {limits.local_memory}".encode())

    def fitted(self, specs: Sequence[KernelSpec], kernels: Sequence[Kernel]) -> list[Kernel]:
        """The specs' kernels, with a smaller one in place of each that is known not to fit."""
        return [self._fitted(spec, kernel) for spec, kernel in zip(specs, kernels, strict=True)]

    def _fitted(self, spec: KernelSpec, kernel: Kernel) -> Kernel:
        while kernel.launching.has_trial and (limits := self._limits(kernel.name)):
            spec = spec.within(limits)
            variant, kernel = kernel.variant, generate(spec)
            if 0 < variant < kernel.grid.variants:
                kernel = generate(spec, variant)
        return kernel

    def _limits(self, name: str) -> KernelLimits | None:
        if name in self.new:
            return self.new[name]
        saved = self.saved.get(_key(name))
        return KernelLimits(*map(int, saved.split())) if saved else None


def _key(name: str) -> str:
    return f"limits of {name}"
