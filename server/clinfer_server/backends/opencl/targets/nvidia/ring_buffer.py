"""Stages in local memory that one warpgroup fills and others use, in turn, on Hopper."""

from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER, CHUNK_BYTES
from clinfer_server.backends.opencl.targets.nvidia.hopper import MARK
from clinfer_server.backends.opencl.targets.nvidia.wgmma import WARPGROUP

_FULL, _EMPTY = 0, 8
"""Where a stage's two barriers lie in their chunk."""


class Ring:
    """Each work-item has its own place: a `slot`, and whether its `lap` is odd."""

    def __init__(self, writer: KernelWriter, stages: int, stage_size: int, warps: int) -> None:
        """So many `warps` use each stage."""
        self._writer, self._stages, self._stage_size = writer, stages, stage_size
        writer.local_bytes = stages * (stage_size + 1) * CHUNK_BYTES
        writer.line(f"const uint barriers = (uint)(size_t)(shared + {stages * stage_size});")
        with writer.block(f"if (item < {stages})"):
            for kind, arrivals in ((_FULL, WARPGROUP), (_EMPTY, warps)):
                self._on(kind, f"mbarrier.init.shared.b64 [%0], {arrivals};", "item")
        writer.line(BARRIER)

    def stage(self, slot: str = "slot") -> str:
        return f"shared + {slot} * {self._stage_size}"

    def start(self, position: str) -> None:
        self._writer.line(f"uint slot = {position} % {self._stages}, lap = {position} / {self._stages} % 2;")

    def advance(self) -> None:
        self._writer.line(f"if (++slot == {self._stages}) slot = 0, lap ^= 1;")

    def behind(self, steps: str) -> str:
        return f"(slot >= {steps} ? slot - {steps} : slot + {self._stages} - {steps})"

    def wait_until_full(self) -> None:
        self._wait(_FULL, "lap")

    def wait_until_empty(self) -> None:
        self._wait(_EMPTY, "lap ^ 1")

    def fill(self, slot: str) -> None:
        self._on(_FULL, "mbarrier.arrive.shared.b64 _, [%0];", slot)

    def fill_on_landing(self) -> None:
        """This work-item's share of the current stage is there once its copies have landed."""
        self._on(_FULL, "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "slot")

    def release_previous(self, condition: str = "true") -> None:
        with self._writer.block(f"if (lane == 0 && {condition})"):
            self._on(_EMPTY, "mbarrier.arrive.shared.b64 _, [%0];", self.behind("1"))

    def _wait(self, kind: int, lap: str) -> None:
        test = "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
        self._on(kind, f"{{ .reg .pred p; again: {test} @!p bra again; }}", "slot", f', "r"({lap})')

    def _on(self, kind: int, text: str, slot: str, more: str = "") -> None:
        address = f"barriers + {slot} * {CHUNK_BYTES} + {kind}"
        self._writer.line(f'__asm__ volatile("{MARK}{text}" :: "r"({address}){more} : "memory");')
