"""Choosing the first device that works, and saying what was wrong with those before it."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from clinfer.errors import DeviceError, NotFoundError, ResourceExhaustedError, UnsupportedError
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceCaches, DeviceContext
from clinfer_server.backends.opencl.device.diagnosis import diagnose, gpu_cures
from clinfer_server.backends.opencl.device.discovery import Device, Listing, candidates, find_devices
from clinfer_server.backends.opencl.execution.target_check import first_passing
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.choice import targets_for

log = logging.getLogger(__name__)

T = TypeVar("T")

DEVICE_FAULTS = (DeviceError, ResourceExhaustedError, UnsupportedError)
"""What `open_device` raises for a device that cannot be used."""


class Opened(NamedTuple):
    context: DeviceContext
    target: DeviceTarget


def check_language(device: Device) -> None:
    language = device.handle.opencl_c_version.strip()
    if re.match(r"OpenCL C 1\.[01]\b", language):
        raise UnsupportedError(f"its driver compiles only {language}, and the kernels need 1.2")


def open_device(
    device: Device, cache_dir: Path, *, portable: bool = False, max_bytes: int | None = None
) -> Opened:
    """A worker tries the device first, since a driver may hang or crash as soon as it is used."""
    with driver.reporting("describe the device"):
        check_language(device)
        caches, targets = DeviceCaches(device, cache_dir), targets_for(device, portable=portable)
    target = first_passing(caches, targets)
    return Opened(DeviceContext(device, cache_dir, max_bytes), target)


def choose_device(
    selector: str | None,
    cache_dir: Path,
    *,
    portable: bool = False,
    max_bytes: int | None = None,
    taken: Collection[int] = (),
) -> Opened:
    """Logs once what it passed over, and what a GPU that it could not try needs. `taken` are indices."""
    listing = find_devices()
    if taken:
        if all(device.index in taken for device in candidates(listing.devices, selector)):
            raise NotFoundError(f"every OpenCL device that matches {selector!r} is chosen already")
        listing = listing._replace(devices=[each for each in listing.devices if each.index not in taken])
    attempt = partial(open_device, cache_dir=cache_dir, portable=portable, max_bytes=max_bytes)
    opened, faults = first_working(listing, selector, attempt)
    if faults or (listing.faults and not selector):
        log.warning("%s", _explained(f"using {opened.context.device.label}", listing, faults))
    elif not selector and (cures := advice(listing, faults)):
        log.info("%s", " ".join(cures))
    return opened


def first_working(
    listing: Listing, selector: str | None, attempt: Callable[[Device], T]
) -> tuple[T, dict[Device, str]]:
    """The result of `attempt` on the first candidate where it succeeds, and the faults of those before."""
    faults: dict[Device, str] = {}
    try:
        devices = candidates(listing.devices, selector)
    except NotFoundError as error:
        raise NotFoundError(_explained(str(error), listing, faults)) from None
    for device in devices:
        try:
            return attempt(device), faults
        except DEVICE_FAULTS as error:
            faults[device] = str(error)
    which = f" that matches {selector!r}" if selector else ""
    raise UnsupportedError(_explained(f"no OpenCL device{which} works", listing, faults))


def advice(listing: Listing, faults: Mapping[Device, str]) -> list[str]:
    """Sentences on the drivers that are broken, and on what would make each GPU usable."""
    usable = [device for device in listing.devices if device not in faults]
    return [*listing.faults, *(gpu_cures(usable, list(faults)) if usable else diagnose(list(faults)))]


def _explained(headline: str, listing: Listing, faults: Mapping[Device, str]) -> str:
    reasons = (f"{device.label} cannot be used: {fault}" for device, fault in faults.items())
    return "\n- ".join([headline, *reasons, *advice(listing, faults)])
