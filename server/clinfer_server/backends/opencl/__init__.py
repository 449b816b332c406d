"""The OpenCL backend: it generates kernels for a graph, and runs them on a device.

`compiler` turns a graph into OpenCL C, with the parts that `targets` supplies for each family of devices.
`device` wraps the driver, `launch` enqueues kernels, `execution` runs requests, and `tuning` autotunes.
"""

from clinfer_server.backends.opencl.backend import OpenCLBackend
from clinfer_server.backends.opencl.device.discovery import Device, list_devices

__all__ = ["Device", "OpenCLBackend", "list_devices"]
