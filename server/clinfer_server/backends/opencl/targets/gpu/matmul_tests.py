"""Known-answer tests of the matmul kernels that need a GPU's optional features."""

from dataclasses import replace

import numpy as np

from clinfer_server.backends.opencl.targets.gpu.features import FLOAT16
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.gpu.tile_families import RegisterTiles, TileFamily
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise
from clinfer_server.backends.protocol import CompileOptions

_ROWS, _K, _COLUMNS = 256, 128, 64
_TOLERANCES = {"fp32": 1e-5, "fp16": 4e-3}


def matmul_tests(target: GpuTarget) -> list[KnownAnswerTest]:
    """One for each feature that each kind of kernel uses. Families of one kind differ only in sizes."""
    kinds = {(type(family), _broadcasts(family)): family for family in reversed(target.usable_tile_families)}
    tests = []
    for family in kinds.values():
        instructions = ["sub_group_broadcast"] * _broadcasts(family)
        if instructions:
            tests.append(_test(target, family, CompileOptions("fp32"), instructions))
        if FLOAT16 in target.hardware.features:
            tests.append(_test(target, family, CompileOptions("fp16"), [*instructions, "half2"]))
    return tests


def _broadcasts(family: TileFamily) -> bool:
    return isinstance(family, RegisterTiles) and family.subgroup_size > 1


def _test(
    target: GpuTarget, family: TileFamily, options: CompileOptions, instructions: list[str]
) -> KnownAnswerTest:
    # The first and last rows overflow in half. A device that rounds them to 65,504 must not pass.
    scales = np.ones((_ROWS, 1), np.float32)
    scales[[0, -1]] = 2**15
    # Only an intermediate tensor is stored as float16.
    layers = [
        KnownAnswerLayer("Relu"),
        KnownAnswerLayer("MatMul", (noise(_K, _COLUMNS) * 2,)),
        KnownAnswerLayer("Mul", (1 / scales,)),
    ]
    # With one compute unit, the tiles are as large as a large matmul's.
    hardware = replace(target.hardware, compute_units=1)
    options = replace(options, overlapped_upload=False)
    return KnownAnswerTest(
        f"the matmul of the tile family {family.name!r} in {options.precision}",
        replace(target, hardware=hardware, options=options, tile_family=family.name),
        noise(_ROWS, _K) * scales,
        layers,
        _TOLERANCES[options.precision],
        instructions=instructions,
    )
