"""The command `clinfer devices`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clinfer.errors import Error
from clinfer_server.cli import options, output

if TYPE_CHECKING:
    from clinfer_server.backends.opencl import Device

_REPORT = Path("clinfer-report.json")


def devices(
    file: Annotated[Path | None, typer.Argument(help="Where --report writes.", dir_okay=False)] = None,
    report: Annotated[
        bool, options.option("report", f"Write limits, self-checks and rates to FILE, or {_REPORT}.")
    ] = False,
    device: options.Device = None,
    portable: options.Portable = False,
    as_json: options.Json = False,
) -> None:
    """List the OpenCL devices, try each, and mark the one that a server would choose. Say why any fails."""
    if report:
        from clinfer_server.cli.device_report import write_report

        write_report(file := file or _REPORT, device, portable=portable)
        print(f"wrote {output.printable(str(file))}")
    elif file:
        raise typer.BadParameter("a file goes with --report", param_hint="FILE")
    else:
        _list(device, portable=portable, as_json=as_json)


def _list(selector: str | None, *, portable: bool, as_json: bool) -> None:
    from clinfer_server.backends.opencl.device.discovery import find_devices
    from clinfer_server.backends.opencl.execution import device_choice
    from clinfer_server.runtime import Settings

    listing = find_devices()
    errors: dict[Device, Error] = {}
    for each in listing.devices:
        try:
            device_choice.open_device(each, Settings().cache_folder, portable=portable).context.close()
        except device_choice.DEVICE_FAULTS as error:
            errors[each] = error
    faults = {each: str(error) for each, error in errors.items()}

    def as_tried(each: "Device") -> "Device":
        if each in errors:
            raise errors[each]
        return each

    chosen = None
    try:
        chosen, _ = device_choice.first_working(listing, selector, as_tried)
    finally:
        if as_json:
            output.print_json([_describe(each, faults, chosen) for each in listing.devices])
        elif listing.devices:
            header = (">index", "name", "kind", "platform", "driver", ">memory", "state")
            output.print_table(header, (_row(each, faults, chosen) for each in listing.devices))
    if not as_json:
        for sentence in device_choice.advice(listing, faults):
            print(f"- {sentence}")


def _describe(device: "Device", faults: Mapping["Device", str], chosen: "Device | None") -> dict[str, Any]:
    fields = ("index", "name", "kind", "is_emulated", "platform", "driver", "memory_bytes", "alignment")
    described = {field: getattr(device, field) for field in fields}
    return described | {"default": device == chosen, "fault": faults.get(device)}


def _row(device: "Device", faults: Mapping["Device", str], chosen: "Device | None") -> tuple[object, ...]:
    state = faults.get(device, "works") + (" (default)" if device == chosen else "")
    names = device.index, device.name, device.shown_kind, device.platform, device.driver
    return (*names, output.size(device.memory_bytes), state)
