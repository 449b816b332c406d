"""Loop collapsing and splitting for a sketch's loop nest, and the choice of a vector width."""

from collections.abc import Collection, Iterable, Sequence

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.compiler.target import Target


class LoopNest:
    """A sketch's loops, with adjacent ones merged wherever every index is contiguous across both."""

    def __init__(self, spec: KernelSpec, apart: Collection[Variable] = ()) -> None:
        roots = [*(store.value for store in spec.stores), *(each.term for each in spec.sketch.accumulations)]
        parts = [p for p in ex.walk(*roots) if p.op != "load" or p.tensor not in spec.sketch.values]
        self.work = len(parts)
        positions = [*(store.address for store in spec.stores), *positions_in(parts)]
        self.axes, self.renaming = merged(spec.sketch.axes, positions, apart)
        self.reduced, renaming = merged(spec.sketch.reduced, positions, apart)
        self.renaming |= renaming
        # Vector loads need an innermost counter that no index divides, even if that brings tails.
        last = (
            self.axes[-1]
            if self.axes and spec.target.heuristics.allows_vector_tails and not self.reduced
            else None
        )
        if last and last not in apart and (halves := split(last, positions)):
            self.axes[-1:] = halves
            self.renaming[last] = ix.position(halves)

    def at(self, moves: dict[Variable, Size]) -> ex.Substituter:
        """Rewrites the sketch's expressions for these positions of the merged loops."""
        return ex.Substituter(
            {**moves, **{old: ix.substitute(new, moves) for old, new in self.renaming.items()}}
        )


def positions_in(parts: Iterable[Expr]) -> list[Size]:
    """Every way in which these parts of expressions depend on the loops."""
    kinds = ("load", "size", "within", "choose")
    return [part.address if part.op == "load" else part.args[0] for part in parts if part.op in kinds]


def merged(
    loops: Sequence[Variable], positions: Sequence[Size], apart: Collection[Variable] = ()
) -> tuple[list[Variable], dict[Variable, Size]]:
    """The fewest equivalent loops, and the old counters in terms of them."""
    runs: list[list[Variable]] = []
    for loop in (loop for loop in loops if loop.extent != 1):
        is_free = runs and loop not in apart and runs[-1][-1] not in apart
        if is_free and all(ix.continues(each, runs[-1][-1], loop) for each in positions):
            runs[-1].append(loop)
        else:
            runs.append([loop])
    wholes = [run[0] if len(run) == 1 else Variable(ix.count(run)) for run in runs]
    places = (
        ix.unflatten_loops(whole.index, run) for whole, run in zip(wholes, runs, strict=True) if run[1:]
    )
    return wholes, {old: new for place in places for old, new in place.items()}


def split(loop: Variable, positions: Sequence[Size]) -> tuple[Variable, Variable] | None:
    """An outer and an inner loop for one whose counter an index divides, which removes the division."""
    for atom in sorted(atom for each in positions if isinstance(each, ix.Index) for atom in each.atoms):
        if not (isinstance(atom, ix.Quotient) and atom.numerator == loop.index):
            continue
        if isinstance(atom.divisor, int) and ix.is_multiple(loop.extent, atom.divisor):
            return Variable(loop.extent // atom.divisor), Variable(atom.divisor)
    return None


def vector_width(extent: Size, target: Target) -> int:
    """The widest vector that divides the loop; or a much wider one with a tail, if the target allows it."""
    widths = [width for width in (16, 8, 4, 2) if width <= target.hardware.vector_width]
    even = next((width for width in widths if ix.is_multiple(extent, width)), 1)
    if not target.heuristics.allows_vector_tails or 2 * even >= target.hardware.vector_width:
        return even
    return next((width for width in widths if not isinstance(extent, int) or width <= extent), 1)


def widest_vector(loop: Variable, target: Target) -> int:
    """The widest vector that fits in a loop of a known length."""
    return min(target.hardware.vector_width, 1 << int(loop.extent).bit_length() - 1)
