import json
import subprocess
import sys

import pytest

from tests.servers import COMMAND, environment


def clinfer(*arguments, **variables):
    env = environment(COLUMNS="200", **variables)
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=env, timeout=120
    )


def test_help_imports_nothing_heavy():
    code = "import sys, clinfer_server.cli; print({'numpy', 'grpc', 'onnx', 'pyopencl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert "CLINFER_METRICS_PORT" in clinfer("serve", "--help").stdout


def test_bench_as_json_and_plot(private, tmp_path):
    before = private.metric("clinfer_requests_total", status="OK")
    done = clinfer(
        *("bench", "relu", "--shape", "x=12", "--transport", "shared,grpc", "--concurrency", "2", "--json"),
        *("--plot", tmp_path / "plot.png"),
        CLINFER_ADDRESS=private.address,
        CLINFER_SECONDS="0.05",
    )
    rows = json.loads(done.stdout)
    assert [(row["transport"], row["concurrency"]) for row in rows] == [("shared", 2), ("grpc", 2)]
    assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in rows)
    assert private.metric("clinfer_requests_total", status="OK") - before > sum(
        row["requests"] for row in rows
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_bench_of_a_file_leaves_nothing_loaded(private, model_folder):
    done = clinfer(
        "bench", model_folder / "relu.onnx", "--address", private.address, "--transport=local", "--seconds=0"
    )
    assert done.stdout.split()[0:1] + done.stdout.splitlines()[1].split()[:2] == ["transport", "local", "1"]
    assert private.metric("clinfer_networks") == 2


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("serve no-such-model.onnx", 2, "does not exist"),
        ("serve --precision fp8", 2, "fp16"),
        ("serve --backends cuda", 1, "cuda"),
        ("bench nowhere", 1, "no network 'nowhere'"),
        ("bench relu --shape x", 2, "NAME=1x3x224x224"),
        ("bench relu --shape x=2x2 --concurrency 2", 1, "got [2, 2]"),
        ("bench relu --concurrency 0", 2, "from 1 to 256"),
        ("bench relu --transport pigeon", 2, "choose from"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(private, arguments, status, words):
    done = clinfer(*arguments.split(), CLINFER_ADDRESS=private.address)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (status, True, False), (
        done.stderr
    )
