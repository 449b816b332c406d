"""A CPU's kernels, at each vector width. The layers of a test share a graph, and so one compile."""

import math

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import BFLOAT16
from clinfer_server.backends.opencl.targets.cpu.features import dot_instructions
from tests.opencl.harness import assert_close, is_cpu, noise, prepare, reference, run, with_target


@pytest.fixture(scope="module")
def cpu(native):
    if not is_cpu(native):
        pytest.skip("needs a CPU device")
    return native


@pytest.fixture(params=[16, 8, 4])
def each_width(request, cpu):
    return with_target(cpu, vector_width=request.param, features=frozenset())


def methods(executable, feeds):
    plan = executable.plan([feeds[name] for name in executable.graph.inputs])
    return [workload.method for workload in plan.info.workloads]


def check(backend, graph, results, *all_feeds, tolerance=1e-5, **options):
    """Returns the methods of the kernels."""
    model = graph.to_onnx({f"y{i}": result for i, result in enumerate(results)})
    with prepare(backend, model, **options) as executable:
        for feeds in all_feeds:
            assert_close(run(executable, feeds), reference(model)(feeds), tolerance)
        return methods(executable, all_feeds[0])


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def test_matmuls_with_partial_tiles_and_a_long_k(each_width):
    g = clinfer.Graph(opset=21)
    x, deep, image = g.input("x", (29, 20)), g.input("deep", (230, 700)), g.input("image", (1, 3, 21, 37))
    results = [g.relu(g.op("MatMul", x, noise(20, columns))) for columns in (5, 24, 44)]
    results += [g.op("Gelu", g.op("MatMul", deep, noise(700, 100) / 26))]
    results += [g.conv(image, noise(20, 3, 3, 3), padding=1, stride=2), g.op("MatMul", deep, noise(700, 2))]
    feeds = {"x": noise(29, 20), "deep": noise(230, 700), "image": noise(1, 3, 21, 37)}
    check(each_width, g, results, feeds)


def test_windows_of_any_width(each_width):
    g = clinfer.Graph(opset=21)
    fixed, free = g.input("fixed", (2, 24, 6, 19)), g.input("free", (1, 6, "h", "w"))
    results = [
        g.relu(g.op("Conv", fixed, noise(24, 1, 5, 5), noise(24), group=24, pads=[2] * 4)),
        g.op("Conv", fixed, noise(48, 1, 3, 3), group=24, pads=[0, 0, 1, 1], strides=[2, 2]),
        g.op("Conv", free, noise(6, 1, 3, 3), group=6),
        g.op("Conv", free, noise(6, 1, 1, 3), group=6, pads=[0, 2, 0, 2], dilations=[1, 2]),
    ]
    feeds = (
        {"fixed": noise(2, 24, 6, 19), "free": noise(1, 6, *size)}
        for size in ((6, 18), (5, 18), (4, 4), (3, 29), (13, 40))
    )
    assert check(each_width, g, results, *feeds).count("window") == 4


def test_open_rows_shorter_and_longer_than_a_vector_are_reduced(each_width):
    g = clinfer.Graph(opset=21)
    x = g.input("x", ("rows", "length"))
    results = [g.softmax(x, axis=1), *(g.op("ReduceSum", x, np.array([axis])) for axis in (0, 1))]
    check(each_width, g, results, *({"x": noise(3, n)} for n in (40, 1, 3, 4, 7, 15, 16, 17, 31, 33)))


def test_squeezing_an_open_axis_leaves_no_division_in_a_matmul(cpu):
    def source(height):
        g = clinfer.Graph(opset=21)
        columns = g.op("Squeeze", g.input("x", (2, 24, height, "width")), np.array([2]))
        y = g.op("Transpose", columns, perm=[0, 2, 1]) @ noise(24, 64)
        check(cpu, g, [y], {"x": noise(2, 24, 1, 9)})
        with prepare(cpu, g.to_onnx({"y": y})) as executable:
            specs = executable.schedule([noise(2, 24, 1, 9)], exact=False).specs
            return "".join(generate(spec).body for spec in specs)

    assert source("height").count("/") == source(1).count("/")


def test_functions_are_accurate_and_keep_their_limits(cpu):
    g = clinfer.Graph(opset=21)
    x = g.input("x", ("n",))
    functions = {
        "Erf": np.vectorize(math.erf),
        "Tanh": np.tanh,
        "Round": np.rint,
        "Floor": np.floor,
        "Abs": abs,
    }
    outputs = {name: g.op(name, x) for name in functions}
    outputs |= {"Relu": g.relu(x), "Max": g.op("Max", x, -1 * x), "Min": g.op("Min", 2 * x, x)}
    functions |= {"Relu": lambda x: np.maximum(x, 0), "Max": abs, "Min": lambda x: np.minimum(2 * x, x)}
    sizes = np.concatenate(
        [[np.nan, np.inf, 0.5, 2.5, 1e30], np.geomspace(1e-42, 1, 999), np.linspace(1, 12, 999)]
    )
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    with prepare(cpu, g.to_onnx(outputs)) as executable:
        found = run(executable, {"x": values})
    for name, function in functions.items():
        np.testing.assert_allclose(
            found[name], function(values.astype(float)), rtol=5e-7, atol=2e-45, err_msg=name
        )
    for name in ("Erf", "Tanh"):
        assert found[name][1] == np.nanmax(found[name]) == -np.nanmin(found[name]) == 1


@pytest.fixture(params=["dot products", "pairs", "pairs at width 8", "portable"])
def integers(request, cpu):
    if request.param == "portable":
        return with_target(cpu, features=frozenset())
    if not cpu.target.dots.int8:
        pytest.skip("the processor has no int8 dot products")
    if request.param == "dot products":
        return cpu
    if "avx2" not in cpu.target.hardware.features:
        pytest.skip("only x86 emulates the dot products")
    return with_target(
        cpu,
        features=frozenset({"avx2"}),
        **{"vector_width": 8} if request.param == "pairs at width 8" else {},
    )


def test_integer_matmuls_are_exact(integers):
    """With every pairing of signs, and zero points that are constants, inputs or one to a column."""
    g, feeds, results, expected = clinfer.Graph(opset=21), {}, {}, {}
    for left in (np.uint8, np.int8):
        name = np.dtype(left).name
        feeds |= {name: codes(left, 13, 72), f"{name} zero": np.array(101, left)}
        a, zero = g.input(name, (13, 72), left), g.input(f"{name} zero", (), left)
        for right in (np.uint8, np.int8):
            b, b_zero, key = codes(right, 72, 40), codes(right, 40), f"{name} by {np.dtype(right).name}"
            results[key] = g.op("MatMulInteger", a, b, zero, b_zero)
            expected[key] = (feeds[name].astype(np.int32) - 101) @ (b.astype(np.int32) - b_zero)
    with prepare(integers, g.to_onnx(results)) as executable:
        assert_close(run(executable, feeds), expected, tolerance=0)
        assert methods(executable, feeds).count("direct int8") == 4 * bool(integers.target.dots.int8)


def test_dequantised_convolutions_pad_with_the_zero_point(integers):
    g = clinfer.Graph(opset=21)
    x = g.op("DequantizeLinear", g.input("x", (1, 8, "h", 11), np.int8), np.float32(0.02), np.int8(-7))

    def weights(*shape):
        scales = np.abs(noise(shape[0])) / 100
        return g.op("DequantizeLinear", codes(np.int8, *shape), scales, axis=0)

    unsigned = g.op("DequantizeLinear", codes(np.uint8, 6, 4, 3, 3), np.float32(0.01), np.uint8(140))
    results = [
        g.op("Conv", x, weights(20, 8, 3, 3), noise(20), pads=[1] * 4),
        g.op("Conv", x, unsigned, group=2, pads=[0, 0, 1, 1], strides=[2, 2]),
        g.op("Conv", x, weights(8, 1, 3, 3), noise(8), group=8, pads=[1] * 4),
    ]
    used = check(integers, g, results, *({"x": codes(np.int8, 1, 8, h, 11)} for h in (9, 4)))
    assert used.count("direct int8") == 2 * bool(integers.target.dots.int8)


def test_bfloat16_dot_products_are_for_large_networks_that_ask(cpu, monkeypatch):
    if BFLOAT16 not in dot_instructions(cpu.target.hardware.features):
        pytest.skip("the processor has no bfloat16 dot products")
    g = clinfer.Graph(opset=21)
    hidden = g.relu(g.conv(g.input("x", (1, 16, 9, 10)), noise(32, 16, 1, 1)))
    results, feeds = [g.conv(hidden, noise(20, 32, 3, 3), padding=1)], {"x": noise(1, 16, 9, 10)}
    feeds["x"][0, 0, 0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)
    assert "direct bfloat16" not in check(cpu, g, results, feeds, precision="fp16", winograd=False)
    monkeypatch.setattr("clinfer_server.backends.opencl.targets.cpu.target.LEAST_BFLOAT16_WEIGHTS", 1000)
    assert check(cpu, g, results, feeds, tolerance=1e-2, precision="fp16").count("direct bfloat16") == 2
    assert "direct bfloat16" not in check(cpu, g, results, feeds, winograd=False)
