"""The online softmax (Milakov and Gimelshein, 2018), which lets attention take its keys block by block."""

from collections.abc import Callable
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.codegen.writer import Writer


class RowState(NamedTuple):
    """The online softmax of one query: its greatest score so far, and sums relative to that."""

    maximum: str
    total: str
    outputs: list[str]

    def rescale(self, writer: Writer, score: str, exp: Callable[[str, str], str]) -> str:
        """Rescale the sums to a new maximum, and return what to subtract from scores.

        `exp(a, b)` is the exponential of `a - b`. `fmax` ignores a NaN, but its probability is NaN, and so
        then is the row's total.
        """
        maximum = writer.let("const float", f"fmax({self.maximum}, {score})")
        base = writer.let("const float", f"{maximum} == -INFINITY ? 0 : {maximum}")
        scale = writer.let("const float", exp(self.maximum, base))
        scaled = (f"{name} *= {scale};" for name in (self.total, *self.outputs))
        writer.line(" ".join([f"{self.maximum} = {maximum};", *scaled]))
        return base
