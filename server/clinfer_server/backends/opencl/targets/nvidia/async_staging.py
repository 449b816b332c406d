"""Staging by `cp.async`, which copies from global to local memory without passing through registers."""

import itertools
from collections import Counter

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER, Staging

_SMALL_TENSOR = 16384
"""Up to this many elements a tensor goes through L1 too, since all work-groups would contend for it in L2."""


class AsyncStaging(Staging):
    def _commit(self) -> None:
        self._writer.line('__asm__ volatile("cp.async.commit_group;" ::: "memory");')

    def wait(self, pending: int) -> None:
        self._writer.line(f'__asm__ volatile("cp.async.wait_group {pending};" ::: "memory");')

    def drain(self) -> None:
        self.wait(0)
        self._writer.line(BARRIER)

    def can_copy(self, value: Expr) -> bool:
        """Whether `cp.async` can copy the chunk: an aligned load with no conversion, perhaps zero-filled."""
        writer, (load, is_kept) = self._writer, _split_mask(value)
        is_stored = load.op == "load" and writer.spec.stored_as(load.tensor) == self.dtype
        return is_stored and writer.is_aligned_vector(load.address) and self._is_prefix(is_kept)

    def _is_prefix(self, condition: Expr) -> bool:
        """Whether the elements of a chunk for which the condition holds are sure to come first."""
        writer = self._writer
        if not writer.varies(condition):
            return True
        if condition.op == "and":
            return all(map(self._is_prefix, condition.args))
        if condition.op != "less" or condition.args[0].op != "size" or writer.varies(condition.args[1]):
            return False
        positions = map(ex.as_index, self._by_lane(condition.args[0]))
        steps = (b - a for a, b in itertools.pairwise(positions))
        return all(isinstance(step, int) and step >= 0 for step in steps)

    def _by_lane(self, value: Expr) -> list[Expr]:
        assert self._writer.lane
        return [ex.substitute(value, {self._writer.lane: lane}) for lane in range(self.chunk_length)]

    def _start(self, value: Expr, destination: str) -> str:
        if not self.can_copy(value):
            return super()._start(value, destination)
        writer = self._writer
        load, is_kept = _split_mask(value)
        source = writer.pointer(load.tensor, writer.first_lane(load.address))
        cache = "ca" if ix.evaluate(load.tensor.size) <= _SMALL_TENSOR else "cg"
        runs = Counter(self._by_lane(is_kept)).items()
        size = " + ".join(f"({writer.value(each)} ? {n * self.dtype.itemsize} : 0)" for each, n in runs)
        return (
            f'__asm__ volatile("cp.async.{cache}.shared.global [%0], [%1], 16, %2;" :: '
            f'"r"((uint)(size_t)({destination})), "l"({source}),'
            f' "r"({size}) : "memory");'
        )


def _split_mask(value: Expr) -> tuple[Expr, Expr]:
    """The value without its mask, and that mask. Where the mask is false, the value is zero."""
    if value.op == "where" and value.args[2] is ex.literal(0, value.dtype):
        inner, condition = _split_mask(value.args[1])
        return inner, condition & value.args[0]
    return value, value.mask if value.op == "load" else ex.TRUE
