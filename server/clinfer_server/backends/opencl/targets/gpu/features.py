"""The optional features of GPUs: the names in their `Hardware.features`, and which devices offer each.

A target keeps a feature only if its known-answer tests pass with it on the device.
"""

import re

from clinfer_server.backends.opencl.device.facts import DeviceFacts

FLOAT16 = "float16"
"""Arithmetic on `half`. Every device can load and store it."""
SUBGROUPS = "subgroups"
"""A subgroup's reductions and broadcast. The driver chooses its size, for each kernel."""
INTEL_SUBGROUPS = "intel_subgroups"
"""Subgroups of a size that the kernel requires."""
KHR_SIGNED_DOT, KHR_UNSIGNED_DOT, KHR_MIXED_DOT = "khr_signed_dot", "khr_unsigned_dot", "khr_mixed_dot"
"""Only where the driver says that it is accelerated: an emulated one is slower than four multiply-adds."""
ARM_DOT, ARM_DOT_ACC = "arm_dot", "arm_dot_acc"
UNLISTED_INT64 = "unlisted_int64"
"""64-bit integers on an embedded device that does not list them. Mesa's compiler emulates them."""
QCOM_DOT = "qcom_dot"
AMD_DOT = "amd_dot"
"""Clang's `__builtin_amdgcn_sdot4`, which RDNA 3 replaced by `AMD_MIXED_DOT`."""
AMD_MIXED_DOT = "amd_mixed_dot"
"""Clang's `__builtin_amdgcn_sudot4`."""


def features_of(facts: DeviceFacts) -> frozenset[str]:
    has = facts.extensions.__contains__
    amd_processor = facts.name.partition(":")[0]  # as ROCm names it: gfx90a:sramecc+:xnack-
    is_intels_driver = facts.vendor.startswith("Intel") and has("cl_intel_subgroups")
    offered = {
        # NVIDIA's compiler takes `half`, although its driver does not list the extension.
        FLOAT16: has("cl_khr_fp16") or facts.compute_capability >= 7,
        SUBGROUPS: has("cl_khr_subgroups") or has("__opencl_c_subgroups") or has("cl_intel_subgroups"),
        # PoCL lists these too, but its broadcast is a barrier, which goes wrong inside the tiles' branch.
        INTEL_SUBGROUPS: has("cl_intel_required_subgroup_size") and is_intels_driver,
        UNLISTED_INT64: not facts.has_int64,
        KHR_SIGNED_DOT: "signed" in facts.accelerated_dots,
        KHR_UNSIGNED_DOT: "unsigned" in facts.accelerated_dots,
        KHR_MIXED_DOT: "mixed" in facts.accelerated_dots,
        ARM_DOT: has("cl_arm_integer_dot_product_int8"),
        ARM_DOT_ACC: has("cl_arm_integer_dot_product_accumulate_int8"),
        QCOM_DOT: has("cl_qcom_dot_product8"),
        AMD_DOT: re.fullmatch(r"gfx(90[68a]|9[45].|101[12]|103.)", amd_processor),
        AMD_MIXED_DOT: re.fullmatch(r"gfx1[12]..", amd_processor),
    }
    return frozenset(feature for feature, is_offered in offered.items() if is_offered)
