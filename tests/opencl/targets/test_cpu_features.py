"""Finding a CPU's features, and the kernels of Arm's, which clang can assemble on any machine."""

import re
import struct
import subprocess

import pytest

from clinfer_server.backends.opencl.compiler.target import Hardware
from clinfer_server.backends.opencl.execution.target_check import kernels_of
from clinfer_server.backends.opencl.targets.cpu.features import processor_features
from clinfer_server.backends.opencl.targets.cpu.known_answers import cpu_tests
from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget

ARM = frozenset({"neon", "dotprod", "i8mm", "bfdot"})


@pytest.mark.parametrize(
    ("line", "width", "features"),
    [
        ("Features\t: fp asimd crc32 cpuid", 4, {"neon"}),
        ("Features\t: fp asimd asimdhp asimddp", 4, {"neon", "dotprod"}),
        ("Features\t: fp asimd asimddp svebf16 i8mm bf16", 4, ARM),
        ("Features\t: half thumb vfp neon vfpv4", 4, set()),
        ("flags\t\t: sse2 avx2 avx512_bf16", 4, set()),
        ("flags\t\t: sse2 avx2 avx_vnni", 8, {"avx2", "vnni"}),
    ],
)
def test_features_are_those_that_linux_lists(tmp_path, line, width, features):
    (cpuinfo := tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{line}\n")
    assert processor_features(width, cpuinfo) == features


def test_each_arm_instruction_has_a_known_answer_test_that_uses_it():
    tests = cpu_tests(CpuTarget(Hardware(4, 4, 4096, 1 << 20, features=ARM)))
    assert [test.instructions for test in tests] == [["DOT_BFDOT"], ["DOT_SDOT"], ["DOT_UDOT"], ["DOT_SUDOT"]]
    for test in tests:
        source = "".join(kernel.body for kernel in kernels_of(test)[1])
        assert set(re.findall(r"(DOT_\w+)_4\(", source)) == set(test.instructions)


@pytest.mark.parametrize(
    ("name", "word"),
    [("SDOT", 0x4F81E040), ("UDOT", 0x6F81E040), ("SUDOT", 0x4F01F040), ("BFDOT", 0x4F41F040)],
)
def test_arm_instructions_assemble_for_any_processor(clang, name, word):
    """The words are an assembler's for `sdot v0.4s, v2.16b, v1.4b[0]` and the like, on the arguments."""
    (test, *_) = cpu_tests(CpuTarget(Hardware(4, 4, 4096, 1 << 20, features=ARM)))
    function = f"int4 f(int4 sum, float a, int4 b) {{ DOT_{name}_4(sum, as_int(a), b); return sum; }}"
    command = [clang, "--target=aarch64-linux-gnu", "-O2", "-w", "-c", "-o-", "-xcl", "-"]
    source = kernels_of(test)[1][0].preamble + function
    assert (
        struct.pack("<I", word) in subprocess.run(command, input=source.encode(), capture_output=True).stdout
    )
