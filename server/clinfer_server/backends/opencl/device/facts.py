"""What a driver says of a device, as plain data. A target is chosen from these alone."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

import pyopencl as cl

from clinfer_server.backends.opencl.device.driver import device_list

if TYPE_CHECKING:
    from clinfer_server.backends.opencl.device.discovery import Device

_PACKED_DOT_ACCELERATION = 0x1075
"""CL_DEVICE_INTEGER_DOT_PRODUCT_ACCELERATION_PROPERTIES_4x8BIT_PACKED_KHR, which pyopencl lacks. Its last
three fields are for the functions that accumulate."""


@dataclass(frozen=True, kw_only=True)
class DeviceFacts:
    name: str
    vendor: str
    compute_units: int
    max_group_size: int
    local_memory: int
    extensions: frozenset[str] = frozenset()
    """With OpenCL C 3.0's optional features, whose names start with `__opencl_c_`."""
    has_own_memory: bool = False
    is_mesa: bool = False
    is_cpu: bool = False
    vector_width: int = 1
    """The floats in a native vector."""
    compute_capability: int = 0
    """NVIDIA's major number, under its own driver."""
    has_job_timeout: bool = True
    """Only NVIDIA's driver says, so any other GPU is taken to have one."""
    has_int64: bool = True
    """The embedded profile need not."""
    rounds_division: bool = True
    max_buffer_bytes: float = math.inf
    accelerated_dots: frozenset[str] = frozenset()
    """Which of cl_khr_integer_dot_product's "signed", "unsigned" and "mixed" forms are instructions."""


def facts_of(device: "Device") -> DeviceFacts:
    handle = device.handle
    extensions = frozenset([*handle.extensions.split(), *_language_features(handle)])
    is_nvidia = "cl_nv_device_attribute_query" in extensions
    return DeviceFacts(
        name=device.name,
        vendor=handle.vendor,
        compute_units=handle.max_compute_units,
        max_group_size=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_memory=handle.local_mem_size,
        extensions=extensions,
        has_own_memory=not handle.host_unified_memory,
        is_mesa="mesa" in handle.platform.vendor.lower(),
        is_cpu=device.kind == "cpu",
        vector_width=handle.native_vector_width_float,
        compute_capability=handle.compute_capability_major_nv if is_nvidia else 0,
        has_job_timeout=bool(handle.kernel_exec_timeout_nv) if is_nvidia else device.kind != "cpu",
        has_int64=handle.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        rounds_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        max_buffer_bytes=handle.max_mem_alloc_size,
        accelerated_dots=frozenset(
            compress(("signed", "unsigned", "mixed"), device_list(handle, _PACKED_DOT_ACCELERATION)[3:])
        ),
    )


def _language_features(handle: cl.Device) -> list[str]:
    try:
        return [feature.name for feature in handle.opencl_c_features]
    except cl.Error:  # a driver from before OpenCL 3.0
        return []
