"""Inner tiles on tensor cores: a warp's by `mma.sync`, and a warpgroup's by `wgmma`."""

import itertools
from collections.abc import Iterator

from clinfer_server.backends.opencl.compiler.codegen.writer import Writer
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.targets.gpu.inner_tile import Accumulators, InnerTile
from clinfer_server.backends.opencl.targets.gpu.staging import K_BLOCK_CHUNKS, Staging
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from clinfer_server.backends.opencl.targets.nvidia.mma import Mma
from clinfer_server.backends.opencl.targets.nvidia.tf32 import write_low_parts
from clinfer_server.backends.opencl.targets.nvidia.wgmma import INSTRUCTION_CHUNKS, Wgmma


class MmaTile(InnerTile):
    """A warp loads fragments with `ldmatrix`, and accumulates 16x8 results for each `mma.sync`."""

    def __init__(self, writer: Writer, tiling: Tiling, staging: Staging) -> None:
        super().__init__(writer, tiling, staging)
        self._is_half = staging.dtype == ex.FLOAT16
        self.mma = Mma(writer, is_half=self._is_half)
        columns = range(0, tiling.subgroup_columns, 8)
        self.totals = {i: {j: self.mma.zeros() for j in columns} for i in range(0, tiling.subgroup_rows, 16)}

    def multiply(self) -> None:
        tiling, mma = self.tiling, self.mma
        for chunk in range(0, K_BLOCK_CHUNKS * tiling.k_blocks, K_BLOCK_CHUNKS):
            places = {
                j: tiling.right.at("subgroup_column + lane % 8", "subgroup_chunk + lane / 8", j, chunk)
                for j in self.totals[0]
            }
            rights = {j: mma.parts(mma.load(f"right + {place}")) for j, place in places.items()}
            for i, totals in self.totals.items():
                mma.accumulate(totals, self._left(i, chunk), rights)

    def _left(self, row: int, chunk: int) -> list[list[str]]:
        places = (
            self.tiling.left.at("subgroup_row + lane % 16", "subgroup_chunk + lane / 16", row, chunk + c)
            for c in (0, 2)
        )
        return self.mma.parts([name for place in places for name in self.mma.load(f"left + {place}")])

    def accumulators(self) -> Iterator[Accumulators]:
        for i, totals in self.totals.items():
            for (j, names), half in itertools.product(totals.items(), (0, 1)):
                yield Accumulators(
                    f"lane / 4 + {i + 8 * half}", f"lane % 4 * 2 + {j}", names[2 * half : 2 * half + 2]
                )


class WgmmaTile(MmaTile):
    """A warpgroup multiplies straight from local memory, and does not wait for the result until `wait`.

    With 3xTF32 the left operand is split in registers. The right one serves as its own high part, since
    tensor cores ignore the low bits, and its low part is written beside it, at `right_low`.
    """

    def __init__(self, writer: Writer, tiling: Tiling, staging: Staging) -> None:
        super().__init__(writer, tiling, staging)
        self._wgmma = Wgmma(writer, is_half=self._is_half)
        self._totals = [name for names in self.totals[0].values() for name in names]
        self._partials = (
            self._totals if self._is_half else [writer.let("float", "0", "sum") for _ in self._totals]
        )

    def multiply(self) -> None:
        tiling, wgmma = self.tiling, self._wgmma
        chunks = range(0, K_BLOCK_CHUNKS * tiling.k_blocks, INSTRUCTION_CHUNKS)

        def left(chunk: int) -> str:
            return wgmma.descriptor(
                "left", tiling.left, "subgroup_row / 64 * 64", f"subgroup_chunk + {chunk}"
            )

        def right(pointer: str, chunk: int) -> str:
            return wgmma.descriptor(pointer, tiling.right, "subgroup_column", f"subgroup_chunk + {chunk}")

        products: list[tuple[str | list[str], str]]
        if self._is_half:
            products = [(left(c), right("right", c)) for c in chunks]
        else:
            k_blocks = [self._left(0, chunk) for chunk in chunks[::2]]
            high, low = ([name for parts in k_blocks for name in parts[part]] for part in (0, 1))
            pairs = ((low, "right"), (high, "right_low"), (high, "right"))
            products = [
                (part[2 * c : 2 * c + 4], right(pointer, c)) for part, pointer in pairs for c in chunks
            ]
        wgmma.fence(self._partials)
        for position, factors in enumerate(products):
            wgmma.multiply_add(self._partials, *factors, accumulates=self._is_half or position > 0)
        wgmma.commit()

    def prepare(self, k_tile: str) -> None:
        if not self._is_half:
            right = f"{self.tiling.stage(k_tile)} + {self.tiling.left.size}"
            write_low_parts(self.writer, self.staging, self.tiling.right, right, self._low_parts(k_tile))
        self._wgmma.fence_proxy()

    def point_at(self, k_tile: str) -> None:
        super().point_at(k_tile)
        if not self._is_half:
            self.writer.line(f"local const uint4* right_low = {self._low_parts(k_tile)};")

    def _low_parts(self, k_tile: str) -> str:
        """The pointer to the low parts of a K tile's right operand, double buffered after the stages."""
        tiling = self.tiling
        return f"shared + {tiling.stages * tiling.stage_size} + ({k_tile}) % 2 * {tiling.right.size}"

    def wait(self) -> None:
        self._wgmma.wait(self._partials)
        for total, partial in () if self._is_half else zip(self._totals, self._partials, strict=True):
            self.writer.line(f"{total} += {partial};")
