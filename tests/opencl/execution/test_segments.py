"""Parts that run in segments: what follows a count is right for every count, and compiled at load."""

import itertools

import numpy as np
import pytest

from clinfer import Error
from clinfer_server import Runtime
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.protocol import HostTensor
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, noise, prepare, reference, run

CONSTANTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "many": np.int64([9]),
    "nought": np.int64(0),
    "third": np.int64(2),
    "half": np.float32([0.5]),
    "w": noise(8, 3),
}

TWO_STAGES = """g (float[1, 8, 12, 12] features, float[40, 4] proposals, bool[40] small, bool[40] large)
    => (float[?, 4] boxes, float[?] best) {
    a = Compress<axis = 0>(proposals, small); b = Compress<axis = 0>(proposals, large)
    POOL(a) POOL(b)
    pooled = Concat<axis = 0>(a_pooled, b_pooled); chosen = Concat<axis = 0>(a, b)
    flat = Flatten(pooled); logits = MatMul(flat, w); scores = ReduceMax<keepdims = 0>(logits, one)
    size = Size(scores); none = Equal(size, nought)
    kept = If(none) <
        then_branch = empty () => (int64[?] nothing) { nothing = Constant<value = int64[0] {}>() },
        else_branch = some () => (int64[?] column) {
            axes = Constant<value = int64[2] {0, 1}>()
            rows = Unsqueeze(chosen, zero); ranked = Unsqueeze(scores, axes)
            found = NonMaxSuppression(rows, ranked, many, half); column = Gather<axis = 1>(found, third)
        }>
    boxes = Gather(chosen, kept); best = Gather(scores, kept)
}"""
POOL = """{0}_count = Shape<end = 1>({0}); {0}_images = ConstantOfShape<value = int64[1] {{0}}>({0}_count)
    {0}_pooled = RoiAlign<sampling_ratio = 2>(features, {0}, {0}_images)"""

AFTER_TWO_COUNTS = """g (float[200, 4] x, bool[200] small, bool[200] large)
    => (float[?, 4] shifted, float[?, 4] padded, float[?] top, float[200, 4] scattered, float[?, ?] pairs) {
    a = Compress<axis = 0>(x, small); b = Compress<axis = 0>(x, large)
    total = ReduceSum(a, zero); shifted = Add(b, total)
    pads = Constant<value = int64[4] {1, 0, 2, 0}>(); padded = Pad(a, pads)
    joined = Concat<axis = 0>(a, x); sums = ReduceSum<keepdims = 0>(joined, one)
    count = Shape<end = 1>(b); k = Min(count, many); top, places = TopK(sums, k)
    where = NonZero(large); rows = Transpose(where); negated = Neg(b); scattered = ScatterND(x, rows, negated)
    columns = Transpose(b); pairs = MatMul(a, columns)
}"""


def model_of(text):
    return parse(text, **{name: x for name, x in CONSTANTS.items() if name in text}).SerializeToString()


def two_stages():
    return model_of(TWO_STAGES.replace("POOL(a)", POOL.format("a")).replace("POOL(b)", POOL.format("b")))


def masks(length, small, large):
    order = np.random.default_rng(small + large).permutation(length)
    return {"small": order < small, "large": order >= length - large}


def proposals(small, large):
    corners = np.abs(noise(40, 2)) * 3
    boxes = np.concatenate([corners, corners + 2 + np.abs(noise(40, 2, seed=1))], 1)
    return {"features": noise(1, 8, 12, 12), "proposals": boxes, **masks(40, small, large)}


def forbid_compiles(monkeypatch):
    monkeypatch.setattr(OpenCLExecutable, "_compile", lambda *_, **__: pytest.fail("a request compiled"))


def test_no_count_in_a_two_stage_detector_costs_a_compile(backend, monkeypatch):
    model = two_stages()
    expected = reference(model)
    with prepare(backend, model) as executable:
        executable.plan([proposals(0, 0)[name] for name in executable.graph.inputs], specialise=True)
        forbid_compiles(monkeypatch)
        for counts in itertools.product((7, 0, 1, 40), repeat=2):
            assert_close(run(executable, proposals(*counts)), expected(proposals(*counts)))


def test_operators_that_read_an_empty_tensor_are_compiled_at_load_too(backend, monkeypatch):
    model = model_of(AFTER_TWO_COUNTS)
    expected, x = reference(model), {"x": noise(200, 4)}
    with prepare(backend, model) as executable:
        executable.plan([(x | masks(200, 0, 0))[name] for name in executable.graph.inputs], specialise=True)
        forbid_compiles(monkeypatch)
        for counts in itertools.product((31, 0, 1, 200), repeat=2):
            feeds = x | masks(200, *counts)
            assert_close(run(executable, feeds), expected(feeds))
        arrays = [(x | masks(200, 5, 0))[name] for name in executable.graph.inputs]
        spans = executable.plan(arrays).run(list(map(HostTensor, arrays)), [], timed=True).spans
        assert [span.start for span in spans] == sorted(span.start for span in spans)


def test_a_shape_may_depend_on_a_matrix_product(native, monkeypatch):
    model = model_of("""g (float[30, 8] x) => (float[?, 3] y) {
        logits = MatMul(x, w); scores = ReduceMax<keepdims = 0>(logits, one); good = Greater(scores, half)
        flags = Cast<to = 7>(good); k = ReduceSum(flags)
        top, places = TopK(scores, k); y = Gather(logits, places)
    }""")
    with prepare(native, model) as executable:
        executable.plan([noise(30, 8)], specialise=True)
        forbid_compiles(monkeypatch)
        for scale in (1, 0.1, 0, 100):
            feeds = {"x": noise(30, 8) * np.float32(scale)}
            assert_close(run(executable, feeds), reference(model)(feeds))


def test_a_detector_is_one_part_and_its_profile_follows_the_counts(runtime):
    network = runtime.load_network(two_stages(), name="two-stages")
    assert {each.backend for each in network.placement} == {"opencl"}
    assert "CopyMemGeneric" not in {each.name for each in network.placement}
    assert "NonMaxSuppressionWorkload" in {each.name for each in network.placement}
    for counts, suppresses in [((9, 9), True), ((0, 0), False)]:
        with network.profile() as profile:
            network.run(proposals(*counts))
        assert ("NonMaxSuppressionWorkload" in {event.name for event in profile.events}) == suppresses


def test_the_memory_between_segments_is_reused_while_results_are_kept(native):
    with prepare(native, two_stages()) as executable:
        results = [run(executable, proposals(40, 40))]
        first = {name: array.copy() for name, array in results[0].items()}
        held = executable.device_bytes
        results += [run(executable, proposals(count, 40 - count)) for count in range(41)]
        assert executable.device_bytes <= held + 16_384
        assert_close(results[0], first, 0)


def test_an_output_that_a_count_makes_too_large_is_an_error():
    model = model_of("g (bool[100] x) => (int64[?, ?] y) { a = NonZero(x); b = Transpose(a); y = Mul(a, b) }")
    with Runtime(backends=["opencl"], max_tensor_bytes=1000) as runtime:
        network = runtime.load_network(model, name="pairs")
        assert network.run({"x": np.arange(100) < 3})["y"].tolist() == [[0, 0, 0], [0, 1, 2], [0, 2, 4]]
        with pytest.raises(Error, match="80000 bytes"):
            network.run({"x": np.ones(100, bool)})
