"""Why a GPU, or any device, cannot be used: what is wrong with the drivers and device files, and the cure."""

import ctypes
import grp
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clinfer_server.backends.opencl.device.discovery import Device

_ROOT = Path("/")
_DEVICE_FILES = ("dri/renderD*", "kfd", "mali[0-9]*", "kgsl-3d0", "nvidiactl", "nvidia[0-9]*")
_NOT_IN_CONTAINER = "A container must be given it, with --device or --gpus."


class _Vendor(NamedTuple):
    gpu: str
    names: str
    """A pattern for what OpenCL drivers call its devices."""
    modules: Sequence[str]
    """Linux's drivers, as /sys/class/drm names them."""
    device_file: str | None
    """That of a driver with no render node."""
    own_driver: str | None
    rusticl: str | None
    """Mesa's driver. rusticl lists no device until it is enabled."""


_VENDORS = (
    _Vendor("an AMD GPU", r"\bamd\b|radeon|gfx", ("amdgpu",), "kfd", "ROCm's OpenCL runtime", "radeonsi"),
    _Vendor("an Intel GPU", r"\bintel\b", ("i915", "xe"), None, "a current intel-opencl-icd", "iris"),
    _Vendor(
        "an NVIDIA GPU",
        "nvidia",
        ("nvidia",),
        "nvidiactl",
        "nvidia-opencl-icd (on Ubuntu, libnvidia-compute)",
        None,
    ),
    _Vendor("a Mali GPU", "mali", ("panfrost", "panthor"), None, None, "panfrost"),
    _Vendor("a Mali GPU on Arm's kernel driver", "mali", (), "mali[0-9]*", "the board's libmali", None),
    _Vendor(
        "an Adreno GPU", r"adreno|fd\d", ("adreno", "msm", "msm_dpu", "msm_mdp"), None, None, "freedreno"
    ),
    _Vendor("an Adreno GPU on Qualcomm's kernel driver", "adreno", (), "kgsl-3d0", "Qualcomm's driver", None),
    _Vendor("a Raspberry Pi's GPU", "v3d", ("v3d",), None, None, "v3d"),
)


def gpu_cures(usable: Sequence[Device], failed: Sequence[Device], root: Path = _ROOT) -> Iterator[str]:
    """What each GPU needs, if Linux or a driver shows it and it is not among those that are `usable`."""
    modules = {link.resolve().name for link in root.glob("sys/class/drm/renderD*/device/driver")}
    visible = [
        vendor
        for vendor in _VENDORS
        if modules.intersection(vendor.modules)
        or (vendor.device_file and any(root.glob(f"dev/{vendor.device_file}")))
    ]
    # Linux's view comes first, since it tells which OpenCL driver fits the kernel's.
    for device in failed:
        if not any(_makes(vendor, device) for vendor in visible):
            visible += [vendor for vendor in _VENDORS if _makes(vendor, device)][:1]
    lacking = [vendor for vendor in visible if not any(_makes(vendor, device) for device in usable)]
    for vendor in lacking:
        yield f"There is {vendor.gpu} that OpenCL cannot use. {_cure(vendor, root)}"
    if any(not any(_makes(vendor, device) for device in failed) for vendor in lacking):
        yield from _device_file_faults(root)


def diagnose(failed: Sequence[Device] = (), root: Path = _ROOT) -> Iterator[str]:
    """All that may explain why no device works."""
    yield from _driver_faults(root)
    yield from list(gpu_cures((), failed, root)) or _device_file_faults(root)
    if not any(device.kind == "cpu" for device in failed):
        yield "PoCL runs OpenCL on the CPU. On Debian and Ubuntu: apt install pocl-opencl-icd"


def _makes(vendor: _Vendor, device: Device) -> bool:
    return device.is_gpu and bool(re.search(vendor.names, f"{device.handle.vendor} {device.name}".lower()))


def _cure(vendor: _Vendor, root: Path) -> str:
    if not vendor.rusticl:
        return f"Install {vendor.own_driver}."
    steps = []
    if not any("rusticl" in file.name for file in _registrations(root)):
        steps.append("install mesa-opencl-icd")
    if vendor.rusticl not in os.environ.get("RUSTICL_ENABLE", ""):
        steps.append(f"set RUSTICL_ENABLE={vendor.rusticl}")
    mesa = " and ".join(steps) or "try a newer mesa-opencl-icd"
    return f"For Mesa's driver, {mesa}." + (f" Or install {vendor.own_driver}." if vendor.own_driver else "")


def _device_file_faults(root: Path) -> Iterator[str]:
    files = sorted(file for pattern in _DEVICE_FILES for file in root.glob(f"dev/{pattern}"))
    if not files:
        yield f"No GPU is visible in /dev. {_NOT_IN_CONTAINER}"
    for file in files:
        if file.exists() and not os.access(file, os.R_OK | os.W_OK):
            yield (
                f"This user cannot open {file}. Join its group, {_group_name(file.stat().st_gid)}, and log in"
                " again. A container needs --group-add, and a pod supplementalGroups."
            )


def _group_name(number: int) -> str:
    try:
        return f"{grp.getgrgid(number).gr_name} (id {number})"
    except KeyError:
        return f"id {number}"


def _registry(root: Path) -> Path:
    return Path(os.environ.get("OCL_ICD_VENDORS", root / "etc/OpenCL/vendors"))


def _registrations(root: Path) -> list[Path]:
    """Each driver registers itself with a file that names its library. The variable may name one file."""
    registry = _registry(root)
    if registry.suffix == ".icd":
        return [root / "etc/OpenCL/vendors" / registry]
    return sorted(registry.glob("*.icd"))


def _driver_faults(root: Path) -> Iterator[str]:
    files = _registrations(root)
    if not files:
        yield f"No driver is registered: {_registry(root)} has no .icd file."
    for file in files:
        try:
            library = os.fsdecode(file.read_bytes()).strip()
            ctypes.CDLL(library)
        except (OSError, ValueError) as error:
            yield f"The driver in {file} cannot be loaded: {error}"
        else:
            yield f"The driver {library} loads, but gives no device that works."
