"""Copy and compute overlap: a batch is uploaded in slices. Any device can be described as a discrete GPU."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

import clinfer
from clinfer.errors import InvalidArgumentError
from clinfer_server import Sketch
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.execution import device_choice
from clinfer_server.backends.protocol import HostTensor
from tests.opencl import random_graphs
from tests.opencl.harness import assert_close, is_cpu, noise, prepare, reference, run, with_target


@pytest.fixture(scope="module")
def discrete(native):
    return with_target(OpenCLBackend(portable=is_cpu(native)), has_own_memory=True)


@pytest.fixture
def eager(discrete):
    """Its bus is so slow that it slices every batch that it can, however small."""
    costs = discrete.target.costs
    slow = {
        name: replace(getattr(costs, name), bus_bytes=1, kernel_seconds=-1) for name in ("float32", "float16")
    }
    return with_target(discrete, replace(discrete.target, costs=replace(costs, **slow)))


def slicing_of(executable, feeds):
    return executable.schedule([feeds[name] for name in executable.graph.inputs], exact=True).slicing


def run_sliced(executable, feeds):
    plan = executable.plan([feeds[name] for name in executable.graph.inputs], specialise=True)
    assert plan.compiled.template.slicing
    return run(executable, feeds, specialise=True)


def stem(shape):
    """The sliced layers write to a concatenation, to an output, and to a tensor read across samples."""
    graph = clinfer.Graph()
    gain, x = graph.input("gain", (shape[0], 1, 1, 1)), graph.input("x", shape)
    first = graph.relu(graph.conv(x, noise(16, 3, 3, 3), noise(16), padding=1)) * gain
    second = graph.conv(first, noise(16, 16, 3, 3) / 12, padding=1) + first
    graph.output("pooled", graph.pool(second, "max", 2, stride=2))
    graph.output("y", graph.softmax(graph.op("Concat", first, second, axis=1), axis=0))
    return graph.to_onnx(), {"gain": noise(shape[0], 1, 1, 1), "x": noise(*shape)}


@pytest.mark.parametrize(("shape", "is_sliced"), [((32, 3, 224, 224), True), ((32, 3, 32, 32), False)])
def test_only_a_large_batch_is_sliced(discrete, shape, is_sliced):
    model, feeds = stem(shape)
    with prepare(discrete, model) as executable:
        assert bool(slicing_of(executable, feeds)) == is_sliced


def test_a_layer_that_is_mostly_weights_is_not_sliced(discrete):
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", (64, 16384)) @ np.zeros((16384, 2048), np.float32))
    with prepare(discrete, graph.to_onnx()) as executable:
        assert slicing_of(executable, {"x": np.zeros((64, 16384), np.float32)}) is None


def test_a_sketch_stays_one_kernel(eager, monkeypatch):
    monkeypatch.setattr(device_choice, "targets_for", lambda *_, **__: [eager.target])
    graph = clinfer.Graph()
    y = graph.input("x", (8, 16)) @ noise(16, 16)
    assert Sketch(graph).check(y) is None
    with prepare(eager, graph.to_onnx({"y": y})) as executable:
        assert slicing_of(executable, {"x": noise(8, 16)})


@pytest.mark.parametrize(("batch", "ends"), [(2, [1, 2]), (7, [1, 3, 5, 7])])
def test_slices_come_from_an_array_an_import_or_several_requests(eager, batch, ends):
    model, feeds = stem((batch, 3, 9, 10))
    expected, gain = reference(model), HostTensor(feeds["gain"])
    shared = np.ndarray(feeds["x"].shape, np.float32, mmap.mmap(-1, feeds["x"].nbytes))
    parts = [HostTensor(part) for part in np.split(shared, [1, 2, 6])]
    given = [HostTensor(shared), HostTensor(shared, eager.import_memory(shared))]
    with prepare(eager, model) as executable:
        plan = executable.plan(list(feeds.values()), specialise=True)
        assert plan.compiled.template.slicing.byte_ends == [end * shared[0].nbytes for end in ends]
        for number, x in enumerate([*given, HostTensor(np.zeros_like(shared), None, parts)] * 2):
            shared[...] = noise(*shared.shape, seed=number)
            result = plan.run([gain, x], [None, None], timed=number > 2)
            found = dict(zip(executable.graph.outputs, result.outputs, strict=True))
            assert_close(found, expected(feeds | {"x": shared}))
            assert len(result.spans) == len(plan.info.workloads) * (number > 2)


@pytest.mark.parametrize("mixing", ["Softmax", "ReduceMax", "Transpose"])
def test_an_input_that_is_read_across_samples_stays_whole(eager, mixing):
    graph, feeds = clinfer.Graph(opset=13), {"x": noise(4, 4)}
    attributes = {"Softmax": {"axis": 0}, "ReduceMax": {"axes": [0]}, "Transpose": {}}[mixing]
    x = graph.input("x", (4, 4))
    graph.output("y", graph.relu(x @ noise(4, 4, seed=1)) + graph.op(mixing, x, **attributes))
    with prepare(eager, graph.to_onnx()) as executable:
        assert slicing_of(executable, feeds) is None


def test_a_bad_index_in_the_last_slice_is_found(eager):
    graph, table = clinfer.Graph(), noise(10, 4)
    graph.output("y", graph.op("Gather", table, graph.input("ids", (8, 3), "int64")))
    ids = np.arange(24).reshape(8, 3) % 10
    with prepare(eager, graph.to_onnx()) as executable:
        with pytest.raises(InvalidArgumentError, match="out of range"):
            run_sliced(executable, {"ids": np.where(np.arange(8)[:, None] == 7, 10, ids)})
        np.testing.assert_array_equal(run_sliced(executable, {"ids": ids})["y"], table[ids])


@pytest.mark.parametrize("seed", [0, 16, 38, 98, 376])
def test_random_graphs_in_slices(eager, seed):
    made = random_graphs.RandomGraph(seed, layers=4)
    (feeds,) = made.feeds
    with prepare(eager, made.model) as executable:
        assert_close(run_sliced(executable, feeds), reference(made.model)(feeds), 2e-4)


def test_slices_are_taken_from_device_tensors_too(eager):
    model, feeds = stem((8, 3, 8, 8))
    x, gain, memory = feeds["x"], HostTensor(feeds["gain"]), eager.memory
    rows = [memory.upload(x[:3]), HostTensor(x[3:4]), memory.upload(x[4:])]
    with prepare(eager, model) as executable:
        plan = executable.plan([feeds["gain"], x], specialise=True)
        assert plan.compiled.template.slicing
        for given in (memory.upload(x), HostTensor(np.zeros_like(x), None, rows)):
            outputs = plan.run([gain, given], [None, None]).outputs
            assert_close(dict(zip(executable.graph.outputs, outputs, strict=True)), reference(model)(feeds))
