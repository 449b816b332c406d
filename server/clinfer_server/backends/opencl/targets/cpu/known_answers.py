"""Known-answer tests of the CPU target. Each is one program, since compiling is nearly all that they cost."""

from dataclasses import replace

from clinfer_server.backends.opencl.compiler.lowering.packed_dot import BFLOAT16, UNSIGNED_BY_SIGNED
from clinfer_server.backends.opencl.targets.cpu.features import dot_instructions
from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget
from clinfer_server.backends.opencl.targets.int8_known_answers import int8_test
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise
from clinfer_server.backends.protocol import CompileOptions


def cpu_tests(target: CpuTarget) -> list[KnownAnswerTest]:
    macros = {dot: [f"DOT_{name}"] for dot, name in dot_instructions(target.hardware.features).items()}
    threaded = KnownAnswerTest(
        "a float matmul and a softmax on the driver's threads",
        replace(target, options=CompileOptions("fp16", tile_fusion=False), is_large=True),
        noise(1024, 128),
        [KnownAnswerLayer("MatMul", (noise(128, 128) / 4,)), KnownAnswerLayer("Softmax")],
        tolerance=3e-2 if BFLOAT16 in macros else 1e-4,
        instructions=macros.get(BFLOAT16, []),
        is_persistent=True,
    )
    inline = (
        replace(int8_test(target, dot, macros.get(dot, [])), is_inline=True)
        for dot in target.dots.int8 or [UNSIGNED_BY_SIGNED]
    )
    return [threaded, *inline]
