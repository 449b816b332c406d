"""Sketches, and what the compiler fuses through them."""

import mmap

import numpy as np
import pytest

import clinfer
from clinfer_server import Sketch
from clinfer_server.formats import read_model
from tests.opencl.harness import assert_close, is_cpu, noise, reference

FEEDS = {"x": noise(1, 12, 12, 384), "w": noise(16, 1, 1, 384), "side": noise(1, 12, 12, 16)}
CONVOLVED = FEEDS["x"].astype(np.float64) @ FEEDS["w"].reshape(16, 384).T
EXPECTED = {"y": np.float32(CONVOLVED), "z": np.float32(np.maximum(CONVOLVED + FEEDS["side"], 0))}


def sketched():
    """A 1x1 convolution with weights given at run time, then an addition and a ReLU."""
    graph = clinfer.Graph()
    x, w, side = (graph.input(name, array.shape) for name, array in FEEDS.items())
    sketch = Sketch(graph)
    y = sketch.add(graph.conv(x, w, layout="NHWC", name="conv"))
    total = sketch.add(graph.add(y, side, name="add"))
    return graph, sketch, {"y": y, "z": sketch.add(graph.relu(total, name="relu"))}


@pytest.fixture
def kernel():
    _, sketch, outputs = sketched()
    with sketch.configure(outputs) as configured:
        yield configured


def test_elementwise_operators_join_a_convolution(kernel):
    assert_close(kernel.run(FEEDS), EXPECTED)
    assert kernel.workloads[-1].name == "Convolution2dWorkload"
    assert {"conv", "add", "relu"} <= set(kernel.workloads[-1].nodes)
    assert len(kernel.workloads) == 1 + len(kernel.auxiliary)


def test_a_second_convolution_is_refused_and_the_compiler_starts_another_kernel(runtime):
    graph, sketch, outputs = sketched()
    second = graph.conv(outputs["z"], noise(16, 1, 1, 16), layout="NHWC", name="second")
    assert "one anchor" in sketch.check(second)
    with pytest.raises(clinfer.errors.UnsupportedError, match="one anchor"):
        sketch.add(second)
    assert "whole rows" in sketch.check(graph.softmax(outputs["z"]))
    accepted = graph.tanh(outputs["z"])
    assert sketch.check(accepted) is None
    with pytest.raises(clinfer.errors.InvalidArgumentError, match="not in the sketch"):
        sketch.configure({"asking added nothing": accepted})
    with sketch.configure(outputs) as kernel:
        assert_close(kernel.run(FEEDS), EXPECTED)
    graph.output("out", second)
    groups = [set(each.nodes) for each in runtime.validate_network(graph).placement]
    assert [{"conv", "add", "relu", "second"} & nodes for nodes in groups[-2:]] == [
        {"conv", "add", "relu"},
        {"second"},
    ]


def test_auxiliary_memory_can_be_imported(kernel, native):
    if not is_cpu(native):
        pytest.skip("only a CPU's kernel packs weights that come at run time")
    (packed,) = kernel.auxiliary
    assert packed.size >= FEEDS["w"].nbytes
    assert packed.alignment == native.device.alignment
    memory = np.frombuffer(mmap.mmap(-1, packed.size + 64), np.float32)
    for wrong, cause in ((memory[:16], "needs"), (memory[1:], "aligned")):
        with pytest.raises(clinfer.errors.InvalidArgumentError, match=cause):
            kernel.import_auxiliary(packed.name, wrong)
    kernel.import_auxiliary(packed.name, memory[:-16])
    assert_close(kernel.run(FEEDS), EXPECTED)
    assert np.array_equal(np.sort(memory[memory != 0]), np.sort(FEEDS["w"], axis=None))
    assert not memory[-16:].any()


def test_a_kernel_checks_its_inputs(kernel):
    with pytest.raises(clinfer.errors.InvalidArgumentError, match=r"expected shape \[16, 1, 1, 384\]"):
        kernel.run(FEEDS | {"w": noise(3)})
    with pytest.raises(clinfer.errors.InvalidArgumentError, match="missing"):
        kernel.run({"x": FEEDS["x"]})


def test_a_sketch_says_why_it_refuses():
    graph = clinfer.Graph()
    sketch = Sketch(graph)
    assert "open size" in sketch.check(graph.relu(graph.input("open", ("n", 4))))
    x = graph.input("x", (4, 4))
    assert "no OpenCL kernel" in sketch.check(graph.op("Det", x))
    assert "decide a shape" in sketch.check(graph.op("NonZero", x))
    y = sketch.add(graph.relu(x))
    assert "at hand" in sketch.check(y + graph.op("Transpose", y))


def silu_with_side_input(g):
    y = g.input("x", ("n", 32)) @ noise(32, 32) + g.input("side", ("n", 32))
    return y * g.sigmoid(y)


def spelled_out_gelu(g):
    y = g.input("x", (8, 32)) @ noise(32, 32)
    return y * 0.5 * (g.op("Erf", y / 2**0.5) + 1)


def views_on_both_sides(g):
    y = g.op("Transpose", g.reshape(g.input("x", (4, 2, 32)), [32, 8])) @ noise(32, 32)
    return g.relu(g.op("Transpose", g.reshape(y, [8, 4, 8]), perm=[1, 0, 2]))


def embedding_sum(g):
    words, kinds = (g.input(name, ("batch", "length"), "int64") for name in ("words", "kinds"))
    y = g.op("Gather", noise(50, 32), words) + g.op("Gather", noise(2, 32), kinds)
    return g.op("LayerNormalization", y, noise(32))


def dequantised_output(g):
    return g.op("DequantizeLinear", g.op("Abs", g.input("x", (8, 8), "int8")), np.float32(0.5))


@pytest.mark.parametrize(
    "build", [silu_with_side_input, spelled_out_gelu, views_on_both_sides, embedding_sum, dequantised_output]
)
def test_it_is_one_kernel_that_lists_every_node(runtime, build):
    graph = clinfer.Graph()
    graph.output("y", build(graph))
    (workload,) = runtime.validate_network(graph).placement
    layers = {node.name for node in read_model(graph.to_onnx()).nodes if node.op != "Identity"}
    assert layers <= set(workload.nodes)


def test_without_fusion_each_operator_has_one_kernel(runtime):
    graph = clinfer.Graph()
    y = graph.relu(graph.conv(graph.input("x", (1, 8, 8, 16)), noise(16, 1, 1, 16), layout="NHWC"))
    graph.output("y", graph.op("Transpose", y + 1))
    placement = runtime.validate_network(graph, fusion=False).placement
    assert [each.name for each in placement] == [
        "Convolution2dWorkload",
        "ActivationWorkload",
        "AdditionWorkload",
    ]


def test_a_workload_lists_what_it_computes_first_and_counts_the_rows_that_it_looks_up(runtime):
    graph = clinfer.Graph()
    rows = graph.op("Flatten", graph.input("i", (1, 3), "int64"), name="view")
    graph.output("y", graph.op("Gather", noise(1000, 8), rows, name="look-up"))
    (workload,) = (each for each in runtime.validate_network(graph).placement if "look-up" in each.nodes)
    indices, row, fault_flag = 3 * 8, 8 * 4, 4
    assert (workload.nodes[0], workload.bytes) == ("look-up", indices + 2 * 3 * row + fault_flag)


def test_a_mask_of_keys_is_not_expanded_over_the_queries(runtime):
    """As PyTorch exports it: gathered at every position, and combined with a constant that is all true."""
    graph = clinfer.Graph()
    given = graph.input("mask", ("batch", 600), "bool")
    shape = graph.op("Shape", given)
    samples = graph.op("Range", np.array(0), graph.op("Gather", shape, np.array(0)), np.array(1))
    parts = (graph.op("Reshape", samples, np.array([-1, 1, 1])), np.arange(600).reshape(1, 600, 1))
    whole = graph.op("Concat", shape, np.array([1]), axis=0)
    places = graph.op("Concat", *(graph.op("Expand", part, whole) for part in parts), axis=2)
    keys = graph.op("Unsqueeze", graph.op("GatherND", given, places), np.array([1]))
    mask = graph.op("Where", graph.op("And", np.ones((1, 50, 1), bool), keys), np.float32(0), np.float32(-9))
    graph.output("y", graph.softmax(graph.input("x", ("batch", 50, 600)) + mask))
    feeds = {"mask": noise(8, 600) > 0, "x": noise(8, 50, 600)}
    net = runtime.load_network(graph, name="masked")
    with net.profile() as profile:
        assert_close(net.run(feeds), reference(graph.to_onnx())(feeds))
    of_mask, _ = (event for event in profile.events if event.name != "CopyMemGeneric")
    assert of_mask.bytes < feeds["x"].size


@pytest.mark.parametrize("distance", [0, 1 << 20])
def test_auxiliary_tensors_can_come_from_one_pool(native, distance):
    if not is_cpu(native):
        pytest.skip("only a CPU packs both operands")
    graph, feeds = clinfer.Graph(), {"x": noise(1, 32, 40, 40), "w": noise(64, 32, 3, 3)}
    sketch = Sketch(graph)
    y = sketch.add(graph.conv(*(graph.input(name, x.shape) for name, x in feeds.items()), padding=1))
    pool = np.frombuffer(mmap.mmap(-1, 4 << 20), np.uint8)
    with sketch.configure({"y": y}) as configured:
        for tensor, start in zip(configured.auxiliary, (0, distance), strict=True):
            configured.import_auxiliary(tensor.name, pool[start:])
        assert_close(configured.run(feeds), reference(graph.to_onnx({"y": y}))(feeds))
    assert pool[distance:].any()
