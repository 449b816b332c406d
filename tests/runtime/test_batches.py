"""Each request of a batch gets what it would get alone."""

import threading
import time
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Engine, Settings, slice_over
from tests import onnx_text
from tests.runtime.models import parse, scale
from tests.runtime.test_scheduling import busy, counts
from tests.servers import wait_until

BATCHED = NetworkOptions(max_batch=8)
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def together(engine, requests):
    """Checks the results against those of each request alone, and counts the requests that were joined."""
    alone = [engine.enqueue("n", inputs) for inputs in requests]
    for _ in range(2):  # The first batch of its kind may have to be compiled, and then runs apart.
        wait_until(lambda: not engine.statistics().specialising)
        before = counts(engine).batched_requests
        with busy(engine) as queue:
            futures = [queue(inputs) for inputs in requests]
        for future, expected in zip(futures, alone, strict=True):
            for name, array in expected.items():
                assert_allclose(future.result()[name], array, rtol=1e-5, atol=1e-6, strict=True)
    return counts(engine).batched_requests - before


@pytest.fixture(params=["opencl", "cpu"])
def each_engine(request):
    with closing(Engine(Settings(backends=(request.param,)))) as engine:
        yield engine


def test_a_state_has_its_rows_on_the_second_axis(each_engine):
    """Two directions and two requests make a first axis that looks like the batch."""
    text = """g (float[N, 3, 4] x, float[2, N, 5] h) => (float[2, N, 5] next) {
        t = Transpose<perm = [1, 0, 2]>(x)
        y, next = GRU<hidden_size = 5, direction = "bidirectional">(t, w, r, "", "", h)
    }"""
    model = onnx_text.parse(text, w=noise(2, 15, 4), r=noise(2, 15, 5)).SerializeToString()
    assert each_engine.load("n", model, BATCHED).batch_axes == {"x": 0, "h": 1, "next": 1}
    for rows in ((1, 1), (2, 1, 3)):
        assert together(each_engine, [{"x": noise(n, 3, 4), "h": noise(2, n, 5)} for n in rows]) == len(rows)


def test_rows_of_a_later_axis_reach_an_imported_output(engine):
    engine.load("n", parse("g (float[N, 2] x) => (float[2, N] y) { y = Transpose(x) }"), BATCHED)
    arrays, result = [noise(1, 2), noise(3, 2)], np.zeros((2, 3), "float32")
    with busy(engine) as queue:
        queue({"x": arrays[0]}), queue({"x": arrays[1]}, {"y": slice_over(result)})
    assert_array_equal(result, arrays[1].T)
    assert counts(engine).batches == 1


@pytest.mark.parametrize("size", [1, 2000])
def test_inputs_with_no_batch_axis_must_be_equal(engine, size):
    text = f"g (float[N, 1] x, float[{size}] gain) => (y, z) {{ y = Mul(x, gain) z = Neg(gain) }}"
    engine.load("n", parse(text), BATCHED)
    usual, other = np.ones((2, size), "float32")
    other[-1] = 2
    assert together(engine, [{"x": noise(1, 1), "gain": usual.copy()} for _ in range(3)]) == 3
    assert together(engine, [{"x": noise(1, 1), "gain": gain} for gain in (usual, other)]) == 0


QUANTISED = {
    "dequantised": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "product": """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, matrix, z, zeros)
        both = Mul(s, steps) f = Cast<to = 1>(p) y = Mul(f, both)""",
    "flattened": """m = Flatten<axis = 2>(x) q, s, z = DynamicQuantizeLinear(m)
        p = MatMulInteger(q, matrix, z) f = Cast<to = 1>(p) y = Mul(f, s)""",
    "steps first": """t = Transpose<perm = [1, 0, 2]>(x) m = Flatten<axis = 2>(t) size = Shape(t)
        q, s, z = DynamicQuantizeLinear(m) d = DequantizeLinear(q, s, z) y = Reshape(d, size)""",
    "two activations": """t = Transpose<perm = [0, 2, 1]>(x) e = Neg(t) q, s, z = DynamicQuantizeLinear(x)
        r, u, v = DynamicQuantizeLinear(e) p = MatMulInteger(q, r, z, v) both = Mul(s, u) f = Cast<to = 1>(p)
        y = Mul(both, f)""",
    "convolution": """q, s, z = DynamicQuantizeLinear(x) p = ConvInteger<pads = [1, 1]>(q, filters, z, zero)
        f = Cast<to = 1>(p) y = Mul(f, s)""",
    "in a branch": """y = If(c) <else_branch = b () => (o) { o = Neg(x) },
        then_branch = a () => (d) { q, s, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, z) }>""",
}


@pytest.mark.parametrize("case", QUANTISED)
def test_each_request_has_a_dynamic_scale_of_its_own(each_engine, case):
    model = onnx_text.parse(
        f"g (float[N, {3 if case == 'convolution' else 'T'}, 8] x, bool c) => (y) {{ {QUANTISED[case]} }}",
        13 if case == "product" else 20,
        matrix=RANDOM.integers(-60, 60, (8, 4), "int8"),
        zeros=np.int8([0, 1, -2, 3]),
        steps=noise(4),
        filters=RANDOM.integers(0, 120, (2, 3, 3), "uint8"),
        zero=np.uint8(60),
    )
    assert not each_engine.load("n", model.SerializeToString(), BATCHED).unbatched_reason
    arrays = [noise(2, 3, 8) * np.float32([[[1]], [[9]]]), noise(1, 3, 8) * 1e4, abs(noise(3, 3, 8))]
    requests = [{"x": x, "c": np.array(True)} for x in (*arrays, np.zeros((1, 3, 8), "float32"))]
    assert together(each_engine, requests) == 4

    with busy(each_engine) as queue:
        queue({**requests[1], "x": np.full((1, 3, 8), np.nan, "float32")})
        beside_nan = queue(requests[0])
    assert_allclose(beside_nan.result()["y"], each_engine.enqueue("n", requests[0])["y"], rtol=1e-5)


def test_what_is_not_proved_runs_alone_and_says_why(runtime):
    model = parse("g (float[N, 2] x) => (float[N, 2] y) { [across] y = Softmax<axis = 0>(x) }")
    network = runtime.load_network(model, name="across", max_batch=8)
    assert network.info.unbatched_reason == "node 'across' (Softmax) works across the rows of the batch"
    assert runtime.validate_network(model, max_batch=8).unbatched_reason == network.info.unbatched_reason
    futures = [network.submit({"x": noise(1, 2)}) for _ in range(16)]
    assert all(future.result()["y"].tolist() == [[1, 1]] for future in futures)
    assert not network.info.batch_axes
    assert runtime.validate_network(scale(), max_batch=8).batch_axes == {"x": 0, "y": 0}


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_batch_goes_on_for_as_long_as_one_request_wants_it(engine, leaver):
    text = """g (float[N] x, int64 iterations) => (float[N] y) <bool yes = {1}> {
        y = Loop(iterations, yes, x) <body = each (int64 i, bool go, a) => (bool on, b) {
            on = Identity(go) b = Sin(a)
        }>
    }"""
    engine.load("n", parse(text), BATCHED)
    inputs, gone = {"x": noise(1), "iterations": np.array(2**60)}, [threading.Event(), threading.Event()]
    with busy(engine) as queue:
        futures = [queue(inputs, cancelled=each.is_set) for each in gone]

        def leave():
            wait_until(lambda: not counts(engine).queued)
            gone[leaver].set()
            time.sleep(0.3)  # A Loop looks at its callers every 0.1 s.
            outlived.append(not any(future.done() for future in futures))
            gone[1 - leaver].set()

        outlived = []
        threading.Thread(target=leave).start()
    assert outlived == [True]
    assert all(isinstance(future.exception(), clinfer.CancelledError) for future in futures)
