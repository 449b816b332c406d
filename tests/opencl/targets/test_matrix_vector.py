"""Matmuls of a few rows by large weights, as in a decoder's step, with the same kernels as for many rows."""

import re

import numpy as np
import pytest

from clinfer_server.backends.opencl.compiler.codegen import generate
from tests.opencl.block_models import BFLOAT16, BlockModel
from tests.opencl.harness import as_device, assert_close, prepare, reference, run, with_target
from tests.opencl.targets.gpu_cases import methods


def layers():
    model = BlockModel()
    x, heads = model.input("rows", 264), model.input(4, "rows", 66)
    model.output("Relu", model.node("Gemm", x, model.scales(251, 264), model.scales(251), transB=1))
    joined = model.node("Reshape", model.node("Transpose", heads, perm=[1, 0, 2]), np.array([-1, 264]))
    model.output("MatMul", joined, model.scales(264, 256))
    model.output(
        "MatMul", model.input("rows", 257), model.node("Cast", model.scales(257, 256, dtype=np.float16), to=1)
    )
    model.output(
        "MatMulInteger",
        model.input("rows", 1024, dtype=np.uint8, values=(0, 128)),
        model.codes(np.int8, 1024, 64),
    )
    return model


@pytest.mark.parametrize("row_counts", [(1, 2, 3, 20), (40, 1, 14)])
def test_any_rows_are_right_whatever_the_example(backend, row_counts):
    model = layers()
    expected = reference(model.to_onnx())
    with prepare(backend, model.to_onnx()) as executable:
        for rows in row_counts:
            feeds = model.feeds(rows)
            assert_close(run(executable, feeds), expected(feeds), 1e-5)


def with_blocks():
    model = BlockModel()
    model.matmul(1000, 70, 16, zeros="packed", bias=True)
    model.matmul(512, 128, 64, bits=2)
    model.output(
        "MatMul", model.input("rows", 260), model.node("Cast", model.scales(260, 256, dtype=BFLOAT16), to=1)
    )
    return model


@pytest.mark.parametrize("limits", [{}, {"max_group_size": 24, "local_memory": 600}, {"local_memory": 0}])
def test_a_gpu_of_any_size_has_the_kernel(portable, limits):
    model = with_blocks()
    with prepare(with_target(portable, **limits), model.to_onnx()) as executable:
        assert all("matrix-vector" in each for each in methods(executable, model.feeds(2)))
        for feeds in map(model.feeds, (2, 5)):
            assert_close(run(executable, feeds), reference(model.to_onnx())(feeds), 1e-5)


def test_weights_in_a_phone_gpus_panels(portable):
    model = with_blocks()
    with prepare(as_device(portable, "mali-g610"), model.to_onnx(), precision="fp16") as executable:
        for feeds in map(model.feeds, (1, 3)):
            assert_close(run(executable, feeds), reference(model.to_onnx())(feeds), 2e-3)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_switch(backend, is_enabled):
    """A CPU's kernel chooses by the rows of each request."""
    model = with_blocks()
    with prepare(backend, model.to_onnx(), matrix_vector=is_enabled) as executable:
        specs = executable.schedule(list(model.feeds(1).values()), exact=False).specs
    for kernel in map(generate, specs):
        is_taken = re.search(r"if \(rows\d+ <= ", kernel.body) or "matrix-vector" in kernel.grid.method
        assert bool(is_taken) == is_enabled
