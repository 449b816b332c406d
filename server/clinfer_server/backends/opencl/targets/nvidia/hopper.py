"""The PTX edit that gives kernels sm_90a's instructions and local memory, which OpenCL C cannot target.

A kernel carries them as marked comments in inline PTX. The driver's binary is PTX text, so the marks are
removed there, and the result is loaded again for the architecture that has them.
"""

import re

from clinfer_server.backends.opencl.targets.base import TargetError

MARK = "//sm_90a "
LOCAL_MEMORY = 208 << 10
"""For a kernel's own use; of the 227 KB there are, the rest is for the persistent kernel's table."""
ALIGNMENT = 1024
PERSISTENT_ITEMS = 512
PERSISTENT_REGISTERS = 65536 // PERSISTENT_ITEMS
"""The persistent kernel's work-group size, and the registers that it leaves each work-item."""


def large_local_memory(name: str, size: int) -> str:
    """Declares `local uint4* name`, aligned as warpgroup instructions need."""
    ptx = rf"{MARK}.shared .align {ALIGNMENT} .b8 {name}[{size}];\n{MARK}mov.u32 %0, {name};"
    return (
        f'uint {name}_address; __asm__ volatile("{ptx}" : "=r"({name}_address));'
        f" local uint4* {name} = (local uint4*)(size_t){name}_address;"
    )


def edit_ptx(source: str, ptx: bytes) -> bytes:
    """The PTX for sm_90a, with its marked comments turned into instructions."""
    if MARK not in source:
        return ptx
    retargeted, found = re.subn(rb"\.target sm_90\b", b".target sm_90a", ptx)
    if not found:
        raise TargetError("this driver's programs are not PTX for sm_90")
    if MARK.encode() not in ptx:
        raise TargetError("this driver strips the comments that carry Hopper's instructions")
    return retargeted.replace(MARK.encode(), b"")
