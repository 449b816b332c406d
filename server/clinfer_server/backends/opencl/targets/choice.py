"""The one place where a device gets its target. Each kind of GPU is a row of data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.compiler.target import Hardware
from clinfer_server.backends.opencl.device.discovery import Device
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.cpu.known_answers import cpu_tests
from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget, processor_features
from clinfer_server.backends.opencl.targets.gpu.costs import GpuCosts
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerTest, portable_tests
from clinfer_server.backends.opencl.targets.nvidia.known_answers import hopper_tests, mma_tests
from clinfer_server.backends.opencl.targets.nvidia.target import HopperTarget, MmaTarget

_GPU_VECTOR_WIDTH = 4
_LOCAL_MEMORY_SLACK = 128
"""A driver may keep a few bytes before a kernel's aligned array."""

_H200_FLOAT32 = Rates(
    element_bytes=4,
    flops=50e12,
    memory_bytes=2.5e12,
    bus_bytes=50e9,
    kernel_seconds=2.5e-6,
    launch_seconds=6e-6,
    busy_launch_seconds=8e-6,
)
H200 = GpuCosts(
    float32=_H200_FLOAT32,
    float16=replace(_H200_FLOAT32, element_bytes=2, flops=250e12),
    multiplications=140,
    fetched_bytes=61,
    fetch_cycles=880,
    registers=65536,
    local_memory=227 << 10,
    items=2048,
)


class GpuRow(NamedTuple):
    name: str
    matches: Callable[[Device], bool]
    target: type[GpuTarget]
    costs: GpuCosts
    tests: Callable[[Any], list[KnownAnswerTest]]
    """What its target must pass on a device before it is used there."""

    def target_for(self, hardware: Hardware) -> GpuTarget:
        return self.target(hardware, costs=self.costs)


def _compute_capability(device: Device) -> int:
    """NVIDIA's major number, or 0."""
    is_nvidia = "cl_nv_device_attribute_query" in device.handle.extensions.split()
    return device.handle.compute_capability_major_nv if is_nvidia else 0


GPUS = {
    row.name: row
    for row in (
        GpuRow("hopper", lambda device: _compute_capability(device) == 9, HopperTarget, H200, hopper_tests),
        GpuRow("mma", lambda device: _compute_capability(device) >= 8, MmaTarget, H200, mma_tests),
        GpuRow("portable", lambda device: True, GpuTarget, H200, portable_tests),
    )
}
"""The most specific comes first. A row whose devices have not been timed borrows another's costs."""


def targets_for(device: Device, *, portable: bool = False) -> list[DeviceTarget]:
    """The targets that the device should be able to run, the quickest first.

    `portable` asks only for the kernels that any GPU runs, whatever this device could do better.
    """
    handle = device.handle
    hardware = Hardware(
        compute_units=handle.max_compute_units,
        vector_width=_GPU_VECTOR_WIDTH,
        max_group_size=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_memory=handle.local_mem_size - _LOCAL_MEMORY_SLACK,
        has_float64="cl_khr_fp64" in handle.extensions.split(),
        has_own_memory=not handle.host_unified_memory,
    )
    last_resort = GPUS["portable"].target_for(hardware)
    if portable:
        return [last_resort]
    if device.kind == "cpu":
        width = max(4, handle.native_vector_width_float)
        feature_sets = dict.fromkeys([processor_features(width), frozenset()])
        cpus = (CpuTarget(replace(hardware, vector_width=width, features=each)) for each in feature_sets)
        return [*cpus, last_resort]
    return [row.target_for(hardware) for row in GPUS.values() if row.matches(device)]


def name_and_tests(target: DeviceTarget) -> tuple[str, list[KnownAnswerTest]]:
    """What the log calls the target, and the tests that it must pass on a device before it is used there."""
    if isinstance(target, CpuTarget):
        return f"{'+'.join(sorted(target.hardware.features)) or 'plain'} CPU", cpu_tests(target)
    row = next(row for kind in type(target).__mro__ for row in GPUS.values() if row.target is kind)
    return row.name, row.tests(target)
