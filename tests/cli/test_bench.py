"""`clinfer bench` with mixed shapes and at a fixed rate."""

import json
import math
import time
from contextlib import contextmanager
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clinfer
from clinfer.tensor_info import TensorInfo
from clinfer_server.cli.load_generator import LoadGenerator, Timing, in_turn, summarise
from clinfer_server.cli.mixed_shapes import draw_shapes, parse_mixed_shapes
from clinfer_server.cli.samples import LEAST_REQUESTS, MOST_BYTES, timing_requests


def tensors(**shapes):
    return [TensorInfo(name, np.dtype(np.float32), shape) for name, shape in shapes.items()]


def shapes_sent(inputs, *options, seed=0):
    requests = timing_requests(inputs, (), parse_mixed_shapes(options), seed)
    return [tuple(request[tensor.name].shape for tensor in inputs) for request in requests]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 3)), min_size=1, max_size=3), st.integers(0, 99))
def test_every_size_of_a_list_of_ranges_is_drawn_and_no_other(items, seed):
    text = "/".join(f"{first}-{first + more}" if more else str(first) for first, more in items)
    drawn = islice(draw_shapes(tensors(x=(2, "n")), parse_mixed_shapes([f"x=2x{text}"]), seed), 300)
    assert {shapes["x"] for shapes in drawn} == {(2, a + i) for a, more in items for i in range(more + 1)}


def test_the_seed_decides_the_shapes():
    first, again, other = (shapes_sent(tensors(x=("n",)), "x=1-99", seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        (("n",), ("n",), ["a=1-2"], {(1, 1), (2, 2)}),
        (("n",), ("n",), ["a=1-2", "b=1-2"], {(1, 1), (2, 2)}),
        ((None,), (None,), ["a=1-2", "b=1-2"], {(1, 1), (2, 2)}),
        (("n",), ("m",), ["a=1-2", "b=1-2"], {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (("n", "n"), (5, "n"), ["a=1-2x1-2"], {(1, 1, 5, 1), (2, 2, 5, 2)}),
        ((None, None), (), ["a=1/2,1/2", "b="], {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (("?", "?"), (), ["a=7x1-2"], {(7, 1), (7, 2)}),
    ],
)
def test_sizes_of_one_name_stay_equal(a, b, options, expected):
    assert {first + second for first, second in shapes_sent(tensors(a=a, b=b), *options)} == expected


def test_an_assumed_size_is_reported_once(capsys):
    assert len(shapes_sent(tensors(a=("n",), b=(1, "m")), "a=1-2")) > 1
    assert capsys.readouterr().err == "the model leaves sizes open, so this assumes --shape b=1x128\n"


def test_large_mixed_requests_are_few():
    inputs = [TensorInfo("x", np.dtype(np.uint8), ("n",))]
    assert len(shapes_sent(inputs, f"x={MOST_BYTES}/{MOST_BYTES + 1}")) == LEAST_REQUESTS


def test_each_client_makes_every_call_in_an_order_of_its_own():
    calls = [partial(int, number) for number in range(20)]
    first, second = ([call() for _ in calls] for call in (in_turn(calls, 0), in_turn(calls, 1)))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))


@pytest.mark.parametrize(
    "option",
    [f"--shape={text}" for text in ("x=9-8", "x=1-", "x=1//2", "x=1-2-3", "x=1x", "=1", f"x=1-{10**30}")]
    + ["--rate=0", "--rate=nan", "--rate=inf", "--seconds=inf", "--seed=-1"],
)
def test_a_bad_option_is_named(command, option):
    done = command("bench", "any", option)
    assert done.status == 2
    assert option.partition("=")[0] in done.err


@pytest.fixture
def bench(command, client):
    """Times a sum, which fails unless its inputs are of one length, and gives the row and the warnings."""
    graph = clinfer.Graph()
    graph.output("y", graph.input("a", ("n",)) + graph.input("b", ("n",)))
    network = client.load_network(graph, name="bench-sum", backends=["cpu"])

    def run(*options):
        done = command("bench", "bench-sum", "--json", *options)
        assert done.status == 0, done.err
        (row,) = json.loads(done.out)
        return row, done.err

    yield run
    network.unload()


@pytest.mark.parametrize("transport", ["shared", "grpc"])
def test_mixed_shapes_are_served(bench, transport):
    row, warnings = bench("--shape=a=2-9", f"--transport={transport}", "--seconds=0.05")
    assert row["requests"] > 0
    assert warnings == ""


def test_a_rate_bounds_the_requests_of_the_warm_up_too(bench, server):
    before = server.metric("clinfer_requests_total", status="OK", network="bench-sum")
    row, warnings = bench("--shape=a=2", "--transport=local", "--rate=0.5", "--seconds=1")
    assert (row["requests"], row["requests_per_second"], row["rate_reached"], warnings) == (1, 0.5, True, "")
    assert server.metric("clinfer_requests_total", status="OK", network="bench-sum") - before == 3


def test_a_rate_that_is_not_reached_is_reported(bench):
    row, warnings = bench("--shape=a=2", "--transport=local", "--rate=1e9", "--seconds=0.05")
    assert not row["rate_reached"]
    assert "not 1e+09" in warnings


@contextmanager
def stalling(seconds):
    """The third call takes that long. It is the first to be timed, if the warm-up is of one request."""
    numbers = count()
    yield lambda: time.sleep(seconds if next(numbers) == 2 else 0)


@contextmanager
def noting_times(path):
    with path.open("a", buffering=1) as file:
        yield lambda: print(time.perf_counter(), file=file)


def test_a_stall_counts_for_every_request_that_was_due_during_it():
    with LoadGenerator(1) as generator:
        (timing,) = generator.run([partial(stalling, 0.3)], seconds=0.1, rate=50)
    assert (len(timing.latencies), timing.unsent) == (1, 4)
    assert summarise([timing]).p50_ms >= 200


def test_clients_share_a_schedule_and_serve_again_after_a_failure(tmp_path):
    caller = partial(noting_times, tmp_path / "times")
    with LoadGenerator(2) as generator:
        with pytest.raises(FileNotFoundError):
            generator.run([partial(stalling, 0), partial(noting_times, tmp_path / "no/times")], 0)
        start = time.perf_counter()
        timings = generator.run([caller, caller], seconds=0.25, rate=40)
    sent = sum(len(timing.latencies) for timing in timings)
    assert sent + sum(timing.unsent for timing in timings) == 10
    times = np.sort(np.loadtxt(tmp_path / "times"))[-sent:]
    assert (times >= start + np.arange(sent) / 40).all()


def test_unsent_requests_weigh_as_many_as_they_are():
    report = summarise([Timing([0.001] * 10_000, 10.0, unsent=90_000, unsent_waits=(1.0, 10.0))])
    assert (report.requests, report.requests_per_second) == (10_000, 1000)
    assert math.isclose(report.p50_ms, 5000, rel_tol=0.01)
    assert math.isclose(report.p99_ms, 9900, rel_tol=0.01)
