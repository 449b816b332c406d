"""Bringing tiles of an operand into local memory, 16 bytes at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
CHUNK_BYTES = 16
SLICE_CHUNKS = 4
"""Inner tiles multiply 64 bytes of each line at a time."""
SLAB_CHUNKS = 8


class Tile(NamedTuple):
    """`lines` of `chunks` in local memory, as slabs 128 bytes wide.

    A line's chunks are swizzled, so that one chunk of eight lines in a row covers every bank.
    """

    lines: int
    chunks: int

    @property
    def size(self) -> int:
        return self.lines * self.chunks

    def at(self, line: str, chunk: str, down: int = 0, along: int = 0) -> str:
        """Where a chunk lies. The literal steps are kept apart, to become an instruction's offset."""
        width = min(self.chunks, SLAB_CHUNKS)
        line, chunk = f"({line} + {down % 8})", f"({chunk} + {along % width})"
        swizzled = f"({chunk} % {width} ^ {line} / {8 // width} % {width})"
        steps = (along // width * self.lines + down - down % 8) * width
        return f"(({chunk} / {width} * {self.lines} + {line}) * {width} + {swizzled}) + {steps}"


class Fetch(NamedTuple):
    """`element(line, first, lane)` is the operand at position `first + lane` of a line of the tile."""

    pointer: str
    tile: Tile
    element: Callable[[Size, Size, Size], Expr]


class Staging:
    def __init__(self, writer: KernelWriter, group_size: int, dtype: DType) -> None:
        self._writer, self._group_size, self.dtype = writer, group_size, dtype
        self.chunk_length = CHUNK_BYTES // dtype.itemsize

    def shares(self, tile: Tile) -> Iterator[tuple[Size, Size, str, Expr]]:
        """This work-item's chunks of the tile: line, chunk, place, and whether it has such a chunk."""
        writer, items = self._writer, self._group_size
        across = min(tile.chunks, max(SLAB_CHUNKS, items // math.gcd(items, tile.lines)))
        line, chunk = f"item / {across}", f"item % {across}"
        first_line, first_chunk = writer.variable(items // across, line), writer.variable(across, chunk)
        for down, along in itertools.product(
            range(0, tile.lines, items // across), range(0, tile.chunks, across)
        ):
            place = tile.at(line, chunk, down, along)
            yield first_line + down, first_chunk + along, place, ex.within(first_line + down, tile.lines)

    @contextmanager
    def fetching(self, *fetches: Fetch) -> Iterator[None]:
        """Loads start before the block and land after it, so that its arithmetic hides them."""
        writer = self._writer
        landings = []
        for fetch in fetches:
            for line, chunk, place, exists in self.shares(fetch.tile):
                with writer.lanes(self.chunk_length) as lane:
                    value = ex.guarded(exists, fetch.element(line, chunk * self.chunk_length, lane))
                    landings.append((exists, self._start(value, f"{fetch.pointer} + {place}")))
        yield
        for exists, statement in landings:
            with writer.when(exists):
                writer.line(statement)
        self._commit()

    def _commit(self) -> None:
        """End a set of fetches, which `wait` counts."""

    def wait(self, pending: int) -> None:
        """Until this work-item's own fetches have landed, but for the newest `pending` of them."""

    def drain(self) -> None:
        """Until no fetch of the group is in flight, so that its stages can be reused."""

    def _start(self, value: Expr, slot: str) -> str:
        """Start to load a chunk, and give the statement that puts it in its slot."""
        writer = self._writer
        held = writer.vector(value)
        if self.dtype == ex.FLOAT16:
            return f"vstore_half8({held}, 0, (half*)&{(raw := writer.let('uint4', '0'))}); *({slot}) = {raw};"
        return f"*({slot}) = as_uint4({held});"
