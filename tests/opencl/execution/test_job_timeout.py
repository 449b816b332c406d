"""Launches on a GPU whose driver resets it if one submission runs too long."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clinfer
from clinfer_server.backends.opencl.compiler.codegen.kernel import Launching, Pace
from clinfer_server.backends.opencl.compiler.target import JobTimeout
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.launch.ranges import MOST_GROUPS, GroupRange, Pacer
from clinfer_server.backends.opencl.targets.choice import targets_for
from clinfer_server.backends.opencl.targets.named_devices import NAMED_DEVICES, named_target
from clinfer_server.backends.protocol import HostTensor, NodeRefusedError
from tests.opencl.harness import assert_close, noise, prepare, reference, run, with_target

KERNELS = st.tuples(st.integers(0, 200) | st.integers(0, 200_000), st.floats(0, 1), st.sampled_from([8, 64]))
"""The groups, the seconds of all of them on one unit as a part of 50, and the size to launch with."""


@given(st.lists(KERNELS, min_size=1, max_size=5), st.integers(1, 40))
def test_ranges_cover_each_grid_once_and_no_submission_is_too_long(kernels, units):
    groups, shares, sizes = map(np.array, zip(*kernels, strict=True))
    work = np.minimum(shares * 50, groups)  # a group that takes longer than the timeout is refused
    text = SimpleNamespace(group_size=64, launching=Launching(pace=Pace(1, 1, units)))
    ranges = Pacer([text] * len(kernels), sizes).ranges(groups.astype(np.uint32), work)
    ranges = ranges or [GroupRange(step, 0, count, False) for step, count in enumerate(groups)]
    assert [each.step for each in ranges] == sorted(each.step for each in ranges)
    for step, count in enumerate(groups):
        own = [each for each in ranges if each.step == step]
        ends = [0, *itertools.accumulate(each.groups for each in own)]
        assert ends == [*(each.first for each in own), count]
        assert all(each.groups * 64 // sizes[step] <= MOST_GROUPS for each in own)
    seconds = 0
    for step, _, count, flushes_first in ranges:
        seconds = seconds * (not flushes_first) + math.ceil(count / units) * work[step] / max(groups[step], 1)
        assert seconds <= 1


@pytest.fixture
def slow(portable):
    """By its bound on the time, one submission has room for 100,000 operations and bytes."""
    return with_target(portable, compute_units=1, job_timeout=JobTimeout(seconds=1, unit_rate=200_000))


@pytest.fixture
def flushes(monkeypatch):
    """The queue of each flush so far."""
    queues, flush = [], driver.flush
    monkeypatch.setattr(driver, "flush", lambda queue: queues.append(queue.value) or flush(queue))
    return queues


@pytest.mark.drivers
def test_long_launches_are_split_and_flushed_and_short_ones_are_not(slow, flushes):
    graph = clinfer.Graph()
    x = graph.input("x", ("rows", 64))
    graph.output("normalised", graph.softmax(x))
    graph.output("repeated", graph.op("Tile", x, np.int64([1, 2])))
    with prepare(slow, graph.to_onnx()) as executable:
        for rows, is_split in ((1001, True), (3, False), (777, True)):
            flushes.clear()
            feeds = {"x": noise(rows, 64)}
            assert_close(run(executable, feeds), expected := reference(graph.to_onnx())(feeds))
            plan = executable.plan([feeds["x"]])
            assert (plan.count_launches() > 2) == bool(flushes) == is_split
            assert len(flushes) >= sum(each.bytes for each in plan.info.workloads) // 100_000
            timed = plan.run([HostTensor(feeds["x"])], [None, None], timed=True)
            assert_close(dict(zip(executable.graph.outputs, timed.outputs, strict=True)), expected)
            assert len(timed.spans) == 2


def test_each_batch_slice_is_a_submission_of_its_own(portable, flushes):
    costs = portable.target.costs
    slow_bus = replace(costs, float32=replace(costs.float32, bus_bytes=1, kernel_seconds=-1))
    discrete = with_target(
        portable,
        replace(portable.target, costs=slow_bus),
        has_own_memory=True,
        job_timeout=JobTimeout(1, 1e9),
    )
    graph, feeds = clinfer.Graph(), {"x": noise(4, 64)}
    graph.output("y", graph.relu(graph.input("x", (4, 64))))
    with prepare(discrete, graph.to_onnx()) as executable:
        plan = executable.plan([feeds["x"]], specialise=True)
        flushes.clear()
        assert_close(run(executable, feeds), {"y": np.maximum(feeds["x"], 0)})
    slices = len(plan.compiled.template.slicing.byte_ends)
    uploads, kernels = Counter(flushes).values()
    assert uploads == slices > 1
    assert kernels >= slices - 1


def test_a_loop_that_one_group_cannot_finish_in_time_is_left_to_cpu_for_those_sizes_only(slow, monkeypatch):
    graph = clinfer.Graph()
    x = graph.input("x", ("length", 1, 4))
    graph.output("y", graph.op("RNN", x, noise(1, 8, 4), noise(1, 8, 8) / 4, hidden_size=8))
    with prepare(slow, graph.to_onnx()) as alone:
        feeds = {"x": noise(2000, 1, 4)}
        assert_close(run(alone, feeds), reference(graph.to_onnx())(feeds))
    with prepare(slow, graph.to_onnx(), may_refuse_part=True) as executable:
        for _ in range(2):
            with pytest.raises(NodeRefusedError, match="resets the GPU"):
                executable.plan([noise(2000, 1, 4)])
            monkeypatch.setattr(executable, "workers", None)  # nothing is compiled twice
        feeds = {"x": noise(20, 1, 4)}
        assert_close(run(executable, feeds), reference(graph.to_onnx())(feeds))


def test_an_nvidia_gpu_with_a_display_is_paced_only_on_the_portable_target_and_not_as_a_small_one():
    targets = targets_for(replace(NAMED_DEVICES["h200"], has_job_timeout=True))
    assert [each.hardware.job_timeout for each in targets] == [None, None, (2, 5e9)]


@pytest.mark.parametrize("name", NAMED_DEVICES)
def test_every_gpu_but_nvidias_is_taken_to_have_a_timeout(name):
    for portable in (False, True):
        has_timeout = named_target(name, portable=portable).hardware.job_timeout is not None
        assert has_timeout != NAMED_DEVICES[name].vendor.startswith("NVIDIA")
