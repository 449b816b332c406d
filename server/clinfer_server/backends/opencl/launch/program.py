"""A kernel as a program of its own, which unpacks its arguments and works out `group` and `item`."""

from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.template import UNIT
from clinfer_server.backends.opencl.launch.launcher import PREAMBLE

PACK = 16
"""Offsets and sizes are packed in vectors of so many, so that a new shape sets few arguments."""
TRIAL_OFFSET = 2**32 - 1
"""No tensor starts so far into a buffer. As the first offset, it makes a launch do nothing."""


def pack_count(kernel: KernelText) -> int:
    return -(-(kernel.tensor_count + kernel.size_count) // PACK)


def source_of(kernel: KernelText) -> str:
    count, launching = kernel.tensor_count, kernel.launching
    numbers = [*(f"const uint offset{i}" for i in range(count)), *kernel.declarations[count:]]
    packs = [f"const uint{PACK} numbers{i}" for i in range(pack_count(kernel))]
    parameters = ",\n    ".join([*kernel.declarations[:count], *packs])
    lines = [
        f"const uint {_ids(kernel)}, barrier_id = 0;",
        kernel.local_declaration,
        *(f"{number} = numbers{i // PACK}.s{i % PACK:x};" for i, number in enumerate(numbers)),
        *[f"if (offset0 == {TRIAL_OFFSET}u) return;"] * launching.has_trial,
        *(f"p{i} += (size_t)offset{i} * ({UNIT} / sizeof(*p{i}));" for i in range(count)),
    ]
    opening = "".join(f"    {line}\n" for line in lines)
    attribute = f"__attribute__((reqd_work_group_size({kernel.group_size}, 1, 1)))\n"
    return (
        f"{PREAMBLE}{kernel.preamble}{'' if launching.any_group_size else attribute}"
        f"kernel void {kernel.name}(\n    {parameters})\n{{\n{opening}{kernel.body}\n}}\n"
    )


def _ids(kernel: KernelText) -> str:
    """A range of groups is launched with a global offset, which `get_group_id` leaves out."""
    size = kernel.group_size
    if kernel.launching.any_group_size:
        return f"group = get_global_id(0) / {size}, item = get_global_id(0) % {size}"
    first = f" + get_global_offset(0) / {size}" if kernel.launching.pace else ""
    return f"group = get_group_id(0){first}, item = get_local_id(0)"
