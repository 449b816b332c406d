"""Kernels that only a GPU gets. A CPU device runs the portable ones."""

import numpy as np
import pytest

import clinfer
from tests.opencl.harness import assert_close, noise, prepare, reference, run


def methods(executable, x):
    return [workload.method for workload in executable.describe([x]).workloads]


@pytest.mark.parametrize(("taps", "padding"), [(7, 3), (6, 0)])
def test_a_stem_convolution_in_half_precision(gpu, taps, padding):
    graph = clinfer.Graph()
    x = graph.input("x", ("batch", 3, "height", "width"))
    graph.output("y", graph.conv(x, noise(10, 3, taps, taps), noise(10), stride=2, padding=padding))
    expected = reference(graph.to_onnx())
    with prepare(gpu, graph.to_onnx(), precision="fp16") as executable:
        for x in (noise(2, 3, 20, 15), noise(1, 3, 9, 24)):
            assert_close(run(executable, {"x": x}), expected({"x": x}), 2e-3)
            assert methods(executable, x)[0] == "pack"


@pytest.mark.parametrize(("taps", "stride", "channels"), [(7, 1, 24), (5, 2, 22)])
def test_a_large_depthwise_window_is_a_loop_over_rows(gpu, taps, stride, channels):
    x = noise(gpu.target.hardware.compute_units, channels, 27, 37)
    graph = clinfer.Graph()
    weights = noise(channels, 1, taps, taps)
    y = graph.conv(graph.input("x", x.shape), weights, stride=stride, padding=taps // 2, groups=channels)
    graph.output("y", graph.relu(y))
    with prepare(gpu, graph.to_onnx()) as executable:
        assert executable.schedule([x], exact=True).specs[0].sketch.accumulations
        assert_close(run(executable, {"x": x}), reference(graph.to_onnx())({"x": x}))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-6), ("fp16", 1e-3)])
def test_activations_are_close_everywhere_and_keep_nan(gpu, precision, tolerance):
    x = np.float32([*np.linspace(-12, 12, 2001), -1e30, -300, -1e-6, 1e-6, 300, 1e30, np.nan])
    graph = clinfer.Graph()
    given = graph.input("x", x.shape)
    graph.output("sigmoid", graph.op("Sigmoid", given))
    graph.output("gelu", graph.op("Gelu", given))
    graph.output("tanh_gelu", graph.op("Gelu", given, approximate="tanh"))
    graph.output("spelled_out", given * (graph.op("Erf", given / 2**0.5) + 1) * 0.5)
    expected = reference(graph.to_onnx())({"x": x})
    with prepare(gpu, graph.to_onnx(), precision=precision) as executable:
        for name, found in run(executable, {"x": x}).items():
            np.testing.assert_allclose(found, expected[name], tolerance, tolerance / 2, err_msg=name)


@pytest.mark.parametrize(("width", "method"), [(2, "window"), (8, "window"), (12, "direct")])
def test_the_groups_of_a_convolution_stay_apart(gpu, width, method):
    x, graph = noise(5, 24, 21, 23), clinfer.Graph()
    x[2, 0, 5, 5] = np.inf
    weights = noise(24, width, 3, 3)
    graph.output("y", graph.conv(graph.input("x", x.shape), weights, padding=1, groups=24 // width))
    with prepare(gpu, graph.to_onnx()) as executable:
        assert methods(executable, x)[0].startswith(method)
        assert_close(run(executable, {"x": x}), reference(graph.to_onnx())({"x": x}))


@pytest.mark.parametrize("as_rows", [True, False])
def test_a_tile_that_hangs_over_a_table_finds_no_bad_index(gpu, as_rows):
    graph = clinfer.Graph(opset=21)
    x = graph.input("x", ("length", 32))
    length = graph.op("Gather", graph.op("Shape", x), np.int64(0))
    positions = graph.op("Gather", noise(40, 32), graph.op("Range", np.int64(0), length, np.int64(1)))
    graph.output("y", positions @ noise(32, 32) + x if as_rows else x @ graph.op("Transpose", positions))
    with prepare(gpu, graph.to_onnx()) as executable:
        for feeds in ({"x": noise(37, 32)}, {"x": noise(40, 32)}):
            assert_close(run(executable, feeds), reference(graph.to_onnx())(feeds))
        with pytest.raises(clinfer.errors.InvalidArgumentError, match="out of range"):
            run(executable, {"x": noise(41, 32)})
