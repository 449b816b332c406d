"""A repeated request skips its checks, so whatever could make those stale must be noticed."""

import itertools
import math
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import dispatcher, slice_over
from clinfer_server.runtime.loading import request_warm_up, warm_up
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.profiling.profiler import SAMPLE_PERIOD
from clinfer_server.runtime.stage import Stage
from tests.runtime.models import LOOK_UP, event_names, parse, scale
from tests.runtime.test_scheduling import busy

ONE_BY_ONE = NetworkOptions(shapes=[{"x": (1, 1)}])
BRANCH = parse(
    """g (bool negate, float[2] x) => (float[2] y) {
        y = If(negate) <
            then_branch = a () => (float[2] z) { z = Neg(x) },
            else_branch = b () => (float[2] z) { z = Relu(x) }
        >
    }"""
)


def calls_of(monkeypatch, owner, name):
    """A list that grows with each call of the function, which still does its work."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(None) or function(*arguments))
    return calls


def repeated(network, **inputs):
    io = network.bind({name: np.shape(value) for name, value in inputs.items()})
    for name, value in inputs.items():
        io.inputs[name][...] = value
    for _ in range(3):
        io.run()
    return io


def test_a_prepared_request_follows_its_network_and_ends_with_its_imports(runtime):
    network = runtime.load_network(scale(2), name="prepared")
    io = repeated(network, x=[[1]])
    runtime.load_network(scale(3), name="prepared")
    assert [io.run()["y"].item() for _ in range(3)] == [3, 3, 3]
    network.clear_imported(io.output_imports)
    with pytest.raises(clinfer.NotFoundError, match="output 'y'"):
        io.run()
    io = repeated(network, x=[[1]])
    network.unload()
    with pytest.raises(clinfer.NotFoundError, match="no network"):
        io.run()


def test_a_prepared_request_takes_the_branch_that_its_values_pick(runtime):
    io = repeated(runtime.load_network(BRANCH), negate=False, x=[-1, 2])
    for negate in (True, True, False, False, True):
        io.inputs["negate"][...] = negate
        assert_array_equal(io.run()["y"], [1, -2] if negate else [0, 2])


def test_a_prepared_request_does_not_stay_with_the_backend_that_one_odd_run_needed(server):
    fussy = parse(
        """g (bool plain, float[2] x) => (float[2] y) {
            y = If(plain) <
                then_branch = a () => (float[2] z) { z = Neg(x) },
                else_branch = b () => (float[2] z) <float half = {0.5}> {
                    training = Not(plain)
                    z = Dropout(x, half, training)
                }
            >
        }"""
    )
    with server.connect() as client:
        network = client.load_network(fussy, name="fussy", backends=["opencl", "reference"])
        io = repeated(network, plain=True, x=[1, 2])
        fallbacks = []
        for plain in (False, True, True):
            io.inputs["plain"][...] = plain
            assert (io.run()["y"].tolist() == [-1, -2]) == plain
            fallbacks.append(server.metric("clinfer_workloads_total", network="fussy", backend="reference"))
    assert 0 < fallbacks[0] == fallbacks[-1]


def test_a_prepared_request_can_fail_and_be_profiled(runtime):
    network = runtime.load_network(LOOK_UP, name="prepared-look-up")
    io = repeated(network, index=[1])
    io.inputs["index"][...] = 99
    with pytest.raises(clinfer.InvalidArgumentError, match=r"given 'index' of shape"):
        io.run()
    io.inputs["index"][...] = 2
    assert io.run()["y"] == 30
    assert "GatherWorkload" in event_names(network, io.run)


def test_prepared_requests_are_counted_and_sampled_and_keep_no_memory(engine):
    engine.load("n", scale().to_onnx())
    arrays = np.ones((1, 1), "float32"), np.ones((1, 1), "float32")
    x = engine.import_tensors("n", "input", {"x": slice_over(arrays[0])}, "owner")["x"].id
    y = engine.import_tensors("n", "output", {"y": slice_over(arrays[1])}, "owner")["y"].id
    runs = 2 * SAMPLE_PERIOD
    for _ in range(runs):
        assert engine.enqueue("n", {"x": x}, {"y": y}, key="key") == {"y": 2}
    (counts,) = engine.statistics().networks
    assert +counts.workloads == {("cpu", "MultiplicationWorkload"): runs, ("cpu", "CopyMemGeneric"): 2 * runs}
    assert (counts.copied_bytes, counts.shared_bytes, counts.sampled_runs) == (8 * runs, 0, 2)

    alive = [weakref.ref(array) for array in arrays]
    del arrays
    engine.release("owner")
    assert all(array() is None for array in alive)


@pytest.mark.parametrize(("key", "checks"), [("key", 1), (None, 3)])
def test_only_the_first_run_of_a_prepared_request_is_checked_and_bound(engine, monkeypatch, key, checks):
    engine.load("n", scale().to_onnx())
    x, y = np.ones((1, 1), "float32"), np.ones((1, 1), "float32")
    inputs = {"x": engine.import_tensors("n", "input", {"x": slice_over(x)})["x"].id}
    outputs = {"y": engine.import_tensors("n", "output", {"y": slice_over(y)})["y"].id}
    checked, bound = (
        calls_of(monkeypatch, dispatcher, "check_request"),
        calls_of(monkeypatch, Stage, "run"),
    )
    for value in (1, 2, 3):
        x[...] = value
        assert engine.enqueue("n", inputs, outputs, key=key) == {"y": 2 * value}
    assert (len(checked), len(bound)) == (checks, checks)


def test_a_binding_is_prepared_by_its_warm_up(in_process, monkeypatch):
    monkeypatch.setattr(request_warm_up, "_LONGEST_SECONDS", math.inf)
    io = in_process.load_network(scale(5), name="warm", shapes=[{"x": (1, 1)}]).bind({"x": (1, 1)})
    checked, bound = (
        calls_of(monkeypatch, dispatcher, "check_request"),
        calls_of(monkeypatch, Stage, "run"),
    )
    io.inputs["x"][...] = 2
    assert (io.run()["y"].item(), checked, bound) == (10, [], [])


def test_a_warm_up_leaves_no_trace(engine):
    engine.load("n", scale().to_onnx())
    x, y = np.full((1, 3), 21, "float32"), np.full((1, 3), -10, "float32")
    inputs = {"x": engine.import_tensors("n", "input", {"x": slice_over(x)})["x"].id}
    outputs = {"y": engine.import_tensors("n", "output", {"y": slice_over(y)})["y"].id}
    engine.set_profiling("n", True)
    before = engine.statistics()
    engine.warm_up("n", inputs, outputs, "key")
    assert engine.statistics() == before
    with busy(engine):  # it does not wait either
        engine.warm_up("n", inputs, outputs, "key")
    assert (x.tolist(), y.tolist(), engine.profile("n").events) == ([[21] * 3], [[-10] * 3], [])
    engine.set_profiling("n", False)
    assert_array_equal(engine.enqueue("n", inputs, outputs, key="key")["y"], [[42] * 3])


@pytest.mark.parametrize(("shape", "warm_ups"), [((1, 3), 1), ((8, 1), 1), ((1, 1000), 0)])
def test_imports_are_warmed_up_once_and_only_if_that_is_brief(engine, monkeypatch, shape, warm_ups):
    ticks, runs = itertools.count(0, 0.001), []
    monkeypatch.setattr(warm_up, "monotonic", lambda: next(ticks))
    engine.load("n", parse("g (float[N, L] x) => (float[N, L] y) { y = Relu(x) }"), ONE_BY_ONE)
    monkeypatch.setattr(LoadedNetwork, "run", lambda _, request: runs.append(request))
    x, y = (slice_over(np.zeros(shape, "float32")) for _ in range(2))
    inputs = {"x": engine.import_tensors("n", "input", {"x": x})["x"].id}
    outputs = {"y": engine.import_tensors("n", "output", {"y": y})["y"].id}
    for key in ("first", "first", "second"):
        engine.warm_up("n", inputs, outputs, key)
    assert len(runs) == warm_ups


def test_a_binding_survives_the_rejection_of_dummy_values(runtime):
    picky = parse(
        """g (int64[N] n) => (float[N] y) <float[1] table = {7}, int64 five = {5}> {
            index = Sub(n, five)
            y = Gather(table, index)
        }"""
    )
    assert repeated(runtime.load_network(picky), n=[5, 5]).run()["y"].tolist() == [7, 7]
