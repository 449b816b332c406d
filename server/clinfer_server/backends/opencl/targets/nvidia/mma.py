"""`mma.sync`, `ldmatrix` and shuffles: a warp's tensor core instructions, as inline PTX."""

import itertools
from collections.abc import Mapping, Sequence

from clinfer_server.backends.opencl.compiler.codegen.writer import Writer

WARP = 32

Parts = Sequence[Sequence[str]]
"""An operand's registers; for float32, those of its high part and those of its low part."""

_MMA_OPERANDS = "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}"


def operands(constraint: str, names: Sequence[str]) -> str:
    return ", ".join(f'"{constraint}"({name})' for name in names)


class Mma:
    """Writes `mma.sync` on float16, or on float32 by 3xTF32 (see `tf32`).

    Tensor cores round their sums toward zero. So with 3xTF32 each K block's sum starts from zero, and is
    added to the total in plain float32.
    """

    def __init__(self, writer: Writer, *, is_half: bool) -> None:
        self._writer, self._is_half = writer, is_half

    def zeros(self) -> list[str]:
        return [self._writer.let("float", "0", "sum") for _ in range(4)]

    def load(self, pointer: str, *, transposed: bool = False) -> list[str]:
        """`ldmatrix` of four 8x8 matrices, one to a register. Each lane gives the address of one chunk."""
        names = [self._writer.fresh("f") for _ in range(4)]
        self._writer.line(f"uint {', '.join(names)};")
        instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
        self._writer.line(
            f'__asm__ volatile("{instruction} {{%0,%1,%2,%3}}, [%4];"'
            f' : {operands("=r", names)} : "r"((uint)(size_t)({pointer})) : "memory");'
        )
        return names

    def parts(self, registers: Sequence[str]) -> list[list[str]]:
        """A fragment as `Parts`. The high part of a float32 is rounded to TF32."""
        if self._is_half:
            return [list(registers)]
        high = [self._writer.let("const uint", f"({x} + 0x1000) & 0xffffe000") for x in registers]
        rests = (f"as_uint(as_float({x}) - as_float({h}))" for x, h in zip(registers, high, strict=True))
        return [high, [self._writer.let("const uint", rest) for rest in rests]]

    def accumulate(self, totals: Mapping[int, list[str]], left: Parts, rights: Mapping[int, Parts]) -> None:
        """Add the product of one K block: 16 rows of the left operand, by each eight columns of the right."""
        accumulators = totals if self._is_half else {j: self.zeros() for j in rights}
        shape = "m16n8k16.row.col.f32.f16.f16.f32" if self._is_half else "m16n8k8.row.col.f32.tf32.tf32.f32"
        pairs = [(0, 0)] if self._is_half else [(1, 0), (0, 1), (0, 0)]
        for (a, b), step, j in itertools.product(pairs, (0, 1), rights):
            inputs = [*left[a][4 * step : 4 * step + 4], *rights[j][b][2 * step : 2 * step + 2]]
            self._writer.line(
                f'__asm__("mma.sync.aligned.{shape} {_MMA_OPERANDS};"'
                f" : {operands('+f', accumulators[j])} : {operands('r', inputs)});"
            )
        for j in () if self._is_half else rights:
            self._writer.line(
                " ".join(f"{a} += {b};" for a, b in zip(totals[j], accumulators[j], strict=True))
            )

    def shuffle_xor(self, value: str, distance: int) -> str:
        """The value in lane `lane ^ distance`. The four lanes of a quad hold one row of a fragment."""
        name = self._writer.let("float", "0")
        shuffle = f"shfl.sync.bfly.b32 %0, %1, {distance}, 31, -1;"
        self._writer.line(f'__asm__ volatile("{shuffle}" : "=f"({name}) : "f"({value}));')
        return name
