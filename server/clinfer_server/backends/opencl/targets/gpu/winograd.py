"""Winograd convolution on a GPU: what it costs there, and the generators for its two transforms.

A tile of vectors would not fit in the registers. So a work-item transforms one channel, and the lanes of the
output's check are neighbouring work-items.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.maps import write_tiles
from clinfer_server.backends.opencl.compiler.codegen.verified import Failure, Verifier, are_many
from clinfer_server.backends.opencl.compiler.codegen.writer import UINT32, check_count
from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor
from clinfer_server.backends.opencl.compiler.lowering import winograd
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import WindowDimension
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter, group_size

_LANES = 16
"""The filters that are checked together. It must divide their number."""
_DIRECT_SUMS = 4
_MATMUL_EFFICIENCY = 0.5
_TRANSFORM_OPERATIONS = 8


def best_tile(
    w: Tensor, window: Sequence[WindowDimension], images: Size, rates: Rates, budget: int
) -> tuple[int, ...] | None:
    """The quickest output tile at these rates, or None if the direct method is about as quick."""
    if not ix.is_multiple(w.shape[0], _LANES):
        return None
    multiplications = rates.flops / 2 * _MATMUL_EFFICIENCY
    element = multiplications * rates.element_bytes / rates.memory_bytes
    costs = winograd.Costs(
        weight=element / ix.evaluate(images or 1),
        transform=2 * element + _TRANSFORM_OPERATIONS,  # it is written to memory and read again
        least_channels=2 * _LANES,
        launches=2 * rates.kernel_seconds * multiplications / ix.evaluate(images or 1),
    )
    return winograd.best_tile(w, window, costs, budget)


def write_input_transform(writer: GpuWriter, variant: int) -> Grid:
    return write_tiles(writer, max_width=1)


def write_output_transform(writer: GpuWriter, variant: int) -> Grid:
    verifier = _GroupVerifier(writer)
    return write_tiles(writer, max_width=1, revise=verifier.verify, over_grid=verifier.over_grid)


class _GroupVerifier(Verifier):
    """Without local memory a work-item is its only lane. That check is stricter, so more tiles fail it."""

    def __init__(self, writer: GpuWriter) -> None:
        super().__init__(writer)
        hardware = writer.target.hardware
        self._group_size = group_size(1 << 30, writer.target, limit=64)
        has_room = hardware.local_memory >= 2 * UINT32.itemsize * max(8, self._group_size)
        self._lanes = math.gcd(_LANES, self._group_size) if has_room else 1
        self._is_real = ""
        self._stores = ExitStack()

    @contextmanager
    def over_grid(self, loops: Sequence[Variable], work: int) -> Iterator[Grid]:
        """Work-items past the end repeat the last, since all of them must reach the barriers."""
        writer, size = self.writer, self._group_size
        check_count(total := ix.count(loops))
        position = writer.let("const uint", f"group * {size} + item", "i")
        self._is_real = f"{position} < {writer.size(total)}"
        clamped = writer.let("const uint", f"min({position}, {writer.size(total - 1)})", "i")
        decode(writer, clamped, [loop for loop in loops if loop.extent != 1])
        with self._stores:
            yield Grid(ix.ceil_div(total, size), size)

    def verify(self, places: Sequence[ex.Substituter]) -> None:
        """Each sum is written as soon as its loads have been, so the patch is never all in registers."""
        writer, magnitude = self.writer, places[0](self.anchor.check.magnitude)
        order = {load: position for position, load in enumerate(ex.loads_in(magnitude))}
        results = (at(writer.spec.sketch.values[self.anchor]) for at in places)
        sums = (part for part in ex.walk(magnitude, *results) if part.op == "add")
        for each in sorted(sums, key=lambda part: max(order[load] for load in ex.loads_in(part))):
            writer.value(each)
        super().verify(places)

    def _greatest_lane(self, magnitude: Expr) -> Expr:
        """Their bits are in the same order as the numbers, with NaN above them all."""
        greatest = self._over_lanes("max({}, {})", self.writer.value(ex.bits(magnitude, UINT32)))
        return ex.bits(self.writer.named(greatest, UINT32), magnitude.dtype)

    def _compare(self, sizes: Sequence[Expr], least: Expr, tiny: Expr) -> Failure:
        writer = self.writer
        are_tiny = self._as_bits([size < tiny for size in sizes])
        are_large = self._over_lanes("{} | {}", self._as_bits([size > least for size in sizes]))
        self._stores.enter_context(writer.block(f"if ({self._is_real})"))

        def fails(tested: Sequence[Expr]) -> str:
            bits = self._as_bits(tested)
            counts = (
                writer.named(f"(int)popcount({each})", ex.INT32) for each in (f"{bits} & {are_tiny}", bits)
            )
            return f"({bits} & ~{are_large}) != 0 || {writer.value(are_many(*counts))}"

        # With fewer places tested, two tiny ones may be too many.
        return Failure(f"{are_large} != {(1 << len(sizes)) - 1}u || popcount({are_tiny}) > 1", fails)

    def _as_bits(self, conditions: Sequence[Expr]) -> str:
        """One register holds a condition for each place."""
        bits = (f"({self.writer.value(each)} ? {1 << i}u : 0)" for i, each in enumerate(conditions))
        return self.writer.let("const uint", " | ".join(bits), "places")

    def _sum_directly(self, places: Sequence[ex.Substituter], sums: Sequence[str]) -> None:
        """A few places at a time, since each takes registers for its address."""
        for first in range(0, len(places), _DIRECT_SUMS):
            super()._sum_directly(places[first:][:_DIRECT_SUMS], sums[first:][:_DIRECT_SUMS])

    def _over_lanes(self, operation: str, value: str) -> str:
        writer, lanes = self.writer, self._lanes
        result = writer.let("uint", value)
        if lanes > 1:
            shared = writer.local_array(UINT32, 1, self._group_size)
            writer.line(f"{shared}[item] = {result};")
            writer.line(BARRIER)
            with writer.loop(lane := Variable(lanes), unroll=4):
                other = f"{shared}[item / {lanes} * {lanes} + {writer.size(lane.index)}]"
                writer.line(f"{result} = {operation.format(result, other)};")
        return result
