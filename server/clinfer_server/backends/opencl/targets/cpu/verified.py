"""The generator for VerifiedMap on a CPU, where the lanes of the check are a vector's components."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.maps import write_map
from clinfer_server.backends.opencl.compiler.codegen.verified import Verifier
from clinfer_server.backends.opencl.compiler.codegen.writer import UINT32
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter


def write_verified(writer: CpuWriter, variant: int) -> Grid:
    return write_map(writer, variant, _VectorVerifier(writer).verify)


class _VectorVerifier(Verifier):
    writer: CpuWriter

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

    def _compare(self, sizes: Sequence[Expr], least: Expr) -> tuple[Sequence[Expr], Expr]:
        """Nearly always one lane is large all over the tile, which is quicker to see."""
        return [size > least for size in sizes], _least(sizes) > least

    def _unlikely(self, condition: str) -> str:
        return f"UNLIKELY({condition})"

    def _hoist(self, load: Expr, step: Variable) -> None:
        self.writer.stream(load, step)


def _least(values: Sequence[Expr]) -> Expr:
    if len(values) == 1:
        return values[0]
    a, b = _least(values[::2]), _least(values[1::2])
    return ex.where(b < a, b, a)
