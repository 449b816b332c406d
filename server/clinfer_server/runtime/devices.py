"""The OpenCL devices that a runtime has open, and which of them a network gets."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from clinfer.errors import NotFoundError, UnavailableError, UnsupportedError
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.worker.compile_pool import CompilePool
from clinfer_server.passes.borders import CPU_DEVICE, GPU, BorderModel
from clinfer_server.runtime.memory.device_tensors import TensorKeeper
from clinfer_server.runtime.settings import Settings

if TYPE_CHECKING:
    from clinfer_server.backends.opencl import OpenCLBackend

log = logging.getLogger(__name__)


class OpenDevice:
    def __init__(self, backend: "OpenCLBackend") -> None:
        self.backend = backend
        self.index, self.name, self.kind = backend.device.index, backend.device.name, backend.device.kind
        self.border_model = BorderModel(CPU_DEVICE if self.kind == "cpu" else GPU, usable_cores())
        self.keeper = TensorKeeper(backend, backend.memory, 0)
        self.is_lost = False

    def __str__(self) -> str:
        return f"{self.index} ({self.name})"


def open_devices(settings: Settings, workers: CompilePool) -> list[OpenDevice]:
    """One for each selector. With no selector, a runtime that has other backends may do without."""
    if "opencl" not in settings.backends:
        return []
    selectors = [settings.device] if isinstance(settings.device, str) else list(settings.device or ())
    opened: list[OpenDevice] = []
    try:
        for selector in selectors or [""]:
            opened.append(OpenDevice(_open(selector, opened, settings, workers)))
    except (NotFoundError, UnsupportedError) as error:
        for device in opened:
            device.backend.context.close()
        others = [name for name in settings.backends if name != "opencl"]
        if selectors or not others:
            raise
        log.warning("serving on %s, without OpenCL: %s", " and ".join(others), error)
    return opened


def chosen(devices: Sequence[OpenDevice], selectors: Sequence[str]) -> list[OpenDevice]:
    """Those that match and are not lost, in the selectors' order. With no selector, all."""
    matching = [] if selectors else list(devices)
    for selector in selectors:
        if not (found := [each for each in devices if each.backend.device.matches(selector.lower())]):
            raise NotFoundError(
                f"no open device matches {selector[:200]!r}; open are {list(map(str, devices))}. "
                "Give the server a --device for each"
            )
        matching += (each for each in found if each not in matching)
    working = [each for each in matching if not each.is_lost]
    if matching and not working:
        raise UnavailableError(f"device {' and '.join(map(str, matching))} was lost; restart the server")
    return working


def _open(
    selector: str, opened: Sequence[OpenDevice], settings: Settings, workers: CompilePool
) -> "OpenCLBackend":
    """The first match that works and is not open yet, so that "gpu" twice gives two GPUs."""
    try:
        from clinfer_server.backends.opencl import OpenCLBackend  # Loading the drivers is slow.
    except (AttributeError, ImportError, OSError) as error:
        raise UnsupportedError(f"the OpenCL binding (pyopencl) is broken: {error}") from error
    return OpenCLBackend(
        selector or None,
        settings.cache_folder,
        portable=settings.portable,
        max_bytes=settings.max_device_bytes,
        workers=workers,
        taken=[each.index for each in opened],
    )
