"""Operators at the sizes where they change their method."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto

from tests.opencl.operators import test_sequences
from tests.opencl.operators.bundle import reference


def test_long_scans_colliding_scatters_and_large_pools(each_bundle):
    model = each_bundle
    model.add("CumSum", model.input((4200,), "int64", (-(2**40), 2**40)), 0, exclusive=1)
    model.add("CumSum", model.input((2, "n", 19)), 1, reverse=1)
    x, indices, updates = model.input((7, 2)), model.input(("n", 2), "int64", (-7, 7)), model.input(("n", 2))
    for reduction in ("none", "add", "min"):
        model.add("ScatterElements", x, indices, updates, reduction=reduction)
    model.add(
        "ScatterND",
        model.input((5, 21)),
        model.input((3, 23, 1), "int64", (-5, 5)),
        model.input((3, 23, 21)),
        reduction="add",
    )
    model.add("MaxPool", model.input((1, 2, 12, 9)), kernel_shape=[11, 13], pads=[5, 6, 5, 6])
    model.check({"n": 301}, {"n": 140})


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_a_simulated_gpu_finds_no_race_in_those_or_in_recurrences(tmp_path):
    # Its optimiser hoists loads above their conditions, and would then report those.
    checks = ["--data-races", "--build-options", "-cl-opt-disable"]
    tests = [
        f"{__file__}::{test_long_scans_colliding_scatters_and_large_pools.__name__}[portable]",
        f"{test_sequences.__file__}::{test_sequences.test_recurrences_with_every_option.__name__}",
    ]
    command = ["oclgrind", *checks, sys.executable, "-m", "pytest", "-s", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(
        command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert (done.returncode, "Kernel:" in done.stderr) == (0, False), done.stdout + done.stderr


def test_a_range_of_floats_keeps_a_size_open(bundle):
    model = bundle()
    length = model.graph.op("Cast", model.graph.op("Size", model.input(("n",))), to=TensorProto.FLOAT)
    model.add("Range", np.float32(1), length, np.float32(2))
    model.check({"n": 9}, {"n": 14})


def test_the_root_of_minus_infinity_is_as_in_c(bundle):
    model = bundle()
    model.add("Pow", model.input((3,), then=lambda _: np.float32([-np.inf, -1, 4])), 0.5)
    np.testing.assert_array_equal(*model.load().run(model.feeds()).values(), [np.inf, np.nan, 2])


def test_top_k_of_any_type_and_order(bundle):
    model = bundle()
    model.add("TopK", model.input((3, 300), then=np.sort), [17], outputs=2)
    model.add("TopK", model.input((2, 150), "int32", (-9, 9)), [150], outputs=2, largest=0)
    model.add("TopK", model.input((5, 70), "uint8", (0, 256)), [1], outputs=2)
    model.add("TopK", model.input((90, 3), "float64"), [40], outputs=2, axis=0)
    model.add("TopK", model.input((300,), "int64", (-(2**63), 2 - 2**63)), [200], outputs=2)
    row = np.full(300, -np.inf, np.float32)
    row[[3, 70, 150, 151, 299]] = [-0.0, np.nan, 0.0, np.inf, np.nan]
    model.add("TopK", model.input((300,), then=lambda _: row), [7], outputs=2)
    feeds = model.feeds()
    found = list(model.load().run(feeds).values())
    assert found[-1].tolist() == [70, 299, 151, 3, 150, 0, 1]
    orders = [(-1, -1), (1, -1), (-1, -1), (-1, 0), (-1, -1)]
    for x, values, indices, (sign, axis) in zip(
        feeds.values(), found[::2], found[1::2], orders, strict=False
    ):
        order = np.argsort(sign * x.astype(object), axis, kind="stable")
        np.testing.assert_array_equal(indices, order.take(range(indices.shape[axis]), axis))
        np.testing.assert_array_equal(values, np.take_along_axis(x, indices, axis))


def test_transposed_strided_and_repeated_accesses(bundle):
    model = bundle()
    x, pixels = model.input((2, 19, 37)), model.input((5, 23, 3), "uint8", (0, 256))
    model.add("Transpose", x, perm=[0, 2, 1])
    model.add("Transpose", model.add("Less", model.input((9, 21)), 0.5))
    model.add("Transpose", model.input((6, 7), "float16"))
    model.add("Transpose", model.add("Transpose", pixels, perm=[2, 0, 1]), perm=[2, 1, 0])
    model.add("Transpose", model.input((3, 41), "int64", (-99, 99)))
    model.add("Slice", model.input((2, 83)), [-2], [-99], [1], [-5])
    model.add("Tile", model.input((3, 7)), [2, 5])
    for mode in ("reflect", "wrap", "constant"):
        model.add("Pad", model.input((2, 53)), [0, 3, 0, 20], mode=mode)
    model.add("Softmax", model.input((37, 3)))
    model.check()


def test_windows_along_planes_and_axis_by_axis(bundle):
    model = bundle()
    x, free = model.input((2, 6, 15, 37)), model.input((1, 3, "h", "w"))
    model.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1)
    model.add("MaxPool", x, kernel_shape=[11, 13], pads=[5, 6, 5, 6])
    model.add("AveragePool", free, kernel_shape=[9, 9], strides=[1, 2], pads=[4] * 4)
    model.add("Conv", x, model.weights(12, 1, 3, 5), group=6, strides=[1, 3], pads=[1, 2, 0, 2])
    model.add("Conv", x, model.weights(4, 3, 2, 3), group=2, dilations=[3, 2])
    model.add("Conv", free, model.weights(2, 3, 3, 3), pads=[1] * 4)
    model.add("Conv", model.input((1, 2, 90)), model.weights(2, 1, 61), group=2, pads=[30, 30])
    model.add(
        "ConvTranspose",
        free,
        model.weights(3, 2, 5, 4),
        strides=[3, 2],
        pads=[2, 1, 0, 1],
        output_padding=[2, 0],
    )
    model.check({"h": 20, "w": 45}, {"h": 23, "w": 33})


def test_thin_matmuls_partial_packed_dots_and_long_transforms(bundle):
    model = bundle()
    model.add("MatMul", model.input((2, 33)), model.input((33, 101)))
    model.add("Gemm", model.input((2, 150)), model.input((37, 150)), transB=1)
    for dtype, low in (("uint8", 0), ("int8", -128)):
        x = model.input((1, 9, 6, 7), dtype, (low, low + 256))
        zero, weights = np.array(low + 99, dtype), model.values((20, 9, 3, 3), dtype, (low, low + 256))
        model.add("ConvInteger", x, weights, zero, zero, pads=[1] * 4)
        model.add("MatMulInteger", x, model.values((7, 19), dtype, (low, low + 256)), zero, zero)
    model.add("DFT", model.input((2, 600, 1)), 630, 1, onesided=1)
    model.add("DFT", model.input((1, 700, 3, 2)), 644, 1, inverse=1)
    model.check(oracle=reference)
