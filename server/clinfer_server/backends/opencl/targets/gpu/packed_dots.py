"""Packed 8-bit dot products on GPUs: how each feature spells them, and lowering a matmul to them."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.ir.tensor import PackedDot, Tensor, reads_only_weights
from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import (
    SIGNED,
    UNSIGNED,
    UNSIGNED_BY_SIGNED,
    PackedDots,
    pack_operands,
)
from clinfer_server.backends.opencl.compiler.lowering.packing import pack
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.gpu import features
from clinfer_server.backends.opencl.targets.gpu.register_tilings import panel_width


class Spelling(NamedTuple):
    """A built-in function for one packed dot product."""

    function: str
    arguments: str
    """In terms of the packs `a` and `b`, and of the `sum` if the function adds to one. All are `int`."""
    preamble: str = ""

    def added_to(self, total: str, a: str, b: str) -> str:
        call = f"(int){self.function}({self.arguments.format(a=a, b=b, sum=total)})"
        return call if "{sum}" in self.arguments else f"{total} + {call}"


def _enabling(extension: str) -> str:
    return f"#pragma OPENCL EXTENSION {extension} : enable\n"


def _khronos(signs: str, result: str) -> Spelling:
    """No sum is large enough to saturate, but Intel's GPU compiler does not fuse the plain form with an
    addition. Intel's CPU runtime has these functions, and declares them only in OpenCL C 3.0.
    """
    function = f"dot_acc_sat_4x8packed_{signs}_{result}"
    declaration = (
        "#ifndef __opencl_c_integer_dot_product_input_4x8bit_packed\n"
        f"{result} __attribute__((overloadable)) {function}(uint, uint, {result});\n"
        "#endif\n"
    )
    return Spelling(function, "{a}, {b}, {sum}", declaration)


_ARM = _enabling("cl_arm_integer_dot_product_int8")
_ARM_ACCUMULATE = _enabling("cl_arm_integer_dot_product_accumulate_int8")
_QCOM = _enabling("cl_qcom_dot_product8")

_SPELLINGS = {
    features.ARM_DOT: {
        SIGNED: Spelling("arm_dot", "as_char4({a}), as_char4({b})", _ARM),
        UNSIGNED: Spelling("arm_dot", "as_uchar4({a}), as_uchar4({b})", _ARM),
    },
    features.ARM_DOT_ACC: {
        SIGNED: Spelling("arm_dot_acc", "as_char4({a}), as_char4({b}), {sum}", _ARM_ACCUMULATE),
        UNSIGNED: Spelling("arm_dot_acc", "as_uchar4({a}), as_uchar4({b}), (uint){sum}", _ARM_ACCUMULATE),
    },
    features.QCOM_DOT: {
        UNSIGNED: Spelling("qcom_udot8_acc", "(uint){a}, (uint){b}, {sum}", _QCOM),
        UNSIGNED_BY_SIGNED: Spelling("qcom_dot8_acc", "(uint){b}, (uint){a}, {sum}", _QCOM),
    },
    features.AMD_DOT: {
        SIGNED: Spelling("__builtin_amdgcn_sdot4", "{a}, {b}, {sum}, false"),
        UNSIGNED: Spelling("__builtin_amdgcn_udot4", "{a}, {b}, {sum}, false"),
    },
    features.AMD_MIXED_DOT: {
        SIGNED: Spelling("__builtin_amdgcn_sudot4", "true, {a}, true, {b}, {sum}, false"),
        UNSIGNED: Spelling("__builtin_amdgcn_sudot4", "false, {a}, false, {b}, {sum}, false"),
        UNSIGNED_BY_SIGNED: Spelling("__builtin_amdgcn_sudot4", "false, {a}, true, {b}, {sum}, false"),
    },
    features.KHR_SIGNED_DOT: {SIGNED: _khronos("ss", "int")},
    features.KHR_MIXED_DOT: {UNSIGNED_BY_SIGNED: _khronos("us", "int")},
    features.KHR_UNSIGNED_DOT: {UNSIGNED: _khronos("uu", "uint")},
}
"""A later feature's spelling replaces an earlier one's. Of pairings that suit a matmul equally it gets the
first, and Adreno saturates an unsigned sum with a second instruction."""


def spellings(features: Set[str]) -> Mapping[PackedDot, Spelling]:
    tables = (table for feature, table in _SPELLINGS.items() if feature in features)
    return {dot: spelling for table in tables for dot, spelling in table.items()}


def dots_of(target: Target) -> PackedDots:
    dots = list(spellings(target.hardware.features)) if target.options.packed_dots else []
    return PackedDots(dots, needs_alignment=True, subtracts_zero=True)


def lower_packed_matmul(contraction: Contraction, target: Target) -> Tensor | None:
    """An unscaled contraction by packed dot products, if the target and the operands allow it."""
    if reads_only_weights(contraction.a) or not (packed := pack_operands(contraction, dots_of(target))):
        return None
    columns = contraction.columns
    panels = pack(packed.b, contraction.batch, columns, packed.k_axes, panel_width(columns))
    return packed._replace(b=panels).result(contraction)
