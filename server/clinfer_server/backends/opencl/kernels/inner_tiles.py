"""How one crew multiplies a staged slice: in portable OpenCL C, or on NVIDIA's tensor cores.

Both read `left` and `right`, which point at the crew's rows and columns in local memory. `AT(row, chunk)`
places a 16-byte chunk there, and `lane` is the work-item's place in its crew.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clinfer_server.backends.opencl.kernels.tilings import SLICE_CHUNKS, Tiling
from clinfer_server.backends.opencl.kernels.writer import Writer


class Sums(NamedTuple):
    """Neighbouring results that a work-item holds, and where they lie in its crew's block."""

    row: str
    column: str
    width: int
    value: str


class PortableTile:
    """The crew is 4 by 8, and each work-item takes every fourth row and every eighth column."""

    def __init__(self, writer: Writer, tiling: Tiling, type_name: str) -> None:
        self._writer, self._type = writer, type_name
        self._rows, self._columns = range(0, tiling.crew_rows, 4), range(0, tiling.crew_columns, 8)
        self._sums = {
            at: writer.let(type_name, "0", "sum") for at in itertools.product(self._rows, self._columns)
        }

    def multiply(self, first_chunk: str) -> None:
        writer = self._writer

        def read(operand: str, row: str, chunk: int) -> str:
            return writer.let(
                f"const {self._type}4", f"as_{self._type}4({operand}[AT({row}, {first_chunk} + {chunk})])"
            )

        for chunk in range(SLICE_CHUNKS):
            lefts = {i: read("left", f"lane / 8 + {i}", chunk) for i in self._rows}
            for j in self._columns:
                right = read("right", f"lane % 8 + {j}", chunk)
                for part, (i, left) in itertools.product("xyzw", lefts.items()):
                    writer.line(f"{self._sums[i, j]} += {left}.{part} * {right}.{part};")

    def sums(self) -> Iterator[Sums]:
        return (Sums(f"lane / 8 + {i}", f"lane % 8 + {j}", 1, name) for (i, j), name in self._sums.items())


class TensorCoreTile:
    """`mma.sync` on 16x8 fragments, of float16 or of float32.

    A float32 is split into two TF32 parts, and three of the four partial products are kept. Tensor cores
    round their sums toward zero, so each slice's sum starts from zero and is added in plain float32.
    """

    def __init__(self, writer: Writer, tiling: Tiling, *, is_half: bool) -> None:
        self._writer, self._is_half = writer, is_half
        self._rows, self._columns = range(0, tiling.crew_rows, 16), range(0, tiling.crew_columns, 8)
        self._sums = {at: self._zeros() for at in itertools.product(self._rows, self._columns)}

    def _zeros(self) -> list[str]:
        return [self._writer.let("float", "0", "sum") for _ in range(4)]

    def multiply(self, first_chunk: str) -> None:
        rights = {
            j: self._load(f"right + AT(lane % 8 + {j}, {first_chunk} + lane / 8)") for j in self._columns
        }
        parts = {} if self._is_half else {j: self._split(right) for j, right in rights.items()}
        for i in self._rows:
            left = [
                register
                for chunk in (0, 2)
                for register in self._load(f"left + AT(lane % 16 + {i}, {first_chunk} + lane / 16 + {chunk})")
            ]
            if self._is_half:
                self._multiply_add({j: self._sums[i, j] for j in rights}, left, rights)
                continue
            high, low = self._split(left)
            slices = {j: self._zeros() for j in rights}
            for a, part in ((low, 0), (high, 1), (high, 0)):
                self._multiply_add(slices, a, {j: parts[j][part] for j in rights})
            for j, sums in slices.items():
                self._writer.line(
                    " ".join(f"{a} += {b};" for a, b in zip(self._sums[i, j], sums, strict=True))
                )

    def _load(self, pointer: str) -> list[str]:
        names = [self._writer.fresh("f") for _ in range(4)]
        self._writer.line(f"uint {', '.join(names)};")
        self._writer.line(
            '__asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"'
            f' : {_operands("=r", names)} : "r"((uint)(size_t)({pointer})) : "memory");'
        )
        return names

    def _split(self, registers: Sequence[str]) -> tuple[list[str], list[str]]:
        let = self._writer.let
        high = [let("const uint", f"({x} + 0x1000) & 0xffffe000") for x in registers]
        return high, [
            let("const uint", f"as_uint(as_float({x}) - as_float({h}))")
            for x, h in zip(registers, high, strict=True)
        ]

    def _multiply_add(
        self, sums: dict[int, list[str]], left: Sequence[str], rights: dict[int, list[str]]
    ) -> None:
        shape = "m16n8k16.row.col.f32.f16.f16.f32" if self._is_half else "m16n8k8.row.col.f32.tf32.tf32.f32"
        for step, j in itertools.product(range(2), rights):
            inputs = [*left[4 * step : 4 * step + 4], *rights[j][2 * step : 2 * step + 2]]
            self._writer.line(
                f'__asm__("mma.sync.aligned.{shape} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"'
                f" : {_operands('+f', sums[j])} : {_operands('r', inputs)});"
            )

    def sums(self) -> Iterator[Sums]:
        for ((i, j), names), half in itertools.product(self._sums.items(), range(2)):
            pair = f"(float2)({names[2 * half]}, {names[2 * half + 1]})"
            yield Sums(f"lane / 4 + {i + 8 * half}", f"lane % 4 * 2 + {j}", 2, pair)


def _operands(constraint: str, names: Sequence[str]) -> str:
    return ", ".join(f'"{constraint}"({name})' for name in names)
