"""Depthwise, pooling and elementwise kernels that are fitted to a family's registers."""

import re

import numpy as np

import clinfer
from clinfer_server.backends.opencl.compiler.codegen import generate
from tests.opencl.harness import as_device, assert_close, noise, prepare, reference, run


def windows():
    g = clinfer.Graph(opset=21)
    x = g.input("x", (1, 14, "height", "width"))
    return g.to_onnx(
        {
            "depthwise": g.conv(x, noise(14, 1, 7, 7), stride=2, padding=3, groups=14),
            "max": g.op("MaxPool", x, kernel_shape=[3, 7], pads=[1, 3, 0, 2]),
            "mean": g.op("AveragePool", x, kernel_shape=[2, 5], pads=[1, 2, 1, 2], strides=[1, 2]),
            "column": g.op("MaxPool", x, kernel_shape=[25, 1], pads=[12, 0, 12, 0]),
        }
    )


def test_fitted_tiles_are_right_for_any_size(portable):
    with prepare(as_device(portable, "mali-g610"), windows()) as executable:
        for height, width in np.random.default_rng(0).integers(20, 27, (3, 2)):
            feeds = {"x": noise(1, 14, height, width)}
            assert_close(run(executable, feeds), reference(windows())(feeds))


def test_every_window_is_a_loop_and_fewer_registers_give_a_smaller_tile(portable):
    sums = {}
    for device in ("mali-g610", "intel-xe"):
        with prepare(as_device(portable, device), windows()) as executable:
            specs = executable.schedule([noise(1, 14, 16, 48)], exact=True).specs
        looped = [generate(spec) for spec in specs if spec.sketch.accumulations]
        assert [kernel.grid.method for kernel in looped] == ["window"] * 4
        sums[device] = sum(int(width or 1) for width in re.findall(r"float(\d?) total", looped[0].body))
    assert 1 < sums["mali-g610"] < sums["intel-xe"]


def test_a_long_elementwise_chain_takes_narrower_vectors(portable):
    g, feeds = clinfer.Graph(opset=21), {"x": noise(5, 16)}
    x = g.input("x", (5, 16))
    terms = [g.op("Tanh", x * noise(16, seed=seed)) for seed in range(6)]
    model = g.to_onnx({"y": sum(terms[1:], terms[0])})
    for device, widest in (("mali-g610", 2), ("intel-xe", 4)):
        with prepare(as_device(portable, device), model) as executable:
            (spec,) = executable.schedule([feeds["x"]], exact=True).specs
            assert set(re.findall(r"float(\d) t", generate(spec).body)) == {str(widest)}
            assert_close(run(executable, feeds), reference(model)(feeds))
