"""Simplifying a sketch's loops before they are written."""

from collections.abc import Collection, Sequence

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.index import Size, Variable
from clinfer_server.backends.opencl.ir.tensor import Axes
from clinfer_server.backends.opencl.kernels.kernel import Job
from clinfer_server.backends.opencl.kernels.memory import address_of
from clinfer_server.backends.opencl.target import Target


class Nest:
    """The sketch's loops, with neighbours merged wherever every access runs straight through both."""

    def __init__(self, job: Job, apart: Collection[Variable] = ()) -> None:
        roots = [*(store.value for store in job.stores), *(each.term for each in job.sketch.accumulations)]
        parts = list(ex.walk(*roots))
        self.work = len(parts)
        self.renaming: dict[Variable, Size] = {}
        self._positions = [store.tensor.address(store.place) for store in job.stores]
        self._positions += [
            address_of(p) for p in parts if p.op == "load" and p.args[0] not in job.sketch.values
        ]
        self._positions += [p.args[0] for p in parts if p.op in ("size", "within", "choose")]
        self.axes = self._merged(job.sketch.axes, apart)
        self.reduced = self._merged(job.sketch.reduced, apart)

    def at(self, moves: dict[Variable, Size]) -> ex.Substituter:
        """Rewrites the sketch's expressions for these positions of the merged loops."""
        return ex.Substituter(
            {**moves, **{old: ix.substitute(new, moves) for old, new in self.renaming.items()}}
        )

    def _merged(self, loops: Axes, apart: Collection[Variable]) -> list[Variable]:
        runs: list[list[Variable]] = []
        for loop in loops:
            if loop.extent == 1:
                continue
            if (
                runs
                and loop not in apart
                and runs[-1][-1] not in apart
                and self._continues(runs[-1][-1], loop)
            ):
                runs[-1].append(loop)
            else:
                runs.append([loop])
        return [self._as_one(run) for run in runs]

    def _continues(self, outer: Variable, inner: Variable) -> bool:
        return all(ix.continues(position, outer, inner) for position in self._positions)

    def _as_one(self, run: Sequence[Variable]) -> Variable:
        if len(run) == 1:
            return run[0]
        merged = Variable(ix.product(loop.extent for loop in run))
        self.renaming |= ix.spread_over(merged.index, run)
        return merged


def vector_width(extent: Size, target: Target) -> int:
    """A GPU takes only widths that divide the loop; a CPU also takes the widest that fits, with a tail."""
    widths = [width for width in (16, 8, 4, 2) if width <= target.vector_width]
    even = next((width for width in widths if ix.is_multiple(extent, width)), 1)
    if not target.is_cpu or 2 * even >= target.vector_width:
        return even
    return next((width for width in widths if not isinstance(extent, int) or width <= extent), 1)
