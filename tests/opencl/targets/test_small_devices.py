"""GPU kernels for the least that a conforming device may offer."""

import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clinfer
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.limits import fits, lowered
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.compiler.schedule import schedule
from clinfer_server.backends.opencl.compiler.segmenting.split import split
from clinfer_server.backends.opencl.targets.gpu.features import UNLISTED_INT64
from clinfer_server.backends.opencl.targets.gpu.int64 import int64_tests
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.named_devices import NAMED_DEVICES, named_target
from clinfer_server.backends.protocol import CompileOptions, HostTensor, NodeRefusedError, PartRefusedError
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.opencl.harness import assert_close, noise, prepare, reference, run, with_target

X = noise(2, 40, 32)
CHECKED = [name for name in NAMED_DEVICES if named_target(name).hardware.has_kernel_limits]
LIMITS = st.builds(KernelLimits, st.integers(1, 300), st.just(0) | st.integers(0, 40_000))


def attention(graph, x):
    return graph.softmax(x @ graph.op("Transpose", x, perm=[0, 2, 1]) * 0.2) @ x


def recurrence(graph, x):
    return graph.op("RNN", x, noise(1, 6, 32) / 4, noise(1, 6, 6) / 4, hidden_size=6)


def integer_matmul(graph, x):
    return graph.op("MatMulInteger", graph.op("Cast", x, to=3), (noise(32, 24) * 9).astype(np.int8))


def convolution(graph, x):
    return graph.conv(graph.reshape(x, (1, 32, 8, 10)), noise(32, 32, 3, 3), padding=1)


def window(graph, x):
    return graph.conv(graph.reshape(x, (1, 8, 16, 20)), noise(8, 1, 5, 5), padding=2, groups=8)


def normalisation(graph, x):
    return graph.op("LayerNormalization", x, noise(32))


def scan(graph, x):
    return graph.op("CumSum", x, np.int64(1))


def suppression(graph, x):
    boxes, scores = graph.reshape(x, (1, 640, 4)), graph.reshape(x, (1, 4, 640))
    return graph.op("NonMaxSuppression", boxes, scores, np.int64([9]), np.float32([0.5]))


def model(*layers):
    graph = clinfer.Graph(opset=20)
    x = graph.input("x", X.shape)
    for layer in layers:
        graph.output(layer.__name__, layer(graph, x))
    return graph.to_onnx()


@cache
def specs_of_every_anchor(device, precision):
    every = model(
        attention, recurrence, integer_matmul, convolution, window, normalisation, scan, suppression
    )
    (graph,) = split(simplify(read_model(every)))
    target = named_target(device).for_network(graph, CompileOptions(precision))
    return schedule(graph, [X], target, exact=True).specs


@settings(max_examples=12)
@given(st.sampled_from(CHECKED), st.sampled_from(["fp32", "fp16"]), LIMITS, st.integers(0, 9))
def test_every_generator_has_a_kernel_within_any_limits(device, precision, limits, variant):
    for spec in specs_of_every_anchor(device, precision):
        kernel = generate(within := spec.within(limits))
        kernel = generate(within, variant % kernel.grid.variants).as_text()
        assert 1 <= kernel.group_size <= limits.group_size
        assert kernel.local_bytes <= limits.local_memory
        assert limits.local_memory or "barrier(" not in kernel.body
        assert not re.search("get_(group|global|local)_|get_num_groups", kernel.preamble + kernel.body)


@given(LIMITS, st.lists(st.none() | LIMITS | st.just(KernelLimits(0, -1)), max_size=4))
def test_lower_limits_rule_a_kernel_out_and_soon_end_at_one_item_with_no_local_memory(needs, reports):
    for reported in [*reports, *[None] * 9]:
        if (limits := lowered(needs, reported)) is None:
            break
        assert not fits(needs, limits)
        needs = KernelLimits(*map(min, needs, limits))
    assert (needs, limits) == ((1, 0), None)


def test_a_kernel_whose_group_is_too_large_may_still_use_local_memory():
    assert lowered(KernelLimits(256, 0), reported=KernelLimits(170, 16_384)) == (170, 16_384)


@pytest.mark.drivers
@pytest.mark.parametrize(("items", "local_bytes"), [(1, 0), (24, 600)])
def test_the_smallest_kernels_give_right_answers(portable, items, local_bytes):
    small = with_target(portable, max_group_size=items, local_memory=local_bytes)
    with prepare(small, onnx := model(attention, recurrence)) as executable:
        assert_close(run(executable, {"x": X}), reference(onnx)({"x": X}))


@dataclass(frozen=True, kw_only=True)
class DividingByReciprocal(GpuTarget):
    """As small GPUs do."""

    def write_kernel(self, spec, variant):
        kernel = super().write_kernel(spec, variant)
        body, count = re.subn(r"(float\d* t\d+ = \w+) / (\w+);", r"\1 * (1.0f / \2);", kernel.body)
        assert count
        return replace(kernel, body=body)


@pytest.mark.drivers
def test_a_whole_quotient_stays_whole_where_division_is_approximate(portable):
    graph = clinfer.Graph()
    graph.output("y", graph.op("Floor", graph.input("a", ("n", 4)) / graph.input("b", ("n", 4))))
    random = np.random.default_rng(0)
    b = np.ldexp(random.integers(1, 4096, 4000), random.integers(-60, 60, 4000)).astype(np.float32)
    a = b * random.integers(-4096, 4096, 4000).astype(np.float32)
    a[:8], b[:8] = [0, -0.0, 1, np.inf, np.nan, 0, 3e38, 5], [3, 3, 0, 2, 1, 0, 1e-3, np.inf]
    feeds = {"a": a.reshape(-1, 4), "b": b.reshape(-1, 4)}
    target = DividingByReciprocal(portable.target.hardware, costs=portable.target.costs)

    def floors(rounds_division):
        with prepare(with_target(portable, target, rounds_division=rounds_division), graph.to_onnx()) as each:
            return run(each, feeds)["y"]

    expected = reference(graph.to_onnx())(feeds)["y"]
    assert np.sum(floors(rounds_division=True) != expected) > 100
    np.testing.assert_array_equal(found := floors(rounds_division=False), expected)
    assert np.signbit(found[0, :2]).tolist() == [False, True]


def test_64_bit_integers_are_refused_unless_the_device_lists_them_or_passes_their_test(portable):
    emulating = with_target(portable, has_int64=False, features=frozenset({UNLISTED_INT64}))
    (test,) = int64_tests(emulating.target)
    executable = emulating.prepare(test.graph, CompileOptions())
    (found,) = executable.plan([test.x]).run([HostTensor(test.x)], [None]).outputs
    np.testing.assert_array_equal(found, test.answer(test.x))
    lacking = with_target(emulating, features=frozenset()).prepare(test.graph, CompileOptions())
    with pytest.raises(NodeRefusedError, match="no 64-bit integers"):
        lacking.plan([test.x])


def test_what_no_buffer_can_hold_is_left_to_another_backend(portable):
    small = with_target(portable, max_buffer_bytes=5000)
    with (
        prepare(small, model(convolution)) as executable,
        pytest.raises(NodeRefusedError, match="bytes; the device allows 5,000 in one buffer"),
    ):
        executable.plan([X])
    with (
        prepare(small, model(recurrence, attention), may_refuse_part=True) as executable,
        pytest.raises(PartRefusedError, match="intermediate tensors need"),
    ):
        executable.describe([X])
