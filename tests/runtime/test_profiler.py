import json

import numpy as np

from clinfer.descriptions import NetworkOptions
from tests.runtime.models import IMAGE, convolution, scale


def test_events_describe_each_workload(runtime):
    network = runtime.load_network(convolution(), name="profiled")
    network.run({"x": IMAGE})
    with network.profile() as profile:
        for _ in range(3):
            network.run({"x": IMAGE})
    count = len(network.placement) + 2
    assert [event.run for event in profile.events] == [0] * count + [1] * count + [2] * count
    copy_in, *kernels, copy_out = profile.events[:count]
    conv = max(kernels, key=lambda event: event.flops)
    place = profile.events.index(conv)
    assert (copy_in.nodes, copy_in.bytes, copy_out.nodes, copy_out.bytes) == (("x",), 48, ("y",), 48)
    assert (conv.backend, conv.flops) == ("opencl", 2 * 12 * 9)
    assert "conv" in conv.nodes
    assert conv.method
    assert conv.duration > 0
    starts = [event.start for event in profile.events]
    assert starts == sorted(starts)
    assert starts[0] >= 0

    header, *rows = profile.table().splitlines()
    assert "GFLOP/s" in header
    assert [row.split()[0] for row in rows] == [event.name for event in profile.events[:count]]
    assert json.loads(profile.to_json())["events"][place]["duration"] == conv.duration
    slices = [each for each in json.loads(profile.to_trace())["traceEvents"] if each["ph"] == "X"]
    assert (slices[place]["name"], slices[place]["ts"], slices[place]["dur"]) == (
        conv.name,
        conv.start * 1e6,
        conv.duration * 1e6,
    )


def test_a_profile_is_bounded_and_stops_when_told(engine):
    engine.load("n", scale().to_onnx())
    inputs = {"x": np.ones((1, 1), "float32")}
    engine.set_profiling("n", True)
    for _ in range(7000):
        engine.enqueue("n", inputs)
    engine.set_profiling("n", False)
    for _ in range(600):
        engine.enqueue("n", inputs)
    profile = engine.profile("n")
    assert (len(profile.events), profile.dropped, profile.events[-1].run) == (20_000, 1000, 6999)


def test_counters_cover_every_run_of_every_shape_and_outlive_a_reload(engine):
    engine.load("n", scale().to_onnx())
    for rows in range(1, 101):
        engine.enqueue("n", {"x": np.ones((rows, 1), "float32")})
    engine.load("n", scale().to_onnx(), NetworkOptions(backends=["reference"]))
    engine.enqueue("n", {"x": np.ones((1, 1), "float32")})

    (counts,) = engine.statistics().networks
    assert +counts.workloads == {
        ("cpu", "MultiplicationWorkload"): 100,
        ("cpu", "CopyMemGeneric"): 200,
        ("reference", "MultiplicationWorkload"): 1,
        ("reference", "CopyMemGeneric"): 2,
    }
    assert counts.copied_bytes == 2 * 4 * (5050 + 1)
    assert counts.queue_buckets[-1] == (float("inf"), 101)
    assert counts.sampled_runs == 1
    assert counts.sampled_seconds["cpu", "MultiplicationWorkload"] > 0
