"""Staging by `cp.async`, which copies from global to local memory without passing through registers."""

import itertools
from collections import Counter

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER, Staging

_SMALL_TENSOR = 16384
"""Every group reads all of so few elements, and they would queue for the same lines of the last cache."""


class AsyncStaging(Staging):
    def _commit(self) -> None:
        self._writer.line('__asm__ volatile("cp.async.commit_group;" ::: "memory");')

    def wait(self, pending: int) -> None:
        self._writer.line(f'__asm__ volatile("cp.async.wait_group {pending};" ::: "memory");')

    def drain(self) -> None:
        self.wait(0)
        self._writer.line(BARRIER)

    def can_copy(self, value: Expr) -> bool:
        """A chunk can be copied without passing through registers if it is as stored, or ends in zeros."""
        writer, (load, is_kept) = self._writer, _selected(value)
        is_stored = load.op == "load" and writer.spec.stored_as(load.tensor) == self.dtype
        return is_stored and writer.is_aligned_vector(load.address) and self._holds_up_to_a_lane(is_kept)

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
        if not self.can_copy(value):
            return super()._start(value, slot)
        writer = self._writer
        load, is_kept = _selected(value)
        source = writer.pointer(load.tensor, writer.first_lane(load.address))
        cache = "ca" if ix.evaluate(load.tensor.size) <= _SMALL_TENSOR else "cg"
        runs = Counter(self._by_lane(is_kept)).items()
        size = " + ".join(f"({writer.value(each)} ? {n * self.dtype.itemsize} : 0)" for each, n in runs)
        return (
            f'__asm__ volatile("cp.async.{cache}.shared.global [%0], [%1], 16, %2;" :: '
            f'"r"((uint)(size_t)({slot})), "l"({source}),'
            f' "r"({size}) : "memory");'
        )


def _selected(value: Expr) -> tuple[Expr, Expr]:
    """What the value is where a condition holds, and that condition. Elsewhere it is zero."""
    if value.op == "where" and value.args[2] is ex.literal(0, value.dtype):
        inner, condition = _selected(value.args[1])
        return inner, condition & value.args[0]
    return value, value.mask if value.op == "load" else ex.TRUE
