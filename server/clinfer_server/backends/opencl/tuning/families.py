"""A target's tile families as candidates, and the rule by which timings choose one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget

LEAST_ROUNDS = 5
_LEAST_GAIN = 1.1


def by_family(target: DeviceTarget) -> dict[str, DeviceTarget]:
    """The target with each family that it can use, its own first. One with no choice has the name ""."""
    if not isinstance(target, GpuTarget) or not target.usable_tile_families:
        return {"": target}
    names = sorted((each.name for each in target.usable_tile_families), key=lambda n: n != target.tile_family)
    return {name: replace(target, tile_family=name) for name in names}


def describe(target: DeviceTarget) -> str:
    """What a saved choice of family depends on, beyond the device and the driver."""
    hardware, families = target.hardware, target.usable_tile_families if isinstance(target, GpuTarget) else ()
    arithmetic = target.options.precision, target.options.half_arithmetic
    return f"{arithmetic} {hardware.compute_units} {sorted(hardware.features)} {families}"


def quickest(seconds: Mapping[str, Array]) -> str:
    """Of candidates that were timed in turn, round after round. The first is the default.

    Another must be clearly quicker in three rounds of four, so that noise does not decide a near-tie.
    """
    default = next(iter(seconds))
    gains = {name: np.quantile(seconds[default] / own, 0.25, method="lower") for name, own in seconds.items()}
    best = max(gains, key=lambda name: gains[name])
    return best if gains[best] > _LEAST_GAIN else default
