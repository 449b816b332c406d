"""The executables of one network keep one copy of their weights on the device."""

from contextlib import closing
from dataclasses import replace

import pytest

import clinfer
from clinfer_server.backends.opencl.execution import weights as device_weights
from clinfer_server.backends.protocol import CompileOptions
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify, spill_constants
from tests.opencl.harness import assert_close, noise, prepare, run

WEIGHTS, X = noise(256, 256), noise(3, 256)


def layer(weights, spill):
    builder = clinfer.Graph()
    builder.output("y", builder.input("x", ("rows", 256)) @ weights)
    graph = simplify(read_model(builder.to_onnx()))
    return spill_constants(graph) if spill else graph


@pytest.mark.parametrize("spill", [False, True])
def test_weights_are_stored_and_counted_once_and_outlive_the_first_executable(native, spill):
    graph, options, before = layer(WEIGHTS, spill), CompileOptions(), native.context.memory.used
    first, second = native.prepare(graph, options), native.prepare(replace(graph), options)
    for executable in (first, second):
        assert_close(run(executable, {"x": X}), {"y": X @ WEIGHTS})
    assert WEIGHTS.nbytes <= first.device_bytes + second.device_bytes < 1.5 * WEIGHTS.nbytes
    assert native.context.memory.used - before < 1.5 * WEIGHTS.nbytes
    first.close()
    assert_close(run(second, {"x": X}), {"y": X @ WEIGHTS})
    assert first.device_bytes == 0
    assert second.device_bytes >= WEIGHTS.nbytes
    second.close()
    assert native.context.memory.used <= before


@pytest.mark.parametrize("spill", [False, True])
def test_other_weights_under_the_same_name_are_not_shared(native, spill):
    options, graphs = CompileOptions(), [layer(WEIGHTS, spill), layer(-WEIGHTS, spill)]
    assert graphs[0].constants.keys() == graphs[1].constants.keys()
    with (
        closing(native.prepare(graphs[0], options)) as first,
        closing(native.prepare(graphs[1], options)) as second,
    ):
        assert_close(run(first, {"x": X}), {"y": X @ WEIGHTS})
        assert_close(run(second, {"x": X}), {"y": X @ -WEIGHTS})


def test_weights_reach_a_device_that_cannot_be_filled_in_place(portable, monkeypatch):
    monkeypatch.setattr(device_weights, "_fill_in_place", device_weights._fill)
    builder, bias, last = clinfer.Graph(), noise(256), noise(256, 40, seed=1)
    builder.output("y", (builder.input("x", ("rows", 256)) @ WEIGHTS + bias) @ last)
    with prepare(portable, builder.to_onnx()) as executable:
        assert_close(run(executable, {"x": X}), {"y": (X @ WEIGHTS + bias) @ last})
