"""Tile families: which of the matmul kernels a kind of GPU gets, and the budgets that its tiles keep to.

Budgets are counted as the tilings estimate them, and set so that the vendors' compilers spill nothing.
"""

from dataclasses import dataclass, replace

from clinfer_server.backends.opencl.targets.gpu.features import INTEL_SUBGROUPS
from clinfer_server.backends.opencl.targets.gpu.tilings import TilingLimits


@dataclass(frozen=True, kw_only=True)
class TileFamily:
    name: str
    registers: int
    """The most 32-bit registers for a work-item."""
    group_size: int
    """The most work-items in a group."""

    @property
    def features(self) -> frozenset[str]:
        """What it needs of `Hardware.features`."""
        return frozenset()


@dataclass(frozen=True, kw_only=True)
class LocalTiles(TileFamily):
    """The multistage GEMM, whose work-groups share their operands through local memory."""

    local_memory: int
    """The most bytes for a work-group."""

    def within(self, limits: TilingLimits) -> TilingLimits:
        return limits._replace(
            group_size=min(limits.group_size, self.group_size),
            local_memory=min(limits.local_memory, self.local_memory),
            registers=self.registers,
        )


@dataclass(frozen=True, kw_only=True)
class RegisterTiles(TileFamily):
    """The register-tiled GEMM, whose work-items read their operands through the caches."""

    items_per_unit: int = 256
    """How many work-items keep a compute unit busy. Fewer results than that take smaller tiles."""
    load_bytes: int = 16
    """The most that a work-item can load in the time of one load."""
    subgroup_size: int = 1
    """If more than one, a subgroup of this size loads the left operand together, and broadcasts it."""
    has_cursors: bool = True
    """Whether loops step pointers. Intel's compiler needs indices, to address buffers in 32 bits."""

    @property
    def features(self) -> frozenset[str]:
        return frozenset([INTEL_SUBGROUPS] * (self.subgroup_size > 1))


ANY_DEVICE = RegisterTiles(name="registers", registers=62, group_size=64)
"""For a matmul that no tiling of its target's family fits."""

PORTABLE = (LocalTiles(name="local", registers=255, group_size=256, local_memory=1 << 20), ANY_DEVICE)

BIFROST = (ANY_DEVICE, RegisterTiles(name="small tiles", registers=44, group_size=32))
VALHALL = (
    RegisterTiles(name="registers", registers=62, group_size=64, items_per_unit=512),
    RegisterTiles(name="large groups", registers=62, group_size=256, items_per_unit=512),
    RegisterTiles(name="small tiles", registers=44, group_size=64, items_per_unit=1024),
)
"""Mali has 64 registers, and its local memory is only cached global memory."""
ADRENO = (
    RegisterTiles(name="registers", registers=88, group_size=128, items_per_unit=512),
    RegisterTiles(name="small tiles", registers=64, group_size=64, items_per_unit=1024),
    LocalTiles(name="local", registers=104, group_size=128, local_memory=16 << 10),
)
"""Fewer registers let more waves hide the latency of loads."""
VIDEOCORE = (
    RegisterTiles(name="registers", registers=52, group_size=64),
    RegisterTiles(name="small tiles", registers=36, group_size=64),
)
_INTEL_REGISTERS = RegisterTiles(
    name="registers", registers=54, group_size=64, items_per_unit=1024, load_bytes=4, has_cursors=False
)
INTEL = (
    replace(_INTEL_REGISTERS, name="broadcasts", subgroup_size=16),
    replace(_INTEL_REGISTERS, name="large groups", subgroup_size=16, group_size=256),
    _INTEL_REGISTERS,
)
"""In SIMD16 a work-item has 64 registers, and a broadcast is only an operand's address. The multistage GEMM
does not fit in those."""
RDNA = (
    LocalTiles(name="local", registers=168, group_size=256, local_memory=32 << 10),
    LocalTiles(name="small tiles", registers=104, group_size=256, local_memory=16 << 10),
    RegisterTiles(name="registers", registers=128, group_size=256, items_per_unit=512),
)
CDNA = (
    LocalTiles(name="local", registers=128, group_size=256, local_memory=32 << 10),
    *RDNA[1:],
)
"""Its work-items have half of RDNA's registers for the same number of waves."""
