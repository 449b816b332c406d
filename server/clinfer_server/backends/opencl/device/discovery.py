"""Finding OpenCL devices, and the order in which to try them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyopencl as cl

from clinfer.errors import NotFoundError
from clinfer_server.backends.opencl.device import driver, pocl

_KINDS = {"gpu": cl.device_type.GPU, "accelerator": cl.device_type.ACCELERATOR, "cpu": cl.device_type.CPU}
_EMULATORS = re.compile("llvmpipe|softpipe|swiftshader|basic render driver|simulator|emulation")
"""Software rasterisers and simulators. OpenCL has no query for that, and they may claim to be GPUs."""


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    kind: str
    platform: str
    driver: str
    memory_bytes: int
    alignment: int
    """Memory that starts on a multiple of this can be imported."""
    handle: cl.Device = field(repr=False)
    inline: "Device | None" = field(repr=False)
    """The same processor, running kernels in the calling thread: for runs shorter than waking its threads."""

    @property
    def label(self) -> str:
        return f"{self.name} on {self.platform}"

    @property
    def is_emulated(self) -> bool:
        return bool(_EMULATORS.search(self.name.lower()))

    @property
    def is_gpu(self) -> bool:
        return self.kind == "gpu" and not self.is_emulated

    @property
    def shown_kind(self) -> str:
        return f"emulated {self.kind}" if self.is_emulated else self.kind

    def matches(self, selector: str) -> bool:
        if selector == "gpu":
            return self.is_gpu
        if selector in _KINDS or selector.isdecimal():
            return selector in (self.kind, str(self.index))
        return selector in f"{self.platform} {self.name}".lower()


class Listing(NamedTuple):
    devices: list[Device]
    faults: list[str]
    """A sentence for each driver that could not list its devices."""


def find_devices() -> Listing:
    if os.environ.get("OCL_ICD_FILENAMES") == "":
        del os.environ["OCL_ICD_FILENAMES"]  # given an empty list, the loader can damage the heap
    listing = Listing([], [])
    with pocl.starting():
        try:
            platforms = cl.get_platforms()
        except cl.Error:  # how the loader says that no driver is installed
            return listing
        for platform in platforms:
            name = "with no name"
            try:
                name = platform.name
                listing.devices.extend(_devices_of(platform, len(listing.devices)))
            except cl.Error as error:
                status = driver.status_name(error.code)
                listing.faults.append(f"The platform {name} could not list its devices ({status}).")
    return listing


def list_devices() -> list[Device]:
    return find_devices().devices


def _devices_of(platform: cl.Platform, first_index: int) -> list[Device]:
    handles = platform.get_devices()
    inline = [handle for handle in handles if pocl.is_inline(handle.name)]
    listed = [handle for handle in handles if handle not in inline] or handles
    return [_describe(index, handle, inline) for index, handle in enumerate(listed, first_index)]


def _describe(index: int, handle: cl.Device, inline: Sequence[cl.Device] = ()) -> Device:
    kind = next((kind for kind, bit in _KINDS.items() if handle.type & bit), "accelerator")
    same_processor = (each for each in inline if kind == "cpu" and each != handle)
    return Device(
        index=index,
        name=handle.name.strip(),
        kind=kind,
        platform=handle.platform.name,
        driver=handle.driver_version,
        memory_bytes=handle.global_mem_size,
        alignment=handle.mem_base_addr_align // 8,
        handle=handle,
        inline=next((_describe(index, other) for other in same_processor), None),
    )


def candidates(devices: Sequence[Device], selector: str | None) -> list[Device]:
    """Those to try, in order: GPUs, accelerators, CPUs, emulators; of one kind, the most memory first.

    A selector is a kind, an index, or part of a name. It gives devices of one kind, so that "amd" does not
    lead from a Radeon that fails to a Ryzen.
    """
    if not devices:
        raise NotFoundError("no OpenCL device was found")
    ranked = sorted(devices, key=lambda d: (_rank(d), d.handle.host_unified_memory, -d.memory_bytes))
    if not selector:
        return ranked
    matching = [device for device in ranked if device.matches(selector.lower())]
    if not matching:
        found = "; ".join(f"{device.index}: {device.name} ({device.shown_kind})" for device in devices)
        raise NotFoundError(f"no OpenCL device matches {selector!r}. The devices are {found}")
    return [device for device in matching if _rank(device) == _rank(matching[0])]


def select_device(selector: str | None) -> Device:
    """The first candidate, whether or not it works."""
    return candidates(list_devices(), selector)[0]


def _rank(device: Device) -> tuple[bool, int]:
    return device.is_emulated, list(_KINDS).index(device.kind)
