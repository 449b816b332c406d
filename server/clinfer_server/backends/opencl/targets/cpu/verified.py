"""The generator for VerifiedMap on a CPU, where the lanes of the check are a vector's components."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.maps import write_map
from clinfer_server.backends.opencl.compiler.codegen.verified import Failure, Verifier, are_many
from clinfer_server.backends.opencl.compiler.codegen.writer import UINT32
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter


def write_verified(writer: CpuWriter, variant: int) -> Grid:
    return write_map(writer, variant, _VectorVerifier(writer).verify)


class _VectorVerifier(Verifier):
    writer: CpuWriter
    _unlikely = "UNLIKELY({})"

    def _greatest_lane(self, magnitude: Expr) -> Expr:
        """Their bits are in the same order as the numbers, with NaN above them all."""
        writer = self.writer
        name, width = writer.vector(ex.bits(magnitude, UINT32)), writer.width
        while width > 1:
            width //= 2
            with writer.lanes(width):
                name = writer.value(
                    ex.maximum(*(writer.named(f"{name}.{half}", UINT32) for half in ("lo", "hi")))
                )
        return ex.bits(writer.named(name, UINT32, is_uniform=True), magnitude.dtype)

    def _compare(self, sizes: Sequence[Expr], least: Expr, tiny: Expr) -> Failure:
        def fails(tested: Sequence[Expr]) -> str:
            passes = (
                f"({self.writer.value(~each)} | {self._any(size > least)})"
                for each, size in zip(tested, sizes, strict=True)
            )
            return f"!({' & '.join(passes)}) | {self._any(_are_many_below(tiny, sizes, tested))}"

        # Nearly always one lane is large all over the tile, which is quicker to see.
        has_small = f"!{self._any(_least(sizes) > least)}"
        has_tiny = self._any(_are_many_below(tiny, sizes, [ex.TRUE] * len(sizes)))
        return Failure(f"{has_small} | {has_tiny}", fails)

    def _any(self, condition: Expr) -> str:
        return f"{'ANY' * self.writer.varies(condition)}({self.writer.value(condition)})"

    def _hoist(self, load: Expr, step: Variable) -> None:
        self.writer.stream(load, step)


def _are_many_below(limit: Expr, sizes: Sequence[Expr], tested: Sequence[Expr]) -> Expr:
    """For each lane, whether too many of the tested sizes are below the limit."""
    if len(sizes) == 1:
        return ex.FALSE
    below = total = ex.literal(0, ex.INT32)
    for size, each in zip(sizes, tested, strict=True):
        below = ex.where((size < limit) & each, below + 1, below)
        total += ex.cast(each, ex.INT32)
    return are_many(below, total)


def _least(values: Sequence[Expr]) -> Expr:
    if len(values) == 1:
        return values[0]
    a, b = _least(values[::2]), _least(values[1::2])
    return ex.where(b < a, b, a)
