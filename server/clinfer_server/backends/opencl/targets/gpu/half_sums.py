"""Sums of products in half precision, as both matmul kernels make them.

A run of at most `RUN_LENGTH` products is summed in half, and then added to a float32 sum. So the error does
not grow with K. A work-item whose sums leave the range of half sums them again, in float32.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from clinfer_server.backends.opencl.compiler.codegen.writer import Writer
from clinfer_server.backends.opencl.compiler.ir.index import Size

PREAMBLE = """\
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#ifdef cl_intel_subgroups
#define HALF_MAD(a, b, c) fma(a, b, c)
#else
#define HALF_MAD(a, b, c) (a * b + c)
#endif
"""
"""Intel's compiler fuses no operators on half, and NVIDIA's has no built-in functions for it."""
RUN_LENGTH = 32
"""Rounding such a run's sums adds about three times the error that rounding its operands does."""


def as_pairs(writer: Writer, bits_type: str, bits: str, count: int) -> list[str]:
    """Reinterpret a value as `count` of `half2`."""
    name = writer.let(f"const union {{ {bits_type} bits; half2 pairs[{count}]; }}", f"{{{bits}}}", "h")
    return [f"{name}.pairs[{i}]" for i in range(count)]


@contextmanager
def when_out_of_range(
    writer: Writer, sums: Sequence[Sequence[str]], k: Size, lanes: int = 1
) -> Iterator[None]:
    """A block that finds the sums cleared, and that runs if half could not hold them.

    An overflow anywhere leaves an infinity or a NaN. Below 2^-14 each step is rounded to a multiple of 2^-24,
    which outweighs the operands' rounding if the sums are on average under 2^-15 * sqrt(K). Sums of exactly
    zero are left as they are, since padding gives many. With several `lanes`, the subgroup decides as one.
    """
    names = list(itertools.chain.from_iterable(sums))
    total = " + ".join(f"fabs({name})" for name in names)
    total = writer.let("const float", f"sub_group_reduce_add({total})" if lanes > 1 else total, "total")
    least = f"{len(names) * lanes} * 0x1p-15f * sqrt((float){writer.size(k)})"
    with writer.block(f"if ({total} != 0 && !({least} <= {total} && {total} <= FLT_MAX))"):
        for row in sums:
            writer.line(f"{' = '.join(row)} = 0;")
        yield
