"""Hopper's `wgmma`: a warpgroup (four warps) multiplies 64 rows asynchronously, from local memory."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen.writer import Writer
from clinfer_server.backends.opencl.targets.gpu.staging import SLAB_CHUNKS, LocalTile
from clinfer_server.backends.opencl.targets.nvidia.hopper import MARK
from clinfer_server.backends.opencl.targets.nvidia.mma import operands

WARPGROUP = 128
ROWS, MAX_COLUMNS = 64, 256
INSTRUCTION_CHUNKS = 2
"""The K of one instruction."""
_SWIZZLES = {8: 1, 4: 2}
"""A descriptor's swizzle mode, by the chunks in a line of a slab: 128 or 64 bytes."""


class Wgmma:
    def __init__(self, writer: Writer, *, is_half: bool) -> None:
        self._writer, self._is_half = writer, is_half

    def instruction(self, text: str, changed: Sequence[str] = (), inputs: str = "") -> None:
        self._writer.line(
            f'__asm__ volatile("{MARK}{text}" : {operands("+f", changed)} : {inputs} : "memory");'
        )

    def fence_proxy(self) -> None:
        """Make earlier writes to local memory visible to `wgmma`, which reads through the async proxy."""
        self.instruction("fence.proxy.async.shared::cta;")

    def fence(self, accumulators: Sequence[str]) -> None:
        self.instruction("wgmma.fence.sync.aligned;", accumulators)

    def commit(self) -> None:
        self.instruction("wgmma.commit_group.sync.aligned;")

    def wait(self, accumulators: Sequence[str] = (), pending: int = 0) -> None:
        self.instruction(f"wgmma.wait_group.sync.aligned {pending};", accumulators)

    def descriptor(self, pointer: str, tile: LocalTile, line: str, chunk: str = "0") -> str:
        """The start, the offsets to the next slab and the next eight lines, and the swizzle mode."""
        width = min(tile.chunks, SLAB_CHUNKS)
        place = f"(({chunk}) / {width} * {tile.lines} + {line}) * {width} + ({chunk}) % {width}"
        high, low = _SWIZZLES[width] << 30 | 8 * width, tile.lines * width << 16
        return self._writer.let(
            "const ulong", f"upsample({high}u, {low}u + (uint)(size_t)({pointer}) / 16 + {place})"
        )

    def multiply_add(
        self,
        accumulators: Sequence[str],
        left: str | Sequence[str],
        right: str,
        *,
        accumulates: bool = True,
        transposed: bool = False,
    ) -> None:
        """`left` is a descriptor or four registers. A `transposed` right tile has a line for each k."""
        in_memory = isinstance(left, str)
        lefts = [left] if isinstance(left, str) else left
        count, last = len(accumulators), len(accumulators) + len(lefts)
        results, first = (",".join(f"%{i}" for i in span) for span in (range(count), range(count, last)))
        shape = f"m{ROWS}n{2 * count}" + ("k16.f32.f16.f16" if self._is_half else "k8.f32.tf32.tf32")
        layout = (", 0" * in_memory + f", {transposed:d}") * self._is_half
        arguments = f"{{{results}}}, {first if in_memory else f'{{{first}}}'}, %{last}, {accumulates:d}, 1, 1"
        self.instruction(
            f"wgmma.mma_async.sync.aligned.{shape} {arguments}{layout};",
            accumulators,
            f"{operands('l' if in_memory else 'r', lefts)}, {operands('l', [right])}",
        )
