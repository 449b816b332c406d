"""Matmuls of a few rows by large weights, as in a decoder's step, with the same kernels as for many rows."""

import numpy as np
import pytest

from tests.opencl.block_models import BlockModel
from tests.opencl.harness import assert_close, prepare, reference, run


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
