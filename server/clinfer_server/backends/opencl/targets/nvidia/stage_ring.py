"""The circular buffer of stages between a producer warpgroup and its consumers, synchronised by mbarriers."""

from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER, CHUNK_BYTES
from clinfer_server.backends.opencl.targets.nvidia.hopper import MARK
from clinfer_server.backends.opencl.targets.nvidia.wgmma import WARPGROUP

_FULL, _EMPTY = 0, 8
"""The byte offsets of a stage's two barriers in their chunk."""


class StageRing:
    """CUTLASS's asynchronous pipeline: each stage has a barrier for "full" and one for "empty".

    Every work-item keeps its own position, in the kernel's variables `stage` and `phase`. The phase flips
    each time the ring wraps around.
    """

    def __init__(self, writer: KernelWriter, stages: int, stage_size: int, consumer_warps: int) -> None:
        self._writer, self._stages, self._stage_size = writer, stages, stage_size
        writer.local_bytes = stages * (stage_size + 1) * CHUNK_BYTES
        writer.line(f"const uint barriers = (uint)(size_t)(shared + {stages * stage_size});")
        with writer.block(f"if (item < {stages})"):
            for kind, arrivals in ((_FULL, WARPGROUP), (_EMPTY, consumer_warps)):
                self._on_barrier(kind, f"mbarrier.init.shared.b64 [%0], {arrivals};", "item")
        writer.line(BARRIER)

    def pointer(self, stage: str = "stage") -> str:
        return f"shared + {stage} * {self._stage_size}"

    def start(self, position: str) -> None:
        self._writer.line(
            f"uint stage = {position} % {self._stages}, phase = {position} / {self._stages} % 2;"
        )

    def advance(self) -> None:
        self._writer.line(f"if (++stage == {self._stages}) stage = 0, phase ^= 1;")

    def behind(self, count: str) -> str:
        return f"(stage >= {count} ? stage - {count} : stage + {self._stages} - {count})"

    def consumer_wait(self) -> None:
        self._wait(_FULL, "phase")

    def producer_acquire(self) -> None:
        self._wait(_EMPTY, "phase ^ 1")

    def producer_commit(self, stage: str) -> None:
        self._on_barrier(_FULL, "mbarrier.arrive.shared.b64 _, [%0];", stage)

    def producer_commit_async(self) -> None:
        """Commit the current stage once this work-item's `cp.async` copies have completed."""
        self._on_barrier(_FULL, "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "stage")

    def consumer_release(self, condition: str = "true") -> None:
        """Release the stage before the current one."""
        with self._writer.block(f"if (lane == 0 && {condition})"):
            self._on_barrier(_EMPTY, "mbarrier.arrive.shared.b64 _, [%0];", self.behind("1"))

    def _wait(self, kind: int, phase: str) -> None:
        test = "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
        self._on_barrier(
            kind, f"{{ .reg .pred p; again: {test} @!p bra again; }}", "stage", f', "r"({phase})'
        )

    def _on_barrier(self, kind: int, text: str, stage: str, more: str = "") -> None:
        address = f"barriers + {stage} * {CHUNK_BYTES} + {kind}"
        self._writer.line(f'__asm__ volatile("{MARK}{text}" :: "r"({address}){more} : "memory");')
