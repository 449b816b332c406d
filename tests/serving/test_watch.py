"""`--watch`: models follow their files."""

import os
import shutil
from contextlib import closing
from time import monotonic

import numpy as np
import pytest

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Engine, Settings
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models import watcher
from clinfer_server.serving.models.repository import Repository
from tests.servers import ServerProcess, wait_until


def scale(factor):
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", (1,)) * np.float32(factor))
    return graph.to_onnx()


class Site:
    """A watched folder. The test makes the polls."""

    def __init__(self, engine, folder):
        self.engine, self.folder = engine, folder
        self.write("settings.toml", b"")
        self.repository = Repository(
            engine, RequestLog(engine), [folder], {}, folder / "settings.toml", NetworkOptions()
        )
        self.watcher = watcher.Watcher(self.repository)

    def write(self, name, content):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def factors(self, polls=2):
        for _ in range(polls):
            self.watcher.poll()
        names = [network.name for network in self.engine.networks()]
        return {name: int(self.engine.enqueue(name, {"x": np.float32([1])})["y"][0]) for name in names}


@pytest.fixture
def site(tmp_path):
    with closing(Engine(Settings(backends=("reference",)))) as engine:
        yield Site(engine, tmp_path)


def test_models_come_change_and_go(site):
    site.write("flat.onnx", scale(2))
    site.write("m/1/model.onnx", scale(1))
    assert site.factors(polls=1) == {}
    assert site.factors(polls=1) == {"flat": 2, "m": 1}
    site.write("flat.onnx", scale(3))
    site.write("m/2/model.onnx", scale(2))
    site.write("m/config.pbtxt", b"version_policy { all { } }")
    assert site.factors() == {"flat": 3, "m": 2, "m:1": 1}
    shutil.rmtree(site.folder / "m/2")
    (site.folder / "flat.onnx").unlink()
    assert site.factors() == {"m": 1}


def test_only_what_changed_is_reloaded(site):
    site.write("a.onnx", scale(1))
    site.write("b.onnx", scale(2))
    site.factors()
    first = site.engine.find("a")
    site.write("settings.toml", b"networks.b.fusion = false")
    site.factors()
    assert site.engine.describe("b").settings["fusion"] == "false"
    site.write("settings.toml", b"networks.b.fusion = ")
    assert (site.factors(), set(site.engine.load_failures)) == ({"a": 1, "b": 2}, {"a", "b"})
    site.write("settings.toml", b"")
    assert (site.factors(), site.engine.load_failures) == ({"a": 1, "b": 2}, {})
    assert site.engine.find("a") is first


def test_a_bad_file_is_tried_once_and_the_old_network_stays(site, caplog):
    site.write("a.onnx", scale(1))
    site.factors()
    site.write("a.onnx", scale(2)[:-9])
    assert (site.factors(polls=5), caplog.text.count("cannot load")) == ({"a": 1}, 1)
    site.write("a.onnx", scale(2))
    assert (site.factors(), site.engine.load_failures) == ({"a": 2}, {})


@pytest.mark.parametrize(
    ("name", "start", "rest", "expected"),
    [
        ("m/config.pbtxt", b"", b"version_policy { specific { versions: 1 } }", {"m": 1}),
        ("m/3/model.onnx", scale(3), b"", {"m": 3}),
        ("m/2/weights", b"", b"0", {"m": 2}),
        ("settings.toml", b"", b"networks.m.fusion = false", {"m": 2}),
    ],
    ids=["config", "model", "weights", "settings"],
)
def test_a_writer_that_stalls_is_waited_for(site, name, start, rest, expected):
    site.write("m/1/model.onnx", scale(1))
    site.write("m/2/model.onnx", scale(9))
    site.write("m/config.pbtxt", b"version_policy { specific { versions: 2 } }" if "config" in name else b"")
    site.write("settings.toml", b"networks.m.winograd = false")
    site.factors()
    site.write("m/2/model.onnx", scale(2))
    (path := site.folder / name).parent.mkdir(exist_ok=True)
    with path.open("wb", buffering=0) as file:
        file.write(start)
        assert site.factors(polls=4) == {"m": 9}
        file.write(rest)
    assert site.factors() == expected


def test_where_writers_cannot_be_seen_a_file_must_rest_for_longer(site, monkeypatch):
    monkeypatch.setattr(watcher, "is_open_for_writing", lambda _: None)
    site.write("a.onnx", scale(1))
    assert site.factors(polls=4) == {}
    monkeypatch.setattr(watcher, "monotonic", lambda: monotonic() + watcher.UNSURE_SECONDS)
    assert site.factors(polls=1) == {"a": 1}


def test_a_start_waits_for_such_files_to_rest(site, monkeypatch):
    def go_on_writing(seconds):
        pauses.append(seconds)
        site.write("b.onnx", scale(3))

    pauses = []
    monkeypatch.setattr(watcher, "is_open_for_writing", lambda _: None)
    monkeypatch.setattr(site.watcher._stopped, "wait", go_on_writing)
    monkeypatch.setattr(site.watcher._thread, "start", lambda: None)
    site.write("a.onnx", scale(1))
    site.write("b.onnx", b"")
    site.watcher.start()
    assert (site.factors(polls=0), len(pauses), site.engine.load_failures) == ({"a": 1}, 1, {})


def test_a_file_that_changes_during_its_load_does_not_serve(site, monkeypatch):
    def load_and_change(*arguments, load=site.engine.load):
        os.utime(site.folder / "a.onnx", (0, 0))
        return load(*arguments)

    site.write("a.onnx", scale(1))
    with monkeypatch.context() as patch:
        patch.setattr(site.engine, "load", load_and_change)
        assert site.factors() == {}
    assert site.factors() == {"a": 1}


def test_what_a_caller_unloaded_or_replaced_is_left_alone(site):
    site.write("a.onnx", scale(1))
    site.write("b.onnx", scale(1))
    site.factors()
    site.repository.unload("a")
    site.repository.load_upload("b", scale(7), NetworkOptions(), None, None)
    site.write("a.onnx", scale(2))
    (site.folder / "b.onnx").unlink()
    assert site.factors() == {"b": 7}
    site.repository.load("a")
    site.write("a.onnx", scale(3))
    assert site.factors() == {"a": 3, "b": 7}


def test_a_failure_ends_when_its_model_is_unloaded_or_deleted(site):
    site.write("a.onnx", scale(1))
    site.factors()
    site.write("a.onnx", b"not a model")
    site.write("b.onnx", b"not a model")
    assert (site.factors(), set(site.engine.load_failures)) == ({"a": 1}, {"a", "b"})
    site.repository.unload("a")
    assert (site.factors(), set(site.engine.load_failures)) == ({}, {"b"})
    (site.folder / "b.onnx").unlink()
    site.write("c.onnx", scale(3))
    site.repository.load("c")
    assert site.engine.load_failures == {}


def test_a_server_that_starts_during_a_copy(tmp_path):
    with (tmp_path / "a.onnx").open("wb", buffering=0) as file:
        file.write(scale(2)[:20])
        with (
            ServerProcess(tmp_path, "--watch", "--backends", "reference") as server,
            server.connect() as client,
        ):
            assert "a.onnx, which is open for writing" in server.log
            file.write(scale(2)[20:])
            file.close()
            (network,) = wait_until(client.networks)
            assert network.run({"x": np.float32([1])})["y"] == 2
            assert (server.stop(), "cannot load" in server.log) == (0, False)
