"""Proxies, build workers, and memory that must level off or be freed."""

import gc
import mmap
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

import clinfer
from clinfer.errors import DeviceError
from clinfer.tensor_info import Quantization
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Atom
from clinfer_server.backends.opencl.execution.proxy import ImportLocks
from clinfer_server.backends.protocol import CompileOptions, HostTensor
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.opencl.harness import assert_close, noise, prepare, reference, run
from tests.servers import environment, wait_until

WEIGHTS = noise(256, 256)


def layer():
    graph = clinfer.Graph()
    y = graph.input("x", ("rows", 256)) @ WEIGHTS
    graph.output("y", graph.op("Concat", y, graph.softmax(y), axis=1))
    return graph


def footprint(process):
    return np.array(
        [process.memory_info().rss >> 20, process.num_fds(), len(process.memory_maps(grouped=False))]
    )


def test_a_prepared_relu_is_bound_to_imported_memory(native):
    builder = clinfer.Graph()
    builder.output("y", builder.relu(builder.input("x", (1, 3, 4, 1))))
    graph = simplify(read_model(builder.to_onnx()))
    info = replace(graph.tensors["x"], quantization=Quantization(0.5, 3))
    executable = native.prepare(replace(graph, tensors={**graph.tensors, "x": info}), CompileOptions())
    x = np.float32([-5, -2, 1, 2, 3, 10, -20, 8, 0, -12, 7, -9]).reshape(info.shape)
    plan = executable.plan([x])
    assert plan.can_share(0, 0)
    plan.run([HostTensor(x)], [HostTensor(x)])
    assert x.ravel().tolist() == [0, 0, 1, 2, 3, 10, 0, 8, 0, 0, 7, 0]

    proxy = executable.pool.made[0].proxies[0]
    own, prepared = proxy.memory, (replace(native.statistics), executable.device_bytes)
    memory = np.frombuffer(mmap.mmap(-1, x.nbytes), np.float32).reshape(x.shape)
    memory[...] = -5
    imported = HostTensor(memory, native.import_memory(memory))
    plan.run([imported], [imported])
    assert not memory.any()
    assert (proxy.memory, proxy.info) == (imported.imported, info)
    plan.run([HostTensor(x)], [None])
    assert proxy.memory is own
    assert (native.statistics, executable.device_bytes) == prepared


def difference():
    graph = clinfer.Graph()
    graph.output("y", graph.input("a", (2048,)) - graph.input("b", (2048,)))
    return graph.to_onnx()


@pytest.mark.parametrize(("start", "is_copied"), [(0, True), (1024, True), (2048, False)])
def test_of_two_imports_that_overlap_one_is_copied(native, start, is_copied):
    memory = np.frombuffer(mmap.mmap(-1, 16384), np.float32)
    a, b = (HostTensor(part, native.import_memory(part)) for part in (memory[:2048], memory[start:][:2048]))
    with prepare(native, difference()) as executable:
        for seed in range(2):
            memory[...] = noise(4096, seed=seed)
            (y,) = executable.plan([a.array, b.array]).run([a, b], [None]).outputs
            np.testing.assert_array_equal(y, a.array - b.array)
        first, second, _ = executable.pool.made[0].proxies
        assert (first.memory, second.memory) == (a.imported, second.own if is_copied else b.imported)


def test_an_import_is_copied_while_another_run_uses_it(native):
    memory = np.frombuffer(mmap.mmap(-1, 8192), np.float32)
    shared, ones = HostTensor(memory, native.import_memory(memory)), HostTensor(np.ones(2048, np.float32))
    other_run = ImportLocks(native.context)
    assert other_run.acquire(shared.imported)
    with prepare(native, difference()) as executable:
        for value, is_copied in ((3, True), (5, False)):
            memory[...] = value
            (y,) = executable.plan([memory, memory]).run([shared, ones], [None]).outputs
            assert (y == value - 1).all()
            assert (executable.pool.made[0].proxies[0].memory is not shared.imported) == is_copied
            other_run.release()
    assert not native.context.import_holders


def test_shapes_that_alternate_stay_right_as_memory_grows(backend):
    model = layer().to_onnx()
    expected = reference(model)
    with prepare(backend, model) as executable:
        for rows in [1, 2, 3] * 2 + [300, 1, 2, 3]:
            feeds = {"x": noise(rows, 256)}
            assert_close(run(executable, feeds), expected(feeds))


def test_closing_frees_everything_without_the_cycle_collector(native):
    gc.disable()
    try:
        with prepare(native, layer().to_onnx()) as executable:
            run(executable, {"x": noise(3, 256)})
            held = [*executable.graph.constants.values(), *executable.pool.made]
            references = list(map(weakref.ref, [*held, executable]))
        assert executable.device_bytes == 0
        del executable, held
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_planning_leaves_no_expression_behind(native):
    """Open sizes and a scan both put cycles in the IR, which the tables of interned objects must not hold."""
    graph = clinfer.Graph()
    y = graph.pool(graph.input("x", (1, 2, "length")), "max", 3, stride=2)
    graph.output("y", graph.op("CumSum", y, np.array(2)))
    counts = []
    for _ in range(3):
        with prepare(native, graph.to_onnx()) as executable:
            executable.schedule([noise(1, 2, 9)], exact=False)
        gc.collect()
        counts.append(sum(isinstance(each, Expr | Atom) for each in gc.get_objects()))
    assert counts[1] == counts[2]


def test_shapes_and_loads_level_off(start_server):
    server = start_server("--backends", "opencl")
    process, x = psutil.Process(server.process.pid), noise(1000, 256)
    with server.connect() as client:
        net = client.load_network(layer(), name="layer")
        compiled = server.metric("clinfer_program_cache_misses_total")
        for rows in range(1000, 0, -1):
            found = net.run({"x": x[:rows]})["y"]
            assert_close({"y": found[-1, :256]}, {"y": x[rows - 1] @ WEIGHTS})
            if rows == 600:
                settled = footprint(process)
        assert (footprint(process) - settled < [10, 3, 20]).all()
        assert server.metric("clinfer_program_cache_misses_total") == compiled

        model = layer().to_onnx()
        for count in range(200):
            client.load_network(model, name="again").unload()
            if count == 60:
                settled = footprint(process)
        assert (footprint(process) - settled < [10, 3, 20]).all()


@pytest.fixture
def fresh(native, tmp_path):
    """A backend with an empty cache, and a function that lists the compilers started since."""
    before = set(psutil.Process().children())
    backend = OpenCLBackend(cache_dir=tmp_path)
    yield backend.context, lambda: list(set(psutil.Process().children()) - before)
    backend.close()


def test_a_compiler_that_dies_is_a_clear_error_and_is_replaced(fresh, tmp_path):
    context, children = fresh
    source = "kernel void k(global int* x) { *x = 1; }"
    os.mkfifo(header := tmp_path / "endless.h")  # nobody writes it, so the build lasts until the kill
    with ThreadPoolExecutor() as pool:
        building = pool.submit(context.build, [f'#include "{header}"\n{source}'])
        wait_until(children)[0].kill()
        with pytest.raises(DeviceError, match="compiler's process ended with status -9"):
            building.result()
    with pytest.raises(DeviceError, match="failed on a kernel"):
        context.build(["not OpenCL"])
    assert context.build([source])[0].kernel_names == "k"
    assert children()[0].nice() > psutil.Process().nice()
    wait_until(lambda: not children())


def test_a_script_needs_no_main_guard_and_leaves_no_compiler_behind(fresh, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, numpy, psutil, clinfer, clinfer_server\n"
        "graph = clinfer.Graph()\n"
        "graph.output('y', graph.input('x', (1,)) + 2)\n"
        f"net = clinfer_server.Runtime(cache_dir={str(tmp_path)!r}).load_network(graph, name='add')\n"
        "(y,) = net.run({'x': numpy.ones(1, 'f')})['y']\n"
        "print(int(y), len(psutil.Process().children()), flush=True)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    # The fork server and both kinds of worker share the script's stderr, so this waits for them all.
    done = subprocess.run([sys.executable, script], env=environment(), capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGKILL, b"3 2\n", b"")
