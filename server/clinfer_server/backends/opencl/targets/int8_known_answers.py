"""The known-answer test of an 8-bit packed dot product, on any target."""

from collections.abc import Sequence

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir.tensor import PackedDot
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise


def int8_test(target: DeviceTarget, dot: PackedDot, instructions: Sequence[str]) -> KnownAnswerTest:
    """A matmul whose operands have the types that the instruction takes, so that the target picks it."""
    layer = KnownAnswerLayer("MatMulInteger", (_codes(dot.right, 64, 32),))
    name = f"a matmul of {dot.left} by {dot.right}"
    return KnownAnswerTest(
        name, target, _codes(dot.left, 4, 64), [layer], tolerance=0, instructions=instructions
    )


def _codes(dtype: DType, *shape: int) -> Array:
    """The type's whole range, so that a wrong sign or a narrow sum shows."""
    codes: Array = np.floor(noise(*shape) * 128) + np.iinfo(dtype).min + 128
    return codes.astype(dtype)
