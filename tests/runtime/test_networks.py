"""Loading, replacing and checking requests."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server import Runtime
from tests.runtime.models import COUNT, FILTERED, IMAGE, LOOK_UP, convolution, parse, scale
from tests.servers import wait_until

VALUES = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": IMAGE}, r"no input 'z'; expected one of \['x'\]"),
        ({}, r"input 'x' is missing"),
        ({"x": IMAGE.astype("float64")}, "expected type float32, got float64"),
        ({"x": IMAGE[0]}, r"expected shape \[1, 3, 4, 1\], got \[3, 4, 1\]"),
        ({"x": IMAGE[:, :2]}, r"expected shape \[1, 3, 4, 1\], got \[1, 2, 4, 1\]"),
    ],
)
def test_a_bad_request_says_what_was_expected(runtime, inputs, message):
    network = runtime.load_network(convolution(), name="checked")
    with pytest.raises(clinfer.InvalidArgumentError, match=message):
        network.run(inputs)
    assert_array_equal(network.run({"x": IMAGE})["y"], FILTERED)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(VALUES),
        VALUES[::-1, ::2],
        VALUES.astype(">f4"),
        VALUES[:0],
        np.broadcast_to(VALUES[0], (5, 4)),
    ],
)
def test_any_array_layout_gives_the_same_result(engine, array):
    engine.load("n", scale().to_onnx())
    assert_array_equal(engine.enqueue("n", {"x": array})["y"], np.float32(array) * 2, strict=True)


@pytest.mark.parametrize("backend", ["opencl", "cpu", "reference"])
def test_scalars_empty_tensors_and_nan(runtime, backend):
    model = parse("g (float s, float[N] v) => (float t, float[N] w) { t = Neg(s) w = Add(v, s) }")
    network = runtime.load_network(model, name="edges", backends=[backend])
    for scalar, vector in [(np.nan, [1.0]), (2.0, [1.0, np.inf]), (2.0, [])]:
        inputs = {"s": np.float32(scalar), "v": np.float32(vector)}
        with network.bind({"v": [len(vector)]}) as io:
            io.inputs["s"][...], io.inputs["v"][...] = scalar, vector
            for results in (network.run(inputs), io.run()):
                assert_array_equal(results["t"], -inputs["s"], strict=True)
                assert_array_equal(results["w"], inputs["v"] + inputs["s"], strict=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_index_out_of_range_is_an_error_and_indices_are_copied(runtime, backend):
    network = runtime.load_network(LOOK_UP, name="look-up", backends=[backend])
    io = network.bind({"index": [2]})
    assert "gets a copy" in io.input_imports["index"].reason
    io.inputs["index"][...] = [1, 4]
    with pytest.raises(clinfer.InvalidArgumentError, match="4"):
        io.run()
    io.inputs["index"][...] = [1, -1]
    assert io.run()["y"].tolist() == [20, 40]


def test_replacing_a_network_fails_no_request(runtime):
    options = {"name": "replaced", "backends": ["cpu"]}
    network = runtime.load_network(scale(1.5), **options)
    io = network.bind({"x": (1, 1)})
    io.inputs["x"][...] = 1
    seen, done = set(), threading.Event()

    def keep_running(run):
        while not done.is_set():
            seen.add(run()["y"].item())

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_running, run) for run in (io.run, lambda: network.run({"x": [[1]]}))]
        try:
            for factor in (2, 3, 4):
                runtime.load_network(scale(factor), **options)
                wait_until(lambda: factor in seen)  # noqa: B023
            with pytest.raises(clinfer.InvalidModelError):
                runtime.load_network(b"not a model", **options)
        finally:
            done.set()
    assert [caller.exception() for caller in callers] == [None, None]
    assert seen <= {1.5, 2, 3, 4}
    assert io.run()["y"] == 4


def test_other_networks_serve_during_a_load(in_process):
    other = in_process.load_network(scale(), name="bystander", backends=["cpu"])
    answers = []

    def progress(stage, done, total):
        with ThreadPoolExecutor() as pool:
            answers.append(pool.submit(other.run, {"x": [[done]]}).result(20)["y"].item() == 2 * done)

    in_process.load_network(convolution(), name="loading", progress=progress)
    assert set(answers) == {True}


def test_a_graph_that_rejects_every_guess_still_loads(runtime):
    model = parse("g (float[N] x) => (float[7, M] y) <int64[2] rows = {7, -1}> { y = Reshape(x, rows) }")
    network = runtime.load_network(model, name="sevens", backends=["cpu"])
    assert [workload.name for workload in network.placement] == ["ReshapeWorkload"]
    assert network.run({"x": np.ones(14, "float32")})["y"].shape == (7, 2)


def test_a_listed_shape_that_the_graph_rejects_still_leaves_it_warm(in_process):
    pool = parse("g (float[1, 1, n] x) => (float[1, 1, m] y) { y = MaxPool<kernel_shape = [5]>(x) }")
    network = in_process.load_network(pool, shapes=[{"x": (1, 1, 2)}])
    warm = in_process.statistics()
    assert network.run({"x": np.arange(7, dtype="float32").reshape(1, 1, 7)})["y"].tolist() == [[[4, 5, 6]]]
    after = in_process.statistics()
    assert (after.cache_hits, after.cache_misses) == (warm.cache_hits, warm.cache_misses)


def test_a_hot_shape_gets_its_own_kernels_and_a_new_one_compiles_nothing(in_process):
    def compiled():
        wait_until(lambda: not in_process.statistics().specialising, 60)
        return in_process.statistics().cache_hits + in_process.statistics().cache_misses

    network = in_process.load_network(scale(3), name="hot", shapes=[])
    warm = compiled()
    for rows in range(2, 20):
        assert (network.run({"x": np.ones((rows, 37), "float32")})["y"] == 3).all()
    assert compiled() == warm

    io = network.bind({"x": (11, 37)})
    io.inputs["x"][...] = 2
    io.run()
    assert compiled() > warm
    io.inputs["x"][...] = 5
    assert (io.run()["y"] == 15).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": [{"x": (1, 2, 3)}]}, r"expected shape \[rows, columns\], got \[1, 2, 3\]"),
        ({"shapes": [{}]}, "input 'x' is missing"),
        ({"backends": ["cuda"]}, r"expected backends among \['opencl', 'cpu', 'reference'\], got \['cuda'\]"),
        ({"precision": "int4"}, "got 'int4'"),
    ],
)
def test_bad_options_are_named(engine, options, message):
    with pytest.raises(clinfer.InvalidArgumentError, match=message):
        engine.load("n", scale().to_onnx(), NetworkOptions(**options))


def test_absurd_sizes_are_refused(engine):
    with pytest.raises(clinfer.ResourceExhaustedError):
        engine.load("n", parse("g (float[100000, 100000] x) => (float[100000, 100000] y) { y = Neg(x) }"))
    engine.load("n", parse("g (float[N, 1] a, float[1, M] b) => (float[N, M] y) { y = Add(a, b) }"))
    column = np.ones((100_000, 1), "float32")
    with pytest.raises(clinfer.ResourceExhaustedError, match="40000000000 bytes"):
        engine.enqueue("n", {"a": column, "b": column.T})


def test_the_number_of_networks_is_limited(engine):
    for name in "abcc":
        engine.load(name, LOOK_UP)
    with pytest.raises(clinfer.ResourceExhaustedError, match="3 networks"):
        engine.load("d", LOOK_UP)
    engine.unload("b")
    with pytest.raises(clinfer.NotFoundError, match=r"no network 'b'; loaded are \['a', 'c'\]"):
        engine.describe("b")


def test_a_loop_with_no_deadline_is_limited_and_a_closed_runtime_says_so():
    with Runtime(backends=["cpu"], loop_seconds=0.05) as runtime:
        network = runtime.load_network(COUNT)
        with pytest.raises(clinfer.DeadlineExceededError, match=r"Loop was stopped after 0\.05 s"):
            network.run({"iterations": 2**62, "x": 0})
    with pytest.raises(clinfer.UnavailableError, match="closed"):
        network.run({"iterations": 1, "x": 0})


def test_a_cache_folder_that_cannot_be_made_does_not_stop_a_load(tmp_path):
    (tmp_path / "file").touch()
    graph, weights = clinfer.Graph(), np.arange(5000, dtype="float32")
    graph.output("y", graph.input("x", [5000]) + weights)
    with Runtime(cache_dir=tmp_path / "file" / "cache") as runtime:
        assert_array_equal(runtime.load_network(graph).run({"x": weights})["y"], weights * 2)


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_indices_that_change_during_a_run_stay_inside_the_table(client, backend):
    io = client.load_network(LOOK_UP, name="look-up", backends=[backend]).bind({"index": [100_000]})
    for step in range(40):
        io.inputs["index"][...] = 2
        run = io.submit()
        time.sleep(step * 2e-5)
        io.inputs["index"][...] = 2**40
        if error := run.exception():
            assert isinstance(error, clinfer.InvalidArgumentError)
        else:
            assert (io.outputs["y"] == 30).all()
    with pytest.raises(clinfer.InvalidArgumentError):
        io.run()
    io.inputs["index"][...] = 3
    assert (io.run()["y"] == 40).all()
