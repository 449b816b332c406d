"""Sums of products in half precision, as both matmul kernels make them.

A short run of products is summed in half, and then added to a float32 sum. So the error does not grow with
K. A work-item whose sums leave the range of half sums them again, in float32.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from clinfer_server.backends.opencl.compiler.codegen.writer import UINT32, Writer, c_type
from clinfer_server.backends.opencl.compiler.ir.index import Size

PREAMBLE = """\
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#ifdef cl_khr_fp16
#define AS_PAIR(word) as_half2(word)
#else
#define AS_PAIR(word) ((union { uint bits; half2 pair; }){word}).pair
#endif
#ifdef cl_intel_subgroups
#define HALF_MAD(a, b, c) fma(a, b, c)
#else
#define HALF_MAD(a, b, c) (a * b + c)
#endif
"""
"""NVIDIA's compiler has no built-in functions for half. Mesa's keep a union in memory, and Intel's fuses no
operators on half."""
RUN_LENGTH = 16
"""In a register tile. Twice as long a run nearly doubles the error of a compact network."""


def as_pairs(writer: Writer, bits: str, count: int) -> list[str]:
    """Reinterpret a value of so many 32-bit words as that many `half2`."""
    words_type = c_type(UINT32, count)
    words = writer.let(f"const {words_type}", f"as_{words_type}({bits})")
    return [writer.let("const half2", f"AS_PAIR({words}{f'.s{i}' * (count > 1)})", "h") for i in range(count)]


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
