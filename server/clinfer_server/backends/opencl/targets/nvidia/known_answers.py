"""Known-answer tests of NVIDIA's targets. The tilings are fixed, so no cost model decides what they test."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.targets.gpu.matmul import MatmulKernels
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise
from clinfer_server.backends.opencl.targets.nvidia.target import HopperTarget, MmaTarget
from clinfer_server.backends.opencl.targets.nvidia.tilings import (
    MmaTiling,
    WarpSpecialisedTiling,
    WgmmaTiling,
)
from clinfer_server.backends.protocol import CompileOptions

_TOLERANCES = {CompileOptions("fp32"): 2e-5, CompileOptions("fp16"): 5e-3}
"""That of float32 is too tight for TF32 without its low parts."""


class _MmaTiling(MmaTiling):
    @classmethod
    def candidates(cls, element_bytes: int) -> Iterator[Self]:
        yield cls(32, 64, 16, 32, splits=1, k_blocks=1, stages=6)


class _WgmmaTiling(WgmmaTiling):
    @classmethod
    def candidates(cls, element_bytes: int) -> Iterator[Self]:
        yield cls(64, 32, 16, 32, splits=4, k_blocks=2, stages=3)


class _WarpSpecialisedTiling(WarpSpecialisedTiling):
    @classmethod
    def candidates(cls, element_bytes: int) -> Iterator[Self]:
        return (t for t in super().candidates(element_bytes) if (t.rows, t.columns) == (64, 96))


@dataclass(frozen=True, kw_only=True)
class _FixedMma(MmaTarget):
    tiling: type[Tiling]

    def _matmul_kernels(self, writer: GpuWriter, staged_type: DType) -> MatmulKernels:
        (kind,) = self.tiling.__bases__
        return {self.tiling: super()._matmul_kernels(writer, staged_type)[kind]}


class _FixedHopper(_FixedMma, HopperTarget):
    pass


def mma_tests(target: MmaTarget) -> list[KnownAnswerTest]:
    return list(_matmuls("mma.sync", target, _MmaTiling, ["mma.sync", "cp.async"]))


def hopper_tests(target: HopperTarget) -> list[KnownAnswerTest]:
    multistage = _matmuls("multistage wgmma", target, _WgmmaTiling, ["wgmma.mma_async"], is_persistent=True)
    specialised = _matmuls(
        "warp-specialised wgmma", target, _WarpSpecialisedTiling, ["wgmma.mma_async", "setmaxnreg"]
    )
    more_than_opencl_offers = target.hardware.local_memory + 1
    return [
        *mma_tests(target),
        *multistage,
        *(replace(test, least_local_bytes=more_than_opencl_offers) for test in specialised),
    ]


def _matmuls(
    name: str, target: MmaTarget, tiling: type[Tiling], instructions: list[str], is_persistent: bool = False
) -> Iterator[KnownAnswerTest]:
    # Only an intermediate tensor can be float16, and the persistent kernel takes at least three steps.
    layers = [
        KnownAnswerLayer("Relu"),
        KnownAnswerLayer("MatMul", (noise(768, 96) / 8,)),
        KnownAnswerLayer("Softmax"),
    ]
    fixed = _FixedHopper if isinstance(target, HopperTarget) else _FixedMma
    # With one compute unit, a warp-specialised work-group has a tile for each of its consumers.
    hardware = replace(target.hardware, compute_units=1)
    # With launches so slow, the persistent kernel is always worth using.
    rates = replace(target.costs.float32, launch_seconds=1)
    costs = replace(target.costs, float32=rates, float16=rates)
    for plain, tolerance in _TOLERANCES.items():
        options = replace(plain, persistent_kernels=is_persistent, overlapped_upload=False)
        yield KnownAnswerTest(
            f"{name} in {options.precision}",
            replace(target, options=options, costs=costs),
            noise(100, 768),
            layers,
            tolerance,
            fixed(hardware, options, costs=costs, tiling=tiling),
            [*instructions, "tf32" if options.precision == "fp32" else "f32.f16.f16"],
            is_persistent=is_persistent,
        )
