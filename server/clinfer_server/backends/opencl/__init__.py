"""Generated kernels on an OpenCL device.

A graph is lowered to the IR (`lowering`, `operators`, `ir`), fused (`fusion`), and written as OpenCL C
(`kernels`). What is kept (`template`) is sized for each shape and run on a lane (`executable`, `lane`).
"""

from clinfer_server.backends.opencl.backend import OpenCLBackend
from clinfer_server.backends.opencl.device.discovery import Device, list_devices

__all__ = ["Device", "OpenCLBackend", "list_devices"]
