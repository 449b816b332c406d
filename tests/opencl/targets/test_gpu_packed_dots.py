"""A GPU's packed dot products in each spelling. Where the driver lacks a function, a definition stands in."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl.device.facts import facts_of
from clinfer_server.backends.opencl.execution.target_check import kernels_of
from clinfer_server.backends.opencl.targets.choice import name_and_tests
from clinfer_server.backends.opencl.targets.gpu import features
from clinfer_server.backends.opencl.targets.gpu.packed_dots import spellings
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.named_devices import named_target
from tests.opencl.harness import assert_close, prepare, reference, run, with_target
from tests.opencl.targets import gpu_cases

KHR = {features.KHR_SIGNED_DOT, features.KHR_UNSIGNED_DOT, features.KHR_MIXED_DOT}
VENDORS = [
    features.ARM_DOT,
    features.ARM_DOT_ACC,
    features.QCOM_DOT,
    features.AMD_DOT,
    features.AMD_MIXED_DOT,
]
DEFINITIONS = Path(__file__).with_name("packed_dots.cl").read_text()
TYPES = (np.uint8, np.int8)


@dataclass(frozen=True, kw_only=True)
class WithDefinitions(GpuTarget):
    def write_kernel(self, spec, variant):
        kernel = super().write_kernel(spec, variant)
        return replace(kernel, preamble=DEFINITIONS + kernel.preamble)


def with_dots(portable, dots, **hardware):
    """Khronos's functions are the driver's own if it has them, even if it only emulates them."""
    target = portable.target
    if not (dots <= KHR and "cl_khr_integer_dot_product" in facts_of(portable.device).extensions):
        target = WithDefinitions(**{field.name: getattr(target, field.name) for field in fields(target)})
    return with_target(portable, target, features=frozenset(dots), **hardware)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def methods(executable, feeds):
    return [method.split(", ")[0] for method in gpu_cases.methods(executable, feeds)]


@pytest.mark.drivers
@pytest.mark.parametrize("dots", [KHR, *({each} for each in VENDORS)], ids=["khr", *VENDORS])
def test_each_spelling_multiplies_the_types_that_it_is_listed_for(portable, dots):
    g, feeds, results, expected = clinfer.Graph(opset=21), {}, {}, {}
    for dot in spellings(dots):
        name, b = f"{dot.left} by {dot.right}", codes(dot.right, 8, 3)
        feeds[name] = codes(dot.left, 2, 8)
        results[f"y {name}"] = g.op("MatMulInteger", g.input(name, (2, 8), dot.left), b)
        expected[f"y {name}"] = feeds[name].astype(np.int32) @ b
    with prepare(with_dots(portable, dots), g.to_onnx(results)) as executable:
        assert_close(run(executable, feeds), expected, tolerance=0)
        specs = executable.schedule(list(feeds.values()), exact=True).specs
        assert {spec.sketch.anchor.dot for spec in specs} == set(spellings(dots))


@pytest.mark.parametrize("feature", [*sorted(KHR), *VENDORS])
def test_each_function_in_use_is_called_by_a_known_answer_test(feature):
    target = named_target("mali-g52").with_features({feature})
    tests = [test for test in name_and_tests(target)[1] if test.x.dtype.itemsize == 1]
    for test, (dot, spelling) in zip(tests, spellings({feature}).items(), strict=True):
        scheduled, (kernel,) = kernels_of(test)
        assert scheduled.specs[0].sketch.anchor.dot == dot
        assert f"{spelling.function}(" in kernel.body
        assert (test.instructions, test.tolerance) == ([spelling.function], 0)


@pytest.mark.drivers
@pytest.mark.parametrize("seed", range(4))
def test_integer_matmuls_are_exact(portable, seed):
    """Any signs on any instruction, any sizes and limits, and zero points of each kind."""
    rng = np.random.default_rng(seed)
    dots = {sorted(KHR)[seed % 3]}
    limits = {"compute_units": 1, "local_memory": 0} if seed else {}
    left, right = TYPES[seed // 2], TYPES[seed % 2]
    k, columns = 4 * int(rng.integers(3, 12)) + seed % 2, int(rng.integers(2, 40))
    b, a_zero = codes(right, k, columns), codes(left, 1)[0]
    b_zero = codes(right, columns) if seed == 3 else codes(right, seed + 1)[0]
    g = clinfer.Graph(opset=21)
    y = g.op("MatMulInteger", g.input("a", ("rows", k), left), b, g.input("zero", (), left), b_zero)
    with prepare(with_dots(portable, dots, **limits), g.to_onnx({"y": y})) as executable:
        for rows in (7, 6):
            feeds = {"a": codes(left, rows, k), "zero": np.array(a_zero)}
            expected = (feeds["a"].astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
            np.testing.assert_array_equal(run(executable, feeds)["y"], expected)
        assert "direct int8" in methods(executable, feeds)


def test_the_longest_sums_do_not_saturate(portable):
    k = (2**31 - 1) // 255**2 // 4 * 4
    g, a = clinfer.Graph(opset=21), np.full((2, k), 255, np.uint8)
    b = np.stack([np.full(k, 255, np.uint8), np.zeros(k, np.uint8)], 1)
    y = g.op("MatMulInteger", g.input("a", a.shape, a.dtype), b, np.uint8(0), np.uint8(254))
    with prepare(with_dots(portable, {features.QCOM_DOT}), g.to_onnx({"y": y})) as executable:
        assert run(executable, {"a": a})["y"].tolist() == [[255 * k, -254 * 255 * k]] * 2
        assert "direct int8" in methods(executable, {"a": a})


@pytest.mark.parametrize(("start", "is_packed"), [(4, True), (1, False)])
def test_packs_are_read_only_from_multiples_of_four(portable, start, is_packed):
    g, x = clinfer.Graph(opset=21), codes(np.int8, 5, 20)
    a = g.op("Slice", g.input("x", x.shape, x.dtype), *np.array([[start], [start + 16], [1]]))
    y = g.op("MatMulInteger", a, codes(np.int8, 16, 8))
    with prepare(with_dots(portable, KHR), g.to_onnx({"y": y})) as executable:
        assert ("direct int8" in methods(executable, {"x": x})) == is_packed


@pytest.mark.drivers
def test_convolutions_pad_with_the_zero_point(portable):
    g, feeds = clinfer.Graph(opset=21), {"x": codes(np.uint8, 1, 10, 4, 5)}
    x = g.op("DequantizeLinear", g.input("x", (1, 10, 4, 5), np.uint8), np.float32(0.5), np.uint8(121))
    w = g.op("DequantizeLinear", codes(np.uint8, 6, 10, 3, 3), np.float32(0.25), np.uint8(140))
    model = g.to_onnx({"y": g.op("Conv", x, w, pads=[1] * 4)})
    with prepare(with_dots(portable, {features.KHR_SIGNED_DOT}, local_memory=0), model) as executable:
        assert_close(run(executable, feeds), reference(model)(feeds), tolerance=0)
        assert "direct int8" in methods(executable, feeds)


@pytest.mark.parametrize(("is_enabled", "method"), [(True, "direct int8"), (False, "direct")])
def test_a_constant_zero_point_of_the_weights_needs_no_kernel(portable, is_enabled, method):
    g, a = clinfer.Graph(opset=21), codes(np.uint8, 9, 32)
    y = g.op("MatMulInteger", g.input("a", a.shape, a.dtype), codes(np.uint8, 32, 8), *codes(np.uint8, 2))
    with prepare(with_dots(portable, KHR), g.to_onnx({"y": y}), packed_dots=is_enabled) as executable:
        assert methods(executable, {"a": a}) == [method]


@pytest.mark.parametrize(
    ("device", "functions"),
    [
        ("mali-g610", {"dot_acc_sat_4x8packed_ss_int", "dot_acc_sat_4x8packed_uu_uint"}),
        ("mali-g52", set()),
        ("mali-g52-arm", {"arm_dot_acc"}),
        ("adreno-740", {"dot_acc_sat_4x8packed_uu_uint", "dot_acc_sat_4x8packed_us_int"}),
        ("amd-rdna3-rocm", {"__builtin_amdgcn_sudot4"}),
        ("h200", set()),
    ],
)
def test_a_device_gets_only_what_it_accelerates(device, functions):
    assert {each.function for each in spellings(named_target(device).hardware.features).values()} == functions
