"""ONNX's operators in terms of the IR, one family to a module. Importing a module fills the table."""

from clinfer_server.backends.opencl.operators import (
    control,
    convolution,
    elementwise,
    gather,
    matrices,
    normalisation,
    pooling,
    reductions,
    shapes,
)
from clinfer_server.backends.opencl.operators.table import OPERATORS

__all__ = [
    "OPERATORS",
    "control",
    "convolution",
    "elementwise",
    "gather",
    "matrices",
    "normalisation",
    "pooling",
    "reductions",
    "shapes",
]
