"""The arithmetic of the register-tiled GEMM: how one step along K is added to a sum."""


class InnerProduct:
    """A plain multiply-add. A packed dot product overrides it, and takes a step as two 32-bit words."""

    label = "register tiles"
    """For profiles."""
    preamble = ""
    """What the kernel's source needs before it."""

    def multiply_add(self, total: str, a: str, b: str) -> str:
        """The C expression for the new sum. All three are scalars of the matmul's type."""
        return f"{total} + {a} * {b}"
