"""Devices that can be compiled for by name, without being present.

Each has the limits that its driver reports, and those of its extensions that bear on kernels. A name that
does not say otherwise has Mesa's driver, but for Intel's, NVIDIA's and AMD's Instinct.
"""

from dataclasses import replace
from functools import partial

from clinfer.errors import NotFoundError
from clinfer_server.backends.opencl.device.facts import DeviceFacts
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.choice import targets_for

_SAME_SIGNS, _ANY_SIGNS = frozenset({"signed", "unsigned"}), frozenset({"signed", "unsigned", "mixed"})
_ADRENO_SIGNS = frozenset({"unsigned", "mixed"})
_ARM_DOTS = frozenset({"cl_arm_integer_dot_product_int8", "cl_arm_integer_dot_product_accumulate_int8"})
_FLOAT16, _FLOAT64 = frozenset({"cl_khr_fp16"}), frozenset({"cl_khr_fp64"})
_SUBGROUPS = frozenset({"__opencl_c_subgroups"})
_INTEL = _FLOAT16 | _SUBGROUPS | {"cl_intel_subgroups", "cl_intel_required_subgroup_size"}
_XE2 = _INTEL | _FLOAT64 | {"cl_intel_subgroup_2d_block_io"}

_mali = partial(
    DeviceFacts,
    vendor="Arm",
    compute_units=4,
    max_group_size=256,
    local_memory=32 << 10,
    extensions=_FLOAT16,
    is_mesa=True,
    rounds_division=False,
)
_adreno = partial(
    DeviceFacts,
    vendor="Qualcomm",
    max_group_size=2048,
    local_memory=32 << 10,
    extensions=_FLOAT16 | _SUBGROUPS,
    is_mesa=True,
    rounds_division=False,
)
_intel = partial(
    DeviceFacts,
    vendor="Intel(R) Corporation",
    max_group_size=1024,
    local_memory=64 << 10,
    accelerated_dots=_ANY_SIGNS,
)
_radeon = partial(
    DeviceFacts,
    vendor="AMD",
    max_group_size=1024,
    local_memory=64 << 10,
    extensions=_FLOAT16 | _SUBGROUPS,
    has_own_memory=True,
    is_mesa=True,
    rounds_division=False,
)
_rocm = partial(
    _radeon,
    vendor="Advanced Micro Devices, Inc.",
    max_group_size=256,
    extensions=_FLOAT16 | _FLOAT64 | {"cl_khr_subgroups"},
    is_mesa=False,
    rounds_division=True,
)
_nvidia = partial(
    DeviceFacts,
    vendor="NVIDIA Corporation",
    max_group_size=1024,
    local_memory=48 << 10,
    extensions=_FLOAT64,
    has_own_memory=True,
    has_job_timeout=False,
)

NAMED_DEVICES = {
    "mali-g52": _mali(name="Mali-G52 MC4 (Panfrost)"),
    "mali-g52-arm": _mali(
        name="Mali-G52 r1p0",
        compute_units=2,
        max_group_size=384,
        extensions=_FLOAT16 | _ARM_DOTS,
        is_mesa=False,
    ),
    "mali-g610": _mali(name="Mali-G610 MC4 (Panfrost)", accelerated_dots=_SAME_SIGNS),
    "mali-g610-arm": _mali(
        name="Mali-G610 r0p0",
        max_group_size=1024,
        extensions=_FLOAT16 | _SUBGROUPS | _ARM_DOTS,
        is_mesa=False,
    ),
    "adreno-702": _adreno(name="FD702", compute_units=1, max_group_size=512, local_memory=16 << 10),
    "adreno-660": _adreno(name="FD660", compute_units=3, accelerated_dots=_ADRENO_SIGNS),
    "adreno-740": _adreno(name="FD740", compute_units=6, accelerated_dots=_ADRENO_SIGNS),
    "adreno-740-qualcomm": _adreno(
        name="QUALCOMM Adreno(TM) 740",
        compute_units=6,
        max_group_size=1024,
        extensions=_FLOAT16 | {"cl_khr_subgroups", "cl_qcom_dot_product8"},
        is_mesa=False,
    ),
    "raspberry-pi-5": DeviceFacts(
        name="V3D 7.1.7.0",
        vendor="Broadcom",
        compute_units=1,
        max_group_size=256,
        local_memory=32 << 10,
        is_mesa=True,
        has_int64=False,
        rounds_division=False,
    ),
    "intel-xe": _intel(
        name="Intel(R) Iris(R) Xe Graphics", compute_units=96, max_group_size=512, extensions=_INTEL
    ),
    "intel-meteor-lake": _intel(
        name="Intel(R) Arc(TM) Graphics", compute_units=128, extensions=_INTEL | _FLOAT64
    ),
    "intel-arc-a770": _intel(
        name="Intel(R) Arc(TM) A770 Graphics", compute_units=512, extensions=_INTEL, has_own_memory=True
    ),
    "intel-arc-b580": _intel(
        name="Intel(R) Arc(TM) B580 Graphics",
        compute_units=160,
        local_memory=128 << 10,
        extensions=_XE2,
        has_own_memory=True,
    ),
    "intel-panther-lake": _intel(
        name="Intel(R) Arc(TM) B390 GPU", compute_units=96, local_memory=128 << 10, extensions=_XE2
    ),
    "amd-rdna2": _radeon(
        name="AMD Radeon RX 6800 (radeonsi, navi21, ACO)", compute_units=60, accelerated_dots=_SAME_SIGNS
    ),
    "amd-rdna2-rocm": _rocm(name="gfx1030", compute_units=30),
    "amd-rdna3": _radeon(
        name="AMD Radeon RX 7900 XTX (radeonsi, navi31, ACO)", compute_units=96, accelerated_dots=_ANY_SIGNS
    ),
    "amd-rdna3-rocm": _rocm(name="gfx1100", compute_units=48),
    "amd-cdna2": _rocm(name="gfx90a:sramecc+:xnack-", compute_units=104),
    "a100": _nvidia(name="NVIDIA A100", compute_units=108, compute_capability=8),
    "h200": _nvidia(name="NVIDIA H200", compute_units=132, compute_capability=9),
}


def named_target(name: str, *, portable: bool = False) -> DeviceTarget:
    """The target that the device gets if it passes every known-answer test."""
    if name not in NAMED_DEVICES:
        raise NotFoundError(f"no target is named {name!r}. The targets are {', '.join(NAMED_DEVICES)}")
    return targets_for(NAMED_DEVICES[name], portable=portable)[0]


def named_target_on(name: str, present: DeviceFacts) -> tuple[DeviceTarget, frozenset[str]]:
    """The named device's target within the present one's limits and features, and the features it lost.

    NVIDIA's devices give their portable target, since the others are not OpenCL C.
    """
    target = named_target(name, portable=NAMED_DEVICES[name].compute_capability > 0)
    if "cl_khr_integer_dot_product" in present.extensions:  # emulated ones give the same answers
        present = replace(present, accelerated_dots=_ANY_SIGNS)
    wanted, available = target.hardware, targets_for(present, portable=True)[0].hardware
    hardware = replace(
        wanted,
        max_group_size=min(wanted.max_group_size, available.max_group_size),
        local_memory=min(wanted.local_memory, available.local_memory),
        has_float64=wanted.has_float64 and available.has_float64,
        has_int64=available.has_int64,
        rounds_division=wanted.rounds_division and available.rounds_division,
        max_buffer_bytes=available.max_buffer_bytes,
        features=wanted.features & available.features,
    )
    return replace(target, hardware=hardware), wanted.features - hardware.features
