"""The clinfer server, and its runtime for use in process."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clinfer_server.runtime.in_process import Runtime
    from clinfer_server.runtime.sketch import Sketch

# pyopencl fails if its own cache is damaged or cannot be written. It reads this when it is imported.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

__all__ = ["Runtime", "Sketch"]

_MODULES = {"Runtime": "runtime.in_process", "Sketch": "runtime.sketch"}


def __getattr__(name: str) -> object:
    """Import on first use, so that `clinfer --help` does not wait for ONNX and OpenCL."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
