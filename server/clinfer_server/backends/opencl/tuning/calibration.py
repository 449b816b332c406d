"""Calibration: on a GPU whose costs were not fitted, the first load measures them and picks a tile family."""

import json
import logging
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any

from clinfer import __version__, fast_paths
from clinfer.errors import DeviceError
from clinfer_server.backends.opencl.device.device_context import DeviceCaches
from clinfer_server.backends.opencl.device.discovery import Device
from clinfer_server.backends.opencl.execution.isolation import run_isolated
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.choice import GPUS, targets_for
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.tuning.families import describe
from clinfer_server.backends.opencl.tuning.microbenchmarks import measure

log = logging.getLogger(__name__)

_MOST_SECONDS = 60
"""For the whole worker. Most of its time goes to compiling."""
_MOST_ATTEMPTS = 3
"""Starts that may leave it incomplete. Each finds the programs that those before it compiled. They are few,
since a crash may reset the display's GPU each time."""
_NOT_ATTEMPTS = ("killed", "no room", "no device")
_SLOWEST_KERNEL = 4
"""How many times below the measured rates a kernel may run, when long launches are split."""
_MOST_BELOW_ESTIMATE = 8
"""A rate far below the row's more likely comes from a busy GPU, and would have long kernels refused."""
_RATES = ("flops", "memory_bytes", "kernel_seconds", "launch_seconds")


@dataclass(frozen=True)
class Calibration:
    """What was measured at one precision. If the worker ended early, it is what was known by then."""

    outcome: str
    reason: str
    family: str = ""
    rates: Mapping[str, float] = field(default_factory=dict)
    """Fields of `Rates`."""
    matmul_flops: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By tile family, and then by shape."""
    wrong_answers: Mapping[str, str] = field(default_factory=dict)
    """By tile family. Such a family is never tried again."""
    faults: Mapping[str, str] = field(default_factory=dict)
    """Why any other family could not be timed."""

    @property
    def is_complete(self) -> bool:
        return self.outcome in ("passed", "failed") and not self.faults

    @property
    def left_out(self) -> dict[str, str]:
        return {**self.faults, **self.wrong_answers}

    @property
    def wrong_answer(self) -> str | None:
        """One that bars the precision. A family's does so until another has proved right."""
        if self.outcome == "failed":
            return self.reason
        return None if self.family else next(iter(self.wrong_answers.values()), None)

    def applied_to(self, target: GpuTarget) -> GpuTarget:
        measured: dict[str, Any] = dict(self.rates)
        rates, hardware = replace(target.rates, **measured), target.hardware
        rates = replace(rates, busy_launch_seconds=max(rates.busy_launch_seconds, rates.launch_seconds))
        costs = (
            replace(target.costs, float16=rates)
            if target.half_precision
            else replace(target.costs, float32=rates)
        )
        if (timeout := hardware.job_timeout) and {"flops", "memory_bytes"} <= measured.keys():
            slowest = min(rates.flops, rates.memory_bytes) / _SLOWEST_KERNEL / hardware.compute_units
            unit_rate = max(slowest, timeout.unit_rate / _MOST_BELOW_ESTIMATE)
            hardware = replace(hardware, job_timeout=timeout._replace(unit_rate=unit_rate))
        sound = tuple(each for each in target.tile_families if each.name not in self.left_out)
        families = sound or target.tile_families
        return replace(
            target, hardware=hardware, costs=costs, tile_families=families, tile_family=self.family
        )


def calibrate(caches: DeviceCaches, target: DeviceTarget, earlier: Calibration | None = None) -> Calibration:
    wrong_answers = earlier.wrong_answers if earlier else {}
    verdict, reported = run_isolated(caches, partial(measure, target, wrong_answers), _MOST_SECONDS)
    reported.setdefault("wrong_answers", wrong_answers)
    if earlier and earlier.family not in reported["wrong_answers"]:  # it has proved right
        reported.setdefault("family", earlier.family)
    found = {each.name: reported[each.name] for each in fields(Calibration) if each.name in reported}
    return Calibration(*verdict, rates={name: reported[name] for name in _RATES if name in reported}, **found)


def needs_calibration(device: Device) -> bool:
    """It goes by the device's own row, so the portable target on a GPU that was fitted is not timed."""
    best = targets_for(device)[0]
    return device.is_gpu and isinstance(best, GpuTarget) and not GPUS[best.row].is_fitted


class Calibrator:
    def __init__(self, caches: DeviceCaches) -> None:
        self._caches = caches
        self._is_on = fast_paths.enabled().calibration and needs_calibration(caches.device)
        self._known: dict[str, Calibration] = {}
        self._lock = threading.Lock()

    def calibrated(self, target: DeviceTarget) -> DeviceTarget:
        """The target with the measured rates and family. The first call for a precision may take seconds."""
        if not self._is_on or not isinstance(target, GpuTarget):
            return target
        key = f"{__version__} {target.row} {describe(target)}"
        if key not in self._known:
            with self._lock:
                self._known[key] = self._known.get(key) or self._recall_or_measure(key, target)
        calibration = self._known[key]
        if wrong_answer := calibration.wrong_answer:
            raise DeviceError(
                f"{self._caches.device.label} cannot be trusted in {target.options.precision}:"
                f" {wrong_answer}. Use another device or precision, and see `clinfer devices --report`"
            )
        return calibration.applied_to(target)

    def _recall_or_measure(self, key: str, target: GpuTarget) -> Calibration:
        saved = self._caches.calibrations.get(key)
        attempts, found = json.loads(saved) if saved else (0, None)
        earlier = Calibration(**found) if found else None
        if earlier and (earlier.is_complete or attempts >= _MOST_ATTEMPTS):
            return earlier
        log.info(
            "timing %s in %s, for this load and later ones",
            self._caches.device.name,
            target.options.precision,
        )
        calibration = calibrate(self._caches, target, earlier)
        for family, fault in calibration.left_out.items():
            log.warning("not using the tile family %s, since %s", family, fault)
        if calibration.outcome not in ("passed", "failed"):
            log.warning("using estimates for what could not be timed (%s)", calibration.reason)
        attempts += calibration.outcome not in _NOT_ATTEMPTS
        self._caches.calibrations.put(key, json.dumps([attempts, asdict(calibration)]).encode())
        return calibration
