"""The known-answer test of row reductions by subgroup operations."""

from clinfer_server.backends.opencl.targets.gpu.features import SUBGROUPS
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise


def subgroup_tests(target: GpuTarget) -> list[KnownAnswerTest]:
    """No size is a multiple of a subgroup's, and the rows fill several work-groups."""
    if SUBGROUPS not in target.hardware.features:
        return []
    x = noise(19, 3 * target.hardware.subgroup_size + 1) * 8
    instructions = ("sub_group_reduce_add", "sub_group_reduce_max")
    layers = [KnownAnswerLayer("Softmax")]
    return [KnownAnswerTest("a softmax by subgroups", target, x, layers, 1e-5, instructions=instructions)]
