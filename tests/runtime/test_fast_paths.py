"""Each name in CLINFER_DISABLE turns its path off. The client's spinning is tested with the local socket."""

from dataclasses import replace

import numpy as np
import pytest

import clinfer
from clinfer_server.runtime import Engine, Settings
from tests.servers import ServerProcess


def two_layers(rows, width):
    graph = clinfer.Graph()
    hidden = graph.relu(graph.input("x", (rows, width)) @ np.ones((width, 100), "float32"))
    graph.output("y", hidden @ np.ones((100, 7), "float32"))
    return graph.to_onnx()


@pytest.fixture
def start(monkeypatch):
    """`start(disabled)` gives an engine on a CPU device."""
    engines = []

    def start(disabled, **settings):
        monkeypatch.setenv("CLINFER_DISABLE", disabled)
        engines.append(engine := Engine(Settings(backends=["opencl"], **settings)))
        if engine.device.kind != "cpu":
            pytest.skip("the models are sized for a CPU's paths")
        return engine

    yield start
    for engine in engines:
        engine.close()


def with_hardware(engine, **properties):
    backend = engine._opencl
    backend.target = replace(backend.target, hardware=replace(backend.target.hardware, **properties))
    return engine


@pytest.mark.parametrize(("disabled", "programs"), [("", 1), ("persistent_kernels", 2)])
def test_persistent_kernels(start, disabled, programs):
    engine = start(disabled)

    def built():
        counts = engine.statistics()
        return counts.cache_hits + counts.cache_misses

    before = built()
    engine.load("n", two_layers(2, 20))
    assert built() - before == programs
    assert (engine.enqueue("n", {"x": np.ones((2, 20), "float32")})["y"] == 2000).all()


@pytest.mark.parametrize(("disabled", "method"), [("", "direct int8"), ("packed_dots", "direct")])
def test_packed_dots(start, disabled, method):
    engine = with_hardware(start(disabled), vector_width=4, features=frozenset({"neon", "dotprod"}))
    graph = clinfer.Graph()
    graph.output("y", graph.op("MatMulInteger", graph.input("x", (4, 8), "int8"), np.ones((8, 8), "int8")))
    assert [each.method for each in engine.validate("n", graph.to_onnx()).placement] == [method]


@pytest.mark.parametrize(("disabled", "kernels"), [("", 1), ("spinning, tile_fusion", 2)])
def test_tile_fusion(start, disabled, kernels):
    engine = with_hardware(start(disabled), compute_units=1)
    assert len(engine.validate("n", two_layers(1200, 20)).placement) == kernels


@pytest.mark.parametrize("disabled", ["", "overlapped_upload"])
def test_overlapped_upload(start, disabled):
    engine = with_hardware(start(disabled, portable=True), has_own_memory=True)
    graph = clinfer.Graph()
    x = graph.input("x", (32, 3, 224, 224))
    for channels in (3, 16):
        x = graph.conv(x, np.ones((16, channels, 3, 3), "float32"), padding=1)
    graph.output("y", x)
    is_repeated_for_each_slice = len(engine.validate("n", graph.to_onnx()).placement) > 2
    assert is_repeated_for_each_slice == (not disabled)


def test_an_unknown_name_stops_a_server_and_a_client(server, monkeypatch):
    with pytest.raises(AssertionError, match="CLINFER_DISABLE takes"):
        ServerProcess(env={"CLINFER_DISABLE": "speed"})
    monkeypatch.setenv("CLINFER_DISABLE", "spinning,speed")
    with pytest.raises(clinfer.InvalidArgumentError, match=r"got \['speed'\]"):
        server.connect()
