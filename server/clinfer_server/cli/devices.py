"""The command `clinfer devices`."""

from typing import TYPE_CHECKING, Any

from clinfer.errors import DeviceError, Error, NotFoundError
from clinfer_server.cli import options, output

if TYPE_CHECKING:
    from clinfer_server.backends.opencl import Device


def devices(as_json: options.Json = False) -> None:
    """List the OpenCL devices and try a kernel on each. If none works, say why."""
    from clinfer_server.backends.opencl.device.discovery import list_devices, select_device
    from clinfer_server.cli.diagnosis import diagnose

    found = list_devices()
    rows = [_describe(device, default=device.index == select_device(None).index) for device in found]
    if as_json:
        output.print_json(rows)
    elif rows:
        header = (">index", "name", "kind", "platform", "driver", ">memory", "state")
        output.print_table(header, map(_row, rows))
    if all(row["fault"] for row in rows):
        raise NotFoundError("\n- ".join(["no OpenCL device works", *diagnose()]))


def _describe(device: "Device", *, default: bool) -> dict[str, Any]:
    fields = ("index", "name", "kind", "platform", "driver", "memory_bytes", "alignment")
    described = {field: getattr(device, field) for field in fields} | {"default": default, "fault": None}
    try:
        _try_a_kernel(device)
    except Error as error:
        described["fault"] = str(error)
    return described


def _try_a_kernel(device: "Device") -> None:
    from clinfer import Graph
    from clinfer_server import Runtime

    graph = Graph()
    graph.output("y", graph.relu(graph.input("x", (2,))))
    with Runtime(device=str(device.index), backends=["opencl"]) as runtime:
        result = runtime.load_network(graph).run({"x": [-1, 2]})["y"].tolist()
    if result != [0, 2]:
        raise DeviceError(f"the ReLU of [-1, 2] came out as {result}")


def _row(device: dict[str, Any]) -> tuple[object, ...]:
    state = (device["fault"] or "works") + (" (default)" if device["default"] else "")
    names = (device[field] for field in ("index", "name", "kind", "platform", "driver"))
    return (*names, output.size(device["memory_bytes"]), state)
