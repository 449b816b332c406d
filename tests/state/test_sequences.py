"""Sequences whose state is carried from step to step."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clinfer
from clinfer.retention import Retention, Step
from clinfer_server import Runtime
from tests.onnx_text import parse
from tests.servers import wait_until
from tests.state.models import STATE, accumulator, add, doubler


def network(runtime, name="accumulator", width=4, **options):
    try:
        return runtime.network(f"state-{name}")
    except clinfer.NotFoundError:
        return runtime.load_network(accumulator(width), name=f"state-{name}", state=STATE, **options)


@pytest.mark.parametrize(
    "options", [{}, {"name": "wide", "width": 1000}, {"name": "host", "backends": ["cpu"]}]
)
def test_each_sequence_has_its_own_state_and_a_failed_step_leaves_it(runtime, options):
    net = network(runtime, **options)
    assert ([x.name for x in net.inputs], [x.name for x in net.outputs]) == (["i"], ["y"])
    assert net.info.state == STATE
    with net.sequence() as first, net.sequence() as second:
        with pytest.raises(clinfer.InvalidArgumentError):
            add(first, 10)
        assert [add(first, 1), add(second, 5), add(first, 2)] == [1, 5, 3]
        for bad in ({"i": [10]}, {"i": [1.5]}, {"i": [1], "sum": [[0.0] * 4]}):
            with pytest.raises(clinfer.InvalidArgumentError):
                first.run(bad)
        assert list(first.run({"i": [4]})) == ["y"]
        assert first.run({"i": [0]}, keep=["y"])["y"].numpy()[0, 0] == 7
        assert add(second, 1) == 6
    with pytest.raises(clinfer.InvalidArgumentError, match="closed"):
        add(first, 1)


def test_state_and_sequences_need_each_other(runtime):
    with pytest.raises(clinfer.InvalidArgumentError, match="must belong to a sequence"):
        network(runtime).run({"i": [1]})
    with pytest.raises(clinfer.InvalidArgumentError, match="has no state"):
        runtime.load_network(doubler(), name="state-none", backends=["cpu"]).sequence()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "auto"}, "found no pair"),
        ({"state": "yes"}, "state is 'auto'"),
        ({"state": {"total": "next"}}, "names input 'total'"),
        ({"state": {"sum": "later"}}, "names output 'later'"),
        ({"state": {"i": "next"}}, "cannot feed input 'i'"),
        ({"state": STATE, "initial_state": {"sum": np.ones(4, "f")}}, r"initial state .* is float32 \[4\]"),
        ({"state": STATE, "initial_state": {"i": np.ones(4, "f")}}, "initial_state names 'i'"),
        ({"state": STATE, "sequence_idle_seconds": -1}, "above 0"),
        ({"sequence_idle_seconds": 1}, "need state="),
    ],
)
def test_bad_options_are_refused_by_name(client, options, message):
    with pytest.raises(clinfer.InvalidArgumentError, match=message):
        client.load_network(accumulator(), **options)


def test_a_file_may_not_use_the_runtimes_own_operator(client):
    model = parse("g (float[2] x) => (float[2] y) { y = custom.AppendToCache <axis = 0> (x, x, x, x, x) }")
    model.graph.node[0].domain = model.opset_import[1].domain = "clinfer"
    with pytest.raises(clinfer.InvalidModelError):
        client.load_network(model.SerializeToString())


def test_the_initial_state_can_be_given(client):
    with network(client, "initial", initial_state={"sum": np.full((1, 4), -5, "f")}).sequence() as sequence:
        assert add(sequence, 1) == 6


def test_a_lost_sequence_is_an_error_and_never_a_fresh_start(in_process):
    net = network(in_process, "expiring", sequence_idle_seconds=0.5)
    before = in_process.statistics().sequences
    expired, reloaded = net.sequence(), net.sequence()
    assert add(expired, 1) == 1
    wait_until(lambda: in_process.statistics().sequences == before)
    assert add(reloaded, 1) == 1
    in_process.load_network(accumulator(), name=net.name, state=STATE)
    for sequence in (expired, reloaded) * 2:
        with pytest.raises(clinfer.NotFoundError, match="start a new sequence"):
            add(sequence, 1)


def test_a_restart_loses_sequences_and_a_drain_does_not_wait_for_sessions(start_server):
    old = start_server("--workers", 1, "--backends", "cpu")
    with old.connect(transport="grpc") as client:
        net = network(client)
        sequence = net.sequence()
        kept = sequence.run({"i": [2]}, keep=["y"])["y"]
        assert (kept.numpy()[0, 0], add(sequence, 1)) == (2, 3)
        assert old.stop() == 0
        assert "ran out of time" not in old.log
        with start_server("--port", old.port, "--backends", "cpu").connect() as other:
            network(other)
            with pytest.raises(clinfer.NotFoundError, match="server restarted"):
                add(sequence, 1)
            assert add(net.sequence(), 4) == 4


@given(
    st.lists(st.tuples(st.integers(0, 10), st.sampled_from(["seen", "lost", "twice", "late"])), max_size=8)
)
def test_the_state_is_that_of_the_steps_that_the_caller_saw_succeed(in_process, plan):
    """A reply may be lost, a request sent twice, or one that was given up arrive after its successor."""
    net, api = network(in_process), in_process._state.api
    after, total, late = 0, 0, None

    def send(value, step):
        return api.prepare(net.name, {"i": np.array([value])}, {}, Retention(step=step))(None, None)["y"][
            0, 0
        ]

    for number, (value, fate) in enumerate([*plan, (0, "seen")], 1):
        step = Step("unreliable", number, after, starts=not after)
        if fate == "late":
            late = step
        elif value == 10:
            with pytest.raises(clinfer.InvalidArgumentError, match="out of range"):
                send(value, step)
        else:
            for _ in range(1 + (fate == "twice")):
                assert send(value, step) == total + value
            if fate != "lost":
                after, total = number, total + value
            if late:
                with pytest.raises(clinfer.InvalidArgumentError, match="after a later one"):
                    send(1, late)
    api.release(["unreliable"])


def test_steps_of_many_sequences_are_batched(in_process):
    net = network(in_process, "batched", max_batch=8)

    def count(value):
        with net.sequence() as sequence:
            return [add(sequence, value) for _ in range(20)]

    def has_joined():
        with ThreadPoolExecutor(6) as threads, net.profile() as profile:
            assert list(threads.map(count, range(6))) == [[n * k for k in range(1, 21)] for n in range(6)]
        return any(event.method == "out of a batch" for event in profile.events)

    wait_until(has_joined, 60)


def test_sequences_are_limited_and_freed():
    with Runtime(backends=["cpu"], max_sequences=3) as runtime:
        net = network(runtime)
        held = [net.sequence() for _ in range(4)]
        with pytest.raises(clinfer.ResourceExhaustedError, match="3 sequences"):
            [add(sequence, 1) for sequence in held]
        held[0].close()
        assert add(held[3], 2) == 2
        held.clear()
        assert [add(net.sequence(), 1) for _ in range(10)] == [1] * 10


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_asyncio_keeps_the_order_and_undoes_a_cancelled_step(server, client, transport):
    async def main():
        async with clinfer.aio.connect(server.address, transport=transport) as connected:
            net = await connected.network(network(client).name)
            async with net.sequence() as sequence:
                results = await asyncio.gather(*(sequence.run({"i": [n]}) for n in range(1, 5)))
                assert [each["y"][0, 0] for each in results] == [1, 3, 6, 10]
                with server.frozen(), pytest.raises(clinfer.DeadlineExceededError):
                    await sequence.run({"i": [9]}, timeout=0.1)
                assert (await sequence.run({"i": [1]}))["y"][0, 0] == 11

    asyncio.run(main())
