"""Staging: copying tiles of an operand from global to swizzled local memory, in chunks of 16 bytes."""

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
K_BLOCK_CHUNKS = 4
"""A K block: inner tiles multiply 64 bytes of each line at a time."""
SLAB_CHUNKS = 8


class LocalTile(NamedTuple):
    """An operand's tile in local memory. A line is a row of the left operand, or a column of the right.

    It is stored as slabs 128 bytes wide. An XOR swizzle puts the same chunk of eight consecutive lines in
    different banks.
    """

    lines: int
    chunks: int

    @property
    def size(self) -> int:
        return self.lines * self.chunks

    def at(self, line: str, chunk: str, down: int = 0, along: int = 0) -> str:
        """The offset of chunk `chunk + along` of line `line + down`. The constants become an immediate."""
        width = min(self.chunks, SLAB_CHUNKS)
        line, chunk = f"({line} + {down % 8})", f"({chunk} + {along % width})"
        swizzled = f"({chunk} % {width} ^ {line} / {8 // width} % {width})"
        steps = (along // width * self.lines + down - down % 8) * width
        return f"(({chunk} / {width} * {self.lines} + {line}) * {width} + {swizzled}) + {steps}"


class Fetch(NamedTuple):
    """One tile to copy. `element(line, first, lane)` is the operand at position `first + lane` of a line."""

    pointer: str
    tile: LocalTile
    element: Callable[[Size, Size, Size], Expr]


class Staging:
    """Copies through registers. A target that has asynchronous copies overrides it."""

    def __init__(self, writer: KernelWriter, group_size: int, dtype: DType) -> None:
        self._writer, self._group_size, self.dtype = writer, group_size, dtype
        self.chunk_length = CHUNK_BYTES // dtype.itemsize

    def own_chunks(self, tile: LocalTile) -> Iterator[tuple[Size, Size, str, Expr]]:
        """The chunks that this work-item copies: line, chunk, offset, and whether the chunk exists."""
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
        """Load before the block and store after it, so that its arithmetic hides the latency."""
        writer = self._writer
        stores = []
        for fetch in fetches:
            for line, chunk, place, exists in self.own_chunks(fetch.tile):
                with writer.lanes(self.chunk_length) as lane:
                    value = ex.masked(exists, fetch.element(line, chunk * self.chunk_length, lane))
                    stores.append((exists, self._start(value, f"{fetch.pointer} + {place}")))
        yield
        for exists, statement in stores:
            with writer.when(exists):
                writer.line(statement)
        self._commit()

    def _commit(self) -> None:
        """Close a group of copies, which `wait` counts."""

    def wait(self, pending: int) -> None:
        """Wait for this work-item's copies, all but the newest `pending` groups of them."""

    def drain(self) -> None:
        """Wait for all the work-group's copies, so that the stages' memory can be reused."""

    def _start(self, value: Expr, destination: str) -> str:
        """Start to load a chunk, and return the statement that stores it."""
        writer = self._writer
        loaded = writer.vector(value)
        if self.dtype == ex.FLOAT16:
            raw = writer.let("uint4", "0")
            return f"vstore_half8({loaded}, 0, (half*)&{raw}); *({destination}) = {raw};"
        return f"*({destination}) = as_uint4({loaded});"
