"""NVIDIA kernels assembled without a GPU: clang makes PTX, the target edits it, and ptxas assembles it."""

import os
import re
import subprocess
from importlib.metadata import distribution

import numpy as np
import pytest

from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.targets.nvidia.tilings import (
    MmaTiling,
    WarpSpecialisedTiling,
    WgmmaTiling,
)
from tests.opencl.block_models import BlockModel
from tests.opencl.harness import noise, prepare, with_target
from tests.opencl.targets.nvidia_cases import (
    HOPPER,
    MMA,
    attention,
    attention_inputs,
    bottleneck,
    prefer_tilings,
    small_layers,
)
from tests.opencl.targets.test_attention_spellings import SPELLINGS

TARGETS = {"sm_80": MMA, "sm_90": HOPPER}
"""By the oldest architecture that gets each."""


class CompileError(Exception):
    pass


def output_of(command, given):
    done = subprocess.run(command, input=given, capture_output=True, timeout=120)
    if done.returncode:
        raise CompileError(done.stderr.decode())
    return done.stdout


def to_ptx(clang, source, architecture):
    """clang passes inline PTX through unread, so an old one serves for a new GPU once the header says so."""
    options = "-x cl -cl-std=CL1.2 -w -target nvptx64-nvidia-cuda -march=sm_80 -O1 -S -o - -"
    ptx = output_of([clang, *options.split()], source.encode())
    return re.sub(rb"\.version .*\n\.target sm_80", f".version 8.0\n.target {architecture}".encode(), ptx)


def assemble(ptx):
    """Nothing is linked, since OpenCL's built-in functions are the driver's."""
    architecture = re.search(rb"\.target (\w+)", ptx)[1].decode()
    ptxas = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    output_of([ptxas, "--compile-only", f"--gpu-name={architecture}", "--output-file", os.devnull, "-"], ptx)


@pytest.fixture
def assembled(clang, portable, monkeypatch):
    """Builds a model with ptxas in the driver's place, and gives each program's PTX without its comments."""

    def build_model(architecture, model, feeds, *, exact=True, precision="fp32"):
        programs = []

        def build(sources, progress=None, edit=None):
            for source in dict.fromkeys(sources):
                ptx = to_ptx(clang, source, architecture)
                assemble(ptx := edit(source, ptx) if edit else ptx)
                programs.append(re.sub("//.*", "", ptx.decode()))
            return [None] * len(sources)

        monkeypatch.setattr(portable.context, "build", build)
        with prepare(with_target(portable, TARGETS[architecture]), model, precision=precision) as executable:
            scheduled = executable.schedule([feeds[name] for name in executable.graph.inputs], exact=exact)
            executable.build(scheduled, [generate(spec) for spec in scheduled.specs])
        return programs

    return build_model


@pytest.mark.parametrize(("precision", "operand", "exact"), [("fp32", "tf32", True), ("fp16", "f16", False)])
@pytest.mark.parametrize(
    ("architecture", "tiling", "instruction"),
    [
        ("sm_80", MmaTiling, "mma.sync"),
        ("sm_90", MmaTiling, "mma.sync"),
        ("sm_90", WgmmaTiling, "wgmma.mma_async"),
        ("sm_90", WarpSpecialisedTiling, "wgmma.mma_async"),
    ],
)
def test_matmuls(assembled, monkeypatch, architecture, tiling, instruction, precision, operand, exact):
    prefer_tilings(monkeypatch, tiling)
    ptx = "".join(assembled(architecture, *bottleneck(), exact=exact, precision=precision))
    assert re.search(rf"{instruction}\S*\.{operand}\b", ptx)
    assert ("mbarrier" in ptx) == (tiling is WarpSpecialisedTiling)


@pytest.mark.parametrize(
    ("architecture", "precision", "queries", "instruction"),
    [
        ("sm_80", "fp32", 1500, "mma.sync"),
        ("sm_80", "fp16", 50, "mma.sync"),
        ("sm_90", "fp32", 50, "mma.sync"),
        ("sm_90", "fp16", 1500, "wgmma.mma_async"),
    ],
)
def test_attention(assembled, architecture, precision, queries, instruction):
    model, feeds = attention(64, zeroes_nan=True), attention_inputs(64, queries, 77)
    (ptx,) = assembled(architecture, model, feeds, precision=precision)
    assert instruction in ptx


@pytest.mark.parametrize(
    ("spelling", "precision"), [("onnx", "fp32"), ("group query", "fp16"), ("eager", "fp32")]
)
def test_attention_in_a_float16_file(assembled, spelling, precision):
    programs = assembled("sm_90", *SPELLINGS[spelling](np.float16), precision=precision)
    assert any("mma" in ptx and "ex2" in ptx for ptx in programs)


@pytest.mark.parametrize(("precision", "rows"), [("fp32", 1), ("fp32", 300), ("fp16", 300)])
def test_block_weights(assembled, precision, rows):
    model = BlockModel()
    model.matmul(512, 256, zeros="packed")
    ptx = "".join(assembled("sm_90", model.to_onnx(), model.feeds(rows), exact=False, precision=precision))
    assert ("mma" in ptx) == (rows > 1)


@pytest.mark.parametrize("exact", [True, False])
def test_the_persistent_kernel(assembled, exact):
    programs = assembled("sm_90", small_layers(2, "batch"), {"x": noise(1, 32, 2, 2)}, exact=exact)
    assert any("ld.acquire.gpu" in ptx and "mma" in ptx for ptx in programs)


@pytest.mark.parametrize(
    ("instruction", "complaint"),
    [("wgmma.fence.sync.aligned;", "not supported on .target 'sm_80'"), ("bar.sink 0;", "Unknown modifier")],
)
def test_a_bad_instruction_is_refused(clang, instruction, complaint):
    ptx = to_ptx(clang, f'kernel void bad() {{ __asm__ volatile("{instruction}"); }}', "sm_80")
    with pytest.raises(CompileError, match=complaint):
        assemble(ptx)
