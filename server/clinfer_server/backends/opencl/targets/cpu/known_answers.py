"""Known-answer tests of the CPU target. Each is one program, since compiling is nearly all that they cost."""

from dataclasses import replace

import numpy as np

from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise
from clinfer_server.backends.protocol import CompileOptions


def cpu_tests(target: CpuTarget) -> list[KnownAnswerTest]:
    features = target.hardware.features
    has_bfloat16 = "bfloat16" in features
    threaded = KnownAnswerTest(
        "a float matmul and a softmax on the driver's threads",
        replace(target, options=CompileOptions("fp16", tile_fusion=False), is_large=True),
        noise(1024, 128),
        [KnownAnswerLayer("MatMul", (noise(128, 128) / 4,)), KnownAnswerLayer("Softmax")],
        tolerance=3e-2 if has_bfloat16 else 1e-4,
        instructions=["DOT_BFLOAT16"] if has_bfloat16 else [],
        is_persistent=True,
    )
    inline = KnownAnswerTest(
        "an int8 matmul in the calling thread",
        target,
        (noise(4, 64) * 127 + 128).astype(np.uint8),
        [KnownAnswerLayer("MatMulInteger", ((noise(64, 32) * 127).astype(np.int8),))],
        tolerance=0,
        instructions=["DOT_INT8" if "vnni" in features else "DOT_PAIRS"] if "avx2" in features else [],
        is_inline=True,
    )
    return [threaded, inline]
