"""A Loop runs its body on the device, and gives what ONNX Runtime does."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clinfer
from clinfer_server import Runtime
from tests.onnx_text import parse
from tests.runtime.models import shared
from tests.runtime.test_shapes import onnx_runtime


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def checked(in_process):
    """Loads a model on OpenCL alone, and gives a function that compares one run with ONNX Runtime's."""

    def load(text, **constants):
        model = parse(text, **constants).SerializeToString()
        network = in_process.load_network(model, name="loop", backends=["opencl"])

        def check(**feeds):
            feeds = {name: np.asarray(value) for name, value in feeds.items()}
            results = list(network.run(feeds).values())
            for result, expected in zip(results, onnx_runtime(model, feeds), strict=True):
                assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)
            return results

        check.network = network
        return check

    return load


def compiled(runtime):
    statistics = runtime.statistics()
    return statistics.cache_hits + statistics.cache_misses


@pytest.mark.parametrize(
    ("controls", "iterations"), [("n, go", 3), ('n, ""', 3), ('"", go', 6), ('"", ""', 6)]
)
def test_it_ends_at_the_trip_count_or_on_the_condition(checked, controls, iterations):
    check = checked(
        f"""g (float x, int64 n, bool go) => (float y, int64[T] steps) {{
            y, steps = Loop({controls}, x) <body = b (int64 i, bool c, float s)
                => (bool d, float t, int64 k) {{
                t = Add(s, s); d = Less(t, limit); k = Identity(i) }}> }}""",
        limit=np.float32(50),
    )
    assert check(x=np.float32(1), n=3, go=True)[1].tolist() == list(range(iterations))
    check(x=np.float32(1), n=30, go=True)


@pytest.mark.parametrize(("width", "iterations"), [(3, 5000), (200, 1400), (300, 1), (300, 37), (70000, 9)])
def test_scan_outputs_of_any_size(checked, width, iterations):
    check = checked(
        """g (int32[W] x, int64 n) => (int32[T,W] rows, int32[T,W] same, int32[W] sums) {
            last, rows, same = Loop(n, "", x) <body = b (int64 i, bool c, int32[W] s)
                => (bool d, int32[W] t, int32[W] r, int32[W] e) {
                d = Identity(c); t = Add(s, x); r = Identity(s); e = Identity(x) }>
            sums = ReduceSum<keepdims = 0>(rows, zero) }""",
        zero=np.int64([0]),
    )
    check(x=np.arange(width, dtype=np.int32) % 7, n=iterations)


DECODER = """g (int64[1] first, float[1,P,16] past, int64 n) => (int64[T,1] tokens, float[1,L,16] cache) {
    last, cache, tokens = Loop(n, "", first, past)
        <body = b (int64 i, bool c, int64[1] token, float[1,?,16] keys)
        => (bool d, int64[1] next, float[1,?,16] more, int64[1] made) {
        word = Gather(table, token); place = Gather(places, i); sum = Add(word, place)
        x = Unsqueeze(sum, zero)
        more = Concat<axis = 1>(keys, x); turned = Transpose<perm = [0, 2, 1]>(more)
        scores = MatMul(x, turned); weights = Softmax(scores); mixed = MatMul(weights, more)
        logits = MatMul(mixed, head); best = ArgMax<axis = 2, keepdims = 0>(logits)
        next = Squeeze(best, zero); made = Identity(next); ends = Equal(next, end); d = Not(ends) }> }"""


def test_a_decoder_with_a_growing_cache_compiles_nothing_after_its_load(checked, in_process):
    weights = {"table": random(50, 16), "places": random(80, 16), "head": random(16, 50)}
    check = checked(DECODER, **weights, zero=np.int64([0]), end=np.int64([-1]))
    check(first=[1], past=random(1, 0, 16), n=1)
    before = compiled(in_process)
    for past, count in [(0, 80), (5, 40)]:
        tokens, cache = check(first=[3], past=random(1, past, 16), n=count)
        assert (len(tokens), cache.shape[1]) == (count, past + count)
    assert compiled(in_process) == before
    with pytest.raises(clinfer.InvalidArgumentError, match="index is out of range"):
        check.network.run({"first": [3], "past": random(1, 0, 16), "n": np.array(81)})


def test_no_iterations_need_no_valid_body(in_process):
    text = """g (float[T,4] xs, int64 n) => (float[S,4] ys) {
        ys = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[4] y) {
            d = Identity(c); first = Slice(xs, zero, one); y = Reshape(first, four) }> }"""
    model = parse(text, zero=np.int64([0]), one=np.int64([1]), four=np.int64([4])).SerializeToString()
    network = in_process.load_network(model, name="loop", backends=["opencl"])
    assert network.run({"xs": random(0, 4), "n": np.array(0)})["ys"].shape == (0, 4)
    with pytest.raises(clinfer.InvalidArgumentError, match="Reshape"):
        network.run({"xs": random(0, 4), "n": np.array(1)})


def test_nested_loops_and_a_branch_on_the_data(checked):
    check = checked(
        """g (float[20,20] x, int64 n) => (float[20,20] y, int64[T] signs) {
            y, signs = Loop(n, "", x) <body = outer (int64 i, bool c, float[20,20] s)
                => (bool d, float[20,20] t, int64 sign) {
                d = Identity(c); product = MatMul(s, w); total = ReduceSum<keepdims = 0>(product)
                positive = Greater(total, zero); sign = Cast<to = 7>(positive)
                t = If(positive) <
                    then_branch = a () => (float[20,20] p) {
                        p = Loop(i, "", product) <body = inner (int64 j, bool e, float[20,20] u)
                            => (bool f, float[20,20] v) { f = Identity(e); m = Sub(u, x); v = Tanh(m) }> },
                    else_branch = b () => (float[20,20] q) { q = Sin(product) }> }> }""",
        w=random(20, 20) / 5,
        zero=np.float32(0),
    )
    assert set(check(x=random(20, 20), n=8)[1].tolist()) == {0, 1}


def test_a_branch_on_the_data_needs_no_loop(checked):
    check = checked(
        """g (float[N,2] x) => (float[M,2] y) {
            most = ReduceMax<keepdims = 0>(x); is_large = Greater(most, one)
            y = If(is_large) <then_branch = a () => (float[N,2] p) { p = Div(x, most) },
                else_branch = b () => (float[K,2] q) { q = Concat<axis = 0>(x, x) }> }""",
        one=np.float32(1),
    )
    assert [len(check(x=random(1000, 2) * scale)[0]) for scale in (1, 0.01)] == [1000, 2000]


def test_the_iteration_number_may_decide_a_shape(checked, in_process):
    check = checked(
        """g (float[N] x, int64 n) => (float[T] sums) {
            sums = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float sum) {
                d = Identity(c); start = Unsqueeze(i, zero); part = Slice(x, start, end)
                sum = ReduceSum<keepdims = 0>(part) }> }""",
        zero=np.int64([0]),
        end=np.int64([1 << 40]),
    )
    before = compiled(in_process)
    check(x=random(400), n=300)
    assert compiled(in_process) - before < 10


ADDING = """g (float[N,300] x, int64 n) => (float[N,300] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[N,300] s) => (bool d, float[N,300] t) {
        d = Identity(c); t = Add(s, x) }> }"""


def test_imports_and_batches_pass_through_any_number_of_iterations(in_process):
    network = in_process.load_network(
        parse(ADDING).SerializeToString(), name="loop", backends=["opencl"], max_batch=8
    )
    x = shared(in_process, random(2, 300))

    def check(row, n):
        assert_allclose(network.run({"x": row, "n": np.array(n)})["y"], row * (n + 1), rtol=1e-4)

    for n in (0, 40):
        assert_allclose(network.run({"x": x, "n": np.array(n)})["y"], x.array * (n + 1), rtol=1e-4)
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(check, random(60, 1, 300), [n] * 60))


def test_a_long_loop_keeps_no_more_memory_than_a_short_one(in_process):
    network = in_process.load_network(parse(ADDING).SerializeToString(), name="loop", backends=["opencl"])

    def device_bytes(n):
        network.run({"x": random(9, 300), "n": np.array(n)})
        return next(each.device_bytes for each in in_process.statistics().networks if each.name == "loop")

    assert device_bytes(3) == device_bytes(500)


def test_a_scan_output_must_keep_its_shape(in_process):
    text = """g (float[1] x, int64 n) => (float[] y) {
        last, y = Loop(n, "", x) <body = b (int64 i, bool c, s) => (bool d, t, r) {
            d = Identity(c); t = Concat<axis = 0>(s, x); r = Neg(t) }> }"""
    network = in_process.load_network(parse(text).SerializeToString(), name="loop", backends=["opencl"])
    with pytest.raises(clinfer.InvalidArgumentError, match=r"one shape and type, not float32 \[2\] and then"):
        network.run({"x": [1], "n": np.array(2)})


def test_a_small_body_goes_to_cpu_by_default(in_process):
    info = in_process.validate_network(parse(ADDING).SerializeToString())
    assert {workload.backend for workload in info.placement} == {"cpu"}
    assert list(info.fallbacks.values()) == ["opencl: too small a body to launch for each iteration"]


def test_an_endless_loop_is_stopped_and_the_network_serves_on():
    growing = """g (float[N] x, int64 n) => (float[M] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, s) => (bool d, t) {
            d = Identity(c); t = Concat<axis = 0>(s, s) }> }"""
    endless = {"x": random(1, 300), "n": np.array(1 << 62)}
    with Runtime(loop_seconds=1, max_tensor_bytes=1 << 20, backends=["opencl"]) as runtime:
        network = runtime.load_network(parse(ADDING).SerializeToString())
        with pytest.raises(clinfer.DeadlineExceededError, match="Loop was stopped after 1 s"):
            network.run(endless)
        with pytest.raises(clinfer.DeadlineExceededError, match="at its deadline"):
            network.run(endless, timeout=0.1)
        soon = time.monotonic() + 0.05
        with pytest.raises(clinfer.CancelledError):
            runtime._engine.enqueue(network.name, endless, cancelled=lambda: time.monotonic() > soon)
        assert_array_equal(network.run({**endless, "n": np.array(1)})["y"], endless["x"] * 2)
        with pytest.raises(clinfer.ResourceExhaustedError, match="a tensor may have 1048576"):
            runtime.load_network(parse(growing).SerializeToString()).run(
                {"x": random(5), "n": np.array(1000)}
            )
