"""The matmul kernels of each tile family, on whatever device the tests have."""

from dataclasses import replace

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.schedule import schedule
from clinfer_server.backends.opencl.execution.target_check import kernels_of
from clinfer_server.backends.opencl.targets.gpu.features import FLOAT16, INTEL_SUBGROUPS
from clinfer_server.backends.opencl.targets.gpu.matmul_tests import matmul_tests
from clinfer_server.backends.opencl.targets.named_devices import named_target
from clinfer_server.backends.protocol import CompileOptions, HostTensor
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.opencl.harness import as_device, assert_close, noise, prepare, reference, run, with_target


def with_family(portable, name, **hardware):
    return with_target(portable, replace(portable.target, tile_family=name), **hardware)


def random_products(seed):
    """A convolution, a product with weights and one without, of sizes that fill no tile. Also its inputs."""
    rng = np.random.default_rng(seed)
    channels, filters, columns = (int(rng.choice([3, 8, 17, 40, 72])) for _ in range(3))
    x = noise(2, channels, *map(int, rng.integers(3, 8, 2)))
    graph = clinfer.Graph()
    given = graph.input("x", ("batch", channels, "height", "width"))
    taps, stride, groups = map(int, rng.choice([(1, 1, 1), (3, 1, 1), (3, 2, 1), (2, 1, 2)]))
    first = graph.relu(graph.conv(given, noise(32, channels, 1, 1) / channels**0.5))
    weights = noise(filters * groups, 32 // groups, taps, taps) / (5 * taps)
    image = graph.conv(first, weights, stride=stride, padding=taps // 2, groups=groups)
    rows = graph.op("Transpose", graph.op("Reshape", image, np.int64([0, 0, -1])), perm=[0, 2, 1])
    y = rows @ (noise(filters * groups, columns) / filters**0.5) + noise(columns)
    graph.output("y", (y @ graph.op("Transpose", y, perm=[0, 2, 1]) / columns) @ y)
    return graph.to_onnx(), {"x": x}


def run_random_variants(executable, feeds, seed, exact, method=""):
    """The outputs, and the kernels that gave them. Each has that in its method, if a variant does."""
    rng, arrays = np.random.default_rng(seed), list(feeds.values())
    scheduled = executable.schedule(arrays, exact=exact)

    def choose(spec):
        default = generate(spec)
        variants = (generate(spec, int(variant)) for variant in rng.permutation(default.grid.variants))
        return next((kernel for kernel in variants if method in kernel.grid.method), default)

    kernels = list(map(choose, scheduled.specs))
    plan = executable.instantiate(executable.build(scheduled, kernels), arrays)
    return {"y": plan.run(list(map(HostTensor, arrays)), [None]).outputs[0]}, kernels


@pytest.mark.parametrize("seed", range(2))
def test_any_register_tiling_is_right(portable, seed):
    model, feeds = random_products(seed)
    with prepare(with_family(portable, "registers"), model) as executable:
        found, kernels = run_random_variants(executable, feeds, seed, exact=seed % 2)
    assert sum("register tiles" in kernel.grid.method for kernel in kernels) == 5
    assert_close(found, reference(model)(feeds))


@pytest.mark.parametrize(("group_size", "dtype"), [(1, np.float32), (7, np.int32)])
def test_the_last_resort_needs_no_local_memory_and_takes_any_group_size(portable, group_size, dtype):
    x, weights = ((noise(*shape) * 9).astype(dtype) for shape in [(13, 22), (22, 11)])
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", x.shape, dtype) @ weights)
    backend = with_target(portable, max_group_size=group_size, local_memory=0)
    with prepare(backend, graph.to_onnx()) as executable:
        (kernel,) = map(generate, executable.schedule([x], exact=True).specs)
        assert (kernel.grid.group_size, kernel.local_bytes) == (group_size, 0)
        assert "barrier" not in kernel.body
        assert_close(run(executable, {"x": x}), {"y": x @ weights})


def needs(backend, *features):
    if not backend.target.hardware.features >= set(features):
        pytest.skip(f"the driver lacks one of {features}")


@pytest.mark.drivers
@pytest.mark.parametrize("family", ["local", "registers"])
def test_any_tiling_is_close_in_half_precision(portable, family):
    needs(portable, FLOAT16)
    model, feeds = random_products(5)
    with prepare(with_family(portable, family), model, precision="fp16") as executable:
        found, kernels = run_random_variants(executable, feeds, 5, family == "local", "half")
    assert any("half arithmetic" in kernel.grid.method for kernel in kernels)
    assert_close(found, reference(model)(feeds), 3e-3)


@pytest.mark.drivers
@pytest.mark.parametrize("family", ["local", "registers"])
def test_half_sums_keep_the_range_and_accuracy_of_float32_sums(portable, family):
    needs(portable, FLOAT16)
    # No term is negative, so one long sum in half would soon stop growing.
    x, weights = (
        np.abs(noise(*shape)).astype(np.float16).astype(np.float32) for shape in [(9, 4100), (4100, 24)]
    )
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", x.shape) @ weights)
    with prepare(
        with_family(portable, family, compute_units=1), graph.to_onnx(), precision="fp16"
    ) as executable:
        assert "half arithmetic" in executable.describe([x]).workloads[0].method
        for scale in (1, 2.0**13, 2.0**-24, 2.0**40):
            np.testing.assert_allclose(run(executable, {"x": x * scale})["y"], x @ weights * scale, 1e-3)
        x[3, 7] = np.nan
        np.testing.assert_allclose(run(executable, {"x": x})["y"], x @ weights, 1e-3)


@pytest.mark.drivers
@pytest.mark.parametrize("family", ["local", "registers"])
def test_quantised_sums_stay_exact_in_half_precision(portable, family):
    needs(portable, FLOAT16)
    rng, graph, one = np.random.default_rng(0), clinfer.Graph(), np.float32(1)
    x, weights = rng.integers(0, 32, (64, 64), np.uint8), rng.integers(0, 32, (64, 64), np.int8)
    left = graph.op("DequantizeLinear", graph.input("x", x.shape, "uint8"), one)
    graph.output("y", left @ graph.op("DequantizeLinear", weights, one))
    backend = with_family(portable, family, features=frozenset([FLOAT16]))
    with prepare(backend, graph.to_onnx(), precision="fp16") as executable:
        np.testing.assert_array_equal(run(executable, {"x": x})["y"], x.astype(int) @ weights)


@pytest.mark.drivers
def test_subgroups_share_the_rows_of_a_convolution(portable):
    needs(portable, INTEL_SUBGROUPS)
    x, graph = noise(2, 36, 31, 29), clinfer.Graph()
    first = graph.conv(graph.input("x", ("batch", 36, "height", "width")), noise(36, 36, 1, 1))
    graph.output("y", graph.conv(first, noise(61, 36, 3, 3), noise(61), padding=1))
    with prepare(
        with_target(as_device(portable, "intel-xe"), compute_units=1), graph.to_onnx()
    ) as executable:
        assert "broadcast" in executable.describe([x]).workloads[1].method
        for feeds in ({"x": x}, {"x": noise(2, 36, 30, 31)}):
            assert_close(run(executable, feeds), reference(graph.to_onnx())(feeds))


@pytest.mark.parametrize("name", ["mali-g52", "adreno-740", "raspberry-pi-5", "intel-xe", "amd-cdna2"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_family_keeps_to_its_budgets(name, precision):
    target, x, graph = named_target(name), noise(300, 256), clinfer.Graph()
    graph.output("y", graph.input("x", x.shape) @ noise(256, 256))
    network, bodies = simplify(read_model(graph.to_onnx())), set()
    for family in target.usable_tile_families:
        chosen = replace(target, tile_family=family.name, options=CompileOptions(precision))
        (kernel,) = map(generate, schedule(network, [x], chosen, exact=True).specs)
        assert kernel.grid.registers <= family.registers
        assert kernel.grid.group_size <= family.group_size
        assert kernel.local_bytes <= getattr(family, "local_memory", 16 << 10)
        bodies.add(kernel.body)
    assert len(bodies) > 1


@pytest.mark.parametrize(
    "name", ["mali-g610", "adreno-740", "intel-xe", "intel-arc-b580", "amd-rdna3", "h200"]
)
def test_known_answer_tests_take_the_paths_that_they_check(name):
    tests = matmul_tests(named_target(name, portable=name == "h200"))
    assert tests
    for test in tests:
        kernel = kernels_of(test)[1][-1]
        assert all(text in kernel.body for text in test.instructions), test.name


@pytest.mark.parametrize("name", ["mali-g610", "amd-rdna3"])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_half_arithmetic_has_a_switch(name, is_enabled):
    x, graph = noise(300, 256), clinfer.Graph()
    graph.output("y", graph.input("x", x.shape) @ noise(256, 256))
    target = replace(named_target(name), options=CompileOptions("fp16", half_arithmetic=is_enabled))
    (kernel,) = map(generate, schedule(simplify(read_model(graph.to_onnx())), [x], target, exact=True).specs)
    assert ("half2" in kernel.body) == is_enabled
