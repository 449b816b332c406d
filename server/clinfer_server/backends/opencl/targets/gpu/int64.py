"""The known-answer test of 64-bit integers, for a device that does not list them."""

import numpy as np

from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.gpu.features import UNLISTED_INT64
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise


def int64_tests(target: DeviceTarget) -> list[KnownAnswerTest]:
    """Signed products that need both halves, and that float64 holds exactly; then a comparison."""
    if UNLISTED_INT64 not in target.hardware.features:
        return []
    x, factors = (noise(3, 40) * 2**36).astype(np.int64) + 1, (noise(40) * 2**16).astype(np.int64)
    layers = [KnownAnswerLayer("Mul", (factors,)), KnownAnswerLayer("Relu")]
    return [KnownAnswerTest("64-bit integers", target, x, layers, 0, instructions=["long"])]
