"""Known-answer tests of a GPU's packed dot products."""

from clinfer_server.backends.opencl.targets.gpu.packed_dots import spellings
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.int8_known_answers import int8_test
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerTest


def packed_dot_tests(target: GpuTarget) -> list[KnownAnswerTest]:
    """One for each built-in function that the target uses."""
    used = spellings(target.hardware.features)
    return [int8_test(target, dot, [spelling.function]) for dot, spelling in used.items()]
