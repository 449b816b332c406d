"""Generated kernels give right values, on the device's own kernels and on the portable ones."""

import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import clinfer
from clinfer.errors import InvalidArgumentError
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.protocol import HostTensor
from tests.opencl import random_graphs
from tests.opencl.harness import assert_close, noise, prepare, reference, run, with_target


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(native, seed):
    random_graphs.check(native, seed)


@pytest.mark.parametrize("seed", [6, 7])
def test_random_graphs_on_portable_kernels(portable, seed):
    random_graphs.check(portable, seed, layers=4)


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_a_small_simulated_device_finds_no_race_and_no_stray_access(tmp_path):
    small = ["--max-wgsize", "256", "--local-mem-size", "16384"]
    # Its optimiser hoists loads above their conditions, and would then report those.
    checks = ["--data-races", "--build-options", "-cl-opt-disable"]
    search = [sys.executable, "-m", random_graphs.__name__, "10", "18", "--portable"]
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(["oclgrind", *small, *checks, *search], env=env, capture_output=True, text=True)
    assert done.stdout.count("on Oclgrind") == 8
    assert (done.returncode, "Kernel:" in done.stderr) == (0, False), done.stdout + done.stderr


def test_a_device_without_float64_refuses_it_by_name():
    backend = with_target(OpenCLBackend(), has_float64=False)
    graph = clinfer.Graph()
    graph.output("y", graph.relu(graph.input("x", (4,), "float64")))
    with prepare(backend, graph.to_onnx()) as executable:
        assert "cl_khr_fp64" in backend.refusal(executable.graph.nodes[0], executable.graph)


def test_every_variant_of_a_matmul_is_right(backend):
    """Odd sizes leave a tail on each axis of each tiling."""
    graph = clinfer.Graph()
    x = graph.input("x", (1, 20, 7, 11))
    graph.output("y", graph.relu(graph.conv(x, noise(37, 20, 2, 3), noise(37), padding=1)))
    model, x = graph.to_onnx(), noise(1, 20, 7, 11)
    with prepare(backend, model) as executable:
        scheduled = executable.schedule([x], exact=True)
        count = max(generate(spec).grid.variants for spec in scheduled.specs)
        assert count > 1
        # There are hundreds of tilings for a GPU, and a CPU takes a second to compile each.
        for variant in range(0, count, -(-count // (4 if backend.device.kind == "cpu" else 40))):
            kernels = [generate(spec, variant % generate(spec).grid.variants) for spec in scheduled.specs]
            plan = executable.instantiate(executable.build(scheduled, kernels), [x])
            plan.run([HostTensor(x + 1)], [None])
            assert_close({"y": plan.run([HostTensor(x)], [None]).outputs[0]}, reference(model)({"x": x}))


FUNCTIONS = {
    "Exp": np.exp,
    "Erf": np.vectorize(math.erf),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Abs": np.abs,
    "Round": np.rint,
}


def test_functions_are_right_over_the_whole_range(backend):
    everywhere = np.arange(0, 2**32, 16_411).astype(np.uint32).view(np.float32)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 0.5, 1.5, 2.5, 2**23 - 0.5, 88.72, 88.73]
    x = np.concatenate([everywhere, np.linspace(-100, 100, 100_001, dtype=np.float32), np.float32(special)])
    graph = clinfer.Graph()
    tensor = graph.input("x", x.shape)
    for op in FUNCTIONS:
        graph.output(op, graph.op(op, tensor))
    with prepare(backend, graph.to_onnx()) as executable, np.errstate(all="ignore"):
        for op, found in run(executable, {"x": x}).items():
            expected = FUNCTIONS[op](x.astype(np.float64)).astype(np.float32)
            tolerance = 0 if op in ("Abs", "Round") else 1e-6
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=2e-38, err_msg=op)


def test_nan_and_infinity_are_kept_and_do_not_reach_the_next_run(backend):
    graph = clinfer.Graph()
    x = graph.input("x", (1, 4, 4, 8))
    graph.output("relu", graph.relu(x))
    graph.output("clip", graph.op("Clip", x, -1, 1))
    graph.output("pool", graph.pool(x, "max", 2))
    graph.output("max", graph.op("ReduceMax", x, np.array([3]), keepdims=0))
    graph.output("matmul", x @ np.ones((8, 3), np.float32))
    clean = noise(1, 4, 4, 8)
    spoilt = clean.copy()
    spoilt[0, 0, 0, 0], spoilt[0, 1, 1, 7], spoilt[0, 2, 2, 2], spoilt[0, 3, 3, 3] = (
        np.nan,
        np.nan,
        np.inf,
        -np.inf,
    )
    with prepare(backend, graph.to_onnx()) as executable:
        for x in (spoilt, clean):
            expected = {
                "relu": np.maximum(x, 0),
                "clip": np.clip(x, -1, 1),
                "pool": x.reshape(1, 4, 2, 2, 4, 2).max(axis=(3, 5)),
                "max": x.max(axis=3),
                "matmul": x.sum(axis=3, keepdims=True).repeat(3, axis=3),
            }
            assert_close(run(executable, {"x": x}), expected)


def test_an_index_out_of_range_fails_only_its_own_run(backend):
    table = noise(10, 8)
    graph = clinfer.Graph()
    rows = graph.op("Gather", table, graph.input("i", (3,), "int64"), name="look-up")
    graph.output("y", graph.op("Neg", rows))
    with prepare(backend, graph.to_onnx()) as executable:
        for wrong in (10, -11, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)):
            with pytest.raises(InvalidArgumentError, match=r"out of range in 'look-up'$"):
                run(executable, {"i": np.array([0, wrong, 1])})
            assert np.array_equal(run(executable, {"i": np.array([9, -10, -1])})["y"], -table[[9, 0, 9]])
