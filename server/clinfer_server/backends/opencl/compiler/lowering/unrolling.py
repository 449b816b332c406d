"""Unrolling of loops over time. The step's number is a kernel argument, so all steps share their kernels."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.index import Size, Symbol
from clinfer_server.backends.opencl.compiler.ir.tensor import Join, Refusal, Tensor, copy, view
from clinfer_server.backends.opencl.compiler.ir.views import expect, replaced

MAX_STEPS = 2048


def step_numbers(length: Size, fewest: int = 1) -> list[Size]:
    """From 0 up, in a form that a kernel takes as an argument.

    An open length is rounded up to a power of two, so few plans cover all. The caller masks the extra steps.
    """
    count = length if isinstance(length, int) else fewest
    while length > count:
        count *= 2
    if not 0 < count <= MAX_STEPS:
        raise Refusal(
            f"OpenCL kernels take sequences of 1 to {MAX_STEPS:,} steps, not {ix.evaluate(length):,}"
        )
    return [Symbol(step + 1, {}).index - 1 for step in range(count)]


def at_step(sequence: Tensor, step: Size, axis: int = 0) -> Tensor:
    return view(
        replaced(sequence.shape, axis), lambda i: sequence[(*i[:axis], step, *i[axis:])], sequence.dtype
    )


def stacked(items: Sequence[Tensor], steps: Sequence[Size]) -> Tensor:
    """The items along a new first axis, each at its step."""
    first = items[0]
    parts = []
    for item, step in zip(items, steps, strict=True):
        expect("each step's result", item, first.shape)
        part = copy(views.reshape(item, (1, *item.shape)), order=tuple(range(item.rank + 1)))
        parts.append((part, (step, *[0] * item.rank)))
    return Join((len(items), *first.shape), first.dtype, parts)
