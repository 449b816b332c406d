"""Hopper's `wgmma`: four warps multiply 64 rows by all their columns, while they go on with other work."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen.writer import Writer
from clinfer_server.backends.opencl.targets.gpu.staging import SLAB_CHUNKS, Tile
from clinfer_server.backends.opencl.targets.nvidia.hopper import MARK
from clinfer_server.backends.opencl.targets.nvidia.mma import operands

WARPGROUP = 128
ROWS, MOST_COLUMNS = 64, 256
STEP_CHUNKS = 2
"""One instruction takes so much of each line."""
_SWIZZLES = {8: 1, 4: 2}
"""A descriptor's code for a slab of so many chunks."""


class Warpgroup:
    def __init__(self, writer: Writer, *, is_half: bool) -> None:
        self._writer, self._is_half = writer, is_half

    def instruction(self, text: str, changed: Sequence[str] = (), inputs: str = "") -> None:
        self._writer.line(
            f'__asm__ volatile("{MARK}{text}" : {operands("+f", changed)} : {inputs} : "memory");'
        )

    def see_local_memory(self) -> None:
        """The tensor cores read it by a path of their own."""
        self.instruction("fence.proxy.async.shared::cta;")

    def begin(self, sums: Sequence[str]) -> None:
        self.instruction("wgmma.fence.sync.aligned;", sums)

    def commit(self) -> None:
        self.instruction("wgmma.commit_group.sync.aligned;")

    def wait(self, sums: Sequence[str] = (), pending: int = 0) -> None:
        self.instruction(f"wgmma.wait_group.sync.aligned {pending};", sums)

    def operand(self, pointer: str, tile: Tile, line: str, chunk: str = "0") -> str:
        """A descriptor: its start, the steps to the next slab and the next eight lines, and its swizzle."""
        width = min(tile.chunks, SLAB_CHUNKS)
        place = f"(({chunk}) / {width} * {tile.lines} + {line}) * {width} + ({chunk}) % {width}"
        high, low = _SWIZZLES[width] << 30 | 8 * width, tile.lines * width << 16
        return self._writer.let(
            "const ulong", f"upsample({high}u, {low}u + (uint)(size_t)({pointer}) / 16 + {place})"
        )

    def multiply_add(
        self,
        sums: Sequence[str],
        left: str | Sequence[str],
        right: str,
        *,
        keeps_sum: bool = True,
        transposed: bool = False,
    ) -> None:
        """`left` is a descriptor or four registers. The lines of a `transposed` right tile are its depth."""
        in_memory = isinstance(left, str)
        lefts = [left] if isinstance(left, str) else left
        count, last = len(sums), len(sums) + len(lefts)
        results, first = (",".join(f"%{i}" for i in span) for span in (range(count), range(count, last)))
        shape = f"m{ROWS}n{2 * count}" + ("k16.f32.f16.f16" if self._is_half else "k8.f32.tf32.tf32")
        layout = (", 0" * in_memory + f", {transposed:d}") * self._is_half
        arguments = f"{{{results}}}, {first if in_memory else f'{{{first}}}'}, %{last}, {keeps_sum:d}, 1, 1"
        self.instruction(
            f"wgmma.mma_async.sync.aligned.{shape} {arguments}{layout};",
            sums,
            f"{operands('l' if in_memory else 'r', lefts)}, {operands('l', [right])}",
        )
