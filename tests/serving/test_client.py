"""The blocking client, over the local socket and over gRPC."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer_server.backends.opencl.device.discovery import select_device
from tests.runtime.models import parse
from tests.servers import wait_until
from tests.serving import models
from tests.serving.models import X, Y


def test_load_describe_run_and_unload(each_client, tmp_path):
    path = tmp_path / "from-a-file.onnx"
    path.write_bytes(models.relu().to_onnx())
    stages = []
    net = each_client.load_network(path, progress=lambda *report: stages.append(report))
    assert stages[0] == ("upload", path.stat().st_size, path.stat().st_size)
    assert net.inputs == [clinfer.TensorInfo("x", np.dtype("float32"), ("n",))]
    assert [step.name for step in net.placement] == ["ActivationWorkload"]
    assert "from-a-file" in [network.name for network in each_client.networks()]
    y = each_client.network("from-a-file").run({"x": X})["y"]
    assert_array_equal(y, Y, strict=True)
    assert y.flags.writeable
    net.unload()
    with pytest.raises(clinfer.NotFoundError, match="from-a-file"):
        net.run({"x": X})


def test_unnamed_models_and_options_do_not_replace_each_other(client):
    first = client.load_network(models.relu(), backends=["cpu"])
    second = client.load_network(models.relu(), backends=["reference"])
    assert [client.network(net.name).placement[0].backend for net in (first, second)] == ["cpu", "reference"]
    first.unload()
    second.unload()


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_validation_refuses_any_listed_shape_that_the_graph_rejects(client, backend):
    model = parse("g (float[A,B] a, float[C,D] b) => (float[E,F] y) { y = Add(a, b) }")
    good, bad = {"a": (2, 6), "b": (1, 6)}, {"a": (1, 6), "b": (1, 8)}
    assert client.validate_network(model, backends=[backend], shapes=[good]).placement
    with pytest.raises(clinfer.InvalidArgumentError, match=r"'a' of shape \[1, 6\], 'b' of shape \[1, 8\]"):
        client.validate_network(model, backends=[backend], shapes=[good, bad])


def test_validation_blames_shapes_and_never_dummy_values(client):
    fixed = parse("g (float[A,B] x) => (float[C] y) <int64[1] size = {12}> { y = Reshape(x, size) }")
    with pytest.raises(clinfer.InvalidArgumentError, match="cannot take 'x'"):
        client.validate_network(fixed, shapes=[{"x": (2, 5)}])
    given = parse("g (float[A,B] x, int64[1] size) => (float[C] y) { y = Reshape(x, size) }")
    assert client.validate_network(given, shapes=[{"x": (2, 5)}]).placement
    parts = ", ".join(f"part{i}" for i in range(1, 100))
    long = parse(f"g (float[A,B] x, int64[100] sizes) => (float[C,B] y) {{ y, {parts} = Split(x, sizes) }}")
    assert client.validate_network(long, shapes=[{"x": (200, 5)}]).placement


def test_listed_shapes_reach_inputs_that_share_their_names(client):
    model = parse("g (float[N,M] a, float[N,M] b) => (float[N,M] y) { y = Add(a, b) }")
    assert client.validate_network(model, shapes=[{"a": (2, 6)}]).placement[0].bytes == 3 * 48


def test_a_node_that_rejects_a_request_is_reported_with_the_shapes_sent(client):
    model = parse("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    with pytest.raises(clinfer.InvalidArgumentError, match=r"given 'a' of shape \[4\], 'b' of shape \[3\]"):
        client.load_network(model, backends=["cpu"]).run({"a": X, "b": X[:3]})


def test_validation_loads_nothing(client):
    before = len(client.networks())
    assert client.validate_network(models.relu(), backends=["cpu"]).placement[0].backend == "cpu"
    assert len(client.networks()) == before


@pytest.mark.parametrize(
    ("model", "options", "kind", "words"),
    [
        ("no-such-file.onnx", {}, clinfer.InvalidModelError, "no-such-file.onnx: No such file"),
        (".", {"name": "folder"}, clinfer.InvalidModelError, "is a folder.*clinfer serve"),
        (b"<html></html>", {}, clinfer.InvalidModelError, "HTML"),
        (3, {}, clinfer.InvalidArgumentError, "a path, bytes or a clinfer.Graph"),
        (models.relu(), {"backends": "cpu"}, clinfer.InvalidArgumentError, "is a list"),
        (models.relu(), {"shapes": {"x": (4,)}}, clinfer.InvalidArgumentError, "shapes is a list"),
        (models.relu(), {"backends": ["cuda"]}, clinfer.InvalidArgumentError, "cuda"),
        (models.relu(), {"precision": "fp8"}, clinfer.InvalidArgumentError, "fp8"),
        (models.relu(), {"max_batch": -1}, clinfer.InvalidArgumentError, "-1"),
        (models.relu(), {"colour": 1}, clinfer.InvalidArgumentError, "colour"),
    ],
)
def test_bad_loads(client, model, options, kind, words):
    with pytest.raises(kind, match=words):
        client.load_network(model, **options)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"z": X}, r"no input 'z'.*\['x'\]"),
        ({}, "'x' is missing"),
        ({"x": X.astype("float64")}, "float32, got float64"),
        ({"x": X.reshape(2, 2)}, r"\[n\], got \[2, 2\]"),
        ({"x": np.array(["a"])}, "numbers or booleans"),
        ({"x": [[1], [1, 2]]}, "cannot be made into an array"),
        ({"x" * 100_000: X}, r"no input.*\['x'\]"),
        ({0: X}, "names must be text"),
        (X, "in a dict"),
    ],
)
def test_bad_inputs_fail_alone(net, inputs, words):
    with pytest.raises(clinfer.InvalidArgumentError, match=words):
        net.run(inputs)
    assert_array_equal(net.run({"x": X})["y"], Y)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(6, dtype="float32").reshape(2, 3)),
        np.arange(24, dtype="int64").reshape(4, 6)[::-2, ::3],
        np.arange(6, dtype=">f4"),
        np.zeros((0, 3), "float32"),
        np.float32(7),
        np.array([True, False]),
        np.broadcast_to(np.float16(2), (3, 2)),
    ],
    ids=["fortran", "strided", "big-endian", "empty", "scalar", "bool", "broadcast"],
)
def test_any_array_gives_what_a_plain_one_does(each_client, array):
    plain = np.array(array, array.dtype.newbyteorder("="), order="C")
    net = each_client.load_network(models.identity(plain.shape, plain.dtype), name="echo", backends=["cpu"])
    assert_array_equal(net.run({"x": array})["y"], plain, strict=True)
    io = net.bind()
    io.inputs["x"][...] = array
    assert_array_equal(io.run()["y"], plain, strict=True)


def test_python_numbers_take_the_declared_type(net, counter):
    assert_array_equal(net.run({"x": [-1, 2.0, -3, 4]})["y"], Y, strict=True)
    assert counter.run({"steps": 3})["count"] == 3
    with pytest.raises(clinfer.InvalidArgumentError, match="int64, got float64"):
        counter.run({"steps": 2.5})


def test_100_megabytes_each_way(net):
    x = np.arange(-12_500_000, 12_500_001, dtype="float32")
    assert np.array_equal(net.run({"x": x})["y"], np.maximum(x, 0))


def test_a_cpu_device_keeps_no_copy_of_a_large_request(server, each_client):
    if select_device(os.environ.get("CLINFER_DEVICE")).kind != "cpu":
        pytest.skip("other devices need their own copy")
    model = parse("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    network = each_client.load_network(model, name="large inline")
    for count in (1_000_001, 300_000):
        a = np.arange(count, dtype="float32")
        assert_array_equal(network.run({"a": a, "b": a[::-1]})["y"], np.full(count, count - 1))
    assert server.metric("clinfer_device_memory_bytes", network="large inline") < 1 << 20


def test_an_output_is_not_changed_by_the_next_run(net):
    outputs = [
        net.run({"x": np.full(size, value, "float32")})["y"] for size in (4, 400_000) for value in (1, 2)
    ]
    assert [set(np.unique(y)) for y in outputs] == [{1}, {2}, {1}, {2}]


def test_rewritten_memory_is_never_stale(net):
    io = net.bind({"x": (4,)})
    for step in range(200):
        io.inputs["x"][...] = X * step
        assert_array_equal(io.run()["y"], Y * step)
        assert_array_equal(net.run({"x": X + step})["y"], np.maximum(X + step, 0))


def test_imports_arrays_and_shared_tensors_mix(each_client, net):
    frame, scores = (each_client.shared_tensor((4,), "float32") for _ in range(2))
    ins, outs = net.import_inputs({"x": frame}), net.import_outputs({"y": scores})
    frame.array[...] = X
    for inputs in (ins, {"x": X}, {"x": frame}):
        assert_array_equal(net.run(inputs)["y"], Y)
        for outputs in (outs, {"y": scores}, {"y": scores.array}):
            scores.array[...] = -10
            assert net.run(inputs, outputs) == {}
            assert_array_equal(scores.array, Y)
    with pytest.raises(
        clinfer.InvalidArgumentError, match=r"expected float32 \[4\], got an array of float64"
    ):
        net.run(ins, {"y": np.zeros(4)})
    with pytest.raises(clinfer.InvalidArgumentError, match="shared_tensor"):
        net.import_inputs({"x": X})
    net.clear_imported(ins, outs["y"])
    for attempt in (lambda: net.run(ins), lambda: net.clear_imported(outs)):
        with pytest.raises(clinfer.NotFoundError, match="import the memory again"):
            attempt()


def test_slices_of_one_block(each_client, net):
    memory = each_client.shared_memory(3 * 4096)
    slots = [memory.tensor((4,), "float32", offset) for offset in (0, 4096, 8196)]
    imports = [net.import_inputs({"x": slot}) for slot in slots]
    for number, slot in enumerate(slots):
        slot.array[...] = X * number
    for number, imported in enumerate(imports):
        assert_array_equal(net.run(imported)["y"], Y * number)
    for offset in (-4, 3 * 4096 - 12):
        with pytest.raises(clinfer.InvalidArgumentError, match="do not fit"):
            memory.tensor((4,), "float32", offset)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((-1,), "f4"), (("n",), "f4"), (3, "f4"), ((1,), "O"), ((1,), "?!")]
)
def test_bad_shared_tensors(shape, dtype):
    with pytest.raises(clinfer.InvalidArgumentError):
        clinfer.Client.shared_tensor(shape, dtype)


def test_mistakes_with_a_binding(net):
    with pytest.raises(clinfer.InvalidArgumentError, match="open shape"):
        net.bind()
    with pytest.raises(clinfer.InvalidArgumentError, match="no input 'z'"):
        net.bind({"x": (4,), "z": (4,)})
    for shapes in ((4,), {"x": 4}, {"x": (4.0,)}, {"x": ("n",)}):
        with pytest.raises(clinfer.InvalidArgumentError, match="tuples of integers"):
            net.bind(shapes)
    with net.bind({"x": (4,)}) as io:
        io.inputs["x"] += X
        with pytest.raises(clinfer.InvalidArgumentError, match="written in place"):
            io.inputs["x"] = X
        assert_array_equal(io.run()["y"], Y)
    with pytest.raises(clinfer.NotFoundError):
        io.run()


def test_imports_end_with_their_binding_or_client(private):
    with private.connect() as client:
        net = client.network("relu")
        for _ in range(20):
            net.bind({"x": (4,)})
            net.run({"x": client.shared_tensor((4,), "float32")})
        assert private.metric("clinfer_imports") == 2
    wait_until(lambda: private.metric("clinfer_imports") == 0)


def test_a_view_outlives_everything(server):
    with server.connect() as client:
        net = client.load_network(models.relu((4,)), backends=["cpu"])
        io = net.bind()
        io.inputs["x"][...] = X
        view = io.run()["y"][1:]
        net.unload()
    del client, net, io
    gc.collect()
    assert_array_equal(view, Y[1:])


def test_profile(net):
    io = net.bind({"x": (4,)})
    with net.profile() as profile:
        io.run()
    assert [event.name for event in profile.events] == ["ActivationWorkload", "SyncMemGeneric"]
    assert profile.events[0].duration > 0


def test_a_closed_client_says_so(each_client, net):
    io = net.bind({"x": (4,)})
    each_client.close()
    for attempt in (io.run, io.submit, each_client.networks, lambda: net.run({"x": X})):
        with pytest.raises(clinfer.UnavailableError, match="closed"):
            attempt()
    io.close()


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, clinfer; print({'numpy', 'grpc', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
