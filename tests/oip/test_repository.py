"""Finding models, their settings, and loading them by name."""

import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Engine, Settings
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.network_settings import read_tables, with_table
from clinfer_server.serving.models.repository import Repository
from clinfer_server.serving.models.scan import scan
from tests.oip import models
from tests.oip.models import X, inline
from tests.servers import COMMAND, ServerProcess, environment, wait_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "models"
    models.write(folder / "scale/1/model.onnx", models.scale(1))
    models.write(folder / "flat.onnx", models.scale(2))
    (folder / "settings.toml").write_text("")
    return folder


@pytest.fixture(scope="module")
def site(folder):
    with ServerProcess(folder, "--config", folder / "settings.toml", "--backends", "cpu") as process:
        yield process


@pytest.fixture
def remote(site):
    with triton.InferenceServerClient(site.address) as client:
        yield client


def factor(client, name):
    return int(client.infer(name, [inline("x", X)]).as_numpy("y")[1] / X[1])


def index(client):
    return {m.name: (m.version, m.state) for m in client.get_model_repository_index().models}


def read_settings(path, defaults):
    return {name: with_table(defaults, name, table, path) for name, table in read_tables(path).items()}


def test_layouts(tmp_path):
    wanted = {
        "a.b": ("a.b.onnx", "1"),
        "lite": ("lite/0/model.tflite", "0"),
        "many": ("many/10/model.onnx", "10"),
        "split": ("split/1/model.onnx/model.onnx", "1"),
    }
    passed_over = [
        "many/9/model.onnx",
        "many/11/notes",
        "many/012/model.onnx",
        "._a.onnx",
        "plan/1/model.plan",
    ]
    for file in [*passed_over, *(file for file, _ in wanted.values())]:
        models.write(tmp_path / file, b"")
    engine = Engine(Settings(backends=("cpu",)))

    def repository(*paths):
        return Repository(engine, RequestLog(engine), paths, {}, None, NetworkOptions())

    def found(*paths):
        choices = repository(*paths).catalog().choices
        return {name: choice.models for name, choice in choices.items() if choice.models}

    assert found(tmp_path) == {name: [(tmp_path / f, version, "")] for name, (f, version) in wanted.items()}
    assert list(found(tmp_path / "many", tmp_path / "a.b.onnx")) == ["many", "a.b"]
    with pytest.raises(clinfer.InvalidArgumentError, match=r"holds no \.onnx"):
        repository(tmp_path / "plan").load_all()
    models.write(tmp_path / "many/extra.onnx", b"")
    assert list(found(tmp_path / "many")) == ["many", "extra"]
    models.write(tmp_path / "many.onnx", b"")
    assert "would have one name" in found(tmp_path)["many"][0].fault
    engine.close()


@pytest.fixture
def served(tmp_path):
    """Loads a model's folder, and tells which of the files answers. The n-th file multiplies by n."""
    engine = Engine(Settings(backends=("reference",)))

    def serve(files, config=None):
        for place, file in enumerate(files):
            models.write(tmp_path / "m" / file, b"text" if file.endswith(".txt") else models.scale(place))
        if config is not None:
            models.write(tmp_path / "m/config.pbtxt", config.encode() if isinstance(config, str) else config)
        repository = Repository(engine, RequestLog(engine), [tmp_path], {}, None, NetworkOptions())
        repository.load_all()
        file = files[int(engine.enqueue("m", {"x": X})["y"][1] / X[1])]
        assert engine.describe("m").version == file.partition("/")[0]
        return file

    yield serve
    engine.close()


THREE = ["1/model.onnx", "2/model.onnx", "10/model.onnx"]
PINNED = """name: "m"  # café
platform: "onnxruntime_onnx"
input [ { name: "x", data_type: TYPE_FP32, dims: [ -1 ] } ]
instance_group [ { count: 2 kind: KIND_GPU } ]
parameters: { key: "version_policy" value: { string_value: "all {}" } }
# version_policy: { all: {} }
version_policy: { specific: { versions: [1, 2] } }
"""


@pytest.mark.parametrize(
    ("files", "config", "chosen", "logged"),
    [
        (THREE, None, 2, ["m/1: version_policy asks for the newest 1", "m/2: version_policy asks"]),
        (THREE, "version_policy { all {} }", 2, ["loaded 'm:1'", "loaded 'm:2'"]),
        (THREE, "version_policy: { latest: { num_versions: 2 } }", 2, ["m/1: version_policy asks", "'m:2'"]),
        (THREE, PINNED, 1, ["m/10: version_policy does not list it", "loaded 'm:1'"]),
        (THREE, PINNED.replace("\n", "\r\n").encode("utf-8-sig"), 1, []),
        (THREE, "version_policy { specific { versions: 1 versions: 7 } }", 0, ["m/7: version_policy lists"]),
        (["1/model.onnx", "2/better.onnx", "2/labels.txt"], None, 1, []),
        (["1/model.onnx", "2/better", "2/labels.txt"], None, 1, []),
        (["1/model.onnx", "2/Better.ONNX/graph.onnx"], None, 1, []),
        (["1/model.onnx", "1/other.onnx"], None, 0, ["other.onnx: model.onnx serves"]),
        (["1/model.onnx", "1/b.bin"], 'default_model_filename: "b.bin"', 1, ["model.onnx: b.bin serves"]),
        (THREE, b"# gr\xf6\xdfe\nversion_policy { specific { versions: 2 } }", 1, []),
        (["1/model.onnx", "2/model.onnx.part", "3/model.part"], None, 0, ["m/2: it holds no"]),
        (["1/model.onnx", "2/model.py", "2/a.onnx", "2/b.onnx"], None, 0, ["m/2: it holds no"]),
        (["1/model.onnx", "1/model.py"], None, 0, []),
        (["1/model.onnx", "2/a.txt", "03/model.onnx"], None, 0, ["m/2: it holds no", "m/03: a version's"]),
    ],
)
def test_the_version_and_file_that_serve(served, caplog, files, config, chosen, logged):
    caplog.set_level("INFO")
    assert served(files, config) == files[chosen]
    assert [line for line in logged if line not in caplog.text] == []


@pytest.mark.parametrize(
    ("files", "config", "message"),
    [
        (["1/model.onnx", "2/a.onnx", "2/b.onnx"], None, "2 holds several models"),
        (["1/a.onnx", "2/b.onnx"], 'default_model_filename: "a.onnx"', "2 holds ['b.onnx']"),
        (THREE, 'default_model_filename: "../1/model.onnx"', "inside a version's folder"),
        (THREE, "version_policy { specific { versions: [3] } }", "none of them holds a model"),
        (THREE, "version_policy { specific { version: 1 } }", 'no field named "version"'),
        (THREE, "version_policy { }", "one of latest, all and specific"),
        (THREE, "\nversion_policy { specific { versions: one } }", "as protobuf text: 2:"),
        (THREE, PINNED.encode("utf-16"), "not UTF-8"),
        (THREE, "version_policy { all {} }".encode("utf-16-le"), "not UTF-8"),
        (["1/model.py", "1/helper.onnx"], 'backend: "python"', "is a Python model"),
    ],
)
def test_no_other_model_serves_in_place_of_the_right_one(served, files, config, message):
    with pytest.raises(clinfer.InvalidArgumentError, match=re.escape(message)):
        served(files, config)


@pytest.mark.parametrize("link", ["2", "2/model.onnx", "config.pbtxt"])
def test_a_broken_link_does_not_bring_back_an_older_version(served, tmp_path, link):
    (path := tmp_path / "m" / link).parent.mkdir(parents=True)
    path.symlink_to(tmp_path / "unmounted")
    with pytest.raises(clinfer.Error, match=f"cannot load.*m/{link}"):
        served(["1/model.onnx"])


def test_each_model_fails_alone(tmp_path):
    for file in ("good/1/model.onnx", "unsure/2/a.onnx", "unsure/2/b.onnx", "typo.onnx", "python/1/model.py"):
        models.write(tmp_path / file, models.scale(2))
    models.write(tmp_path / "cut.onnx", models.scale(2)[:40])
    (tmp_path / "python/config.pbtxt").write_text('backend: "python"')
    (settings := tmp_path / "settings.toml").write_text(
        "networks.gone.max_batch = 2\nnetworks.typo.batch = 2"
    )
    (tmp_path / "loop.onnx").symlink_to("loop.onnx")
    models.write(tmp_path / os.fsdecode(b"\xff.onnx"), models.scale(2))
    reasons = {
        "\\udcff": "is not UTF-8",
        "loop": "no model file",
        "cut": "cut.onnx",
        "python": "is a Python model",
        "typo": "networks.typo.batch: unknown key",
        "unsure": "holds several models",
    }
    with (
        ServerProcess(tmp_path, "--config", settings, "--backends", "reference") as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        assert (client.is_server_ready(), factor(client, "good")) == (True, 2)
        indexed = {model.name: model for model in client.get_model_repository_index().models}
        command = [*COMMAND, "list", "--address", server.address]
        listed = subprocess.run(command, capture_output=True, text=True, env=environment())
        for name, reason in reasons.items():
            assert (client.is_model_ready(name), indexed[name].state) == (False, "UNAVAILABLE")
            assert all(reason in text for text in (indexed[name].reason, server.log, listed.stderr))
            with pytest.raises(InferenceServerException, match=f"NOT_FOUND.*{reason}"):
                factor(client, name)
        client.load_model("good")
        assert server.log.count("ignoring the settings of 'gone'") == 1
        settings.write_text("")
        client.load_model("typo")
        with server.connect() as native:
            assert list(native.load_failures()) == ["\\udcff", "cut", "loop", "python", "unsure"]


def test_a_faulty_model_stops_the_start_if_it_is_alone(tmp_path):
    models.write(tmp_path / "cut.onnx", models.scale(2)[:40])
    with closing(Engine(Settings(backends=("reference",)))) as engine:
        repository = Repository(engine, RequestLog(engine), [tmp_path], {}, None, NetworkOptions())
        with pytest.raises(clinfer.InvalidArgumentError, match=r"cannot load .*cut\.onnx"):
            repository.load_all()


def test_a_faulty_folder_holds_up_no_other_model(remote, folder):
    for file in ("unsure/3/a.onnx", "unsure/3/b.onnx"):
        models.write(folder / file, models.scale(3))
    assert index(remote)["unsure"] == ("3", "UNAVAILABLE")
    remote.load_model("flat")
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*several models"):
        remote.load_model("unsure")


def test_unload_and_load(site, remote, folder):
    models.write(folder / "late/4/model.onnx", models.scale(7))
    assert index(remote)["late"] == ("4", "UNAVAILABLE")
    remote.load_model("late")
    assert (factor(remote, "late"), index(remote)["late"]) == (7, ("4", "READY"))
    with site.connect() as client:
        client.load_network(models.scale(8), name="late")
    assert (factor(remote, "late"), index(remote)["late"]) == (8, ("1", "READY"))
    remote.unload_model("late")
    remote.unload_model("late")
    assert not remote.is_model_ready("late")
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        remote.unload_model("absent")


def test_the_reload_command(site, remote, folder):
    def reload():
        command = [*COMMAND, "reload", "edited", "--address", site.address]
        return subprocess.run(command, capture_output=True, text=True, env=environment())

    models.write(folder / "edited.onnx", models.scale(9))
    assert reload().stdout.startswith("loaded 'edited'")
    models.write(folder / "edited.onnx", b"not a model")
    failed = reload()
    assert (failed.returncode, "cannot load" in failed.stderr) == (1, True)
    assert factor(remote, "edited") == 9


def test_a_caller_names_no_path(remote, folder):
    outside = folder.parent / "outside"
    models.write(outside / "1/model.onnx", models.scale(3))
    for name in (str(outside), "../outside", "scale/1/model.onnx", str(folder / "flat.onnx"), "", "*"):
        with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*hold no model"):
            remote.load_model(name)
    with pytest.raises(InferenceServerException, match=r"UNIMPLEMENTED.*only a name"):
        remote.load_model("flat", config="{}", files={"file:1/model.onnx": models.scale(3)})


def test_a_reload_fails_no_request_and_a_bad_one_changes_nothing(site, remote, folder):
    done, seen = threading.Event(), [[] for _ in range(3)]

    def call(factors):
        with triton.InferenceServerClient(site.address) as client:
            while not done.wait(0.001):
                factors.append(factor(client, "scale"))

    with ThreadPoolExecutor(len(seen)) as pool:
        callers = [pool.submit(call, factors) for factors in seen]
        try:
            for version in range(2, 6):
                models.write(folder / f"scale/{version}/model.onnx", models.scale(version))
                remote.load_model("scale")
                wait_until(lambda version=version: all(factors[-1:] == [version] for factors in seen))
            models.write(folder / "scale/6/model.onnx", models.scale(6)[:40])
            with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*6/model\.onnx"):
                remote.load_model("scale")
        finally:
            done.set()
    assert [caller.exception() for caller in callers] == [None] * 3
    assert all(factors == sorted(factors) for factors in seen)
    assert (factor(remote, "scale"), index(remote)["scale"]) == (5, ("5", "READY"))


def test_versions_serve_side_by_side(site, remote, folder):
    def ask(version):
        reply = remote.infer("many", [inline("x", X)], model_version=version)
        return int(reply.as_numpy("y")[1] / X[1]), reply.get_response().model_version

    for version in (1, 2, 3):
        models.write(folder / f"many/{version}/model.onnx", models.scale(version))
    (folder / "many/config.pbtxt").write_text("version_policy { latest { num_versions: 2 } }")
    remote.load_model("many")
    assert [ask(version) for version in ("", "2", "3")] == [(3, "3"), (2, "2"), (3, "3")]
    assert remote.get_model_metadata("many").versions == ["2", "3"]
    assert [remote.is_model_ready("many", version) for version in "123"] == [False, True, True]
    statistics = remote.get_inference_statistics("many").model_stats
    assert {(s.name, s.version, s.inference_count) for s in statistics} == {
        ("many", "2", 1),
        ("many", "3", 2),
    }
    command = [*COMMAND, "list", "--address", site.address]
    listed = subprocess.run(command, capture_output=True, text=True, env=environment()).stdout
    assert re.search(r"^many:2 +2 .* cpu +max_batch=auto precision=fp32", listed, re.MULTILINE)

    done, seen = threading.Event(), set()

    def call():
        while not done.is_set():
            seen.update([("", *ask("")), ("3", *ask("3"))])

    with site.connect() as client, ThreadPoolExecutor(1) as pool:
        pinned, caller = client.network("many:3"), pool.submit(call)
        try:
            models.write(folder / "many/4/model.onnx", models.scale(4))
            remote.load_model("many")
            wait_until(lambda: ("", 4, "4") in seen or caller.done())
        finally:
            done.set()
        caller.result()
        assert seen == {("", 3, "3"), ("", 4, "4"), ("3", 3, "3")}
        assert pinned.run({"x": X})["y"][1] == 3 * X[1]

        models.write(folder / "many/5/model.onnx", b"not a model")
        with pytest.raises(InferenceServerException, match=r"5/model\.onnx"):
            remote.load_model("many")
        assert [each.name for each in client.networks() if "many" in each.name] == ["many", "many:3"]
        assert (ask(""), ask("3")) == ((4, "4"), (3, "3"))
        remote.unload_model("many")
        assert not [each.name for each in client.networks() if "many" in each.name]


def test_a_reload_reads_the_settings_again(site, remote, folder):
    config = folder / "settings.toml"
    config.write_text('[networks.flat]\nbackends = ["reference"]\nmax_batch = 8\nshapes = [{ x = [4] }]')
    remote.load_model("flat")
    for text, message in [
        ("networks.flat.max_batch = -1", r"networks\.flat\.max_batch"),
        ("networks.flat.shapes = [{ z = [4] }]", r"settings\.toml.*no input 'z'"),
    ]:
        config.write_text(text)
        with pytest.raises(InferenceServerException, match=message):
            remote.load_model("flat")
    config.write_text("")
    with site.connect() as client:
        assert {step.backend for step in client.network("flat").placement} == {"reference"}
    assert factor(remote, "flat") == 2


def test_hugging_face_folders_and_their_settings(tmp_path):
    cached = "models--someone--cached"
    for folder in ("export", f"{cached}/snapshots/abc"):
        models.write(tmp_path / folder / "onnx/model.onnx", b"")
        models.write(tmp_path / folder / "config.json", b"{}")
    models.write(tmp_path / cached / "refs/main", b"abc")
    assert list(scan([tmp_path], {})) == ["export", "cached"]
    assert scan([tmp_path / "export"], {})["export"].models[0].path == tmp_path / "export"
    models.write(tmp_path / "export/model.onnx", b"")
    assert scan([tmp_path / "export"], {})["model"].models[0].path == tmp_path / "export/model.onnx"
    (path := tmp_path / "settings.toml").write_text('networks.a = { state = "auto", image.size = [2, 3] }')
    processing = {"image": {"size": [2, 3]}, "relative_to": tmp_path}
    assert read_settings(path, NetworkOptions()) == {"a": NetworkOptions(state="auto", processing=processing)}


def test_settings_override_only_what_they_set(tmp_path):
    path, defaults = tmp_path / "settings.toml", NetworkOptions(max_batch=4)
    path.write_bytes(
        b'\xef\xbb\xbf[networks.a]\r\nprecision = "fp16"\r\n[networks."b.c"]\r\nmax_batch = 0\r\n'
    )
    assert read_settings(path, defaults) == {
        "a": replace(defaults, precision="fp16"),
        "b.c": NetworkOptions(max_batch=0),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a]", "a: unknown key; expected one of ['networks']"),
        ("networks.a = 3", "networks.a: expected a table, got 3"),
        ("networks.a.batch = 8", "networks.a.batch: unknown key; expected one of ['backends', "),
        ('networks."b.c".max_batch = "8"', "networks.\"b.c\".max_batch: should be a valid integer, got '8'"),
        ("networks.a.max_batch = true", "networks.a.max_batch: should be a valid integer"),
        ('networks.a.backends = "cpu"', "networks.a.backends: should be a valid list"),
        ('networks.a.backends = ["cpu", "cuda"]', "networks.a.backends[1]: should be 'opencl', "),
        ('networks.a.precision = "int8"', "networks.a.precision: should be 'fp32' or 'fp16'"),
        ("networks.a.shapes = [{ x = [1, -1] }]", "networks.a.shapes[0].x[1]: should be greater"),
        ("networks.a.image.sise = 3", "networks.a.image.sise: unknown key; expected one of ['antialias', "),
        ("\nprecision = fp16", "line 2"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, text, message):
    path = tmp_path / "settings.toml"
    path.write_text(text)
    with pytest.raises(clinfer.InvalidArgumentError, match=re.escape(message)):
        read_settings(path, NetworkOptions())
