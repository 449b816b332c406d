"""inspect, run, profile, load, list and unload."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import clinfer
from clinfer_server.cli.tensor_files import read_inputs
from tests.digits import IMAGES, LABELS, MODEL


@pytest.fixture
def pair(command):
    """pair.onnx has two inputs and two outputs, whose names trip NumPy and Rich. It is run on `cpu`."""
    graph = clinfer.Graph()
    a, b = graph.input("a", ("n",)), graph.input("b", ("n",))
    graph.output("file", a + b)
    graph.output("[/red]\x1b[2J", a / b)
    Path("pair.onnx").write_bytes(graph.to_onnx())
    np.save("a.npy", np.float32([1, 0, 6]))
    np.save("b.npy", np.float32([0, 0, 3]))
    return lambda name, *arguments: command(name, "pair.onnx", "--backends=cpu", *arguments)


def test_inspect_shows_tensors_and_fusion(command):
    lines = [line.split() for line in command("inspect", MODEL).out.splitlines()]
    assert ["input", "image", "float32", "[batch,", "1,", "8,", "8]"] in lines
    assert any(line[:2] == ["Convolution2dWorkload", "opencl"] and "relu" in line for line in lines)
    described = json.loads(command("inspect", MODEL, "--json").out)
    assert (described["name"], described["outputs"][0]["shape"]) == ("digits", ["batch", 10])
    assert described["weight_bytes"] >= 512 * 10 * 4
    assert described["batch_axes"] == {"image": 0, "probabilities": 0}


def test_inspect_writes_a_named_devices_kernels_without_any_driver(tmp_path):
    arguments = ["inspect", MODEL, "--target=mali-g610", "--precision=fp16", "--kernels", tmp_path / "a/b"]
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    command = [sys.executable, "-m", "clinfer_server.cli", *arguments]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert not finished.stderr
    sources = {file.stem: file.read_text() for file in (tmp_path / "a/b").glob("*.cl")}
    assert len(sources) > finished.stdout.count("Workload") > 1  # general kernels too: the batch is open
    assert all(f"kernel void {name}(" in source for name, source in sources.items())
    assert any("half" in source for source in sources.values())


@pytest.mark.parametrize("where", [[], ["--target=intel-xe"]])
def test_inspect_takes_a_shape(command, where):
    def intermediates(rows):
        shown = command("inspect", MODEL, f"--shape=image={rows}x1x8x8", "--json", *where)
        return json.loads(shown.out)["arena_bytes"]

    assert intermediates(64) > intermediates(1)


def test_inspect_gives_the_reason_for_a_fallback(command):
    graph = clinfer.Graph()
    graph.output("y", graph.op("Det", graph.input("x", (2, 2)) + 1, name="volume"))
    Path("det.onnx").write_bytes(graph.to_onnx())
    reason = json.loads(command("inspect", "det.onnx", "--json").out)["fallbacks"]["volume"]
    report = command("inspect", "det.onnx").out
    assert f"{reason}  volume" in report
    assert "requests cannot be joined: no input has an open axis" in report
    assert "nodes: 2;" in report  # the copy between them is none


def test_run_from_npy_to_npy(command):
    np.save("step=1.npy", np.asfortranarray(IMAGES.astype(">f4")))
    assert (
        command("run", MODEL, "step=1.npy", "--output", "out.npy").out == "probabilities float32 [360, 10]\n"
    )
    assert np.mean(np.load("out.npy").argmax(1) == LABELS) > 0.97


def test_run_from_npz_to_npz(pair):
    np.savez("both.npz", b=np.float32([2]), a=np.float32([6]))
    assert pair("run", "both.npz", "--output", "out.npz").status == 0
    assert {name: a.tolist() for name, a in np.load("out.npz").items()} == {"file": [8], "[/red]\x1b[2J": [3]}


def test_json_stays_json_with_nan_and_infinity(pair):
    outputs = json.loads(pair("run", "b=b.npy", "a=a.npy", "--json").out, parse_constant=pytest.fail)
    assert outputs["[/red]\x1b[2J"] == {"dtype": "float32", "shape": [3], "data": ["Infinity", "NaN", 2]}


@pytest.mark.parametrize("arguments", ["inspect", "run a=a.npy b=b.npy", "profile --runs=1"])
def test_a_models_names_do_not_steer_the_terminal(pair, arguments):
    out = pair(*arguments.split()).out
    assert r"[/red]\x1b[2J" in out
    assert "\x1b" not in out


def test_profile_as_json_and_trace(command):
    done = command("profile", MODEL, "--shape=image=5x1x8x8", "--runs=3", "--json", "--trace=trace.json")
    events = json.loads(done.out)["events"]
    assert sum(event["name"] == "SoftmaxWorkload" for event in events) == 3
    assert events[0]["bytes"] >= 5 * 64 * 4
    assert sum(e["ph"] == "X" for e in json.loads(Path("trace.json").read_text())["traceEvents"]) == len(
        events
    )


def test_one_shape_does_for_inputs_that_share_a_size(pair):
    done = pair("profile", "--shape=a=7", "--runs=1", "--json")
    assert done.err == ""
    assert [event["bytes"] for event in json.loads(done.out)["events"][:2]] == [28, 28]


def test_a_size_that_is_assumed_is_shown_as_an_option(command):
    graph = clinfer.Graph()
    graph.output("y", graph.input("a", ("n", "length")) + graph.input("b", ("n", "length")))
    Path("open.onnx").write_bytes(graph.to_onnx())
    done = command("bench", "open.onnx", "--transport=local", "--seconds=0")
    assert (done.status, done.err) == (0, "the model leaves sizes open, so this assumes --shape a=1x128\n")


def test_load_list_run_and_unload_on_a_server(command):
    assert "on cpu" in command("load", MODEL, "--name=typed", "--backends=cpu").out
    assert "image float32[batch, 1, 8, 8]" in command("list").out
    np.savez("many.npz", image=IMAGES[:3], label=LABELS[:3])
    outputs = json.loads(command("run", "typed", "image=many.npz", "--json").out)
    assert np.argmax(outputs["probabilities"]["data"], 1).tolist() == LABELS[:3].tolist()

    def loaded():
        return "typed" in {network["name"] for network in json.loads(command("list", "--json").out)}

    assert (command("unload", "typed", "mistyped").status, loaded()) == (1, True)
    assert (command("unload", "typed").status, loaded()) == (0, False)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("run a.npy", 1, "write NAME=a.npy, where NAME is one of ['a', 'b']"),
        ("run a=a.npy", 1, "'b'"),
        ("run a=a.npy a=b.npy", 1, "given twice"),
        ("run a=a.npy b=none.npy", 1, "No such file or directory: 'none.npy'"),
        ("run a=a.npy b=pair.onnx", 1, "pair.onnx is not a whole .npy or .npz file"),
        ("run a=a.npy b=pickled.npy", 1, "file of numbers"),
        ("run a=a.npy b=doubles.npz", 1, "float64"),
        ("run a=doubles.npz", 1, "no array 'a'; it has ['b']"),
        ("run a=a.npy b=b.npy --output=out.npy", 1, "use .npz"),
        ("run a=a.npy b=b.npy --output=out.csv", 2, "--output"),
        ("run a=a.npy b=b.npy --output=no/out.npz", 1, "no/out.npz"),
        ("profile --shape=c=3", 1, "the inputs are ['a', 'b']"),
        ("profile --shape=a=999999999999999999999", 1, "too large"),
    ],
)
def test_mistakes_with_files(pair, arguments, status, words):
    np.save("pickled.npy", np.array([{}]))
    np.savez("doubles.npz", b=np.zeros(3))
    done = pair(*arguments.split())
    assert (done.status, done.out) == (status, "")
    assert words in done.err


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("inspect none.onnx", 1, "no model file"),
        ("bench none.onnx", 1, "cannot read none.onnx"),
        ("list --address=http://localhost:8001", 1, "a host and a port"),
        ("inspect none", 1, "no network 'none'"),
        ("inspect none.onnx --target=mali", 1, "The targets are mali-g52, "),
        ("inspect none.onnx --kernels=k", 2, "--target"),
        ("load none.onnx", 2, "none.onnx"),
    ],
)
def test_mistakes_with_targets(command, arguments, status, words):
    done = command(*arguments.split())
    assert done.status == status
    assert words in done.err


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(save=st.sampled_from([np.save, np.savez, np.savez_compressed]), data=st.data())
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, save, data):
    save(stream := io.BytesIO(), np.arange(6.0))
    content = bytearray(stream.getvalue())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    (path := tmp_path / "damaged").write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        tensor = clinfer.TensorInfo("x", np.dtype("float32"), None)
        outcome = all(isinstance(a, np.ndarray) for a in read_inputs([str(path)], [tensor]).values())
    except clinfer.InvalidArgumentError as error:
        outcome = str(path) in str(error)
    assert outcome
