"""Bringing tiles of an operand into local memory, 16 bytes at a time."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
CHUNK_BYTES = 16
SLICE_CHUNKS = 4
"""Inner tiles multiply 64 bytes of each line at a time."""
SLAB_CHUNKS = 8
_SMALL_TENSOR = 16384
"""Every group reads all of so few elements, and they would queue for the same lines of the last cache."""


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
        self._writer, self._group_size, self._dtype = writer, group_size, dtype
        self.chunk_length = CHUNK_BYTES // dtype.itemsize
        self._is_async = writer.job.target.has_tensor_cores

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
        if self._is_async:
            writer.line('__asm__ volatile("cp.async.commit_group;" ::: "memory");')

    def wait(self, pending: int) -> None:
        """Until this work-item's own fetches have landed, but for the newest `pending` of them."""
        if self._is_async:
            self._writer.line(f'__asm__ volatile("cp.async.wait_group {pending};" ::: "memory");')

    def can_copy(self, value: Expr) -> bool:
        """A chunk can be copied without passing through registers if it is as stored, or ends in zeros."""
        writer, (load, is_kept) = self._writer, _selected(value)
        is_stored = load.op == "load" and writer.job.stored_as(load.tensor) == self._dtype
        return (
            self._is_async
            and is_stored
            and writer.is_aligned_vector(load.address)
            and self._holds_up_to_a_lane(is_kept)
        )

    def _holds_up_to_a_lane(self, condition: Expr) -> bool:
        """Whether a condition that fails for one element of a chunk is sure to fail for those after it."""
        writer = self._writer
        if not writer.varies(condition):
            return True
        if condition.op == "and":
            return all(map(self._holds_up_to_a_lane, condition.args))
        if condition.op != "less" or condition.args[0].op != "size" or writer.varies(condition.args[1]):
            return False
        positions = map(ex.as_index, self._by_lane(condition.args[0]))
        steps = (b - a for a, b in itertools.pairwise(positions))
        return all(isinstance(step, int) and step >= 0 for step in steps)

    def _by_lane(self, value: Expr) -> list[Expr]:
        assert self._writer.lane
        return [ex.substitute(value, {self._writer.lane: lane}) for lane in range(self.chunk_length)]

    def _start(self, value: Expr, slot: str) -> str:
        writer = self._writer
        if self.can_copy(value):
            load, is_kept = _selected(value)
            source = writer.pointer(load.tensor, writer.first_lane(load.address))
            cache = "ca" if ix.evaluate(load.tensor.size) <= _SMALL_TENSOR else "cg"
            runs = Counter(self._by_lane(is_kept)).items()
            size = " + ".join(f"({writer.value(each)} ? {n * self._dtype.itemsize} : 0)" for each, n in runs)
            return (
                f'__asm__ volatile("cp.async.{cache}.shared.global [%0], [%1], 16, %2;" :: '
                f'"r"((uint)(size_t)({slot})), "l"({source}),'
                f' "r"({size}) : "memory");'
            )
        held = writer.vector(value)
        if self._dtype == ex.FLOAT16:
            return f"vstore_half8({held}, 0, (half*)&{(raw := writer.let('uint4', '0'))}); *({slot}) = {raw};"
        return f"*({slot}) = as_uint4({held});"


def _selected(value: Expr) -> tuple[Expr, Expr]:
    """What the value is where a condition holds, and that condition. Elsewhere it is zero."""
    if value.op == "where" and value.args[2] is ex.literal(0, value.dtype):
        inner, condition = _selected(value.args[1])
        return inner, condition & value.args[0]
    return value, value.mask if value.op == "load" else ex.TRUE
