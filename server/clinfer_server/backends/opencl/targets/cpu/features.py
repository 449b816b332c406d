"""A CPU's optional features: finding them, and the packed dot products that each gives."""

from collections.abc import Mapping, Set
from pathlib import Path

from clinfer_server.backends.opencl.compiler.ir.tensor import PackedDot
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import (
    BFLOAT16,
    SIGNED,
    UNSIGNED,
    UNSIGNED_BY_SIGNED,
)

_FLAGS = {
    4: {"neon": "asimd", "dotprod": "asimddp", "i8mm": "i8mm", "bfdot": "bf16"},
    8: {"avx2": "avx2", "vnni": "avx_vnni"},
    16: {"avx2": "avx2", "vnni": "avx512_vnni", "bfloat16": "avx512_bf16"},
}
"""By the floats in a vector: each feature, and Linux's name for it."""

EMULATED = "PAIRS"
_INSTRUCTIONS = {
    "avx2": {UNSIGNED_BY_SIGNED: EMULATED},
    "vnni": {UNSIGNED_BY_SIGNED: "INT8"},
    "bfloat16": {BFLOAT16: "BFLOAT16"},
    "dotprod": {SIGNED: "SDOT", UNSIGNED: "UDOT"},
    "i8mm": {UNSIGNED_BY_SIGNED: "SUDOT"},
    "bfdot": {BFLOAT16: "BFDOT"},
}
"""A later feature's instruction replaces an earlier one's."""


def processor_features(vector_width: int, cpuinfo: Path = Path("/proc/cpuinfo")) -> frozenset[str]:
    """OpenCL says nothing of a CPU's instructions, and a CPU device is this machine's processor."""
    with cpuinfo.open() as lines:
        flags = next((set(line.split()) for line in lines if line.startswith(("flags", "Features"))), set())
    return frozenset(feature for feature, flag in _FLAGS.get(vector_width, {}).items() if flag in flags)


def dot_instructions(features: Set[str]) -> Mapping[PackedDot, str]:
    """The name of each packed dot product that the features give. Its macro is DOT_name_width."""
    tables = (table for feature, table in _INSTRUCTIONS.items() if feature in features)
    return {dot: name for table in tables for dot, name in table.items()}
