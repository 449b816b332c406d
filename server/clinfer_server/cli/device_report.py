"""The file of `clinfer devices --report`: devices' limits, self-checks and rates, and nothing private."""

import json
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyopencl as cl

from clinfer import __version__
from clinfer.errors import Error
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.opencl.device.device_context import DeviceCaches
from clinfer_server.backends.opencl.device.discovery import Device, candidates, find_devices
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.opencl.device.facts import facts_of
from clinfer_server.backends.opencl.execution.device_choice import advice, check_language
from clinfer_server.backends.opencl.execution.target_check import Checked, check
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.choice import name_and_tests, targets_for
from clinfer_server.backends.opencl.tuning.calibration import calibrate
from clinfer_server.backends.protocol import CompileOptions
from clinfer_server.cli.redaction import redactor
from clinfer_server.runtime import Settings

_QUERIES = """
    vendor version opencl_c_version profile address_bits max_compute_units max_clock_frequency
    max_work_group_size max_work_item_sizes max_num_sub_groups local_mem_size local_mem_type global_mem_size
    global_mem_cache_size global_mem_cacheline_size max_mem_alloc_size max_constant_buffer_size
    max_parameter_size mem_base_addr_align host_unified_memory image_support native_vector_width_float
    native_vector_width_half single_fp_config half_fp_config profiling_timer_resolution
"""
"""A list of what may be sent, since other queries give serial numbers and bus addresses."""
_OWN_WORDS = ("kind", "outcome", "target", "family")
"""Fields that hold only clinfer's words. A host that is called "gpu" must not blank them."""


def write_report(file: Path, selector: str | None, *, portable: bool) -> None:
    """The file is written again after each step, so it is of use even if a driver stops the machine."""
    listing, redact = find_devices(), redactor()
    sections = {device: _limits(device) for device in listing.devices}
    report: dict[str, Any] = {
        "software": _software(),
        "devices": list(sections.values()),
        "is_complete": False,
    }

    def redacted(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: each if key in _OWN_WORDS else redacted(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(redacted, value))
        return redact(value) if isinstance(value, str) else value

    def save() -> None:
        file.write_text(json.dumps(redacted(report), indent=2) + "\n")

    save()
    try:
        examined = candidates(listing.devices, selector)
    except Error as error:
        examined, report["fault"] = [], str(error)
    with tempfile.TemporaryDirectory() as empty:
        for device in examined:
            caches = DeviceCaches(device, Settings().cache_folder)
            caches.verdicts = DiskCache(Path(empty), str(device.index))  # so that every test is run again
            try:
                for _ in _examine(caches, sections[device], portable):
                    save()
            except (Error, cl.Error) as error:
                sections[device]["fault"] = str(error)
    faults = {device: section["fault"] for device, section in sections.items() if "fault" in section}
    report |= {"advice": advice(listing, faults), "is_complete": True}
    save()


def _software() -> dict[str, Any]:
    found = {
        "clinfer": __version__,
        "pyopencl": cl.VERSION_TEXT,
        "python": platform.python_version(),
        "linux": os.uname().release.partition("-")[0],  # the rest is the builder's own text
        "machine": platform.machine(),
        "usable_cores": usable_cores(),
    }
    with suppress(OSError):
        found["distribution"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    return found


def _limits(device: Device) -> dict[str, Any]:
    names = ("index", "name", "kind", "is_emulated", "platform", "driver")
    section: dict[str, Any] = {name: getattr(device, name) for name in names} | {"limits": {}}
    for query in _QUERIES.split():
        with suppress(AttributeError, cl.Error):  # it is too new for the driver
            section["limits"][query] = getattr(device.handle, query)
    with suppress(cl.Error):
        section["extensions"] = sorted(facts_of(device).extensions)
    return section


def _examine(caches: DeviceCaches, section: dict[str, Any], portable: bool) -> Iterator[None]:
    """Fills in the section, and yields after each step. Only workers open the device."""
    print(f"examining {caches.device.label}", file=sys.stderr)
    check_language(caches.device)
    section |= {"checks": [], "rates": {}}
    passing = []
    for target in targets_for(caches.device, portable=portable):
        checked = check(caches, target)
        section["checks"].append(_describe(target, checked))
        yield
        if checked.verdict.outcome == "passed":
            passing.append(checked.target)
        elif checked.verdict.outcome == "no device":
            break
    if not passing:
        section["fault"] = "no target passed its check"
        return
    section["target"], _ = name_and_tests(passing[0])
    for options in (CompileOptions("fp32"), CompileOptions("fp16")):
        section["rates"][options.precision] = asdict(calibrate(caches, replace(passing[0], options=options)))
        yield


def _describe(offered: DeviceTarget, checked: Checked) -> dict[str, Any]:
    def tests_with(*features: str) -> list[str]:
        return [test.name for test in name_and_tests(offered.with_features(features))[1]]

    plain, features = tests_with(), {}
    for feature in sorted(offered.hardware.features):
        tests = [name for name in tests_with(feature) if name not in plain]
        is_checked = tests and checked.verdict.outcome == "passed"
        reason = checked.dropped.get(feature, "")
        outcome = "failed" if reason else "passed" if is_checked else "not checked"
        features[feature] = {"tests": tests, "outcome": outcome, "reason": reason}
    name, _ = name_and_tests(offered)
    return {"target": name, "tests": plain, **checked.verdict._asdict(), "features": features}
