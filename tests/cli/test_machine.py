"""demo, devices, health and the log."""

import json
import os
import re
import shutil
import subprocess
from importlib.metadata import version

import pytest

from tests.digits import MODEL
from tests.servers import COMMAND, environment, wait_until


def process(*arguments, **variables):
    env = environment(**variables)
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=env, timeout=200)


def test_the_demo_reads_digits_every_way_and_counts_them():
    done = process("demo", CLINFER_HOST="not-for-the-demo.invalid")
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"(\d) \(\d+\.\d%\)", done.stdout) == ["2", "0", "4", "7"]
    right = re.findall(r"(\d+) of 360", done.stdout)
    assert right == [right[0]] * 3
    assert int(right[0]) >= 350
    assert 'workload="SyncMemGeneric"} 360.0' in done.stdout


def test_the_demo_passes_on_why_its_server_did_not_start():
    done = process("demo", "--device", "abacus")
    assert done.returncode == 1
    assert "no OpenCL device matches 'abacus'" in done.stderr


def test_the_version_is_the_distributions(command):
    assert command("--version").out == f"clinfer {version('clinfer')}\n"


def test_a_closed_pipe_is_not_reported(server):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as closed:
        health = [*COMMAND, "health", "--address", server.address]
        done = subprocess.run(
            health, stdout=closed, stderr=subprocess.PIPE, env=environment(PYTHONUNBUFFERED="")
        )
    assert (done.returncode, done.stderr) == (1, b"")


def test_the_default_device_works(command):
    (default,) = (device for device in json.loads(command("devices", "--json").out) if device["default"])
    assert default["fault"] is None
    assert re.search(rf"{re.escape(default['name'])} .* works \(default\)", command("devices").out)


def test_a_driver_that_does_not_load_is_named(tmp_path):
    (tmp_path / "gone.icd").write_text("libgone.so\n")
    done = process("devices", "--json", OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert (done.returncode, json.loads(done.stdout)) == (1, [])
    assert "gone.icd cannot be loaded: libgone.so" in done.stderr
    assert "apt install pocl-opencl-icd" in done.stderr


def test_health_needs_no_token_and_fails_once_the_server_is_gone(command, start_server):
    server = start_server("--backends=cpu", env={"CLINFER_TOKEN": "secret"})
    assert command("health", "--address", server.address).status == 0
    server.stop()
    done = command("health", "--address", server.address)
    assert done.status == 1
    assert "no server answers" in done.err


def test_every_line_of_a_json_log_is_json(tmp_path):
    (model := tmp_path / 'a "broken" model.onnx').write_text("not a model")
    places = ("--port=0", "--metrics-port=0", "--backends=cpu")
    done = process("serve", str(model), *places, CLINFER_LOG_FORMAT="json")
    records = [json.loads(line) for line in done.stderr.splitlines()]
    assert [record["level"] for record in records] == ["INFO", "ERROR"]
    assert (done.returncode, records[0]["message"]) == (1, f"loading {model}")


def test_serve_gives_a_file_another_name(start_server, tmp_path):
    shutil.copy(MODEL, whole := tmp_path / "epoch=3.onnx")
    with start_server(f"reader={MODEL}", whole, "--backends=cpu").connect() as client:
        assert {network.name for network in client.networks()} == {"reader", "epoch=3"}
        assert client.reload_network("reader").inputs[0].name == "image"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a=none.onnx"], "none.onnx does not exist"),
        ([f"a={MODEL}", f"a={__file__}"], "one model"),
    ],
)
def test_a_name_goes_with_one_file(command, arguments, words):
    done = command("serve", *arguments)
    assert (done.status, words in done.err) == (2, True)


def test_a_repeated_sigterm_does_not_cut_the_drain_short(start_server):
    server = start_server("--backends=cpu")

    def stopped():
        server.process.terminate()
        return "stopped" in server.log or server.process.poll() is not None

    wait_until(stopped)
    assert "stopped" in server.log
    assert server.process.wait(60) == 0
