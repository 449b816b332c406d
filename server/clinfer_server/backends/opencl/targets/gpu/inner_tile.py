"""The inner (warp-level) tile of a GEMM: its interface, and the portable one, of plain multiply-adds.

An inner tile's source may use these variables of the kernel. `left` and `right` point at the operands' tiles
in local memory. `lane` is the work-item's index in its subgroup. The subgroup's part of the result starts at
`subgroup_row` and `subgroup_column`, and its part of the K tile at chunk `subgroup_chunk`.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.codegen.writer import Writer, c_type
from clinfer_server.backends.opencl.targets.gpu.staging import K_BLOCK_CHUNKS, Staging
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling


class Accumulators(NamedTuple):
    """Adjacent results of one row that a work-item holds, and where they start in its subgroup's tile."""

    row: str
    column: str
    names: list[str]


class InnerTile(ABC):
    """Making one declares its accumulators. The operands in local memory have the type `staging.dtype`."""

    def __init__(self, writer: Writer, tiling: Tiling, staging: Staging) -> None:
        self.writer, self.tiling, self.staging = writer, tiling, staging

    def prepare(self, k_tile: str) -> None:  # noqa: B027
        """Work on a K tile once this work-item's chunks have arrived, before the barrier that shares them."""

    def point_at(self, k_tile: str) -> None:
        """Declare the pointers to a K tile that `multiply` reads."""
        self.writer.line(f"local const uint4* left = {self.tiling.stage(k_tile)};")
        self.writer.line(f"local const uint4* right = left + {self.tiling.left.size};")

    @abstractmethod
    def multiply(self) -> None:
        """Add one K tile's products to the accumulators, or start to if the instruction is asynchronous."""

    def wait(self) -> None:  # noqa: B027
        """Wait for what `multiply` started."""

    @abstractmethod
    def accumulators(self) -> Iterator[Accumulators]: ...


class PortableTile(InnerTile):
    """A register tile. The lanes form a 4x8 grid, and each takes every fourth row and every eighth column."""

    def __init__(self, writer: Writer, tiling: Tiling, staging: Staging) -> None:
        super().__init__(writer, tiling, staging)
        type_name = c_type(staging.dtype)
        self._vector = f"{type_name}4"
        self._rows, self._columns = range(0, tiling.subgroup_rows, 4), range(0, tiling.subgroup_columns, 8)
        self._accumulators = {
            at: writer.let(type_name, "0", "sum") for at in itertools.product(self._rows, self._columns)
        }

    def multiply(self) -> None:
        writer, tiling = self.writer, self.tiling
        for chunk in range(K_BLOCK_CHUNKS * tiling.k_blocks):
            places = {
                i: tiling.left.at("subgroup_row + lane / 8", "subgroup_chunk", i, chunk) for i in self._rows
            }
            lefts = {i: self._read(f"left[{place}]") for i, place in places.items()}
            for j in self._columns:
                right = self._read(
                    f"right[{tiling.right.at('subgroup_column + lane % 8', 'subgroup_chunk', j, chunk)}]"
                )
                for part, (i, left) in itertools.product("xyzw", lefts.items()):
                    writer.line(f"{self._accumulators[i, j]} += {left}.{part} * {right}.{part};")

    def _read(self, chunk: str) -> str:
        return self.writer.let(f"const {self._vector}", f"as_{self._vector}({chunk})")

    def accumulators(self) -> Iterator[Accumulators]:
        return (
            Accumulators(f"lane / 8 + {i}", f"lane % 8 + {j}", [name])
            for (i, j), name in self._accumulators.items()
        )
