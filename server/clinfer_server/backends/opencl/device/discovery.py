"""Finding OpenCL devices, and choosing one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyopencl as cl

from clinfer.errors import NotFoundError
from clinfer_server.backends.opencl.device import pocl

_KINDS = {"gpu": cl.device_type.GPU, "accelerator": cl.device_type.ACCELERATOR, "cpu": cl.device_type.CPU}
_NO_DRIVER = (
    "no OpenCL device was found. Install your GPU's OpenCL driver, or PoCL to use the CPU"
    " (Debian and Ubuntu: apt install pocl-opencl-icd)"
)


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

    def matches(self, selector: str) -> bool:
        if selector in _KINDS or selector.isdecimal():
            return selector in (self.kind, str(self.index))
        return selector in f"{self.platform} {self.name}".lower()


def list_devices() -> list[Device]:
    if os.environ.get("OCL_ICD_FILENAMES") == "":
        del os.environ["OCL_ICD_FILENAMES"]  # given an empty list, the loader can damage the heap
    with pocl.starting():
        try:
            platforms = cl.get_platforms()
        except cl.LogicError:  # how the loader says that no driver is installed
            return []
        handles = [handle for platform in platforms for handle in platform.get_devices()]
    inline = [handle for handle in handles if pocl.is_inline(handle.name)]
    listed = [handle for handle in handles if handle not in inline] or handles
    return [_describe(index, handle, inline) for index, handle in enumerate(listed)]


def _describe(index: int, handle: cl.Device, inline: Sequence[cl.Device] = ()) -> Device:
    kind = next((kind for kind, bit in _KINDS.items() if handle.type & bit), "accelerator")
    same_processor = (
        each for each in inline if kind == "cpu" and each.platform == handle.platform and each != handle
    )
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


def select_device(selector: str | None) -> Device:
    """By kind, by index, or by part of its name. Of several, a GPU comes first, then the most memory."""
    devices = list_devices()
    if not devices:
        raise NotFoundError(_NO_DRIVER)
    matching = [device for device in devices if not selector or device.matches(selector.lower())]
    if not matching:
        found = "; ".join(f"{device.index}: {device.name} ({device.kind})" for device in devices)
        raise NotFoundError(f"no OpenCL device matches {selector!r}. The devices are {found}")
    order = list(_KINDS)
    return min(matching, key=lambda d: (order.index(d.kind), d.handle.host_unified_memory, -d.memory_bytes))
