"""Winograd, fp16, the portable kernels, and what is saved on disk."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.ir.tensor import Matmul
from clinfer_server.backends.opencl.execution import tuning_cache
from clinfer_server.backends.opencl.tuning.trials import KernelBenchmark
from tests.opencl.harness import assert_close, is_cpu, noise, prepare, reference, run
from tests.servers import COMMAND, environment


def dense(rows=24):
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", (rows, 64)) @ noise(64, 48))
    return graph.to_onnx()


def scaled(factor):
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", (4,)) * factor)
    return graph


def test_winograd_is_shown_and_can_be_switched_off(start_server, native):
    if not is_cpu(native):
        pytest.skip("Winograd is for a CPU's kernels")
    graph = clinfer.Graph()
    graph.output("y", graph.conv(graph.input("x", (1, 64, 28, 28)), noise(64, 64, 3, 3), padding=1))
    feeds = {"x": noise(1, 64, 28, 28)}
    with start_server(env={"CLINFER_PORTABLE": "0"}).connect() as client:
        for winograd in (True, False):
            net = client.load_network(graph, name="winograd", backends=["opencl"], winograd=winograd)
            assert any("winograd" in workload.method for workload in net.placement) == winograd
            assert_close(net.run(feeds), reference(graph.to_onnx())(feeds))


def test_fp16_halves_the_weights_and_stays_close(start_server):
    feeds = {"x": noise(24, 64)}
    expected = reference(dense())(feeds)["y"]
    with start_server("--portable").connect() as client:
        full, half = (client.load_network(dense(), name=p, precision=p) for p in ("fp32", "fp16"))
        errors = [
            np.linalg.norm(net.run(feeds)["y"] - expected) / np.linalg.norm(expected) for net in (full, half)
        ]
    assert errors[0] < 1e-6 < errors[1] < 1e-2
    assert full.info.weight_bytes == 2 * half.info.weight_bytes


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_portable_kernels_are_plain_opencl(portable, precision):
    with prepare(portable, dense(512), precision=precision) as executable:
        (spec,) = executable.schedule([noise(512, 64)], exact=True).specs
    bodies = [generate(spec, variant).body for variant in range(generate(spec).grid.variants)]
    assert not any("asm" in body or "__builtin" in body for body in bodies)


def test_programs_are_saved_and_a_damaged_cache_is_rebuilt(start_server, tmp_path):
    def counts():
        server = start_server(env={"XDG_CACHE_HOME": str(tmp_path)})
        with server.connect() as client:
            assert (
                client.load_network(scaled(3), name="n").run({"x": np.ones(4, "f")})["y"].tolist() == [3] * 4
            )
        found = [server.metric(f"clinfer_program_cache_{kind}_total") for kind in ("hits", "misses")]
        server.process.kill()  # so that it leaves all its files behind
        server.process.wait()
        return found

    hits, programs = counts()
    assert hits == 0 < programs
    assert counts() == [programs, 0]
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        file.write_bytes(file.read_bytes()[:100])
    assert counts() == [0, programs]


def test_a_cache_that_cannot_be_written_is_done_without(start_server, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    with start_server(env={"XDG_CACHE_HOME": str(tmp_path / "file")}).connect() as client:
        assert client.load_network(scaled(3), name="n").run({"x": np.ones(4, "f")})["y"].tolist() == [3] * 4


def test_networks_that_differ_in_one_constant(runtime):
    factors = [np.float32(3), np.nextafter(np.float32(3), np.float32(4)), noise(4), noise(4, seed=1)]
    networks = [runtime.load_network(scaled(factor), name=f"scaled {i}") for i, factor in enumerate(factors)]
    for network, factor in zip(networks, factors, strict=True):
        assert np.array_equal(network.run({"x": np.ones(4, "f")})["y"], np.broadcast_to(factor, 4))


def test_tune_reports_and_saves(tmp_path):
    (model := tmp_path / "dense.onnx").write_bytes(dense("rows"))
    command = [*COMMAND, "tune", model, "--shape", "x=24x64", "--seconds", "1", "--json"]
    env = environment(XDG_CACHE_HOME=str(tmp_path))
    report = json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)
    (kernel,) = report["kernels"]
    assert report["shapes"] == {"x": [24, 64]}
    assert 2 <= kernel["tried"] <= kernel["variants"]
    assert 0 < kernel["best_seconds"] <= kernel["default_seconds"]
    assert len(list((tmp_path / "clinfer" / "tunings").iterdir())) == 1


def test_a_saved_variant_serves_its_own_shape_in_later_loads(tmp_path):
    def kernel(rows):
        with prepare(OpenCLBackend(cache_dir=tmp_path), dense("rows")) as executable:
            feeds = {"x": noise(rows, 64)}
            assert_close(run(executable, feeds, specialise=True), reference(dense("rows"))(feeds))
            (spec,) = executable.schedule([feeds["x"]], exact=True).specs
            return spec, executable.plan([feeds["x"]]).compiled.template.steps[0].kernel

    tunings = OpenCLBackend(cache_dir=tmp_path).context.tunings
    spec, default = kernel(24)
    tuning_cache.remember(tunings, generate(spec), 1, generate(spec, 1))
    assert kernel(24)[1] == generate(spec, 1).name != default
    other_spec, other = kernel(48)
    assert other == generate(other_spec).name
    tuning_cache.remember(
        tunings, generate(spec), 2, generate(spec, 1)
    )  # as after an upgrade of the generator
    assert kernel(24)[1] == default


@pytest.mark.parametrize("fault", ["none", "one element", "no store"])
def test_the_tuner_rejects_a_wrong_variant(native, fault):
    with prepare(native, dense()) as executable:
        scheduled = executable.schedule([noise(24, 64)], exact=True)
        (spec,) = (spec for spec in scheduled.specs if isinstance(spec.sketch.anchor, Matmul))
        default = generate(spec)
        output = f"p{default.tensors.index(spec.stores[0].tensor)}"
        body = {
            "none": default.body,
            "one element": f"{default.body}\n{output}[0] = 99;",
            "no store": f"if (group > 99999) {output}[0] = 0;",
        }[fault]
        gain = KernelBenchmark(executable, scheduled, spec, default).gain(replace(default, body=body))
    assert (gain > 0) == (fault == "none")


@pytest.mark.parametrize("specialise", [False, True])
def test_the_cpus_persistent_kernel_runs_every_step_in_one_launch(native, specialise):
    if not is_cpu(native):
        pytest.skip("the device is not a CPU")
    graph = clinfer.Graph()
    graph.output("y", graph.softmax(graph.input("x", ("rows", 64)) @ noise(64, 48)))
    feeds = {"x": noise(24, 64)}
    for is_on in (True, False):
        with prepare(native, graph.to_onnx(), persistent_kernels=is_on, tile_fusion=False) as executable:
            assert_close(run(executable, feeds, specialise=specialise), reference(graph.to_onnx())(feeds))
            plan = executable.plan([feeds["x"]])
            assert (len(plan.info.workloads), plan.count_launches()) == (2, 1 if is_on else 2)


def test_the_cpus_persistent_kernel_takes_more_ports_than_one_launch_has_arguments(native):
    if not is_cpu(native):
        pytest.skip("the device is not a CPU")
    graph = clinfer.Graph()
    feeds = {f"x{i}": noise(3, 8, seed=i) for i in range(70)}
    for name in feeds:
        graph.output(f"y of {name}", graph.input(name, ("rows", 8)) @ noise(8, 8))
    with prepare(native, graph.to_onnx()) as executable:
        assert_close(run(executable, feeds), reference(graph.to_onnx())(feeds))
        assert executable.plan(list(feeds.values())).count_launches() == 2
