"""What only NVIDIA GPUs run. Elsewhere, the choice of kernels is still checked."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.schedule import schedule
from clinfer_server.backends.opencl.compiler.target import Hardware
from clinfer_server.backends.opencl.targets.choice import GPUS
from clinfer_server.backends.opencl.targets.gpu import matmul, tilings
from clinfer_server.backends.opencl.targets.nvidia.attention_pattern import Attention
from clinfer_server.backends.opencl.targets.nvidia.target import HopperTarget, MmaTarget
from clinfer_server.backends.opencl.targets.nvidia.tilings import WarpSpecialisedTiling
from clinfer_server.backends.protocol import CompileOptions, HostTensor
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.opencl.harness import assert_close, noise, prepare, reference, run

TOLERANCES = {"fp32": 1e-5, "fp16": 5e-3}
HOPPER = GPUS["hopper"].target_for(Hardware(132, 4, max_group_size=1024, local_memory=48 << 10))


@pytest.fixture
def nvidia(native):
    if not isinstance(native.target, MmaTarget):
        pytest.skip("the device has no tensor cores")
    return native


def attention(head, *, queries="queries", keys="keys", axis=-1, zeroes_nan=False, between=None):
    graph = clinfer.Graph()
    q, k = graph.input("q", (2, 3, queries, head)), graph.input("k", (2, 3, keys, head))
    v, mask = graph.input("v", (2, 3, keys, head)), graph.input("mask", (2, 1, queries, keys))
    scores = graph.op("MatMul", q, graph.op("Transpose", k, perm=[0, 1, 3, 2])) * head**-0.5 + mask
    weights = graph.op("Softmax", scores, axis=axis)
    if zeroes_nan:
        weights = graph.op("Where", graph.op("IsNaN", weights), np.float32(0), weights)
    graph.output("y", graph.op("MatMul", graph.op(between, weights) if between else weights, v))
    return graph.to_onnx()


def attention_inputs(head, queries, keys):
    mask = np.where(noise(2, 1, queries, keys) > 1, -np.inf, 0).astype(np.float32)
    mask[0, 0, 0], mask[1, 0, :, : keys // 2] = -np.inf, -np.inf
    q, k, v = (noise(2, 3, n, head, seed=seed) for seed, n in enumerate((queries, keys, keys)))
    return {"q": q * 3, "k": k, "v": v, "mask": mask}


@pytest.mark.parametrize(
    ("form", "is_fused"),
    [({}, True), ({"zeroes_nan": True}, True), ({"axis": -2}, False), ({"between": "Sqrt"}, False)],
)
def test_only_true_attention_becomes_one_kernel(form, is_fused):
    graph = simplify(read_model(attention(32, **form)))
    feeds = attention_inputs(32, 40, 40)
    specs = schedule(graph, [feeds[name] for name in graph.inputs], HOPPER, exact=False).specs
    assert [isinstance(spec.sketch.anchor, Attention) for spec in specs] == (
        [True] if is_fused else [False] * 3
    )
    assert "mma" in generate(specs[-1]).body


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("head", "zeroes_nan"), [(8, False), (40, True), (64, False), (128, True)])
def test_attention_at_any_length(nvidia, precision, head, zeroes_nan):
    model = attention(head, zeroes_nan=zeroes_nan)
    with prepare(nvidia, model, precision=precision) as executable:
        for queries, keys, specialise in [(50, 77, 0), (1, 300, 0), (130, 1, 0), (33, 200, 1), (1500, 64, 1)]:
            feeds = attention_inputs(head, queries, keys)
            found = run(executable, feeds, specialise=bool(specialise))
            assert_close(found, reference(model)(feeds), TOLERANCES[precision])


@pytest.mark.parametrize(("head", "queries", "keys"), [(24, 70, 197), (64, 200, 290), (128, 64, 131)])
def test_every_tiling_of_attention_is_right(nvidia, head, queries, keys):
    model, feeds = attention(head, zeroes_nan=True), attention_inputs(head, queries, keys)
    with prepare(nvidia, model, precision="fp16") as executable:
        for found in each_variant(executable, feeds, exact=True):
            assert_close(found, reference(model)(feeds), TOLERANCES["fp16"])


def each_variant(executable, feeds, *, exact):
    arrays = [feeds[name] for name in executable.graph.inputs]
    scheduled = executable.schedule(arrays, exact=exact)
    count = generate(scheduled.specs[-1]).grid.variants

    def build(kernels):
        return executable.build(scheduled, kernels, for_timing=True)

    with ThreadPoolExecutor(4) as pool:
        built = list(pool.map(build, [[generate(spec, n) for spec in scheduled.specs] for n in range(count)]))
    for compiled in built:
        plan = executable.sized(compiled, arrays)
        plan.run([HostTensor(array + 1) for array in arrays], [None])
        yield {"y": plan.run([HostTensor(array) for array in arrays], [None]).outputs[0]}


def bottleneck():
    """Ragged on every axis, with several tiles for each group: one step, then many, then a residual."""
    graph = clinfer.Graph()
    first = graph.relu(graph.conv(graph.input("x", ("batch", 8, 61, "width")), noise(24, 8, 1, 1)))
    second = graph.relu(graph.conv(first, noise(72, 24, 1, 1) / 5, noise(72)))
    third = graph.relu(graph.conv(second, noise(264, 72, 3, 3) / 25, noise(264), padding=1))
    graph.output("y", graph.conv(third, noise(24, 264, 1, 1) / 16) + first)
    return graph.to_onnx(), {"x": noise(19, 8, 61, 67)}


def similarities():
    graph = clinfer.Graph()
    a, b = (graph.relu(graph.input(name, ("batch", rows, 136))) for name, rows in (("a", 150), ("b", 44)))
    graph.output("y", a @ graph.op("Transpose", b, perm=[0, 2, 1]))
    feeds = {"a": noise(300, 150, 136), "b": noise(300, 44, 136)}
    feeds["a"][299, 149, 135] = feeds["b"][7, 43, 0] = np.inf
    return graph.to_onnx(), feeds


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("case", "exact"), [(bottleneck, True), (bottleneck, False), (similarities, True)])
def test_every_pipelined_tiling_is_right(nvidia, monkeypatch, case, exact, precision):
    if not isinstance(nvidia.target, HopperTarget):
        pytest.skip("the device has no warpgroups")

    def ranked(space, problem):
        every = tilings.ranked(space, problem)
        return [tiling for tiling in every if isinstance(tiling, WarpSpecialisedTiling)] or every[:1]

    monkeypatch.setattr(matmul, "ranked", ranked)
    model, feeds = case()
    expected = reference(model)(feeds)
    with prepare(nvidia, model, precision=precision) as executable:
        assert "pipelined" in executable.describe(list(feeds.values())).workloads[-1].method
        for found in each_variant(executable, feeds, exact=exact):
            assert_close(found, expected, TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_large_product_is_pipelined_if_its_operands_can_be_copied(precision):
    target = replace(HOPPER, options=CompileOptions(precision))
    model, feeds = bottleneck()
    specs = schedule(simplify(read_model(model)), [feeds["x"]], target, exact=True).specs
    from_planes, _, from_pixels, _ = ("mbarrier" in generate(spec).body for spec in specs)
    assert (from_planes, from_pixels) == (False, True)


def product(rows, depth, weights):
    graph = clinfer.Graph()
    graph.output("y", graph.op("MatMul", graph.input("x", (rows, depth)), weights))
    return graph.to_onnx()


@pytest.mark.parametrize("rows", [24, 4096])
@pytest.mark.parametrize("depth", [16, 2304])
def test_split_float32_is_as_close_to_float64_as_plain_float32(nvidia, portable, rows, depth):
    """Positive operands are the hard case: errors that lean one way do not cancel."""
    weights = np.abs(noise(depth, 256))
    model = product(rows, depth, weights)
    with prepare(nvidia, model) as split, prepare(portable, model) as plain:
        for scale, shape in [(1, np.abs), (1, np.positive), (1e30, np.positive), (1e-30, np.positive)]:
            x = shape(noise(rows, depth)) * np.float32(scale)
            exact = x.astype(np.float64) @ weights
            ours, theirs = (
                np.linalg.norm(run(e, {"x": x})["y"] - exact) / np.linalg.norm(exact) for e in (split, plain)
            )
            print(f"{rows}x{depth} times {scale:g}, {shape.__name__}: split {ours:.1e}, plain {theirs:.1e}")
            assert ours < max(theirs, 2 * np.finfo(np.float32).eps)


@pytest.mark.parametrize("rows", [24, 4096])
def test_split_float32_keeps_infinity_and_the_largest_numbers(nvidia, rows):
    weights, x = np.abs(noise(300, 100)) / 100, noise(rows, 300)
    x[1, 7], x[2, 9], x[3, 0], x[rows - 1, 299] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    with prepare(nvidia, product(rows, 300, weights)) as executable:
        np.testing.assert_allclose(run(executable, {"x": x})["y"], x.astype(np.float64) @ weights, 1e-5, 1e-5)


def test_relayed_layers_never_read_stale_memory(nvidia):
    """The arena is reused from layer to layer and from run to run, with no launch in between."""
    graph = clinfer.Graph()
    tensor = graph.input("x", (1, 32, 40, 40))
    for layer in range(12):
        tensor = tensor + graph.relu(graph.conv(tensor, noise(32, 32, 3, 3, seed=layer) / 30, padding=1))
        tensor = graph.softmax(tensor, axis=1) * 8 if layer % 4 == 3 else tensor
    graph.output("y", tensor)
    # A kernel too large for the relay leaves other contents in local memory before the next run.
    graph.output("wide", graph.conv(tensor, noise(2048, 32, 3, 3) / 30, padding=1))
    inputs = [noise(1, 32, 40, 40, seed=seed) for seed in range(3)]
    expected = [reference(graph.to_onnx())({"x": x}) for x in inputs]
    with prepare(nvidia, graph.to_onnx()) as executable:
        plan = executable.plan(inputs[:1], specialise=True)
        for turn in range(600):
            y, _ = plan.run([HostTensor(inputs[turn % 3])], [None, None], timed=turn % 50 == 7).outputs
            assert_close({"y": y}, {"y": expected[turn % 3]["y"]})
