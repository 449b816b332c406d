"""The tensor core kernels of NVIDIA GPUs. On other devices, only the choice of kernels is checked."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention
from clinfer_server.backends.opencl.compiler.schedule import schedule
from clinfer_server.backends.opencl.targets.nvidia import persistent
from clinfer_server.backends.opencl.targets.nvidia.target import HopperTarget
from clinfer_server.backends.opencl.targets.nvidia.tilings import WarpSpecialisedTiling
from clinfer_server.backends.protocol import CompileOptions, HostTensor
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.opencl.harness import assert_close, noise, prepare, reference, run, with_target
from tests.opencl.targets.nvidia_cases import (
    HOPPER,
    MMA,
    attention,
    attention_inputs,
    bottleneck,
    one_matmul,
    prefer_tilings,
    similarities,
    small_layers,
)

TOLERANCES = {"fp32": 1e-5, "fp16": 5e-3}


def last_method(executable, feeds):
    scheduled = executable.schedule([feeds[name] for name in executable.graph.inputs], exact=True)
    return generate(scheduled.specs[-1]).grid.method


def fuses_attention(backend, head):
    return head <= 64 or isinstance(backend.target, HopperTarget)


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


@pytest.mark.parametrize("target", [MMA, HOPPER], ids=["mma", "hopper"])
def test_a_compile_worker_chooses_the_same_kernels(portable, target):
    feeds = attention_inputs(64, 1500, 77)
    with prepare(with_target(portable, target), attention(64), precision="fp16") as executable:
        (workload,) = executable.describe([feeds[name] for name in executable.graph.inputs]).workloads
        assert workload.method == last_method(executable, feeds)
        assert workload.method.startswith("attention")


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("head", "zeroes_nan"), [(8, False), (40, True), (64, False), (128, True)])
def test_attention_at_any_length(nvidia, precision, head, zeroes_nan):
    model = attention(head, zeroes_nan=zeroes_nan)
    with prepare(nvidia, model, precision=precision) as executable:
        for queries, keys, specialise in [(50, 77, 0), (1, 300, 0), (130, 1, 0), (33, 200, 1), (1500, 64, 1)]:
            feeds = attention_inputs(head, queries, keys)
            is_fused = last_method(executable, feeds).startswith("attention")
            assert is_fused == fuses_attention(nvidia, head) or keys == 1
            found = run(executable, feeds, specialise=bool(specialise))
            assert_close(found, reference(model)(feeds), TOLERANCES[precision])


@pytest.mark.parametrize(("head", "queries", "keys"), [(24, 70, 197), (64, 200, 290), (128, 64, 131)])
def test_every_tiling_of_attention_is_right(nvidia, head, queries, keys):
    if not fuses_attention(nvidia, head):
        pytest.skip("so wide a head needs Hopper's local memory")
    model, feeds = attention(head, zeroes_nan=True), attention_inputs(head, queries, keys)
    with prepare(nvidia, model, precision="fp16") as executable:
        assert last_method(executable, feeds).startswith("attention")
        for found in each_variant(executable, feeds, exact=True):
            assert_close(found, reference(model)(feeds), TOLERANCES["fp16"])


def each_variant(executable, feeds, *, exact):
    """The output with each tiling. A run on other values comes first, so that a missed store shows."""
    arrays = [feeds[name] for name in executable.graph.inputs]
    scheduled = executable.schedule(arrays, exact=exact)
    count = generate(scheduled.specs[-1]).grid.variants

    def build(kernels):
        return executable.build(scheduled, kernels, for_timing=True)

    with ThreadPoolExecutor(4) as pool:
        built = list(pool.map(build, [[generate(spec, n) for spec in scheduled.specs] for n in range(count)]))
    for compiled in built:
        plan = executable.instantiate(compiled, arrays)
        plan.run([HostTensor(array + 1) for array in arrays], [None])
        yield {"y": plan.run([HostTensor(array) for array in arrays], [None]).outputs[0]}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("case", "exact"), [(bottleneck, True), (bottleneck, False), (similarities, True)])
def test_every_warp_specialised_tiling_is_right(hopper, monkeypatch, case, exact, precision):
    prefer_tilings(monkeypatch, WarpSpecialisedTiling)
    model, feeds = case()
    expected = reference(model)(feeds)
    with prepare(hopper, model, precision=precision) as executable:
        assert "pipelined" in last_method(executable, feeds)
        for found in each_variant(executable, feeds, exact=exact):
            assert_close(found, expected, TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_large_matmul_is_warp_specialised_if_its_operands_can_be_copied(precision):
    target = replace(HOPPER, options=CompileOptions(precision))
    model, feeds = bottleneck()
    specs = schedule(simplify(read_model(model)), [feeds["x"]], target, exact=True).specs
    channels_first, _, channels_last, _ = ("mbarrier" in generate(spec).body for spec in specs)
    assert (channels_first, channels_last) == (False, True)


@pytest.mark.parametrize("rows", [24, 4096])
@pytest.mark.parametrize("k", [16, 2304])
def test_split_float32_is_as_close_to_float64_as_plain_float32(nvidia, portable, rows, k):
    """Positive operands are the hard case: errors that lean one way do not cancel."""
    weights = np.abs(noise(k, 256))
    model = one_matmul(rows, weights)
    with prepare(nvidia, model) as split, prepare(portable, model) as plain:
        assert "split float32 tensor cores" in last_method(split, {"x": noise(rows, k)})
        for scale, sign in [(1, np.abs), (1, np.positive), (1e30, np.positive), (1e-30, np.positive)]:
            x = sign(noise(rows, k)) * np.float32(scale)
            exact = x.astype(np.float64) @ weights
            ours, theirs = (
                np.linalg.norm(run(e, {"x": x})["y"] - exact) / np.linalg.norm(exact) for e in (split, plain)
            )
            print(f"{rows}x{k} times {scale:g}, {sign.__name__}: split {ours:.1e}, plain {theirs:.1e}")
            assert ours < max(theirs, 2 * np.finfo(np.float32).eps)


@pytest.mark.parametrize("rows", [24, 4096])
def test_split_float32_keeps_infinity_and_the_largest_numbers(nvidia, rows):
    weights, x = np.abs(noise(300, 100)) / 100, noise(rows, 300)
    x[1, 7], x[2, 9], x[3, 0], x[rows - 1, 299] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    with prepare(nvidia, one_matmul(rows, weights)) as executable:
        assert "split float32 tensor cores" in last_method(executable, {"x": x})
        np.testing.assert_allclose(run(executable, {"x": x})["y"], x.astype(np.float64) @ weights, 1e-5, 1e-5)


def test_the_persistent_kernel_never_reads_stale_memory(hopper):
    """The arena is reused from layer to layer and from run to run, with no launch in between."""
    model = small_layers(40)
    inputs = [noise(1, 32, 40, 40, seed=seed) for seed in range(3)]
    expected = [reference(model)({"x": x}) for x in inputs]
    with prepare(hopper, model) as executable:
        plan = executable.plan(inputs[:1], specialise=True)
        assert plan.count_launches() < len(plan.info.workloads) / 2
        for number in range(600):
            y, _ = plan.run([HostTensor(inputs[number % 3])], [None, None], timed=number % 50 == 7).outputs
            assert_close({"y": y}, {"y": expected[number % 3]["y"]})


@pytest.mark.parametrize("arguments", [persistent._MOST_ARGUMENTS, 80])
def test_the_persistent_kernel_follows_open_sizes(hopper, monkeypatch, arguments):
    """The largest shape has many times the example's groups. A small table cuts the steps into launches."""
    monkeypatch.setattr(persistent, "_MOST_ARGUMENTS", arguments)
    model = small_layers("side", "batch")
    inputs = [noise(batch, 32, side, side) for batch, side in ((2, 12), (1, 3), (9, 41), (3, 12), (2, 13))]
    expected = [reference(model)({"x": x})["y"] for x in inputs]
    with prepare(hopper, model) as executable:
        first = executable.plan(inputs[:1])
        assert first.count_launches() < len(first.info.workloads) / 2
        for number, case in enumerate([0, *np.random.default_rng(0).integers(len(inputs), size=200)]):
            plan = executable.plan([inputs[case]])
            y, _ = plan.run([HostTensor(inputs[case])], [None, None], timed=number % 10 == 7).outputs
            assert_close({"y": y}, {"y": expected[case]})
