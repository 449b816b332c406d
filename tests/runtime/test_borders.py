"""Placement weighs what a part on OpenCL saves against what its borders with `cpu` cost."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clinfer_server.formats.reader import read_model
from clinfer_server.passes.borders import CPU_DEVICE, GPU, BorderModel
from clinfer_server.passes.partition import partition
from tests.onnx_text import parse

SCALE = "ai.onnx.ml.Scaler<scale = [0.5], offset = [0.0]>"
"""It has no OpenCL kernel."""


def model_of(text, **constants):
    model = parse(text, **constants)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def layers(rows, width, count=3, product="MatMul"):
    nodes = (f"[mm{i}] h{i} = {product}(x{i}, w); [scale{i}] x{i + 1} = {SCALE}(h{i})" for i in range(count))
    weights = np.random.default_rng(0).standard_normal((width, width), np.float32) / width**0.5
    body = " ".join(nodes)
    first, *inner, last = (f"float[{rows}, {width}] x{i}" for i in range(count + 1))
    inner += (f"float[{rows}, {width}] h{i}" for i in range(count))
    return model_of(
        f"g ({first}) => ({last}) <{', '.join(inner)}> {{ {body} }}", w=weights
    ).SerializeToString()


def backends_of(info):
    return [each.backend for each in info.placement if each.name != "CopyMemGeneric"]


def on_opencl(info):
    return {name for each in info.placement if each.backend == "opencl" for name in each.nodes}


def test_small_parts_between_two_on_cpu_go_there_too(runtime):
    network = runtime.load_network(layers(2, 8), name="borders")
    assert backends_of(network.info) == ["cpu"]
    assert "for a border with cpu" in network.info.fallbacks["mm1"]
    assert "no OpenCL kernel" in network.info.fallbacks["scale1"]
    assert runtime.validate_network(layers(2, 8)).fallbacks == network.info.fallbacks
    x = {"x0": np.arange(16, dtype=np.float32).reshape(2, 8)}
    alone = runtime.load_network(layers(2, 8), name="borders-cpu", backends=["cpu"])
    assert_allclose(network.run(x)["x3"], alone.run(x)["x3"])


def test_a_network_with_hints_is_placed_as_written(runtime):
    info = runtime.validate_network(layers(2, 8), hints={"mm1": "opencl"})
    assert {"mm0", "mm1", "mm2"} <= on_opencl(info)


def test_a_large_part_stays_and_a_small_one_goes(runtime):
    model = model_of(
        f"""g (float[N, 16, H, W] x) => (float[N, 1] y) {{
            [conv] a = Conv(x, w); b = ReduceMax(a); c = Reshape(b, shape); d = {SCALE}(c); e = {SCALE}(d)
            [last] y = Neg(e)
        }}""",
        w=np.ones((256, 16, 31, 31), np.float32),
        shape=np.int64([1, 1]),
    ).SerializeToString()
    info = runtime.validate_network(model)
    assert "conv" in on_opencl(info)
    assert "last" in info.fallbacks
    assert "conv" in runtime.validate_network(model, shapes=[{"x": (1, 16, 31, 31)}]).fallbacks


def test_a_small_network_that_waits_for_counts_goes_to_cpu(runtime):
    steps = (f"m{i} = Greater(x{i}, z); c{i} = Compress(x{i}, m{i}); x{i + 1} = Sin(c{i})" for i in range(3))
    model = model_of(f"g (float[N] x0) => (float[?] x3) {{ {'; '.join(steps)} }}", z=np.float32(0))
    small, large = (
        runtime.validate_network(model.SerializeToString(), shapes=[{"x0": (n,)}]) for n in (100, 1 << 24)
    )
    assert (set(backends_of(small)), set(backends_of(large))) == ({"cpu"}, {"opencl"})
    assert "after each count" in small.fallbacks["Compress"]


def test_cpu_gets_fused_nodes_as_the_file_has_them(runtime):
    model = layers(2, 8, product="com.microsoft.FusedMatMul<alpha = 2.0, transB = 1>")
    [workload] = runtime.load_network(model, name="borders").placement
    assert workload == runtime.validate_network(model, backends=["cpu"]).placement[0]
    assert workload.nodes == ("mm0", "scale0", "mm1", "scale1", "mm2", "scale2")


@pytest.mark.parametrize(
    ("device", "rows", "width", "moved"),
    [(GPU, 1, 2048, True), (GPU, 4000, 256, True), (GPU, 4000, 2048, False), (CPU_DEVICE, 4000, 2048, True)],
)
def test_a_part_must_pay_for_the_bytes_that_cross_too(device, rows, width, moved):
    graph = read_model(layers(rows, width))
    split = partition(
        graph, ["opencl", "cpu"], {}, lambda on, n: "no" if n.domain and on == "opencl" else None
    )
    assert ("mm1" in BorderModel(device, cores=2).unprofitable_parts(split.parts, graph)) == moved
