"""Running a template with a count of 0, though its kernels were written for sizes of at least 1.

A kernel that has nothing to make is skipped. A guard says that no other kernel meets an empty size, so any
combination of empty tensors that are only computed, joined or scattered needs no compile.
"""

from collections.abc import Iterator

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Guards, Index, Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor, Update
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec

_BEYOND_ANY_WORK = 1 << 128


def guarded_work(spec: KernelSpec, guards: Guards) -> Size:
    """A size that is 0 if the kernel has nothing to make. Where it is not, no size that it uses may be 0."""
    work = sum(set(map(_work, spec.sketch.values)))
    if isinstance(work, int):
        implied: frozenset[ix.Atom] = frozenset()
    else:
        implied = frozenset.intersection(*map(frozenset, work.terms))
    atoms = {atom for size in _extents(spec) if isinstance(size, Index) for atom in size.atoms}
    for atom in sorted(atoms - implied):
        if ix.may_be_zero(atom.index) and isinstance(margin := atom.index * _BEYOND_ANY_WORK - work, Index):
            guards[margin] = False
    return work


def _work(tensor: Tensor) -> Size:
    """A scatter into an empty tensor still has work, which is to reject its indices."""
    if not isinstance(tensor, Update):
        return tensor.size
    return ix.count((*tensor.parallel, *tensor.steps)) * (1 if tensor.start else tensor.size)


def _extents(spec: KernelSpec) -> Iterator[Size]:
    """The sizes of the kernel's tensors and loops, and those that it divides by or checks an index with."""
    for tensor in spec.sketch.values:
        yield tensor.size
        for part in ex.walk(*tensor.expressions):
            yield from (loop.extent for loop in part.variables)
            for arg in part.args:
                yield from _divisors(arg) if isinstance(arg, Index) else ()
            if part.op == "load":
                yield part.tensor.size
            elif part.op == "checked":
                yield ix.extent(part.args[1])


def _divisors(size: Size) -> Iterator[Size]:
    for atom in size.atoms if isinstance(size, Index) else ():
        if isinstance(atom, ix.Quotient):
            yield atom.divisor
            yield from _divisors(atom.numerator)
