"""The one place where a device gets its target. Each family of GPUs is a row of data."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from clinfer_server.backends.opencl.compiler.target import Hardware, JobTimeout
from clinfer_server.backends.opencl.device.discovery import Device
from clinfer_server.backends.opencl.device.facts import DeviceFacts, facts_of
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.cpu.features import processor_features
from clinfer_server.backends.opencl.targets.cpu.known_answers import cpu_tests
from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget
from clinfer_server.backends.opencl.targets.gpu import family_costs, family_methods, tile_families
from clinfer_server.backends.opencl.targets.gpu.costs import GpuCosts
from clinfer_server.backends.opencl.targets.gpu.family_methods import Methods
from clinfer_server.backends.opencl.targets.gpu.features import features_of
from clinfer_server.backends.opencl.targets.gpu.int64 import int64_tests
from clinfer_server.backends.opencl.targets.gpu.matmul_tests import matmul_tests
from clinfer_server.backends.opencl.targets.gpu.packed_dot_tests import packed_dot_tests
from clinfer_server.backends.opencl.targets.gpu.subgroup_tests import subgroup_tests
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.gpu.tile_families import PORTABLE, TileFamily
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerTest, portable_tests
from clinfer_server.backends.opencl.targets.nvidia.known_answers import hopper_tests, mma_tests
from clinfer_server.backends.opencl.targets.nvidia.target import HopperTarget, MmaTarget

_GPU_VECTOR_WIDTH = 4
_LOCAL_MEMORY_SLACK = 128
"""A driver may keep a few bytes before a kernel's aligned array."""
_SMALL_GPU_TIMEOUT = JobTimeout(seconds=0.5, unit_rate=1e9)
"""Linux's drivers for Mali, Adreno and VideoCore all allow half a second."""
_INTEL_TIMEOUT = JobTimeout(seconds=0.64, unit_rate=5e9)
_AMD_TIMEOUT = _NVIDIA_TIMEOUT = JobTimeout(seconds=2, unit_rate=5e9)

_FEATURE_TESTS: Sequence[Callable[[GpuTarget], list[KnownAnswerTest]]] = [
    int64_tests,
    matmul_tests,
    packed_dot_tests,
    subgroup_tests,
]
"""Each gives the tests of one method, for the features that the target has and that the method uses."""


class GpuRow(NamedTuple):
    name: str
    matches: Callable[[DeviceFacts], bool]
    costs: GpuCosts
    target: Callable[..., GpuTarget] = GpuTarget
    tests: Callable[[Any], list[KnownAnswerTest]] = portable_tests
    """What its target must pass on a device before it is used there, whatever its features."""
    is_fitted: bool = False
    """Whether its costs were fitted to timings."""
    features: Callable[[DeviceFacts], frozenset[str]] = features_of
    tile_families: tuple[TileFamily, ...] = PORTABLE
    methods: Methods = family_methods.PORTABLE
    subgroup_size: int = 32
    has_local_memory: bool = True
    units_per_core: Callable[[DeviceFacts], int] = lambda facts: 1
    """How many of the driver's compute units share a local memory. The costs are for such a set."""
    needs_group_size: bool = False
    job_timeout: JobTimeout | None = _SMALL_GPU_TIMEOUT

    def target_for(self, hardware: Hardware) -> GpuTarget:
        return self.target(
            hardware, costs=self.costs, methods=self.methods, tile_families=self.tile_families, row=self.name
        )

    def target_on(self, facts: DeviceFacts) -> GpuTarget:
        is_nvidia = facts.compute_capability > 0  # its compiler makes a kernel fit the size that it declares
        job_timeout = self.job_timeout and (_NVIDIA_TIMEOUT if is_nvidia else self.job_timeout)
        hardware = replace(
            _hardware(facts),
            compute_units=max(1, facts.compute_units // self.units_per_core(facts)),
            features=self.features(facts),
            subgroup_size=self.subgroup_size,
            has_local_memory=self.has_local_memory,
            has_kernel_limits=not is_nvidia,
            needs_group_size=self.needs_group_size,
            job_timeout=job_timeout if facts.has_job_timeout else None,
            has_int64=facts.has_int64,
            rounds_division=facts.rounds_division,
            max_buffer_bytes=facts.max_buffer_bytes,
        )
        return self.target_for(hardware)


def _is_named(pattern: str) -> Callable[[DeviceFacts], bool]:
    """The pattern is looked for in the vendor's name followed by the device's."""
    return lambda facts: bool(re.search(pattern, f"{facts.vendor} {facts.name}", re.IGNORECASE))


def _units_per_xe_core(facts: DeviceFacts) -> int:
    """Intel's driver counts vector engines. From Xe-HPC on, a core has half as many, twice as wide."""
    is_wide = "cl_intel_subgroup_2d_block_io" in facts.extensions
    return 1 if facts.is_mesa else 8 if is_wide else 16


def _units_per_workgroup_processor(facts: DeviceFacts) -> int:
    return 2 if facts.is_mesa else 1


_AMD = "^(AMD|Advanced Micro Devices)"
_RDNA = r"gfx1\d{3}|navi|vangogh|rembrandt|raphael|mendocino|phoenix|strix|krackan"

_FAMILIES = (
    GpuRow(
        "hopper",
        lambda facts: facts.compute_capability == 9,
        family_costs.H200,
        HopperTarget,
        hopper_tests,
        is_fitted=True,
        job_timeout=None,
        features=lambda facts: frozenset(),
    ),
    GpuRow(
        "mma",
        lambda facts: facts.compute_capability >= 8,
        family_costs.H200,
        MmaTarget,
        mma_tests,
        is_fitted=True,
        job_timeout=None,
        features=lambda facts: frozenset(),
    ),
    GpuRow(
        "bifrost",
        _is_named(r"Mali-(T\d|G(31|51|52|71|72|76)(?!\d))"),
        family_costs.MALI_G52,
        tile_families=tile_families.BIFROST,
        subgroup_size=8,
        has_local_memory=False,
        methods=family_methods.SMALL_REGISTER_FILE,
    ),
    GpuRow(
        "valhall",
        _is_named(r"(Mali|Immortalis)-(?!T\d|G(31|51|52|71|72|76)(?!\d))"),
        family_costs.MALI_G610,
        tile_families=tile_families.VALHALL,
        subgroup_size=16,
        has_local_memory=False,
        methods=family_methods.SMALL_REGISTER_FILE,
    ),
    GpuRow(
        "adreno",
        _is_named("^Qualcomm|Adreno"),
        family_costs.ADRENO_740,
        tile_families=tile_families.ADRENO,
        subgroup_size=64,
        methods=family_methods.SMALL_REGISTER_FILE,
    ),
    GpuRow(
        "videocore",
        _is_named(r"\bV3D\b"),
        family_costs.VIDEOCORE_7,
        tile_families=tile_families.VIDEOCORE,
        subgroup_size=16,
        has_local_memory=False,
        methods=family_methods.SMALL_REGISTER_FILE,
    ),
    GpuRow(
        "arc",
        _is_named(r"^Intel.*\b(Arc|Data Center)\b"),
        family_costs.ARC_A770,
        tile_families=tile_families.INTEL,
        subgroup_size=16,
        units_per_core=_units_per_xe_core,
        needs_group_size=True,
        job_timeout=_INTEL_TIMEOUT,
        methods=family_methods.LARGE_REGISTER_FILE,
    ),
    GpuRow(
        "xe",
        _is_named(r"^Intel(?!.*\b(Arc|Data Center)\b)"),
        family_costs.IRIS_XE,
        tile_families=tile_families.INTEL,
        subgroup_size=16,
        units_per_core=_units_per_xe_core,
        needs_group_size=True,
        job_timeout=_INTEL_TIMEOUT,
        methods=family_methods.LARGE_REGISTER_FILE,
    ),
    GpuRow(
        "rdna",
        _is_named(f"{_AMD}.*({_RDNA})"),
        family_costs.RADEON_RX_6800,
        tile_families=tile_families.RDNA,
        units_per_core=_units_per_workgroup_processor,
        needs_group_size=True,
        job_timeout=_AMD_TIMEOUT,
        methods=family_methods.LARGE_REGISTER_FILE,
    ),
    GpuRow(
        "cdna",
        _is_named(f"{_AMD}(?!.*({_RDNA}))"),
        family_costs.INSTINCT_MI210,
        needs_group_size=True,
        job_timeout=_AMD_TIMEOUT,
        tile_families=tile_families.CDNA,
        subgroup_size=64,
        methods=family_methods.LARGE_REGISTER_FILE,
    ),
    GpuRow("portable", lambda facts: True, family_costs.H200),
)
GPUS = {row.name: row for row in _FAMILIES}
"""The most specific comes first. Midgard has Bifrost's row, and GCN has CDNA's."""


def targets_for(device: Device | DeviceFacts, *, portable: bool = False) -> list[DeviceTarget]:
    """The targets that the device should be able to run, the quickest first.

    `portable` asks for the kernels that assume no family of devices, whatever this one could do better.
    """
    facts = device if isinstance(device, DeviceFacts) else facts_of(device)
    last_resort = GPUS["portable"].target_on(facts)
    if portable:
        return [last_resort]
    if facts.is_cpu:
        width = max(4, facts.vector_width)
        feature_sets = dict.fromkeys([processor_features(width), frozenset()])
        cpus = (
            CpuTarget(replace(_hardware(facts), vector_width=width, features=each)) for each in feature_sets
        )
        return [*cpus, last_resort]
    return [row.target_on(facts) for row in GPUS.values() if row.matches(facts)]


def _hardware(facts: DeviceFacts) -> Hardware:
    return Hardware(
        compute_units=facts.compute_units,
        vector_width=_GPU_VECTOR_WIDTH,
        max_group_size=facts.max_group_size,
        local_memory=max(0, facts.local_memory - _LOCAL_MEMORY_SLACK),
        has_float64="cl_khr_fp64" in facts.extensions,
        has_own_memory=facts.has_own_memory,
    )


def name_and_tests(target: DeviceTarget) -> tuple[str, list[KnownAnswerTest]]:
    """What the log calls the target, and the tests that it must pass on a device before it is used there."""
    if isinstance(target, CpuTarget):
        return f"{'+'.join(sorted(target.hardware.features)) or 'plain'} CPU", cpu_tests(target)
    assert isinstance(target, GpuTarget)
    optional = [test for tests in _FEATURE_TESTS for test in tests(target)]
    return target.row, [*GPUS[target.row].tests(target), *optional]


def with_passing_features(
    target: DeviceTarget, failure: Callable[[DeviceTarget], str | None]
) -> tuple[DeviceTarget, dict[str, str]] | None:
    """For a GPU's target that failed its tests: the target with the features that pass, and why each of the
    others failed. None if no feature is to blame. `failure` runs a target's tests, and says what went wrong.
    """
    offered = target.hardware.features
    if not isinstance(target, GpuTarget) or not offered or failure(kept := target.with_features(())):
        return None
    dropped = {}
    for feature in sorted(offered):
        trial = kept.with_features(kept.hardware.features | {feature})
        if reason := failure(trial):
            dropped[feature] = reason
        else:
            kept = trial
    return kept, dropped
