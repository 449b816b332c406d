"""Why no OpenCL device works: what is wrong with the drivers, and which GPUs lack one."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

_DEVICE_FILES = ("dri/renderD*", "kfd", "mali[0-9]*", "kgsl-3d0", "nvidiactl", "nvidia[0-9]*")
_DRIVER_OF_KERNEL_MODULE = {
    ("i915", "xe"): "intel-opencl-icd",
    ("amdgpu",): "mesa-opencl-icd, with RUSTICL_ENABLE=radeonsi, or ROCm's OpenCL runtime",
    ("nvidia",): "nvidia-opencl-icd, or Ubuntu's libnvidia-compute",
    ("panfrost", "panthor"): "mesa-opencl-icd, with RUSTICL_ENABLE=panfrost",
    ("msm",): "mesa-opencl-icd, with RUSTICL_ENABLE=freedreno",
}


def diagnose(root: Path = Path("/")) -> Iterator[str]:
    yield from _drivers(Path(os.environ.get("OCL_ICD_VENDORS", root / "etc/OpenCL/vendors")))
    for module in sorted({link.resolve().name for link in root.glob("sys/class/drm/renderD*/device/driver")}):
        for modules, driver in _DRIVER_OF_KERNEL_MODULE.items():
            if module in modules:
                yield f"There is a GPU that Linux drives with {module}. For OpenCL it needs {driver}."
    files = sorted(file for pattern in _DEVICE_FILES for file in root.glob(f"dev/{pattern}"))
    if not files:
        yield "No GPU is visible in /dev. A container must be given it, with --device or --gpus."
    for file in files:
        if not os.access(file, os.R_OK | os.W_OK):
            yield f"This user cannot open {file}. Join its group (id {file.stat().st_gid}) and log in again."
    yield "PoCL runs OpenCL on the CPU. On Debian and Ubuntu: apt install pocl-opencl-icd"


def _drivers(folder: Path) -> Iterator[str]:
    """Each driver registers itself with a file that names its library."""
    files = sorted(folder.glob("*.icd"))
    if not files:
        yield f"No driver is registered: {folder} has no .icd file."
    for file in files:
        try:
            library = os.fsdecode(file.read_bytes()).strip()
            ctypes.CDLL(library)
        except (OSError, ValueError) as error:
            yield f"The driver in {file} cannot be loaded: {error}"
        else:
            yield f"The driver {library} loads, but gives no device that works."
