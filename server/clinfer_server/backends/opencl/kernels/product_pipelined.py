"""The float16 matrix product on Hopper, by groups that stay for many tiles and divide the work.

One warpgroup only fetches, into a ring of stages. The others multiply, and finish the results in their
registers. Two teams of them take turns, so that one has the tensor cores while the other finishes a tile.
"""

from collections.abc import Sequence

from clinfer_server.backends.opencl.hopper import MARK
from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.index import Size, Variable
from clinfer_server.backends.opencl.kernels.grid import decode
from clinfer_server.backends.opencl.kernels.kernel import Grid
from clinfer_server.backends.opencl.kernels.memory import KernelWriter
from clinfer_server.backends.opencl.kernels.staging import BARRIER, CHUNK_BYTES
from clinfer_server.backends.opencl.kernels.tiled_matrix import TiledMatrix
from clinfer_server.backends.opencl.kernels.tilings import CREW, Tiling, shared_out
from clinfer_server.backends.opencl.kernels.warpgroups import ROWS, STEP_CHUNKS, WARPGROUP, Warpgroup


class _Ring:
    """Each stage has two barriers: `FULL` passes once it is fetched, and `EMPTY` once it is used."""

    FULL, EMPTY = 0, 8

    def __init__(self, writer: KernelWriter, tiling: Tiling) -> None:
        self._writer, self._stages = writer, tiling.stages
        self.stage = f"shared + slot * {tiling.stage_size}"
        writer.local_bytes = tiling.stages * (tiling.stage_size + 1) * CHUNK_BYTES
        writer.line(f"const uint barriers = (uint)(size_t)(shared + {tiling.stages * tiling.stage_size});")
        with writer.block(f"if (item < {tiling.stages})"):
            for kind, arrivals in ((self.FULL, WARPGROUP), (self.EMPTY, tiling.crews)):
                self._on(kind, f"mbarrier.init.shared.b64 [%0], {arrivals};", "item")
        writer.line(BARRIER)

    def start(self, position: str) -> None:
        self._writer.line(f"uint slot = {position} % {self._stages}, lap = {position} / {self._stages} % 2;")

    def advance(self) -> None:
        self._writer.line(f"if (++slot == {self._stages}) slot = 0, lap ^= 1;")

    def wait(self, kind: int) -> None:
        """A stage is empty when its previous lap is over."""
        test = "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
        lap = "lap" if kind == self.FULL else "lap ^ 1"
        self._on(kind, f"{{ .reg .pred p; again: {test} @!p bra again; }}", "slot", f', "r"({lap})')

    def fill(self) -> None:
        """Arrives when this work-item's copies have landed."""
        self._on(self.FULL, "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "slot")

    def release_previous(self) -> None:
        self._on(self.EMPTY, "mbarrier.arrive.shared.b64 _, [%0];", f"(slot ? slot : {self._stages}) - 1")

    def _on(self, kind: int, text: str, slot: str, more: str = "") -> None:
        address = f"barriers + ({slot}) * {CHUNK_BYTES} + {kind}"
        self._writer.line(f'__asm__ volatile("{MARK}{text}" :: "r"({address}){more} : "memory");')


class PipelinedProduct(TiledMatrix):
    def __init__(self, writer: KernelWriter, tiling: Tiling) -> None:
        super().__init__(writer, tiling, ex.FLOAT16, WARPGROUP)
        self.warpgroup = Warpgroup(writer, is_half=True)
        is_narrow = all(writer.job.stored_as(store.tensor).itemsize <= 2 for store in writer.job.stores)
        self.width = 8 if is_narrow and tiling.columns % 32 == 0 and ix.is_multiple(self.columns, 8) else 4
        """How many neighbouring results a work-item has."""
        self.tiles, units = ix.count(self.loops), self.target.compute_units
        self.groups = min(self.tiles, units) if isinstance(self.tiles, int) else units

    def staged_column(self, line: Size) -> Size:
        """A work-item has two of every eight lines. In this order, they are whole vectors of the result."""
        span = 4 * self.width
        return line // span * span + line % 8 // 2 * self.width + line % span // 8 * 2 + line % 2

    def write(self) -> Grid:
        writer, tiling = self.writer, self.tiling
        ring = _Ring(writer, tiling)
        # Passed through a shuffle, it is known to be the same across a warp.
        shuffle = "shfl.sync.idx.b32 %0, %1, 0, 31, -1;"
        writer.line(f'uint role; __asm__ volatile("{shuffle}" : "=r"(role) : "r"(item / {WARPGROUP}));')
        fetching, multiplying = shared_out(tiling)
        with writer.block("if (role == 0)"):
            self.warpgroup.instruction(f"setmaxnreg.dec.sync.aligned.u32 {fetching};")
            self._write_fetching(ring)
        with writer.block("else"):
            self.warpgroup.instruction(f"setmaxnreg.inc.sync.aligned.u32 {multiplying};")
            self._write_multiplying(ring)
        return Grid(self.groups, tiling.group_size)

    def _write_fetching(self, ring: _Ring) -> None:
        writer = self.writer
        ring.start("0")
        with writer.loop(tile := Variable(self.tiles), "group", step=self.groups, unroll=1):
            decode(writer, writer.size(tile.index), self.loops)
            with writer.loop(step := Variable(self.steps), unroll=1):
                ring.wait(ring.EMPTY)
                with self.fetching(step.index, ring.stage):
                    pass
                ring.fill()
                ring.advance()
        self.staging.wait(0)

    def _write_multiplying(self, ring: _Ring) -> None:
        writer, tiling = self.writer, self.tiling
        members = tiling.rows // ROWS
        writer.line(f"const uint team = (role - 1) / {members}, top = (role - 1) % {members} * {ROWS};")
        writer.line(f"const uint lane = item % {CREW};")
        first, stride = f"group + team * {self.groups}", tiling.teams * self.groups
        with writer.loop(tile := Variable(self.tiles), first, step=stride, unroll=1):
            position = writer.size(tile.index)
            ring.start(f"{position} / {self.groups} * {writer.size(self.steps)}")
            sums = [writer.let("float", "0", "sum") for _ in range(tiling.columns // 2)]
            self._take_turn("sync", "team", f"{position} >= {self.groups}")
            self._write_steps(ring, sums)
            self._take_turn("arrive", "1 - team", f"{position} + {self.groups} < {writer.size(self.tiles)}")
            self.warpgroup.wait(sums)
            with writer.block("if (lane == 0)"):
                ring.release_previous()
            decode(writer, position, self.loops)
            self._write_results(sums)

    def _take_turn(self, action: str, team: str, condition: str) -> None:
        """A barrier tells only odd laps from even ones, so a team must not wait on it a lap early."""
        if self.tiling.teams > 1:
            text = f"bar.{action} %0, {2 * self.tiling.crews * CREW};"
            self.writer.line(f'if ({condition}) __asm__ volatile("{text}" :: "r"(1 + {team}) : "memory");')

    def _write_steps(self, ring: _Ring, sums: Sequence[str]) -> None:
        """One step's products are still running when the next step's are started."""
        writer, tiling, warpgroup = self.writer, self.tiling, self.warpgroup
        chunks = int(self.depth) // self.staging.chunk_length if self.steps == 1 else tiling.chunks
        with writer.loop(step := Variable(self.steps), unroll=1):
            ring.wait(ring.FULL)
            warpgroup.see_local_memory()
            left = writer.let("local uint4*", ring.stage, "left")
            warpgroup.begin(sums)
            for chunk in map(str, range(0, chunks, STEP_CHUNKS)):
                warpgroup.multiply_add(
                    sums,
                    warpgroup.operand(left, tiling.left, "top", chunk),
                    warpgroup.operand(f"{left} + {tiling.left.size}", tiling.right, "0", chunk),
                )
            warpgroup.commit()
            warpgroup.wait(pending=1)
            with writer.block(f"if (lane == 0 && {writer.size(step.index)})"):
                ring.release_previous()
            ring.advance()

    def _write_results(self, sums: Sequence[str]) -> None:
        writer, tiling, width = self.writer, self.tiling, self.width
        line = writer.variable(tiling.rows - 8, f"top + item / {CREW} % 4 * 16 + lane / 4")
        own = self.column_tile.index * tiling.columns + writer.variable(4, "lane % 4") * width
        for half in (0, 1):
            row = self.row_tile.index * tiling.rows + line + 8 * half
            with writer.when(self.is_row(row)):
                for start in range(0, tiling.columns, 4 * width):
                    pairs = range(start // 2 + 2 * half, start // 2 + 2 * width, 4)
                    with writer.when(self.is_column(own + start)):
                        self._write_vector(row, own + start, [sums[i + j] for i in pairs for j in (0, 1)])

    def _write_vector(self, row: Size, column: Size, names: Sequence[str]) -> None:
        type_name = f"float{len(names)}"
        vector = self.writer.let(f"const {type_name}", f"({type_name})({', '.join(names)})", "sum")
        self.finish(row, column, len(names), lambda _: vector)
