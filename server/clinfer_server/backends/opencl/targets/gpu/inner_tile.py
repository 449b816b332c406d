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

    FIRST_ROW, FIRST_COLUMN = "lane / 8", "lane % 8"

    def __init__(self, writer: Writer, tiling: Tiling, staging: Staging) -> None:
        super().__init__(writer, tiling, staging)
        self.rows, self.columns = range(0, tiling.subgroup_rows, 4), range(0, tiling.subgroup_columns, 8)
        self.sums = {
            at: writer.let(c_type(staging.dtype), "0", "sum")
            for at in itertools.product(self.rows, self.columns)
        }

    def multiply(self) -> None:
        tiling = self.tiling
        row, column = f"subgroup_row + {self.FIRST_ROW}", f"subgroup_column + {self.FIRST_COLUMN}"
        for chunk in range(K_BLOCK_CHUNKS * tiling.k_blocks):
            lefts = {
                i: self._read(f"left[{tiling.left.at(row, 'subgroup_chunk', i, chunk)}]") for i in self.rows
            }
            for j in self.columns:
                right = self._read(f"right[{tiling.right.at(column, 'subgroup_chunk', j, chunk)}]")
                for word, (i, left) in itertools.product(range(4), lefts.items()):
                    self._multiply_add((i, j), left[word], right[word])

    def _read(self, chunk: str) -> list[str]:
        """The names of its four 32-bit words."""
        vector = c_type(self.staging.dtype, 4)
        name = self.writer.let(f"const {vector}", f"as_{vector}({chunk})")
        return [f"{name}.{word}" for word in "xyzw"]

    def _multiply_add(self, at: tuple[int, int], left: str, right: str) -> None:
        self.writer.line(f"{self.sums[at]} += {left} * {right};")

    def accumulators(self) -> Iterator[Accumulators]:
        return (
            Accumulators(f"{self.FIRST_ROW} + {i}", f"{self.FIRST_COLUMN} + {j}", [name])
            for (i, j), name in self.sums.items()
        )
