"""Inner tiles on tensor cores: a warp's by `mma.sync`, and a warpgroup's by `wgmma`."""

import itertools
from collections.abc import Iterator

from clinfer_server.backends.opencl.compiler.codegen.writer import Writer
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.targets.gpu.inner_tile import InnerTile, Sums
from clinfer_server.backends.opencl.targets.gpu.staging import SLICE_CHUNKS, Staging
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from clinfer_server.backends.opencl.targets.nvidia.mma import Fragments
from clinfer_server.backends.opencl.targets.nvidia.tf32 import write_low_parts
from clinfer_server.backends.opencl.targets.nvidia.wgmma import STEP_CHUNKS, Warpgroup


class WarpTile(InnerTile):
    """Each warp multiplies 16x8 fragments by itself."""

    def __init__(self, writer: Writer, tiling: Tiling, staging: Staging) -> None:
        super().__init__(writer, tiling, staging)
        self._is_half = staging.dtype == ex.FLOAT16
        self.fragments = Fragments(writer, is_half=self._is_half)
        columns = range(0, tiling.subgroup_columns, 8)
        self.totals = {
            i: {j: self.fragments.zeros() for j in columns} for i in range(0, tiling.subgroup_rows, 16)
        }

    def multiply(self) -> None:
        tiling, fragments = self.tiling, self.fragments
        for chunk in range(0, SLICE_CHUNKS * tiling.slices, SLICE_CHUNKS):
            places = {
                j: tiling.right.at("subgroup_column + lane % 8", "subgroup_chunk + lane / 8", j, chunk)
                for j in self.totals[0]
            }
            rights = {j: fragments.parts(fragments.load(f"right + {place}")) for j, place in places.items()}
            for i, totals in self.totals.items():
                fragments.accumulate(totals, self._left(i, chunk), rights)

    def _left(self, row: int, chunk: int) -> list[list[str]]:
        places = (
            self.tiling.left.at("subgroup_row + lane % 16", "subgroup_chunk + lane / 16", row, chunk + c)
            for c in (0, 2)
        )
        return self.fragments.parts(
            [name for place in places for name in self.fragments.load(f"left + {place}")]
        )

    def sums(self) -> Iterator[Sums]:
        for i, totals in self.totals.items():
            for (j, names), half in itertools.product(totals.items(), (0, 1)):
                yield Sums(
                    f"lane / 4 + {i + 8 * half}", f"lane % 4 * 2 + {j}", names[2 * half : 2 * half + 2]
                )


class WarpgroupTile(WarpTile):
    """Four warps multiply together, straight from local memory, while they fetch.

    For float32 the left operand is split in registers. Of the right one the tensor cores see the high part
    by ignoring the low bits, and the rest is written beside it, at `lows`.
    """

    def __init__(self, writer: Writer, tiling: Tiling, staging: Staging) -> None:
        super().__init__(writer, tiling, staging)
        self._warpgroup = Warpgroup(writer, is_half=self._is_half)
        self._totals = [name for names in self.totals[0].values() for name in names]
        self._running = (
            self._totals if self._is_half else [writer.let("float", "0", "sum") for _ in self._totals]
        )

    def multiply(self) -> None:
        tiling, warpgroup = self.tiling, self._warpgroup
        steps = range(0, SLICE_CHUNKS * tiling.slices, STEP_CHUNKS)

        def left(chunk: int) -> str:
            return warpgroup.operand(
                "left", tiling.left, "subgroup_row / 64 * 64", f"subgroup_chunk + {chunk}"
            )

        def right(pointer: str, chunk: int) -> str:
            return warpgroup.operand(pointer, tiling.right, "subgroup_column", f"subgroup_chunk + {chunk}")

        products: list[tuple[str | list[str], str]]
        if self._is_half:
            products = [(left(c), right("right", c)) for c in steps]
        else:
            slices = [self._left(0, chunk) for chunk in steps[::2]]
            high, low = ([name for parts in slices for name in parts[part]] for part in (0, 1))
            pairs = ((low, "right"), (high, "lows"), (high, "right"))
            products = [
                (part[2 * c : 2 * c + 4], right(pointer, c)) for part, pointer in pairs for c in steps
            ]
        warpgroup.begin(self._running)
        for position, factors in enumerate(products):
            warpgroup.multiply_add(self._running, *factors, keeps_sum=self._is_half or position > 0)
        warpgroup.commit()

    def prepare(self, step: str) -> None:
        if not self._is_half:
            right = f"{self.tiling.stage(step)} + {self.tiling.left.size}"
            write_low_parts(self.writer, self.staging, self.tiling.right, right, self._low_parts(step))
        self._warpgroup.see_local_memory()

    def point_at(self, step: str) -> None:
        super().point_at(step)
        if not self._is_half:
            self.writer.line(f"local const uint4* lows = {self._low_parts(step)};")

    def _low_parts(self, step: str) -> str:
        """The pointer to the low parts of a K tile's right operand, double buffered after the stages."""
        tiling = self.tiling
        return f"shared + {tiling.stages * tiling.stage_size} + ({step}) % 2 * {tiling.right.size}"

    def settle(self) -> None:
        self._warpgroup.wait(self._running)
        for total, running in () if self._is_half else zip(self._totals, self._running, strict=True):
            self.writer.line(f"{total} += {running};")
